//! The errors of configuring a connection, and the description of a failed request.

use std::error::Error;
use std::path::PathBuf;

use tokio_rustls::rustls::pki_types::pem;

#[derive(Debug, thiserror::Error)]
pub enum AddressError {
    #[error("'{0}' is not a controller's URL, such as http://127.0.0.1:7878")]
    InvalidUrl(String),
    #[error("{0} would send the token unencrypted; use https:// for any host except loopback")]
    UnencryptedUrl(String),
    #[error("{0} mixes http and https")]
    MixedSchemes(String),
    #[error("cannot read {}: {cause}", .path.display())]
    UnreadableCaFile { path: PathBuf, cause: pem::Error },
    #[error("cannot configure the connection to {url}: {}", find_root_cause(.cause))]
    Endpoint { url: String, cause: tonic::transport::Error },
}

#[derive(Debug, thiserror::Error)]
#[error("the token contains characters that are not valid in an HTTP header")]
pub struct InvalidTokenError;

/// Returns the root cause if `status` is a transport error, and the controller's message otherwise.
pub fn describe_status(status: &tonic::Status) -> String {
    let Some(root_cause) = status.source().map(find_root_cause) else {
        return status.message().to_owned();
    };
    // rustls reports a terminated peer with this text. In a response body, HTTP/2 wraps that
    // `io::Error` without exposing it as a source, so its kind is unavailable.
    let description = root_cause.to_string();
    if description.contains("close_notify") {
        return "cannot reach the controller: the connection was closed".into();
    }
    format!("cannot reach the controller: {description}")
}

fn find_root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, find_root_cause)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use gridci_proto::RunRef;
    use gridci_proto::runs_client::RunsClient;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;
    use tokio_rustls::TlsAcceptor;
    use tokio_rustls::rustls::ServerConfig;
    use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
    use tokio_rustls::rustls::pki_types::PrivateKeyDer;

    use super::*;
    use crate::{Address, pin};

    /// Returns an acceptor with a self-signed certificate, and a token that pins the certificate.
    fn create_acceptor() -> (TlsAcceptor, String) {
        let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
        let mut config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![identity.cert.der().clone()], key)
            .unwrap();
        config.alpn_protocols = vec![b"h2".to_vec()];
        let token = pin::append_fingerprint("gridci_user_secret", identity.cert.der());
        (Arc::new(config).into(), token)
    }

    /// Returns the status of a request to a server that sends `response_frames` and then closes the
    /// connection without a TLS `close_notify` alert.
    async fn send_request_to_closing_server(response_frames: &[u8]) -> tonic::Status {
        let (acceptor, token) = create_acceptor();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let server = async {
            let mut stream = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
            // Skip the HTTP/2 preface, and all frames up to the header of the HEADERS frame.
            stream.read_exact(&mut [0; 24]).await.unwrap();
            loop {
                let [length @ .., frame_type] = stream.read_u32().await.unwrap().to_be_bytes();
                if frame_type == 1 {
                    break;
                }
                let payload_bytes = u32::from_be_bytes([0, length[0], length[1], length[2]]);
                stream.read_exact(&mut vec![0; 5 + payload_bytes as usize]).await.unwrap();
            }
            stream.write_all(response_frames).await.unwrap();
            stream.flush().await.unwrap();
            // Closing a socket with unread data would send a reset, so only half-close it.
            let (mut socket, _) = stream.into_inner();
            socket.shutdown().await.unwrap();
            socket
        };
        let address = Address::from_urls(&url, None, &token).unwrap();
        let mut client = RunsClient::new(address.create_channel());
        let (result, _socket) = tokio::join!(client.show(RunRef::default()), server);
        result.unwrap_err()
    }

    #[tokio::test]
    async fn tls_connection_closed_before_or_during_response_is_described_as_closed() {
        // An empty SETTINGS frame, and a HEADERS frame with `:status: 200` on stream 1.
        let response_headers = [0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0, 1, 1, 4, 0, 0, 0, 1, 0x88];
        for response_frames in [&[][..], &response_headers] {
            assert_eq!(
                describe_status(&send_request_to_closing_server(response_frames).await),
                "cannot reach the controller: the connection was closed"
            );
        }
    }
}
