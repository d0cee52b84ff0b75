//! The typed model of a workflow file.

mod call;
mod concurrency;
mod filter;
mod inputs;
mod job;
mod needs;
mod permissions;
mod schema;
mod step;
mod timeout;
mod triggers;

use crate::diagnostic::Problems;
use crate::matrix;
use crate::plan::{CellLimitError, MAX_CELLS_IN_RUN};
use crate::template::Template;
pub use call::{Call, CallInterface};
pub use concurrency::Concurrency;
pub use filter::{EventAttributes, Mismatch, Patterns};
pub use inputs::{InputError, Inputs};
pub use job::{Body, Job, Steps};
pub use permissions::Permissions;
pub use step::{InvalidUsesError, Remote, Step, StepKind, Uses};
pub use timeout::{EvaluatedTimeout, MAX_TIMEOUT, Timeout};
pub use triggers::{Schedule, Triggers, UnknownEventError};

/// The secret or variable that turns on debug logging for steps.
pub const STEP_DEBUG: &str = "ACTIONS_STEP_DEBUG";

/// Returns true for the secrets that GitHub treats as settings, and does not mask.
pub fn is_debug_flag(secret_name: &str) -> bool {
    [STEP_DEBUG, "ACTIONS_RUNNER_DEBUG"].iter().any(|name| name.eq_ignore_ascii_case(secret_name))
}

#[derive(Debug)]
pub struct Workflow {
    pub name: Option<String>,
    pub run_name: Template,
    pub triggers: Triggers,
    pub permissions: Option<Permissions>,
    pub env: Template,
    /// The value of `defaults.run`.
    pub run_defaults: Template,
    pub concurrency: Template,
    pub jobs: Vec<Job>,
    /// Indices into `jobs` in topological order: each job follows its dependencies.
    pub topological_order: Vec<usize>,
}

impl Workflow {
    /// Parses one file without loading the workflows that it calls. Returns the first error, if
    /// any.
    pub fn parse(source: &str) -> Result<Self, crate::Problem> {
        let mut problems = Problems::default();
        let workflow = Self::read(source, &mut problems);
        problems.into_result(workflow)
    }

    /// Returns the valid parts of the workflow and adds all errors to `problems`.
    pub(crate) fn read(source: &str, problems: &mut Problems) -> Self {
        let root = Template::read(source, &schema::WORKFLOW, problems);
        let nodes = root.get("jobs").into_iter().flat_map(Template::entries);
        let mut jobs: Vec<_> =
            nodes.map(|(id, position, node)| Job::read(id, position, node, problems)).collect();
        let mut cell_count = 0;
        let job_over_limit = jobs.iter().find(|job| {
            cell_count += matrix::check_strategy(&job.strategy, problems);
            cell_count > MAX_CELLS_IN_RUN
        });
        job_over_limit.inspect(|job| problems.add_error(job.position, CellLimitError));
        let order =
            root.get("jobs").map(|node| needs::build_dependency_graph(&mut jobs, node, problems));
        Self {
            name: root.get_string("name").filter(|name| !name.is_empty()),
            run_name: root.get_or_absent("run-name"),
            triggers: Triggers::read(&root.get_or_absent("on"), problems),
            permissions: Permissions::read(&root, problems),
            env: root.get_or_absent("env"),
            run_defaults: root.get_or_absent("defaults").get_or_absent("run"),
            concurrency: Concurrency::read(&root, problems),
            jobs,
            topological_order: order.unwrap_or_default(),
        }
    }

    pub fn find_job_index(&self, id: &str) -> Option<usize> {
        self.jobs.iter().position(|job| job.id.eq_ignore_ascii_case(id))
    }
}
