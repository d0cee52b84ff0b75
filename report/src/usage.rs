//! Aggregates the GPU samples of a job's resource usage.

use chrono::TimeDelta;
use gridci_proto::{Usage, decode_duration};

pub trait UsageExt {
    /// Returns the GPU utilization in percent, averaged over time and over the job's GPUs.
    fn compute_gpu_utilization(&self) -> Option<u64>;

    /// Returns the time during which utilization was below 5%, summed over the job's GPUs.
    fn compute_gpu_idle_time(&self) -> TimeDelta;

    /// Returns the highest memory usage of any single GPU, in bytes.
    fn find_peak_gpu_memory(&self) -> Option<u64>;
}

impl UsageExt for Usage {
    fn compute_gpu_utilization(&self) -> Option<u64> {
        let spans = self.gpus.iter().flat_map(|gpu| gpu.samples.windows(2));
        let weighted_spans = spans.filter_map(|pair| {
            let span = pair[1].at_ms.saturating_sub(pair[0].at_ms) as f64;
            Some((f64::from(pair[1].busy_percent?) * span, span))
        });
        let (sum, total_ms) =
            weighted_spans.fold((0.0, 0.0), |totals, term| (totals.0 + term.0, totals.1 + term.1));
        (total_ms > 0.0).then(|| (sum / total_ms).round() as u64)
    }

    fn compute_gpu_idle_time(&self) -> TimeDelta {
        let idle_spans = self
            .gpus
            .iter()
            .flat_map(|gpu| gpu.samples.windows(2))
            .filter(|pair| pair[1].busy_percent.is_some_and(|utilization| utilization < 5));
        let durations_ms = idle_spans.map(|pair| pair[1].at_ms.saturating_sub(pair[0].at_ms));
        decode_duration(durations_ms.fold(0, i64::saturating_add_unsigned))
    }

    fn find_peak_gpu_memory(&self) -> Option<u64> {
        let samples = self.gpus.iter().flat_map(|gpu| &gpu.samples);
        samples.filter_map(|sample| sample.memory_mib).max().map(|mib| mib.saturating_mul(1 << 20))
    }
}
