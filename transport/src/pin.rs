//! Certificate pinning. A token ends in the SHA-256 fingerprint of its controller's self-signed
//! certificate, so a client can authenticate the controller before it sends the token.

use std::path::PathBuf;
use std::sync::Arc;

use gridci_common::compute_sha256;
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::crypto::{self, CryptoProvider};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use crate::AddressError;

/// The fingerprint is truncated to 160 bits so that a token fits on one line.
const FINGERPRINT_HEX_DIGITS: usize = 40;

fn compute_fingerprint(certificate: &[u8]) -> String {
    compute_sha256(certificate)[..FINGERPRINT_HEX_DIGITS].to_owned()
}

pub fn append_fingerprint(token: &str, certificate: &[u8]) -> String {
    format!("{token}_{}", compute_fingerprint(certificate))
}

/// Accepts a server certificate that matches the pinned fingerprint or is signed by a trusted
/// authority.
#[derive(Debug)]
pub(crate) struct PinVerifier {
    pin: Option<String>,
    /// The trusted certificate authorities. `None` selects the system's, which are loaded only if
    /// the certificate does not match `pin`.
    authorities: Option<Vec<CertificateDer<'static>>>,
    provider: Arc<CryptoProvider>,
}

impl PinVerifier {
    pub fn new(token: &str, ca_file: Option<&PathBuf>) -> Result<Arc<Self>, AddressError> {
        let read_certificates = |path: &PathBuf| {
            let certificates = CertificateDer::pem_file_iter(path).and_then(Iterator::collect);
            certificates
                .map_err(|cause| AddressError::UnreadableCaFile { path: path.clone(), cause })
        };
        Ok(Arc::new(Self {
            pin: token.trim().split('_').nth(3).map(str::to_owned),
            authorities: ca_file.map(read_certificates).transpose()?,
            provider: crypto::aws_lc_rs::default_provider().into(),
        }))
    }
}

impl ServerCertVerifier for PinVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.pin == Some(compute_fingerprint(certificate)) {
            return Ok(ServerCertVerified::assertion());
        }
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(
            self.authorities
                .clone()
                .unwrap_or_else(|| rustls_native_certs::load_native_certs().certs),
        );
        let build_error = |reason: String| {
            Error::General(format!(
                "its certificate is neither the one that the token pins, nor trusted by this system or by GRIDCI_CA ({reason})"
            ))
        };
        let webpki_verifier =
            WebPkiServerVerifier::builder_with_provider(roots.into(), self.provider.clone());
        let webpki_verifier =
            webpki_verifier.build().map_err(|error| build_error(error.to_string()))?;
        let result =
            webpki_verifier.verify_server_cert(certificate, intermediates, name, ocsp, now);
        result.map_err(|error| build_error(error.to_string()))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls12_signature(message, certificate, signature, algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.provider.signature_verification_algorithms;
        crypto::verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
