//! Parses the tuning file, which contains gridci-specific settings so that workflows remain valid
//! on GitHub.

use std::time::Duration;

use gridci_diagnosis::{MAX_RULES, Rule};
use itertools::Itertools;

use crate::diagnostic::{Diagnostic, Problem, Problems, Suggestion, sanitize_text};
use crate::expr::Scope;
use crate::pairing::Pairing;
use crate::template::Template;
use crate::template::schema::Schema::{
    self, Bool, Keyword, NonEmpty, Null, Number, OneOf, Sequence, Text, WithContexts,
};
use crate::template::schema::{define_map, define_record};
use crate::{File, Origin, Value, Workflow, matrix, request};

const TEXT_SETTING: Schema = WithContexts(&["matrix"], &Text);
const COUNT_SETTING: Schema = WithContexts(&["matrix"], &OneOf(&[Number, NonEmpty]));
const MAX_RETRIES: u32 = 5;
const NO_OUTPUT_TIMEOUT_KEY: &str = "no-output-timeout";

const TUNING: Schema = define_record(
    &[],
    &[
        ("workflows", OneOf(&[Null, define_map(&WORKFLOW)])),
        ("causes", OneOf(&[Null, Sequence(&RULE)])),
    ],
);
const RULE: Schema = define_record(&["pattern"], &[("kind", NonEmpty), ("pattern", NonEmpty)]);
const WORKFLOW: Schema = define_record(
    &[],
    &[("pull-request-matrix", Keyword(&["full", "pairwise"])), ("jobs", define_map(&JOB))],
);
const JOB: Schema = define_record(
    &[],
    &[
        ("needs-cell", define_map(&Sequence(&NonEmpty))),
        ("gpus", COUNT_SETTING),
        ("cuda", TEXT_SETTING),
        ("rocm", TEXT_SETTING),
        ("gpu-arch", TEXT_SETTING),
        ("gpu-memory", TEXT_SETTING),
        ("gpu-vendor", TEXT_SETTING),
        ("cpus", COUNT_SETTING),
        ("memory", TEXT_SETTING),
        (NO_OUTPUT_TIMEOUT_KEY, TEXT_SETTING),
        ("junit", WithContexts(&["matrix"], &OneOf(&[NonEmpty, Sequence(&NonEmpty)]))),
        ("retries", COUNT_SETTING),
        ("safe-to-retry", WithContexts(&["matrix"], &Bool)),
    ],
);

/// The tuning settings of one cell.
#[derive(Debug, Default)]
pub struct CellTuning {
    /// The resource requests as labels, such as `gpus=1` and `cuda=12.4`.
    pub labels: Vec<String>,
    /// Set by the controller for a cell whose `labels` have no GPU key.
    pub inferred_gpus: Option<crate::gpu_inference::InferredGpus>,
    pub no_output_timeout: Option<Duration>,
    /// Newline-separated path patterns of the JUnit reports.
    pub junit_patterns: String,
    /// The maximum number of retries after a failure.
    pub max_retries: u32,
    /// Whether the cell may be retried even after it has started a step that uses a secret.
    pub is_safe_to_retry: bool,
}

#[derive(Debug, Default)]
pub struct Tuning {
    workflows: Option<Template>,
    pub cause_rules: Vec<Rule>,
    /// Additional pairings for the root workflow, used to simulate settings that are not in the
    /// file.
    pub extra_pairings: Vec<Pairing>,
}

impl Tuning {
    pub const PATH: &str = ".github/gridci.yml";

    pub(crate) fn read(source: &str, problems: &mut Problems) -> Self {
        let is_blank =
            source.lines().map(str::trim).all(|line| line.is_empty() || line.starts_with('#'));
        if is_blank {
            return Self::default();
        }
        let root = Template::read(source, &TUNING, problems);
        Self {
            workflows: Some(root.get_or_absent("workflows")),
            cause_rules: read_rules(&root.get_or_absent("causes"), problems),
            extra_pairings: Vec::new(),
        }
    }

