//! A test deployment: a controller on loopback with its tokens and a repository, in a temporary
//! directory.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use gridci_proto::runs_client::RunsClient;
use gridci_proto::update::Update;
use gridci_proto::{CancelRequest, KeyValue, Run, RunRef, Source, Submission, WatchRequest};
use gridci_transport::{Address, Bearer, Connection};
use tempfile::TempDir;

use crate::process::Process;

pub const CONTROLLER_NAME: &str = "controller";
pub const ENDLESS_WORKFLOW: &str = ".github/workflows/endless.yml";

pub struct Deployment {
    pub controller: Process,
    pub address: Address,
    pub runner_token: String,
    runs_client: RunsClient<Connection>,
    http_client: reqwest::Client,
    url: String,
    admin_token: String,
    /// A submission without a workflow, for a commit that the controller already has.
    base_submission: Submission,
    pub workspace: Workspace,
}

pub struct Workspace {
    binary: PathBuf,
    root: TempDir,
}

impl Workspace {
    pub fn get_path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// Builds a command that inherits only `PATH` from the environment, so that no variable can
    /// point it at a real deployment.
    fn build_command(&self, program: &Path, process_name: &str) -> Result<Command> {
        let home = self.get_path(process_name);
        fs::create_dir_all(home.join("tmp"))?;
        let mut command = Command::new(program);
        command
            .env_clear()
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .envs([("GRIDCI_DATA_DIR", home.join("data")), ("TMPDIR", home.join("tmp"))])
            .env("HOME", home)
            .env("GITHUB_SERVER_URL", self.format_github_url())
            .current_dir(self.get_path("repository"))
            .stdin(Stdio::null());
        Ok(command)
    }

    fn format_github_url(&self) -> String {
        format!("file://{}", self.get_path("github").display())
    }

    async fn run_git(&self, arguments: &[&str]) -> Result<String> {
        let mut git = self.build_command(Path::new("git"), "client")?;
        git.args(["-c", "user.name=load", "-c", "user.email=load@example.invalid"]).args(arguments);
        capture_stdout(git).await
    }

    pub async fn commit_file(&self, path: &str, content: &str) -> Result<()> {
        fs::write(self.get_path("repository").join(path), content)?;
        self.run_git(&["add", path]).await?;
        self.run_git(&["commit", "-qm", path]).await.map(drop)
    }

    async fn create_token(&self, role: &str) -> Result<String> {
        let mut command = self.build_command(&self.binary, CONTROLLER_NAME)?;
        command.args(["token", "create", "--role", role]);
        capture_stdout(command).await
    }

    /// Starts a controller on `address` and returns its process and its URL.
    async fn start_controller(&self, address: &str) -> Result<(Process, String)> {
        let mut command = self.build_command(&self.binary, CONTROLLER_NAME)?;
        command
            .args(["serve", "--listen", address, "--config"])
            .arg(self.get_path("controller.yml"));
        let mut controller = Process::start(&mut command, &self.get_path("controller.log"))?;
        let url = controller.wait_for_log("listening on ").await?;
        Ok((controller, url))
    }
}

