//! Requests and records a maintainer's approval of a commit from a fork.

use std::sync::Arc;

use tokio::sync::Notify;

use crate::github::checks::standalone;
use crate::github::clock::Clock;
use crate::github::error::{Rejection, Result};
use crate::github::inbox::Inbox;
use crate::storage::Storage;
use crate::storage::db::audit;
use crate::storage::db::github::deliveries::{self, Delivery};
use crate::storage::db::github::triggers::{self, StandaloneCheck, Trigger, TriggerDetails};
use crate::storage::writer::Writer;

#[derive(Clone)]
pub struct Approvals {
    /// The name of the check that requests an approval, and later shows it.
    pub(in crate::github) check_name: String,
    pub(in crate::github) storage: Arc<Storage>,
    pub(in crate::github) writer: Writer,
    pub(in crate::github) inbox: Inbox,
    pub(in crate::github) trigger_signal: Arc<Notify>,
    pub(in crate::github) clock: Clock,
}

impl Approvals {
    /// Approves the commit `sha` on behalf of `actor`, and resumes the deliveries that await it.
    pub async fn approve_commit(&self, repository: &str, sha: &str, actor: &str) -> Result<()> {
        let check = standalone::build_approved_check(actor);
        let trigger = self.build_trigger(&repository.to_lowercase(), &sha.to_lowercase(), check);
        let (actor, now) = (actor.to_owned(), (self.clock)());
        let is_requested = self.writer.call(move |transaction| {
            let (db, Trigger { repository, sha, name, .. }) = (transaction.db, &trigger);
            let commit_triggers = triggers::list_by_commit(db, repository, sha)?;
            let is_requested =
                commit_triggers.iter().any(|existing_trigger| existing_trigger.name == *name);
            if is_requested {
                deliveries::approve_commit(db, repository, sha, &actor, now)?;
                triggers::insert(db, &trigger)?;
                let subject = format!("{sha} of {repository}");
                audit::record_entry(db, &actor, "commit.approve", &subject, now)?;
            }
            Ok(is_requested)
        });
        if !is_requested.await? {
            let (repository, sha) = (repository.to_owned(), sha.to_owned());
            return Err(Rejection::ApprovalNotRequested { repository, sha }.into());
        }
        self.inbox.notify_worker();
        self.trigger_signal.notify_one();
        Ok(())
    }

    pub(super) async fn is_approved(&self, repository: &str, sha: &str) -> Result<bool> {
        let (repository, sha) = (repository.to_owned(), sha.to_owned());
        Ok(self.storage.read(move |db| deliveries::is_approved(db, &repository, &sha)).await?)
    }

    /// Defers `delivery` until the commit `sha` is approved, and creates the approval check. No
    /// content of the fork is fetched or read before the approval.
    pub(super) async fn request_approval(&self, delivery: &Delivery, sha: &str) -> Result<()> {
        let check = standalone::build_approval_request_check(&delivery.repository, sha);
        let trigger = self.build_trigger(&delivery.repository, sha, check);
        let guid = delivery.guid.clone();
        let deferral = self.writer.call(move |transaction| {
            if deliveries::defer_until_approved(transaction.db, &guid, &trigger.sha)? {
                triggers::insert(transaction.db, &trigger)?;
            }
            Ok(())
        });
        deferral.await?;
        self.trigger_signal.notify_one();
        Ok(())
    }

    fn build_trigger(&self, repository: &str, sha: &str, check: StandaloneCheck) -> Trigger {
        Trigger {
            repository: repository.to_owned(),
            event_key: format!("approval {sha} {}", check.conclusion),
            name: self.check_name.clone(),
            sha: sha.to_owned(),
            details: TriggerDetails { standalone_check: Some(check), ..TriggerDetails::default() },
            ..Trigger::default()
        }
    }
}
