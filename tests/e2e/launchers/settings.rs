//! Tests that `gridci serve` rejects invalid `launchers:` settings and names the error.

use std::fs;

use crate::support::{Sandbox, get_project_path, run_command};

#[test]
fn invalid_launcher_setting_is_reported_before_controller_starts() {
    let sandbox = Sandbox::new("");
    let slurm = "{ name: a, max: 1, url: 'https://127.0.0.1:1', slurm: {} }";
    let kubernetes_key = "kubernetes: { namespace: ci, image: i, server: 'https://127.0.0.1:1', token-file: /dev/null }";
    let kubernetes = &slurm.replace("slurm: {}", kubernetes_key);
    let cases = [
        (
            slurm,
            "max:",
            "maks:",
            "launchers[0]: unknown field `maks`, expected one of `name`, `max`",
        ),
        (slurm, "max: 1,", "", "launchers[0]: missing field `max`"),
        (slurm, "max: 1", "max: many", "launchers[0].max: invalid type"),
        (slurm, "max: 1", "max: 9999", "the launcher 'a': max is limited to 2000"),
        (slurm, "name: a", "name: My_Cluster", "lower-case letters, digits and '-'"),
        (slurm, "max:", "labels: [gpus=all], max:", "'gpus=all' needs a whole number"),
        (slurm, "max:", "burst-after: soon, max:", "'soon' is not a duration"),
        (slurm, "url: 'https://127.0.0.1:1',", "", "it needs `url`"),
        (slurm, "https://127.0.0.1:1", "http://ci.invalid", "https://"),
        (slurm, ", slurm: {}", "", "it needs either `slurm: {}` or `kubernetes`"),
        (slurm, "{}", "{ partition: gpu }", "launchers[0].slurm: unknown field `partition`"),
        (
            slurm,
            "{}",
            "{ options: [--partition gpu] }",
            "option '--partition gpu' must have the form",
        ),
        (slurm, "{}", "{ options: [--partition, gpu] }", "option 'gpu' must have the form"),
        (slurm, slurm, &format!("{slurm}, {slurm}"), "two launchers are called 'a'"),
        (kubernetes, "image: i,", "", "launchers[0].kubernetes: missing field `image`"),
        (kubernetes, "namespace: ci", "namespace: a/b", "'a/b' is not a valid namespace name"),
        (kubernetes, "/dev/null", "/no/token", "cannot read /no/token"),
        (kubernetes, ", token-file: /dev/null", "", "it needs `token-file`"),
        (
            kubernetes,
            "image:",
            "pod: { nodeSelector: {} }, image:",
            "pod: unknown field `nodeSelector`",
        ),
    ];
    for (launcher, old_text, new_text, expected) in cases {
        let file = sandbox.write_file(
            "settings.yml",
            format!("launchers: [{}]", launcher.replace(old_text, new_text)),
        );
        sandbox
            .run_gridci(&["serve", "--listen=127.0.0.1:0", "--config", &file])
            .assert_exit_code(2)
            .assert_stderr_contains(&[expected]);
    }
}

#[test]
fn packaged_settings_are_valid_but_require_running_in_pod() {
    let sandbox = Sandbox::new("");
    let settings =
        fs::read_to_string(get_project_path("packaging/kubernetes/settings.yml")).unwrap();
    let file = sandbox.write_file("settings.yml", settings);
    let mut serve_command =
        sandbox.build_gridci_command(&["serve", "--listen=127.0.0.1:0", "--config", &file]);
    run_command(serve_command.env_remove("KUBERNETES_SERVICE_HOST"))
        .assert_exit_code(2)
        .assert_stderr_contains(&[
            "the launcher 'pods': outside a pod, it needs `server` and `token-file`",
        ]);
}
