//! A job's current `GITHUB_TOKEN`, and the copies of it that a renewal must update.

use anyhow::Result;
use gridci_git::Remote;
use gridci_proto::TokenOffer;

use crate::workspace::{Workspace, WorkspacePath};

/// The value of a job's `GITHUB_TOKEN`.
#[derive(Default)]
pub struct JobToken {
    /// True if the controller issues and renews the token.
    is_renewable: bool,
    can_write: bool,
    current_value: String,
    /// Previous values, which variables that were evaluated earlier may still contain.
    previous_values: Vec<String>,
    /// The git config files through which checkouts read the token.
    credential_files: Vec<WorkspacePath>,
}

impl JobToken {
    pub fn new(offer: Option<&TokenOffer>) -> Self {
        Self {
            is_renewable: offer.is_some(),
            can_write: offer.is_some_and(|offer| offer.can_write),
            ..Self::default()
        }
    }

    /// Returns the current value, which is empty until a token has been issued.
    pub fn get_value(&self) -> &str {
        &self.current_value
    }

    pub fn set_value(&mut self, value: String) {
        let previous_value = std::mem::replace(&mut self.current_value, value);
        if !previous_value.is_empty() {
            self.previous_values.push(previous_value);
        }
    }

    /// Writes the credential of `remote` to every registered credential file.
    pub fn rewrite_credential_files(&self, remote: &Remote, workspace: &Workspace) -> Result<()> {
        self.credential_files.iter().try_for_each(|file| {
            workspace.rewrite_temp_file(file, remote.render_credential_config())
        })
    }

    /// Returns true if a checkout has stored a token with write access in a file that every later
    /// step can read.
    pub fn is_exposed_to_all_steps(&self) -> bool {
        self.can_write && !self.credential_files.is_empty()
    }

    pub(super) fn is_renewable(&self) -> bool {
        self.is_renewable
    }

    /// Registers `file`, in which a checkout stored this token, to be rewritten on renewal.
    pub(super) fn register_credential_file(&mut self, file: WorkspacePath) {
        self.credential_files.push(file);
    }

    /// Replaces each previous value in `text` with the current one.
    pub(super) fn replace_previous_values(&self, text: &mut String) {
        for previous_value in &self.previous_values {
            if text.contains(previous_value) {
                *text = text.replace(previous_value, &self.current_value);
            }
        }
    }
}
