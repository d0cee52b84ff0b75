//! Connection setup from a runner or a client to the controller.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_util::future::select_ok;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint, Uri};

use crate::error::{AddressError, InvalidTokenError};
use crate::pin::PinVerifier;
use crate::{CONNECTION_WINDOW_BYTES, PING_TIMEOUT, STREAM_WINDOW_BYTES};

pub type Connection = InterceptedService<Channel, Bearer>;

/// The location of a deployment's controllers, with the TLS settings for connecting to them.
#[derive(Clone)]
pub struct Address {
    endpoint: Endpoint,
    /// The `host:port` of each controller. Only the leader listens.
    hosts: Arc<[String]>,
    display_url: String,
}

impl Address {
    /// Parses `urls`, a comma-separated list of the controller URLs of one deployment. Trusts the
    /// certificate that `token` pins, and the certificate authorities in the PEM file `ca_file` or,
    /// if that is `None`, those of the system.
    pub fn from_urls(
        urls: &str,
        ca_file: Option<&PathBuf>,
        token: &str,
    ) -> Result<Self, AddressError> {
        let uris: Vec<_> = urls
            .split(',')
            .map(|url| parse_controller_url(url.trim()))
            .collect::<Result<_, _>>()?;
        // `split` yields at least one item.
        let first_uri = &uris[0];
        if uris.iter().any(|uri| uri.scheme() != first_uri.scheme()) {
            return Err(AddressError::MixedSchemes(urls.to_owned()));
        }
        let (mut endpoint, mut default_port) = (Endpoint::from(first_uri.clone()), 80);
        if first_uri.scheme_str() == Some("https") {
            let verifier = PinVerifier::new(token, ca_file)?;
            endpoint = endpoint
                .tls_config_with_verifier(ClientTlsConfig::new(), verifier)
                .map_err(|cause| AddressError::Endpoint { url: urls.to_owned(), cause })?;
            default_port = 443;
        }
        let format_host = |uri: &Uri| {
            format!("{}:{}", uri.host().unwrap_or_default(), uri.port_u16().unwrap_or(default_port))
        };
        Ok(Self {
            endpoint,
            hosts: uris.iter().map(format_host).collect(),
            display_url: urls.to_owned(),
        })
    }

    pub fn from_socket_path(path: &Path) -> Result<Self, AddressError> {
        let display_url = format!("unix://{}", path.display());
        let endpoint = Endpoint::from_shared(display_url.clone())
            .map_err(|cause| AddressError::Endpoint { url: display_url.clone(), cause })?;
        Ok(Self { endpoint, hosts: Arc::default(), display_url })
    }

    /// Returns a new channel that connects on first use and reconnects after a failure.
    pub fn create_channel(&self) -> Channel {
        let endpoint = self.endpoint.clone().connect_timeout(Duration::from_secs(10));
        let endpoint = endpoint
            .http2_keep_alive_interval(PING_TIMEOUT / 2)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        if self.hosts.len() < 2 {
            return endpoint.connect_lazy();
        }
        let hosts = self.hosts.clone();
        endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
            connect_to_responsive_host(hosts.clone())
        }))
    }
}

fn parse_controller_url(url: &str) -> Result<Uri, AddressError> {
    let uri: Uri = url.parse().map_err(|_| AddressError::InvalidUrl(url.to_owned()))?;
    match (uri.scheme_str(), uri.host().map(is_loopback)) {
        (Some("http"), Some(true)) | (Some("https"), Some(_)) => Ok(uri),
        (Some("http"), Some(false)) => Err(AddressError::UnencryptedUrl(url.to_owned())),
        _ => Err(AddressError::InvalidUrl(url.to_owned())),
    }
}

/// Connects to the first of `hosts` that passes `probe_host`.
async fn connect_to_responsive_host(hosts: Arc<[String]>) -> io::Result<TokioIo<TcpStream>> {
    let (address, _) = select_ok(hosts.iter().map(|host| Box::pin(probe_host(host)))).await?;
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true).map(|()| TokioIo::new(stream))
}

/// Checks that the controller at `host` is responsive, and returns its address. The kernel accepts
/// connections even for a suspended controller, so this half-closes a connection and waits for the
/// controller to close it.
async fn probe_host(host: &str) -> io::Result<SocketAddr> {
    let mut stream = TcpStream::connect(host).await?;
    let address = stream.peer_addr()?;
    stream.shutdown().await?;
    let _ = stream.read_u8().await;
    Ok(address)
}

pub fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse();
    host == "localhost" || address.is_ok_and(|ip: std::net::IpAddr| ip.is_loopback())
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.display_url)
    }
}

/// An interceptor that adds a bearer token to every request.
#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Bearer {
    pub fn new(token: &str) -> Result<Self, InvalidTokenError> {
        let header = format!("Bearer {}", token.trim()).parse();
        let mut header: AsciiMetadataValue = header.map_err(|_| InvalidTokenError)?;
        header.set_sensitive(true);
        Ok(Self(header))
    }

    pub fn wrap_channel(&self, channel: Channel) -> Connection {
        InterceptedService::new(channel, self.clone())
    }
}

impl Interceptor for Bearer {
    fn call(
        &mut self,
        mut request: tonic::Request<()>,
    ) -> Result<tonic::Request<()>, tonic::Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}
