//! The deployment's secret key, which encrypts secrets and signs job tokens and sessions.

use std::path::{Path, PathBuf};

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hmac;
use gridci_common::{generate_random_bytes, generate_random_hex};

use super::{Result, StorageError, write_private_file};

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("{} is corrupt; restore it from a backup", path.display())]
    CorruptFile { path: PathBuf },
    #[error("cannot encrypt a secret")]
    Encryption,
    #[error("cannot decrypt a secret: it was encrypted with another key, or is corrupt")]
    Decryption,
}

/// The two keys in the key file: 32 bytes for HMAC-SHA256, then 32 bytes for AES-256-GCM.
pub struct Keys {
    signing_key: hmac::Key,
    encryption_key: LessSafeKey,
}

impl Keys {
    /// Loads the key file at `path`. If the file does not exist, generates it, readable only by its
    /// owner.
    pub fn load(path: &Path) -> Result<Self> {
        if !path.exists() {
            write_private_file(path, (generate_random_hex::<64>()? + "\n").as_bytes())?;
        }
        let text = std::fs::read_to_string(path).map_err(StorageError::for_file("read", path))?;
        Ok(Self::parse(&text).ok_or_else(|| KeyError::CorruptFile { path: path.to_owned() })?)
    }

    fn parse(text: &str) -> Option<Self> {
        let key_material = hex::decode(text.trim()).ok()?;
        let (signing_key, encryption_key) = key_material.split_at_checked(32)?;
        Some(Self {
            signing_key: hmac::Key::new(hmac::HMAC_SHA256, signing_key),
            encryption_key: LessSafeKey::new(UnboundKey::new(&AES_256_GCM, encryption_key).ok()?),
        })
    }

    /// Returns `claim.signature`. The signature is valid only for `purpose`.
    pub fn sign(&self, purpose: &str, claim: &str) -> String {
        format!("{claim}.{}", self.compute_hmac(purpose, claim))
    }

    pub fn compute_hmac(&self, purpose: &str, text: &str) -> String {
        hex::encode(hmac::sign(&self.signing_key, format!("{purpose}\n{text}").as_bytes()))
    }

    /// Returns the claim of `signed_claim` if [`sign`](Self::sign) produced it for `purpose`.
    pub fn verify<'a>(&self, purpose: &str, signed_claim: &'a str) -> Option<&'a str> {
        let (claim, signature) = signed_claim.rsplit_once('.')?;
        hmac::verify(
            &self.signing_key,
            format!("{purpose}\n{claim}").as_bytes(),
            &hex::decode(signature).ok()?,
        )
        .ok()?;
        Some(claim)
    }

    /// Encrypts `data`, bound to `associated_data` such as a run id, so that the ciphertext cannot
    /// be decrypted in another context.
    pub fn seal(&self, associated_data: &[u8], mut data: Vec<u8>) -> Result<String> {
        let nonce = generate_random_bytes::<NONCE_LEN>()?;
        let seal_result = self.encryption_key.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(associated_data),
            &mut data,
        );
        seal_result.map_err(|_| KeyError::Encryption)?;
        Ok(hex::encode(nonce) + &hex::encode(data))
    }

    /// Decrypts the result of [`seal`](Self::seal) for the same `associated_data`.
    pub fn open(&self, associated_data: &[u8], ciphertext: &str) -> Result<Vec<u8>> {
        let mut bytes = hex::decode(ciphertext).map_err(|_| KeyError::Decryption)?;
        let plaintext = bytes.split_first_chunk_mut().and_then(|(nonce, data)| {
            self.encryption_key
                .open_in_place(
                    Nonce::assume_unique_for_key(*nonce),
                    Aad::from(associated_data),
                    data,
                )
                .ok()
        });
        Ok(plaintext.ok_or(KeyError::Decryption)?.to_vec())
    }
}
