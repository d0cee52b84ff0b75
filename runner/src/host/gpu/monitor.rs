//! Checks the health of a job's GPUs before, during and after the job, and samples their usage.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use gridci_common::lock_mutex;
use gridci_proto::{Fault, Gpu, GpuSample, GpuUsage};
use gridci_report::format::{format_duration_ms, format_size};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::health::{DetectedFault, FaultSeverity, HealthSample};
use super::usage_series::UsageSeries;
use super::watcher::Watcher;
use super::{Inventory, Visibility};
use crate::host::config::{Config, HealthConfig};
use crate::host::hook;
use crate::sys::get_tool_env;

const SAMPLING_INTERVAL: Duration = Duration::from_secs(1);
/// Maximum time to wait for the driver to free the GPU memory of exited processes, which it does
/// asynchronously.
const MEMORY_RELEASE_TIMEOUT: Duration = Duration::from_secs(10);

/// The configuration and state that all GPU health checks on a host share.
pub struct HealthChecker {
    config: HealthConfig,
    should_query_driver: bool,
    should_check_idle_memory: bool,
    /// Maps a GPU ID to its number of uncorrected errors in the last sample.
    error_counts: Mutex<HashMap<String, u64>>,
}

impl HealthChecker {
    /// Set `should_check_idle_memory` only if no processes other than jobs are expected to use GPU
    /// memory.
    pub fn new(config: &Config, inventory: &Inventory, should_check_idle_memory: bool) -> Self {
        Self {
            config: config.health.clone(),
            should_query_driver: inventory.is_discovered,
            should_check_idle_memory,
            error_counts: Mutex::default(),
        }
    }
}

/// Monitors the health and usage of a set of GPUs.
pub struct GpuMonitor {
    monitored_gpus: Vec<MonitoredGpu>,
}

/// The monitoring state of one GPU.
struct MonitoredGpu {
    health_checker: Arc<HealthChecker>,
    gpu: Gpu,
    watcher: Option<Watcher>,
    start_time: Instant,
    usage_series: UsageSeries,
    fault: Option<DetectedFault>,
}

/// The result of the health checks.
#[derive(Default)]
pub struct HealthReport {
    pub faults: Vec<Fault>,
    /// Set if a hardware fault may have caused the job to fail. Completes the sentence "the runner
    /// ...".
    pub infrastructure_failure: Option<String>,
}

impl GpuMonitor {
    pub fn new(health_checker: Arc<HealthChecker>, gpus: &[Gpu]) -> Self {
        let to_monitored_gpu = |gpu: &Gpu| MonitoredGpu {
            health_checker: health_checker.clone(),
            gpu: gpu.clone(),
            watcher: None,
            start_time: Instant::now(),
            usage_series: UsageSeries::default(),
            fault: None,
        };
        Self { monitored_gpus: gpus.iter().map(to_monitored_gpu).collect() }
    }

    /// Checks the health of all GPUs. Call it only while no job process uses them.
    pub async fn check_health(&mut self) -> HealthReport {
        join_all(self.monitored_gpus.iter_mut().map(MonitoredGpu::check_health)).await;
        self.build_report()
    }

    /// Samples the GPUs until `stop_token` is cancelled. Returns early with the reason if a GPU
    /// fails, because the job would otherwise hang.
    pub async fn watch_for_faults(&mut self, stop_token: &CancellationToken) -> Option<String> {
        for monitored_gpu in &mut self.monitored_gpus {
            (monitored_gpu.start_time, monitored_gpu.usage_series) =
                (Instant::now(), UsageSeries::default());
        }
        while self.monitored_gpus.iter().any(|monitored_gpu| monitored_gpu.watcher.is_some()) {
            join_all(self.monitored_gpus.iter_mut().map(MonitoredGpu::take_sample)).await;
            if self.monitored_gpus.iter().any(MonitoredGpu::is_faulty) {
                return self.build_report().infrastructure_failure;
            }
            stop_token.run_until_cancelled(tokio::time::sleep(SAMPLING_INTERVAL)).await?;
        }
        None
    }

    /// Marks all GPUs as unusable for the next job, for when a surviving job process may still use
    /// them.
    pub fn mark_faulty(&mut self, reason: &str) {
        self.monitored_gpus.iter_mut().for_each(|monitored_gpu| {
            monitored_gpu.record_fault(FaultSeverity::NextJob, reason.to_owned())
        });
    }

    fn build_report(&self) -> HealthReport {
        let iter_faults = || {
            self.monitored_gpus.iter().filter_map(|monitored_gpu| {
                Some((&monitored_gpu.gpu.id, monitored_gpu.fault.as_ref()?))
            })
        };
        let to_proto_fault = |(id, detected_fault): (&String, &DetectedFault)| Fault {
            gpu: id.clone(),
            reason: detected_fault.reason.clone(),
            drains_host: detected_fault.severity == FaultSeverity::Host,
        };
        let job_fault = iter_faults()
            .find(|(_, detected_fault)| detected_fault.severity != FaultSeverity::NextJob);
        HealthReport {
            faults: iter_faults()
                .filter(|(_, detected_fault)| detected_fault.severity > FaultSeverity::Job)
                .map(to_proto_fault)
                .collect(),
            infrastructure_failure: job_fault.map(|(id, detected_fault)| {
                format!("had a fault of the GPU {id}: {}", detected_fault.reason)
            }),
        }
    }

