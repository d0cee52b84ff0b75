//! Helpers that run a test on each database backend.

use gridci_test_dependencies::Postgres;

use super::{Database, Location};
use crate::storage::Result;

pub fn run_on_each_database(test: impl Fn(&Database) -> Result<()>) {
    let directory = tempfile::tempdir().unwrap();
    test(&Database::open(Location::Sqlite(directory.path().join("test.db"))).unwrap()).unwrap();
    run_on_postgres(test);
}

fn run_on_postgres(test: impl Fn(&Database) -> Result<()>) {
    if let Some(server) = Postgres::start() {
        test(&Database::open(Location::from_postgres_url(&server.format_url()).unwrap()).unwrap())
            .unwrap();
    }
}
