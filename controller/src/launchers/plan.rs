//! Computes which launches to end and which to start, without I/O or a clock.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use chrono::{DateTime, TimeDelta, Utc};
use gridci_engine::{Demand, LaunchRequirements, LaunchStatus, RunnerStatus};
use gridci_lang::request::Request;
use itertools::Itertools;

use super::backend::ClusterJobState;
use super::state::LauncherState;
use crate::storage::db::launches::Launch;

/// Lifetime of a launch token, measured from the last time that the launch was observed in the
/// cluster's queue.
pub const TOKEN_LIFETIME: TimeDelta = TimeDelta::minutes(10);
/// The token of a queued launch is extended once its remaining lifetime is below this threshold.
const TOKEN_RENEWAL_THRESHOLD: TimeDelta = TimeDelta::minutes(9);
/// Maximum starts per launcher and reconciliation, which keeps each reconciliation short.
const MAX_STARTS_PER_PLAN: usize = 32;

/// The result of one planning pass over all launchers.
#[derive(Default)]
pub struct Plan {
    /// The launches to delete, each with the reason.
    pub ended_launches: Vec<(Launch, String)>,
    /// The names of the launches whose token lifetime is extended.
    pub extended_launches: Vec<String>,
    /// One plan per launcher.
    pub launcher_plans: Vec<LauncherPlan>,
    /// The launcher status for each request, used in the wait reason of its jobs.
    pub statuses: BTreeMap<Request, LaunchStatus>,
}

/// The cluster operations for one launcher.
#[derive(Default)]
pub struct LauncherPlan {
    pub removals: BTreeSet<String>,
    pub starts: Vec<LaunchRequirements>,
    /// The launches whose progress can be observed only by polling the cluster.
    pub watched_launches: BTreeSet<String>,
    /// All launches that remain active.
    active_launches: HashSet<String>,
    /// The launches whose runner has not joined, by requirements key, closest to joining first.
    pending_launches: HashMap<String, Vec<String>>,
}

/// The demand for one set of requirements, and the number of its jobs that have no launch.
struct UnmetDemand<'a> {
    demand: &'a Demand,
    requirements_key: &'a String,
    unmet_count: usize,
}

/// Computes the plan. `launches` must be sorted oldest first, and `demand` in scheduling order.
pub fn compute_plan(
    states: &mut [LauncherState],
    launches: Vec<(Launch, RunnerStatus)>,
    demand: &[Demand],
    now: DateTime<Utc>,
) -> Plan {
    let launcher_plans = states.iter().map(|_| LauncherPlan::default()).collect();
    let mut plan = Plan { launcher_plans, ..Plan::default() };
    let requirements_keys = demand.iter().map(|demand| demand.requirements.to_key()).collect_vec();
    let mut unmet_counts = requirements_keys
        .iter()
        .cloned()
        .zip(demand.iter().map(|demand| demand.job_count))
        .collect();
    plan.evaluate_launches(states, launches, &mut unmet_counts, now);

    let build_unmet_demand = |(demand, requirements_key)| UnmetDemand {
        demand,
        requirements_key,
        unmet_count: unmet_counts[requirements_key],
    };
    let mut unmet_demands =
        demand.iter().zip(&requirements_keys).map(build_unmet_demand).collect_vec();
    for (state, launcher_plan) in states.iter().zip(&mut plan.launcher_plans) {
        launcher_plan.removals.extend(
            state
                .iter_active_jobs()
                .filter(|name| !launcher_plan.active_launches.contains(*name))
                .cloned(),
        );
        for (request, status) in launcher_plan.plan_starts(state, &mut unmet_demands, now) {
            match plan.statuses.get_mut(request) {
                Some(combined_status) if combined_status.message.contains(&status.message) => {}
                Some(combined_status) => {
                    combined_status.message += &format!("; {}", status.message)
                }
                None => drop(plan.statuses.insert(request.clone(), status)),
            }
        }
    }
    let requirements_keys = requirements_keys.iter().collect();
    states.iter_mut().zip(&plan.launcher_plans).for_each(|(state, launcher_plan)| {
        state.finish_reconciliation(&requirements_keys, &launcher_plan.active_launches)
    });
    plan
}

