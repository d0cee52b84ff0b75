//! Storage and JSON representation of check runs and commit statuses.

use serde_json::{Value, json};

use crate::http::merge_objects;
use crate::state::{Repository, ServerState};

/// A check run. String fields that were never set are empty.
#[derive(Clone, Debug, Default)]
pub struct Check {
    pub id: u64,
    pub name: String,
    pub head_sha: String,
    pub external_id: String,
    pub status: String,
    pub conclusion: Option<String>,
    pub title: String,
    pub summary: String,
    pub text: String,
    pub details_url: String,
    pub annotations: Vec<Value>,
    pub actions: Vec<Value>,
    /// Every status that the check run has had, without consecutive duplicates.
    pub status_history: Vec<String>,
    pub updated_ms: i64,
}

/// A commit status. String fields that were not set are empty.
#[derive(Clone, Debug)]
pub struct Status {
    pub id: u64,
    pub context: String,
    pub state: String,
    pub description: String,
    pub target_url: String,
}

impl Repository {
    pub fn list_checks(&self, sha: &str) -> impl DoubleEndedIterator<Item = &Check> {
        self.checks.iter().filter(move |check| check.head_sha == sha)
    }

    pub fn find_check(&self, id: u64) -> Option<&Check> {
        self.checks.iter().find(|check| check.id == id)
    }
}

impl ServerState {
    pub fn render_check(&self, repo: &str, check: &Check) -> Value {
        json!({
            "id": check.id,
            "name": check.name,
            "head_sha": check.head_sha,
            "external_id": check.external_id,
            "status": check.status,
            "conclusion": check.conclusion,
            "details_url": check.details_url,
            "html_url": format!("{}/{repo}/runs/{}", self.url, check.id),
            "output": {
                "title": none_if_empty(&check.title),
                "summary": none_if_empty(&check.summary),
                "text": none_if_empty(&check.text),
                "annotations_count": check.annotations.len(),
            },
            "check_suite": self.render_check_suite(&check.head_sha),
            "app": self.render_app(),
            "pull_requests": [],
        })
    }

    /// Renders a check suite without a branch or pull requests, as GitHub does for a fork, so that
    /// a client cannot rely on either.
    pub fn render_check_suite(&self, sha: &str) -> Value {
        json!({ "head_sha": sha, "head_branch": null, "pull_requests": [], "app": self.render_app() })
    }

    pub fn emit_check_event(&mut self, repo: &str, id: u64, sender: &str, action_fields: Value) {
        let check =
            self.repository(repo).find_check(id).expect("a check run with this `id` exists");
        let check_fields = json!({ "check_run": self.render_check(repo, check) });
        self.emit_event(repo, "check_run", sender, merge_objects(action_fields, check_fields));
    }
}

impl Status {
    pub fn to_json(&self) -> Value {
        json!({
            "id": self.id,
            "context": self.context,
            "state": self.state,
            "description": none_if_empty(&self.description),
            "target_url": none_if_empty(&self.target_url),
        })
    }
}

fn none_if_empty(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}
