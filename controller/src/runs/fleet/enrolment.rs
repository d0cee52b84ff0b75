//! Exchanges a runner token for a credential that is valid for only one host.

use std::sync::Arc;

use chrono::TimeDelta;
use gridci_common::{compute_sha256, now};
use gridci_proto::{Enrolment, RunnerId};

use super::error::{CredentialMisuse, SessionError};
use super::identity::validate_identity;
use crate::auth::{Principal, Role, generate_pinned_token};
use crate::storage::db::{Connection, audit, launches, tokens};
use crate::storage::{self, Storage};

/// Lifetime of an ephemeral runner's credential; longer than the maximum job duration.
const EPHEMERAL_LIFETIME: TimeDelta = TimeDelta::days(7);

/// Returns a new credential for the host in `enrolment`. `principal` and `token_digest` identify
/// the runner token that authenticated the request.
pub async fn enrol_runner(
    storage: &Arc<Storage>,
    principal: Principal,
    token_digest: String,
    enrolment: Enrolment,
) -> Result<String, SessionError> {
    if principal.runner_id.is_some() {
        return Err(CredentialMisuse::AlreadyEnrolled.into());
    }
    validate_identity(&enrolment.runner_id, &enrolment.name)?;
    let result = storage.run_blocking_limited(move |storage| {
        let credential = generate_pinned_token(storage, Role::Runner)?;
        let digest = compute_sha256(credential.as_bytes());
        let result = storage
            .database
            .write(|db| store_credential(db, &principal, &token_digest, enrolment, &digest))?;
        Ok(result.map(|()| credential))
    });
    Ok(result.await??)
}

/// Stores the credential whose SHA-256 is `digest`, and deletes the host's previous credentials.
fn store_credential(
    db: &Connection,
    parent: &Principal,
    parent_digest: &str,
    enrolment: Enrolment,
    digest: &str,
) -> storage::Result<Result<(), CredentialMisuse>> {
    let Enrolment { runner_id, name, is_ephemeral } = enrolment;
    let (runner_id, now) = (RunnerId(runner_id), now());
    let credential_name = match launches::get_launch_name(parent) {
        Some(launch) => {
            if !launches::claim_token(db, launch, &runner_id)? {
                return Ok(Err(CredentialMisuse::LaunchTokenClaimed));
            }
            launches::format_credential_name(launch)
        }
        None => format!("host:{name}:{}", &digest[..6]),
    };
    tokens::delete_by_runner(db, &runner_id, now)?;
    audit::record_entry(db, &parent.name, "runner.enrol", &format!("runner {name}"), now)?;
    let principal = Principal {
        expires_at: is_ephemeral.then(|| now + EPHEMERAL_LIFETIME),
        runner_id: Some(runner_id),
        ..Principal::new(credential_name, Role::Runner)
    };
    tokens::insert(db, digest, &principal, Some(parent_digest), now).map(Ok)
}
