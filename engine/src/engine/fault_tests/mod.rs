//! Deterministic fault injection tests: the real engine, fake runners that follow the protocol, and
//! injected process and network faults. A failure prints its seed, which reproduces it.

mod connection;
mod controller;
mod invariants;
mod runner;
mod simulation;
mod workflows;

use std::ops::Range;
use std::panic::catch_unwind;
use std::thread;

use invariants::EventCounts;
use simulation::{FaultMode, FaultSimulation};

fn run_simulation(seed: u64, faults: FaultMode) -> EventCounts {
    catch_unwind(|| FaultSimulation::new(seed, faults).run())
        .unwrap_or_else(|_| panic!("seed {seed} fails with {faults:?}"))
}

#[expect(clippy::disallowed_methods, reason = "each simulation is single-threaded")]
fn run_simulations(seeds: Range<u64>, faults: FaultMode) -> EventCounts {
    let thread_count = thread::available_parallelism().map_or(1, usize::from);
    let select_seeds = |thread_index| seeds.clone().skip(thread_index).step_by(thread_count);
    let run_shard = &|thread_index| {
        Vec::from_iter(select_seeds(thread_index).flat_map(|seed| run_simulation(seed, faults)))
    };
    let shard_counts = thread::scope(|scope| {
        let threads = Vec::from_iter(
            (0..thread_count).map(|thread_index| scope.spawn(move || run_shard(thread_index))),
        );
        Vec::from_iter(threads.into_iter().flat_map(|thread| thread.join().unwrap()))
    });
    let mut total_counts = EventCounts::new();
    for (event_name, count) in shard_counts {
        *total_counts.entry(event_name).or_default() += count;
    }
    println!("{total_counts:#?}");
    total_counts
}

/// Asserts that every expected fault and outcome occurred, so that the simulation cannot pass
/// vacuously.
fn assert_all_events_occurred(event_counts: &EventCounts) {
    let expected_events = [
        "crash before a commit",
        "crash after a commit",
        "lost message",
        "duplicate message",
        "late message",
        "power failure",
        "resent assignment",
        "expired lease",
        "rejected report",
        "secret step",
        "lost after a secret step",
        "success after a loss",
        "cancelled job",
        "lease of GPUs",
    ];
    for event_name in expected_events {
        assert!(event_counts.contains_key(event_name), "no seed produced the event: {event_name}");
    }
}

#[test]
fn every_job_has_one_result_under_all_faults() {
    assert_all_events_occurred(&run_simulations(0..150, FaultMode::All));
}

#[test]
#[ignore = "takes minutes"]
fn every_job_has_one_result_in_ten_thousand_seeds() {
    assert_all_events_occurred(&run_simulations(0..10_000, FaultMode::All));
}

#[test]
fn controller_crashes_neither_lose_nor_duplicate_jobs() {
    let event_counts = run_simulations(0..50, FaultMode::ControllerOnly);
    assert!(event_counts.contains_key("resent assignment"));
    assert_eq!(
        (event_counts.get("lost attempt"), event_counts.get("duplicate attempt")),
        (None, None)
    );
}

#[test]
fn simulation_is_deterministic_per_seed() {
    (0..5).for_each(|seed| {
        assert_eq!(run_simulation(seed, FaultMode::All), run_simulation(seed, FaultMode::All))
    });
}
