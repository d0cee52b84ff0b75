//! Tests `gridci run`.

use rustix::process::Signal;

use crate::support::{
    Sandbox, WORKFLOW, collect_job_field, get_project_path, has_program, is_running, run_command,
};

#[test]
fn quickstart_succeeds() {
    if !["python3", "cc"].into_iter().all(has_program) {
        return;
    }
    let sandbox = Sandbox::new("");
    run_command(sandbox.build_command("cp").arg("-r").arg(get_project_path("workflows")).arg("."))
        .assert_success();
    let output = sandbox
        .run_gridci(&["run", "workflows/quickstart.yml"])
        .assert_success()
        .assert_stderr_contains(&["Ran 3 tests", "Artifacts:"]);
    assert!(output.stdout.lines().any(|line| line.starts_with("Total ")), "{}", output.stdout);
    let artifact_directory =
        output.stderr.lines().find_map(|line| line.strip_prefix("Artifacts:")).unwrap().trim();
    assert!(
        sandbox.run_shell(&format!("ls {artifact_directory}/*-cpu")).contains("saxpy-0.1+cpu-cp3")
    );
}

#[test]
fn job_and_matrix_flags_filter_run_and_keep_flag_retains_workspaces() {
    let sandbox = Sandbox::new(include_str!("../workflows/matrix-60.yml"));
    sandbox.write_file("repo/source.txt", "code");
    let matrix_flags = [
        "--matrix",
        "python-version=3.10",
        "--matrix",
        "cuda-version=12.4.1",
        "--matrix",
        "compiler=gcc",
    ];
    let output = sandbox
        .run_workflow(&[&matrix_flags[..], &["--job", "test", "--keep"]].concat())
        .assert_success();
    let expected_names = [
        "build (x86, linux.builder, 3.10, 12.4.1, gcc)",
        "test (x86, linux.tester, 3.10, 12.4.1, gcc)",
    ];
    assert_eq!(collect_job_field(&output.parse_json(), "name"), expected_names);
    let workspace_paths = output
        .stderr
        .lines()
        .filter_map(|line| line.split_once("The workspace is kept in "))
        .map(|(_, path)| path);
    assert_eq!(
        workspace_paths
            .map(|path| sandbox.run_shell(&format!("cat {path}/kernels.whl")))
            .collect::<Vec<_>>(),
        ["code built for 3.10-12.4.1-gcc"; 2]
    );

    assert_eq!(
        collect_job_field(
            &sandbox
                .run_workflow(&[&matrix_flags[..], &["--job", "build"]].concat())
                .assert_success()
                .parse_json(),
            "name"
        ),
        expected_names[..1]
    );
    sandbox
        .run_workflow(&["--job=test", "--matrix=python-version=2.7"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["no cell has python-version=2.7", "\"3.10\""]);
    sandbox
        .run_workflow(&["--matrix=python=3.10"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["axis 'python'"]);
    assert_eq!(
        sandbox.run_shell("ls ../data/owners"),
        "",
        "a run without --keep must delete its workspaces"
    );
}

#[test]
fn ctrl_c_cancels_cleanly() {
    let sandbox = Sandbox::with_job(
        "steps:\n- run: sleep 600 & echo $! > $SANDBOX/pid; echo started; wait\n- {if: always(), run: echo tidied}\n- run: echo never",
    );
    let mut run = sandbox
        .spawn_process("run", &mut sandbox.build_gridci_command(&["run", WORKFLOW, "--json"]));
    sandbox.wait_for_text("run.err", "[test] started");
    run.send_signal(Signal::INT);
    assert_eq!(run.wait_for_exit(), Some(1));
    let report: serde_json::Value = serde_json::from_str(&sandbox.read_file("run.out")).unwrap();
    assert_eq!(report["conclusion"], "cancelled");
    let steps =
        report["jobs"][0]["steps"].as_array().unwrap().iter().map(|step| &step["conclusion"]);
    assert_eq!(steps.collect::<Vec<_>>(), ["cancelled", "success", "skipped"]);
    assert!(!is_running(&sandbox.read_file("pid")));
}

#[test]
fn background_process_cannot_set_outputs_of_later_step() {
    let sandbox = Sandbox::with_job(
        "steps:
- run: |
    exec 3>> $GITHUB_OUTPUT
    (until [ -e go ]; do sleep 0.01; done; echo late=1 >&3; touch written) &> /dev/null &
- {id: later, run: 'touch go; until [ -e written ]; do sleep 0.01; done; echo own=2 >> $GITHUB_OUTPUT'}
- run: echo 'outputs:${{ steps.later.outputs.late }}:${{ steps.later.outputs.own }}'",
    );
    sandbox.run_workflow(&[]).assert_success().assert_stderr_contains(&["outputs::2"]);
}

#[test]
fn detached_processes_are_killed_when_job_ends() {
    let workflow = "on: push
jobs:
  spawn:
    runs-on: self-hosted
    steps:
    - run: |
        (setsid env -i bash -c 'trap \"\" TERM HUP INT; sleep 600 & echo $$ $! > $0; wait' $SANDBOX/pids > /dev/null 2>&1 &)
        until [ -s $SANDBOX/pids ]; do sleep 0.01; done
    - run: kill -0 $(cat $SANDBOX/pids)
  look:
    needs: spawn
    runs-on: self-hosted
    steps: [run: 'for pid in $(cat $SANDBOX/pids); do test ! -e /proc/$pid; done']";
    Sandbox::new(workflow).run_workflow(&[]).assert_success();
}

#[test]
fn secret_reaches_only_referencing_job_and_is_masked_in_errors() {
    let workflow = "on: push
jobs:
  other: {runs-on: x, steps: [run: env]}
  broken: {runs-on: x, steps: [run: 'echo ${{ fromJSON(secrets.KEY) }}']}";
    let sandbox = Sandbox::new(workflow);
    let output = run_command(
        sandbox
            .build_gridci_command(&["run", WORKFLOW, "--json", "--secret=KEY"])
            .env("KEY", "rowan".repeat(50)),
    );
    output
        .assert_exit_code(1)
        .assert_stderr_contains(&["fromJSON cannot read"])
        .assert_output_excludes("rowan");
}

#[test]
fn killed_run_is_recorded_as_cancelled() {
    let sandbox = Sandbox::with_job("steps: [run: echo started; sleep 600]");
    let run = sandbox.spawn_process("run", &mut sandbox.build_gridci_command(&["run", WORKFLOW]));
    sandbox.wait_for_text("run.err", "[test] started");
    assert!(sandbox.run_gridci(&["report", "1"]).assert_success().stdout.contains("1 running"));
    drop(run);
    assert!(
        sandbox
            .run_gridci(&["report", "1"])
            .assert_success()
            .stdout
            .contains("process that executed it was killed")
    );
}

#[test]
fn unsupported_requirement_fails_its_job_with_reason() {
    let workflow = "on: push
jobs:
  gpu: {runs-on: [self-hosted, gpus=1], steps: [run: 'true']}
  windows: {runs-on: windows-2025, steps: [run: 'true']}
  image: {runs-on: ubuntu-latest, snapshot: golden, steps: [run: 'true']}
  matrix: {runs-on: x, strategy: {matrix: \"${{ fromJSON('[') }}\"}, steps: [run: 'true']}
  fine: {runs-on: any.plain.label, steps: [run: 'true']}";
    let report = Sandbox::new(workflow).run_workflow(&[]).assert_exit_code(1).parse_json();
    assert_eq!(
        collect_job_field(&report, "conclusion"),
        ["failure", "failure", "failure", "failure", "success"]
    );
    for (reason, cause) in collect_job_field(&report, "reason").into_iter().zip([
        "lacks gpus=1",
        "windows-2025",
        "'snapshot'",
        "line 6",
    ]) {
        assert!(reason.contains(cause), "{reason}");
    }
}

#[test]
fn matrix_value_branch_and_title_are_never_evaluated() {
    let job = r#"strategy: {matrix: {value: ["$(touch $SANDBOX/ran) ${{ '${{ github.sha }}' }} '\e[2J"]}}
name: ${{ matrix.value }}
steps:
- uses: actions/checkout@v4
- run: printf '<%s>\n' "$TITLE" "$(git branch --show-current)"
  env: {TITLE: "${{ github.event.pull_request.title }}"}
- {uses: actions/checkout@v4, continue-on-error: true, with: {ref: "--upload-pack=touch $SANDBOX/ran"}}
- {uses: actions/upload-artifact@v4, continue-on-error: true, with: {name: "../up", path: ., include-hidden-files: true}}"#;
    let sandbox = Sandbox::with_job(job);
    sandbox.run_shell("git checkout -qb '$(touch${IFS}$SANDBOX/ran);`id`\"'");
    let event = sandbox.write_file(
        "event.json",
        r#"{"pull_request": {"title": "${{ github.job }} $(touch $SANDBOX/ran)"}}"#,
    );
    let output = sandbox
        .run_workflow(&["--event=pull_request", "--event-file", &event])
        .assert_success()
        .assert_output_excludes("\x1b");
    let expected_lines = [
        "<${{ github.job }} $(touch $SANDBOX/ran)>",
        "<$(touch${IFS}$SANDBOX/ran);`id`\">",
        "not a branch, tag or commit",
        "cannot contain '/'",
    ];
    assert_eq!(
        output.assert_stderr_contains(&expected_lines).parse_json()["jobs"][0]["name"],
        "$(touch $SANDBOX/ran) ${{ github.sha }} '\x1b[2J"
    );
    assert!(!sandbox.get_path("ran").exists());
}
