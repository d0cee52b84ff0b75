//! Applies a step's condition and timeout, and the job's cancellation, to a running step.

use gridci_lang::Condition;
use gridci_lang::expr::Scope;
use gridci_proto::Conclusion;
use tokio::time::Instant;

use super::Cancellation;
use super::contexts::Frame;
use super::failure::StepFailure;
use crate::steps::{ActiveStep, StepError, StepResult};

/// A step together with the settings that determine whether and for how long it runs.
pub(super) struct GuardedStep<'a> {
    pub step: &'a ActiveStep,
    pub frame: &'a Frame,
    pub condition: &'a Condition,
    pub deadline: Option<Instant>,
}

impl GuardedStep<'_> {
    pub fn has_timed_out(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Returns true if the step's condition is true even after the job has been cancelled.
    pub fn should_ignore_cancellation(&self) -> bool {
        let scope = Scope { status: self.frame.get_status(true), ..self.step.scope.clone() };
        self.condition.evaluate(&scope) == Ok(true)
    }

    /// Cancels the step's `stop_token` at the deadline, or when the job is cancelled. Never
    /// returns.
    pub async fn enforce_limits<T>(&self, cancellation: &Cancellation) -> T {
        let job_cancellation = async {
            cancellation.stop_token.cancelled().await;
            if self.should_ignore_cancellation() {
                std::future::pending().await
            }
        };
        match self.deadline {
            Some(deadline) => drop(tokio::time::timeout_at(deadline, job_cancellation).await),
            None => job_cancellation.await,
        }
        self.step.stop_token.cancel();
        std::future::pending().await
    }

    /// Returns the outcome of the step after it has ended, and the failure to log, if any.
    pub fn determine_outcome(
        &self,
        result: &StepResult,
        error: Option<StepError>,
    ) -> (Conclusion, Option<StepFailure>) {
        if self.has_timed_out() {
            return (Conclusion::Failure, self.step.is_top_level().then_some(StepFailure::Timeout));
        }
        if self.step.stop_token.is_cancelled() {
            return (Conclusion::Cancelled, None);
        }
        let exit_failure = result.exit_code.filter(|&code| code != 0).map(StepFailure::ExitCode);
        match error.map(StepFailure::Error).or(exit_failure) {
            None if !result.has_failed => (Conclusion::Success, None),
            failure => (Conclusion::Failure, failure),
        }
    }
}
