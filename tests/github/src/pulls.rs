//! The lifecycle of a pull request, and its test merge commit, which becomes stale as it does on
//! GitHub.

use serde_json::{Value, json};

use crate::clock::format_timestamp_ms;
use crate::http::{get_string, merge_objects};
use crate::pushes::render_commit;
use crate::state::{DEFAULT_BRANCH, DEFAULT_REF, ServerState, render_user};

const QUEUE_BOT: &str = "github-merge-queue[bot]";

#[derive(Default)]
pub struct PullRequest {
    pub number: u64,
    pub head_sha: String,
    /// The tip of the base branch at the last push to the head. It is not updated when the base
    /// branch moves.
    pub base_sha: String,
    pub is_open: bool,
    /// A sequence number that orders updates, because timestamps are equal while the clock is
    /// frozen.
    pub update_id: u64,
    id: u64,
    user: String,
    title: String,
    head_repo: String,
    head_branch: String,
    created_ms: i64,
    updated_ms: i64,
    merged_ms: Option<i64>,
    merged_by: Option<String>,
    /// `None` after the head or the base has changed, until a client requests the pull request.
    is_mergeable: Option<bool>,
    merge_commit_sha: Option<String>,
    merge_group: Option<Value>,
}

impl ServerState {
    pub fn find_pull(&self, repo: &str, number: u64) -> Option<&PullRequest> {
        self.repository(repo).pulls.iter().find(|pull| pull.number == number)
    }

    fn pull_mut(&mut self, repo: &str, number: u64) -> &mut PullRequest {
        let pull = self.repository_mut(repo).pulls.iter_mut().find(|pull| pull.number == number);
        pull.unwrap_or_else(|| panic!("{repo} has no pull request {number}"))
    }

    pub fn open_pull(&mut self, repo: &str, head_repo: &str, head_branch: &str, user: &str) -> u64 {
        let (id, created_ms) = (self.next_id(), self.clock.now_ms());
        let head = format!("refs/heads/{head_branch}");
        let title = self.get_git(head_repo).run(&["show", "--no-patch", "--format=%s", &head]);
        let pulls = &mut self.repository_mut(repo).pulls;
        let number = pulls.len() as u64 + 1;
        pulls.push(PullRequest {
            id,
            number,
            is_open: true,
            user: user.to_owned(),
            title,
            head_repo: head_repo.to_owned(),
            head_branch: head_branch.to_owned(),
            created_ms,
            ..PullRequest::default()
        });
        self.fetch_head(repo, number);
        self.emit_pull_event(repo, number, user, json!({ "action": "opened" }));
        number
    }

    /// Updates the open pull requests whose head or base is `branch` of `pushed_repo`, after that
    /// branch was moved or deleted.
    pub fn update_pulls_for_branch(
        &mut self,
        pushed_repo: &str,
        branch: &str,
        after: Option<&str>,
        user: &str,
    ) {
        let mut affected_pulls = Vec::new();
        for (repo, repository) in &mut self.repositories {
            for pull in repository.pulls.iter_mut().filter(|pull| pull.is_open) {
                if pull.head_repo == pushed_repo && pull.head_branch == branch {
                    affected_pulls.push((repo.clone(), pull.number, pull.head_sha.clone()));
                } else if repo == pushed_repo && branch == DEFAULT_BRANCH {
                    pull.is_mergeable = None;
                }
            }
        }
        for (repo, number, before) in affected_pulls {
            let action_fields = if let Some(after) = after {
                self.fetch_head(&repo, number);
                json!({ "action": "synchronize", "before": before, "after": after })
            } else {
                self.pull_mut(&repo, number).is_open = false;
                json!({ "action": "closed" })
            };
            self.emit_pull_event(&repo, number, user, action_fields);
        }
    }

    fn fetch_head(&mut self, repo: &str, number: u64) {
        let head_repo = self.pull_mut(repo, number).head_repo.clone();
        let (git, source) = (self.get_git(repo), self.get_git(&head_repo));
        let pull = self.pull_mut(repo, number);
        let head = format!("refs/pull/{number}/head");
        git.fetch(&source, &format!("+refs/heads/{}:{head}", pull.head_branch));
        (pull.head_sha, pull.base_sha) = (git.get_tip(&head), git.get_tip(DEFAULT_REF));
        pull.is_mergeable = None;
    }

    fn emit_pull_event(&mut self, repo: &str, number: u64, user: &str, action_fields: Value) {
        let update = (self.next_id(), self.clock.now_ms());
        let pull = self.pull_mut(repo, number);
        (pull.update_id, pull.updated_ms) = update;
        let pull = self.find_pull(repo, number).expect("the updated pull request exists");
        let pull_fields =
            json!({ "number": number, "pull_request": self.render_pull_details(repo, pull) });
        self.emit_event(repo, "pull_request", user, merge_objects(action_fields, pull_fields));
    }

