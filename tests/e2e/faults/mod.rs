//! Fault injection tests: real processes on an isolated network are killed and partitioned at
//! random.

mod chaos;
mod clients;
mod corruption;
mod deployment;
mod network;
mod partition;
mod workload;

use chaos::ChaosConfig;
use deployment::{Deployment, Storage};

#[test]
fn short_chaos_run_loses_no_data() {
    let Some(deployment) = Deployment::start(Storage::Local, 2, "lease-timeout: 3s") else {
        return;
    };
    ChaosConfig { min_jobs: 50, min_kills: 6, max_partition_s: 3, is_controller_only: false }
        .run_test(deployment);
}

const LONG_CHAOS_CONFIG: ChaosConfig =
    ChaosConfig { min_jobs: 1000, min_kills: 100, max_partition_s: 45, is_controller_only: false };

#[test]
#[ignore = "takes minutes"]
fn long_chaos_run_loses_no_data() {
    let Some(deployment) = Deployment::start(Storage::Local, 4, "lease-timeout: 5s") else {
        return;
    };
    LONG_CHAOS_CONFIG.run_test(deployment);
}

#[test]
#[ignore = "takes minutes"]
fn controller_kills_never_run_job_twice() {
    let Some(deployment) = Deployment::start(Storage::Local, 4, "") else { return };
    ChaosConfig { is_controller_only: true, ..LONG_CHAOS_CONFIG }.run_test(deployment);
}

#[test]
#[ignore = "takes minutes"]
fn long_chaos_run_with_standby_controller_loses_no_data() {
    let Some(deployment) = Deployment::start(Storage::Shared, 4, "lease-timeout: 5s") else {
        return;
    };
    LONG_CHAOS_CONFIG.run_test(deployment);
}

#[test]
#[ignore = "takes minutes"]
fn controller_kills_with_standby_never_run_job_twice() {
    let Some(deployment) = Deployment::start(Storage::Shared, 4, "") else { return };
    ChaosConfig { is_controller_only: true, ..LONG_CHAOS_CONFIG }.run_test(deployment);
}
