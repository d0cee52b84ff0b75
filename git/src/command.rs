//! Runs `git` commands in one repository.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::io;
use std::path::PathBuf;
use std::process::{Output, Stdio};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use itertools::Itertools;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio_util::io::ReaderStream;

use crate::error::{CommandError, GitError, PackError, Result};

/// Environment variables that select a repository. Git sets them inside a hook, where they would
/// redirect every command to the hook's repository.
pub const LOCATION_VARIABLES: [&str; 6] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
];

/// A builder for `git` commands that run in one directory.
#[derive(Clone)]
pub struct Git {
    directory: PathBuf,
    env_variables: Vec<(String, OsString)>,
    config_entries: Vec<(String, String)>,
}

impl Git {
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into(), env_variables: Vec::new(), config_entries: Vec::new() }
    }

    pub fn with_env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.env_variables.push((name.to_owned(), value.into()));
        self
    }

    /// Adds a git config entry. It is passed in the environment, because other users can read the
    /// arguments of a process but not its environment.
    pub fn with_config(mut self, key: &str, value: &str) -> Self {
        self.config_entries.push((key.to_owned(), value.to_owned()));
        self
    }

    fn spawn(&self, arguments: &[impl AsRef<OsStr>]) -> Result<Child> {
        let mut command = Command::new("git");
        for name in LOCATION_VARIABLES {
            command.env_remove(name);
        }
        let inherited_count = std::env::var("GIT_CONFIG_COUNT")
            .ok()
            .and_then(|count| count.parse().ok())
            .unwrap_or(0);
        for (index, (key, value)) in (inherited_count..).zip(&self.config_entries) {
            command
                .env(format!("GIT_CONFIG_KEY_{index}"), key)
                .env(format!("GIT_CONFIG_VALUE_{index}"), value);
        }
        command
            .env("GIT_CONFIG_COUNT", (inherited_count + self.config_entries.len()).to_string())
            .envs([("GIT_TERMINAL_PROMPT", "0"), ("GIT_OPTIONAL_LOCKS", "0")])
            .envs(self.env_variables.iter().map(|(name, value)| (name, value)))
            .arg("-C")
            .arg(&self.directory)
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(GitError::Spawn)
    }

    /// Runs git with `arguments` and returns its stdout without the trailing newline.
    pub async fn run(&self, arguments: &[impl AsRef<OsStr>]) -> Result<String> {
        let output = self.run_with_stdin(arguments, "").await?;
        Ok(String::from_utf8_lossy(output.strip_suffix(b"\n").unwrap_or(&output)).into_owned())
    }

    pub async fn run_with_stdin(
        &self,
        arguments: &[impl AsRef<OsStr>],
        input: impl Into<Bytes>,
    ) -> Result<Vec<u8>> {
        let input = futures_util::stream::iter([Ok::<_, Infallible>(input.into())]);
        self.run_with_stream(arguments, input).await.map_err(|PackError::Git(error)| error)
    }

    /// Runs git with `lines` on stdin and returns the lines of its stdout.
    pub(crate) async fn run_with_lines(
        &self,
        arguments: &[&str],
        lines: impl IntoIterator<Item = impl std::fmt::Display>,
    ) -> Result<Vec<String>> {
        let input: String = lines.into_iter().map(|line| format!("{line}\n")).collect();
        let output = self.run_with_stdin(arguments, input).await?;
        Ok(String::from_utf8_lossy(&output).lines().map(str::to_owned).collect())
    }

    pub(crate) async fn run_with_stream<E>(
        &self,
        arguments: &[impl AsRef<OsStr>],
        input: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<Vec<u8>, PackError<E>> {
        let mut child = self.spawn(arguments)?;
        let mut stdin = child.stdin.take().expect("spawn pipes stdin");
        let write_future = async move {
            let mut input = std::pin::pin!(input);
            while let Some(chunk) = input.next().await {
                // If git closes its stdin early, its stderr reports the cause.
                if stdin.write_all(&chunk?).await.is_err() {
                    break;
                }
            }
            Ok(())
        };
        let (write_result, output) = tokio::join!(write_future, child.wait_with_output());
        write_result.map_err(PackError::Input)?;
        let output = output.map_err(GitError::Io)?;
        Ok(check_exit_status(arguments[0].as_ref(), output).map_err(GitError::Command)?)
    }

    /// Streams a pack of the objects that are reachable from `requested_tips` but not from
    /// `known_objects`.
    pub async fn create_pack(
        &self,
        requested_tips: &[String],
        known_objects: &[String],
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + Send + use<>> {
        let known_objects = self
            .filter_existing_objects(known_objects)
            .await?
            .into_iter()
            .map(|id| format!("^{id}"));
        let revisions = requested_tips.iter().cloned().chain(known_objects).join("\n") + "\n";
        let mut child =
            self.spawn(&["pack-objects", "--revs", "--stdout", "--quiet", "--delta-base-offset"])?;
        child.stdin.take().expect("spawn pipes stdin").write_all(revisions.as_bytes()).await?;
        let pack =
            ReaderStream::with_capacity(child.stdout.take().expect("spawn pipes stdout"), 1 << 16);
        let error_stream =
            futures_util::stream::once(child.wait_with_output()).filter_map(async |output| {
                let result = output.and_then(|output| {
                    check_exit_status("pack-objects".as_ref(), output).map_err(io::Error::other)
                });
                result.err().map(Err)
            });
        Ok(pack.chain(error_stream))
    }

    /// Returns the elements of `ids` that exist in the repository.
    pub async fn filter_existing_objects(&self, ids: &[String]) -> Result<Vec<String>> {
        let ids = ids.iter().filter(|id| gridci_proto::names::is_object_id(id)).join("\n");
        let output = self.run_with_stdin(&["cat-file", "--batch-check=%(objectname)"], ids).await?;
        let lines = String::from_utf8_lossy(&output);
        Ok(lines
            .lines()
            .filter(|line| gridci_proto::names::is_object_id(line))
            .map(str::to_owned)
            .collect())
    }

    /// Returns the path and commit id of each submodule in `commit`.
    pub async fn list_submodules(&self, commit: &str) -> Result<Vec<(String, String)>> {
        let output = self.run(&["ls-tree", "-r", "-d", "-z", commit]).await?;
        let gitlinks = output
            .split('\0')
            .filter_map(|entry| entry.strip_prefix("160000 commit ")?.split_once('\t'));
        Ok(gitlinks.map(|(commit, path)| (path.to_owned(), commit.to_owned())).collect())
    }
}

fn check_exit_status(command: &OsStr, output: Output) -> Result<Vec<u8>, CommandError> {
    if !output.status.success() {
        return Err(CommandError {
            command: command.display().to_string(),
            stderr: String::from_utf8_lossy(&output.stderr)
                .trim()
                .trim_start_matches("fatal: ")
                .into(),
            exit_code: output.status.code(),
        });
    }
    Ok(output.stdout)
}
