//! The persistent credential that a host receives in exchange for a runner token.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gridci_common::compute_sha256;
use gridci_proto::Enrolment;
use gridci_proto::fleet_client::FleetClient;
use gridci_transport::{Address, Bearer};
use serde::{Deserialize, Serialize};
use tonic::Status;

const CREDENTIAL_FILE: &str = "credential";

/// A host's stored credential, and the URL of the controller that issued it.
#[derive(Serialize, Deserialize)]
pub struct Credential {
    pub url: String,
    pub token: String,
    /// The SHA-256 hash of the runner token that the host joined with.
    #[serde(rename = "joined_with")]
    runner_token_hash: String,
}

/// The token with which a runner authenticates to the controller.
pub enum RunnerAuth {
    Credential(String),
    /// A runner token, which is exchanged for a credential.
    RunnerToken(String),
}

impl RunnerAuth {
    pub fn token(&self) -> &str {
        let (Self::Credential(token) | Self::RunnerToken(token)) = self;
        token
    }
}

impl Credential {
    /// Reads the credential in `home`. Returns `None` if the runner has not joined a controller.
    pub fn read(home: &Path) -> Result<Option<Self>> {
        let path = home.join(CREDENTIAL_FILE);
        if !path.exists() {
            return Ok(None);
        }
        let text =
            std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        serde_json::from_slice(&text)
            .with_context(|| format!("{} is corrupt; remove it, and join again", path.display()))
    }

    /// Returns true if `token` differs from the runner token that the host joined with. The same
    /// token must not trigger a new enrolment: it may have expired, and it must not restore a
    /// revoked host.
    pub fn is_superseded_by(&self, token: &str) -> bool {
        self.runner_token_hash != compute_sha256(token.trim().as_bytes())
    }

    fn write(&self, home: &Path) -> Result<()> {
        let mut temp_file = tempfile::NamedTempFile::new_in(home)?;
        temp_file.write_all(&serde_json::to_vec(self)?)?;
        temp_file.as_file().sync_all()?;
        temp_file.persist(home.join(CREDENTIAL_FILE))?;
        Ok(())
    }
}

/// The controller's address, and the token with which the runner authenticates to it.
pub(super) struct ControllerAccess {
    pub address: Address,
    pub auth: RunnerAuth,
    /// The directory that contains the runner's ID and credential.
    pub identity_directory: PathBuf,
}

pub(super) enum EnrolmentError {
    Rpc(Status),
    /// The credential is invalid or cannot be stored.
    Credential(anyhow::Error),
}

impl ControllerAccess {
    /// Returns the host's bearer token. Sends `enrolment` first if it has only a runner token.
    pub async fn obtain_bearer(&self, enrolment: Enrolment) -> Result<Bearer, EnrolmentError> {
        let create_bearer =
            |token| Bearer::new(token).map_err(|error| EnrolmentError::Credential(error.into()));
        let configured_bearer = create_bearer(self.auth.token())?;
        let RunnerAuth::RunnerToken(token) = &self.auth else { return Ok(configured_bearer) };
        let is_ephemeral = enrolment.is_ephemeral;
        let response =
            FleetClient::new(configured_bearer.wrap_channel(self.address.create_channel()))
                .enrol(enrolment)
                .await
                .map_err(EnrolmentError::Rpc)?;
        let credential = Credential {
            url: self.address.to_string(),
            token: response.into_inner().token,
            runner_token_hash: compute_sha256(token.trim().as_bytes()),
        };
        if !is_ephemeral {
            tokio::task::block_in_place(|| credential.write(&self.identity_directory))
                .context("cannot store the host's credential")
                .map_err(EnrolmentError::Credential)?;
        }
        create_bearer(&credential.token)
    }
}
