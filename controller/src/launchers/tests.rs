//! Tests launch planning over multiple reconciliations against a fake cluster.

use chrono::{DateTime, TimeDelta, Utc};
use gridci_engine::{Demand, LaunchRequirements, RunnerStatus};

use super::backend::{ClusterJobState, ClusterJobStatus, ClusterJobStatuses};
use super::error::BackendError;
use super::plan::{Plan, TOKEN_LIFETIME, compute_plan};
use super::settings::tests::{create_settings, parse_request};
use super::state::LauncherState;
use crate::storage::db::launches::Launch;

const MILLISECOND: TimeDelta = TimeDelta::milliseconds(1);
const SECOND: TimeDelta = TimeDelta::seconds(1);
const BUSY_STATUS: RunnerStatus = RunnerStatus { is_connected: true, has_job: true };

#[derive(Default)]
struct LauncherFixture {
    states: Vec<LauncherState>,
    launches: Vec<(Launch, RunnerStatus)>,
    cluster: ClusterJobStatuses,
    demand: Vec<Demand>,
    started_count: usize,
    now: DateTime<Utc>,
}

impl LauncherFixture {
    /// Each of `launchers` is `(name, max_runners, labels)`, and each of `demand` is `(labels,
    /// job_count)`.
    fn new(launchers: &[(&str, usize, &str)], demand: &[(&str, usize)]) -> Self {
        let create_state =
            |&(name, max, labels)| LauncherState::new(create_settings(name, max, labels));
        let demand = demand.iter().map(|&(labels, job_count)| Demand {
            requirements: LaunchRequirements {
                request: parse_request(labels),
                duration: MILLISECOND,
            },
            job_count,
            hosts_busy_since: None,
        });
        Self {
            states: launchers.iter().map(create_state).collect(),
            demand: demand.collect(),
            ..Self::default()
        }
    }

    /// Advances the clock by `delay` and runs one reconciliation. Launches are named
    /// `LAUNCHER1`, `LAUNCHER2` and so on.
    fn reconcile_after_delay(&mut self, delay: TimeDelta) -> Plan {
        self.now += delay;
        for state in &mut self.states {
            let mut listing = self.cluster.clone();
            listing.retain(|name, _| name.starts_with(&state.settings.name));
            state.record_listing(Ok(listing));
        }
        let plan = compute_plan(&mut self.states, self.launches.clone(), &self.demand, self.now);
        let token_expires_at = Some(self.now + TOKEN_LIFETIME);
        self.launches.retain(|(launch, _)| {
            plan.ended_launches.iter().all(|(ended_launch, _)| ended_launch.name != launch.name)
        });
        for (launch, _) in self
            .launches
            .iter_mut()
            .filter(|(launch, _)| plan.extended_launches.contains(&launch.name))
        {
            launch.token_expires_at = token_expires_at;
        }
        for (index, launcher_plan) in plan.launcher_plans.iter().enumerate() {
            self.cluster.retain(|name, _| !launcher_plan.removals.contains(name));
            for requirements in &launcher_plan.starts {
                self.started_count += 1;
                let launcher = self.states[index].settings.name.clone();
                let name = format!("{launcher}{}", self.started_count);
                self.set_job_state(&name, ClusterJobState::Queued);
                let launch = Launch {
                    name,
                    launcher,
                    requirements_key: requirements.to_key(),
                    created_at: self.now,
                    token_expires_at,
                    ..Launch::default()
                };
                self.launches.push((launch, RunnerStatus::default()));
            }
        }
        plan
    }

    fn set_job_state(&mut self, name: &str, state: ClusterJobState) {
        self.cluster
            .insert(name.into(), ClusterJobStatus { state, detail: format!("is {state:?}") });
    }

    fn join_runner(&mut self, index: usize, mismatch_reason: Option<&str>) {
        let (launch, runner_status) = &mut self.launches[index];
        (launch.has_joined, launch.mismatch_reason) = (true, mismatch_reason.map(Into::into));
        if mismatch_reason.is_none() {
            (*runner_status, self.demand[0].job_count) =
                (BUSY_STATUS, self.demand[0].job_count - 1);
        }
    }

    fn list_launch_names(&self) -> Vec<&str> {
        self.launches.iter().map(|(launch, _)| launch.name.as_str()).collect()
    }
}

#[test]
fn capacity_is_shared_evenly_and_overflows_to_next_launcher() {
    let launchers = [("a", 3, "gpus=8"), ("b", 9, "gpus=1")];
    let mut fixture =
        LauncherFixture::new(&launchers, &[("gpus=1", 4), ("gpus=8", 2), ("other", 1)]);

    let first_plan = fixture.reconcile_after_delay(TimeDelta::zero());

    let get_gpu_counts = |index: usize| {
        Vec::from_iter(
            first_plan.launcher_plans[index]
                .starts
                .iter()
                .map(|requirements| requirements.request.gpus),
        )
    };
    assert_eq!((get_gpu_counts(0), get_gpu_counts(1)), (vec![1, 8, 1], vec![1, 1]));
    assert!(!first_plan.statuses.contains_key(&parse_request("other")));
    fixture.reconcile_after_delay(SECOND);
    assert_eq!(fixture.started_count, 5);
}

