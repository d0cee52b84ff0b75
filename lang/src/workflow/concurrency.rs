//! The `concurrency` setting of a workflow or job.

use serde::{Deserialize, Serialize};

use crate::diagnostic::{Problem, Problems};
use crate::expr::Scope;
use crate::template::Template;

const MAX_GROUP_LENGTH: usize = 400;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Concurrency {
    /// The group name in lower case, because names are case-insensitive.
    pub group: String,
    pub cancel_in_progress: bool,
    /// The maximum number of runs or jobs that may wait for the group.
    pub queue_length: usize,
}

impl Concurrency {
    pub(super) fn read(parent: &Template, problems: &mut Problems) -> Template {
        let node = parent.get_or_absent("concurrency");
        if let Err(problem) = Self::from_literal_parts(&node) {
            problems.push(problem);
        }
        node
    }

    pub fn evaluate(template: &Template, scope: &Scope) -> Result<Option<Self>, Problem> {
        if template.is_absent() {
            return Ok(None);
        }
        let concurrency = Self::from_literal_parts(&template.resolve(scope)?)?;
        if concurrency.group.is_empty() {
            return Err(Problem::error(template.position, "the concurrency group is empty"));
        }
        Ok(Some(concurrency))
    }

    fn from_literal_parts(node: &Template) -> Result<Self, Problem> {
        let settings = node.to_value();
        let group = node.get("group").unwrap_or(node).as_str().unwrap_or_default().to_lowercase();
        let cancel_in_progress = settings.get("cancel-in-progress").is_truthy();
        let is_max_queue = settings.get("queue").to_text() == "max";
        if group.chars().count() > MAX_GROUP_LENGTH {
            let message =
                format!("a concurrency group is limited to {MAX_GROUP_LENGTH} characters");
            return Err(Problem::error(node.position, message));
        }
        if is_max_queue && cancel_in_progress {
            let message = "'queue: max' cannot be combined with 'cancel-in-progress: true'";
            return Err(Problem::error(node.position, message));
        }
        Ok(Self { group, cancel_in_progress, queue_length: if is_max_queue { 100 } else { 1 } })
    }
}
