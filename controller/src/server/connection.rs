//! Serves HTTP/1 and HTTP/2 on one connection, with or without TLS.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use gridci_transport::{CONNECTION_WINDOW_BYTES, PING_TIMEOUT, STREAM_WINDOW_BYTES};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_util::io::InspectReader;
use tower::ServiceExt;

use super::limits::{MAX_HEADER_BYTES, Peer};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// One accepted connection.
pub struct Connection {
    pub router: Router,
    pub peer: Arc<Peer>,
    /// Maximum time for the peer to present a valid token.
    pub authentication_timeout: Duration,
}

impl Connection {
    pub async fn serve(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        tls: Option<TlsAcceptor>,
    ) {
        let peer = self.peer.clone();
        let stream =
            InspectReader::new(stream, move |bytes| peer.record_received_bytes(bytes.len()));
        // The futures are boxed, so that a connection allocates memory only for the branch that it
        // executes.
        let serve_future = async {
            let Some(tls) = tls else { return Box::pin(self.serve_http(stream)).await };
            let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, tls.accept(stream));
            if let Ok(Ok(stream)) = Box::pin(handshake).await {
                Box::pin(self.serve_http(Box::new(stream))).await;
            }
        };
        self.peer.eviction_token.run_until_cancelled(serve_future).await;
    }

    async fn serve_http(&self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let mut builder = Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new()).max_buf_size(MAX_HEADER_BYTES);
        builder
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_TIMEOUT / 2)
            .keep_alive_timeout(PING_TIMEOUT)
            .max_concurrent_streams(4096)
            .max_header_list_size(MAX_HEADER_BYTES as u32)
            .max_frame_size(1 << 20)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        let peer = self.peer.clone();
        let service = self.router.clone().map_request(move |mut request: http::Request<_>| {
            request.extensions_mut().insert(peer.clone());
            request
        });
        let mut connection =
            pin!(builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)));
        if tokio::time::timeout(self.authentication_timeout, &mut connection).await.is_err() {
            if !self.peer.is_authenticated() {
                // Requests in progress, such as a public download, run to completion.
                connection.as_mut().graceful_shutdown();
            }
            let _ = connection.await;
        }
    }
}
