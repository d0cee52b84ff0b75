//! `timeout-minutes` and `cancel-timeout-minutes`, which GitHub truncates to whole minutes.

use std::time::Duration;

use crate::diagnostic::{Problem, Problems};
use crate::expr::Scope;
use crate::template::Template;

/// GitHub's limit for a job on a self-hosted runner.
pub const MAX_TIMEOUT: Duration = Duration::from_hours(5 * 24);

#[derive(Clone, Debug)]
pub struct Timeout {
    key: &'static str,
    pub(super) minutes: Template,
    /// The timeout that applies if the value is missing or less than 1.
    default_minutes: Option<u64>,
}

pub struct EvaluatedTimeout {
    pub duration: Option<Duration>,
    /// Set if `duration` differs from the value in the workflow.
    pub warning: Option<String>,
}

impl Timeout {
    /// Reads `key` of `node`, and adds a warning if a literal value is truncated, clamped or
    /// ignored.
    pub(super) fn read(
        node: &Template,
        key: &'static str,
        default_minutes: Option<u64>,
        problems: &mut Problems,
    ) -> Self {
        let timeout = Self { key, minutes: node.get_or_absent(key), default_minutes };
        if timeout.minutes.is_literal()
            && let Ok(EvaluatedTimeout { warning: Some(warning), .. }) =
                timeout.evaluate(&Scope::default())
        {
            problems.add_warning(timeout.minutes.position, warning);
        }
        timeout
    }

    pub fn evaluate(&self, scope: &Scope) -> Result<EvaluatedTimeout, Problem> {
        let value = self.minutes.evaluate(scope)?;
        let whole_minutes = (value.to_number() as u64).min(MAX_TIMEOUT.as_secs() / 60);
        let minutes = Some(whole_minutes).filter(|minutes| *minutes > 0).or(self.default_minutes);
        let effect = match minutes {
            _ if value.is_null() => None,
            None => Some("no timeout, because GitHub ignores a value below 1".into()),
            Some(default) if whole_minutes == 0 => {
                Some(format!("the default of {default}, because GitHub ignores a value below 1"))
            }
            Some(minutes) if value.to_number() >= (minutes + 1) as f64 => {
                Some(format!("{minutes}, which is the maximum"))
            }
            Some(minutes) => (value.to_number() != minutes as f64)
                .then(|| format!("{minutes}, because GitHub truncates it to whole minutes")),
        };
        Ok(EvaluatedTimeout {
            duration: minutes.map(Duration::from_mins),
            warning: effect.map(|effect| format!("{}: {value} means {effect}", self.key)),
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::expr::Scope;
    use crate::{Bundle, Lookup};

    #[test]
    fn timeouts_are_truncated_to_whole_minutes_with_warning() {
        for (value, job_minutes, step_minutes, expected_warning) in [
            ("30", 30, Some(30), None),
            ("0.5", 360, None, Some("timeout-minutes: 0.5 means the default of 360")),
            ("-1", 360, None, Some("timeout-minutes: -1 means no timeout")),
            ("1.9", 1, Some(1), Some("timeout-minutes: 1.9 means 1, because")),
            ("9000", 7200, Some(7200), Some("9000 means 7200, which is the maximum")),
        ] {
            let key = format!("timeout-minutes: {value}");
            let source =
                format!("on: push\njobs: {{a: {{runs-on: x, {key}, steps: [{{run: x, {key}}}]}}}}");
            let bundle = Bundle::load("ci.yml", &source, &mut |_| Lookup::Skipped);
            let job = bundle.get_root_file().workflow.jobs[0].as_steps().unwrap();
            let minutes = [&job.timeout, &job.steps[0].timeout].map(|timeout| {
                Some(timeout.evaluate(&Scope::default()).unwrap().duration?.as_secs() / 60)
            });
            assert_eq!(minutes, [Some(job_minutes), step_minutes], "{value}");
            let warnings =
                Vec::from_iter(bundle.diagnostics.iter().map(|diagnostic| &*diagnostic.message));
            assert!(bundle.is_valid());
            assert_eq!(warnings.len(), 2 * usize::from(expected_warning.is_some()), "{value}");
            assert!(
                warnings.concat().contains(expected_warning.unwrap_or_default()),
                "{warnings:?}"
            );
        }
    }
}