impl Deployment {
    pub async fn start(binary: &Path) -> Result<Self> {
        let root = tempfile::Builder::new().prefix("gridci-load-").tempdir()?;
        let workspace = Workspace { binary: binary.to_owned(), root };
        fs::create_dir_all(workspace.get_path("repository/.github/workflows"))?;
        workspace.run_git(&["init", "-qb", "main"]).await?;
        // The cache is small, so that the soak test also exercises eviction.
        let config = format!("github-url: {}\ncache-size: 1MB\n", workspace.format_github_url());
        fs::write(workspace.get_path("controller.yml"), config)?;
        let (admin_token, runner_token) =
            (workspace.create_token("admin").await?, workspace.create_token("runner").await?);
        let (controller, url) = workspace.start_controller("127.0.0.1:0").await?;
        let address = Address::from_urls(&url, None, &admin_token)?;
        let runs_client =
            RunsClient::new(Bearer::new(&admin_token)?.wrap_channel(address.create_channel()))
                .max_decoding_message_size(usize::MAX);
        let http_client =
            reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).build()?;
        let base_submission = Submission::default();
        let mut deployment = Self {
            controller,
            address,
            runner_token,
            runs_client,
            http_client,
            url,
            admin_token,
            base_submission,
            workspace,
        };
        deployment.base_submission = deployment.upload_commit().await?;
        Ok(deployment)
    }

    /// Uploads a commit with `gridci submit` and returns a submission that refers to it, so that
    /// later runs need no snapshot.
    async fn upload_commit(&self) -> Result<Submission> {
        self.workspace
            .commit_file(ENDLESS_WORKFLOW, include_str!("../workflows/endless.yml"))
            .await?;
        let Run { id, repository, commit, git_ref, event, .. } =
            self.get_run(self.submit_workflow(ENDLESS_WORKFLOW).await?).await?;
        self.runs_client().cancel(CancelRequest { run: id, force: true }).await?;
        let source = Some(Source { repository, commit, ..Source::default() });
        Ok(Submission {
            source,
            git_ref,
            event,
            default_branch: "main".into(),
            ..Submission::default()
        })
    }

    pub fn build_submission(&self, file_name: &str, workflow: &str) -> Submission {
        let workflows = vec![create_pair(format!(".github/workflows/{file_name}"), workflow)];
        Submission { workflows, ..self.base_submission.clone() }
    }

    /// Submits a run and returns its id.
    pub async fn start_run(&self, submission: Submission) -> Result<u64> {
        let submit_future =
            async { Ok(self.runs_client().submit(submission).await?.into_inner().id) };
        crate::await_with_timeout("a run is submitted", submit_future).await
    }

    /// Follows the log of `run` and returns it when the run ends, or as soon as it contains
    /// `stop_text`.
    pub async fn follow_log(&self, run: u64, stop_text: Option<&str>) -> Result<String> {
        let request = WatchRequest { run, follow: true, logs: true, ..WatchRequest::default() };
        crate::await_with_timeout(&format!("run {run} ends"), async {
            let mut updates = self.runs_client().watch(request).await?.into_inner();
            let mut log = String::new();
            while stop_text.is_none_or(|stop_text| !log.contains(stop_text))
                && let Some(message) = updates.message().await?
            {
                if let Some(Update::Log(text)) = message.update {
                    log += &String::from_utf8_lossy(&text.data);
                }
            }
            Ok(log)
        })
        .await
    }

    /// Kills the controller with SIGKILL, starts a new one and waits until it listens.
    pub async fn restart(&mut self) -> Result<()> {
        self.controller.kill();
        (self.controller, _) =
            self.workspace.start_controller(self.url.trim_start_matches("http://")).await?;
        Ok(())
    }

    pub fn runs_client(&self) -> RunsClient<Connection> {
        self.runs_client.clone()
    }

    pub async fn get_run(&self, id: u64) -> Result<Run> {
        Ok(self.runs_client().show(RunRef { id }).await?.into_inner())
    }

    fn build_gridci_command(
        &self,
        process_name: &str,
        token: &str,
        arguments: &[&str],
    ) -> Result<Command> {
        let mut command = self.workspace.build_command(&self.workspace.binary, process_name)?;
        command.args(arguments).env("GRIDCI_URL", &self.url).env("GRIDCI_TOKEN", token);
        Ok(command)
    }

    pub fn build_client_command(&self, arguments: &[&str]) -> Result<tokio::process::Command> {
        let mut command = tokio::process::Command::from(self.build_gridci_command(
            "client",
            &self.admin_token,
            arguments,
        )?);
        command.kill_on_drop(true);
        Ok(command)
    }

    /// Runs a client command and returns its stdout.
    pub async fn run_client(&self, arguments: &[&str]) -> Result<String> {
        capture_stdout(self.build_gridci_command("client", &self.admin_token, arguments)?).await
    }

    /// Submits the workflow at `path` and returns the run's id.
    pub async fn submit_workflow(&self, path: &str) -> Result<u64> {
        self.run_client(&["submit", path])
            .await?
            .parse()
            .context("`gridci submit` printed no run id")
    }

    /// Starts a real runner with the label `real`.
    pub async fn start_runner(&self, name: &str) -> Result<Process> {
        let arguments = ["runner", "--name", name, "--label=real", "--slots=2"];
        let mut command = self.build_gridci_command(name, &self.runner_token, &arguments)?;
        // The runner must not use the GPUs of the benchmark host.
        fs::write(self.workspace.get_path("gpus.json"), "[]")?;
        command.arg("--gpus").arg(self.workspace.get_path("gpus.json"));
        let mut runner =
            Process::start(&mut command, &self.workspace.get_path(&format!("{name}.log")))?;
        runner.wait_for_log("connected to ").await?;
        Ok(runner)
    }

    pub async fn fetch_page(&self, path: &str) -> Result<String> {
        let request =
            self.http_client.get(format!("{}{path}", self.url)).bearer_auth(&self.admin_token);
        Ok(request.send().await?.error_for_status()?.text().await?)
    }
}

pub fn create_pair(key: impl Into<String>, value: impl ToString) -> KeyValue {
    KeyValue { key: key.into(), value: value.to_string() }
}

async fn capture_stdout(command: Command) -> Result<String> {
    let command_line =
        format!("{:?} {:?}", command.get_program(), Vec::from_iter(command.get_args()));
    let mut command = tokio::process::Command::from(command);
    crate::await_with_timeout(&format!("{command_line} ends"), async {
        let output = command.kill_on_drop(true).output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim_end().to_owned())
    })
    .await
}
