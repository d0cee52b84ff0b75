//! Tests the GitHub integration with a fake GitHub and a real controller and runner.

mod checks;
mod connection;
mod faults;
mod follow_up_events;
mod forks;
mod pages;
mod secrets;
mod separation;
mod triggers;

use std::sync::LazyLock;

use gridci_fake_github::{Check, GitHub};
use reqwest::blocking::Client;
use serde_json::Value;

use crate::support::{Cluster, Output, Process, Sandbox, WORKFLOW, run_command, wait_until};

pub const REPO: &str = "acme/lib";
const SUMMARY_CHECK: &str = "gridci / ci.yml";
const PUSH_SUMMARY_CHECK: &str = "gridci / ci.yml (push)";

/// How the controller authenticates to GitHub and receives events.
#[derive(Clone, Copy, PartialEq)]
pub enum ConnectionMode {
    Webhook,
    Polling,
    PersonalToken,
}

/// A fake GitHub with the repository `REPO`, and a connected controller with one runner.
pub struct GitHubFixture {
    runner: Option<Process>,
    pub cluster: Cluster,
    github: GitHub,
}

impl GitHubFixture {
    pub fn new(workflow: &str) -> Self {
        Self::with_settings(ConnectionMode::Webhook, &[(WORKFLOW, workflow)], "")
    }

    /// Creates `REPO` with `files` and connects a controller to it. `settings` contains the lines
    /// of the controller's `github` section.
    pub fn with_settings(mode: ConnectionMode, files: &[(&str, &str)], settings: &str) -> Self {
        let (github, sandbox) = (GitHub::start(), Sandbox::new(""));
        github.create_repository(REPO, files);
        let repository_flags = ["--repo", REPO, "--github-url", &github.url()];
        if mode == ConnectionMode::PersonalToken {
            let token =
                sandbox.write_file("token", github.create_personal_token("maintainer") + "\n");
            run_command(
                sandbox
                    .build_gridci_command(&["github", "token"])
                    .args(repository_flags)
                    .stdin(std::fs::File::open(token).unwrap()),
            )
            .assert_success()
            .assert_stderr_contains(&["as maintainer"]);
        } else {
            let mut setup =
                sandbox.build_gridci_command(&["github", "setup", "--name=gridci", "--org=acme"]);
            // The controller has no port yet, so the App's webhook URL is updated after it starts.
            setup.args(repository_flags).args(
                (mode == ConnectionMode::Webhook).then_some("--public-url=http://127.0.0.1:9"),
            );
            let mut setup = sandbox.spawn_process("setup", &mut setup);
            submit_manifest(&sandbox.wait_for_value("setup.err", "GitHub:\n  ", '\n'));
            assert_eq!(setup.wait_for_exit(), Some(0), "{}", sandbox.read_file("setup.err"));
        }
        let settings = settings.replace('\n', "\n  ");
        let cluster = Cluster::start_preconfigured(
            sandbox,
            &format!("github:\n  poll-interval: 200ms\n  {settings}"),
        );
        if mode == ConnectionMode::Webhook {
            github.set_webhook_url(&format!("{}/github/webhook", cluster.url));
        }
        cluster.sandbox.wait_for_text("controller.err", "watching acme/lib");
        Self { runner: Some(cluster.start_runner("host", "", &["--slots=4"])), cluster, github }
    }

    pub fn push_commit(&self, branch: &str, files: &[(&str, &str)]) -> String {
        self.github.push_commit(REPO, branch, "maintainer", "A change", files)
    }

    /// Pushes `files` to `branch`, opens a pull request, and returns its head commit.
    fn open_pull_request(&self, branch: &str, files: &[(&str, &str)]) -> String {
        let head = self.push_commit(branch, files);
        self.github.open_pull(REPO, REPO, branch, "maintainer");
        head
    }

    /// Waits until the check `name` on `commit` has `state` as its status or conclusion, and
    /// returns the check.
    #[track_caller]
    fn wait_for_check(&self, commit: &str, name: &str, state: &str) -> Check {
        let find_check = || {
            self.github
                .find_latest_check(REPO, commit, name)
                .filter(|check| check.conclusion.as_ref().unwrap_or(&check.status) == state)
        };
        let mut matching_check = None;
        wait_until(&format!("'{name}' is {state}"), || {
            matching_check = find_check();
            matching_check.is_some()
        });
        matching_check.unwrap()
    }

    /// Returns all runs, oldest first.
    fn list_runs(&self) -> Vec<Value> {
        self.cluster
            .run_client(&["runs", "--json"])
            .parse_json()
            .as_array()
            .unwrap()
            .iter()
            .rev()
            .cloned()
            .collect()
    }

    /// Waits until the controller has processed all earlier events. Events are processed in order,
    /// so this pushes a marker commit and waits for its check.
    fn wait_for_events(&self) {
        self.github.wait_for_deliveries();
        let marker = self.push_commit(
            &format!("marker-{}", self.github.now_ms()),
            &[(".github/workflows/marker.yml", "broken")],
        );
        self.wait_for_check(&marker, "gridci / marker.yml (push)", "failure");
    }

    pub fn run_with_stdin(&self, arguments: &[&str], value: &str) -> Output {
        let input = std::fs::File::open(self.cluster.sandbox.write_file("value", value)).unwrap();
        run_command(self.cluster.build_command(&self.cluster.admin_token, arguments).stdin(input))
    }
}

impl Drop for GitHubFixture {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}\n{:#?}",
                self.cluster.sandbox.read_file("controller.err"),
                self.github.list_violations()
            );
        } else {
            assert_eq!(
                self.github.list_violations(),
                [""; 0],
                "every request must conform to GitHub's OpenAPI description"
            );
        }
    }
}

fn get_http_client() -> Client {
    static CLIENT: LazyLock<Client> =
        LazyLock::new(|| Client::builder().no_proxy().build().unwrap());
    CLIENT.clone()
}

/// Submits the App manifest form at `url` as a browser would.
fn submit_manifest(url: &str) {
    let page = get_http_client().get(url).send().unwrap().text().unwrap();
    let extract_attribute = |prefix: &str| {
        page.split_once(prefix)
            .unwrap()
            .1
            .split('"')
            .next()
            .unwrap()
            .replace("&#34;", "\"")
            .replace("&#38;", "&")
    };
    let form = reqwest::Url::parse_with_params(
        url,
        [("manifest", extract_attribute("type=\"hidden\" value=\""))],
    )
    .unwrap();
    let request = get_http_client()
        .post(extract_attribute("method=\"post\" action=\""))
        .header("content-type", "application/x-www-form-urlencoded");
    let response = request.body(form.query().unwrap().to_owned()).send().unwrap();
    assert!(
        response.url().path().ends_with("/gridci/installations/new"),
        "{}",
        response.text().unwrap()
    );
}

/// Returns a workflow triggered by `triggers` with one job, `test`, that checks out the code and
/// runs `script`.
fn build_workflow(triggers: &str, script: &str) -> String {
    format!(
        "on: {triggers}\njobs:\n  test:\n    runs-on: self-hosted\n    steps:\n    - uses: actions/checkout@v4\n    - run: {script}\n"
    )
}