    /// Parses a tuning file without validating it against any workflow.
    pub fn parse(path: &str, source: &str) -> (Self, Vec<Diagnostic>) {
        let mut problems = Problems::default();
        (Self::read(source, &mut problems), problems.into_diagnostics(path, source))
    }

    /// Validates every entry of a tuning file. `read_workflow` returns the source of a workflow,
    /// given its file name.
    pub fn check_all_entries(
        path: &str,
        source: &str,
        read_workflow: impl Fn(&str) -> Option<String>,
    ) -> Vec<Diagnostic> {
        let mut problems = Problems::default();
        for (name, position, entry) in
            Self::read(source, &mut problems).workflows.iter().flat_map(Template::entries)
        {
            match read_workflow(name) {
                Some(text) => check_entry(
                    entry,
                    &Workflow::read(&text, &mut Problems::default()),
                    &mut problems,
                ),
                None => problems
                    .add_error(position, format!("there is no workflow '{}'", sanitize_text(name))),
            }
        }
        problems.into_diagnostics(path, source)
    }

    fn get_workflow_entry(&self, origin: &Origin) -> Option<&Template> {
        self.workflows
            .as_ref()
            .filter(|_| matches!(origin, Origin::Local(_)))?
            .get(origin.get_file_name())
    }

    pub(crate) fn check_file(&self, file: &File, problems: &mut Problems) {
        if let Some(entry) = self.get_workflow_entry(&file.origin) {
            check_entry(entry, &file.workflow, problems);
        }
    }

    fn get_job_settings(&self, origin: &Origin, job_id: &str) -> Option<&Template> {
        self.get_workflow_entry(origin)?
            .get("jobs")?
            .entries()
            .find(|(id, ..)| id.eq_ignore_ascii_case(job_id))
            .map(|(.., job)| job)
    }

    /// Returns true if the matrices of the workflow at `origin` are reduced pairwise for `event`.
    pub fn is_pairwise(&self, origin: &Origin, event: &str) -> bool {
        event == "pull_request"
            && self
                .get_workflow_entry(origin)
                .and_then(|entry| entry.get("pull-request-matrix")?.as_str())
                == Some("pairwise")
    }

    pub fn list_pairings(&self, file: &File, job: usize) -> Vec<Pairing> {
        let configured_pairings = self
            .get_job_settings(&file.origin, &file.workflow.jobs[job].id)
            .and_then(|settings| settings.get("needs-cell"));
        let parse_pairing = |(dependency, _, axes): (&str, _, &Template)| {
            Some(Pairing {
                job,
                dependency: file.workflow.find_job_index(dependency)?,
                axes: axes.items().iter().filter_map(Template::as_str).map(str::to_owned).collect(),
            })
        };
        let extra_pairings =
            self.extra_pairings.iter().filter(|pairing| pairing.job == job && file.is_root);
        configured_pairings
            .into_iter()
            .flat_map(Template::entries)
            .filter_map(parse_pairing)
            .chain(extra_pairings.cloned())
            .collect()
    }

    pub fn evaluate_for_cell(
        &self,
        origin: &Origin,
        job_id: &str,
        scope: &Scope,
    ) -> Result<CellTuning, Problem> {
        let mut settings =
            self.get_job_settings(origin, job_id).into_iter().flat_map(Template::entries);
        settings.try_fold(CellTuning::default(), |cell_tuning, (key, _, setting)| {
            let position = setting.position;
            cell_tuning
                .with_setting(key, &setting.evaluate(scope)?)
                .map_err(|error| Problem::error(position, error))
        })
    }
}