#[test]
fn surplus_launches_are_cancelled_newest_first_and_started_last() {
    let mut fixture = LauncherFixture::new(&[("a", 9, "")], &[("", 4)]);
    fixture.reconcile_after_delay(TimeDelta::zero());
    fixture.set_job_state("a4", ClusterJobState::Starting);
    fixture.demand[0].job_count = 2;

    fixture.reconcile_after_delay(SECOND);

    assert_eq!((fixture.list_launch_names(), fixture.cluster.len()), (vec!["a1", "a4"], 2));
}

#[test]
fn launcher_waits_for_burst_delay_while_host_is_busy() {
    let mut fixture = LauncherFixture::new(&[("a", 9, "")], &[("", 1)]);
    fixture.demand[0].hosts_busy_since = Some(fixture.now);
    assert!(
        fixture.reconcile_after_delay(SECOND * 59).statuses.is_empty()
            && fixture.started_count == 0
    );
    assert!(
        !fixture.reconcile_after_delay(SECOND).statuses.is_empty() && fixture.started_count == 1
    );
}

#[test]
fn mismatched_runners_back_off_exponentially_until_success() {
    let mut fixture = LauncherFixture::new(&[("a", 9, "gpus=1")], &[("gpus=1", 5)]);
    let mut statuses = Default::default();
    for _ in 0..3600 {
        (0..fixture.launches.len())
            .for_each(|index| fixture.join_runner(index, Some("lacks gpus=1")));
        statuses = fixture.reconcile_after_delay(SECOND).statuses;
    }
    // Five initial launches, then single retries after 5 s, 10 s and so on, capped at one every ten
    // minutes.
    assert_eq!(fixture.started_count, 5 + 7 + 4);
    let expected = "the launcher a has failed, and pauses for 10m 0s: its runner lacks gpus=1";
    let status = &statuses[&parse_request("gpus=1")];
    assert_eq!((status.message.as_str(), status.is_failing), (expected, true));

    fixture.reconcile_after_delay(SECOND * 600);
    fixture.join_runner(0, None);
    fixture.reconcile_after_delay(SECOND);
    assert_eq!(fixture.launches.len(), 5);
}

#[test]
fn token_expires_ten_minutes_after_launch_leaves_queue() {
    let mut fixture = LauncherFixture::new(&[("a", 1, "")], &[("", 1)]);
    (0..100).for_each(|_| drop(fixture.reconcile_after_delay(SECOND * 60 + MILLISECOND)));
    assert!(
        fixture.list_launch_names() == ["a1"]
            && fixture.launches[0].0.token_expires_at > Some(fixture.now)
    );

    fixture.set_job_state("a1", ClusterJobState::Starting);
    assert!(fixture.reconcile_after_delay(TOKEN_LIFETIME - MILLISECOND).ended_launches.is_empty());
    assert_eq!(
        fixture.reconcile_after_delay(MILLISECOND).ended_launches[0].1,
        "did not connect before its token expired, and is Starting"
    );
    assert!(fixture.cluster.is_empty());
}

#[test]
fn unconfirmed_launch_is_kept_if_listed_and_orphan_job_is_removed() {
    let mut fixture = LauncherFixture::new(&[("a", 9, "")], &[("", 2)]);
    fixture.reconcile_after_delay(TimeDelta::zero());
    for (launch, _) in &fixture.launches {
        fixture.states[0].record_failed_start(
            &launch.name,
            &launch.requirements_key,
            "no reply",
            fixture.now,
        );
    }
    fixture.cluster.remove("a2");
    fixture.set_job_state("a-orphan", ClusterJobState::Starting);
    fixture.set_job_state("a-finished", ClusterJobState::Ended);

    let plan = fixture.reconcile_after_delay(SECOND);

    assert_eq!(fixture.list_launch_names(), ["a1"]);
    assert_eq!(Vec::from_iter(&plan.launcher_plans[0].removals), ["a-orphan"]);
    assert!(plan.statuses[&parse_request("")].message.ends_with("no reply"));
}

#[test]
fn busy_runner_expires_only_if_disconnected_and_cluster_job_ended() {
    let mut fixture = LauncherFixture::new(&[("a", 1, "")], &[("", 2)]);
    fixture.reconcile_after_delay(TimeDelta::zero());
    fixture.join_runner(0, None);
    let plan = fixture.reconcile_after_delay(TOKEN_LIFETIME * 100);
    assert!(plan.launcher_plans[0].watched_launches.is_empty());
    let status = &plan.statuses[&parse_request("")];
    assert!(status.message.ends_with("limit of 1") && !status.is_failing);

    fixture.launches[0].1.is_connected = false;
    fixture.reconcile_after_delay(TOKEN_LIFETIME);
    fixture.states[0].record_listing(Err(BackendError::CommandTimeout { program: "squeue" }));
    assert!(
        compute_plan(&mut fixture.states, fixture.launches.clone(), &[], fixture.now)
            .ended_launches
            .is_empty()
    );
    assert_eq!(fixture.list_launch_names(), ["a1"]);

    fixture.set_job_state("a1", ClusterJobState::Ended);
    fixture.reconcile_after_delay(SECOND);
    assert_eq!(fixture.list_launch_names(), ["a2"]);
}
