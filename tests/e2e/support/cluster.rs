//! A controller and its runners, each in a separate process.

use std::process::Command;

use serde_json::Value;

use super::{Output, Process, Sandbox, SharedStorage, WORKFLOW, run_command, wait_until};

/// A controller process, its tokens, and the sandbox that holds its data.
pub struct Cluster {
    controller: Option<Process>,
    serve_flags: &'static [&'static str],
    pub url: String,
    pub admin_token: String,
    pub runner_token: String,
    pub sandbox: Sandbox,
    _storage: Option<SharedStorage>,
}

impl Cluster {
    pub fn start(sandbox: Sandbox, config: &str) -> Self {
        Self::start_with_flags(sandbox, config, &[])
    }

    pub fn start_with_flags(sandbox: Sandbox, config: &str, flags: &'static [&str]) -> Self {
        let config = format!("github-url: {}\n{config}", sandbox.get_github_url());
        Self::launch(sandbox, &config, flags)
    }

    /// Starts a controller on a data directory that `gridci github` has already configured.
    pub fn start_preconfigured(sandbox: Sandbox, config: &str) -> Self {
        Self::launch(sandbox, config, &[])
    }

    fn launch(sandbox: Sandbox, config: &str, flags: &'static [&str]) -> Self {
        sandbox.write_file("controller.yml", config);
        let mut cluster = Self {
            controller: None,
            serve_flags: flags,
            url: String::new(),
            admin_token: String::new(),
            runner_token: String::new(),
            sandbox,
            _storage: None,
        };
        cluster.admin_token = cluster.create_token(&["--role=admin"]);
        if std::env::var_os("TEST_ON_SHARED_STORAGE").is_some()
            && cluster.sandbox.variables.is_empty()
        {
            let storage = SharedStorage::start().unwrap();
            storage.migrate_sandbox(&mut cluster.sandbox);
            cluster._storage = Some(storage);
        }
        cluster.start_controller("127.0.0.1:0");
        cluster.runner_token = cluster.create_token(&["--role=runner"]);
        cluster
    }

    pub fn create_token(&self, arguments: &[&str]) -> String {
        run_command(self.sandbox.build_gridci_command(&["token", "create"]).args(arguments))
            .assert_success()
            .stdout
            .trim_end()
            .to_owned()
    }

    fn start_controller(&mut self, address: &str) {
        let mut serve_command = self.sandbox.build_gridci_command(&[
            "serve",
            "--listen",
            address,
            "--config",
            "../controller.yml",
        ]);
        self.controller =
            Some(self.sandbox.spawn_process("controller", serve_command.args(self.serve_flags)));
        self.sandbox.wait_for_text("controller.err", " with the data in ");
        self.url = self
            .sandbox
            .read_file("controller.err")
            .split_whitespace()
            .find(|word| word.starts_with("http"))
            .unwrap()
            .to_owned();
    }

    /// Kills the controller with SIGKILL.
    pub fn kill_controller(&mut self) {
        self.controller = None;
    }

    pub fn stop_controller(&mut self, signal: rustix::process::Signal) {
        let mut controller = self.controller.take().unwrap();
        controller.send_signal(signal);
        controller.wait_for_exit();
    }

    pub fn restart_controller(&mut self) {
        self.kill_controller();
        let address = self.url.split_once("://").unwrap().1.to_owned();
        self.start_controller(&address);
    }

    pub fn build_command(&self, token: &str, arguments: &[&str]) -> Command {
        let mut command = self.sandbox.build_gridci_command(arguments);
        command.env("GRIDCI_URL", &self.url).env("GRIDCI_TOKEN", token);
        command
    }

    /// Starts the runner `name` with the configuration `rules`, and waits until it connects. Its
    /// jobs inherit `$SANDBOX`, the path of the sandbox.
    pub fn start_runner(&self, name: &str, rules: &str, arguments: &[&str]) -> Process {
        let config = self
            .sandbox
            .write_file(&format!("{name}.yml"), format!("inherit-env: [SANDBOX]\n{rules}"));
        let mut command = self
            .build_command(&self.runner_token, &["runner", "--name", name, "--config", &config]);
        let runner = self.sandbox.spawn_process(name, command.args(arguments));
        self.sandbox.wait_for_text(&format!("{name}.err"), "connected to");
        runner
    }

    pub fn run_client(&self, arguments: &[&str]) -> Output {
        run_command(&mut self.build_command(&self.admin_token, arguments))
    }

    /// Submits the workflow with `extra_arguments`, and returns the run ID.
    pub fn submit_run(&self, extra_arguments: &[&str]) -> String {
        self.run_client(&[&["submit", WORKFLOW], extra_arguments].concat())
            .assert_success()
            .stdout
            .trim_end()
            .to_owned()
    }

    pub fn submit_and_wait(&self, extra_arguments: &[&str]) -> Output {
        self.run_client(&[&["submit", WORKFLOW, "--wait", "--json"], extra_arguments].concat())
    }

    pub fn get_report(&self, run_id: &str) -> Value {
        self.run_client(&["show", run_id, "--json"]).parse_json()
    }

    pub fn wait_for_run(&self, run_id: &str) -> Value {
        wait_until("the run ends", || self.get_report(run_id)["status"] == "completed");
        self.get_report(run_id)
    }

    pub fn get_logs(&self, run_id: &str) -> String {
        self.run_client(&["logs", run_id]).assert_success().stdout
    }

    pub fn wait_for_log(&self, run_id: &str, text: &str) {
        wait_until(&format!("the log has {text:?}"), || self.get_logs(run_id).contains(text));
    }
}