    /// Recreates the test merge commit if it is stale. On a conflict, the previous commit is kept.
    pub fn update_test_merge(&mut self, repo: &str, number: u64) {
        let git = self.get_git(repo);
        let pull = self.pull_mut(repo, number);
        if !pull.is_open || pull.is_mergeable.is_some() {
            return;
        }
        let (base, head) = (git.get_tip(DEFAULT_REF), &pull.head_sha);
        let merge = git.merge(&base, head, "GitHub", &format!("Merge {head} into {base}"));
        pull.is_mergeable = Some(merge.is_some());
        if let Some(merge) = merge {
            git.run(&["update-ref", &format!("refs/pull/{number}/merge"), &merge]);
            pull.merge_commit_sha = Some(merge);
        }
    }

    fn create_merge_commit(&mut self, repo: &str, number: u64, user: &str) -> String {
        let git = self.get_git(repo);
        let pull = self.pull_mut(repo, number);
        assert!(pull.is_open, "pull request {number} is closed");
        let message = format!("Merge pull request #{number} from {}", pull.head_branch);
        let merge = git.merge(&git.get_tip(DEFAULT_REF), &pull.head_sha, user, &message);
        merge.unwrap_or_else(|| panic!("pull request {number} conflicts"))
    }

    pub fn merge_pull(&mut self, repo: &str, number: u64, user: &str) -> String {
        let (merge, now_ms) = (self.create_merge_commit(repo, number, user), self.clock.now_ms());
        let pull = self.pull_mut(repo, number);
        (pull.is_open, pull.merged_ms, pull.is_mergeable) = (false, Some(now_ms), None);
        pull.merge_commit_sha = Some(merge.clone());
        pull.merged_by = Some(user.to_owned());
        self.emit_pull_event(repo, number, user, json!({ "action": "closed" }));
        self.update_ref(repo, DEFAULT_REF, Some(&merge), user);
        let activity = self.repository_mut(repo).activity.last_mut();
        activity.expect("the merge has recorded a push activity")["activity_type"] =
            json!("pr_merge");
        merge
    }

    pub fn enqueue_pull(&mut self, repo: &str, number: u64) -> String {
        let git = self.get_git(repo);
        let (base, head) =
            (git.get_tip(DEFAULT_REF), self.create_merge_commit(repo, number, QUEUE_BOT));
        let reference = format!("refs/heads/gh-readonly-queue/{DEFAULT_BRANCH}/pr-{number}-{base}");
        git.run(&["update-ref", &reference, &head]);
        let group = json!({
            "head_sha": head,
            "head_ref": reference,
            "base_sha": base,
            "base_ref": DEFAULT_REF,
            "head_commit": render_commit(&git, &head),
        });
        let event = json!({ "action": "checks_requested", "merge_group": group });
        self.pull_mut(repo, number).merge_group = Some(group);
        self.emit_event(repo, "merge_group", QUEUE_BOT, event);
        head
    }

    pub fn dequeue_pull(&mut self, repo: &str, number: u64) {
        let group = self
            .pull_mut(repo, number)
            .merge_group
            .take()
            .expect("the pull request is in the merge queue");
        self.get_git(repo).run(&["update-ref", "-d", get_string(&group["head_ref"])]);
        let event = json!({ "action": "destroyed", "reason": "dequeued", "merge_group": group });
        self.emit_event(repo, "merge_group", QUEUE_BOT, event);
    }

    /// Renders `pull` as list endpoints do, without `merged`, `merged_by` and `mergeable`.
    pub fn render_pull_summary(&self, repo: &str, pull: &PullRequest) -> Value {
        let render_branch = |repo: &str, branch: &str, sha: &str| {
            let label = format!("{}:{branch}", self.repository(repo).owner);
            json!({ "label": label, "ref": branch, "sha": sha, "repo": self.render_repository(repo) })
        };
        json!({
            "id": pull.id,
            "number": pull.number,
            "state": if pull.is_open { "open" } else { "closed" },
            "draft": false,
            "title": pull.title,
            "user": render_user(&pull.user),
            "labels": [],
            "html_url": format!("{}/{repo}/pull/{}", self.url, pull.number),
            "created_at": format_timestamp_ms(pull.created_ms),
            "updated_at": format_timestamp_ms(pull.updated_ms),
            "merged_at": pull.merged_ms.map(format_timestamp_ms),
            "merge_commit_sha": pull.merge_commit_sha,
            "head": render_branch(&pull.head_repo, &pull.head_branch, &pull.head_sha),
            "base": render_branch(repo, DEFAULT_BRANCH, &pull.base_sha),
        })
    }

    pub fn render_pull_details(&self, repo: &str, pull: &PullRequest) -> Value {
        let details = json!({
            "merged": pull.merged_ms.is_some(),
            "merged_by": pull.merged_by.as_deref().map(render_user),
            "mergeable": pull.is_mergeable,
        });
        merge_objects(self.render_pull_summary(repo, pull), details)
    }
}
