//! The deployment's self-signed TLS certificate.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use serde::Deserialize;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;

use super::db::metadata;
use super::process_lock::lock_data_directory;
use super::{Result, Storage, write_private_file};

/// The paths of a certificate chain and its private key, both in PEM format.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsConfig {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// The PEM texts of a private key and its certificate, in that order.
type PemPair = (String, String);

impl TlsConfig {
    fn for_data_directory(root: &Path) -> Self {
        Self { certificate: root.join("tls/certificate.pem"), key: root.join("tls/key.pem") }
    }

    fn read_files(&self) -> Result<PemPair> {
        Ok((fs::read_to_string(&self.key)?, fs::read_to_string(&self.certificate)?))
    }

    fn write_files(&self, (key, certificate): &PemPair) -> Result<()> {
        write_private_file(&self.key, key.as_bytes())?;
        write_private_file(&self.certificate, certificate.as_bytes())
    }
}

/// Returns the deployment's self-signed certificate, which is generated on first use. It is never
/// renewed, because every token pins it.
pub fn get_or_create_certificate(storage: &Storage) -> Result<TlsConfig> {
    let _directory_lock = lock_data_directory(&storage.root)?;
    let paths = TlsConfig::for_data_directory(&storage.root);
    if !paths.certificate.exists() {
        paths.write_files(&generate_certificate()?)?;
    }
    if storage.database.is_shared() {
        let local_pair = paths.read_files()?;
        let shared_pair = get_or_insert_shared_certificate(storage, &local_pair)?;
        if shared_pair != local_pair {
            paths.write_files(&shared_pair)?;
        }
    }
    Ok(paths)
}

fn generate_certificate() -> Result<PemPair> {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let subject_names = [host, "localhost".into(), "127.0.0.1".into()];
    let subject_names = Vec::from_iter(subject_names.into_iter().filter(|name| name.is_ascii()));
    let certified_key = rcgen::generate_simple_self_signed(subject_names)
        .context("cannot generate a TLS certificate")?;
    Ok((certified_key.signing_key.serialize_pem(), certified_key.cert.pem()))
}

/// Returns the certificate in the database, after inserting `local_pair` if there is none. All
/// controllers use the first controller's certificate, because the tokens pin it.
fn get_or_insert_shared_certificate(storage: &Storage, local_pair: &PemPair) -> Result<PemPair> {
    let (name, Storage { database, keys, .. }) = (metadata::CERTIFICATE, storage);
    let ciphertext = match database.read(|db| metadata::get(db, name))? {
        Some(ciphertext) => ciphertext,
        None => {
            let ciphertext = keys.seal(name.as_bytes(), serde_json::to_vec(local_pair)?)?;
            database.write(|db| metadata::get_or_insert(db, name, &ciphertext))?
        }
    };
    Ok(serde_json::from_slice(&keys.open(name.as_bytes(), &ciphertext)?)?)
}

pub(super) fn copy_certificate(source: &Storage, destination: &Storage) -> Result<()> {
    let pem_pair = get_or_create_certificate(source)?.read_files()?;
    TlsConfig::for_data_directory(&destination.root).write_files(&pem_pair)
}

/// Reads the certificate chain at `path`. Fails if the file contains no certificate.
pub fn read_certificate_chain(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read the PEM file {}", path.display()))?;
    if chain.is_empty() {
        return Err(anyhow!("{} contains no certificate", path.display()).into());
    }
    Ok(chain)
}
