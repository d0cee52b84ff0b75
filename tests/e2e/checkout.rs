//! Tests working tree snapshots and the built-in checkout action.

use crate::support::{Cluster, Sandbox, has_program};

/// Runs the workflow locally and on a cluster, which transfers the source differently. Asserts that
/// both runs succeed and print `expected_lines`.
fn run_locally_and_on_cluster(sandbox: Sandbox, expected_lines: &[&str]) {
    sandbox.run_workflow(&[]).assert_success().assert_stderr_contains(expected_lines);
    let cluster = Cluster::start(sandbox, "");
    let _runner = cluster.start_runner("one", "", &[]);
    cluster.submit_and_wait(&[]).assert_success().assert_stderr_contains(expected_lines);
}

#[test]
fn snapshot_excludes_ignored_files_and_leaves_repository_unchanged() {
    let sandbox = Sandbox::with_job(
        "steps:\n- uses: actions/checkout@v4\n- run: echo \"<$(echo *)> <$(cat edited)> <$(git config secret.key)>\"",
    );
    sandbox.run_shell("echo old > edited; touch removed; echo ignored > .gitignore; git add -A; git commit -qm second; git config secret.key 1");
    sandbox
        .run_shell("echo new > edited; rm removed; touch ignored untracked staged; git add staged");
    let state_script =
        "git --no-optional-locks status --porcelain; find . -type f -exec sha256sum {} + | sort";
    let state_before = sandbox.run_shell(state_script);
    sandbox
        .run_workflow(&[])
        .assert_success()
        .assert_stderr_contains(&["<edited staged untracked> <new> <>"]);
    assert_eq!(sandbox.run_shell(state_script), state_before);
}

#[test]
fn snapshot_includes_uncommitted_submodule_changes() {
    let job = "steps:
- {uses: actions/checkout@v4, with: {submodules: recursive}}
- run: echo \"<$(cat lib/file)> <$(cat lib/deep/file)> <$(git status --porcelain)> <$(git submodule status --recursive | grep -c '^ ')>\"
- {uses: actions/checkout@v4, with: {submodules: true}}
- run: echo \"<direct:$(cat lib/file)$(ls lib/deep)>\"";
    let sandbox = Sandbox::with_job(job);
    sandbox.publish_repository("org/deep", &[("file", "deep")]);
    sandbox.publish_repository("org/lib", &[("file", "committed")]);
    sandbox.run_shell("git config --global protocol.file.allow always
        (cd ../github/org/lib; git submodule add $GITHUB_SERVER_URL/org/deep; git commit -qm deep)
        git submodule add $GITHUB_SERVER_URL/org/lib; git submodule update --init --recursive; git commit -qm lib
        echo edited > lib/file; rm -r ../github");
    run_locally_and_on_cluster(sandbox, &["<edited> <deep> <> <2>", "<direct:edited>"]);
}

#[test]
fn shallow_clone_is_submitted_and_step_fetches_from_snapshot() {
    let sandbox = Sandbox::with_job(
        "steps:\n- uses: actions/checkout@v4\n- run: git fetch -q --unshallow; echo \"<$(git rev-list --count HEAD)>\"; ! git push origin HEAD:other",
    );
    sandbox.run_shell("for n in 1 2 3; do git commit -q --allow-empty -m $n; done; mv .git ../full; git clone -q --depth=2 file://$SANDBOX/full ../shallow; mv ../shallow/.git .");
    run_locally_and_on_cluster(sandbox, &["<2>"]);
}

#[test]
fn checkout_of_other_repository_supports_ref_sparse_and_submodules() {
    let job = "steps:
- {uses: actions/checkout@v4, with: {repository: org/lib, path: head, submodules: true, token: plum-77}}
- {uses: actions/checkout@v6, with: {repository: org/lib, ref: old, path: sparse, sparse-checkout: docs, fetch-depth: 0, token: plum-77}}
- {uses: actions/checkout@v4, with: {repository: org/lib, ref: v1, path: tag, persist-credentials: false, token: plum-77}}
- run: |
    echo \"<$(git -C head branch --show-current) $(cat head/src/file head/deep/file)> <$(cd sparse; echo * $(git tag))> <$(git -C tag describe)>\"
    for clone in head sparse tag; do
      echo \"<$clone $(git -C $clone config --get-regexp extraheader | wc -l) $(grep -c AUTH $clone/.git/config)>\"
    done
    git -C head config --get-regexp extraheader";
    let sandbox = Sandbox::with_job(job);
    sandbox.publish_repository("org/deep", &[("file", "deep")]);
    sandbox.publish_repository("org/lib", &[("src/file", "first"), ("docs/index", "")]);
    sandbox.run_shell("cd ../github/org/lib; git branch old; git -c protocol.file.allow=always submodule add ../deep");
    sandbox.publish_repository("org/lib", &[("src/file", "second ")]);
    sandbox.run_workflow(&[]).assert_success().assert_stderr_contains(&[
        "<main second deep> <docs v1> <v1>",
        "<head 1 1>",
        "<sparse 1 0>",
        "<tag 0 0>",
        "basic ***",
    ]);
}

#[test]
fn lfs_files_are_fetched_only_when_requested() {
    if !has_program("git-lfs") {
        return;
    }
    let job = "steps:
- {uses: actions/checkout@v4, with: {path: pointer}}
- {uses: actions/checkout@v4, with: {path: own, lfs: true}}
- {uses: actions/checkout@v4, with: {path: other, lfs: true, repository: org/data}}
- run: echo \"<$(head -c 7 pointer/a.bin)> <$(cat own/a.bin own/b.bin)> <$(cat other/c.bin)> <$(git -C own status --porcelain)>\"";
    let sandbox = Sandbox::with_job(job);
    sandbox.run_shell("git lfs install --skip-repo; git lfs track '*.bin'; printf 'old ' > a.bin; git add -A; git commit -qm lfs; printf new > b.bin");
    sandbox.publish_repository(
        "org/data",
        &[(".gitattributes", &sandbox.read_file("repo/.gitattributes")), ("c.bin", "remote")],
    );
    run_locally_and_on_cluster(sandbox, &["<version> <old new> <remote> <>"]);
}
