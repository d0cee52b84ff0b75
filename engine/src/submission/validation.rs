//! The limits and the syntax checks for the fields of a submission.

use gridci_lang::plan::CellLimitError;
use gridci_lang::workflow::{InputError, UnknownEventError};
use gridci_lang::{Bundle, InputValue, SelectionError, Value};
use gridci_proto::names::{is_object_id, is_ref_name, is_repository_name};
use gridci_proto::{KeyValue, Source};

const MAX_NAMED_VALUES: usize = 10_000;
const MAX_VALUE_BYTES: usize = 64 * 1024;
const MAX_EVENT_BYTES: usize = 25 << 20;
const MAX_REFS: usize = 100_000;
/// The ref and the path share one index, and PostgreSQL limits an index entry to 2,704 bytes.
const MAX_REF_BYTES: usize = 512;
const MAX_PATH_BYTES: usize = 1024;

/// The reason why a submission is invalid. A `kind` field is `secret` or `variable`.
#[derive(Debug, thiserror::Error)]
pub enum SubmissionError {
    #[error("'{0}' is not a repository's owner/name")]
    InvalidRepository(String),
    #[error("the repository has more than the limit of {MAX_REFS} branches and tags")]
    TooManyRefs,
    #[error("'{0}' is not a git ref")]
    InvalidRef(String),
    #[error("'{0}' is not a commit id")]
    InvalidCommit(String),
    #[error("the run's ref is longer than the limit of {MAX_REF_BYTES} bytes")]
    RefTooLong,
    #[error("the workflow's path is longer than the limit of {MAX_PATH_BYTES} bytes")]
    PathTooLong,
    /// The error diagnostics of the workflow files and the tuning file.
    #[error("{}", .0.join("\n"))]
    InvalidWorkflow(Vec<String>),
    #[error(transparent)]
    TooManyCells(#[from] CellLimitError),
    #[error(transparent)]
    UnknownEvent(#[from] UnknownEventError),
    #[error("the event is larger than the limit of {} MiB", MAX_EVENT_BYTES >> 20)]
    EventTooLarge,
    #[error("the event is not valid JSON: {0}")]
    InvalidEventJson(serde_json::Error),
    #[error("the event must be a JSON object")]
    EventNotAnObject,
    #[error("the event {event} has no inputs; add --event workflow_dispatch")]
    UnexpectedInputs { event: String },
    #[error(transparent)]
    InvalidInput(#[from] InputError),
    #[error(transparent)]
    InvalidSelection(#[from] SelectionError),
    #[error("a run is limited to {MAX_NAMED_VALUES} {kind}s")]
    TooManyValues { kind: String },
    /// Omits the name, because it may be a secret value passed as the name by mistake.
    #[error("a {kind}'s name may contain only letters, digits, '_' and '-'")]
    InvalidValueName { kind: String },
    #[error("the {kind} {name} is larger than the limit of {} KiB", MAX_VALUE_BYTES / 1024)]
    ValueTooLarge { kind: String, name: String },
}

pub fn validate_source(source: &Source) -> Result<(), SubmissionError> {
    if !is_repository_name(&source.repository) {
        return Err(SubmissionError::InvalidRepository(source.repository.clone()));
    }
    if source.refs.len() > MAX_REFS {
        return Err(SubmissionError::TooManyRefs);
    }
    if let Some(name) =
        source.refs.keys().find(|name| !name.starts_with("refs/") || !is_ref_name(name))
    {
        return Err(SubmissionError::InvalidRef(name.clone()));
    }
    match source.list_tips().iter().chain(&source.shallow_commits).find(|id| !is_object_id(id)) {
        Some(id) => Err(SubmissionError::InvalidCommit(id.clone())),
        None => Ok(()),
    }
}

pub fn validate_bundle(bundle: &Bundle) -> Result<(), SubmissionError> {
    if bundle.is_valid() {
        return Ok(());
    }
    let errors = bundle.diagnostics.iter().filter(|diagnostic| diagnostic.is_error());
    Err(SubmissionError::InvalidWorkflow(errors.map(ToString::to_string).collect()))
}

pub fn validate_ref_and_path(git_ref: &str, workflow_path: &str) -> Result<(), SubmissionError> {
    if !is_ref_name(git_ref) {
        Err(SubmissionError::InvalidRef(git_ref.to_owned()))
    } else if git_ref.len() > MAX_REF_BYTES {
        Err(SubmissionError::RefTooLong)
    } else if workflow_path.len() > MAX_PATH_BYTES {
        Err(SubmissionError::PathTooLong)
    } else {
        Ok(())
    }
}

/// Checks the name and the size of a secret or a variable. `kind` is used in the error message.
pub fn validate_named_value(kind: &str, name: &str, value: &str) -> Result<(), SubmissionError> {
    let is_allowed =
        |character: char| character.is_ascii_alphanumeric() || matches!(character, '_' | '-');
    if name.is_empty() || !name.chars().all(is_allowed) {
        return Err(SubmissionError::InvalidValueName { kind: kind.into() });
    }
    if value.len() > MAX_VALUE_BYTES {
        return Err(SubmissionError::ValueTooLarge { kind: kind.into(), name: name.into() });
    }
    Ok(())
}

/// Converts `entries` to the `secrets` or `vars` context. Names are converted to upper case, as on
/// GitHub.
pub fn parse_named_values(kind: &str, entries: &[KeyValue]) -> Result<Value, SubmissionError> {
    if entries.len() > MAX_NAMED_VALUES {
        return Err(SubmissionError::TooManyValues { kind: kind.into() });
    }
    entries.iter().try_for_each(|pair| validate_named_value(kind, &pair.key, &pair.value))?;
    Ok(Value::object(entries.iter().map(|pair| (pair.key.to_uppercase(), &pair.value))))
}

pub fn parse_event(text: &str) -> Result<Value, SubmissionError> {
    if text.len() > MAX_EVENT_BYTES {
        return Err(SubmissionError::EventTooLarge);
    }
    match serde_json::from_str(text).map_err(SubmissionError::InvalidEventJson)? {
        InputValue(event @ Value::Object(_)) => Ok(event),
        _ => Err(SubmissionError::EventNotAnObject),
    }
}
