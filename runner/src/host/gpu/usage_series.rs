//! A time series of one GPU's usage, downsampled to a bounded number of samples.

use gridci_proto::GpuSample;

const MAX_SAMPLES: usize = 240;

/// A usage series that halves its resolution whenever it reaches `MAX_SAMPLES`.
pub struct UsageSeries {
    pub samples: Vec<GpuSample>,
    /// The number of measurements that each sample aggregates. The next two fields accumulate the
    /// measurements of the last sample.
    stride: u32,
    last_sample_count: u32,
    last_sample_busy_sum: u32,
}

impl Default for UsageSeries {
    fn default() -> Self {
        Self { samples: Vec::new(), stride: 1, last_sample_count: 0, last_sample_busy_sum: 0 }
    }
}

impl UsageSeries {
    pub fn add_measurement(&mut self, measurement: GpuSample) {
        if self.last_sample_count == self.stride && self.samples.len() == MAX_SAMPLES {
            let merge_pair = |pair: &[GpuSample]| GpuSample {
                at_ms: pair[1].at_ms,
                busy_percent: pair[0]
                    .busy_percent
                    .zip(pair[1].busy_percent)
                    .map(|(first_percent, second_percent)| (first_percent + second_percent) / 2),
                memory_mib: pair[0].memory_mib.max(pair[1].memory_mib),
            };
            self.samples = self.samples.chunks_exact(2).map(merge_pair).collect();
            self.stride *= 2;
            self.last_sample_count = self.stride;
        }
        if self.samples.is_empty() || self.last_sample_count == self.stride {
            self.samples.push(measurement);
            (self.last_sample_count, self.last_sample_busy_sum) = (0, 0);
        }
        self.last_sample_count += 1;
        self.last_sample_busy_sum += measurement.busy_percent.unwrap_or(0).min(100);
        if let Some(last_sample) = self.samples.last_mut() {
            let busy_percent = measurement
                .busy_percent
                .map(|_| self.last_sample_busy_sum / self.last_sample_count);
            *last_sample = GpuSample {
                busy_percent,
                memory_mib: last_sample.memory_mib.max(measurement.memory_mib),
                ..measurement
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn downsampling_preserves_mean_peak_and_end_time() {
        let mut series = UsageSeries::default();
        for second in 0..21_600 {
            let memory_mib = Some(if second == 777 { 9000 } else { 10 });
            series.add_measurement(GpuSample {
                at_ms: second * 1000,
                busy_percent: Some(second as u32 % 2 * 100),
                memory_mib,
            });
        }
        assert!((MAX_SAMPLES / 2..=MAX_SAMPLES).contains(&series.samples.len()));
        assert!(series.samples.iter().all(|sample| sample.busy_percent == Some(50)));
        assert_eq!(
            series.samples.iter().filter(|sample| sample.memory_mib == Some(9000)).count(),
            1
        );
        assert_eq!(series.samples.last().unwrap().at_ms, 21_599_000);
    }
}
