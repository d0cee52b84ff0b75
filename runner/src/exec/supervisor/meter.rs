//! Measures the CPU time and peak memory of a process's descendants.

use std::fs;
use std::time::Duration;

use gridci_proto::Usage;

use crate::sys::ffi::ChildExit;

pub const SAMPLING_INTERVAL: Duration = Duration::from_secs(1);

/// Accumulates the resource usage of a job's processes.
#[derive(Default)]
pub struct UsageMeter {
    cpu_time: Duration,
    peak_memory_bytes: u64,
}

impl UsageMeter {
    /// Adds the usage of a reaped child. This captures the memory peak of a single process, even a
    /// short-lived one.
    pub fn record_exit(&mut self, child_exit: &ChildExit) {
        self.cpu_time += child_exit.cpu_time;
        self.record_memory(child_exit.peak_memory_bytes);
    }

    /// Records a sample of total memory. This captures the combined peak of concurrent processes,
    /// as under `make -j`.
    pub fn record_memory(&mut self, bytes: u64) {
        self.peak_memory_bytes = self.peak_memory_bytes.max(bytes);
    }

    pub fn to_usage(&self) -> Usage {
        Usage {
            cpu_ms: self.cpu_time.as_millis() as u64,
            peak_memory_bytes: self.peak_memory_bytes,
            gpus: Vec::new(),
        }
    }
}

/// Returns the current total resident memory of this process's descendants.
pub fn read_resident_bytes() -> u64 {
    let list_children = |pid: &str| {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let lists = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
        lists.flat_map(|list| list.split_whitespace().map(str::to_owned).collect::<Vec<_>>())
    };
    let (mut pending_pids, mut page_count) = (list_children("self").collect::<Vec<_>>(), 0);
    while let Some(pid) = pending_pids.pop() {
        let statm = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap_or_default();
        page_count += statm.split(' ').nth(1).and_then(|field| field.parse().ok()).unwrap_or(0);
        pending_pids.extend(list_children(&pid));
    }
    page_count * rustix::param::page_size() as u64
}
