//! A deployment in which each controller and runner has a separate host and data directory.

use std::process::Command;

use gridci_test_dependencies::{Postgres, S3};
use itertools::Itertools;
use serde_json::Value;

use super::network::{BRIDGE_ADDRESS, Host, Network};
use crate::support::{Output, Process, Sandbox, run_command, wait_until};

#[derive(PartialEq)]
pub enum Storage {
    /// One controller with SQLite and a local disk.
    Local,
    /// Two controllers with PostgreSQL and S3.
    Shared,
}

/// A controller or runner, and the host that it runs on.
pub struct Node {
    pub name: String,
    pub host: Host,
    /// Dropping the process kills it with SIGKILL.
    pub process: Option<Process>,
    command: Command,
    start_count: u32,
}

pub struct Deployment {
    /// All nodes. The first `controller_count` are controllers, and the rest are runners.
    pub nodes: Vec<Node>,
    pub controller_count: usize,
    pub client: Client,
    _servers: Option<(Postgres, S3)>,
    network: Network,
    pub sandbox: Sandbox,
}

#[derive(Clone)]
pub struct Client {
    urls: String,
    token: String,
}

impl Client {
    pub fn build_command(&self, sandbox: &Sandbox, arguments: &[&str]) -> Command {
        let mut command = sandbox.build_gridci_command(arguments);
        command.env("GRIDCI_URL", &self.urls).env("GRIDCI_TOKEN", &self.token);
        command
    }
}

impl Deployment {
    pub fn start(storage: Storage, runner_count: usize, config: &str) -> Option<Self> {
        let mut network = Network::new()?;
        let servers = match storage {
            Storage::Local => None,
            Storage::Shared => {
                Some((Postgres::start_on_host(BRIDGE_ADDRESS)?, S3::start_on_host(BRIDGE_ADDRESS)?))
            }
        };
        let sandbox = Sandbox::new("");
        sandbox.write_file(
            "controller.yml",
            format!("github-url: {}\n{config}", sandbox.get_github_url()),
        );
        sandbox.write_file("runner.yml", "inherit-env: [SANDBOX]\ncontainers: {engine: podman}");
        let build_storage_command = |name: &str, arguments: &[&str]| {
            let mut command = sandbox.build_gridci_command(arguments);
            command.env("GRIDCI_DATA_DIR", sandbox.get_path(name));
            if let Some((postgres, s3)) = &servers {
                command
                    .env("GRIDCI_DATABASE_URL", postgres.format_url())
                    .env("GRIDCI_BLOBS_URL", S3::URL);
                command.envs(s3.get_env_vars());
            }
            command
        };
        let [admin_token, runner_token] = ["--role=admin", "--role=runner"].map(|role| {
            let output =
                run_command(&mut build_storage_command("controller-0", &["token", "create", role]));
            output.assert_success().stdout.trim_end().to_owned()
        });
        let controller_count = if servers.is_some() { 2 } else { 1 };
        if servers.is_some() {
            sandbox.run_shell(
                "mkdir ../controller-1; cp -r ../controller-0/{secret.key,tls} ../controller-1",
            );
        }

        let mut nodes = Vec::new();
        for name in (0..controller_count).map(|number| format!("controller-{number}")) {
            let host = network.add_host();
            let listen_flag = format!("--listen={}:7878", host.get_address());
            let command = build_storage_command(
                &name,
                &["serve", &listen_flag, "--config=../controller.yml"],
            );
            nodes.push(Node { name, host, process: None, command, start_count: 0 });
        }
        let urls =
            nodes.iter().map(|node| format!("https://{}:7878", node.host.get_address())).join(",");
        let (runner, gpus) =
            (Client { urls: urls.clone(), token: runner_token }, sandbox.write_gpu_list(2));
        for name in (0..runner_count).map(|number| format!("runner-{number}")) {
            let arguments =
                ["runner", "--name", &name, "--slots=2", "--config=../runner.yml", &gpus];
            let mut command = runner.build_command(&sandbox, &arguments);
            command.env("GRIDCI_DATA_DIR", sandbox.get_path(&name));
            nodes.push(Node {
                name,
                host: network.add_host(),
                process: None,
                command,
                start_count: 0,
            });
        }
        let client = Client { urls, token: admin_token };
        let mut deployment =
            Self { nodes, controller_count, client, _servers: servers, network, sandbox };
        (0..deployment.nodes.len()).for_each(|node| deployment.start_node(node));
        for runner in controller_count..deployment.nodes.len() {
            wait_until("a runner connects", || {
                deployment.read_log(runner).contains("connected to")
            });
        }
        Some(deployment)
    }

    /// Starts the process of the node at `node_index`, unless the node already has one.
    pub fn start_node(&mut self, node_index: usize) {
        let Node { name, host, process, command, start_count } = &mut self.nodes[node_index];
        process.get_or_insert_with(|| {
            *start_count += 1;
            self.network.run_on_host(host, || {
                self.sandbox.spawn_process(&format!("{name}.{start_count}"), command)
            })
        });
    }

    /// Returns the stderr of the latest process of the node at `node_index`.
    pub fn read_log(&self, node_index: usize) -> String {
        let Node { name, start_count, .. } = &self.nodes[node_index];
        self.sandbox.read_file(&format!("{name}.{start_count}.err"))
    }

    pub fn is_leader(&self, controller: usize) -> bool {
        let log = self.read_log(controller);
        self.nodes[controller].process.is_some()
            && log.rfind("listening on") > log.rfind("standing by")
    }

    pub fn run_client(&self, arguments: &[&str]) -> Output {
        run_command(&mut self.client.build_command(&self.sandbox, arguments))
    }

    /// Waits until `run_id` has ended, and returns its report.
    pub fn wait_for_run(&self, run_id: &str) -> Value {
        let mut report = Value::Null;
        wait_until(&format!("run {run_id} ends"), || {
            report = serde_json::from_str(&self.run_client(&["show", run_id, "--json"]).stdout)
                .unwrap_or_default();
            report["status"] == "completed" || {
                std::thread::sleep(std::time::Duration::from_millis(200));
                false
            }
        });
        report
    }
}

impl Drop for Deployment {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for (index, node) in self.nodes.iter().enumerate() {
                eprintln!(
                    "--- {}\n{}",
                    node.name,
                    self.read_log(index).lines().tail(15).join("\n")
                );
            }
        }
    }
}
