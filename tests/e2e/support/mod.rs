//! Test helpers that create repositories, controllers and runners in temporary directories.

mod browser;
mod cluster;
mod disk;
mod gpus;
pub mod images;
mod shared_storage;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

pub use browser::Browser;
pub use cluster::Cluster;
pub use disk::SmallDisk;
pub use gridci_test_dependencies::{has_dependency, has_program, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
pub use shared_storage::SharedStorage;
use tempfile::TempDir;

pub const WORKFLOW: &str = ".github/workflows/ci.yml";

/// A temporary directory with a git repository in `repo`, fake GitHub repositories in `github`, and
/// a home directory in `home`.
pub struct Sandbox {
    /// Environment variables that are set for every command.
    pub variables: Vec<(&'static str, String)>,
    root_directory: TempDir,
}

/// The exit code and the captured output of a finished command.
pub struct Output {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Sandbox {
    pub fn new(workflow: &str) -> Self {
        let sandbox = Self { variables: Vec::new(), root_directory: tempfile::tempdir().unwrap() };
        // A runner daemon that runs as root executes jobs as another user, who needs access.
        fs::set_permissions(sandbox.get_path(""), fs::Permissions::from_mode(0o777)).unwrap();
        fs::create_dir(sandbox.get_path("home")).unwrap();
        sandbox.write_file(&format!("repo/{WORKFLOW}"), workflow);
        sandbox.run_shell("git init -q -b main && git add -A && git commit -qm first");
        sandbox
    }

    /// Creates a sandbox whose workflow has one job, `test`, with the YAML in `keys`.
    pub fn with_job(keys: &str) -> Self {
        Self::new(&format!(
            "on: push\njobs:\n  test:\n    runs-on: self-hosted\n{}",
            indent_lines(keys, "    ")
        ))
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.root_directory.path().join(name)
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.get_path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path.to_str().unwrap().to_owned()
    }

    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.get_path(name)).unwrap()
    }

    /// Commits `files` to `repository` on the fake GitHub, tags the commit `v1`, and returns its
    /// SHA.
    pub fn publish_repository(&self, repository: &str, files: &[(&str, &str)]) -> String {
        for (name, content) in files {
            self.write_file(&format!("github/{repository}/{name}"), content);
        }
        self.run_shell(&format!("cd ../github/{repository} && git init -q -b main && git add -A && git commit -qm next && git tag -fam v1 v1 >&2 && git rev-parse HEAD"))
    }

    pub fn build_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        for (name, _) in std::env::vars().filter(|(name, _)| {
            ["GRIDCI_", "GITHUB_", "GIT_"].iter().any(|prefix| name.starts_with(prefix))
        }) {
            command.env_remove(name);
        }
        for role in ["AUTHOR", "COMMITTER"] {
            command
                .env(format!("GIT_{role}_NAME"), "test")
                .env(format!("GIT_{role}_EMAIL"), "test@example.invalid");
        }
        command
            .current_dir(self.get_path("repo"))
            .env("GIT_CONFIG_GLOBAL", self.get_path("home/gitconfig"))
            .env("GRIDCI_DATA_DIR", self.get_path("data"))
            .env("GITHUB_SERVER_URL", self.get_github_url())
            .env("SANDBOX", self.root_directory.path())
            .env("CONTAINERS_CONF", images::get_config_path())
            .envs(self.variables.clone())
            .stdin(Stdio::null());
        self.use_fake_gpus(&mut command);
        command
    }

    pub fn get_github_url(&self) -> String {
        format!("file://{}", self.get_path("github").display())
    }

    pub fn run_shell(&self, script: &str) -> String {
        run_command(self.build_command("bash").args(["-euc", script]))
            .assert_success()
            .stdout
            .trim_end()
            .to_owned()
    }

    pub fn build_gridci_command(&self, arguments: &[&str]) -> Command {
        let mut command = self.build_command(env!("CARGO_BIN_EXE_gridci"));
        command.args(arguments);
        command
    }

    pub fn run_gridci(&self, arguments: &[&str]) -> Output {
        run_command(&mut self.build_gridci_command(arguments))
    }

    /// Runs the workflow with `gridci run --json` and `extra_arguments`.
    pub fn run_workflow(&self, extra_arguments: &[&str]) -> Output {
        run_command(
            self.build_gridci_command(&["run", WORKFLOW, "--json", "--slots=4"])
                .args(extra_arguments),
        )
    }

    /// Spawns `command` with stdout and stderr redirected to the files `{name}.out` and
    /// `{name}.err`.
    pub fn spawn_process(&self, name: &str, command: &mut Command) -> Process {
        let create_file =
            |extension| fs::File::create(self.get_path(&format!("{name}.{extension}"))).unwrap();
        Process(command.stdout(create_file("out")).stderr(create_file("err")).spawn().unwrap())
    }

    pub fn wait_for_text(&self, file: &str, text: &str) {
        wait_until(&format!("{file} has {text:?}"), || {
            fs::read_to_string(self.get_path(file)).is_ok_and(|content| content.contains(text))
        });
    }

    /// Waits until `file` contains `label`, and returns the text between `label` and the next
    /// `terminator`.
    pub fn wait_for_value(&self, file: &str, label: &str, terminator: char) -> String {
        self.wait_for_text(file, label);
        self.read_file(file)
            .split_once(label)
            .unwrap()
            .1
            .split(terminator)
            .next()
            .unwrap()
            .to_owned()
    }
}

fn indent_lines(text: &str, prefix: &str) -> String {
    text.lines().map(|line| format!("{prefix}{line}\n")).collect()
}

pub fn run_command(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    let decode_utf8 = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Output {
        exit_code: output.status.code().unwrap_or(-1),
        stdout: decode_utf8(&output.stdout),
        stderr: decode_utf8(&output.stderr),
    }
}

impl Output {
    #[track_caller]
    pub fn assert_exit_code(self, expected_code: i32) -> Self {
        assert_eq!(self.exit_code, expected_code, "{}\n{}", self.stderr, self.stdout);
        self
    }

    #[track_caller]
    pub fn assert_success(self) -> Self {
        self.assert_exit_code(0)
    }

    /// Asserts that stderr contains all of `texts`, in order.
    #[track_caller]
    pub fn assert_stderr_contains(self, texts: &[&str]) -> Self {
        texts.iter().fold(self.stderr.as_str(), |remaining_stderr, text| {
            remaining_stderr
                .split_once(text)
                .unwrap_or_else(|| {
                    panic!("{text:?} is missing or out of order in:\n{}", self.stderr)
                })
                .1
        });
        self
    }

    #[track_caller]
    pub fn assert_output_excludes(self, text: &str) -> Self {
        assert!(
            !self.stderr.contains(text) && !self.stdout.contains(text),
            "{text:?} is in:\n{}\n{}",
            self.stderr,
            self.stdout
        );
        self
    }

    #[track_caller]
    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}:\n{}\n{}", self.stdout, self.stderr))
    }
}

pub fn get_jobs(report: &Value) -> &[Value] {
    report["jobs"].as_array().unwrap()
}

/// Returns the string value of `field` for every job in `report`.
pub fn collect_job_field<'a>(report: &'a Value, field: &str) -> Vec<&'a str> {
    get_jobs(report).iter().map(|job| job[field].as_str().unwrap_or_default()).collect()
}

/// A child process that is killed when dropped.
pub struct Process(pub Child);

impl Process {
    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn wait_for_exit(&mut self) -> Option<i32> {
        wait_until("the process ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn is_running(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{}/stat", pid.trim()))
        .is_ok_and(|status| !status.contains(") Z "))
}

pub fn get_project_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}
