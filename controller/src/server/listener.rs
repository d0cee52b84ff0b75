//! Accepts connections on the one socket that serves both gRPC and the web interface.

use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use axum::Router;
use tokio::net::{TcpListener, TcpSocket, UnixListener};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::connection::Connection;
use super::error::ServerError;
use super::limits::{AnonymousConnections, Limits};

const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub enum Listener {
    Tcp(TcpListener, Option<TlsAcceptor>),
    Unix(UnixListener),
}

impl Listener {
    pub(super) async fn bind_tcp(
        address: SocketAddr,
        tls: Option<TlsAcceptor>,
    ) -> Result<Self, ServerError> {
        let socket = TcpListener::bind(address).await;
        Ok(Self::Tcp(socket.map_err(|cause| to_listen_error(address, cause))?, tls))
    }

    pub fn bind_unix(path: &Path) -> Result<Self, ServerError> {
        let socket = UnixListener::bind(path);
        Ok(Self::Unix(socket.map_err(|cause| to_listen_error(path.display(), cause))?))
    }

    pub(super) fn get_url(&self) -> Option<String> {
        let Self::Tcp(socket, tls) = self else { return None };
        let scheme = if tls.is_some() { "https" } else { "http" };
        Some(format!("{scheme}://{}", socket.local_addr().ok()?))
    }

    pub(super) async fn serve(self, router: Router, limits: &Limits) {
        let anonymous_connections = AnonymousConnections::new(limits.anonymous_connections.get());
        let create_connection = |address| Connection {
            router: router.clone(),
            peer: anonymous_connections.register_peer(address),
            authentication_timeout: limits.anonymous_timeout,
        };
        let mut connections = JoinSet::new();
        loop {
            let accept_result = match &self {
                Self::Unix(socket) => socket.accept().await.map(|(stream, _)| {
                    connections.spawn(create_connection(None).serve(stream, None))
                }),
                Self::Tcp(socket, tls) => socket.accept().await.map(|(stream, peer_address)| {
                    let _ = stream.set_nodelay(true);
                    let connection = create_connection(Some(peer_address.ip()));
                    connections.spawn(connection.serve(stream, tls.clone()))
                }),
            };
            if let Err(error) = accept_result {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
            while connections.try_join_next().is_some() {}
        }
    }
}

/// Checks that `address` can be bound, without listening on it. Returns the bound address, which
/// has the system-assigned port if the port was 0.
pub fn probe_address(address: SocketAddr) -> Result<SocketAddr, ServerError> {
    let bind_socket = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.local_addr()
    };
    bind_socket().map_err(|cause| to_listen_error(address, cause))
}

fn to_listen_error(address: impl Display, cause: io::Error) -> ServerError {
    ServerError::Listen { address: address.to_string(), cause }
}
