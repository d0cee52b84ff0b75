//! SHA-256 digests.

use std::io;

use aws_lc_rs::digest;

/// An incremental SHA-256 hasher.
pub struct Sha256(digest::Context);

impl Default for Sha256 {
    fn default() -> Self {
        Self(digest::Context::new(&digest::SHA256))
    }
}

impl Sha256 {
    pub fn update(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    pub fn into_digest(self) -> digest::Digest {
        self.0.finish()
    }

    pub fn into_hex(self) -> String {
        hex::encode(self.into_digest())
    }
}

impl io::Write for Sha256 {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.update(data);
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn compute_sha256(data: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, data))
}

/// Returns the name of the directory that holds the git objects of `repository` (`owner/name`), on
/// the controller and on runners.
pub fn compute_repository_key(repository: &str) -> String {
    compute_sha256(format!("{}\n", repository.to_lowercase()).as_bytes())[..32].to_owned()
}
