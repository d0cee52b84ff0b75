//! Tests jobs, services and actions in real containers.

use rustix::process::Signal;

use crate::support::images::{BUSYBOX_IMAGE, has_busybox};
use crate::support::{
    Cluster, Output, Process, Sandbox, WORKFLOW, collect_job_field, has_dependency, has_program,
    run_command, wait_until,
};

const PODMAN_CONFIG: &str = "containers: {engine: podman}";

fn create_sandbox(job: &str) -> Option<Sandbox> {
    has_busybox().then(|| Sandbox::with_job(&job.replace("IMAGE", BUSYBOX_IMAGE)))
}

fn run_with_config(sandbox: &Sandbox, rules: &str) -> Output {
    sandbox.run_workflow(&["--config", &sandbox.write_file("rules.yml", rules)])
}

fn container_exists(sandbox: &Sandbox, container: &str) -> bool {
    run_command(sandbox.build_command("podman").args(["container", "exists", container.trim()]))
        .exit_code
        == 0
}

/// Starts Podman's Docker-compatible service. Returns the process and its socket URL.
fn start_engine_service(sandbox: &Sandbox) -> (Process, String) {
    let socket = format!("unix://{}", sandbox.get_path("engine.sock").display());
    let service = sandbox.spawn_process(
        "service",
        sandbox.build_command("podman").args(["system", "service", "--time=0", &socket]),
    );
    wait_until("the service listens", || sandbox.get_path("engine.sock").exists());
    (service, socket)
}

const CONTAINER_JOB: &str = "container: {image: IMAGE, options: --user 1000 --hostname box -e FROM_OPTIONS=1, env: {FROM_ENV: \"two\\nlines\"}}
outputs: {id: '${{ job.container.id }}'}
steps:
- uses: actions/checkout@v4
- run: |
    test ! -e /usr/bin/git; test $(pwd) = ${{ github.workspace }}; echo edit >> .github/workflows/ci.yml
    echo \"<$(hostname) $(id -u) $(pwd) $HOME $FROM_OPTIONS $(echo $FROM_ENV)>\"
    mkdir ~/bin /tmp/out; printf '#!/bin/sh\\necho mine' > ~/bin/tool; chmod +x ~/bin/tool; echo inside > /tmp/out/file
    echo ~/bin >> $GITHUB_PATH; echo ADDED=yes >> $GITHUB_ENV
- {uses: actions/upload-artifact@v4, with: {path: /tmp/out}}
- {uses: actions/download-artifact@v4, with: {name: artifact, path: ~/got}}
- run: echo \"<$(tool) $ADDED $(cat ~/got/file) ${{ hashFiles('**/ci.yml') != '' }}>\"
- uses: ./node
- {run: exit 7, continue-on-error: true}";

fn check_job_in_container(sandbox: &Sandbox, run_workflow: impl FnOnce() -> Output) {
    sandbox.write_file("repo/node/action.yml", "runs: {using: node20, main: main.js}");
    sandbox.write_file("repo/node/main.js", "console.log(`<node on ${require('os').hostname()}>`)");
    let expected_lines = [
        "<box 1000 /__w/repo/repo /github/home 1 two lines>",
        "<mine yes inside true>",
        "<node on box>",
        "exit code 7",
    ];
    let report =
        run_workflow().assert_success().assert_stderr_contains(&expected_lines).parse_json();
    assert!(!container_exists(sandbox, report["jobs"][0]["outputs"]["id"].as_str().unwrap()));
}

#[test]
fn job_runs_in_minimal_image_as_any_user_with_built_ins_and_node() {
    if let Some(sandbox) = create_sandbox(CONTAINER_JOB).filter(|_| has_program("node")) {
        check_job_in_container(&sandbox, || run_with_config(&sandbox, PODMAN_CONFIG));
    }
}

#[test]
fn container_job_runs_with_docker_client() {
    if let Some(sandbox) =
        create_sandbox(CONTAINER_JOB).filter(|_| has_program("docker") && has_program("node"))
    {
        let (_service, socket) = start_engine_service(&sandbox);
        let rules = sandbox.write_file("rules.yml", "containers: {engine: docker}");
        check_job_in_container(&sandbox, || {
            run_command(
                sandbox
                    .build_gridci_command(&["run", WORKFLOW, "--json", "--config", &rules])
                    .env("DOCKER_HOST", &socket),
            )
        });
    }
}

