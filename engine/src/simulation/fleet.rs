//! The machines of a simulation: infers them from a stored run, and connects them to an engine.

use std::collections::{BTreeMap, HashSet};

use chrono::{DateTime, Utc};
use gridci_lang::request::to_plain_label;
use gridci_proto::Hello;
use indexmap::IndexMap;
use itertools::Itertools;

use crate::Engine;
use crate::model::Cell;

/// Machines that the cells of a run competed for.
struct MachineGroup<'a> {
    /// Each runner's name, and whether its cells ran without GPUs.
    runners: HashSet<(&'a Option<String>, bool)>,
    /// The comma-separated labels of each cell.
    label_lists: HashSet<String>,
    /// `1` at the start of each cell, and `-1` at its end.
    load_changes: Vec<(DateTime<Utc>, i32)>,
}

/// Returns as many machines of each kind as were in use at the peak. `intervals` has each cell with
/// its start and end time.
pub fn infer_fleet(intervals: &[(&Cell, DateTime<Utc>, DateTime<Utc>)]) -> Vec<(String, u32)> {
    let mut groups = Vec::<MachineGroup>::new();
    for &(cell, start, end) in intervals {
        let runner = (&cell.runner, cell.state.gpus.is_empty());
        let label_list =
            cell.state.labels.iter().map(|label| label.to_lowercase()).sorted().join(",");
        let mut group = MachineGroup {
            runners: HashSet::from([runner]),
            label_lists: HashSet::from([label_list.clone()]),
            load_changes: vec![(start, 1), (end, -1)],
        };
        // Cells that ran on the same runner or have the same labels compete for the same machines.
        let is_overlapping = |other_group: &mut MachineGroup| {
            other_group.runners.contains(&runner) || other_group.label_lists.contains(&label_list)
        };
        for other_group in groups.extract_if(.., is_overlapping) {
            group.runners.extend(other_group.runners);
            group.label_lists.extend(other_group.label_lists);
            group.load_changes.extend(other_group.load_changes);
        }
        groups.push(group);
    }
    let summarize_group = |group: MachineGroup| {
        let loads = group.load_changes.into_iter().sorted().scan(0, |load, (_, change)| {
            *load += change;
            Some(*load)
        });
        let labels = group.label_lists.iter().flat_map(|label_list| label_list.split(','));
        (labels.sorted().dedup().join(","), loads.max().unwrap_or(0).max(1) as u32)
    };
    groups.into_iter().map(summarize_group).collect()
}

/// Returns the labels of all machines of `fleet`, in order and with duplicates.
pub fn iter_labels(fleet: &[(String, u32)]) -> impl Iterator<Item = String> {
    fleet.iter().flat_map(|(label_list, _)| parse_labels(label_list))
}

/// Maps each label of `fleet` to its plain name. A simulated machine is defined only by its labels,
/// so resource labels such as `gpus=1` are treated as plain names.
pub fn map_to_plain_labels(fleet: &[(String, u32)]) -> BTreeMap<String, String> {
    iter_labels(fleet).map(|label| (label.clone(), to_plain_label(&label))).collect()
}

/// Connects one runner with one slot for each machine of `fleet`.
pub fn connect_machines(engine: &mut Engine, fleet: &[(String, u32)]) {
    let mut counts = IndexMap::<_, u32>::new();
    fleet.iter().for_each(|(label_list, count)| *counts.entry(label_list).or_default() += count);
    for (label_list, count) in counts {
        let labels = parse_labels(label_list)
            .map(|label| to_plain_label(&label))
            .chain(["self-hosted", "linux", "x64"].map(str::to_owned))
            .collect_vec();
        for number in 1..=count {
            engine.fleet_mut().connect_runner(&Hello {
                runner_id: format!("{label_list}-{number:06}"),
                name: format!("{label_list}-{number}"),
                labels: labels.clone(),
                slots: 1,
                ..Hello::default()
            });
        }
    }
}

fn parse_labels(label_list: &str) -> impl Iterator<Item = String> {
    label_list.split(',').map(|label| label.trim().to_lowercase())
}
