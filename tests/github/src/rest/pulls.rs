//! Endpoints for pull requests and comments.

use serde_json::json;

use super::RequestContext;
use crate::auth::AccessLevel;
use crate::http::{HandlerResult, Reply, get_string};
use crate::pulls::PullRequest;
use crate::state::render_user;

const MAX_FILES: usize = 3000;

pub fn list_pulls(context: &mut RequestContext) -> HandlerResult {
    let repo = context.authorize_repository("pull_requests", AccessLevel::Read)?;
    let mut pulls: Vec<_> = context.state.repository(&repo).pulls.iter().collect();
    let is_by_creation = context.matches_filter("sort", "created");
    if !is_by_creation {
        pulls.sort_by_key(|pull| pull.update_id);
    }
    // `direction` defaults to descending only for `sort=created`.
    if context
        .request
        .get_query_parameter("direction")
        .map_or(is_by_creation, |direction| direction == "desc")
    {
        pulls.reverse();
    }
    let state = context.request.get_query_parameter("state").unwrap_or_else(|| "open".to_owned());
    let matching_pulls =
        pulls.iter().map(|pull| context.state.render_pull_summary(&repo, pull)).filter(|pull| {
            (state == "all" || pull["state"] == state)
                && context.matches_filter("head", get_string(&pull["head"]["label"]))
                && context.matches_filter("base", get_string(&pull["base"]["ref"]))
        });
    context.paginate(matching_pulls.collect())
}

pub fn get_pull(context: &mut RequestContext) -> HandlerResult {
    let repo = context
        .authorize_repository("pull_requests", AccessLevel::Read)
        .or_else(|_| context.authorize_repository("contents", AccessLevel::Read))?;
    let pull = find_pull(context, &repo)?;
    let (number, reply) = (pull.number, context.state.render_pull_details(&repo, pull));
    // The request triggers the test merge, so only the next reply contains its result.
    context.state.update_test_merge(&repo, number);
    Ok(Reply::json(200, reply))
}

pub fn list_files(context: &mut RequestContext) -> HandlerResult {
    let repo = context.authorize_repository("pull_requests", AccessLevel::Read)?;
    let pull = find_pull(context, &repo)?;
    let changes = context.state.get_git(&repo).list_changes(&[
        "--merge-base",
        &pull.base_sha,
        &pull.head_sha,
    ]);
    let files = changes.iter().map(|(status, path)| json!({ "filename": path, "status": status }));
    context.paginate(files.take(MAX_FILES).collect())
}

fn find_pull<'a>(context: &'a RequestContext, repo: &str) -> HandlerResult<&'a PullRequest> {
    context
        .state
        .find_pull(repo, context.parse_numeric_parameter("pull_number")?)
        .ok_or_else(Reply::not_found)
}

/// Creates a comment. If no pull request has the number, it is treated as an issue number.
pub fn create_comment(context: &mut RequestContext) -> HandlerResult {
    let repo = context
        .authorize_repository("issues", AccessLevel::Write)
        .or_else(|_| context.authorize_repository("pull_requests", AccessLevel::Write))?;
    let (number, author) =
        (context.parse_numeric_parameter("issue_number")?, context.caller.get_login(context.state));
    let mut issue = json!({ "number": number });
    if let Some(pull) = context.state.find_pull(&repo, number) {
        let html_url = &context.state.render_pull_summary(&repo, pull)["html_url"];
        issue["pull_request"] = json!({ "html_url": html_url });
    }
    let (id, body) = (context.state.next_id(), &context.operation.body["body"]);
    let comment = json!({ "id": id, "body": body, "user": render_user(&author) });
    let event = json!({ "action": "created", "issue": issue, "comment": comment });
    context.state.emit_event(&repo, "issue_comment", &author, event);
    Ok(Reply::json(201, comment))
}