#[derive(Debug, thiserror::Error)]
enum SettingError {
    #[error("'{}' is not a duration such as 90s or 20m", sanitize_text(.0))]
    InvalidDuration(String),
    #[error("retries must be a whole number from 0 to {MAX_RETRIES}")]
    InvalidRetryCount,
    #[error(transparent)]
    Label(#[from] request::LabelError),
}

impl CellTuning {
    /// Applies one setting. An empty `value`, for example from an axis that the cell lacks, is
    /// ignored.
    fn with_setting(mut self, key: &str, value: &Value) -> Result<Self, SettingError> {
        let text = value.to_text();
        if key == NO_OUTPUT_TIMEOUT_KEY && !text.is_empty() {
            let timeout = humantime::parse_duration(&text);
            self.no_output_timeout =
                Some(timeout.map_err(|_| SettingError::InvalidDuration(text.into_owned()))?);
        } else if key == "junit" {
            self.junit_patterns = value.items().iter().join("\n");
        } else if key == "retries" && !text.is_empty() {
            let retry_count = text.parse().ok().filter(|count| *count <= MAX_RETRIES);
            self.max_retries = retry_count.ok_or(SettingError::InvalidRetryCount)?;
        } else if key == "safe-to-retry" {
            self.is_safe_to_retry = value.is_truthy();
        } else if request::REQUEST_KEYS.contains(&key) && !text.is_empty() && text != "false" {
            self.labels.push(format!("{key}={text}"));
        }
        Ok(self)
    }
}

fn read_rules(list: &Template, problems: &mut Problems) -> Vec<Rule> {
    if list.items().len() > MAX_RULES {
        problems
            .add_error(list.position, format!("'causes' may contain at most {MAX_RULES} rules"));
    }
    let parse_rule = |entry: &Template| {
        let kind = entry.get("kind").and_then(|kind| {
            kind.as_str()?.parse().map_err(|error| problems.add_error(kind.position, error)).ok()
        });
        let pattern = entry.get("pattern")?;
        let rule = Rule { kind, pattern: pattern.as_str()?.to_owned() };
        rule.validate()
            .map_err(|error| problems.add_error(pattern.position, error))
            .ok()
            .map(|()| rule)
    };
    list.items().iter().take(MAX_RULES).filter_map(parse_rule).collect()
}

fn check_entry(entry: &Template, workflow: &Workflow, problems: &mut Problems) {
    for (id, position, settings) in entry.get("jobs").into_iter().flat_map(Template::entries) {
        let Some(job) = workflow.find_job_index(id).map(|index| &workflow.jobs[index]) else {
            let suggestion = Suggestion::new(id, workflow.jobs.iter().map(|job| job.id.as_str()));
            problems.add_error(
                position,
                format!("the workflow has no job '{}'{suggestion}", sanitize_text(id)),
            );
            continue;
        };
        for (key, _, setting) in settings.entries() {
            let static_value = setting.evaluate(&Scope::default()).ok();
            if let Some(value) = static_value.filter(|_| setting.find_accesses("matrix").is_empty())
                && let Err(error) = CellTuning::default()
                    .with_setting(key, &value)
                    .and_then(|cell_tuning| Ok(request::check_labels(&cell_tuning.labels)?))
            {
                problems.add_error(setting.position, error);
            }
        }
        for (dependency_id, position, axes) in
            settings.get("needs-cell").into_iter().flat_map(Template::entries)
        {
            let mut needs = job.needs.iter().map(|&dependency| &workflow.jobs[dependency]);
            let Some(dependency) =
                needs.find(|dependency| dependency.id.eq_ignore_ascii_case(dependency_id))
            else {
                problems.add_error(
                    position,
                    format!("job '{id}' does not need '{}'", sanitize_text(dependency_id)),
                );
                continue;
            };
            for (axis, checked_job) in itertools::iproduct!(axes.items(), [job, dependency]) {
                if let Some((name, keys)) =
                    axis.as_str().zip(matrix::list_keys(&checked_job.strategy))
                    && !keys.iter().any(|key| key.eq_ignore_ascii_case(name))
                {
                    let message = format!(
                        "job '{}' has no axis '{}'{}",
                        checked_job.id,
                        sanitize_text(name),
                        Suggestion::new(name, keys)
                    );
                    problems.add_error(axis.position, message);
                }
            }
        }
    }
}
