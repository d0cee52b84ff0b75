//! Suggests `needs-cell` settings for the tuning file that would shorten a workflow's runs.

use chrono::TimeDelta;
use gridci_lang::pairing::{self, Pairing};
use gridci_lang::{Bundle, plan};
use gridci_report::format::format_duration;
use itertools::Itertools;

use super::{Scenario, SimulationError};

/// A suggested `needs-cell` configuration and its simulated effect on the wall time.
pub struct TuningSuggestion {
    /// YAML to add to `.github/gridci.yml`.
    pub yaml: String,
    /// Set by [`simulate_effect`](Self::simulate_effect).
    pub simulated_effect: Option<SimulatedEffect>,
    pairings: Vec<Pairing>,
}

/// The simulated wall time without and with a suggestion.
pub struct SimulatedEffect {
    pub wall_time_before: TimeDelta,
    pub wall_time_after: TimeDelta,
    /// The size of the simulated fleet, such as `4 + 2`.
    pub machine_counts: String,
}

impl TuningSuggestion {
    /// Returns `None` if there is no pairing to suggest.
    pub fn new(bundle: &Bundle, event: &str) -> Option<Self> {
        let pairings = pairing::suggest_pairings(bundle, &plan::build_static_scope(bundle, event));
        if pairings.is_empty() {
            return None;
        }
        Some(Self { yaml: pairing::to_yaml(bundle, &pairings), simulated_effect: None, pairings })
    }

    /// Simulates `scenario` without and with the suggestion. On error, `self` is unchanged.
    pub fn simulate_effect(&mut self, mut scenario: Scenario) -> Result<(), SimulationError> {
        let wall_time_before = scenario.simulate()?.makespan;
        scenario.pairings.clone_from(&self.pairings);
        let wall_time_after = scenario.simulate()?.makespan;
        let machine_counts = scenario.fleet.iter().map(|(_, count)| count).join(" + ");
        self.simulated_effect =
            Some(SimulatedEffect { wall_time_before, wall_time_after, machine_counts });
        Ok(())
    }

    pub fn format_message(&self) -> String {
        let effect = match &self.simulated_effect {
            Some(SimulatedEffect {
                wall_time_before: before,
                wall_time_after: after,
                machine_counts,
            }) if after < before => format!(
                " On {machine_counts} machines that saves {}: {} instead of {}.",
                format_duration(*before - *after),
                format_duration(*after),
                format_duration(*before)
            ),
            Some(SimulatedEffect { machine_counts, .. }) => format!(
                " On {machine_counts} machines results are available earlier, but the wall time does not decrease."
            ),
            None => String::new(),
        };
        format!(
            "The artifact names show that each cell depends on only some cells of the preceding \
             job. With these lines in .github/gridci.yml it waits only for those.{effect}"
        )
    }
}
