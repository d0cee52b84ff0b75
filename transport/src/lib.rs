//! The client side of a connection to a controller, and the chunked transfers that both sides use.

mod connection;
mod error;
pub mod pin;
pub mod transfer;

pub use connection::{Address, Bearer, Connection, is_loopback};
pub use error::{AddressError, InvalidTokenError, describe_status};

/// A peer that does not answer a ping within this timeout is considered disconnected.
pub const PING_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(20);

/// HTTP/2's default window of 64 KiB would limit the throughput of logs and artifacts.
pub const STREAM_WINDOW_BYTES: u32 = 2 << 20;
pub const CONNECTION_WINDOW_BYTES: u32 = 32 << 20;
