//! Tests `needs-cell`, history-based ordering, pairwise matrix reduction, and `simulate`.

use itertools::Itertools;
use serde_json::Value;

use crate::support::{
    Cluster, Sandbox, WORKFLOW, collect_job_field, get_jobs, get_project_path, wait_until,
};

const TUNING_PATH: &str = "repo/.github/gridci.yml";
const NEEDS_CELL_TUNING: &str = "workflows: {ci.yml: {jobs: {test: {needs-cell: {build: [n]}}}}}";

fn list_jobs_by_start_time(report: &Value) -> Vec<&str> {
    let started_jobs = get_jobs(report).iter().filter(|job| !job["started_at"].is_null());
    started_jobs
        .sorted_by_key(|job| job["started_at"].as_str())
        .map(|job| job["name"].as_str().unwrap())
        .collect()
}

#[test]
fn cell_waits_for_matching_build_and_failed_build_skips_only_its_tests() {
    let sandbox = Sandbox::new(
        r#"on: push
jobs:
  setup: {runs-on: x, outputs: {list: '[1, 2, 3]'}, steps: [run: 'true']}
  build:
    needs: setup
    runs-on: x
    strategy: {fail-fast: false, matrix: {n: '${{ fromJSON(needs.setup.outputs.list) }}'}}
    outputs: {wheel: 'wheel-${{ matrix.n }}'}
    steps:
    - run: case ${{ matrix.n }} in 2) test -e $SANDBOX/mended;; 3) until [ -e $SANDBOX/wheel-1 ]; do sleep 0.05; done;; esac
  test:
    needs: [setup, build]
    strategy: {matrix: {n: '${{ fromJSON(needs.setup.outputs.list) }}'}}
    uses: ./.github/workflows/test.yml
    with: {wheel: '${{ needs.build.outputs.wheel }}'}
  publish: {needs: test, runs-on: x, steps: [run: 'true']}
  gate: {needs: test, if: always(), runs-on: x, steps: [run: 'test ${{ needs.test.result }} = success']}"#,
    );
    sandbox.write_file("repo/.github/workflows/test.yml", "on: {workflow_call: {inputs: {wheel: {type: string}}}}\njobs: {run: {runs-on: x, steps: [run: 'touch $SANDBOX/${{ inputs.wheel }}']}}");
    sandbox.write_file(TUNING_PATH, NEEDS_CELL_TUNING);
    let cluster = Cluster::start(sandbox, "");
    let _runner = cluster.start_runner("host", "", &["--slots=4", "--label=x"]);

    let report = cluster.submit_and_wait(&[]).assert_exit_code(1).parse_json();
    let expected = [
        "success", "success", "failure", "success", "success", "skipped", "success", "skipped",
        "failure",
    ];
    assert_eq!(collect_job_field(&report, "conclusion"), expected);
    assert_eq!(cluster.sandbox.run_shell("cd .. && echo wheel-*"), "wheel-1 wheel-3");

    cluster.sandbox.write_file("mended", "");
    let report = cluster
        .run_client(&["rerun", "1", "--failed", "--wait", "--json"])
        .assert_success()
        .parse_json();
    let rerun_jobs = get_jobs(&report)
        .iter()
        .filter(|job| job["attempt"] == 2)
        .map(|job| job["name"].as_str().unwrap());
    assert_eq!(rerun_jobs.collect_vec(), ["build (2)", "test (2) / run", "publish", "gate"]);
}

#[test]
fn history_orders_long_jobs_first_and_breaks_ties_by_failure() {
    let sandbox = Sandbox::with_job(
        "strategy: {fail-fast: false, matrix: {seconds: [0.3, 0.31, 0.32, 1.5]}}\nsteps:\n- run: sleep ${{ matrix.seconds }}; test ! -e $SANDBOX/${{ matrix.seconds }}",
    );
    let run_with_slots =
        |slots| sandbox.run_gridci(&["run", WORKFLOW, "--json", slots]).parse_json();
    assert!(list_jobs_by_start_time(&run_with_slots("--slots=2"))[2..].contains(&"test (1.5)"));
    sandbox.write_file("0.32", "");
    assert!(list_jobs_by_start_time(&run_with_slots("--slots=2"))[..2].contains(&"test (1.5)"));
    assert_eq!(list_jobs_by_start_time(&run_with_slots("--slots=1"))[0], "test (0.32)");
}

