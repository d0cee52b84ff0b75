//! A job definition in `jobs`.

use super::step::check_id;
use super::{Call, Concurrency, Permissions, Step, Timeout};
use crate::Value;
use crate::diagnostic::{Position, Problem, Problems, sanitize_text};
use crate::expr::{ContextAccess, Scope};
use crate::template::{Condition, Template};

#[derive(Debug)]
pub struct Job {
    pub id: String,
    pub position: Position,
    pub name: Template,
    /// Indices into `Workflow::jobs`.
    pub needs: Vec<usize>,
    pub dependants: Vec<usize>,
    pub condition: Condition,
    pub strategy: Template,
    pub permissions: Option<Permissions>,
    pub concurrency: Template,
    pub body: Body,
}

#[derive(Debug)]
pub enum Body {
    Steps(Box<Steps>),
    Call(Box<Call>),
}

/// The part of a job definition that executes on a runner.
#[derive(Debug)]
pub struct Steps {
    runs_on: Template,
    pub timeout: Timeout,
    pub cancel_timeout: Timeout,
    pub continue_on_error: Template,
    pub container: Template,
    pub services: Template,
    pub env: Template,
    pub outputs: Template,
    /// The value of `defaults.run`.
    pub run_defaults: Template,
    pub snapshot: Template,
    environment: Template,
    pub steps: Vec<Step>,
}

impl Job {
    pub(super) fn read(
        id: &str,
        position: Position,
        node: &Template,
        problems: &mut Problems,
    ) -> Self {
        check_id(id, position, problems);

        let body = match node.get("uses") {
            Some(uses) => Body::Call(Call::read(uses, node, problems).into()),
            None => Body::Steps(Steps::read(node, problems).into()),
        };
        Self {
            id: id.to_owned(),
            position,
            name: node.get_or_absent("name"),
            needs: Vec::new(),
            dependants: Vec::new(),
            condition: Condition::new(node.get("if")),
            strategy: node.get_or_absent("strategy"),
            permissions: Permissions::read(node, problems),
            concurrency: Concurrency::read(node, problems),
            body,
        }
    }

    /// Returns the literal `name` of the job without matrix values, or else its id.
    pub fn get_base_name(&self) -> &str {
        self.name.as_str().filter(|name| !name.is_empty()).unwrap_or(&self.id)
    }

    pub fn as_steps(&self) -> Option<&Steps> {
        if let Body::Steps(steps) = &self.body { Some(steps) } else { None }
    }

    pub fn as_call(&self) -> Option<&Call> {
        if let Body::Call(call) = &self.body { Some(call) } else { None }
    }
}

impl Steps {
    fn read(node: &Template, problems: &mut Problems) -> Self {
        let job = Self {
            runs_on: node.get_or_absent("runs-on"),
            timeout: Timeout::read(node, "timeout-minutes", Some(360), problems),
            cancel_timeout: Timeout::read(node, "cancel-timeout-minutes", Some(5), problems),
            continue_on_error: node.get_or_absent("continue-on-error"),
            container: node.get_or_absent("container"),
            services: node.get_or_absent("services"),
            env: node.get_or_absent("env"),
            outputs: node.get_or_absent("outputs"),
            run_defaults: node.get_or_absent("defaults").get_or_absent("run"),
            snapshot: node.get_or_absent("snapshot"),
            environment: node.get("environment").map_or_else(Template::absent, |environment| {
                environment.get("name").unwrap_or(environment).clone()
            }),
            steps: Step::read_all(node.get("steps"), problems),
        };
        if let Some(Err(problem)) = job.runs_on.get("group").map(parse_group_name) {
            problems.push(problem);
        }
        check_image(&job.container, false, problems);
        job.services.entries().for_each(|(_, _, service)| check_image(service, true, problems));
        check_snapshot(&job.snapshot, problems);
        job
    }

    /// Returns the labels that a runner must have. A runner group counts as an additional label.
    pub fn evaluate_labels(&self, scope: &Scope) -> Result<Vec<String>, Problem> {
        let runs_on = self.runs_on.resolve(scope)?;
        let label_nodes = runs_on.get("labels").unwrap_or(&runs_on).items();
        let mut labels: Vec<_> =
            label_nodes.iter().filter_map(Template::as_str).map(str::to_owned).collect();
        labels.extend(runs_on.get("group").map(parse_group_name).transpose()?.map(str::to_owned));
        if labels.is_empty() {
            return Err(Problem::error(
                self.runs_on.position,
                "runs-on must contain at least one label",
            ));
        }
        Ok(labels)
    }

    /// Returns the `options` text of the job's container and of each service that has an image.
    /// Their other keys are not evaluated, because those can read contexts that only the runner has.
    pub fn evaluate_container_options(&self, scope: &Scope) -> Vec<String> {
        let resolve_expression = |template: &Template| match template.is_expression() {
            true => template.resolve(scope).unwrap_or_else(|_| Template::absent()),
            false => template.clone(),
        };
        let services = resolve_expression(&self.services);
        let containers = services.entries().map(|(_, _, service)| service).chain([&self.container]);
        let evaluate_options = |container: Template| {
            let evaluate = |key| Some(container.get(key)?.evaluate(scope).ok()?.to_string());
            evaluate("image").filter(|image| !image.is_empty()).and(evaluate("options"))
        };
        containers.map(resolve_expression).filter_map(evaluate_options).collect()
    }

    /// Returns the name of the job's environment, in lower case.
    pub fn evaluate_environment(&self, scope: &Scope) -> Result<Option<String>, Problem> {
        let environment = self.environment.evaluate(scope)?;
        let name = if environment.is_primitive() { &environment } else { environment.get("name") };
        Ok(Some(name.to_text().to_lowercase()).filter(|name| !name.is_empty()))
    }

    /// Returns every access to `context` in the expressions that the runner evaluates.
    pub fn find_accesses(&self, context: &str) -> Vec<ContextAccess<'_>> {
        let job_templates =
            [&self.env, &self.container, &self.services, &self.outputs, &self.run_defaults];
        let templates =
            job_templates.into_iter().chain(self.steps.iter().flat_map(Step::iter_templates));
        let conditions = self.steps.iter().flat_map(|step| step.condition.find_accesses(context));
        templates.flat_map(|template| template.find_accesses(context)).chain(conditions).collect()
    }
}

fn parse_group_name(group: &Template) -> Result<&str, Problem> {
    let text = group.as_str().unwrap_or_default();
    match text.split_once('/') {
        None => Ok(text),
        Some(("org" | "organization" | "ent" | "enterprise", name))
            if !name.is_empty() && !name.contains('/') =>
        {
            Ok(name)
        }
        Some(_) => {
            let message = format!(
                "'{}' is not a runner group; expected NAME, organization/NAME or enterprise/NAME",
                sanitize_text(text)
            );
            Err(Problem::error(group.position, message))
        }
    }
}

/// Reports an empty image. A job's container may omit the image to run on the host; a service may
/// not.
fn check_image(container: &Template, is_service: bool, problems: &mut Problems) {
    let image = match container.to_value() {
        mapping @ Value::Object(_) => mapping.get("image").to_string(),
        text => text.to_string(),
    };
    if container.is_literal() && (image == "docker://" || (image.is_empty() && is_service)) {
        problems.add_error(container.position, "the container's image is empty");
    }
}

fn check_snapshot(snapshot: &Template, problems: &mut Problems) {
    if let Some(version) = snapshot.get_string("version")
        && version.strip_suffix(".*").is_none_or(|major| major.parse::<u32>().is_err())
    {
        problems.add_error(snapshot.position, "a snapshot's version must have the form MAJOR.*");
    }
}
