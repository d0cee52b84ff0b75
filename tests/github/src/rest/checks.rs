//! Endpoints for check runs, including the rules that the OpenAPI description states only in prose.

use itertools::Itertools;
use serde_json::{Value, json};

use super::RequestContext;
use crate::auth::AccessLevel;
use crate::checks::Check;
use crate::http::{HandlerResult, Reply, enforce_rule, get_array, get_string};

const MAX_OUTPUT_BYTES: usize = 65535;
const MAX_ANNOTATION_BYTES: usize = 64 * 1024;

pub fn create_check(context: &mut RequestContext) -> HandlerResult {
    let repo = context.authorize_repository("checks", AccessLevel::Write)?;
    let requested_sha = get_string(&context.operation.body["head_sha"]);
    let head_sha = context.resolve_commit(&repo, requested_sha)?;
    enforce_rule(head_sha == requested_sha, "head_sha is not a full commit id")?;
    let id = context.state.next_id();
    let new_check = Check { id, head_sha, status: "queued".to_owned(), ..Check::default() };
    Ok(Reply::json(201, save_check(context, &repo, new_check)?))
}

pub fn update_check(context: &mut RequestContext) -> HandlerResult {
    let repo = context.authorize_repository("checks", AccessLevel::Write)?;
    let check = find_check(context, &repo)?.clone();
    Ok(Reply::json(200, save_check(context, &repo, check)?))
}

pub fn get_check(context: &mut RequestContext) -> HandlerResult {
    let repo = context.authorize_repository("checks", AccessLevel::Read)?;
    Ok(Reply::json(200, context.state.render_check(&repo, find_check(context, &repo)?)))
}

pub fn list_checks(context: &mut RequestContext) -> HandlerResult {
    let repo = context.authorize_repository("checks", AccessLevel::Read)?;
    let sha = context.resolve_commit(&repo, context.get_path_parameter("ref"))?;
    let is_latest_only = context.matches_filter("filter", "latest");
    let checks_newest_first = context.state.repository(&repo).list_checks(&sha).rev();
    let matching_checks = checks_newest_first
        .unique_by(|check| (&check.name, if is_latest_only { 0 } else { check.id }))
        .filter(|check| {
            context.matches_filter("check_name", &check.name)
                && context.matches_filter("status", &check.status)
                && context
                    .matches_filter("app_id", &context.state.registration().app.id.to_string())
        });
    let matching_checks = matching_checks.map(|check| context.state.render_check(&repo, check));
    context.paginate_with_count("check_runs", matching_checks.collect())
}

fn find_check<'a>(context: &'a RequestContext, repo: &str) -> HandlerResult<&'a Check> {
    let id = context.parse_numeric_parameter("check_run_id")?;
    context.state.repository(repo).find_check(id).ok_or_else(Reply::not_found)
}

/// Applies the request body to `check` and stores it. `check` is a copy, so a rejected request
/// changes nothing.
fn save_check(context: &mut RequestContext, repo: &str, mut check: Check) -> HandlerResult<Value> {
    let is_already_completed = check.conclusion.is_some();
    set_status(&mut check, &context.operation.body)?;
    set_content(&mut check, &context.operation.body)?;
    let state = &mut *context.state;
    check.updated_ms = state.clock.now_ms();
    let (id, bot, reply) = (check.id, state.get_bot_login(), state.render_check(repo, &check));
    let has_just_completed = check.conclusion.is_some() && !is_already_completed;
    let checks = &mut state.repository_mut(repo).checks;
    if let Some(stored_check) = checks.iter_mut().find(|stored_check| stored_check.id == id) {
        *stored_check = check;
    } else {
        checks.push(check);
        state.emit_check_event(repo, id, &bot, json!({ "action": "created" }));
    }
    if has_just_completed {
        state.emit_check_event(repo, id, &bot, json!({ "action": "completed" }));
    }
    Ok(reply)
}

fn set_status(check: &mut Check, body: &Value) -> HandlerResult<()> {
    if let Some(conclusion) = body["conclusion"].as_str() {
        enforce_rule(conclusion != "stale", "only GitHub sets `stale`")?;
        (check.status, check.conclusion) = ("completed".to_owned(), Some(conclusion.to_owned()));
    } else {
        let is_conclusion_required =
            body["status"] == "completed" || body["completed_at"].is_string();
        enforce_rule(!is_conclusion_required, "completing a check run needs a conclusion")?;
        if let Some(status) = body["status"].as_str() {
            enforce_rule(check.conclusion.is_none(), "a completed check run cannot be reopened")?;
            check.status = status.to_owned();
        }
    }
    if check.status_history.last() != Some(&check.status) {
        check.status_history.push(check.status.clone());
    }
    Ok(())
}

fn set_content(check: &mut Check, body: &Value) -> HandlerResult<()> {
    let output = &body["output"];
    for (field, value) in [
        (&mut check.name, &body["name"]),
        (&mut check.external_id, &body["external_id"]),
        (&mut check.details_url, &body["details_url"]),
        (&mut check.title, &output["title"]),
        (&mut check.summary, &output["summary"]),
        (&mut check.text, &output["text"]),
    ] {
        if let Some(value) = value.as_str() {
            value.clone_into(field);
        }
    }
    enforce_rule(output.is_null() || output["title"].is_string(), "`output` needs a title")?;
    enforce_rule(check.summary.len() <= MAX_OUTPUT_BYTES, "the summary is over 65535 bytes")?;
    enforce_rule(check.text.len() <= MAX_OUTPUT_BYTES, "the text is over 65535 bytes")?;
    for annotation in get_array(&output["annotations"]) {
        check_annotation(annotation)?;
        check.annotations.push(annotation.clone());
    }
    if let Some(actions) = body["actions"].as_array() {
        check.actions.clone_from(actions);
    }
    Ok(())
}

fn check_annotation(annotation: &Value) -> HandlerResult<()> {
    let is_within_limit = |field| get_string(&annotation[field]).len() <= MAX_ANNOTATION_BYTES;
    enforce_rule(
        is_within_limit("message") && is_within_limit("raw_details"),
        "an annotation is over 64 KB",
    )?;
    let title = get_string(&annotation["title"]);
    enforce_rule(title.chars().count() <= 255, "an annotation's title is over 255 characters")?;
    let has_columns = !annotation["start_column"].is_null() || !annotation["end_column"].is_null();
    let is_one_line = annotation["start_line"] == annotation["end_line"];
    enforce_rule(is_one_line || !has_columns, "an annotation over several lines has columns")
}
