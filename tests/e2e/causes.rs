//! Tests failure diagnosis with real compilers and test runners.

use serde_json::json;

use crate::support::{Cluster, Sandbox, WORKFLOW, collect_job_field, has_program, wait_until};

const TUNING_PATH: &str = "repo/.github/gridci.yml";

#[test]
fn compile_error_is_attributed_to_failing_axis_values() {
    if !has_program("clang") {
        return;
    }
    let sandbox = Sandbox::with_job(
        "strategy: {fail-fast: false, matrix: {python: [11, 12, 13], compiler: [gcc, clang], level: [0, 2]}}
steps:
- uses: actions/checkout@v4
- run: |
    echo 'lib.c:1:1: error: only quoted by the script' > /dev/null
    ${{ matrix.compiler }} -c -O${{ matrix.level }} -DPY_MINOR_VERSION=${{ matrix.python }} $PWD/lib.c",
    );
    sandbox.write_file("repo/lib.c", "int f(void) {\n#if defined(__clang__) && PY_MINOR_VERSION == 12\n  return missing;\n#endif\n  return 0;\n}\n");
    let report = sandbox.run_workflow(&[]).assert_exit_code(1).parse_json();
    let [failure] = &report["failures"].as_array().unwrap()[..] else { panic!("{report}") };
    let cause = &failure["cause"];
    assert_eq!(
        json!([
            cause["kind"],
            cause["file"],
            cause["line"],
            failure["jobs"].as_array().unwrap().len()
        ]),
        json!(["compile", "lib.c", 3, 2])
    );
    assert_eq!(failure["condition"], "fails only with python=12 and compiler=clang");

    let log_path = format!("data/blobs/logs/1/{}.log", failure["jobs"][0]);
    let log_text = sandbox.read_file(&log_path);
    let line = log_text.lines().nth(cause["log_line"].as_u64().unwrap() as usize - 1).unwrap();
    assert!(
        line.contains("undeclared")
            && log_text[cause["offset"].as_u64().unwrap() as usize..].starts_with(line),
        "{line}"
    );
    assert_eq!(
        sandbox.run_gridci(&["explain", &format!("../{log_path}"), "--json"]).parse_json()["causes"]
            [0]["message"],
        cause["message"]
    );

    let command = shlex::split(failure["command"].as_str().unwrap()).unwrap();
    let rerun_output = sandbox
        .run_gridci(&Vec::from_iter(command[1..].iter().map(String::as_str)))
        .assert_exit_code(1)
        .stdout;
    assert!(
        rerun_output.contains("lib.c:3: use of undeclared identifier")
            && rerun_output.matches("test (12, clang, 0)").count() == 2,
        "{rerun_output}"
    );
}

#[test]
fn branch_report_marks_existing_failures_and_new_warnings() {
    let sandbox = Sandbox::new(
        "on: push\njobs:\n  build: {runs-on: x, steps: [uses: actions/checkout@v4, run: gcc -Wall -c lib.c]}\n  check: {runs-on: x, steps: [run: 'echo DRIFT a.cu:7 sums differ; echo more; exit 3']}",
    );
    sandbox.write_file(
        TUNING_PATH,
        "causes:\n- {kind: test, pattern: '^DRIFT (?P<file>\\S+):(?P<line>\\d+) (?P<message>.*)'}",
    );
    sandbox.write_file("repo/lib.c", "void f(void) { int old; }");
    assert!(
        sandbox.run_workflow(&[]).assert_exit_code(1).parse_json()["failures"][0]["base_run"]
            .is_null()
    );
    sandbox.run_shell("git checkout -qb feature");
    sandbox.write_file("repo/lib.c", "void g(void) { int young; }\n\nvoid f(void) { int old; }");
    let stdout = sandbox.run_gridci(&["run", WORKFLOW]).assert_exit_code(1).stdout;
    for text in [
        "a.cu:7: sums differ",
        "already fails in the same way, in run 1",
        "2 warnings (1 new)",
        "lib.c:1: unused variable",
    ] {
        assert!(stdout.contains(text) && !stdout.contains("lib.c:3"), "{text} in {stdout}");
    }
    sandbox.write_file(TUNING_PATH, "causes:\n- {kind: tset, pattern: '('}");
    sandbox
        .run_gridci(&["check", ".github/gridci.yml"])
        .assert_exit_code(1)
        .assert_stderr_contains(&["gridci.yml:2:10", "tset", "gridci.yml:2:25"]);
}

#[test]
fn failed_test_is_retried_only_if_tuned_and_is_marked_flaky() {
    let test_job = r#"runs-on: x
    steps:
    - run: |
        [ -e $SANDBOX/$GITHUB_JOB ] || failure='<failure message="got ${{ secrets.KEY }}"/>'
        echo "<testsuite><testcase name='sums' time='2'>$failure</testcase><testcase name='fine'/></testsuite>" > out.xml
        touch $SANDBOX/$GITHUB_JOB; test -z "$failure""#;
    let sandbox = Sandbox::new(&format!(
        "on: push\njobs:\n  plain:\n    {test_job}\n  unsafe:\n    {test_job}\n  retried:\n    {test_job}\n  build: {{runs-on: x, steps: [run: echo x > a.c; gcc -c a.c]}}"
    ));
    sandbox.write_file(TUNING_PATH, "workflows: {ci.yml: {jobs: {plain: {junit: '*.xml'}, unsafe: {retries: 2}, retried: {junit: [out.xml], retries: 2, safe-to-retry: true}, build: {retries: 2}}}}");
    let report = sandbox
        .run_workflow(&["--secret=KEY=hunter2"])
        .assert_exit_code(1)
        .assert_output_excludes("hunter2")
        .parse_json();
    assert_eq!(
        collect_job_field(&report, "conclusion"),
        ["failure", "failure", "success", "failure"]
    );
    let [plain_job, unsafe_job, retried_job, build_job] =
        [0, 1, 2, 3].map(|index| &report["jobs"][index]);
    assert_eq!(
        json!([
            plain_job["attempt"],
            unsafe_job["attempt"],
            retried_job["attempt"],
            build_job["attempt"],
            retried_job["flaky"]
        ]),
        json!([1, 1, 2, 1, true])
    );
    assert_eq!(
        json!([
            plain_job["causes"][0]["message"],
            plain_job["tests"]["failed"],
            plain_job["tests"]["slowest"][0]["name"]
        ]),
        json!(["sums: got ***", 1, "sums"])
    );
    assert_eq!(retried_job["tests"]["flips"], json!(["sums"]));
}

#[test]
fn running_step_reports_progress_and_group_times() {
    let step = "echo '::group::Compile'; echo '[3/40] Building a.o'; until [ -e $SANDBOX/go ]; do sleep 0.05; done; echo '::endgroup::'";
    let cluster = Cluster::start(Sandbox::with_job(&format!("steps:\n- run: {step}")), "");
    let _runner = cluster.start_runner("host", "", &[]);
    let run_id = cluster.submit_run(&[]);
    wait_until("the job reports its progress", || {
        cluster.get_report(&run_id)["jobs"][0]["progress"] == json!({ "done": 3, "total": 40 })
    });
    assert!(cluster.run_client(&["show", &run_id]).stdout.contains("[3/40]"));
    cluster.sandbox.write_file("go", "");
    let job = &cluster.wait_for_run(&run_id)["jobs"][0];
    let phase = &job["phases"][0];
    assert!(
        job["progress"].is_null()
            && phase["name"] == "Compile"
            && phase["started_at"].as_str() < phase["finished_at"].as_str(),
        "{job}"
    );
}
