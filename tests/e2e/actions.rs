//! Tests remote actions and workflows, Node installation, and the operator's action rules.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use crate::support::{Cluster, Sandbox, WORKFLOW, collect_job_field, has_program};

fn build_composite_action(script: &str) -> String {
    format!("runs:\n  using: composite\n  steps: [{{shell: bash, run: '{script}'}}]")
}

#[test]
fn remote_actions_run_hooks_in_order_and_are_fetched_once() {
    if !has_program("node") {
        return;
    }
    let sandbox = Sandbox::new("");
    let build_hook_script = |stage: &str| {
        format!(
            "console.log(`<{stage} ${{process.env.INPUT_WHO}} ${{process.env.STATE_seen}}>`); console.log('::save-state name=seen::{stage}')"
        )
    };
    let commit = sandbox.publish_repository(
        "org/tools",
        &[
            ("hook/action.yml", "inputs: {who: {default: nobody}}\nruns: {using: node20, pre: pre.js, main: main.js, post: post.js}"),
            ("hook/pre.js", &build_hook_script("pre")),
            ("hook/main.js", &build_hook_script("main")),
            ("hook/post.js", &build_hook_script("post")),
            ("action.yaml", "runs: {using: composite, steps: [{uses: $/hook, with: {who: inner}}]}"),
        ],
    );
    let workflow = format!(
        "on: push\njobs:\n  test:\n    runs-on: self-hosted\n    strategy: {{matrix: {{n: [1, 2, 3]}}}}
    steps: [{{run: echo first}}, {{uses: org/tools/hook@v1}}, {{uses: org/tools@v1}}, {{uses: org/tools/hook@{commit}, if: false}}]"
    );
    sandbox.write_file(&format!("repo/{WORKFLOW}"), workflow);
    let cluster = Cluster::start(sandbox, "");
    let _runner = cluster.start_runner("one", "", &["--slots=3"]);
    let expected_lines = [
        "<pre nobody undefined>",
        "<pre inner undefined>",
        "] first",
        "<main nobody pre>",
        "<main inner pre>",
        "<post inner main>",
        "<post nobody main>",
    ];
    // One fetch is for the tag, and one is for the commit that the tag points to.
    assert_eq!(
        cluster
            .submit_and_wait(&[])
            .assert_success()
            .assert_stderr_contains(&expected_lines)
            .stderr
            .matches("Fetching ")
            .count(),
        2
    );
    cluster.submit_and_wait(&[]).assert_success().assert_output_excludes("Fetching ");

    cluster.sandbox.publish_repository("org/tools", &[("hook/main.js", "console.log('<moved>')")]);
    cluster.submit_and_wait(&[]).assert_success().assert_stderr_contains(&["<moved>"]);
}

#[test]
fn missing_action_fails_job_before_first_step() {
    let sandbox =
        Sandbox::with_job("steps: [{if: always(), run: touch $SANDBOX/ran}, {uses: org/tools@v9}]");
    sandbox.publish_repository("org/tools", &[("action.yml", &build_composite_action("true"))]);
    sandbox
        .run_workflow(&[])
        .assert_exit_code(1)
        .assert_stderr_contains(&["cannot fetch org/tools@v9", "no tag or branch 'v9'"]);
    assert!(!sandbox.get_path("ran").exists());
}

