//! Tests `gridci github token`, `status`, `add` and `remove`.

use serde_json::json;

use super::*;

#[test]
fn connecting_repository_keeps_existing_repositories_until_removed() {
    let (github, sandbox) = (GitHub::start(), Sandbox::new(""));
    github.create_repository(REPO, &[("a", "")]);
    let token = sandbox.write_file("token", github.create_personal_token("maintainer"));
    let connect_repository = |repository| {
        let mut command = sandbox.build_gridci_command(&[
            "github",
            "token",
            "--repo",
            repository,
            "--github-url",
            &github.url(),
        ]);
        run_command(command.stdin(std::fs::File::open(&token).unwrap())).assert_success()
    };
    let get_status =
        || sandbox.run_gridci(&["github", "status", "--json"]).assert_success().parse_json();

    connect_repository(REPO).assert_output_excludes("warning");
    connect_repository("acme/missing").assert_stderr_contains(&[
        "cannot read acme/missing",
        "repositories: acme/lib, acme/missing",
    ]);
    sandbox.run_gridci(&["github", "add", "--repo=other/*", "--repo=ACME/lib"]).assert_success();
    assert_eq!(get_status()["repositories"], json!([REPO, "acme/missing", "other/*"]));

    sandbox
        .run_gridci(&["github", "remove", "--repo=other/one"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["covered by other/*"]);
    sandbox
        .run_gridci(&["github", "remove", "--repo=acme/typo"])
        .assert_exit_code(2)
        .assert_stderr_contains(&["not among"]);
    sandbox.run_gridci(&["github", "remove", "--repo=acme/missing"]).assert_success();
    assert_eq!(get_status()["repositories"], json!([REPO, "other/*"]));
    sandbox
        .run_gridci(&["github", "status"])
        .assert_success()
        .assert_output_excludes(&sandbox.read_file("token"));
}
