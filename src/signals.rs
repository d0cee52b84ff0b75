//! Termination signals, for the commands that have to clean up before they exit.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Maximum time that the process waits for blocked output after a signal.
pub const OUTPUT_GRACE_PERIOD: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("interrupted by signal {}", .0.as_raw_value())]
pub struct Interrupted(pub SignalKind);

pub struct Signals {
    listeners: Vec<(SignalKind, Signal)>,
    last_signal: Option<SignalKind>,
}

impl Signals {
    /// Listens for SIGINT and SIGTERM, and for SIGHUP and SIGQUIT unless they are ignored, as under `nohup`.
    pub fn listen() -> Result<Self> {
        let ignored_mask = read_ignored_mask().unwrap_or(0);
        let optional_signals = [SignalKind::hangup(), SignalKind::quit()]
            .into_iter()
            .filter(|kind| ignored_mask & (1 << (kind.as_raw_value() - 1)) == 0);
        let kinds =
            [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(optional_signals);
        let listeners = kinds.map(|kind| Ok((kind, signal(kind)?))).collect::<Result<_>>()?;
        Ok(Self { listeners, last_signal: None })
    }

    pub async fn wait_for_next(&mut self) -> SignalKind {
        let receivers = self.listeners.iter_mut().map(|(_, listener)| Box::pin(listener.recv()));
        let (_, index, _) = select_all(receivers).await;
        *self.last_signal.insert(self.listeners[index].0)
    }

    /// Waits for a signal. Returns immediately if one was already received.
    async fn wait_for_first(&mut self) -> SignalKind {
        match self.last_signal {
            Some(kind) => kind,
            None => self.wait_for_next().await,
        }
    }

    /// Runs `future`, and drops it if a signal arrives, so that its temporary files are removed.
    pub async fn run_until_signal<T>(
        &mut self,
        future: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        tokio::select! {
            biased;
            kind = self.wait_for_first() => Err(Interrupted(kind).into()),
            result = future => result,
        }
    }

    /// Runs `print` on another thread, because writing to a full pipe blocks. Returns `None` if it is
    /// still blocked [`OUTPUT_GRACE_PERIOD`] after a signal.
    pub async fn run_print_task<T: Send + 'static>(
        &mut self,
        print_task: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let timeout = async {
            self.wait_for_first().await;
            tokio::time::sleep(OUTPUT_GRACE_PERIOD).await;
        };
        tokio::select! {
            result = tokio::task::spawn_blocking(print_task) => result.ok(),
            () = timeout => None,
        }
    }
}

/// Returns the mask of ignored signals, in which bit N - 1 is set if this process ignores signal N.
fn read_ignored_mask() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    u64::from_str_radix(mask.trim(), 16).ok()
}
