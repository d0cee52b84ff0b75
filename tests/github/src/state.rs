//! The entire state of the fake server, protected by one mutex.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::app::{Manifest, Registration};
use crate::auth::Token;
use crate::checks::{Check, Status};
use crate::clock::Clock;
use crate::faults::FaultInjector;
use crate::git::Git;
use crate::limits::RateLimiter;
use crate::pulls::PullRequest;
use crate::webhooks::{Outbox, Webhooks};

pub const DEFAULT_BRANCH: &str = "main";
pub const DEFAULT_REF: &str = "refs/heads/main";
pub const MAINTAINER: &str = "maintainer";

/// The base of the URLs that GitHub's schema requires but the fake does not serve.
const UNSERVED_URL: &str = "https://github.invalid";
const USER_URL_FIELDS: [&str; 12] = [
    "url",
    "avatar_url",
    "events_url",
    "followers_url",
    "following_url",
    "gists_url",
    "html_url",
    "organizations_url",
    "received_events_url",
    "repos_url",
    "starred_url",
    "subscriptions_url",
];

#[derive(Clone)]
pub struct SharedState(Arc<Mutex<ServerState>>);

impl SharedState {
    pub fn new(state: ServerState) -> Self {
        Self(Arc::new(Mutex::new(state)))
    }

    /// Locks the state. Ignores poisoning, so that one invalid use causes only one panic.
    pub fn lock(&self) -> MutexGuard<'_, ServerState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct ServerState {
    pub url: String,
    pub clock: Clock,
    pub repositories: BTreeMap<String, Repository>,
    /// Installation ids, keyed by owner.
    pub installations: BTreeMap<String, u64>,
    /// Manifests that await conversion, keyed by code.
    pub manifests: BTreeMap<String, Manifest>,
    pub registration: Option<Registration>,
    pub tokens: Vec<Token>,
    /// User logins, keyed by token.
    pub personal_tokens: BTreeMap<String, String>,
    pub webhooks: Webhooks,
    pub rate_limiter: RateLimiter,
    pub faults: FaultInjector,
    pub browser_user: String,
    /// User logins, keyed by authorization code.
    pub sign_in_codes: BTreeMap<String, String>,
    /// GitHub Actions runs with their jobs, keyed by run id.
    pub actions_runs: BTreeMap<u64, (Value, Vec<Value>)>,
    pub is_down: bool,
    /// `(path_substring, status)`: requests whose path contains the substring are rejected with the
    /// status.
    pub path_rejection: Option<(String, u16)>,
    pub token_lifetime_ms: i64,
    pub requests: Vec<(String, String)>,
    pub violations: Vec<String>,
    last_id: u64,
    temp_directory: TempDir,
}

pub struct Repository {
    pub id: u64,
    pub owner: String,
    pub name: String,
    pub is_fork: bool,
    pub git: Git,
    pub roles: BTreeMap<String, String>,
    pub pulls: Vec<PullRequest>,
    pub checks: Vec<Check>,
    /// Commit statuses, keyed by commit id.
    pub statuses: BTreeMap<String, Vec<Status>>,
    pub activity: Vec<Value>,
}

impl ServerState {
    pub fn new(url: String, clock: Clock, outbox: Outbox) -> Self {
        Self {
            url,
            clock,
            repositories: BTreeMap::new(),
            installations: BTreeMap::new(),
            manifests: BTreeMap::new(),
            registration: None,
            tokens: Vec::new(),
            personal_tokens: BTreeMap::new(),
            webhooks: Webhooks::new(outbox),
            rate_limiter: RateLimiter::default(),
            faults: FaultInjector::default(),
            is_down: false,
            path_rejection: None,
            browser_user: String::new(),
            sign_in_codes: BTreeMap::new(),
            actions_runs: BTreeMap::new(),
            token_lifetime_ms: crate::clock::HOUR_MS,
            requests: Vec::new(),
            violations: Vec::new(),
            last_id: 1000,
            temp_directory: tempfile::tempdir().expect("a temporary directory"),
        }
    }

    /// Returns a new id. All kinds of id share one sequence, so a client that uses the wrong kind
    /// gets a 404.
    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn add_repository(&mut self, repo: &str, is_fork: bool) -> &mut Repository {
        assert!(!self.repositories.contains_key(repo), "{repo} exists already");
        let (owner, name) = repo.split_once('/').expect("a repository is named owner/name");
        if !is_fork {
            let installation_id = self.next_id();
            self.installations.entry(owner.to_owned()).or_insert(installation_id);
        }
        let id = self.next_id();
        self.repositories.entry(repo.to_owned()).or_insert(Repository {
            id,
            owner: owner.to_owned(),
            name: name.to_owned(),
            is_fork,
            git: Git::init(
                self.temp_directory.path().join(format!("{id}.git")),
                self.clock.clone(),
            ),
            roles: [MAINTAINER, owner].map(|user| (user.to_owned(), "admin".to_owned())).into(),
            pulls: Vec::new(),
            checks: Vec::new(),
            statuses: BTreeMap::new(),
            activity: Vec::new(),
        })
    }

    pub fn repository(&self, repo: &str) -> &Repository {
        self.repositories.get(repo).unwrap_or_else(|| panic!("repository {repo} does not exist"))
    }

    pub fn repository_mut(&mut self, repo: &str) -> &mut Repository {
        self.repositories
            .get_mut(repo)
            .unwrap_or_else(|| panic!("repository {repo} does not exist"))
    }

    pub fn get_git(&self, repo: &str) -> Git {
        self.repository(repo).git.clone()
    }

    /// Returns the id of the installation that covers `repository`. The App is installed on every
    /// repository except forks.
    pub fn find_installation(&self, repository: &Repository) -> Option<u64> {
        self.installations.get(&repository.owner).copied().filter(|_| !repository.is_fork)
    }

    pub fn render_repository(&self, repo: &str) -> Value {
        let repository = self.repository(repo);
        json!({
            "id": repository.id,
            "name": repository.name,
            "full_name": repo,
            "owner": render_user(&repository.owner),
            "default_branch": DEFAULT_BRANCH,
            "private": true,
            "fork": repository.is_fork,
            "url": format!("{}/api/v3/repos/{repo}", self.url),
            "html_url": format!("{}/{repo}", self.url),
            "clone_url": format!("{}/{repo}.git", self.url),
        })
    }
}

impl Repository {
    /// Returns the permission of `user`: `admin`, `write`, `read` or `none`.
    pub fn get_permission(&self, user: &str) -> &str {
        match self.roles.get(user).map(String::as_str) {
            Some("maintain") => "write",
            Some("triage") | None => "read",
            Some(role) => role,
        }
    }
}

pub fn render_user(login: &str) -> Value {
    let id = login.bytes().fold(0u32, |id, byte| id.wrapping_mul(31).wrapping_add(byte.into()));
    let kind = if login.ends_with("[bot]") { "Bot" } else { "User" };
    let mut user = json!({
        "login": login,
        "id": id,
        "node_id": format!("U_{id}"),
        "gravatar_id": "",
        "type": kind,
        "site_admin": false,
    });
    for field in USER_URL_FIELDS {
        user[field] = json!(format!("{UNSERVED_URL}/users/{id}/{field}"));
    }
    user
}

pub fn generate_random_hex(byte_count: usize) -> String {
    let mut random_bytes = vec![0; byte_count];
    aws_lc_rs::rand::fill(&mut random_bytes).expect("random bytes");
    hex::encode(random_bytes)
}