#[test]
fn nested_remote_workflows_pass_inputs_secrets_and_outputs() {
    let workflow = "on: push
jobs:
  outer: {uses: org/flows/.github/workflows/outer.yml@v1, with: {count: 2}, secrets: {KEY: 'x-${{ fromJSON(secrets.FLAG) && secrets.REAL }}'}}
  after: {needs: outer, runs-on: x, steps: [run: 'echo \"<${{ needs.outer.outputs.total }}>\"']}";
    let outer_workflow = "on: {workflow_call: {inputs: {count: {type: number}}, secrets: {KEY: }, outputs: {total: {value: '${{ jobs.inner.outputs.total }}'}}}}
jobs: {inner: {uses: ./.github/workflows/inner.yml, with: {count: '${{ inputs.count }}'}, secrets: inherit}}";
    let inner_workflow = "on: {workflow_call: {inputs: {count: {type: number}}, outputs: {total: {value: '${{ jobs.add.outputs.total }}'}}}}
jobs:
  add:
    runs-on: x
    outputs: {total: '${{ steps.sum.outputs.total }}'}
    steps: [{id: sum, env: {KEY: '${{ secrets.KEY }}'}, run: 'echo \"<${KEY#x-}>\"; echo total=$((${{ inputs.count }} + ${#KEY})) >> $GITHUB_OUTPUT'}]";
    let sandbox = Sandbox::new(workflow);
    sandbox.publish_repository(
        "org/flows",
        &[
            (".github/workflows/outer.yml", outer_workflow),
            (".github/workflows/inner.yml", inner_workflow),
        ],
    );
    let report = sandbox
        .run_workflow(&["--secret=REAL=damson", "--secret=FLAG=true"])
        .assert_success()
        .assert_stderr_contains(&["<***>", "<10>"])
        .assert_output_excludes("damson")
        .parse_json();
    assert_eq!(collect_job_field(&report, "name"), ["outer / inner / add", "after"]);

    sandbox.run_shell("sed -i 's/count: 2/cuont: 2/' .github/workflows/ci.yml");
    sandbox
        .run_workflow(&[])
        .assert_exit_code(2)
        .assert_stderr_contains(&["ci.yml:3:", "no input 'cuont'"]);
}

#[test]
fn action_rules_skip_and_replace_actions() {
    let sandbox = Sandbox::with_job(
        "steps: [uses: infra/ci/setup-driver@main, uses: infra/ci/reset-gpu@main, uses: other/tool@v2]",
    );
    sandbox.publish_repository(
        "org/safe",
        &[("action.yml", &build_composite_action("echo from remote"))],
    );
    sandbox.write_file("own/action.yml", build_composite_action("echo from folder"));
    let rules = format!(
        "actions:\n  infra/ci/setup-driver: skip\n  infra/*: org/safe@v1\n  other/tool@v2: {}",
        sandbox.get_path("own").display()
    );
    let expected_messages = [
        "rules skip infra/ci/setup-driver@main",
        "replace infra/ci/reset-gpu@main with org/safe@v1",
        "] from remote",
        "replace other/tool@v2 with /",
        "] from folder",
    ];
    sandbox
        .run_workflow(&["--config", &sandbox.write_file("rules.yml", rules)])
        .assert_success()
        .assert_stderr_contains(&expected_messages);
    sandbox
        .run_workflow(&["--config", &sandbox.write_file("rules.yml", "action: {}")])
        .assert_exit_code(2)
        .assert_stderr_contains(&["rules.yml", "unknown field `action`"]);
}