#[test]
fn waiting_job_reports_reason_and_run_reports_expected_end() {
    let matrix = "runs-on: self-hosted, strategy: {matrix: {n: [1, 2]}}, steps: [run: 'while [ -e $SANDBOX/hold ]; do sleep 0.05; done']";
    let sandbox = Sandbox::new(&format!(
        "on: push\njobs: {{build: {{{matrix}}}, test: {{needs: build, {matrix}}}}}"
    ));
    sandbox.write_file(TUNING_PATH, NEEDS_CELL_TUNING);
    let cluster = Cluster::start(sandbox, "");
    let _runner = cluster.start_runner("host", "", &["--slots=1"]);
    cluster.submit_and_wait(&[]).assert_success();
    cluster.sandbox.write_file("hold", "");
    let run = cluster.submit_run(&[]);
    wait_until("the run starts", || cluster.get_report(&run)["status"] == "running");
    let report = cluster.get_report(&run);
    assert_eq!(
        collect_job_field(&report, "reason")[2..],
        ["waiting for build (1)", "waiting for build (2)"]
    );
    assert!(report["expected_at"].as_str().unwrap() > report["created_at"].as_str().unwrap());
}

const WHEEL_WORKFLOW: &str = r#"on: [push, pull_request]
jobs:
  build:
    runs-on: cpu
    strategy: &matrix {matrix: {python: [a, b, c], cuda: [x, y], cc: [gcc, clang]}}
    steps:
    - uses: actions/upload-artifact@v4
      with: {name: &name '${{ matrix.python }}-${{ matrix.cuda }}-${{ matrix.cc }}', path: /etc/passwd}
  test:
    needs: build
    runs-on: gpu
    strategy: *matrix
    steps:
    - {uses: actions/download-artifact@v4, with: {name: *name}}"#;

#[test]
fn pairwise_reduces_only_pull_requests_and_keeps_matching_builds() {
    let sandbox = Sandbox::new(WHEEL_WORKFLOW);
    sandbox.write_file(TUNING_PATH, "workflows: {ci.yml: {pull-request-matrix: pairwise}}");
    sandbox.run_shell("git add -A && git commit -qm tuned");
    let [first_report, second_report] = [(); 2]
        .map(|()| sandbox.run_workflow(&["--event=pull_request"]).assert_success().parse_json());
    assert_eq!(
        (get_jobs(&first_report).len(), first_report["omitted"].as_array().unwrap().len()),
        (12, 12)
    );
    assert_eq!(first_report["omitted"], second_report["omitted"]);
    assert!(
        !collect_job_field(&first_report, "name")
            .contains(&first_report["omitted"][0].as_str().unwrap())
    );
    assert!(sandbox.run_gridci(&["report", "1"]).stdout.contains("Omitted by pairwise"));
    assert_eq!(
        get_jobs(&sandbox.run_workflow(&["--event=merge_group"]).assert_success().parse_json())
            .len(),
        24
    );
}

