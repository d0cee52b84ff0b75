//! Tests that a request beyond a limit fails without affecting others, and that sign-out ends a
//! session.

use super::{build_get_request, build_post_request, send_request, sign_in};
use crate::support::{Cluster, Sandbox, WORKFLOW};

#[test]
fn event_at_depth_limit_can_be_rerun_and_larger_input_is_rejected() {
    let job =
        "strategy: {matrix: {context: [nested: '${{ github.event }}']}}\nsteps: [run: 'true']";
    let cluster = Cluster::start(Sandbox::with_job(job), "");
    let _runner = cluster.start_runner("host", "", &[]);
    let submit_event = |event: String| {
        let path = cluster.sandbox.write_file("event.json", event);
        cluster.run_client(&["submit", WORKFLOW, "--wait", "--event-file", &path])
    };
    let build_nested_json =
        |depth: usize| format!("{}1{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));

    submit_event(build_nested_json(100)).assert_success();
    cluster.run_client(&["rerun", "1", "--wait"]).assert_success();

    submit_event(build_nested_json(101))
        .assert_exit_code(2)
        .assert_stderr_contains(&["nested deeper than 100 levels"]);
    submit_event(format!(r#"{{"ref": "refs/heads/{}"}}"#, "a".repeat(3000)))
        .assert_exit_code(2)
        .assert_stderr_contains(&["limit of 512 bytes"]);
    assert!(!cluster.sandbox.read_file("controller.err").contains("runner disconnected"));
}

#[test]
fn sign_out_invalidates_only_its_session_on_server() {
    let cluster = Cluster::start(Sandbox::new(""), "");
    let (cookie, other_cookie) =
        (sign_in(&cluster, &cluster.admin_token), sign_in(&cluster, &cluster.admin_token));
    let get_status =
        |cookie| send_request(build_get_request(&cluster, "/api/runs").header("cookie", cookie)).0;
    assert_eq!(get_status(&cookie), 200);

    assert_eq!(
        send_request(build_post_request(&cluster, "/sign-out", "").header("cookie", &cookie)).0,
        303
    );

    assert_eq!([get_status(&cookie), get_status(&other_cookie)], [401, 200]);
}
