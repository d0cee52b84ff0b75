//! A bare repository that is accessed through git's plumbing commands.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use itertools::Itertools;

use crate::clock::Clock;
use crate::state::DEFAULT_BRANCH;

#[derive(Clone)]
pub struct Git {
    pub path: PathBuf,
    clock: Clock,
}

impl Git {
    pub fn init(path: PathBuf, clock: Clock) -> Self {
        let git = Self { path, clock };
        git.run(&["init", "--bare", "--template=", "--initial-branch", DEFAULT_BRANCH]);
        git
    }

    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("git");
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1");
        command.env("GIT_DIR", &self.path);
        for setting in [
            "uploadpack.allowAnySHA1InWant=true",
            "uploadpack.allowFilter=true",
            "receive.hideRefs=refs/pull",
            "receive.autogc=false",
            "maintenance.auto=false",
        ] {
            command.args(["-c", setting]);
        }
        command.args(arguments);
        command
    }

    pub fn run(&self, arguments: &[&str]) -> String {
        capture_stdout(&mut self.build_command(arguments), b"")
    }

    /// Runs git and returns its stdout, or `None` if it exits with a non-zero status.
    fn try_run(&self, arguments: &[&str]) -> Option<String> {
        let output = run_with_stdin(&mut self.build_command(arguments), b"");
        output.status.success().then(|| decode_trimmed(&output.stdout))
    }

    /// Returns the id of the commit that `revision`, a ref or an object id, resolves to.
    pub fn resolve(&self, revision: &str) -> Option<String> {
        self.try_run(&[
            "rev-parse",
            "--verify",
            "--end-of-options",
            &format!("{revision}^{{commit}}"),
        ])
    }

    pub fn get_tip(&self, reference: &str) -> String {
        self.resolve(reference).unwrap_or_else(|| panic!("ref {reference} does not exist"))
    }

    pub fn is_ancestor(&self, ancestor: &str, descendant: &str) -> bool {
        self.try_run(&["merge-base", "--is-ancestor", ancestor, descendant]).is_some()
    }

    /// Returns the object id of every ref, keyed by ref name.
    pub fn list_refs(&self) -> BTreeMap<String, String> {
        let listing = self.run(&["for-each-ref", "--format=%(refname) %(objectname)"]);
        listing.split_whitespace().map(str::to_owned).tuples().collect()
    }

    pub fn fetch(&self, source: &Git, refspec: &str) {
        self.run(&["fetch", "--no-tags", &source.path.to_string_lossy(), refspec]);
    }

    /// Commits `files` on top of the tree of `parent`. A file that starts with `#!` is executable.
    pub fn commit(
        &self,
        parent: Option<&str>,
        user: &str,
        message: &str,
        files: &[(&str, &str)],
    ) -> String {
        self.run(&["read-tree", parent.unwrap_or("--empty")]);
        for (path, content) in files {
            let mut hash_command = self.build_command(&["hash-object", "-w", "--stdin"]);
            let blob = capture_stdout(&mut hash_command, content.as_bytes());
            let mode = if content.starts_with("#!") { "100755" } else { "100644" };
            self.run(&["update-index", "--add", "--cacheinfo", mode, &blob, path]);
        }
        self.commit_tree(&self.run(&["write-tree"]), parent.as_slice(), user, message)
    }

    /// Creates a merge commit of `base` and `head`. Returns `None` if they conflict.
    pub fn merge(&self, base: &str, head: &str, user: &str, message: &str) -> Option<String> {
        let tree = self.try_run(&["merge-tree", "--write-tree", base, head])?;
        Some(self.commit_tree(&tree, &[base, head], user, message))
    }

    fn commit_tree(&self, tree: &str, parents: &[&str], user: &str, message: &str) -> String {
        let mut command = self.build_command(&["commit-tree", tree]);
        command.args(parents.iter().flat_map(|parent| ["-p", parent]));
        for role in ["AUTHOR", "COMMITTER"] {
            command
                .env(format!("GIT_{role}_NAME"), user)
                .env(format!("GIT_{role}_EMAIL"), format_email(user))
                .env(format!("GIT_{role}_DATE"), format!("@{} +0000", self.clock.now_ms() / 1000));
        }
        capture_stdout(&mut command, message.as_bytes())
    }

    /// Returns the `added`, `modified` and `removed` paths that `git diff-tree` reports for
    /// `diff_arguments`.
    pub fn list_changes(&self, diff_arguments: &[&str]) -> Vec<(&'static str, String)> {
        let options = ["diff-tree", "-r", "-z", "--root", "--no-commit-id", "--name-status"];
        let parse_change = |(status_code, path): (&str, &str)| match status_code {
            "A" => ("added", path.to_owned()),
            "D" => ("removed", path.to_owned()),
            _ => ("modified", path.to_owned()),
        };
        self.run(&[&options, diff_arguments].concat())
            .split('\0')
            .tuples()
            .map(parse_change)
            .collect()
    }
}

pub fn format_email(user: &str) -> String {
    format!("{user}@example.com")
}

pub fn run_with_stdin(command: &mut Command, input: &[u8]) -> Output {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().expect("git is installed");
    let mut stdin = child.stdin.take().expect("stdin is piped");
    std::thread::scope(|scope| {
        // Write from another thread, because git may fill its stdout pipe before it has read all of
        // `input`.
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().expect("git's output is readable")
    })
}

fn capture_stdout(command: &mut Command, input: &[u8]) -> String {
    let output = run_with_stdin(command, input);
    assert!(output.status.success(), "{command:?} failed: {}", decode_trimmed(&output.stderr));
    decode_trimmed(&output.stdout)
}

fn decode_trimmed(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end().to_owned()
}
