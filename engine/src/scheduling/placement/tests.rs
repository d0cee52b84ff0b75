//! Tests placement on fake fleets.

use gridci_proto::{CellKey, CellNumber, Gpu, Hardware, RunnerId};
use itertools::Itertools;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

/// Returns eight GPUs in two fully linked groups of four: the even ids and the odd ids.
fn create_eight_gpus() -> Vec<Gpu> {
    let create_linked_gpu = |number: usize| Gpu {
        links: (0..8)
            .filter(|peer| peer % 2 == number % 2 && *peer != number)
            .map(|peer| peer.to_string())
            .collect(),
        ..create_gpu(&number.to_string(), "sm_90", "12.8")
    };
    (0..8).map(create_linked_gpu).collect()
}

fn create_gpu(id: &str, arch: &str, cuda: &str) -> Gpu {
    let vendor = if arch.starts_with("sm") { Gpu::NVIDIA } else { Gpu::AMD };
    let (arch, cuda) = (Some(arch.into()), Some(cuda.into()));
    Gpu {
        vendor: vendor.into(),
        id: id.into(),
        arch,
        cuda,
        memory_mib: Some(16_384),
        ..Gpu::default()
    }
}

impl Placement {
    pub fn is_idle(&self) -> bool {
        self.get_oldest_queued_cell().is_none()
            && self.shares.is_empty()
            && self.preferences.is_empty()
    }
}

#[derive(Default)]
struct FakeFleet {
    placement: Placement,
    cells: BTreeMap<u32, Cell>,
    submitted_count: u32,
}

impl FakeFleet {
    fn with_runner(mut self, name: &str, slots: u32, labels: &[&str], gpus: Vec<Gpu>) -> Self {
        let hardware =
            Some(Hardware { gpus, cpus: 16, memory_bytes: 64_000_000_000, ..Hardware::default() });
        let labels = labels.iter().map(|label| label.to_string()).collect();
        self.placement.connect_runner(&Hello {
            runner_id: name.into(),
            name: name.into(),
            slots,
            labels,
            hardware,
            ..Hello::default()
        });
        self
    }

    fn submit_job(&mut self, labels: &str) -> u32 {
        self.submitted_count += 1;
        let state = CellState {
            labels: labels.split_whitespace().map(str::to_owned).collect(),
            ..CellState::default()
        };
        let cell = Cell { phase: Phase::Queued, state, ..Cell::default() };
        self.placement
            .enqueue_cell(CellKey { run: RunId(1), cell: CellNumber(self.submitted_count) }, &cell);
        self.cells.insert(self.submitted_count, cell);
        self.place_jobs();
        self.submitted_count
    }

    fn finish_job(&mut self, job: u32) {
        self.placement.release_cell(
            CellKey { run: RunId(1), cell: CellNumber(job) },
            &self.cells.remove(&job).unwrap(),
        );
        self.place_jobs();
    }

    fn place_jobs(&mut self) {
        while let Some((key, allocation)) = self.placement.place_next_cell(DateTime::UNIX_EPOCH) {
            let cell = self.cells.get_mut(&key.cell.0).unwrap();
            (cell.phase, cell.state.runner_id, cell.state.gpus) =
                (Phase::Running, Some(allocation.runner_id), allocation.gpus);
        }
    }

    fn list_running_jobs(&self) -> Vec<u32> {
        self.cells
            .iter()
            .filter(|(_, cell)| cell.phase == Phase::Running)
            .map(|(job, _)| *job)
            .collect()
    }

