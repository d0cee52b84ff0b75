//! Tests signing in with GitHub and importing a GitHub Actions run.

use reqwest::blocking::RequestBuilder;
use serde_json::json;

use super::*;

/// Signs in as `login` by following the OAuth redirects, and returns the session cookie if the
/// sign-in succeeds.
fn sign_in(fixture: &GitHubFixture, login: &str) -> Option<String> {
    let client =
        Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none()).build().unwrap();
    let send_request = |request: RequestBuilder| {
        let response = request.send().unwrap();
        ["location", "set-cookie"].map(|name| {
            Some(response.headers().get(name)?.to_str().unwrap().split(';').next()?.to_owned())
        })
    };
    fixture.github.set_browser_user(login);
    let [authorize_url, state_cookie] =
        send_request(client.get(format!("{}/sign-in/github?next=/runs/1", fixture.cluster.url)));
    let callback_url = send_request(client.get(authorize_url?))[0]
        .clone()?
        .replace("http://127.0.0.1:9", &fixture.cluster.url);
    assert_eq!(
        send_request(client.get(&callback_url)),
        [None, None],
        "the callback must be rejected without the state cookie"
    );
    let [redirect_path, session] =
        send_request(client.get(callback_url).header("cookie", state_cookie?));
    redirect_path.filter(|redirect_path| redirect_path == "/runs/1").and(session)
}

#[test]
fn page_access_follows_repository_permissions() {
    let fixture = GitHubFixture::new(&build_workflow("[push, workflow_dispatch]", "'true'"));
    fixture.wait_for_check(
        &fixture.push_commit("main", &[("a", "")]),
        PUSH_SUMMARY_CHECK,
        "success",
    );
    fixture.github.grant_role(REPO, "outsider", "none");
    fixture.github.grant_role(REPO, "ann", "write");
    assert_eq!(sign_in(&fixture, "outsider"), None);
    let [reader_cookie, writer_cookie] =
        ["reader", "ann"].map(|login| sign_in(&fixture, login).unwrap());
    let get_run_page = |cookie: &str| {
        get_http_client()
            .get(format!("{}/runs/1", fixture.cluster.url))
            .header("cookie", cookie)
            .send()
            .unwrap()
            .text()
            .unwrap()
    };
    assert!(
        get_run_page(&reader_cookie).contains("Total run time")
            && !get_run_page(&reader_cookie).contains("Re-run all")
            && get_run_page(&writer_cookie).contains("Re-run all")
    );

    let post_dispatch = |cookie: &str| {
        let request = get_http_client()
            .post(format!("{}/dispatch", fixture.cluster.url))
            .header("content-type", "application/x-www-form-urlencoded");
        request
            .header("cookie", cookie)
            .body(format!("repository={REPO}&workflow={WORKFLOW}&ref="))
            .send()
            .unwrap()
            .status()
            .as_u16()
    };
    assert_eq!([post_dispatch(&reader_cookie), post_dispatch(&writer_cookie)], [403, 200]);
    assert_eq!(fixture.list_runs()[1]["actor"], "ann");
    fixture.github.grant_role(REPO, "ann", "read");
    assert_eq!(post_dispatch(&writer_cookie), 403);
}

#[test]
fn github_actions_run_is_imported_with_timestamps() {
    let (github, sandbox) = (GitHub::start(), Sandbox::with_job("strategy: {matrix: {n: [1, 2]}}"));
    let sha = github.create_repository(REPO, &[("a", "")]);
    let build_job = |name, completed_at, conclusion| json!({ "name": name, "conclusion": conclusion, "runner_name": "gpu-1", "created_at": "2026-05-01T10:00:00Z", "started_at": "2026-05-01T10:01:00Z", "completed_at": completed_at });
    let jobs = vec![
        build_job("test (2)", "2026-05-01T10:17:58Z", "timed_out"),
        build_job("test (1)", "2026-05-01T10:02:00Z", "success"),
    ];
    github.add_actions_run(77, json!({ "status": "completed", "head_sha": sha, "head_branch": "main", "display_title": "Faster" }), jobs);
    let import_run = |token: &str| {
        run_command(
            sandbox
                .build_gridci_command(&[
                    "import",
                    WORKFLOW,
                    "--github-run=77",
                    "--repo",
                    REPO,
                    "--github-url",
                    &github.url(),
                ])
                .env("GITHUB_TOKEN", token),
        )
    };
    import_run("").assert_exit_code(2).assert_stderr_contains(&["needs GITHUB_TOKEN"]);
    import_run(&github.create_personal_token("ann")).assert_success();
    let page = sandbox.run_gridci(&["report", "1"]).stdout;
    for text in ["Faster", "16m 58s", "<dt>Wall time</dt><dd>17m 58s", "Timeline", "1 failure"] {
        assert!(page.contains(text), "{text}");
    }
    assert_eq!(github.list_violations(), [""; 0]);
}
