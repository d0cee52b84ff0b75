//! Tracks the connections that have not yet presented a valid token.
//!
//! If there are too many, the oldest is evicted. If they have sent too many bytes in total, the one
//! that has sent the most is evicted. Rejecting new connections instead would let existing ones
//! prevent a runner from connecting.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use gridci_common::lock_mutex;
use tokio_util::sync::CancellationToken;

use crate::metrics::{self, RejectionReason};

/// Maximum total bytes received on all unauthenticated connections; bounds the buffer memory for
/// partial frames and unread streams.
const MAX_TOTAL_BYTES: usize = 128 << 20;

pub struct AnonymousConnections {
    max_connections: usize,
    table: Mutex<ConnectionTable>,
}

#[derive(Default)]
struct ConnectionTable {
    last_id: u64,
    total_bytes: usize,
    connections: BTreeMap<u64, AnonymousConnection>,
}

struct AnonymousConnection {
    received_bytes: usize,
    eviction_token: CancellationToken,
}

/// The remote endpoint of a connection.
pub struct Peer {
    /// `None` on the private Unix socket of a `gridci run`.
    pub address: Option<IpAddr>,
    pub eviction_token: CancellationToken,
    connection_id: u64,
    is_authenticated: AtomicBool,
    anonymous_connections: Arc<AnonymousConnections>,
}

impl AnonymousConnections {
    pub fn new(max_connections: usize) -> Arc<Self> {
        Arc::new(Self { max_connections, table: Mutex::default() })
    }

    pub fn register_peer(self: &Arc<Self>, address: Option<IpAddr>) -> Arc<Peer> {
        let mut table = lock_mutex(&self.table);
        if table.connections.len() >= self.max_connections {
            let oldest_id = table.connections.keys().next().copied();
            table.evict_connection(oldest_id);
        }
        table.last_id += 1;
        let (connection_id, eviction_token) = (table.last_id, CancellationToken::new());
        table.connections.insert(
            connection_id,
            AnonymousConnection { received_bytes: 0, eviction_token: eviction_token.clone() },
        );
        Arc::new(Peer {
            address,
            eviction_token,
            connection_id,
            is_authenticated: false.into(),
            anonymous_connections: self.clone(),
        })
    }
}

impl ConnectionTable {
    fn remove(&mut self, connection_id: u64) -> Option<AnonymousConnection> {
        self.connections
            .remove(&connection_id)
            .inspect(|connection| self.total_bytes -= connection.received_bytes)
    }

    fn evict_connection(&mut self, connection_id: Option<u64>) {
        if let Some(connection) = connection_id.and_then(|connection_id| self.remove(connection_id))
        {
            connection.eviction_token.cancel();
            metrics::count_rejection(RejectionReason::ConnectionLimit);
        }
    }
}

impl Peer {
    pub fn is_authenticated(&self) -> bool {
        self.is_authenticated.load(Ordering::Relaxed)
    }

    /// Records that the peer has presented a valid token, which exempts it from eviction.
    pub fn mark_authenticated(&self) {
        if !self.is_authenticated.swap(true, Ordering::Relaxed) {
            lock_mutex(&self.anonymous_connections.table).remove(self.connection_id);
        }
    }

    pub fn record_received_bytes(&self, byte_count: usize) {
        if self.is_authenticated() {
            return;
        }
        let mut table = lock_mutex(&self.anonymous_connections.table);
        let Some(connection) = table.connections.get_mut(&self.connection_id) else { return };
        connection.received_bytes += byte_count;
        table.total_bytes += byte_count;
        if table.total_bytes > MAX_TOTAL_BYTES {
            let largest_sender =
                table.connections.iter().max_by_key(|(_, connection)| connection.received_bytes);
            let largest_sender = largest_sender.map(|(connection_id, _)| *connection_id);
            table.evict_connection(largest_sender);
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        lock_mutex(&self.anonymous_connections.table).remove(self.connection_id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evicts_oldest_or_largest_anonymous_connection_but_never_authenticated() {
        let connections = AnonymousConnections::new(3);
        let authenticated_peer = connections.register_peer(None);
        authenticated_peer.mark_authenticated();
        authenticated_peer.record_received_bytes(2 * MAX_TOTAL_BYTES);
        let [oldest_peer, small_peer, large_peer, newest_peer] =
            [(); 4].map(|()| connections.register_peer(None));
        let get_eviction_flags = || {
            [&authenticated_peer, &oldest_peer, &small_peer, &large_peer, &newest_peer]
                .map(|peer| peer.eviction_token.is_cancelled())
        };
        assert_eq!(get_eviction_flags(), [false, true, false, false, false]);

        large_peer.record_received_bytes(MAX_TOTAL_BYTES);
        small_peer.record_received_bytes(1);
        assert_eq!(get_eviction_flags(), [false, true, false, true, false]);

        drop((small_peer, newest_peer));
        let table = lock_mutex(&connections.table);
        assert_eq!((table.total_bytes, table.connections.len()), (0, 0));
    }
}
