//! Resource usage of the process, under the standard Prometheus metric names.

use std::fs;
use std::path::Path;

use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use rustix::param::{clock_ticks_per_second, page_size};
use rustix::process::{Resource, getrlimit};

pub fn register_metrics(registry: &mut Registry) {
    let stat = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    // Fields are numbered as in proc(5). Field 2 is the program name, which may contain spaces.
    let parse_field = |number: usize| -> Option<u64> {
        stat.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse().ok()
    };
    if let Some((user_ticks, system_ticks)) = parse_field(14).zip(parse_field(15)) {
        let seconds = (user_ticks + system_ticks) as f64 / clock_ticks_per_second() as f64;
        registry.register("process_cpu_seconds", "CPU time", ConstCounter::new(seconds));
    }
    let descriptor_count = fs::read_dir("/proc/self/fd").map(|entries| entries.count() as u64);
    let gauges = [
        (
            "process_resident_memory_bytes",
            "Resident memory size",
            parse_field(24).map(|pages| pages * page_size() as u64),
        ),
        ("process_threads", "Threads", parse_field(20)),
        ("process_open_fds", "Open file descriptors", descriptor_count.ok()),
        ("process_max_fds", "Maximum open file descriptors", getrlimit(Resource::Nofile).current),
    ];
    register_available_gauges(registry, gauges);
}

pub fn register_disk_metrics(registry: &mut Registry, directory: &Path) {
    let disk_stats = rustix::fs::statvfs(directory).ok();
    let (free_bytes, total_bytes) = disk_stats
        .map(|disk_stats| {
            (disk_stats.f_bavail * disk_stats.f_frsize, disk_stats.f_blocks * disk_stats.f_frsize)
        })
        .unzip();
    let gauges = [
        ("data_free_bytes", "Free space on the data directory's disk", free_bytes),
        ("data_size_bytes", "The size of the data directory's disk", total_bytes),
    ];
    register_available_gauges(registry, gauges);
}

fn register_available_gauges<const N: usize>(
    registry: &mut Registry,
    gauges: [(&str, &str, Option<u64>); N],
) {
    for (name, help, value) in gauges {
        value.inspect(|&value| registry.register(name, help, ConstGauge::new(value as f64)));
    }
}
