//! Access to a remote repository, on GitHub or any other git server.

use std::collections::{BTreeMap, HashSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use gridci_proto::names::{is_object_id, is_ref_name, is_repository_name};
use itertools::Itertools;

use crate::error::{GitError, Result};
use crate::{Git, Store};

/// Substrings of git's stderr that mean that a repository, ref or commit does not exist. Git exits
/// with the same code after an outage, so only its stderr distinguishes the two. An anonymous client
/// gets an authentication prompt for both private and missing repositories.
const NOT_FOUND_MESSAGES: [&str; 5] = [
    "not found",
    "could not read Username",
    "not our ref",
    "unadvertised object",
    "couldn't find remote ref",
];

/// A remote repository and the credential for its server.
#[derive(Clone)]
pub struct Remote {
    pub url: String,
    /// The git config key and value that send the token to `server` only.
    pub credential: Option<(String, String)>,
    server: String,
}

/// The refs that a remote advertises.
pub struct Refs {
    /// Object ids, keyed by full ref name.
    pub ids: BTreeMap<String, String>,
    pub default_branch: Option<String>,
}

impl Refs {
    /// Returns the full ref name for the branch or tag `name`. A branch takes precedence over a tag
    /// of the same name.
    pub fn qualify_name(&self, name: &str) -> Option<String> {
        let candidates =
            [name.to_owned(), format!("refs/heads/{name}"), format!("refs/tags/{name}")];
        candidates.into_iter().find(|candidate| self.ids.contains_key(candidate))
    }
}

impl Remote {
    pub fn new(server: &str, repository: &str, token: &str) -> Result<Self> {
        if !is_repository_name(repository) {
            return Err(GitError::InvalidRepositoryName(repository.to_owned()));
        }
        let server = server.trim_end_matches('/').to_owned();
        let credential = (!token.is_empty()).then(|| {
            let encoded_credential = BASE64_STANDARD.encode(format!("x-access-token:{token}"));
            (
                format!("http.{server}/.extraheader"),
                format!("AUTHORIZATION: basic {encoded_credential}"),
            )
        });
        Ok(Self { url: format!("{server}/{repository}"), credential, server })
    }

    /// Returns the remote for the submodule at `url`. As on GitHub, an SSH URL on the same server
    /// is rewritten to use the server's token.
    pub fn resolve_submodule(&self, url: &str) -> Result<Self> {
        let host = self.server.split_once("://").map_or("", |(_, host)| host);
        let url = if url.starts_with("./") || url.starts_with("../") {
            url.split('/').fold(self.url.clone(), |base, segment| match segment {
                "." | "" => base,
                ".." => base.rsplit_once('/').map_or(base.clone(), |(parent, _)| parent.to_owned()),
                name => format!("{base}/{name}"),
            })
        } else if let Some(path) = url.strip_prefix(&format!("git@{host}:")) {
            format!("{}/{path}", self.server)
        } else {
            url.to_owned()
        };
        // A repository must not cause a runner to read its local disk or to use its SSH keys.
        let is_on_server = url.starts_with(&format!("{}/", self.server)) && !url.contains("..");
        let is_public =
            ["https://", "http://", "git://"].iter().any(|scheme| url.starts_with(scheme));
        if !is_on_server && !is_public {
            return Err(GitError::ForbiddenSubmoduleUrl { url, server: self.server.clone() });
        }
        Ok(Self { url, ..self.clone() })
    }

    /// Returns the content of a git config file that contains the token.
    pub fn render_credential_config(&self) -> String {
        let header = self.credential.as_ref().map_or("", |(_, header)| header);
        format!("[http \"{}/\"]\n\textraheader = {header}\n", self.server)
    }

    /// Returns `git` configured with this remote's credential and a stall timeout.
    pub fn authorize(&self, git: Git) -> Git {
        // Without these settings, git waits indefinitely on a stalled connection.
        let git =
            git.with_config("http.lowSpeedLimit", "1").with_config("http.lowSpeedTime", "300");
        self.credential.iter().fold(git, |git, (key, value)| git.with_config(key, value))
    }

    /// Runs a `git` command that contacts this remote, and returns its stdout. A failure is either
    /// [`GitError::RemoteNotFound`] or [`GitError::RemoteUnavailable`].
    async fn run_transfer(&self, git: Git, arguments: &[&str], input: String) -> Result<String> {
        // The C locale disables the translation of `NOT_FOUND_MESSAGES`.
        let git = self.authorize(git).with_env("LC_ALL", "C");
        match git.run_with_stdin(arguments, input).await {
            Ok(output) => Ok(String::from_utf8_lossy(&output).into_owned()),
            Err(GitError::Command(error))
                if NOT_FOUND_MESSAGES.iter().any(|message| error.stderr.contains(message)) =>
            {
                Err(GitError::RemoteNotFound(error))
            }
            Err(GitError::Command(error)) => Err(GitError::RemoteUnavailable(error)),
            Err(error) => Err(error),
        }
    }

    /// Lists the remote's branches and tags, and `extra_ref` if that is a full ref name.
    pub async fn list_refs(&self, extra_ref: &str) -> Result<Refs> {
        let mut arguments =
            vec!["ls-remote", "--symref", "--", &self.url, "HEAD", "refs/heads/*", "refs/tags/*"];
        arguments.extend(
            (extra_ref.starts_with("refs/") && is_ref_name(extra_ref)).then_some(extra_ref),
        );
        let output = self.run_transfer(Git::new("/"), &arguments, String::new()).await?;
        let mut refs = Refs { ids: BTreeMap::new(), default_branch: None };
        for (value, name) in output.lines().filter_map(|line| line.split_once('\t')) {
            match value.strip_prefix("ref: ") {
                Some(branch) if name == "HEAD" => refs.default_branch = Some(branch.to_owned()),
                None if name.starts_with("refs/") && is_ref_name(name) => {
                    refs.ids.insert(name.to_owned(), value.to_owned());
                }
                _ => {}
            }
        }
        Ok(refs)
    }

    /// Fetches `ids` with their history into `store`, unless they are already present.
    pub async fn fetch(&self, store: &Store, ids: &[String]) -> Result<()> {
        if store.contains_commits(ids).await {
            return Ok(());
        }
        if let Some(id) = ids.iter().find(|id| !is_object_id(id)) {
            return Err(GitError::InvalidCommitId(id.clone()));
        }
        // In a repository with thousands of tags, nearly all of `ids` are already stored.
        let stored_ids = store.git().run(&["for-each-ref", "--format=%(objectname)"]).await?;
        let stored_ids: HashSet<_> = stored_ids.lines().collect();
        let missing_ids = ids.iter().filter(|id| !stored_ids.contains(id.as_str())).unique();
        let refspecs: String = missing_ids.map(|id| format!("+{id}:refs/kept/{id}\n")).collect();
        let arguments =
            ["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--stdin", "--", &self.url];
        self.run_transfer(store.git(), &arguments, refspecs).await?;
        store.repack_if_needed().await;
        Ok(())
    }

    /// Fetches the commit at `git_ref` into `store` without its history, and returns its id.
    pub async fn fetch_commit(&self, store: &Store, git_ref: &str) -> Result<String> {
        check_ref_name(git_ref)?;
        let arguments = ["fetch", "--quiet", "--no-tags", "--depth=1", "--", &self.url, git_ref];
        self.run_transfer(store.git(), &arguments, String::new()).await?;
        store.git().run(&["rev-parse", "FETCH_HEAD^{commit}"]).await
    }

    /// Returns the text of the file `path` at `git_ref`, which is a tag, branch or commit id.
    pub async fn read_file(&self, git_ref: &str, path: &str) -> Result<String> {
        let temp_directory = tempfile::tempdir()?;
        let store = Store::open(&temp_directory.path().join("git"), &[], &[])?;
        let commit = self.fetch_commit(&store, &self.resolve_ref(git_ref).await?).await?;
        store.read_text(&commit, path).await
    }

    /// Returns the current object id of the tag, branch or commit id `git_ref`. As in `uses`, a tag
    /// takes precedence over a branch.
    pub async fn resolve_ref(&self, git_ref: &str) -> Result<String> {
        if is_object_id(git_ref) {
            return Ok(git_ref.to_lowercase());
        }
        check_ref_name(git_ref)?;
        let names =
            [format!("refs/tags/{git_ref}"), format!("refs/heads/{git_ref}"), git_ref.to_owned()];
        let arguments = ["ls-remote", "--", &self.url, &names[0], &names[1], &names[2]];
        let output = self.run_transfer(Git::new("/"), &arguments, String::new()).await?;
        let find_id = |name: &String| {
            output.lines().find_map(|line| line.strip_suffix(name)?.strip_suffix('\t'))
        };
        names.iter().find_map(find_id).map(str::to_owned).ok_or_else(|| GitError::RefNotFound {
            url: self.url.clone(),
            git_ref: git_ref.to_owned(),
        })
    }
}

fn check_ref_name(git_ref: &str) -> Result<()> {
    if is_ref_name(git_ref) { Ok(()) } else { Err(GitError::InvalidRef(git_ref.to_owned())) }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::TcpListener;

    use super::*;
    use crate::snapshot::{commit_index, with_temp_index};

    /// Runs `git ls-remote` against a loopback server that sends `response` to every request.
    async fn list_refs_with_response(response: &str) -> GitError {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server_url = format!("http://{}", listener.local_addr().unwrap());
        let remote = Remote::new(&server_url, "acme/shared", "").unwrap();
        let server = async {
            loop {
                let mut stream = BufReader::new(listener.accept().await.unwrap().0);
                let mut lines = (&mut stream).lines();
                while lines.next_line().await.unwrap().is_some_and(|line| !line.is_empty()) {}
                stream.write_all(response.as_bytes()).await.unwrap();
            }
        };
        let git = Git::new("/")
            .with_config("http.proxy", "")
            .with_config("credential.helper", "")
            .with_env("GIT_ASKPASS", "")
            .with_env("LC_ALL", "C.UTF-8")
            .with_env("LANGUAGE", "de");
        let arguments = ["ls-remote", "--", &remote.url];
        tokio::select! {
            result = remote.run_transfer(git, &arguments, String::new()) => result.unwrap_err(),
            () = server => unreachable!(),
        }
    }

    fn format_response(status: u16) -> String {
        format!("HTTP/1.1 {status} Error\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
    }

    #[tokio::test]
    async fn missing_or_private_repository_is_not_found() {
        for status in [401, 404] {
            let error = list_refs_with_response(&format_response(status)).await;
            assert!(matches!(error, GitError::RemoteNotFound(_)), "{status}: {error:?}");
        }
    }

    #[tokio::test]
    async fn rate_limit_or_outage_is_unavailable() {
        let responses = [403, 500, 503].map(format_response);
        for response in responses.into_iter().chain([String::new()]) {
            let error = list_refs_with_response(&response).await;
            assert!(matches!(error, GitError::RemoteUnavailable(_)), "{response}: {error:?}");
        }
    }

    /// Creates the repository `acme/shared` under `root`, with the file `a.yml` on the branch `main`.
    async fn create_remote(root: &Path) -> Remote {
        let store = Store::open(&root.join("acme/shared"), &[], &[]).unwrap();
        let git = with_temp_index(store.git(), &root.join("index"));
        let blob = git.run_with_lines(&["hash-object", "-w", "--stdin"], ["text"]).await.unwrap();
        let entry = format!("100644,{},a.yml", blob[0]);
        git.run(&["update-index", "--add", "--cacheinfo", &entry]).await.unwrap();
        let commit = commit_index(&git, None).await.unwrap();
        git.run(&["update-ref", "refs/heads/main", &commit]).await.unwrap();
        Remote::new(&format!("file://{}", root.display()), "acme/shared", "").unwrap()
    }

    #[tokio::test]
    async fn read_file_distinguishes_missing_file_ref_and_commit() {
        let root = tempfile::tempdir().unwrap();
        let remote = create_remote(root.path()).await;
        assert_eq!(remote.read_file("main", "a.yml").await.unwrap(), "text\n");

        let error = remote.read_file("main", "b.yml").await.unwrap_err();
        assert!(matches!(error, GitError::FileNotFound { .. }), "{error:?}");
        let error = remote.read_file("v9", "a.yml").await.unwrap_err();
        assert!(matches!(error, GitError::RefNotFound { .. }), "{error:?}");
        let error = remote.read_file(&"1".repeat(40), "a.yml").await.unwrap_err();
        assert!(matches!(error, GitError::RemoteNotFound(_)), "{error:?}");
    }
}
