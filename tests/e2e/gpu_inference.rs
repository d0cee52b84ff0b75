//! Tests that jobs without a GPU request get the GPUs that they would get on GitHub Actions.

use serde_json::Value;

use crate::support::{
    Cluster, Sandbox, get_jobs, get_project_path, has_program, images, run_command,
};

const PRINT_GPUS_STEPS: &str = r#"steps: [run: 'echo "visible=[$CUDA_VISIBLE_DEVICES]"']"#;

fn create_sandbox(job_keys: &[(&str, &str)]) -> Sandbox {
    let jobs =
        job_keys.iter().map(|(id, keys)| format!("  {id}: {{{keys}, {PRINT_GPUS_STEPS}}}\n"));
    Sandbox::new(&format!("on: push\njobs:\n{}", String::from_iter(jobs)))
}

fn count_gpus(report: &Value) -> Vec<usize> {
    get_jobs(report).iter().map(|job| job["gpus"].as_array().unwrap().len()).collect()
}

#[test]
fn gpu_label_gets_all_runner_gpus_unless_job_has_request() {
    let sandbox = create_sandbox(&[
        ("label", "runs-on: [self-hosted, Linux, NVIDIA]"),
        ("renamed", "runs-on: linux.a100"),
        ("mapped", "runs-on: linux.h100"),
        ("one", "runs-on: [nvidia, gpus=1]"),
        ("none", "runs-on: [nvidia, gpus=0]"),
        ("plain", "runs-on: self-hosted"),
    ]);
    let cluster = Cluster::start(sandbox, "labels: {linux.a100: [linux], linux.h100: [gpus=2]}");
    let _runner =
        cluster.start_runner("host", "", &[&cluster.sandbox.write_gpu_list(3), "--label=nvidia"]);

    let output = cluster.submit_and_wait(&[]).assert_success();

    assert_eq!(count_gpus(&output.parse_json()), [3, 3, 2, 1, 0, 0]);
    output
        .assert_stderr_contains(&[
            "[label] This job gets 3 of the runner's 3 GPUs because of 'NVIDIA'; gpus=N",
        ])
        .assert_stderr_contains(&["[label] visible=[GPU-0,GPU-1,GPU-2]"])
        .assert_stderr_contains(&["[plain] visible=[]"]);
}

#[test]
fn gpu_label_on_runner_without_gpus_runs_with_warning() {
    let report =
        create_sandbox(&[("test", "runs-on: gpu")]).run_workflow(&[]).assert_success().parse_json();
    let annotation = &report["jobs"][0]["annotations"][0];
    assert_eq!(annotation["level"], "warning");
    assert!(annotation["message"].as_str().unwrap().contains("this runner has none"));
}

#[test]
fn container_gpu_options_wait_for_gpu_runner_and_set_gpu_count() {
    if !images::has_busybox() {
        return;
    }
    let build_container =
        |options| format!("{{image: {}, options: {options}}}", images::BUSYBOX_IMAGE);
    let sandbox = create_sandbox(&[
        ("all", &format!("runs-on: linux, container: {}", build_container("--gpus all"))),
        (
            "two",
            &format!("runs-on: linux, container: {}", build_container("\"${{ '--gpus 2' }}\"")),
        ),
        (
            "none",
            &format!("runs-on: [linux, gpus=0], container: {}", build_container("--gpus all")),
        ),
    ]);
    let (cluster, rules) = (Cluster::start(sandbox, ""), "containers: {engine: podman}");
    let _cpu_runner = cluster.start_runner("cpu", rules, &[]);
    let run_id = cluster.submit_run(&[]);
    let reason = cluster.get_report(&run_id)["jobs"][0]["reason"].to_string();
    assert!(reason.contains("lacks --gpus=all (it has no GPU)"), "{reason}");

    let _gpu_runner = cluster.start_runner("gpu", rules, &[&cluster.sandbox.write_gpu_list(3)]);

    assert_eq!(count_gpus(&cluster.wait_for_run(&run_id)), [3, 2, 0]);
    assert!(cluster.get_logs(&run_id).contains("[all] visible=[GPU-0,GPU-1,GPU-2]"));
}

#[test]
fn local_jobs_see_gpus_unless_any_job_requests_gpus() {
    let plain_job = ("plain", "runs-on: ubuntu-latest");
    let sandbox = create_sandbox(&[plain_job, ("hidden", "runs-on: [linux, gpus=0]")]);
    let output = sandbox.run_workflow(&[&sandbox.write_gpu_list(2)]).assert_success();
    output
        .assert_stderr_contains(&["[plain] visible=[GPU-0,GPU-1]"])
        .assert_stderr_contains(&["[hidden] visible=[]"]);

    let sandbox = create_sandbox(&[plain_job, ("test", "needs: plain, runs-on: [linux, gpus=1]")]);
    let output = sandbox.run_workflow(&[&sandbox.write_gpu_list(2)]).assert_success();
    output.assert_stderr_contains(&["[plain] visible=[]", "[test] visible=[GPU-0]"]);
}

#[test]
fn quickstart_cuda_test_cell_gets_gpu() {
    if !["python3", "cc"].into_iter().all(has_program) {
        return;
    }
    let sandbox = Sandbox::new("");
    sandbox.run_shell(&format!("cp -r '{}' .", get_project_path("workflows").display()));
    // Only the placement is under test, so the compiler and the build are fakes.
    sandbox.write_file("bin/nvcc", "#!/bin/sh\n");
    sandbox.write_file(
        "repo/workflows/saxpy/build.py",
        "import os; os.mkdir('dist'); open('dist/a.whl', 'w')",
    );
    sandbox.run_shell("chmod +x ../bin/nvcc");
    let path = format!("{}:{}", sandbox.get_path("bin").display(), std::env::var("PATH").unwrap());
    let arguments = ["run", "workflows/quickstart.yml", "--json", &sandbox.write_gpu_list(2)];

    let report =
        run_command(sandbox.build_gridci_command(&arguments).env("PATH", path)).parse_json();

    let tests =
        get_jobs(&report).iter().zip(count_gpus(&report)).filter(|(job, _)| job["id"] == "test");
    let gpu_jobs = tests.filter(|(_, gpu_count)| *gpu_count > 0);
    let backends = gpu_jobs.map(|(job, gpu_count)| (job["matrix"]["backend"].clone(), gpu_count));
    assert_eq!(Vec::from_iter(backends), [("cuda".into(), 1)]);
}