    /// Submits a job and returns its runner and GPUs, its wait reason, or the unmet requirements of
    /// the nearest runner.
    fn submit_and_describe(&mut self, labels: &str) -> String {
        let job = self.submit_job(labels);
        let state = &self.cells[&job].state;
        if let Some(RunnerId(runner)) = &state.runner_id {
            return [runner].into_iter().chain(&state.gpus).join(" ");
        }
        let wait = explain_wait(&self.placement, state);
        if wait.kind != WaitKind::Unservable {
            return wait.to_string();
        }
        let runners = self.placement.runners.values();
        let (runner, requirements) =
            explain::find_nearest_runner(runners, &state.build_request()).unwrap();
        let description = format!("{}, lacks {}", runner.name, requirements.join(", "));
        assert!(wait.to_string().ends_with(&format!("the nearest, {description}")), "{wait}");
        description
    }
}

#[test]
fn placement_prefers_linked_gpus_and_keeps_one_group_free() {
    let mut fleet = FakeFleet::default().with_runner("host", 8, &[], create_eight_gpus());
    let outcomes =
        ["gpus=1", "gpus=2", "gpus=1", "gpus=4"].map(|request| fleet.submit_and_describe(request));
    assert_eq!(outcomes, ["host 0", "host 2 4", "host 6", "host 1 3 5 7"]);
}

#[test]
fn small_jobs_pack_one_host_and_cpu_jobs_avoid_gpu_hosts() {
    let mut fleet = FakeFleet::default()
        .with_runner("a", 8, &[], create_eight_gpus())
        .with_runner("b", 8, &[], create_eight_gpus())
        .with_runner("cpu", 1, &[], vec![]);
    let outcomes =
        ["gpus=1", "gpus=1", "", "gpus=8"].map(|request| fleet.submit_and_describe(request));
    assert_eq!(outcomes, ["a 0", "a 2", "cpu", "b 0 1 2 3 4 5 6 7"]);
}

#[test]
fn large_job_blocks_later_gpu_jobs_but_not_cpu_jobs() {
    let mut fleet = FakeFleet::default().with_runner("host", 16, &[], create_eight_gpus());
    let (small_job, large_job) = (fleet.submit_job("gpus=1"), fleet.submit_job("gpus=8"));
    assert!(fleet.submit_and_describe("gpus=1").starts_with("waiting for an earlier, larger job"));
    let cpu_job = fleet.submit_job("");
    fleet.finish_job(small_job);
    assert_eq!(fleet.list_running_jobs(), [large_job, cpu_job]);
}

#[test]
fn cpu_jobs_on_full_host_do_not_block_gpu_jobs() {
    let mut fleet = FakeFleet::default().with_runner("host", 2, &[], create_eight_gpus());
    let jobs = ["cpus=8", "cpus=8", "cpus=8", "gpus=4 cpus=4", "gpus=4 cpus=4"]
        .map(|request| fleet.submit_job(request));
    assert_eq!(fleet.list_running_jobs(), [jobs[0], jobs[1], jobs[3], jobs[4]]);
}

#[test]
fn unservable_job_reports_unmet_requirement_of_closest_runner() {
    let create_mig_instance =
        |id| Gpu { parent_id: Some("card".into()), ..create_gpu(id, "sm_80", "12.4") };
    let cases = [
        (
            vec![create_gpu("v", "sm_70", "13.0")],
            "cuda=13.0",
            "cuda=13.0 (it requires sm_75 or later, and its GPUs are sm_70)",
        ),
        (create_eight_gpus(), "cuda=13", "cuda=13 (its driver supports up to CUDA 12.8)"),
        (create_eight_gpus(), "cuda=12.9", "cuda=12.9 (its driver supports up to CUDA 12.8)"),
        (create_eight_gpus(), "rocm=6.4", "rocm=6.4 (its GPUs are nvidia)"),
        (create_eight_gpus(), "gpus=9", "gpus=9 (it has 8)"),
        (create_eight_gpus(), "gpu-arch=sm_100+", "gpu-arch=sm_100+ (its GPUs are sm_90)"),
        (create_eight_gpus(), "gpu-memory=40GB", "gpu-memory=40gb (its GPUs' memory is 17.2 GB)"),
        (create_eight_gpus(), "gpus=1 cpus=17", "cpus=17 (it has 16)"),
        (create_eight_gpus(), "gpus=1 memory=1TB", "memory=1tb (it has 64.0 GB)"),
        (
            vec![create_mig_instance("a"), create_mig_instance("b")],
            "gpus=2",
            "gpus=2 (a job can use only one MIG instance)",
        ),
        (
            vec![create_gpu("a", "gfx942", ""), create_gpu("n", "sm_90", "13.0")],
            "gpus=2",
            "gpus=2 (it has too few GPUs of any single vendor)",
        ),
    ];
    for (gpus, request, expected_reason) in cases {
        let mut fleet = FakeFleet::default().with_runner("cpu", 1, &[], vec![]).with_runner(
            "near",
            1,
            &[],
            gpus,
        );
        assert_eq!(fleet.submit_and_describe(request), format!("near, lacks {expected_reason}"));
    }
}

