//! Renders an `Attribution` as a sentence.

use std::fmt;

use itertools::Itertools;

use super::{Attribution, Condition, RUNNER_AXIS, Term};

const MAX_DISPLAYED_VALUES: usize = 6;

impl fmt::Display for Attribution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::EveryCell => f.write_str("fails in every cell"),
            Self::NoCellPassed => f.write_str("no cell passed, so there is none to compare with"),
            Self::NoCondition => {
                f.write_str("no condition separates these cells from those that passed")
            }
            Self::Conditional(conditions) => {
                write!(f, "fails only {}", conditions.iter().format(", or only "))?;
                if conditions.len() > 1 {
                    f.write_str(" (the evidence fits several conditions)")?;
                }
                Ok(())
            }
        }
    }
}

/// Formats as `with compiler=clang and cuda=12.4 on gpu-host-3`.
impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (runner_terms, matrix_terms): (Vec<_>, Vec<_>) =
            self.0.iter().partition(|term| term.axis == RUNNER_AXIS);
        let parts = [("with", matrix_terms), ("on", runner_terms)]
            .into_iter()
            .filter(|(_, terms)| !terms.is_empty());
        let mut parts = parts
            .map(|(preposition, terms)| format!("{preposition} {}", terms.iter().format(" and ")));
        f.write_str(&parts.join(" "))
    }
}

/// Formats as `compiler=clang`, `python in {3.12, 3.13}`, or a list of runner names.
impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let omitted_count = self.values.len().saturating_sub(MAX_DISPLAYED_VALUES);
        let omitted_label = (omitted_count > 0).then(|| format!("{omitted_count} more"));
        let mut values = self.values.iter().take(MAX_DISPLAYED_VALUES).chain(&omitted_label);
        match self.values.as_slice() {
            _ if self.axis == RUNNER_AXIS => f.write_str(&values.join(" or ")),
            [value] => write!(f, "{}={value}", self.axis),
            _ => write!(f, "{} in {{{}}}", self.axis, values.join(", ")),
        }
    }
}
