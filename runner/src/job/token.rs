//! Requests a job's `GITHUB_TOKEN`, which expires after an hour and is therefore renewed between
//! steps.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gridci_git::Remote;
use gridci_lang::workflow::StepKind;
use gridci_proto::TOKEN_RENEWAL_THRESHOLD;
use tokio_util::sync::CancellationToken;

use super::contexts::Contexts;
use super::plan::JobPlan;
use crate::steps::JobState;
use crate::steps::builtins::is_built_in;

/// The timeout for a token request of a job that needs a token and has no usable one.
const REQUIRED_TOKEN_TIMEOUT: Duration = Duration::from_secs(300);
/// The timeout for any other token request.
const OPTIONAL_TOKEN_TIMEOUT: Duration = Duration::from_secs(2);
/// A token with a shorter remaining lifetime is considered unusable.
const MIN_USABLE_LIFETIME: Duration = Duration::from_secs(120);
/// The minimum time from a failed request to the next optional one.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// Determines when a token is requested, and for how long the job waits for it.
#[derive(Default)]
struct RenewalSchedule {
    is_enabled: bool,
    /// True if a step can read the token, in which case the job waits for a usable token.
    is_required: bool,
    expires_at: Option<Instant>,
    failed_at: Option<Instant>,
    /// True if a request with [`REQUIRED_TOKEN_TIMEOUT`] has failed and no request has succeeded
    /// since.
    has_required_request_failed: bool,
}

impl RenewalSchedule {
    /// Returns the timeout for a token request at `now`, or `None` if no request is due.
    fn get_request_timeout(&self, now: Instant) -> Option<Duration> {
        let lifetime =
            self.expires_at.map_or(Duration::ZERO, |expires_at| expires_at.duration_since(now));
        if self.is_required && !self.has_required_request_failed && lifetime < MIN_USABLE_LIFETIME {
            return Some(REQUIRED_TOKEN_TIMEOUT);
        }
        let can_retry = self.failed_at.is_none_or(|failed_at| now >= failed_at + RETRY_INTERVAL);
        (self.is_enabled && lifetime <= TOKEN_RENEWAL_THRESHOLD && can_retry)
            .then_some(OPTIONAL_TOKEN_TIMEOUT)
    }

    fn record_success(&mut self, lifetime: Duration) {
        self.expires_at = Instant::now().checked_add(lifetime);
        (self.failed_at, self.has_required_request_failed) = (None, false);
    }

    fn record_failure(&mut self, request_timeout: Duration) {
        self.failed_at = Some(Instant::now());
        // A job waits for `REQUIRED_TOKEN_TIMEOUT` at most once per outage.
        self.has_required_request_failed |= request_timeout == REQUIRED_TOKEN_TIMEOUT;
    }
}

/// Requests tokens from the controller, and installs them in a job's contexts and state.
pub(super) struct TokenRenewer<'a> {
    plan: &'a JobPlan<'a>,
    /// Aborts a request when cancelled.
    kill_token: &'a CancellationToken,
    schedule: RenewalSchedule,
}

impl<'a> TokenRenewer<'a> {
    pub fn new(plan: &'a JobPlan<'a>, kill_token: &'a CancellationToken) -> Self {
        Self { plan, kill_token, schedule: RenewalSchedule::default() }
    }

    /// Requests the job's initial token. No token is requested if the job cannot use one.
    pub async fn request_initial_token(
        &mut self,
        contexts: &mut Contexts,
        state: &mut JobState<'_>,
    ) -> Result<()> {
        let plan = self.plan;
        let Some(offer) = &plan.secrets.token_offer else { return Ok(()) };
        let iter_actions = || {
            plan.definition.steps.iter().filter_map(|step| match &step.kind {
                StepKind::Uses { action, .. } => Some(action),
                StepKind::Run { .. } => None,
            })
        };
        let is_referenced = plan.references_token(offer);
        self.schedule.is_required = is_referenced || !iter_actions().all(is_built_in);
        self.schedule.is_enabled = is_referenced || iter_actions().next().is_some();
        contexts.set_token("", &plan.secrets);
        let Some(timeout) = self.schedule.get_request_timeout(Instant::now()) else {
            return Ok(());
        };
        match self.fetch_token(timeout, contexts, state).await {
            Err(error) if is_referenced => {
                return Err(error.context("the job cannot get its GITHUB_TOKEN"));
            }
            Err(error) => state
                .console
                .log_warning(format!("the job starts without a GITHUB_TOKEN: {error:#}")),
            Ok(missing_permissions) if missing_permissions.is_empty() => {}
            Ok(missing_permissions) => state.console.log_line(format!(
                "GITHUB_TOKEN lacks the permissions that the App does not have: {}",
                missing_permissions.join(", ")
            )),
        }
        Ok(())
    }

    /// Requests a new token if one is due.
    pub async fn renew_token(&mut self, contexts: &mut Contexts, state: &mut JobState<'_>) {
        if let Some(timeout) = self.schedule.get_request_timeout(Instant::now())
            && let Err(error) = self.fetch_token(timeout, contexts, state).await
        {
            state.console.log_line(format!("GITHUB_TOKEN was not renewed: {error:#}"));
        }
    }

    /// Requests a token within `timeout` and installs it. Returns the requested permissions that
    /// the token lacks.
    async fn fetch_token(
        &mut self,
        timeout: Duration,
        contexts: &mut Contexts,
        state: &mut JobState<'_>,
    ) -> Result<Vec<String>> {
        let request = tokio::time::timeout(timeout, state.client.renew_github_token());
        let response = self.kill_token.run_until_cancelled(request).await.and_then(Result::ok);
        let grant = response
            .context("GitHub or the controller is unreachable")
            .and_then(|result| Ok(result?))
            .inspect_err(|_| self.schedule.record_failure(timeout))?;
        self.schedule.record_success(Duration::from_millis(grant.lifetime_ms));
        if grant.token != state.token.get_value() {
            let remote = Remote::new(
                &contexts.get_github_property("server_url").to_string(),
                &contexts.get_github_property("repository").to_string(),
                &grant.token,
            )?;
            let encoded_token =
                remote.credential.iter().filter_map(|(_, header)| header.rsplit(' ').next());
            state.console.add_masks(encoded_token.chain([&*grant.token]));
            contexts.set_token(&grant.token, &self.plan.secrets);
            state.token.set_value(grant.token);
            state.token.rewrite_credential_files(&remote, &state.workspace)?;
        }
        Ok(grant.missing_permissions)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_timeout_applies_once_and_only_to_unusable_token() {
        let (now, minute) = (Instant::now(), Duration::from_secs(60));
        let mut schedule = RenewalSchedule {
            is_enabled: true,
            is_required: true,
            expires_at: Some(now + 60 * minute),
            ..RenewalSchedule::default()
        };
        let get_timeouts = |schedule: &RenewalSchedule| {
            [0, 10, 11, 59].map(|minutes| schedule.get_request_timeout(now + minutes * minute))
        };
        let (short_timeout, long_timeout) =
            (Some(OPTIONAL_TOKEN_TIMEOUT), Some(REQUIRED_TOKEN_TIMEOUT));
        assert_eq!(get_timeouts(&schedule), [None, short_timeout, short_timeout, long_timeout]);

        schedule.failed_at = Some(now + 10 * minute);
        assert_eq!(get_timeouts(&schedule), [None, None, short_timeout, long_timeout]);

        schedule.has_required_request_failed = true;
        assert_eq!(get_timeouts(&schedule), [None, None, short_timeout, short_timeout]);
    }
}
