//! The steps of a job or of a composite action.

use std::collections::{HashMap, HashSet};
use std::fmt;

use super::Timeout;
use crate::diagnostic::{Position, Problems, sanitize_text};
use crate::template::{Condition, Template};

#[derive(Clone, Debug)]
pub struct Step {
    /// The explicit id, or a generated one that starts with `__`.
    pub id: String,
    pub name: Template,
    pub condition: Condition,
    pub env: Template,
    pub continue_on_error: Template,
    pub timeout: Timeout,
    pub kind: StepKind,
}

#[derive(Clone, Debug)]
pub enum StepKind {
    Run { script: Template, shell: Template, working_directory: Template },
    Uses { action: Uses, with: Template },
}

/// The location of an action or reusable workflow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Uses {
    /// `./path`, relative to the workspace.
    Local(String),
    /// `$/path`, in the repository and commit of the referencing file.
    SameRepository(String),
    /// A container image, `docker://image`.
    Image(String),
    Remote(Remote),
}

/// A reference of the form `owner/name/path@ref`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Remote {
    pub repository: String,
    pub path: String,
    pub git_ref: String,
}

impl Remote {
    pub fn parse(text: &str) -> Option<Self> {
        let (location, git_ref) = text.split_once('@')?;
        let mut segments = location.split(['/', '\\']).filter(|segment| !segment.is_empty());
        let repository = format!("{}/{}", segments.next()?, segments.next()?);
        let path = segments.collect::<Vec<_>>().join("/");
        let is_valid_ref = !git_ref.is_empty() && !git_ref.contains('@');
        is_valid_ref.then(|| Self { repository, path, git_ref: git_ref.to_owned() })
    }

    /// Returns `owner/name/path`, without the ref.
    pub fn format_location(&self) -> String {
        let separator = if self.path.is_empty() { "" } else { "/" };
        format!("{}{separator}{}", self.repository, self.path)
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}@{}", self.format_location(), self.git_ref)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("expected owner/repository[/path]@ref, ./path or docker://image, found '{}'", sanitize_text(.0))]
pub struct InvalidUsesError(String);

impl Uses {
    pub fn parse(text: &str) -> Result<Self, InvalidUsesError> {
        if let Some(image) = text.strip_prefix("docker://") {
            Ok(Self::Image(image.to_owned()))
        } else if let Some(path) = text.strip_prefix("./").or(text.strip_prefix(".\\")) {
            Ok(Self::Local(path.replace('\\', "/")))
        } else if let Some(path) = text.strip_prefix("$/").filter(|path| !path.is_empty()) {
            Ok(Self::SameRepository(path.to_owned()))
        } else {
            Remote::parse(text).map(Self::Remote).ok_or_else(|| InvalidUsesError(text.to_owned()))
        }
    }
}

impl fmt::Display for Uses {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Local(path) => write!(formatter, "./{path}"),
            Self::SameRepository(path) => write!(formatter, "$/{path}"),
            Self::Image(image) => write!(formatter, "docker://{image}"),
            Self::Remote(remote) => remote.fmt(formatter),
        }
    }
}

impl Step {
    pub(crate) fn read_all(list: Option<&Template>, problems: &mut Problems) -> Vec<Self> {
        let mut ids = HashSet::new();
        let mut generated_id_counts = HashMap::<String, usize>::new();
        let parse_step = |node: &Template| {
            let id = node.get("id").and_then(|id| Some((id.as_str()?, id.position)));
            if let Some((id, position)) = id {
                check_id(id, position, problems);
                if !ids.insert(id.to_lowercase()) {
                    problems.add_error(position, format!("duplicate step id '{id}'"));
                }
            }
            let kind = StepKind::read(node, problems)?;
            let id = id.map_or_else(
                || kind.generate_id(&mut generated_id_counts),
                |(id, _)| id.to_owned(),
            );
            Some(Self {
                id,
                name: node.get_or_absent("name"),
                condition: Condition::new(node.get("if")),
                env: node.get_or_absent("env"),
                continue_on_error: node.get_or_absent("continue-on-error"),
                timeout: Timeout::read(node, "timeout-minutes", None, problems),
                kind,
            })
        };
        list.map(Template::items).unwrap_or_default().iter().filter_map(parse_step).collect()
    }

    /// Returns true if the step has an explicit id. Only such steps appear in the `steps` context.
    pub fn has_explicit_id(&self) -> bool {
        !self.id.starts_with("__")
    }

    /// Returns every template of the step that can read `secrets`.
    pub fn iter_templates(&self) -> impl Iterator<Item = &Template> {
        let kind_templates = match &self.kind {
            StepKind::Run { script, working_directory, shell } => {
                vec![script, working_directory, shell]
            }
            StepKind::Uses { with, .. } => vec![with],
        };
        [&self.name, &self.env, &self.continue_on_error, &self.timeout.minutes]
            .into_iter()
            .chain(kind_templates)
    }
}

impl StepKind {
    fn read(node: &Template, problems: &mut Problems) -> Option<Self> {
        let Some(uses) = node.get("uses") else {
            return Some(Self::Run {
                script: node.get_or_absent("run"),
                shell: node.get_or_absent("shell"),
                working_directory: node.get_or_absent("working-directory"),
            });
        };
        let action =
            Uses::parse(uses.as_str()?).map_err(|error| problems.add_error(uses.position, error));
        Some(Self::Uses { action: action.ok()?, with: node.get_or_absent("with") })
    }

    fn generate_id(&self, counts: &mut HashMap<String, usize>) -> String {
        let base_name = match self {
            Self::Run { .. } => "run",
            Self::Uses { action: Uses::Image(image), .. } => image,
            Self::Uses { action: Uses::Remote(remote), .. } => &remote.repository,
            Self::Uses { .. } => "self",
        };
        let base_name = base_name.replace(|c| !is_id_character(c), "_");
        match counts.entry(base_name.clone()).and_modify(|count| *count += 1).or_insert(1) {
            1 => format!("__{base_name}"),
            count => format!("__{base_name}_{count}"),
        }
    }
}

fn is_id_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

pub(super) fn check_id(id: &str, position: Position, problems: &mut Problems) {
    let has_valid_start = id.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_');
    if !has_valid_start || !id.chars().all(is_id_character) || id.len() >= 100 {
        let rule =
            "must have fewer than 100 letters, digits, '_' and '-', and start with a letter or '_'";
        problems.add_error(
            position,
            format!("'{}' is not a valid id; an id {rule}", sanitize_text(id)),
        );
    } else if id.starts_with("__") {
        problems.add_error(
            position,
            format!("'{id}' is not a valid id; ids that start with '__' are reserved"),
        );
    }
}
