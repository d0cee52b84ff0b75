//! The runner's state for one assigned job: its reports, its cancellation and its result.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use gridci_common::lock_mutex;
use gridci_proto::{JobEnd, Report};
use tokio_util::sync::CancellationToken;

use super::outbox::Outbox;
use crate::job::{Cancellation, JobLease, LeaseInfo, LossCause, StopMode, StopReason};
use crate::log::SharedProgress;

/// The lease of one job, from its assignment until the controller has stored its log and result.
pub(super) struct Lease {
    pub info: LeaseInfo,
    pub outbox: Outbox,
    pub progress: SharedProgress,
    cancellation: Cancellation,
    result_state: Mutex<ResultState>,
    /// Cancelled when the job's processes have exited and its log is complete.
    pub execution_finished: CancellationToken,
    /// Cancelled when the runner stops trying to report the job to the controller.
    pub reporting_aborted: CancellationToken,
    is_revoked: AtomicBool,
}

impl Lease {
    pub fn new(info: LeaseInfo, outbox: Outbox) -> Self {
        Self {
            info,
            outbox,
            progress: SharedProgress::default(),
            cancellation: Cancellation::default(),
            result_state: Mutex::default(),
            execution_finished: CancellationToken::new(),
            reporting_aborted: CancellationToken::new(),
            is_revoked: AtomicBool::new(false),
        }
    }

    /// Kills the job and stops reporting it, because the controller has ended the lease.
    pub fn revoke(&self) {
        self.is_revoked.store(true, Ordering::SeqCst);
        self.outbox.close();
        self.stop(StopReason::Revoked, StopMode::Forced);
        self.reporting_aborted.cancel();
    }

    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Ordering::SeqCst)
    }

    /// Marks `job_end` as lost if a loss was recorded.
    pub fn apply_loss(&self, job_end: &mut JobEnd) {
        if let Some(loss) = &lock_mutex(&self.result_state).loss {
            (job_end.is_lost, job_end.reason) = (true, Some(loss.cause.to_string()));
            job_end.requires_exclusive_host = loss.requires_exclusive_host;
        }
    }
}

impl JobLease for Lease {
    fn get_info(&self) -> &LeaseInfo {
        &self.info
    }

    fn get_cancellation(&self) -> &Cancellation {
        &self.cancellation
    }

    fn send_report(&self, report: Report) -> u32 {
        self.outbox.push(report)
    }

    fn wait_until_committed(&self, number: u32) -> BoxFuture<'_, ()> {
        self.outbox.wait_until_committed(number).boxed()
    }

    fn stop(&self, reason: StopReason, mode: StopMode) {
        lock_mutex(&self.result_state).record_stop(reason);
        self.cancellation.stop_token.cancel();
        if mode == StopMode::Forced {
            self.cancellation.kill_token.cancel();
        }
    }

    fn record_loss(&self, cause: LossCause) {
        lock_mutex(&self.result_state).record_loss(cause);
    }

    fn finalize_result(&self) {
        lock_mutex(&self.result_state).is_final = true;
    }

    fn get_stop_reason(&self) -> Option<StopReason> {
        lock_mutex(&self.result_state).stop_reason.clone()
    }
}

/// The events that override the result of a job's steps. For each kind, the first one applies.
#[derive(Default)]
struct ResultState {
    /// True once the job's steps have ended, after which a stop request is not recorded.
    is_final: bool,
    stop_reason: Option<StopReason>,
    /// If set, `stop_reason` is also set, possibly by an earlier cancellation.
    loss: Option<Loss>,
}

struct Loss {
    cause: LossCause,
    /// True if the next attempt needs all GPUs of a host, even if `cause` is an earlier failure.
    requires_exclusive_host: bool,
}

impl ResultState {
    fn record_stop(&mut self, reason: StopReason) {
        match reason {
            _ if self.is_final => {}
            StopReason::Lost(cause) => self.record_loss(cause),
            reason => _ = self.stop_reason.get_or_insert(reason),
        }
    }

    fn record_loss(&mut self, cause: LossCause) {
        self.stop_reason.get_or_insert_with(|| StopReason::Lost(cause.clone()));
        let requires_exclusive_host = cause == LossCause::ExclusiveHostRequired;
        let loss = self.loss.get_or_insert(Loss { cause, requires_exclusive_host });
        loss.requires_exclusive_host |= requires_exclusive_host;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_loss_cause(state: &ResultState) -> Option<&LossCause> {
        state.loss.as_ref().map(|loss| &loss.cause)
    }

    #[test]
    fn first_stop_reason_and_first_loss_apply() {
        let mut state = ResultState::default();
        state.record_stop(StopReason::Requested("cancelled".into()));
        state.record_stop(StopReason::Lost(LossCause::RunnerStopped));
        state.record_stop(StopReason::Lost(LossCause::ExclusiveHostRequired));
        assert_eq!(state.stop_reason, Some(StopReason::Requested("cancelled".into())));
        assert_eq!(get_loss_cause(&state), Some(&LossCause::RunnerStopped));
        assert!(state.loss.unwrap().requires_exclusive_host);
    }

    #[test]
    fn final_result_ignores_stop_but_not_hardware_fault() {
        let mut state = ResultState { is_final: true, ..ResultState::default() };
        state.record_stop(StopReason::Revoked);
        state.record_stop(StopReason::Lost(LossCause::RunnerStopped));
        assert_eq!((&state.stop_reason, get_loss_cause(&state)), (&None, None));

        let fault = LossCause::GpuFailure("had a fault".into());
        state.record_loss(fault.clone());
        assert_eq!(get_loss_cause(&state), Some(&fault));
        assert_eq!(state.stop_reason, Some(StopReason::Lost(fault)));
    }
}