#[test]
fn volume_persists_per_repository_and_ignores_fork_writes() {
    let sandbox = Sandbox::with_job(
        "steps: [run: 'for kept in $CCACHE_DIR $RUNNER_TOOL_CACHE; do printf x >> $kept/count; done; echo \"<$(cat $CCACHE_DIR/count $RUNNER_TOOL_CACHE/count)>\"']",
    );
    let config =
        ["--config", &sandbox.write_file("rules.yml", "volumes: {ccache: {env: CCACHE_DIR}}")];
    let fork_event_path = sandbox.write_file("fork.json", r#"{"pull_request": {"head": {"repo": {"full_name": "eve/repo"}}, "base": {"repo": {"full_name": "local/repo"}}}}"#);
    sandbox.run_workflow(&config).assert_success().assert_stderr_contains(&["<xx>"]);
    sandbox
        .run_workflow(
            &[&config[..], &["--event=pull_request", "--event-file", &fork_event_path]].concat(),
        )
        .assert_success()
        .assert_stderr_contains(&["<xx>"]);
    sandbox.run_workflow(&config).assert_success().assert_stderr_contains(&["<xxxx>"]);
    sandbox.run_shell("git remote add origin git@example.invalid:other/repo");
    sandbox.run_workflow(&config).assert_success().assert_stderr_contains(&["<xx>"]);
}

#[test]
fn cache_is_restored_only_from_current_or_default_branch() {
    let job = "steps:
- {id: cache, uses: actions/cache@v4, with: {path: \"store\\n~/.tool\", key: 'k-${{ github.ref_name }}', restore-keys: k-}}
- run: echo \"<$(cat store/from ~/.tool/from)>\"; mkdir -p store ~/.tool; printf $GITHUB_REF_NAME | tee store/from > ~/.tool/from";
    let cluster = Cluster::start(Sandbox::with_job(job), "");
    let _runner = cluster.start_runner("one", "", &[]);
    for (branch, expected_content) in
        [("one", "<>"), ("main", "<>"), ("two", "<mainmain>"), ("one", "<oneone>")]
    {
        cluster.sandbox.run_shell(&format!("git checkout -qB {branch}"));
        cluster.submit_and_wait(&[]).assert_success().assert_stderr_contains(&[expected_content]);
    }
}

#[test]
fn missing_node_is_downloaded_and_checksum_is_verified() {
    let sandbox = Sandbox::with_job("steps: [uses: actions/checkout@v4, uses: ./future]");
    sandbox.write_file("repo/future/action.yml", "runs: {using: node99, main: main.js}");
    sandbox.write_file("mirror/node-v99/bin/node", "#!/bin/sh\necho \"<node 99 runs ${1##*/}>\"");
    sandbox.run_shell("cd ../mirror; chmod +x node-v99/bin/node; for arch in x64 arm64; do tar -czf node-v99-linux-$arch.tar.gz node-v99; done; sha256sum *.gz > good; sed 's/^..../0000/' good > SHASUMS256.txt");
    let (listener, mirror_directory) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), sandbox.get_path("mirror"));
    let config = sandbox.write_file(
        "rules.yml",
        format!("node: {{mirror: 'http://{}'}}", listener.local_addr().unwrap()),
    );
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request: Vec<_> = BufReader::new(&stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let body = std::fs::read(mirror_directory.join(
                request[0].split(' ').nth(1).unwrap().strip_prefix("/latest-v99.x/").unwrap(),
            ))
            .unwrap();
            stream
                .write_all(
                    &[
                        format!(
                            "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
                            body.len()
                        )
                        .as_bytes(),
                        &body,
                    ]
                    .concat(),
                )
                .unwrap();
        }
    });
    sandbox.run_workflow(&["--config", &config]).assert_exit_code(1).assert_stderr_contains(&[
        "needs Node 99",
        "does not match its SHA-256",
        "node.programs",
    ]);
    sandbox.run_shell("mv ../mirror/good ../mirror/SHASUMS256.txt");
    sandbox
        .run_workflow(&["--config", &config])
        .assert_success()
        .assert_stderr_contains(&["<node 99 runs main.js>"]);
}

#[test]
fn problem_matcher_parses_multi_line_findings() {
    let job = r#"steps:
- uses: actions/checkout@v4
- run: |
    echo ::add-matcher::matcher.json
    printf 'in \e[1mmatcher.json\e[0m\n  3 warning unused\n  7 error missing\n\n  9 error stray\n'"#;
    let sandbox = Sandbox::with_job(job);
    let patterns = r#"[{"regexp": "^in (?!none)(.+)$", "file": 1}, {"regexp": "^ +(\\d+) (\\w+) (.+)$", "line": 1, "severity": 2, "message": 3, "loop": true}]"#;
    sandbox.write_file(
        "repo/matcher.json",
        format!(r#"{{"problemMatcher": [{{"owner": "lint", "pattern": {patterns}}}]}}"#),
    );
    let report = sandbox.run_workflow(&[]).assert_success().parse_json();
    let annotations =
        report["jobs"][0]["annotations"].as_array().unwrap().iter().map(|annotation| {
            format!(
                "{} {} {} {}",
                annotation["file"], annotation["line"], annotation["level"], annotation["message"]
            )
        });
    assert_eq!(
        annotations.collect::<Vec<_>>(),
        [r#""matcher.json" 3 "warning" "unused""#, r#""matcher.json" 7 "error" "missing""#]
    );
}
