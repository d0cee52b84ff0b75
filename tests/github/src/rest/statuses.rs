//! Endpoints for commit statuses.

use super::RequestContext;
use crate::auth::AccessLevel;
use crate::checks::Status;
use crate::http::{HandlerResult, Reply, enforce_rule, get_string};

pub fn create_status(context: &mut RequestContext) -> HandlerResult {
    let repo = context.authorize_repository("statuses", AccessLevel::Write)?;
    let sha = context.resolve_commit(&repo, context.get_path_parameter("sha"))?;
    let body = &context.operation.body;
    let status = Status {
        id: context.state.next_id(),
        context: body["context"].as_str().unwrap_or("default").to_owned(),
        state: get_string(&body["state"]).to_owned(),
        description: get_string(&body["description"]).to_owned(),
        target_url: get_string(&body["target_url"]).to_owned(),
    };
    enforce_rule(
        status.description.chars().count() <= 140,
        "the description is over 140 characters",
    )?;
    let is_basic_plane = |text: &str| text.chars().all(|character| character.len_utf8() < 4);
    enforce_rule(
        is_basic_plane(&status.description) && is_basic_plane(&status.context),
        "`description` or `context` contains a 4-byte character",
    )?;
    let statuses = context.state.repository_mut(&repo).statuses.entry(sha).or_default();
    let context_statuses = statuses
        .iter()
        .filter(|existing_status| existing_status.context.eq_ignore_ascii_case(&status.context));
    enforce_rule(
        context_statuses.count() < 1000,
        "this commit and context have 1000 statuses already",
    )?;
    let reply = Reply::json(201, status.to_json());
    statuses.push(status);
    Ok(reply)
}

pub fn list_statuses(context: &mut RequestContext) -> HandlerResult {
    let repo = context.authorize_repository("statuses", AccessLevel::Read)?;
    let sha = context.resolve_commit(&repo, context.get_path_parameter("ref"))?;
    let statuses = context.state.repository(&repo).statuses.get(&sha).into_iter().flatten();
    context.paginate(statuses.rev().map(Status::to_json).collect())
}
