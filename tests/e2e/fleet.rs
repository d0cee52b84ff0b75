//! Tests a controller with runners, without fault injection.

use std::collections::BTreeSet;

use crate::support::{
    Cluster, Sandbox, WORKFLOW, collect_job_field, get_jobs, has_program, run_command, wait_until,
};

#[test]
fn matrix_cells_are_placed_by_label_and_tests_get_matching_builds() {
    let cluster = Cluster::start(Sandbox::new(include_str!("../workflows/matrix-60.yml")), "");
    cluster.sandbox.write_file("repo/source.txt", "uncommitted work");
    let _runners = [
        ("builder-1", "linux.builder"),
        ("builder-2", "Linux.Builder"),
        ("tester", "linux.tester"),
    ]
    .map(|(name, label)| cluster.start_runner(name, "", &["--slots=3", "--label", label]));

    let report = cluster
        .submit_and_wait(&[])
        .assert_success()
        .assert_stderr_contains(&["untracked", "source.txt"])
        .parse_json();

    let (builds, tests) = get_jobs(&report).split_at(30);
    assert_eq!(tests.len(), 30);
    assert_eq!(builds[1]["name"], "build (x86, linux.builder, 3.8, 11.8.0, clang)");
    let runners = collect_job_field(&report, "runner");
    assert_eq!(BTreeSet::from_iter(&runners[..30]), BTreeSet::from([&"builder-1", &"builder-2"]));
    assert_eq!(runners[30..], ["tester"; 30]);
    let last_build_end =
        collect_job_field(&report, "finished_at")[..30].iter().copied().max().unwrap();
    for (build, test) in builds.iter().zip(tests) {
        let cell = ["python-version", "cuda-version", "compiler"]
            .map(|axis| test["matrix"][axis].as_str().unwrap())
            .join("-");
        assert_eq!(test["outputs"]["received"], format!("uncommitted work built for {cell}"));
        assert_eq!(build["artifacts"][0]["name"], format!("wheel-{cell}"));
        assert_eq!(build["steps"][1]["exit_code"], 0);
        assert!(test["started_at"].as_str().unwrap() >= last_build_end);
    }
    assert_eq!(
        cluster
            .sandbox
            .run_shell("ls ../data/runners/builder-1/mirrors/*/objects/pack/*.pack | wc -l"),
        "1",
        "the runner must fetch the source only once"
    );

    cluster
        .run_client(&["artifacts", "1", "wheel-3.10-12.4.1-gcc", "--output", "../wheels"])
        .assert_success();
    assert_eq!(
        cluster.sandbox.read_file("wheels/wheel-3.10-12.4.1-gcc/kernels.whl"),
        "uncommitted work built for 3.10-12.4.1-gcc\n"
    );
}

