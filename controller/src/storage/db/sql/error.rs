//! Errors that a database backend reports, and their classification.

use std::error::Error;

use itertools::Itertools;

/// SQLSTATE classes: connection exception, invalid transaction state, transaction rollback,
/// insufficient resources, operator intervention and system error.
const OUTAGE_SQLSTATE_CLASSES: [&str; 6] = ["08", "25", "40", "53", "57", "58"];

#[derive(Debug, thiserror::Error)]
pub enum DatabaseError {
    #[error("{}", format_with_sources(.0))]
    Sqlite(rusqlite::Error),
    #[error("{}", format_with_sources(.0))]
    Postgres(tokio_postgres::Error),
    #[error("the database server did not respond before the timeout")]
    Timeout,
}

impl DatabaseError {
    /// Returns true if the cause is the database's state, such as a full disk, and not the
    /// statement or its parameters.
    pub fn is_outage(&self) -> bool {
        use rusqlite::ErrorCode::*;
        match self {
            Self::Sqlite(error) => matches!(
                error.sqlite_error_code(),
                Some(
                    DiskFull
                        | SystemIoFailure
                        | DatabaseBusy
                        | DatabaseLocked
                        | OutOfMemory
                        | ReadOnly
                        | CannotOpen
                )
            ),
            Self::Postgres(error) => error.code().is_some_and(|state| {
                OUTAGE_SQLSTATE_CLASSES.iter().any(|class| state.code().starts_with(class))
            }),
            Self::Timeout => false,
        }
    }
}

/// Formats `error` followed by its sources, which contain the server's message.
fn format_with_sources(error: &dyn Error) -> String {
    std::iter::successors(Some(error), |&error| error.source()).join(": ")
}