#[test]
fn container_expression_with_null_image_runs_on_host() {
    let job = "strategy: {matrix: {container: [{image: IMAGE, options: --hostname box}, {image: null}, '']}}
container: ${{ matrix.container }}
outputs: {where: '${{ steps.look.outputs.where }}'}
steps: [{id: look, run: 'if [ -e /__w ]; then echo where=$(hostname); else echo where=host; fi >> $GITHUB_OUTPUT'}]";
    let Some(sandbox) = create_sandbox(job) else { return };
    let report = run_with_config(&sandbox, PODMAN_CONFIG).assert_success().parse_json();
    assert_eq!(
        [0, 1, 2].map(|cell| &report["jobs"][cell]["outputs"]["where"]),
        ["box", "host", "host"]
    );
}

#[test]
fn services_are_healthy_before_steps_and_reachable_by_name_and_port() {
    let job = "strategy: {matrix: {container: [IMAGE, '']}}
container: ${{ matrix.container }}
services:
  web:
    image: IMAGE
    command: sh -c 'sleep 3; echo $GREETING > /tmp/index.html; httpd -f -p 8000 -h /tmp'
    env: {GREETING: hello}
    ports: [8000]
    options: --health-cmd 'wget -qO- 127.0.0.1:8000' --health-interval 2s --health-retries 3
  absent: {image: \"${{ '' || null }}\"}
steps:
- run: test $(busybox wget -qO- $ADDRESS) = hello
  env: {ADDRESS: \"${{ matrix.container && 'web:8000' || format('127.0.0.1:{0}', job.services.web.ports[8000]) }}\", http_proxy: ''}";
    let Some(sandbox) = create_sandbox(job) else { return };
    assert_eq!(
        collect_job_field(
            &run_with_config(&sandbox, PODMAN_CONFIG).assert_success().parse_json(),
            "conclusion"
        ),
        ["success"; 2]
    );
}

#[test]
fn unhealthy_service_fails_job_and_prints_service_log() {
    let job = "services: {db: {image: IMAGE, command: sh -c 'echo no disk; sleep 600', options: --health-cmd false --health-interval 1s --health-retries 2}}
steps: [{if: always(), run: touch $SANDBOX/ran}]";
    let Some(sandbox) = create_sandbox(job) else { return };
    run_with_config(&sandbox, PODMAN_CONFIG).assert_exit_code(1).assert_stderr_contains(&[
        "the service db",
        "unhealthy",
        "no disk",
    ]);
    assert!(!sandbox.get_path("ran").exists());
}

#[test]
fn docker_actions_receive_inputs_and_workspace() {
    let job = "strategy: {matrix: {container: [IMAGE, '']}}
container: ${{ matrix.container }}
steps:
- uses: actions/checkout@v4
- {id: built, uses: ./docker, with: {who: \"a b\\nc\"}}
- {uses: 'docker://IMAGE', with: {entrypoint: sh, args: '-c \"cat made > copied; wget -qO- ${ACTIONS_RESULTS_URL}id-token 2>&1 | grep 401\"'}}
- run: test \"$(cat copied) ${{ steps.built.outputs.lines }}\" = '/github/workspace default 2'";
    let Some(sandbox) = create_sandbox(job) else { return };
    let manifest = "runs: {using: docker, image: Dockerfile, args: ['${{ inputs.who }}'], env: {MODE: default}, post-entrypoint: /post.sh}";
    sandbox.write_file("repo/docker/action.yml", manifest);
    sandbox.write_file(
        "repo/docker/Dockerfile",
        format!("FROM {BUSYBOX_IMAGE}\nCOPY *.sh /\nENTRYPOINT [\"sh\", \"/main.sh\"]"),
    );
    sandbox.write_file("repo/docker/main.sh", "test \"$1\" = \"$INPUT_WHO\" && echo $GITHUB_WORKSPACE $MODE > made && echo lines=$(echo \"$1\" | wc -l) >> $GITHUB_OUTPUT; echo a=saved >> $GITHUB_STATE");
    sandbox.write_file("repo/docker/post.sh", "#!/bin/sh\necho \"<post $STATE_a>\"");
    sandbox.run_shell("chmod +x docker/post.sh");
    run_with_config(&sandbox, PODMAN_CONFIG)
        .assert_success()
        .assert_stderr_contains(&["<post saved>"]);
}

#[test]
fn runner_config_maps_images_and_restricts_options_and_mounts() {
    let job = "container: {image: 'nvidia/cuda:12.9', options: --cap-add NET_RAW, volumes: ['${{ vars.DATA }}:/data:ro']}
steps: [run: 'cat /data/set; printf x >> /ccache/count; echo \"<$CCACHE_DIR $(cat /ccache/count)>\"']";
    let Some(sandbox) = create_sandbox(job) else { return };
    sandbox.write_file("sets/set", "data set\n");
    let data_directory = sandbox.get_path("sets").display().to_string();
    let cluster = Cluster::start(sandbox, "");
    let rules = |extra_keys: &str| {
        format!(
            "volumes: {{ccache: {{env: CCACHE_DIR, mount: /ccache}}}}\ncontainers: {{engine: podman, images: {{'nvidia/*': {BUSYBOX_IMAGE}}}, {extra_keys}}}"
        )
    };
    let submit_with_rules = |rules: String| {
        let _runner = cluster.start_runner("one", &rules, &[]);
        cluster.submit_and_wait(&["--var", &format!("DATA={data_directory}")])
    };
    submit_with_rules(rules("")).assert_exit_code(1).assert_stderr_contains(&[
        "does not allow the container option --cap-add=NET_RAW",
        "containers.allow-options",
    ]);
    submit_with_rules(rules("allow-options: [--cap-add]"))
        .assert_exit_code(1)
        .assert_stderr_contains(&["does not allow mounting"]);
    let permissive_rules =
        rules(&format!("allow-options: [--cap-add], allow-mounts: [{data_directory}]"));
    let expected_lines = [
        "rules allow the container option",
        "rules allow mounting",
        "replace the image nvidia/cuda:12.9",
        "data set",
        "</ccache x>",
    ];
    submit_with_rules(permissive_rules.clone())
        .assert_success()
        .assert_stderr_contains(&expected_lines);
    submit_with_rules(permissive_rules).assert_success().assert_stderr_contains(&["</ccache xx>"]);
}

#[test]
fn symlinks_do_not_expose_host_files_to_container_job() {
    let job = "container: IMAGE
steps:
- {run: 'ln -sf ${{ vars.FILE }} $GITHUB_STEP_SUMMARY; ln -sf ${{ vars.FILE }} $GITHUB_ENV; ln -s ${{ vars.FILE }} link', continue-on-error: true}
- {run: 'echo ::add-matcher::${{ vars.FILE }}', continue-on-error: true}
- {uses: actions/upload-artifact@v4, with: {path: \"link\\n${{ vars.FILE }}\"}}";
    let Some(sandbox) = create_sandbox(job) else { return };
    let file_flag = format!("--var=FILE={}", sandbox.write_file("private", "hosts-own-words"));
    let output = sandbox.run_workflow(&[
        "--config",
        &sandbox.write_file("rules.yml", PODMAN_CONFIG),
        &file_flag,
    ]);
    output
        .assert_success()
        .assert_stderr_contains(&[
            "GITHUB_ENV: cannot read",
            "outside the workspace",
            "No files were found",
        ])
        .assert_output_excludes("hosts-own-words");
}

const HANGING_JOB: &str = "container: IMAGE
steps:
- run: trap 'echo interrupted; exit 1' INT; echo \"id ${{ job.container.id }} started\"; sleep 600
- {if: always(), run: echo tidied}";

#[test]
fn signal_reaches_step_and_container_is_removed_even_after_sigkill() {
    let Some(sandbox) = create_sandbox(HANGING_JOB) else { return };
    let rules = sandbox.write_file("rules.yml", PODMAN_CONFIG);
    for signal in [Signal::INT, Signal::KILL] {
        let mut run = sandbox.spawn_process(
            "run",
            &mut sandbox.build_gridci_command(&["run", WORKFLOW, "--config", &rules]),
        );
        let container_id = sandbox.wait_for_value("run.err", "[test] id ", ' ');
        assert!(container_exists(&sandbox, &container_id));
        run.send_signal(signal);
        run.wait_for_exit();
        wait_until("the container is removed", || !container_exists(&sandbox, &container_id));
        let log = sandbox.read_file("run.err");
        assert_eq!(
            log.contains("[test] interrupted") && log.contains("[test] tidied"),
            signal == Signal::INT,
            "{log}"
        );
    }
}

#[test]
fn private_image_is_pulled_with_job_credentials() {
    let job = "container: {image: '${{ vars.REGISTRY }}/private', credentials: {username: ada, password: '${{ secrets.PASSWORD }}'}}\nsteps: [run: echo pulled]";
    let Some(sandbox) =
        create_sandbox(job).filter(|_| has_program("docker-registry") && has_program("htpasswd"))
    else {
        return;
    };
    sandbox.run_shell("htpasswd -Bbc ../users ada sloe-gin");
    let config = format!(
        "version: 0.1\nstorage: {{filesystem: {{rootdirectory: {}}}}}\nhttp: {{addr: '127.0.0.1:0'}}\nauth: {{htpasswd: {{realm: test, path: ../users}}}}",
        sandbox.get_path("images").display()
    );
    let _registry = sandbox.spawn_process(
        "registry",
        sandbox
            .build_command("docker-registry")
            .args(["serve", &sandbox.write_file("registry.yml", config)]),
    );
    let address = sandbox.wait_for_value("registry.err", "listening on ", '"');
    sandbox.run_shell(&format!(
        "podman push --tls-verify=false --creds ada:sloe-gin {BUSYBOX_IMAGE} {address}/private"
    ));
    let registries = sandbox.write_file(
        "registries.conf",
        format!("[[registry]]\nlocation = '{address}'\ninsecure = true"),
    );
    let run_with_password = |password: &str| {
        let arguments = [
            "run",
            WORKFLOW,
            "--config",
            &sandbox.write_file("rules.yml", PODMAN_CONFIG),
            &format!("--var=REGISTRY={address}"),
            &format!("--secret=PASSWORD={password}"),
        ];
        run_command(
            sandbox.build_gridci_command(&arguments).env("CONTAINERS_REGISTRIES_CONF", &registries),
        )
    };
    run_with_password("sloe-gin")
        .assert_success()
        .assert_stderr_contains(&["[test] pulled"])
        .assert_output_excludes("sloe-gin");
    run_with_password("wrong-one").assert_exit_code(1).assert_stderr_contains(&["pull failed"]);
    sandbox.run_shell(&format!("podman untag {BUSYBOX_IMAGE} {address}/private"));
}

#[test]
fn unprivileged_runner_removes_files_written_by_container_root() {
    let Some(sandbox) = create_sandbox(
        "container: IMAGE\nsteps: [run: 'test -z \"$(ls)\"; mkdir -p locked/deep; touch locked/deep/file; chmod 0 locked']",
    ) else {
        return;
    };
    if !has_dependency("root, to act as another user", rustix::process::geteuid().is_root()) {
        return;
    }
    let (_service, socket) = start_engine_service(&sandbox);
    sandbox.write_file("rules.yml", PODMAN_CONFIG);
    sandbox.run_shell(&format!("cp {} ../gridci; chown -R 65534 ..", env!("CARGO_BIN_EXE_gridci")));
    let mut unprivileged_command = sandbox.build_command("../gridci");
    std::os::unix::process::CommandExt::uid(&mut unprivileged_command, 65534);
    unprivileged_command
        .args(["run", WORKFLOW, "--config=../rules.yml"])
        .env("CONTAINER_HOST", &socket)
        .env("HOME", sandbox.get_path("home"));
    run_command(&mut unprivileged_command).assert_success().assert_output_excludes("warning");
    assert_eq!(sandbox.run_shell("find ../data -name 'locked*'"), "");
}

#[test]
fn multi_line_secrets_reach_containers_without_appearing_in_engine_arguments() {
    let job = r#"container: {image: IMAGE, env: {CONFIG: '${{ secrets.PEM }}'}}
services:
  database:
    image: IMAGE
    env: {CONFIG: '${{ secrets.PEM }}'}
    command: sh -c 'echo service $(echo "$CONFIG" | md5sum); sleep 600'
steps:
- run: echo step $(echo "$CONFIG" | md5sum)
- uses: docker://IMAGE
  env: {CONFIG: '${{ secrets.PEM }}'}
  with: {entrypoint: sh, args: '-c "echo action $(echo \"$CONFIG\" | md5sum) $(echo $0 | md5sum)" ${{ secrets.WORD }}'}"#;
    let Some(sandbox) = create_sandbox(job) else { return };
    let engine = sandbox.write_file(
        "podman",
        "#!/bin/sh\necho \"$@\" >> \"$SANDBOX/arguments\"\nexec podman \"$@\"\n",
    );
    sandbox.run_shell("chmod +x ../podman");
    let rules = sandbox.write_file("rules.yml", format!("containers: {{engine: {engine}}}"));
    let secrets = ["--secret=PEM=canary-one\ncanary-two", "--secret=WORD=canary-three"];

    let output =
        sandbox.run_workflow(&[&["--config", &rules], &secrets[..]].concat()).assert_success();

    let [pem_digest, single_line_digest] = ["canary-one\ncanary-two", "canary-three"]
        .map(|secret| sandbox.run_shell(&format!("echo $(echo '{secret}' | md5sum)")));
    output.assert_stderr_contains(&[
        &format!("] step {pem_digest}"),
        &format!("] action {pem_digest} {single_line_digest}"),
        &format!("] service {pem_digest}"),
    ]);
    let arguments = sandbox.read_file("arguments");
    assert!(arguments.contains("run --rm") && !arguments.contains("canary"), "{arguments}");
}