    pub fn collect_usage(&self) -> Vec<GpuUsage> {
        let sampled_gpus = self
            .monitored_gpus
            .iter()
            .filter(|monitored_gpu| !monitored_gpu.usage_series.samples.is_empty());
        sampled_gpus
            .map(|monitored_gpu| GpuUsage {
                id: monitored_gpu.gpu.id.clone(),
                samples: monitored_gpu.usage_series.samples.clone(),
            })
            .collect()
    }
}

impl MonitoredGpu {
    /// Records a fault, unless one of equal or higher severity is already recorded.
    fn record_fault(&mut self, severity: FaultSeverity, reason: String) {
        if self.fault.as_ref().is_none_or(|previous_fault| previous_fault.severity < severity) {
            self.fault = Some(DetectedFault { severity, reason });
        }
    }

    fn is_faulty(&self) -> bool {
        self.fault
            .as_ref()
            .is_some_and(|detected_fault| detected_fault.severity >= FaultSeverity::Gpu)
    }

    /// Reads a sample from the watcher. If that fails, stops the watcher and returns `None`. Only a
    /// timeout counts as a fault, because a job may have killed the watcher.
    async fn read_sample(&mut self) -> Option<HealthSample> {
        let timeout = self.health_checker.config.timeout;
        match tokio::time::timeout(timeout, self.watcher.as_mut()?.read_sample()).await {
            Ok(Ok(sample)) => return Some(sample),
            Ok(Err(error)) => {
                tracing::warn!("the health check of {} has stopped: {error:#}", self.gpu.id)
            }
            Err(_) => {
                let timeout = format_duration_ms(timeout.as_millis() as i64);
                let reason = format!("its driver did not respond within {timeout}");
                self.record_fault(FaultSeverity::Gpu, reason);
            }
        }
        self.watcher = None;
        None
    }

    /// Takes one sample, records its usage and any fault, and returns the memory in use in MiB.
    async fn take_sample(&mut self) -> Option<u64> {
        let sample = self.read_sample().await?;
        let previous_error_count = sample.uncorrected_errors.and_then(|count| {
            lock_mutex(&self.health_checker.error_counts).insert(self.gpu.id.clone(), count)
        });
        if let Some(DetectedFault { severity, reason }) = sample.detect_fault(previous_error_count)
        {
            self.record_fault(severity, reason);
        }
        let HealthSample { busy_percent, memory_mib, .. } = sample;
        self.usage_series.add_measurement(GpuSample {
            at_ms: self.start_time.elapsed().as_millis() as u64,
            busy_percent,
            memory_mib,
        });
        memory_mib
    }

    async fn check_health(&mut self) {
        if self.health_checker.should_query_driver && !self.is_faulty() {
            let used_mib = self.start_watcher_and_sample().await;
            self.check_idle_memory(used_mib).await;
        }
        if !self.is_faulty() {
            self.run_probe().await;
        }
    }

    /// Like `take_sample`, but starts a watcher if there is none or the previous one has exited.
    async fn start_watcher_and_sample(&mut self) -> Option<u64> {
        let used_mib = self.take_sample().await;
        if self.watcher.is_some() || self.is_faulty() {
            return used_mib;
        }
        self.watcher =
            Watcher::start(&self.gpu).inspect_err(|error| tracing::warn!("{error:#}")).ok();
        self.take_sample().await
    }

    /// Records a fault if the memory in use, initially `used_mib`, stays above the idle limit.
    async fn check_idle_memory(&mut self, mut used_mib: Option<u64>) {
        // An AMD partition reports the memory usage of the entire card.
        let has_per_gpu_memory_usage = self.gpu.is_nvidia() || self.gpu.parent_id.is_none();
        if !self.health_checker.should_check_idle_memory || !has_per_gpu_memory_usage {
            return;
        }
        let HealthConfig { timeout, max_idle_memory, .. } = self.health_checker.config;
        let deadline = Instant::now() + MEMORY_RELEASE_TIMEOUT.min(timeout);
        while let Some(used_bytes) = used_mib.map(|mib| mib.saturating_mul(1 << 20))
            && used_bytes > max_idle_memory
            && !self.is_faulty()
        {
            if Instant::now() >= deadline {
                let size = format_size(used_bytes);
                let reason = format!("{size} of its memory are in use, with no job on it");
                return self.record_fault(FaultSeverity::NextJob, reason);
            }
            tokio::time::sleep(SAMPLING_INTERVAL / 4).await;
            used_mib = self.take_sample().await;
        }
    }

    /// Runs the operator's `health.probe`, if there is one, with only this GPU visible.
    async fn run_probe(&mut self) {
        let HealthConfig { probe: Some(probe), timeout, .. } = &self.health_checker.config else {
            return;
        };
        let mut env = get_tool_env();
        env.retain(|name, _| !Visibility::VARIABLES.contains(&&**name));
        Visibility { leased_gpus: vec![self.gpu.clone()], ..Visibility::default() }
            .apply_to_env(&mut env);
        env.insert("GRIDCI_GPU".into(), self.gpu.id.clone());
        if let Err(error) = hook::run_command(probe, env, *timeout).await {
            self.record_fault(FaultSeverity::Gpu, format!("the health probe {error}"));
        }
    }
}
