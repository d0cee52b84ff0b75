//! The effects of a ref update: repository activity, webhook events and pull request updates.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::clock::format_timestamp_ms;
use crate::git::{Git, format_email};
use crate::state::{ServerState, render_user};

const ZERO_OID: &str = "0000000000000000000000000000000000000000";

impl ServerState {
    /// Sets `reference` to `after`, or deletes it if `after` is `None`, as a push by `user` would.
    pub fn update_ref(&mut self, repo: &str, reference: &str, after: Option<&str>, user: &str) {
        let git = self.get_git(repo);
        let before = git.resolve(reference);
        assert!(
            before.is_some() || after.is_some(),
            "cannot delete {reference}: it does not exist"
        );
        git.run(&["update-ref", reference, after.unwrap_or(ZERO_OID)]);
        self.record_push(repo, reference, before.as_deref(), after, user);
    }

    /// Records the activity and emits the events for a ref that has already been updated.
    pub fn record_push(
        &mut self,
        repo: &str,
        reference: &str,
        before: Option<&str>,
        after: Option<&str>,
        user: &str,
    ) {
        let git = self.get_git(repo);
        let branch = reference.strip_prefix("refs/heads/");
        let is_forced =
            before.zip(after).is_some_and(|(old_sha, new_sha)| !git.is_ancestor(old_sha, new_sha));
        let pushed_commits = match (branch.zip(after), before) {
            (None, _) => String::new(),
            (Some((_, after)), Some(before)) => git.run(&["rev-list", after, "--not", before]),
            (Some((branch, after)), None) => {
                git.run(&["rev-list", after, "--not", "--exclude", branch, "--branches"])
            }
        };
        let push = json!({
            "ref": reference,
            "before": before.unwrap_or(ZERO_OID),
            "after": after.unwrap_or(ZERO_OID),
            "created": before.is_none(),
            "deleted": after.is_none(),
            "forced": is_forced,
            "commits": pushed_commits.lines().rev().map(|sha| render_commit(&git, sha)).collect_vec(),
            "head_commit": after.and_then(|id| git.resolve(id)).map(|sha| render_commit(&git, &sha)),
            "pusher": { "name": user, "email": format_email(user) },
        });
        // The activity list does not include tags.
        if branch.is_some() {
            let activity = json!({
                "id": self.next_id(),
                "ref": reference,
                "before": push["before"],
                "after": push["after"],
                "timestamp": format_timestamp_ms(self.clock.now_ms()),
                "actor": render_user(user),
                "activity_type": match (before, after) {
                    (None, _) => "branch_creation",
                    (_, None) => "branch_deletion",
                    _ if is_forced => "force_push",
                    _ => "push",
                },
            });
            self.repository_mut(repo).activity.push(activity);
        }
        self.emit_event(repo, "push", user, push);
        if let Some(branch) = branch {
            self.update_pulls_for_branch(repo, branch, after, user);
        }
    }
}

pub fn render_commit(git: &Git, sha: &str) -> Value {
    let fields = git.run(&["show", "--no-patch", "--format=%T%x00%an%x00%ae%x00%cI%x00%B", sha]);
    let (tree, name, email, time, message) =
        fields.splitn(5, '\0').collect_tuple().expect("`git show` prints five fields");
    let changes =
        git.list_changes(&["--diff-merges=first-parent", sha]).into_iter().into_group_map();
    let get_paths = |change| changes.get(change).cloned().unwrap_or_default();
    json!({
        "id": sha,
        "tree_id": tree,
        "message": message,
        "timestamp": time,
        "author": { "name": name, "email": email },
        "added": get_paths("added"),
        "modified": get_paths("modified"),
        "removed": get_paths("removed"),
    })
}
