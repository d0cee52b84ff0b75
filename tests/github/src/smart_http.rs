//! Git over HTTP: authorizes the token, then delegates to `git http-backend`.

use itertools::Itertools;

use crate::auth::{AccessLevel, Caller};
use crate::git::{self, Git};
use crate::http::{HandlerResult, Reply, Request};
use crate::state::SharedState;

pub fn handle_request(
    state: &SharedState,
    request: &Request,
    repo: &str,
    endpoint: &str,
) -> HandlerResult {
    let mut state = state.lock();
    if state.is_down {
        return Err(Reply::server_error(503));
    }
    state.check_path_rejection(request.url.path())?;
    let service =
        if endpoint == "info/refs" { request.get_query_parameter("service") } else { None };
    let level = match service.as_deref().unwrap_or(endpoint) {
        "git-upload-pack" => AccessLevel::Read,
        "git-receive-pack" => AccessLevel::Write,
        _ => return Err(Reply::not_found()),
    };
    let caller = Caller::from_git_request(&state, request).ok_or_else(|| {
        Reply::error(401, "Bad credentials")
            .with_header("www-authenticate", "Basic realm=\"GitHub\"")
    })?;
    caller.authorize(&state, repo, "contents", level)?;
    let git = state.get_git(repo);
    if level == AccessLevel::Read {
        drop(state);
        return Ok(run_http_backend(&git, request, endpoint));
    }

    // The lock is held during the push, so that every changed ref can be attributed to it.
    let refs_before = git.list_refs();
    let reply = run_http_backend(&git, request, endpoint);
    let refs_after = git.list_refs();
    let pusher = caller.get_login(&state);
    for reference in refs_before.keys().merge(refs_after.keys()).dedup() {
        let [old_sha, new_sha] =
            [&refs_before, &refs_after].map(|refs| refs.get(reference).map(String::as_str));
        if old_sha != new_sha {
            state.record_push(repo, reference, old_sha, new_sha, &pusher);
        }
    }
    Ok(reply)
}

fn run_http_backend(git: &Git, request: &Request, endpoint: &str) -> Reply {
    let mut command = git.build_command(&["http-backend"]);
    command.env("GIT_PROJECT_ROOT", &git.path).envs([
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "authorized"),
        ("REQUEST_METHOD", request.method.as_str()),
        ("PATH_INFO", &format!("/{endpoint}")),
        ("QUERY_STRING", request.url.query().unwrap_or_default()),
    ]);
    for (variable, header) in [
        ("CONTENT_TYPE", "content-type"),
        ("HTTP_CONTENT_ENCODING", "content-encoding"),
        ("GIT_PROTOCOL", "git-protocol"),
    ] {
        command.envs(request.get_header(header).map(|value| (variable, value)));
    }
    let output = git::run_with_stdin(&mut command, &request.body).stdout;
    let Some(header_end) = output.windows(4).position(|window| window == b"\r\n\r\n") else {
        return Reply::server_error(500);
    };
    let mut reply = Reply { body: output[header_end + 4..].to_vec(), ..Reply::empty(200) };
    for line in String::from_utf8_lossy(&output[..header_end]).lines() {
        match line.split_once(": ").expect("a CGI header") {
            ("Status", status) => reply.status = status[..3].parse().expect("a status code"),
            (name, value) => reply = reply.with_header(name, value),
        }
    }
    reply
}
