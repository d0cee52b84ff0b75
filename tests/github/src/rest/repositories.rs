//! Endpoints for repositories, their permissions and their activity.

use serde_json::{Value, json};

use super::RequestContext;
use crate::auth::{AccessLevel, Caller};
use crate::http::{HandlerResult, Reply, get_string};
use crate::state::render_user;

pub fn list_for_installation(context: &mut RequestContext) -> HandlerResult {
    let Caller::Installation(_) = context.caller else {
        return Err(context.caller.build_denial_reply());
    };
    context.paginate_with_count("repositories", list_accessible_repositories(context))
}

pub fn list_for_user(context: &mut RequestContext) -> HandlerResult {
    let Caller::User(login) = &context.caller else {
        return Err(context.caller.build_denial_reply());
    };
    let mut repositories = list_accessible_repositories(context);
    for repository in &mut repositories {
        let permission =
            context.state.repository(get_string(&repository["full_name"])).get_permission(login);
        repository["permissions"] = json!({ "pull": true, "push": permission != "read" });
    }
    context.paginate(repositories)
}

fn list_accessible_repositories(context: &RequestContext) -> Vec<Value> {
    let state = &*context.state;
    let accessible_repositories = state
        .repositories
        .iter()
        .filter(|(_, repository)| context.caller.can_access(state, repository));
    accessible_repositories.map(|(repo, _)| state.render_repository(repo)).collect()
}

pub fn get_user(context: &mut RequestContext) -> HandlerResult {
    let Caller::User(login) = &context.caller else {
        return Err(context.caller.build_denial_reply());
    };
    Ok(Reply::json(200, render_user(login)))
}

pub fn get_repository(context: &mut RequestContext) -> HandlerResult {
    let repo = context.authorize_repository("metadata", AccessLevel::Read)?;
    Ok(Reply::json(200, context.state.render_repository(&repo)))
}

pub fn get_permission(context: &mut RequestContext) -> HandlerResult {
    let repo = context.authorize_repository("metadata", AccessLevel::Read)?;
    let user = context.get_path_parameter("username");
    let permission = context.state.repository(&repo).get_permission(user);
    Ok(Reply::json(200, json!({ "permission": permission, "user": render_user(user) })))
}

pub fn list_activity(context: &mut RequestContext) -> HandlerResult {
    let repo = context.authorize_repository("contents", AccessLevel::Read)?;
    let matching_activities = context.state.repository(&repo).activity.iter().filter(|activity| {
        let reference = get_string(&activity["ref"]);
        let branch = reference.trim_start_matches("refs/heads/");
        (context.matches_filter("ref", reference) || context.matches_filter("ref", branch))
            && context.matches_filter("actor", get_string(&activity["actor"]["login"]))
            && context.matches_filter("activity_type", get_string(&activity["activity_type"]))
    });
    let mut matching_activities: Vec<_> = matching_activities.cloned().collect();
    if context.matches_filter("direction", "desc") {
        matching_activities.reverse();
    }
    context.paginate_by_cursor("after", matching_activities)
}
