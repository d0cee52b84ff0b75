//! Actions of GitHub users. Their permissions are not checked; the test is responsible for granting
//! them.

use serde_json::{Value, json};

use crate::GitHub;
use crate::state::{DEFAULT_REF, MAINTAINER, generate_random_hex};

impl GitHub {
    /// Creates `repo` and returns its initial commit, for which no event or activity is recorded.
    pub fn create_repository(&self, repo: &str, files: &[(&str, &str)]) -> String {
        let mut state = self.lock_state();
        let git = &state.add_repository(repo, false).git;
        let sha = git.commit(None, MAINTAINER, "Initial commit", files);
        git.run(&["update-ref", DEFAULT_REF, &sha]);
        sha
    }

    /// Sets the role of `user` in `repo`. By default `maintainer` and the repository's owner have
    /// `admin`, and all other users have `read`.
    pub fn grant_role(&self, repo: &str, user: &str, role: &str) {
        let roles = ["admin", "maintain", "write", "triage", "read", "none"];
        assert!(roles.contains(&role), "{role} is not one of {roles:?}");
        self.lock_state().repository_mut(repo).roles.insert(user.to_owned(), role.to_owned());
    }

    pub fn create_personal_token(&self, user: &str) -> String {
        let token = format!("ghp_{}", generate_random_hex(18));
        self.lock_state().personal_tokens.insert(token.clone(), user.to_owned());
        token
    }

    /// Pushes one commit and returns its id. A new branch starts from the default branch.
    pub fn push_commit(
        &self,
        repo: &str,
        branch: &str,
        user: &str,
        message: &str,
        files: &[(&str, &str)],
    ) -> String {
        let mut state = self.lock_state();
        let (git, reference) = (state.get_git(repo), format!("refs/heads/{branch}"));
        let parent = git.resolve(&reference).unwrap_or_else(|| git.get_tip(DEFAULT_REF));
        let sha = git.commit(Some(&parent), user, message, files);
        state.update_ref(repo, &reference, Some(&sha), user);
        sha
    }

    /// Tags the tip of the default branch and returns that commit's id.
    pub fn push_tag(&self, repo: &str, tag: &str, user: &str) -> String {
        let mut state = self.lock_state();
        let sha = state.get_git(repo).get_tip(DEFAULT_REF);
        state.update_ref(repo, &format!("refs/tags/{tag}"), Some(&sha), user);
        sha
    }

    /// Tags the blob at `path` on the default branch, as some projects do with a signing key. Emits
    /// no event.
    pub fn tag_file(&self, repo: &str, tag: &str, path: &str) {
        let git = self.lock_state().get_git(repo);
        git.run(&["update-ref", &format!("refs/tags/{tag}"), &format!("{DEFAULT_REF}:{path}")]);
    }

    /// Deletes `branch` and closes the pull requests from it.
    pub fn delete_branch(&self, repo: &str, branch: &str, user: &str) {
        self.lock_state().update_ref(repo, &format!("refs/heads/{branch}"), None, user);
    }

    /// Forks `repo` and returns the fork's full name.
    pub fn fork_repository(&self, repo: &str, user: &str) -> String {
        let mut state = self.lock_state();
        let (source, fork) =
            (state.get_git(repo), format!("{user}/{}", state.repository(repo).name));
        state.add_repository(&fork, true).git.fetch(&source, "refs/heads/*:refs/heads/*");
        fork
    }

    /// Opens a pull request against the default branch and returns its number.
    pub fn open_pull(&self, repo: &str, head_repo: &str, head_branch: &str, user: &str) -> u64 {
        self.lock_state().open_pull(repo, head_repo, head_branch, user)
    }

    /// Merges the pull request and returns the id of the merge commit.
    pub fn merge_pull(&self, repo: &str, number: u64, user: &str) -> String {
        self.lock_state().merge_pull(repo, number, user)
    }

    /// Adds the pull request to the merge queue and returns the head commit of its merge group.
    pub fn enqueue_pull(&self, repo: &str, number: u64) -> String {
        self.lock_state().enqueue_pull(repo, number)
    }

    pub fn dequeue_pull(&self, repo: &str, number: u64) {
        self.lock_state().dequeue_pull(repo, number);
    }

    /// Emits an arbitrary event. `repository`, `sender` and `installation` are added to `payload`.
    pub fn emit_event(&self, repo: &str, event: &str, user: &str, payload: Value) {
        self.lock_state().emit_event(repo, event, user, payload);
    }

    /// Requests the check run action `identifier`, even if the check run does not offer it.
    pub fn request_check_action(&self, repo: &str, check_id: u64, user: &str, identifier: &str) {
        let requested_action = json!({ "identifier": identifier });
        let action_fields =
            json!({ "action": "requested_action", "requested_action": requested_action });
        self.lock_state().emit_check_event(repo, check_id, user, action_fields);
    }

    pub fn rerequest_check(&self, repo: &str, check_id: u64, user: &str) {
        self.lock_state().emit_check_event(
            repo,
            check_id,
            user,
            json!({ "action": "rerequested" }),
        );
    }

    pub fn rerequest_suite(&self, repo: &str, sha: &str, user: &str) {
        let mut state = self.lock_state();
        let event =
            json!({ "action": "rerequested", "check_suite": state.render_check_suite(sha) });
        state.emit_event(repo, "check_suite", user, event);
    }
}