impl Plan {
    /// Ends the launches that have finished or are no longer needed, and subtracts the pending ones
    /// from `unmet_counts`.
    fn evaluate_launches(
        &mut self,
        states: &mut [LauncherState],
        mut launches: Vec<(Launch, RunnerStatus)>,
        unmet_counts: &mut HashMap<String, usize>,
        now: DateTime<Utc>,
    ) {
        // Sorts started launches first, so that they are the last to be cancelled.
        launches.sort_by_cached_key(|(launch, _)| {
            states
                .iter()
                .all(|state| state.get_job_state(&launch.name) != Some(ClusterJobState::Starting))
        });
        for (launch, runner_status) in launches {
            let mut launchers = states.iter_mut().zip(&mut self.launcher_plans);
            let Some((state, launcher_plan)) =
                launchers.find(|(state, _)| state.settings.name == launch.launcher)
            else {
                self.ended_launches
                    .extend((!runner_status.has_job).then(|| (launch, "has no launcher".into())));
                continue;
            };
            let name = launch.name.clone();
            let unmet_count = unmet_counts
                .get_mut(&launch.requirements_key)
                .filter(|unmet_count| **unmet_count > 0);
            let surplus_reason =
                (!launch.has_joined && unmet_count.is_none()).then(|| "was not needed".into());
            if let Some(reason) =
                state.evaluate_launch(&launch, runner_status, now).or(surplus_reason)
            {
                launcher_plan.removals.extend((!state.has_ended(&name)).then_some(name));
                self.ended_launches.push((launch, reason));
                continue;
            }
            if let Some(unmet_count) = unmet_count.filter(|_| !launch.has_joined) {
                *unmet_count -= 1;
                let should_renew = launch.token_expires_at < Some(now + TOKEN_RENEWAL_THRESHOLD);
                self.extended_launches
                    .extend((should_renew && state.is_queued_now(&name)).then(|| name.clone()));
                launcher_plan
                    .pending_launches
                    .entry(launch.requirements_key)
                    .or_default()
                    .push(name.clone());
            }
            launcher_plan.watched_launches.extend(
                (!(runner_status.has_job && runner_status.is_connected)).then(|| name.clone()),
            );
            launcher_plan.active_launches.insert(name);
        }
    }
}

impl LauncherPlan {
    /// Distributes the launcher's free capacity evenly over `unmet_demands`. Returns a status for
    /// each request.
    fn plan_starts<'a>(
        &mut self,
        state: &LauncherState,
        unmet_demands: &mut [UnmetDemand<'a>],
        now: DateTime<Utc>,
    ) -> Vec<(&'a Request, LaunchStatus)> {
        let get_pending_launches = |requirements_key| {
            self.pending_launches.get(requirements_key).map_or(&[][..], Vec::as_slice)
        };
        let eligible_demands = unmet_demands
            .iter_mut()
            .filter(|unmet_demand| state.should_serve(unmet_demand.demand, now));
        let mut eligible_demands = eligible_demands
            .map(|unmet_demand| {
                (get_pending_launches(unmet_demand.requirements_key).len(), unmet_demand)
            })
            .collect_vec();
        let capacity = state.settings.max.saturating_sub(self.active_launches.len());
        for _ in 0..capacity.min(MAX_STARTS_PER_PLAN) {
            let candidates = eligible_demands.iter_mut().filter(|(pending_count, unmet_demand)| {
                unmet_demand.unmet_count > 0
                    && state.can_start(unmet_demand.requirements_key, *pending_count, now)
            });
            let Some((pending_count, unmet_demand)) =
                candidates.min_by_key(|(pending_count, _)| *pending_count)
            else {
                break;
            };
            (*pending_count, unmet_demand.unmet_count) =
                (*pending_count + 1, unmet_demand.unmet_count - 1);
            self.starts.push(unmet_demand.demand.requirements.clone());
        }
        let build_status = |(pending_count, unmet_demand): (usize, &mut UnmetDemand<'a>)| {
            let failure = state.explain_failure(unmet_demand.requirements_key, now);
            let is_failing = failure.is_some();
            let message = match failure {
                _ if pending_count == 0 && unmet_demand.unmet_count == 0 => return None,
                Some(failure) => failure,
                None if pending_count > 0 || self.starts.len() < capacity => state
                    .explain_progress(get_pending_launches(unmet_demand.requirements_key).first()),
                None => format!(
                    "waiting for the launcher {}, which is at its limit of {}",
                    state.settings.name, state.settings.max
                ),
            };
            Some((&unmet_demand.demand.requirements.request, LaunchStatus { message, is_failing }))
        };
        eligible_demands.into_iter().filter_map(build_status).collect()
    }
}
