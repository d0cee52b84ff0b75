//! Real PostgreSQL and S3 servers. If `TEST_ON_SHARED_STORAGE` is set, every cluster uses them.

use gridci_test_dependencies::{Postgres, S3};

use super::Sandbox;

pub struct SharedStorage {
    pub postgres: Postgres,
    s3: S3,
}

impl SharedStorage {
    pub fn start() -> Option<Self> {
        Some(Self { postgres: Postgres::start()?, s3: S3::start()? })
    }

    /// Adds the S3 credentials to the environment of the commands of `sandbox`.
    pub fn add_credentials(&self, sandbox: &mut Sandbox) {
        sandbox
            .variables
            .extend(self.s3.get_env_vars().map(|(name, value)| (name, value.to_owned())));
    }

    /// Moves the database and the blobs of `sandbox` to this storage.
    pub fn migrate_sandbox(&self, sandbox: &mut Sandbox) {
        self.add_credentials(sandbox);
        sandbox
            .run_gridci(&["move", "--database", &self.postgres.format_url(), "--blobs", S3::URL])
            .assert_success();
    }
}
