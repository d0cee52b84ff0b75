//! The `audit` command, which reads the data directory directly, whether or not a controller is
//! running.

use std::process::ExitCode;

use anyhow::Result;
use gridci_controller::{AuditEntry, AuditQuery, Storage};

use crate::args::AuditArgs;
use crate::output::{print_json, print_table};

pub fn list_audit_entries(args: AuditArgs) -> Result<ExitCode> {
    let AuditArgs { limit, before, after, actor, action, json, data } = args;
    let query = AuditQuery { before, after, actor, action, limit };
    let storage = Storage::open_existing(&data.resolve_path()?)?;
    let entries = gridci_controller::list_audit_entries(&storage, &query)?;
    if json {
        print_json(&entries)?;
    } else {
        let to_row = |AuditEntry { id, time, actor, action, subject }| {
            [id.to_string(), time, actor, action, subject]
        };
        print_table(
            [">ID", "TIME", "ACTOR", "ACTION", "SUBJECT"],
            entries.into_iter().map(to_row),
        )?;
    }
    Ok(ExitCode::SUCCESS)
}
