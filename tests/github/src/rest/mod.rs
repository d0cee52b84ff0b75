//! The REST request pipeline: validation, fault injection, authentication, rate limiting and the
//! handler.

mod actions;
mod apps;
mod checks;
mod deliveries;
mod paging;
mod pulls;
mod repositories;
mod statuses;

use aws_lc_rs::digest::{SHA256, digest};

use crate::auth::{AccessLevel, Caller};
use crate::faults::Fault;
use crate::http::{HandlerResult, Reply, Request};
use crate::limits::RequestKind::{self, Content, Read, Write};
use crate::openapi::{self, Operation};
use crate::state::ServerState;

struct RequestContext<'a> {
    state: &'a mut ServerState,
    request: &'a Request,
    operation: Operation,
    caller: Caller,
}

type Handler = fn(&mut RequestContext) -> HandlerResult;

fn find_handler(operation_id: &str) -> HandlerResult<(Handler, RequestKind)> {
    Ok(match operation_id {
        "actions/get-workflow-run" => (actions::get_run, Read),
        "actions/list-jobs-for-workflow-run" => (actions::list_jobs, Read),
        "apps/create-from-manifest" => (apps::convert_manifest, Write),
        "apps/get-authenticated" => (apps::get_app, Read),
        "apps/list-installations" => (apps::list_installations, Read),
        "apps/create-installation-access-token" => (apps::create_installation_token, Write),
        "apps/revoke-installation-access-token" => (apps::revoke_token, Write),
        "apps/list-webhook-deliveries" => (deliveries::list_deliveries, Read),
        "apps/get-webhook-delivery" => (deliveries::get_delivery, Read),
        "apps/list-repos-accessible-to-installation" => (repositories::list_for_installation, Read),
        "users/get-authenticated" => (repositories::get_user, Read),
        "repos/list-for-authenticated-user" => (repositories::list_for_user, Read),
        "repos/get" => (repositories::get_repository, Read),
        "repos/get-collaborator-permission-level" => (repositories::get_permission, Read),
        "repos/list-activities" => (repositories::list_activity, Read),
        "pulls/list" => (pulls::list_pulls, Read),
        "pulls/get" => (pulls::get_pull, Read),
        "pulls/list-files" => (pulls::list_files, Read),
        "issues/create-comment" => (pulls::create_comment, Content),
        "checks/create" => (checks::create_check, Content),
        "checks/update" => (checks::update_check, Content),
        "checks/get" => (checks::get_check, Read),
        "checks/list-for-ref" => (checks::list_checks, Read),
        "repos/create-commit-status" => (statuses::create_status, Content),
        "repos/list-commit-statuses-for-ref" => (statuses::list_statuses, Read),
        _ => {
            return Err(Reply::violation(
                400,
                &format!("the fake does not implement {operation_id}"),
            ));
        }
    })
}

pub fn handle_request(state: &mut ServerState, request: &Request, path: &str) -> HandlerResult {
    state.requests.push((request.method.to_string(), path.to_owned()));
    let operation = openapi::validate_request(request, path)?;
    let (handler, kind) = find_handler(operation.id)?;
    if state.is_down {
        return Err(Reply::server_error(503));
    }
    state.check_path_rejection(path)?;
    let fault = state.faults.next_fault();
    if let Some(Fault::Error(status)) = fault {
        return Err(Reply::server_error(status));
    }
    let caller = Caller::from_rest_request(state, request)?;
    let account = caller.get_rate_limit_account();
    let admission = state.rate_limiter.admit_request(&account, kind, state.clock.now_ms());
    let reply = admission
        .and_then(|()| handler(&mut RequestContext { state, request, operation, caller }))
        .map_or_else(|error_reply| error_reply, |reply| apply_etag(request, reply));
    let reply = state.rate_limiter.add_rate_limit_headers(&account, reply);
    match fault {
        Some(_) => Err(Reply { violation: reply.violation, ..Reply::server_error(502) }),
        None => Ok(reply),
    }
}

fn apply_etag(request: &Request, reply: Reply) -> Reply {
    if request.method != "GET" {
        return reply;
    }
    let etag = format!("W/\"{}\"", hex::encode(digest(&SHA256, &reply.body)));
    let is_unchanged = request.get_header("if-none-match") == Some(&etag);
    if is_unchanged { Reply::empty(304) } else { reply }.with_header("etag", etag)
}

impl RequestContext<'_> {
    fn get_path_parameter(&self, name: &str) -> &str {
        &self.operation.path_parameters[name]
    }

    fn parse_numeric_parameter(&self, name: &str) -> HandlerResult<u64> {
        self.get_path_parameter(name).parse().map_err(|_| Reply::not_found())
    }

    /// Returns true if the query parameter `filter` is absent or equals `value`.
    fn matches_filter(&self, filter: &str, value: &str) -> bool {
        self.request.get_query_parameter(filter).is_none_or(|expected| expected == value)
    }

    /// Checks that the caller has `permission` at `level` on the repository in the path, and
    /// returns the repository's full name.
    fn authorize_repository(&self, permission: &str, level: AccessLevel) -> HandlerResult<String> {
        let repo =
            format!("{}/{}", self.get_path_parameter("owner"), self.get_path_parameter("repo"));
        self.caller.authorize(self.state, &repo, permission, level)?;
        Ok(repo)
    }

    fn resolve_commit(&self, repo: &str, revision: &str) -> HandlerResult<String> {
        let sha = self.state.get_git(repo).resolve(revision);
        sha.ok_or_else(|| Reply::error(422, &format!("No commit found for SHA: {revision}")))
    }

    fn require_app(&self) -> HandlerResult<()> {
        match self.caller {
            Caller::App => Ok(()),
            _ => Err(Reply::error(401, "A JSON web token could not be decoded")),
        }
    }
}
