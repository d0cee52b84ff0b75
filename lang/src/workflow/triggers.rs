//! The triggers in a workflow's `on` key.

use std::collections::BTreeMap;

use super::filter::Filter;
use super::{CallInterface, EventAttributes, Inputs, Mismatch};
use crate::diagnostic::{Problems, Suggestion, sanitize_text};
use crate::template::Template;

const EVENT_NAMES: &str = "branch_protection_rule check_run check_suite create delete deployment \
    deployment_status discussion discussion_comment dynamic fork gollum image_version \
    interactive_component issue_comment issues label member merge_group milestone page_build \
    project project_card project_column public pull_request pull_request_comment \
    pull_request_review pull_request_review_comment pull_request_target push registry_package \
    release repository_dispatch schedule status watch workflow_call workflow_dispatch workflow_run";

const FILTER_KEYS: &str = "types branches branches-ignore tags tags-ignore paths paths-ignore";

#[derive(Debug, Default)]
pub struct Triggers {
    filters: BTreeMap<String, Filter>,
    pub schedules: Vec<Schedule>,
    dispatch_inputs: Inputs,
    /// Set if the workflow is reusable (`workflow_call`).
    pub call_interface: Option<CallInterface>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Schedule {
    pub cron: String,
    /// An IANA time zone name; `None` means UTC.
    pub timezone: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("unknown event '{}'{suggestion}", sanitize_text(.name))]
pub struct UnknownEventError {
    name: String,
    suggestion: Suggestion,
}

impl Triggers {
    pub(super) fn read(on_node: &Template, problems: &mut Problems) -> Self {
        let empty_settings = Template::absent();
        let listed_events = on_node
            .items()
            .iter()
            .filter_map(|item| Some((item.as_str()?, item.position, &empty_settings)));
        let mut triggers = Self::default();
        for (event, position, settings) in listed_events.chain(on_node.entries()) {
            if let Err(error) = Self::check_event_name(event) {
                problems.add_error(position, error);
                continue;
            }
            match event {
                "workflow_dispatch" => triggers.dispatch_inputs = Inputs::read(settings),
                "workflow_call" => triggers.call_interface = Some(CallInterface::read(settings)),
                "schedule" => {
                    settings.items().iter().for_each(|entry| check_cron(entry, problems));
                    let parse_schedule = |entry: &Template| {
                        Some(Schedule {
                            cron: entry.get_string("cron")?,
                            timezone: entry.get_string("timezone"),
                        })
                    };
                    triggers.schedules =
                        settings.items().iter().filter_map(parse_schedule).collect();
                }
                _ => {}
            }
            check_filters(event, settings, problems);
            triggers.filters.insert(event.to_owned(), Filter::read(event, settings));
        }
        triggers
    }

    /// Returns `Ok` if the event triggers this workflow, or else the reason that it does not.
    pub fn match_event(&self, attributes: &EventAttributes) -> Result<(), Mismatch> {
        self.filters.get(attributes.event).ok_or(Mismatch::Event)?.match_event(attributes)
    }

    /// Returns true if [`match_event`](Self::match_event) needs the changed files of `event`, which
    /// are expensive to compute.
    pub fn has_path_filter(&self, event: &str) -> bool {
        self.filters.get(event).is_some_and(Filter::has_paths)
    }

    /// Returns true if there are no triggers, as in a file whose `on` cannot be parsed.
    pub fn is_empty(&self) -> bool {
        self.filters.is_empty()
    }

    /// Returns the input names of `workflow_dispatch`, or `None` if the workflow lacks that
    /// trigger.
    pub fn list_dispatch_input_names(&self) -> Option<Vec<String>> {
        self.filters
            .contains_key("workflow_dispatch")
            .then(|| self.dispatch_inputs.iter().map(|input| input.name.clone()).collect())
    }

    /// Returns the inputs of `event`, or `None` for an event type without inputs.
    pub fn get_inputs(&self, event: &str) -> Option<&Inputs> {
        match event {
            "workflow_dispatch" => Some(&self.dispatch_inputs),
            "workflow_call" => self.call_interface.as_ref().map(|call| &call.inputs),
            _ => None,
        }
    }

    pub fn check_event_name(name: &str) -> Result<(), UnknownEventError> {
        if EVENT_NAMES.split_whitespace().any(|event| event == name) {
            return Ok(());
        }
        let suggestion = Suggestion::new(name, EVENT_NAMES.split_whitespace());
        Err(UnknownEventError { name: name.to_owned(), suggestion })
    }
}

fn check_filters(event: &str, settings: &Template, problems: &mut Problems) {
    let allowed_keys = match event {
        "push" => "branches branches-ignore tags tags-ignore paths paths-ignore",
        "pull_request" | "pull_request_target" => {
            "types branches branches-ignore paths paths-ignore"
        }
        "merge_group" => "types branches branches-ignore",
        "workflow_run" => "types workflows branches branches-ignore",
        "image_version" => "types names versions",
        "workflow_dispatch" => "inputs",
        "workflow_call" => "inputs secrets outputs",
        _ => "types",
    };
    for (key, position, _) in settings.entries() {
        if !allowed_keys.split(' ').any(|allowed_key| allowed_key == key) {
            let suggestion = Suggestion::new(key, allowed_keys.split(' '));
            // Only warn: existing workflows set `branches` on arbitrary events, and GitHub accepts
            // that.
            if FILTER_KEYS.split_whitespace().any(|filter| filter == key) {
                problems
                    .add_warning(position, format!("'{key}' has no effect on {event}{suggestion}"));
            } else {
                problems.add_error(
                    position,
                    format!("unexpected key '{}'{suggestion}", sanitize_text(key)),
                );
            }
        } else if let Some(allowlist_key) = key.strip_suffix("-ignore")
            && settings.get(allowlist_key).is_some()
        {
            let message = format!(
                "GitHub does not start a run if an event has both '{allowlist_key}' and '{key}'"
            );
            problems.add_warning(position, message);
        }
    }
}

fn check_cron(entry: &Template, problems: &mut Problems) {
    const FIELDS: [(u32, u32, &str); 5] = [
        (0, 59, ""),
        (0, 23, ""),
        (1, 31, ""),
        (1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
        (0, 6, "sun mon tue wed thu fri sat"),
    ];
    let Some((cron, text)) = entry.get("cron").and_then(|cron| Some((cron, cron.as_str()?))) else {
        return;
    };
    let is_valid = |(field, (min_value, max_value, names)): (&str, (u32, u32, &str))| {
        let parse_value = |text: &str| {
            let name_match = names
                .split_whitespace()
                .zip(min_value..)
                .find(|(name, _)| name.eq_ignore_ascii_case(text));
            name_match
                .map(|(_, number)| number)
                .or(text.parse().ok())
                .filter(|value| (min_value..=max_value).contains(value))
        };
        field.split(',').all(|part| {
            let (range, step) = part.split_once('/').unwrap_or((part, "1"));
            let (range_start, range_end) = range.split_once('-').unwrap_or((range, range));
            let is_range = range == "*"
                || parse_value(range_start)
                    .zip(parse_value(range_end))
                    .is_some_and(|(range_start, range_end)| range_start <= range_end);
            is_range && step.parse::<u32>().is_ok_and(|step| step > 0)
        })
    };
    if text.split_whitespace().count() != FIELDS.len()
        || !text.split_whitespace().zip(FIELDS).all(is_valid)
    {
        let message =
            "invalid cron; expected minute 0-59, hour 0-23, day 1-31, month 1-12 and weekday 0-6";
        problems.add_error(cron.position, message);
    }
}
