//! The concurrency groups of all runs: which cell holds each group, and which cells wait for it.

use std::collections::{HashMap, VecDeque};

use gridci_lang::workflow::Concurrency;
use gridci_proto::CellKey;

use crate::model::{Cell, Spec};

/// Identifies a concurrency group within a deployment.
#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct GroupKey {
    repository: String,
    namespace: Namespace,
    name: String,
}

/// Isolates concurrency groups by trust level. Untrusted code chooses its own group names, so it
/// must not share groups with trusted runs.
#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Namespace {
    Trusted,
    Fork { head_repository: String },
    Submitted { actor: String },
}

impl GroupKey {
    pub fn new(spec: &Spec, concurrency: &Concurrency) -> Self {
        let get_context = |path| spec.github.get_path(path).to_string();
        let namespace = match &*get_context("event_name") {
            _ if spec.is_submitted() => Namespace::Submitted { actor: get_context("actor") },
            // These events run the base repository's workflow, even for a pull request from a fork.
            "pull_request_target" | "workflow_run" => Namespace::Trusted,
            _ if spec.is_from_fork => Namespace::Fork {
                head_repository: get_context("event.pull_request.head.repo.full_name"),
            },
            _ => Namespace::Trusted,
        };
        Self {
            repository: spec.source.repository.to_lowercase(),
            namespace,
            name: concurrency.group.clone(),
        }
    }

    /// Returns the keys of all groups that `cell` must acquire.
    pub fn list_for_cell(spec: &Spec, cell: &Cell) -> Vec<Self> {
        cell.state
            .concurrency_groups
            .iter()
            .map(|concurrency| Self::new(spec, concurrency))
            .collect()
    }
}

/// The members of each concurrency group. The first member holds the group, and the others wait.
#[derive(Default)]
pub struct ConcurrencyGroups(HashMap<GroupKey, VecDeque<CellKey>>);

/// The result of an attempt to join a group.
pub enum JoinOutcome {
    /// The cell is a member. The `displaced_cells` must be cancelled.
    Joined { is_holder: bool, displaced_cells: Vec<CellKey> },
    /// The cell was rejected, because it belongs to a stale run and would displace a newer run.
    Stale,
    /// The cell was rejected, because the group has the maximum number of waiting members.
    QueueFull,
}

impl ConcurrencyGroups {
    /// Adds cell `key` to `group` according to the settings in `concurrency`. `is_stale` is the
    /// `Spec::is_stale` of its run.
    pub fn join(
        &mut self,
        group: GroupKey,
        key: CellKey,
        concurrency: &Concurrency,
        is_stale: bool,
    ) -> JoinOutcome {
        let members = self.0.entry(group).or_default();
        let replaces_waiting_member = concurrency.queue_length == 1;
        let displacement_threshold = if concurrency.cancel_in_progress { 1 } else { 2 };
        if is_stale
            && replaces_waiting_member
            && members.iter().filter(|member| member.run != key.run).count()
                >= displacement_threshold
        {
            return JoinOutcome::Stale;
        }
        if concurrency.queue_length > 1 && members.len() > concurrency.queue_length {
            return JoinOutcome::QueueFull;
        }
        let mut displaced_cells = Vec::new();
        if replaces_waiting_member {
            displaced_cells.extend(members.drain(members.len().min(1)..));
        }
        if concurrency.cancel_in_progress {
            displaced_cells.extend(members.front());
        }
        members.push_back(key);
        JoinOutcome::Joined { is_holder: members.front() == Some(&key), displaced_cells }
    }

    /// Appends cell `key` to `group` unconditionally, after a restart.
    pub fn restore_member(&mut self, group: GroupKey, key: CellKey) {
        self.0.entry(group).or_default().push_back(key);
    }

    /// Removes cell `key` from `group`. Returns the next holder if `key` held the group.
    pub fn leave(&mut self, group: &GroupKey, key: CellKey) -> Option<CellKey> {
        let members = self.0.get_mut(group)?;
        let was_holder = members.front() == Some(&key);
        members.retain(|member| *member != key);
        let first_member = members.front().copied();
        if first_member.is_none() {
            self.0.remove(group);
        }
        first_member.filter(|_| was_holder)
    }

    /// Replaces cell `old_key` with cell `new_key` at the same position in `group`.
    pub fn replace_member(&mut self, group: &GroupKey, old_key: CellKey, new_key: CellKey) {
        let members = self.0.get_mut(group).into_iter().flatten();
        members.filter(|member| **member == old_key).for_each(|member| *member = new_key);
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
