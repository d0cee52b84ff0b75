//! Determines the secrets, variables and token scopes that a job receives.

use std::collections::BTreeMap;

use gridci_lang::expr::ContextAccess;
use gridci_lang::workflow::{Permissions, STEP_DEBUG, is_debug_flag};
use gridci_lang::{Problem, Value};
use gridci_proto::CellNumber;

use super::{Graph, needs};

/// Substitutes for `GITHUB_TOKEN` until the runner obtains the real token, so that a caller can
/// pass the token under any secret name.
pub const TOKEN_PLACEHOLDER: &str = "gridci-7c1f0b6e-stands-for-the-token";

/// Secrets that the runner itself reads, and that are sent even if the job does not reference them.
const IMPLICIT_SECRETS: [&str; 2] = ["GITHUB_TOKEN", STEP_DEBUG];

/// Token scopes for a job without `permissions`. They match GitHub's default for repositories
/// created since 2023.
const DEFAULT_SCOPES: [(&str, bool); 2] = [("contents", false), ("packages", false)];

/// Returns the `secrets` context of the workflow that cell `caller` calls.
pub fn resolve_secrets_context(graph: &Graph, caller: CellNumber) -> Result<Value, Problem> {
    let node = graph.cells[&caller].state.node;
    let Some(call) = graph.get_job(node).as_call().filter(|_| caller != CellNumber::ROOT) else {
        let has_token =
            graph.spec.trust_policy.as_ref().is_some_and(|trust_policy| trust_policy.has_token);
        let token = Value::from(TOKEN_PLACEHOLDER);
        return Ok(Value::object(
            graph.secrets.iter_secrets(None).chain(has_token.then_some(("GITHUB_TOKEN", &token))),
        ));
    };
    let (scope, secrets) =
        (needs::build_cell_scope(graph, caller), resolve_secrets_context(graph, node.caller)?);
    let mut github = scope.contexts.get("github").clone();
    github.set("token", secrets.get("GITHUB_TOKEN"));
    call.evaluate_secrets(&scope.with_context("github", github).with_context("secrets", secrets))
}

/// Returns a predicate that tests whether the job of cell `number` references a given property
/// of `context`.
fn build_reference_filter(
    graph: &Graph,
    number: CellNumber,
    context: &str,
) -> impl Fn(&str) -> bool {
    let id = graph.cells[&number].state.node;
    let workflow = &graph.get_file(id.caller).workflow;
    let mut references =
        graph.get_job(id).as_steps().map(|steps| steps.find_accesses(context)).unwrap_or_default();
    references.extend(
        [&workflow.env, &workflow.run_defaults]
            .into_iter()
            .flat_map(|template| template.find_accesses(context)),
    );
    references.extend(IMPLICIT_SECRETS.map(ContextAccess::Property));
    move |name| {
        references.iter().any(|reference| match reference {
            ContextAccess::Property(property) => property.eq_ignore_ascii_case(name),
            ContextAccess::EntireContext => true,
        })
    }
}

/// Returns the secrets that the job of cell `number` references, and the run's secret values
/// from which they were derived, for masking.
pub fn resolve_secrets(
    graph: &Graph,
    number: CellNumber,
) -> (BTreeMap<String, String>, Vec<String>) {
    let state = &graph.cells[&number].state;
    let mut visible_secrets = resolve_secrets_context(graph, state.node.caller).unwrap_or_default();
    // Debug flags also apply to called workflows.
    for (name, value) in graph.secrets.iter_secrets(None).filter(|(name, _)| is_debug_flag(name)) {
        visible_secrets.set(name, value);
    }
    if let Some(environment) = &state.environment {
        graph
            .secrets
            .iter_secrets(Some(environment))
            .for_each(|(name, value)| visible_secrets.set(name, value));
    }
    let is_referenced = build_reference_filter(graph, number, "secrets");
    let referenced_secrets: BTreeMap<_, _> =
        visible_secrets.text_entries().filter(|(name, _)| is_referenced(name)).collect();
    let source_secrets = graph
        .secrets
        .iter_secrets(None)
        .filter(|(name, _)| !is_debug_flag(name))
        .map(|(_, value)| value.to_string())
        .filter(|_| state.node.caller != CellNumber::ROOT);
    let masks = source_secrets
        .filter(|source| {
            referenced_secrets.values().any(|value| value != source && value.contains(source))
        })
        .collect();
    (referenced_secrets, masks)
}

/// Returns the variables that the job of cell `number` references.
pub fn resolve_variables(graph: &Graph, number: CellNumber) -> Value {
    let all_variables = graph
        .secrets
        .build_vars_context(&graph.spec.vars, graph.cells[&number].state.environment.as_deref());
    let is_referenced = build_reference_filter(graph, number, "vars");
    Value::object(all_variables.entries().filter(|(name, _)| is_referenced(name)))
}

/// Returns the `permissions` of the cell's job, falling back to its workflow and then to the
/// nearest caller that sets them.
pub fn resolve_permissions(graph: &Graph, number: CellNumber) -> Option<Permissions> {
    let mut nodes = graph.iter_cell_and_callers(number).map(|cell| cell.state.node);
    nodes.find_map(|id| {
        graph.get_job(id).permissions.or(graph.get_file(id.caller).workflow.permissions)
    })
}

/// Returns `(scope, can_write)` for each scope of the cell's `GITHUB_TOKEN`, or `None` if the
/// cell receives no token.
pub fn resolve_token_scopes(
    graph: &Graph,
    number: CellNumber,
) -> Option<Vec<(&'static str, bool)>> {
    let trust_policy =
        graph.spec.trust_policy.as_ref().filter(|trust_policy| trust_policy.has_token)?;
    // A called workflow may belong to a third party, so its scopes are limited to those of its
    // caller.
    let caller = graph.cells[&number].state.node.caller;
    let caller_scopes =
        if caller == CellNumber::ROOT { None } else { resolve_token_scopes(graph, caller) };
    let requested_scopes = resolve_permissions(graph, number)
        .map_or(DEFAULT_SCOPES.into(), |requested_scopes| {
            requested_scopes.iter_granted_scopes().collect::<Vec<_>>()
        });
    let restrict_scope = |(scope, requests_write): (&'static str, bool)| {
        let can_write = caller_scopes.as_ref().map_or(Some(true), |caller_scopes| {
            Some(caller_scopes.iter().find(|granted_scope| granted_scope.0 == scope)?.1)
        })?;
        (scope != "id-token")
            .then_some((scope, requests_write && can_write && trust_policy.can_write))
    };
    Some(requested_scopes.into_iter().filter_map(restrict_scope).collect())
}
