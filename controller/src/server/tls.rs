//! Builds the TLS acceptor from a certificate and its private key.

use std::path::PathBuf;
use std::sync::Arc;

use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::{self, ServerConfig};

use crate::storage::StorageError;
use crate::storage::tls::{TlsConfig, read_certificate_chain};

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error(transparent)]
    Certificate(StorageError),
    #[error("cannot read the PEM file {}: {cause}", path.display())]
    Key { path: PathBuf, cause: pem::Error },
    #[error("the TLS certificate and key are unusable: {0}")]
    InvalidKeyPair(rustls::Error),
}

pub fn build_acceptor(tls: &TlsConfig) -> Result<TlsAcceptor, TlsError> {
    let chain = read_certificate_chain(&tls.certificate).map_err(TlsError::Certificate)?;
    let key = PrivateKeyDer::from_pem_file(&tls.key)
        .map_err(|cause| TlsError::Key { path: tls.key.clone(), cause })?;
    let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(TlsError::InvalidKeyPair)?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}