#[test]
fn runner_labels_declare_undiscovered_capabilities() {
    let create_amd_gpus = || vec![create_gpu("a", "gfx942", "")];
    let mut fleet = FakeFleet::default()
        .with_runner("compat", 1, &["cuda=13.0"], vec![create_gpu("n", "sm_90", "12.2")])
        .with_runner("old", 1, &["rocm=5.2"], create_amd_gpus())
        .with_runner("other", 1, &["gpus=3"], vec![]);
    assert_eq!(fleet.submit_and_describe("rocm=6.4"), "old, lacks rocm=6.4 (it has ROCm 5.2)");
    let outcomes =
        ["cuda=12.9", "rocm=5", "gpus=3"].map(|request| fleet.submit_and_describe(request));
    assert_eq!(outcomes, ["compat n", "old a", "other"]);
    assert_eq!(
        fleet
            .with_runner(
                "bare",
                2,
                &[],
                vec![create_gpu("b", "gfx942", ""), create_gpu("c", "gfx942", "")]
            )
            .submit_and_describe("rocm=7"),
        "bare c"
    );
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::with_cases(100) })]

    #[test]
    fn placement_never_overcommits_or_starves_jobs(script in prop::collection::vec((0..7_usize, 0..64_usize), 0..200)) {
        let requests = ["", "gpus=1", "gpus=2", "gpus=4 memory=40", "gpus=8", "memory=30", "gpus=1 cpus=12"];
        let mut fleet = FakeFleet::default().with_runner("a", 8, &[], create_eight_gpus()).with_runner("b", 3, &[], create_eight_gpus());
        for (request, choice) in script {
            fleet.submit_job(requests[request]);
            // Finishes a running job, or cancels a job in any phase.
            let candidates = if choice % 8 == 0 { fleet.cells.keys().copied().collect() } else { fleet.list_running_jobs() };
            if choice % 3 > 0 {
                fleet.finish_job(candidates[choice % candidates.len()]);
            }
            let states = || fleet.cells.values().map(|cell| &cell.state).filter(|state| state.runner_id.is_some());
            prop_assert!(states().flat_map(|state| state.gpus.iter().map(|gpu| (&state.runner_id, gpu))).all_unique());
            prop_assert!(states().all(|state| state.gpus.len() == state.build_request().gpus as usize));
            let memory = states().map(|state| (&state.runner_id, state.build_request().memory)).into_grouping_map().sum();
            prop_assert!(memory.values().all(|&bytes| bytes <= 64_000_000_000));
        }
        // Submits small jobs faster than jobs finish.
        let last_job = fleet.submitted_count;
        for _ in 0..40 * (last_job + 1) {
            if fleet.cells.range(..=last_job).next().is_none() {
                break;
            }
            _ = ["gpus=1", "gpus=1", "memory=1"].map(|request| fleet.submit_job(request));
            fleet.finish_job(fleet.list_running_jobs()[0]);
        }
        prop_assert!(fleet.cells.range(..=last_job).next().is_none());
    }
}
