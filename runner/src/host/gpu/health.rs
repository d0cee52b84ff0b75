//! GPU health samples, and their classification into faults.

use serde::{Deserialize, Serialize};

/// The state of one GPU at one point in time, as its driver reports it.
#[derive(Default, Serialize, Deserialize)]
pub struct HealthSample {
    /// The failure that the driver reports, if any.
    pub failure: Option<String>,
    pub is_host_restart_required: bool,
    /// The Xid errors since the previous sample.
    pub xids: Vec<u64>,
    /// The number of uncorrected ECC or RAS errors since the driver was loaded.
    pub uncorrected_errors: Option<u64>,
    pub busy_percent: Option<u32>,
    pub memory_mib: Option<u64>,
}

/// The scope of a fault, in ascending order of severity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultSeverity {
    /// The fault may have failed the current job, but the GPU remains usable.
    Job,
    /// The current job was not affected, but the GPU is unusable for the next job.
    NextJob,
    Gpu,
    Host,
}

/// A fault that a health check detected.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DetectedFault {
    pub severity: FaultSeverity,
    pub reason: String,
}

const CONTAINED_MEMORY_ERROR: u64 = 94;

/// Classifies `xid` by the immediate action that NVIDIA's Xid catalogue lists. Returns `None` for
/// application errors and informational events.
fn classify_xid(xid: u64) -> Option<DetectedFault> {
    let (severity, description) = match xid {
        CONTAINED_MEMORY_ERROR => (FaultSeverity::Job, "a contained memory error"),
        79 => (FaultSeverity::Host, "it has fallen off the bus"),
        48 => (FaultSeverity::Gpu, "a double-bit memory error"),
        54 => (FaultSeverity::Gpu, "auxiliary power is not connected"),
        64 => (FaultSeverity::Gpu, "a bad row of its memory could not be remapped"),
        95 => (FaultSeverity::Gpu, "an uncontained memory error"),
        74 | 144..=150 => (FaultSeverity::Gpu, "an NVLink error"),
        // Xid 109 is excluded: NVIDIA's sources disagree on it, and a non-terminating kernel can
        // cause it.
        46 | 62 | 110 | 119 | 120 | 136 | 140 | 143 | 155 | 156 | 158 => {
            (FaultSeverity::Gpu, "it needs a reset")
        }
        _ => return None,
    };
    Some(DetectedFault { severity, reason: format!("Xid {xid}: {description}") })
}

impl HealthSample {
    /// Returns the most severe fault in this sample. `previous_error_count` is the number of
    /// uncorrected errors in the previous sample.
    pub fn detect_fault(&self, previous_error_count: Option<u64>) -> Option<DetectedFault> {
        let severity =
            if self.is_host_restart_required { FaultSeverity::Host } else { FaultSeverity::Gpu };
        let failure = self.failure.clone().map(|reason| DetectedFault { severity, reason });
        let new_error_count = self
            .uncorrected_errors
            .zip(previous_error_count)
            .map_or(0, |(current_count, previous_count)| {
                current_count.saturating_sub(previous_count)
            });
        let memory_fault = (new_error_count > 0 && !self.xids.contains(&CONTAINED_MEMORY_ERROR))
            .then(|| DetectedFault {
                severity: FaultSeverity::Gpu,
                reason: format!(
                    "its count of uncorrected ECC or RAS errors increased by {new_error_count}"
                ),
            });
        memory_fault
            .into_iter()
            .chain(failure)
            .chain(self.xids.iter().copied().filter_map(classify_xid))
            .max_by_key(|fault| fault.severity)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_hardware_errors_are_classified_as_faults() {
        let classify_sample = |xids: &[u64], error_count| {
            let sample = HealthSample {
                xids: xids.to_vec(),
                uncorrected_errors: Some(error_count),
                ..HealthSample::default()
            };
            sample.detect_fault(Some(5)).map(|fault| fault.severity)
        };
        assert_eq!(classify_sample(&[13, 31, 43, 45, 63, 109], 5), None);
        assert_eq!(classify_sample(&[], 0), None, "a driver reload resets the error count");
        assert_eq!(classify_sample(&[], 6), Some(FaultSeverity::Gpu));
        assert_eq!(classify_sample(&[94], 6), Some(FaultSeverity::Job));
        assert_eq!(classify_sample(&[94, 48], 6), Some(FaultSeverity::Gpu));
        assert_eq!(classify_sample(&[79, 48], 5), Some(FaultSeverity::Host));
    }
}
