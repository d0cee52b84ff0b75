//! A seeded property test: in every working tree state, a job's checkout contains HEAD, the
//! uncommitted changes, and the untracked files that are not ignored.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::support::{Cluster, Sandbox, run_command};

const CLONE_OPTIONS: [&str; 7] = [
    "",
    "--depth=1 --no-single-branch",
    "--filter=blob:none",
    "--filter=tree:0",
    "--sparse",
    "--sparse --filter=blob:none",
    "--reference=origin",
];
const DIRECTORY_NAMES: [&str; 4] = ["plain", "नमस्ते", "cafe\u{301} ครับ", "a:b\"c\\d"];
const FILES: [&str; 5] = ["top", "src/a", "src/deep/b c", "docs/e\u{301}", "docs/d"];

/// A clone, and the expected content of each file in a job's checkout of it.
struct RepositoryModel<'a> {
    sandbox: &'a Sandbox,
    directory: String,
    expected_files: BTreeMap<String, String>,
}

impl RepositoryModel<'_> {
    fn run_shell(&self, script: &str) -> String {
        self.sandbox.run_shell(&format!("cd '../{}'; {script}", self.directory))
    }

    fn write_file(&mut self, path: &str, content: &str, is_expected: bool) {
        self.sandbox.write_file(&format!("{}/{path}", self.directory), format!("{content}\n"));
        self.expected_files.extend(is_expected.then(|| (path.into(), content.into())));
    }

    fn apply_random_change(&mut self, rng: &mut Rng, index: usize) {
        let (file, new_path) = (FILES[rng.usize(..FILES.len())], format!("docs/new{index}"));
        match rng.usize(..8) {
            0 => self.write_file(file, "edited", true),
            // A file that a sparse checkout omits cannot be deleted, so the job's checkout still
            // contains it.
            1 if self
                .run_shell(&format!("test -f '{file}' && rm -v '{file}' || true"))
                .is_empty() => {}
            1 => drop(self.expected_files.remove(file)),
            2 => self.write_file(&new_path, "untracked", true),
            3 => self.write_file(&format!("{new_path}.ignored"), "ignored", false),
            4 => {
                self.write_file(&format!("staged{index}.ignored"), "staged", true);
                self.run_shell(&format!("git add -f staged{index}.ignored"));
            }
            5 => {
                self.write_file(&format!("{new_path}/tracked.ignored"), "tracked", true);
                self.run_shell(&format!("cd {new_path}; git init -q; git add -A; git commit -qm nested; echo private >> .git/info/exclude"));
                self.write_file(&format!("{new_path}/private"), "ignored by its repository", false);
                self.write_file(
                    &format!("{new_path}/other.ignored"),
                    "ignored by the outer one",
                    false,
                );
                self.write_file(
                    &format!("{new_path}/inner/source"),
                    "in a repository without commits",
                    true,
                );
                self.run_shell(&format!("git init -q {new_path}/inner"));
            }
            // These local branch names conflict with the remote's `feature/one` and `detached/one`.
            6 => drop(self.run_shell("git branch -f feature")),
            _ => drop(self.run_shell("git checkout -q --detach")),
        }
    }

    fn list_repository_state(&self) -> String {
        self.run_shell("git status --porcelain; git for-each-ref; find .git/objects -type f | sort")
    }
}

fn create_workflow(should_fetch_history: bool) -> String {
    let (inputs, history_check) = match should_fetch_history {
        true => ("fetch-depth: 0", "git show v1:top | grep -x old"),
        false => ("", "true"),
    };
    format!(
        "on: push\njobs:\n  test:\n    runs-on: self-hosted\n    steps:
    - {{uses: actions/checkout@v4, with: {{{inputs}}}}}
    - run: {history_check}; grep -r --exclude-dir=.git '' | tee $SANDBOX/seen-$GITHUB_RUN_ID"
    )
}

#[test]
fn job_checkout_matches_working_tree_in_every_repository_state() {
    let cluster = Cluster::start(Sandbox::new(""), "");
    let (sandbox, _runner) = (&cluster.sandbox, cluster.start_runner("host", "", &[]));
    let mut origin =
        RepositoryModel { sandbox, directory: "origin".into(), expected_files: BTreeMap::new() };
    origin.write_file(".gitignore", "*.ignored", true);
    for content in ["old", "new"] {
        FILES.iter().for_each(|file| origin.write_file(file, content, true));
        origin.run_shell(
            "git init -q -b main; git add -A; git commit -qm next; git tag -am v1 v1 || true",
        );
    }
    origin.run_shell(
        "git branch feature/one; git branch detached/one; git config uploadpack.allowFilter true",
    );

    for seed in 0..4 * CLONE_OPTIONS.len() {
        let rng = &mut Rng::with_seed(seed as u64);
        let (options, should_fetch_history) =
            (CLONE_OPTIONS[seed % CLONE_OPTIONS.len()], rng.bool());
        let directory = format!("{seed}/{}", DIRECTORY_NAMES[rng.usize(..DIRECTORY_NAMES.len())]);
        sandbox
            .run_shell(&format!("cd ..; git clone -q {options} file://$PWD/origin '{directory}'"));
        let mut clone =
            RepositoryModel { sandbox, directory, expected_files: origin.expected_files.clone() };
        (0..rng.usize(..6)).for_each(|index| clone.apply_random_change(rng, index));
        let has_history = should_fetch_history && !options.contains("--depth");
        let workflow = sandbox.write_file("ci.yml", create_workflow(has_history));
        let state_before = clone.list_repository_state();

        for arguments in
            [&["run", &workflow, "--json"][..], &["submit", &workflow, "--json", "--wait"]]
        {
            let mut command = cluster.build_command(&cluster.admin_token, arguments);
            let output = run_command(command.current_dir(sandbox.get_path(&clone.directory)));
            assert_eq!(output.exit_code, 0, "seed {seed}, {options}: {}", output.stderr);
            let actual_files =
                sandbox.read_file(&format!("seen-{}", output.parse_json()["id"].as_str().unwrap()));
            let actual_files = actual_files.lines().map(|line| line.split_once(':').unwrap());
            let actual_files =
                BTreeMap::from_iter(actual_files.map(|(path, text)| (path.into(), text.into())));
            assert_eq!(
                actual_files, clone.expected_files,
                "seed {seed}, {options}, {}",
                arguments[0]
            );
        }
        assert_eq!(clone.list_repository_state(), state_before, "seed {seed}");
    }
}
