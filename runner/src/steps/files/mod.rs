//! Searches, packs and unpacks a job's files.

mod archive;
mod checkout_move;
mod hash;
mod junit;
mod search;

pub use archive::{ArchiveFormat, pack_archive, unpack_artifact, unpack_cache};
pub use checkout_move::{CheckoutMove, clear_directory};
pub use hash::hash_files;
pub use junit::read_tests;
pub use search::{MatchSummary, Search, expand_home};
