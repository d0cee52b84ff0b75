//! Endpoints for the App, its installations and their tokens.

use serde_json::{Value, json};

use super::RequestContext;
use crate::auth::{AccessLevel, Caller, Permissions, Token, parse_permissions};
use crate::clock::{HOUR_MS, format_timestamp_ms};
use crate::http::{HandlerResult, Reply, get_array, merge_objects};
use crate::state::{Repository, generate_random_hex, render_user};

pub fn convert_manifest(context: &mut RequestContext) -> HandlerResult {
    let code = context.get_path_parameter("code").to_owned();
    let state = &mut *context.state;
    let manifest = state.manifests.remove(&code);
    let manifest =
        manifest.filter(|candidate| state.clock.now_ms() < candidate.submitted_ms + HOUR_MS);
    let app = &state.register_app(&manifest.ok_or_else(Reply::not_found)?.fields).app;
    let secrets = json!({
        "pem": app.pem,
        "client_secret": app.client_secret,
        "webhook_secret": app.webhook_secret,
    });
    Ok(Reply::json(201, merge_objects(state.render_app(), secrets)))
}

pub fn get_app(context: &mut RequestContext) -> HandlerResult {
    context.require_app()?;
    Ok(Reply::json(200, context.state.render_app()))
}

pub fn list_installations(context: &mut RequestContext) -> HandlerResult {
    context.require_app()?;
    let registration = context.state.registration();
    let installations = context.state.installations.iter().map(|(owner, id)| {
        json!({
            "id": id,
            "app_id": registration.app.id,
            "account": render_user(owner),
            "permissions": registration.permissions,
            "repository_selection": "all",
            "suspended_at": null,
        })
    });
    context.paginate(installations.collect())
}

pub fn create_installation_token(context: &mut RequestContext) -> HandlerResult {
    context.require_app()?;
    let installation_id = context.parse_numeric_parameter("installation_id")?;
    if !context.state.installations.values().any(|id| *id == installation_id) {
        return Err(Reply::not_found());
    }
    let registration = context.state.registration();
    let token = Token {
        // Longer than the 40 characters of GitHub's legacy token format.
        value: format!("ghs_{}_{}", registration.app.id, generate_random_hex(40)),
        repositories: restrict_repositories(context, installation_id)?,
        permissions: restrict_permissions(
            &registration.permissions,
            &context.operation.body["permissions"],
        )?,
        is_revoked: false,
        installation_id,
        expires_ms: context.state.clock.now_ms() + context.state.token_lifetime_ms,
    };
    let reply = json!({
        "token": token.value,
        "expires_at": format_timestamp_ms(token.expires_ms),
        "permissions": token.permissions,
        "repository_selection": if token.repositories.is_some() { "selected" } else { "all" },
    });
    context.state.tokens.push(token);
    Ok(Reply::json(201, reply))
}

/// Restricts `granted_permissions` to `requested_permissions`, unless those are absent or an empty
/// object.
fn restrict_permissions(
    granted_permissions: &Permissions,
    requested_permissions: &Value,
) -> HandlerResult<Permissions> {
    if requested_permissions.as_object().is_none_or(|fields| fields.is_empty()) {
        return Ok(granted_permissions.clone());
    }
    let requested_permissions = parse_permissions(requested_permissions);
    let get_required_level =
        |name| AccessLevel::from_permissions(&requested_permissions, name).max(AccessLevel::Read);
    if requested_permissions.keys().any(|name| {
        get_required_level(name) > AccessLevel::from_permissions(granted_permissions, name)
    }) {
        let message = "The permissions requested are not granted to this installation.";
        return Err(Reply::error(422, message));
    }
    Ok(requested_permissions)
}

fn restrict_repositories(
    context: &RequestContext,
    installation_id: u64,
) -> HandlerResult<Option<Vec<String>>> {
    let (state, body) = (&*context.state, &context.operation.body);
    let resolve_name = |identifier: &Value| {
        let is_match = |repository: &&Repository| {
            state.find_installation(repository) == Some(installation_id)
                && (*identifier == repository.name || *identifier == repository.id)
        };
        let candidate =
            state.repositories.values().find(is_match).map(|candidate| candidate.name.clone());
        candidate.ok_or_else(|| Reply::error(422, &format!("The installation lacks {identifier}.")))
    };
    let identifiers =
        get_array(&body["repositories"]).iter().chain(get_array(&body["repository_ids"]));
    let names: Vec<_> = identifiers.map(resolve_name).collect::<HandlerResult<_>>()?;
    Ok((!names.is_empty()).then_some(names))
}

pub fn revoke_token(context: &mut RequestContext) -> HandlerResult {
    let Caller::Installation(caller_token) = &context.caller else {
        return Err(context.caller.build_denial_reply());
    };
    for token in &mut context.state.tokens {
        token.is_revoked |= token.value == caller_token.value;
    }
    Ok(Reply::empty(204))
}