#[test]
fn suggested_tuning_saves_predicted_time_and_stored_run_can_be_replayed() {
    let sandbox = Sandbox::new(WHEEL_WORKFLOW);
    let plan = sandbox.run_gridci(&["plan", WORKFLOW, "--json"]).parse_json();
    let times = sandbox.write_file(
        "times.csv",
        format!(
            "job;seconds\r\n{}",
            collect_job_field(&plan, "name")
                .iter()
                .map(|name| format!("{name};1m 40s\r\n"))
                .join("")
        ),
    );
    let run_with_times = |command, extra_arguments: &[&str]| {
        sandbox.run_gridci(
            &[
                &[command, WORKFLOW, "--json", "--times", &times, "--fleet", "cpu=2", "gpu=2"],
                extra_arguments,
            ]
            .concat(),
        )
    };
    let suggestion = &run_with_times("plan", &[]).parse_json()["suggestion"];
    assert!(
        suggestion["lines"].as_str().unwrap().ends_with("build: [python, cuda, cc]\n")
            && suggestion["saved_s"] == 500,
        "{suggestion}"
    );
    assert_eq!(run_with_times("simulate", &[]).parse_json()["makespan_s"], 1200);

    sandbox.run_workflow(&[]).assert_success();
    assert!(sandbox.run_gridci(&["report", "1"]).stdout.contains("needs-cell:"));
    assert!(
        sandbox.run_gridci(&["plan", WORKFLOW, "--json"]).parse_json()["suggestion"]["saved_s"]
            .is_number()
    );
    assert_eq!(
        get_jobs(
            &sandbox
                .run_gridci(&["simulate", "--run=1", "--json", "--fleet=cpu,gpu=9"])
                .assert_success()
                .parse_json()
        )
        .len(),
        24
    );

    sandbox.write_file(TUNING_PATH, suggestion["lines"].as_str().unwrap());
    assert_eq!(run_with_times("simulate", &[]).parse_json()["makespan_s"], 700);
    assert!(run_with_times("plan", &[]).parse_json()["suggestion"].is_null());
    sandbox
        .run_gridci(&["simulate", WORKFLOW, "--times", &times, "--fleet=cpu=1"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["cannot run", "lacks gpu"]);
}

#[test]
fn runner_reuses_cached_artifact_unless_modified() {
    let download = "runs-on: self-hosted, steps: [{uses: actions/download-artifact@v4, with: {name: a}}, run: 'cmp passwd /etc/passwd']";
    let upload = "runs-on: self-hosted, steps: [{uses: actions/upload-artifact@v4, with: {name: a, path: /etc/passwd}}]";
    let cluster = Cluster::start(
        Sandbox::new(&format!(
            "on: push\njobs: {{up: {{{upload}}}, one: {{needs: up, {download}}}, two: {{needs: one, {download}}}}}"
        )),
        "",
    );
    let _runner = cluster.start_runner("host", "", &[]);
    cluster.submit_and_wait(&[]).assert_success();
    assert_eq!(cluster.get_logs("1").matches("cached copy of the artifact").count(), 1);
    cluster.sandbox.run_shell("echo forged > ../data/runners/host/artifacts/*");
    cluster.run_client(&["rerun", "1", "two", "--wait"]).assert_success();
    assert!(!cluster.get_logs("1").contains("cached copy of the artifact"));
}

#[test]
#[ignore = "needs ../shared"]
fn fbgemm_trace_meets_makespan_targets() {
    let [workflow, times, tuning] =
        ["fbgemm_gpu_ci_cuda.yml", "fbgemm-run-times.csv", "fbgemm-tuning.yml"]
            .map(|name| get_project_path(&format!("../shared/seeds/{name}")).display().to_string());
    let sandbox = Sandbox::new("");
    for (builder_count, gpu_count, github_makespan_s, max_makespan_s, min_speedup) in [
        (4, 4, 21_462.0, 13_850.0, 2.7),
        (6, 8, 12_213.0, 7_830.0, 2.2),
        (8, 16, 7_840.0, 5_860.0, 1.8),
    ] {
        let fleet = [
            format!("--fleet=linux.24xlarge={builder_count}"),
            format!("--fleet=linux.g5.4xlarge.nvidia.gpu={gpu_count}"),
        ];
        let run_simulation = |extra_arguments: &[&str]| {
            let result = sandbox
                .run_gridci(
                    &[
                        &["simulate", &workflow, "--times", &times, "--json", &fleet[0], &fleet[1]],
                        extra_arguments,
                    ]
                    .concat(),
                )
                .assert_success()
                .parse_json();
            (result["makespan_s"].as_f64().unwrap(), get_jobs(&result).len())
        };
        assert_eq!(run_simulation(&["--order=file"]), (github_makespan_s, 60));
        let (needs_cell_result, pairwise_result) = (
            run_simulation(&["--tuning", &tuning]),
            run_simulation(&["--tuning", &tuning, "--event=pull_request"]),
        );
        assert!(
            needs_cell_result.0 <= max_makespan_s
                && needs_cell_result.1 == 60
                && github_makespan_s / pairwise_result.0 >= min_speedup
                && pairwise_result.1 == 30,
            "{needs_cell_result:?} {pairwise_result:?}"
        );
    }
}

#[test]
fn pairwise_keeps_every_build_that_tests_may_use() {
    let list_omitted_cells = |jobs: &str| {
        let sandbox = Sandbox::new(&format!("on: pull_request\njobs:\n{jobs}"));
        let called_workflow = "on: workflow_call\njobs: {build: {runs-on: x, strategy: {matrix: {py: [a, b], cu: [1, 2], cc: [g, c]}}, steps: [run: 'true']}}";
        sandbox.write_file("repo/.github/workflows/all.yml", called_workflow);
        sandbox.write_file(
            TUNING_PATH,
            "workflows: {ci.yml: &thin {pull-request-matrix: pairwise}, all.yml: *thin}",
        );
        let plan = sandbox
            .run_gridci(&["plan", WORKFLOW, "--event=pull_request", "--json"])
            .assert_success()
            .parse_json();
        let omitted_names = plan["omitted"].as_array().cloned().unwrap_or_default();
        let omitted_names = omitted_names.iter().map(|name| name.as_str().unwrap().to_owned());
        let (builds, tests): (Vec<_>, Vec<_>) =
            omitted_names.partition(|name| name.starts_with("build"));
        (builds, tests)
    };
    let axes = "py: [a, b, c], cu: [1, 2, 3]";
    let format_job = |extra_axes: &str, step: &str| {
        format!("runs-on: x, strategy: {{matrix: {{{axes}{extra_axes}}}}}, steps: [{step}]")
    };
    let (run_step, workflow_call) = ("run: 'true'", "uses: ./.github/workflows/all.yml");
    let build = format_job(", cc: [g, c]", run_step);
    assert!(
        list_omitted_cells(&format!(
            "  build: {{{build}}}\n  test: {{needs: build, {workflow_call}}}"
        ))
        .0
        .is_empty()
    );
    assert!(
        list_omitted_cells(&format!(
            "  build: {{{workflow_call}}}\n  test: {{needs: build, {build}}}"
        ))
        .0
        .is_empty()
    );

    let format_artifact_step = |verb: &str, cc: &str| {
        format!(
            "{{uses: actions/{verb}-artifact@v4, with: {{name: '${{{{ matrix.py }}}}${{{{ matrix.cu }}}}{cc}'}}}}"
        )
    };
    let (build, test) = (
        format_job(", cc: [g, c]", &format_artifact_step("upload", "${{ matrix.cc }}")),
        format_job("", &format_artifact_step("download", "g")),
    );
    let (builds, _) =
        list_omitted_cells(&format!("  build: {{{build}}}\n  test: {{needs: build, {test}}}"));
    assert!(!builds.is_empty() && builds.iter().all(|name| name.ends_with("c)")), "{builds:?}");

    let (build, test) = (
        format_job(", cc: [g, c], os: [cpu]", run_step),
        format_job(", cc: [g, c], os: [cpu, gpu]", run_step),
    );
    let (builds, tests) =
        list_omitted_cells(&format!("  build: {{{build}}}\n  test: {{needs: build, {test}}}"));
    let is_unused = |build: &String| {
        ["cpu", "gpu"]
            .iter()
            .all(|os| tests.contains(&build.replace("build", "test").replace("cpu", os)))
    };
    assert!(!builds.is_empty() && builds.iter().all(is_unused), "{builds:?}");
}

#[test]
fn simulation_follows_ranks_across_labels_and_calls_and_reports_omitted_jobs() {
    let sandbox = Sandbox::new(
        "on: push\njobs:
  short: {runs-on: b, strategy: {matrix: {n: [1, 2, 3, 4]}}, steps: [run: 'true']}
  long: {runs-on: a, strategy: {matrix: {n: [1, 2]}}, steps: [run: 'true']}
  guarded: {if: \"github.repository == 'a/b'\", runs-on: a, steps: [run: 'true']}",
    );
    let run_simulation = |times: &str, fleet: [&str; 2]| {
        sandbox.write_file("repo/times.csv", format!("job,seconds\n{times}"));
        let [first_pool, second_pool] = fleet;
        sandbox
            .run_gridci(&[
                "simulate",
                WORKFLOW,
                "--times=times.csv",
                "--json",
                "--fleet",
                first_pool,
                "--fleet",
                second_pool,
            ])
            .assert_success()
    };
    let result = run_simulation("short (1),100\nlong (1),400\nguarded,9", ["a,b=2", "typo=1"]);
    assert_eq!(result.parse_json()["makespan_s"], 600);
    assert!(
        result.stderr.contains("'guarded' has a recorded duration but is skipped")
            && result.stderr.contains("label 'typo'"),
        "{}",
        result.stderr
    );

    let matrix = "strategy: {matrix: {n: [1, 2, 3]}}";
    sandbox.write_file(&format!("repo/{WORKFLOW}"), format!(
        "on: push\njobs:\n  build: {{runs-on: a, {matrix}, steps: [run: 'true']}}\n  test: {{needs: build, {matrix}, uses: ./.github/workflows/test.yml}}"
    ));
    sandbox.write_file(
        "repo/.github/workflows/test.yml",
        "on: workflow_call\njobs: {run: {runs-on: b, steps: [run: 'true']}}",
    );
    sandbox.write_file(TUNING_PATH, NEEDS_CELL_TUNING);
    let times = "build (1),100\ntest (1) / run,10\ntest (2) / run,10\ntest (3) / run,500";
    assert_eq!(run_simulation(times, ["a=1", "b=2"]).parse_json()["makespan_s"], 600);
}
