//! The lifecycle around a job's steps: GPU allocation and health checks, the job timeout, and the
//! final report.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use gridci_proto::{Assignment, Conclusion, JobEnd, Usage, decode_duration};
use tokio_util::sync::CancellationToken;

use super::execution::{JobResult, execute_job};
use super::failure::{FailedStep, JobFailure};
use super::findings::{DiagnosisInput, add_findings};
use super::resources::JobResources;
use super::{JobHost, JobLease, LossCause, StopMode, StopReason};
use crate::host::gpu::HealthReport;
use crate::log::Console;

/// Runs the job in `assignment` and returns its final report. All processes of the job have exited
/// when this returns.
pub async fn run_job(
    host: Arc<JobHost>,
    lease: Arc<dyn JobLease>,
    assignment: Assignment,
    console: Console,
) -> JobEnd {
    let (mut job_end, mut diagnosis_input) = (JobEnd::default(), DiagnosisInput::default());
    let timeouts = enforce_timeouts(&*lease, assignment.timeout_ms, assignment.cancel_timeout_ms);
    let result = tokio::select! {
        result = run_with_gpus(&host, &*lease, assignment, &console, &mut job_end, &mut diagnosis_input) => result,
        never = timeouts => never,
    };
    let failure = match result {
        Ok(failed_step) => failed_step.map(JobFailure::Step),
        Err(error) => {
            console.log_error(format!("{error:#}"));
            Some(JobFailure::Other(error))
        }
    };
    let stop_reason = lease.get_stop_reason();
    console.flush().await;
    let failure = console.get_write_error().map(JobFailure::Log).or(failure);
    let (conclusion, reason) = match (stop_reason, failure) {
        (Some(reason), _) => {
            console.log_line(format!("##[error]{reason}"));
            diagnosis_input.has_timed_out = matches!(reason, StopReason::Timeout(_));
            (Conclusion::Cancelled, Some(reason.to_string()))
        }
        (None, Some(failure)) => {
            diagnosis_input.has_timed_out = failure.is_timeout();
            (Conclusion::Failure, Some(console.mask(&failure.to_string())))
        }
        (None, None) => (Conclusion::Success, None),
    };
    job_end.set_conclusion(conclusion);
    job_end.reason = reason;
    if job_end.finished_at == 0 {
        job_end.finished_at = lease.get_info().clock.now_ms();
    }
    add_findings(&mut job_end, diagnosis_input, &console);
    job_end
}

/// Cancels the job after `timeout_ms`, and kills it `cancel_timeout_ms` after any cancellation.
/// Never returns.
async fn enforce_timeouts<T>(lease: &dyn JobLease, timeout_ms: u64, cancel_timeout_ms: u64) -> T {
    let cancellation = lease.get_cancellation();
    let timer = tokio::time::sleep(Duration::from_millis(timeout_ms));
    if cancellation.stop_token.run_until_cancelled(timer).await.is_some() {
        lease.stop(StopReason::Timeout(decode_duration(timeout_ms as i64)), StopMode::Graceful);
    }
    tokio::time::sleep(Duration::from_millis(cancel_timeout_ms)).await;
    cancellation.kill_token.cancel();
    std::future::pending().await
}

/// Allocates the job's GPUs and executes it. Populates `job_end` and `diagnosis_input` as the job
/// progresses, and returns the first failed step, if any.
async fn run_with_gpus(
    host: &JobHost,
    lease: &dyn JobLease,
    assignment: Assignment,
    console: &Console,
    job_end: &mut JobEnd,
    diagnosis_input: &mut DiagnosisInput,
) -> Result<Option<FailedStep>> {
    let clock = &lease.get_info().clock;
    let request = host.gpus.allocate(&assignment.gpus, assignment.shares_gpus, console);
    let Some(result) = lease.get_cancellation().stop_token.run_until_cancelled(request).await
    else {
        return Ok(None);
    };
    let allocation =
        result.inspect_err(|error| lease.stop_as_lost(LossCause::GpuFailure(error.to_string())))?;
    let mut monitor = host.gpus.create_monitor(&allocation);
    job_end.started_at = Some(clock.now_ms());
    job_end.faults = monitor.check_health().await.faults;
    if let Some(fault) = job_end.faults.first() {
        let (gpu, reason) = (fault.gpu.clone(), fault.reason.clone());
        lease.stop_as_lost(LossCause::UnhealthyGpu { gpu, reason });
        return Ok(None);
    }

    let resources =
        JobResources::acquire(host, lease.get_info(), &assignment, allocation, console).await?;
    let execution_finished = CancellationToken::new();
    let execution = async {
        let _finish_guard = execution_finished.drop_guard_ref();
        execute_job(host, lease, assignment, &resources, console).await
    };
    let fault_monitor = async {
        if let Some(failure) = monitor.watch_for_faults(&execution_finished).await {
            lease.stop_as_lost(LossCause::GpuFailure(failure));
        }
    };
    let (job_result, ()) = tokio::join!(execution, fault_monitor);

    if job_result.as_ref().is_ok_and(|job_result| job_result.cleanup.has_unkillable_process) {
        monitor.mark_faulty(
            "a process of its last job cannot be killed, and may be stuck in the driver",
        );
    }
    let gpu_usage = monitor.collect_usage();
    let HealthReport { faults, infrastructure_failure } = monitor.check_health().await;
    for fault in &faults {
        console.log_warning(format!("the GPU {} is quarantined: {}", fault.gpu, fault.reason));
    }
    // Record the finish time while the GPUs are still locked, so that the intervals of two jobs on
    // one GPU never overlap.
    (job_end.faults, job_end.finished_at) = (faults, clock.now_ms());
    resources.release(&host.workspaces).await;

    let JobResult { outputs, first_failure, diagnosis_input: job_diagnosis_input, cleanup } =
        job_result?;
    *diagnosis_input = job_diagnosis_input;
    job_end.usage = Some(Usage { gpus: gpu_usage, ..cleanup.usage });
    if let Some(failure) = infrastructure_failure
        && (first_failure.is_some() || lease.get_stop_reason().is_some())
    {
        lease.record_loss(LossCause::GpuFailure(failure));
    }
    job_end.outputs_json = outputs?.to_json();
    Ok(first_failure)
}