#[test]
fn invalid_workflow_token_or_flag_reports_cause_and_starts_no_run() {
    let cluster = Cluster::start(Sandbox::with_job("steps: [run: 'true']"), "");
    let submit_with_token = |token: &str| {
        run_command(&mut cluster.build_command(token, &["submit", WORKFLOW])).assert_exit_code(2)
    };
    submit_with_token("").assert_stderr_contains(&["GRIDCI_TOKEN"]);
    submit_with_token("gridci_admin_wrong").assert_stderr_contains(&["does not know the token"]);
    submit_with_token(&cluster.runner_token)
        .assert_stderr_contains(&["a runner token; a client needs"]);
    submit_with_token(&cluster.create_token(&["--role=admin", "--expires=0s"]))
        .assert_stderr_contains(&["expired"]);
    submit_with_token(&cluster.create_token(&["--role=user", "--repo=other/repo"]))
        .assert_stderr_contains(&["no access to local/repo"]);
    run_command(&mut cluster.build_command(&cluster.admin_token, &["runner"]))
        .assert_exit_code(2)
        .assert_stderr_contains(&["needs a runner token"]);

    let submit_invalid = |flags: &[&str]| {
        cluster.run_client(&[&["submit", WORKFLOW], flags].concat()).assert_exit_code(2)
    };
    submit_invalid(&["--event", "pusj"])
        .assert_stderr_contains(&["unknown event 'pusj'", "did you mean 'push'"]);
    submit_invalid(&["--job", "tset"])
        .assert_stderr_contains(&["no job 'tset'", "did you mean 'test'"]);
    submit_invalid(&["--input", "a=1"]).assert_stderr_contains(&["workflow_dispatch"]);
    submit_invalid(&["--secret", "hunter2"])
        .assert_stderr_contains(&["NAME=VALUE"])
        .assert_output_excludes("hunter2");
    submit_invalid(&["--url", "http://gridci.invalid"]).assert_stderr_contains(&["https://"]);
    cluster
        .sandbox
        .write_file(&format!("repo/{WORKFLOW}"), "on: push\njobs:\n  test:\n    run-on: x\n");
    submit_invalid(&[]).assert_stderr_contains(&[
        "ci.yml:4:5: unexpected key 'run-on'; did you mean 'runs-on'?",
        "    run-on: x",
    ]);

    assert_eq!(
        cluster.run_client(&["runs", "--json"]).assert_success().parse_json(),
        serde_json::json!([])
    );
    cluster
        .sandbox
        .run_gridci(&["serve", "--listen=127.0.0.1:0"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["another controller"]);
}

#[test]
fn user_token_accesses_only_its_repositories() {
    let cluster = Cluster::start(Sandbox::with_job("steps: [run: 'true']"), "");
    let (matching_token, other_token) = (
        cluster.create_token(&["--role=user", "--repo=local/*", "--name=ada"]),
        cluster.create_token(&["--role=user", "--repo=local/other"]),
    );
    run_command(&mut cluster.build_command(&matching_token, &["submit", WORKFLOW]))
        .assert_success();
    assert_eq!(
        run_command(&mut cluster.build_command(&matching_token, &["runs", "--json"])).parse_json()
            [0]["actor"],
        "ada"
    );
    assert_eq!(
        run_command(&mut cluster.build_command(&other_token, &["runs", "--json"])).parse_json(),
        serde_json::json!([])
    );
    for command in ["show", "logs", "cancel", "artifacts"] {
        run_command(&mut cluster.build_command(&other_token, &[command, "1"]))
            .assert_exit_code(2)
            .assert_stderr_contains(&["no run 1"]);
    }
    cluster.sandbox.run_gridci(&["token", "revoke", "ada"]).assert_success();
    run_command(&mut cluster.build_command(&matching_token, &["show", "1"]))
        .assert_exit_code(2)
        .assert_stderr_contains(&["does not know the token"]);
}

#[test]
fn tokens_and_secrets_are_not_stored_in_plaintext_or_leaked_to_jobs() {
    let job = "steps:\n- run: env; echo \"got $KEY\"; until [ -e $SANDBOX/go ]; do sleep 0.05; done\n  env: {KEY: '${{ secrets.KEY }}'}";
    let cluster = Cluster::start(Sandbox::with_job(job), "");
    let _runner = cluster.start_runner("one", "", &[]);
    cluster.sandbox.write_file("repo/local.secrets", "KEY=quince-5150\r\nUNUSED=medlar-7\r\n");
    let run_id = cluster.submit_run(&["--secret-file", "local.secrets"]);
    cluster.wait_for_log(&run_id, "got ***");

    for secret in ["quince-5150", "medlar-7", &cluster.admin_token, &cluster.runner_token] {
        assert_eq!(
            cluster.sandbox.run_shell(&format!("grep -rlF {secret} ../data || true")),
            "",
            "{secret}"
        );
    }
    assert_eq!(cluster.sandbox.run_shell("git -C ../data/blobs/git/* cat-file --batch-all-objects --batch | grep -ac quince || true"), "0");
    assert!(!cluster.get_logs(&run_id).contains("GRIDCI_"));
    cluster.sandbox.write_file("go", "");
    assert_eq!(cluster.wait_for_run(&run_id)["conclusion"], "success");
}

#[test]
fn queued_job_reports_reason_and_cancelled_run_runs_cleanup() {
    let workflow = "on: push
jobs:
  long:
    runs-on: [self-hosted, big]
    steps:
    - run: echo started; sleep 600
    - {if: always(), run: echo tidied}
  plain: {needs: long, runs-on: self-hosted, steps: [run: 'true']}
  report: {needs: long, if: always(), runs-on: self-hosted, steps: [run: 'true']}";
    let cluster = Cluster::start(Sandbox::new(workflow), "");
    let _small_runner = cluster.start_runner("small", "", &[]);
    let run_id = cluster.submit_run(&[]);
    let expected_reasons = [
        "no connected runner has the labels self-hosted, big; the nearest, small, lacks big; the job fails after waiting 24h 0m 0s",
        "waiting for long",
        "waiting for long",
    ];
    assert_eq!(collect_job_field(&cluster.get_report(&run_id), "reason"), expected_reasons);

    let mut follower = cluster.sandbox.spawn_process(
        "follow",
        &mut cluster.build_command(&cluster.admin_token, &["logs", &run_id, "--follow"]),
    );
    let _big_runner = cluster.start_runner("big", "", &["--label=big"]);
    cluster.sandbox.wait_for_text("follow.out", "[long] started");
    cluster.run_client(&["cancel", &run_id]).assert_success();

    let report =
        cluster.run_client(&["show", &run_id, "--wait", "--json"]).assert_exit_code(1).parse_json();
    assert_eq!(report["conclusion"], "cancelled");
    assert_eq!(collect_job_field(&report, "conclusion"), ["cancelled", "cancelled", "success"]);
    assert_eq!(follower.wait_for_exit(), Some(0));
    assert!(cluster.sandbox.read_file("follow.out").contains("[long] tidied"));
    cluster
        .run_client(&["cancel", &run_id])
        .assert_exit_code(2)
        .assert_stderr_contains(&["already ended"]);
}

#[test]
fn concurrency_group_keeps_newest_pending_run_across_restart() {
    let workflow = "on: push
concurrency: {group: 'Deploy', cancel-in-progress: \"${{ vars.URGENT == 'yes' }}\"}
jobs:
  deploy:
    runs-on: self-hosted
    steps: [run: 'echo holding; until [ -e $SANDBOX/go-$GITHUB_RUN_ID ]; do sleep 0.05; done']";
    let mut cluster = Cluster::start(Sandbox::new(workflow), "");
    let _runner = cluster.start_runner("one", "", &["--slots=4"]);
    let run_ids = [(); 3].map(|()| cluster.submit_run(&[]));
    assert_eq!(cluster.wait_for_run(&run_ids[1])["conclusion"], "cancelled");
    cluster.restart_controller();
    assert_eq!(
        cluster.get_report(&run_ids[2])["reason"],
        "waiting for the concurrency group 'deploy'"
    );

    cluster.sandbox.write_file("go-1", "");
    assert_eq!(cluster.wait_for_run(&run_ids[0])["conclusion"], "success");
    wait_until("the third run starts", || cluster.get_report(&run_ids[2])["status"] == "running");
    cluster.sandbox.write_file("go-4", "");
    cluster.submit_and_wait(&["--var", "URGENT=yes"]).assert_success();
    assert_eq!(cluster.get_report(&run_ids[2])["conclusion"], "cancelled");
}

#[test]
fn tls_requires_trusted_certificate() {
    if !has_program("openssl") {
        return;
    }
    let sandbox = Sandbox::with_job("steps: [run: echo over tls]");
    sandbox.run_shell("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout ../key.pem -out ../cert.pem \
                -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE");
    let cluster = Cluster::start(sandbox, "tls: {certificate: ../cert.pem, key: ../key.pem}");
    assert!(cluster.url.starts_with("https://"));
    cluster.run_client(&["runs"]).assert_exit_code(2).assert_stderr_contains(&["certificate"]);
    let _runner = cluster.start_runner("one", "", &["--ca=../cert.pem"]);
    cluster
        .submit_and_wait(&["--ca=../cert.pem"])
        .assert_success()
        .assert_stderr_contains(&["[test] over tls"]);
}
