//! Endpoints for completed GitHub Actions runs.

use serde_json::Value;

use super::RequestContext;
use crate::GitHub;
use crate::auth::AccessLevel;
use crate::http::{HandlerResult, Reply};

impl GitHub {
    pub fn add_actions_run(&self, id: u64, run: Value, jobs: Vec<Value>) {
        self.lock_state().actions_runs.insert(id, (run, jobs));
    }
}

fn find_run(context: &RequestContext) -> HandlerResult<(Value, Vec<Value>)> {
    context.authorize_repository("actions", AccessLevel::Read)?;
    context
        .state
        .actions_runs
        .get(&context.parse_numeric_parameter("run_id")?)
        .cloned()
        .ok_or_else(Reply::not_found)
}

pub fn get_run(context: &mut RequestContext) -> HandlerResult {
    Ok(Reply::json(200, find_run(context)?.0))
}

pub fn list_jobs(context: &mut RequestContext) -> HandlerResult {
    context.paginate_with_count("jobs", find_run(context)?.1)
}
