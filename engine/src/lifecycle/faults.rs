//! Passes job results to the fault detector, and quarantines the resources that it reports.

use gridci_proto::{CellNumber, Conclusion};
use itertools::Itertools;

use super::RunContext;
use crate::compute_hash;
use crate::scheduling::fault_detector::FAILURE_THRESHOLD;

pub fn record_job_result(context: &mut RunContext, number: CellNumber, conclusion: Conclusion) {
    let (cell, spec) = (&context.graph.cells[&number], &context.graph.spec);
    // Ignores runs from forks, whose code could fail on one host deliberately.
    if conclusion == Conclusion::Cancelled
        || spec.is_from_fork
        || context.shared.config.is_fleet_fixed
    {
        return;
    }
    let id = cell.state.runner_id.clone().unwrap_or_default();
    let Some(runner) = context.shared.placement.get_runner(&id) else { return };
    let caller = &context.graph.cells[&cell.state.node.caller];
    let job_inputs = [
        &cell.matrix,
        &caller.state.inputs,
        &spec.vars,
        context.graph.secrets.as_value(),
        spec.github.get("event_name"),
    ];
    let job_hash = compute_hash((
        &spec.source.commit,
        spec.is_submitted(),
        &spec.workflows[0].0,
        &cell.job_id,
        &cell.state.labels,
        job_inputs.map(|value| value.to_json()),
    ));
    let gpus = runner.hardware.gpus.iter().filter(|gpu| cell.state.gpus.contains(&gpu.id));
    let hardware_hash = compute_hash((
        &runner.labels,
        gpus.map(|gpu| (&gpu.model, &gpu.arch, gpu.memory_mib, &gpu.cuda)).collect_vec(),
    ));
    let resources = match &cell.state.gpus[..] {
        [] => vec![(id, None)],
        gpus => gpus.iter().map(|gpu| (id.clone(), Some(gpu.clone()))).collect(),
    };
    for (id, gpu) in context.shared.fault_detector.record_result(
        job_hash,
        resources,
        hardware_hash,
        conclusion == Conclusion::Success,
    ) {
        let reason = format!(
            "{FAILURE_THRESHOLD} jobs in a row failed on it and passed elsewhere, such as '{}' in run {}",
            cell.name, context.run
        );
        if context.shared.placement.get_runner(&id).is_some() {
            context.shared.update_restrictions(&id, |restrictions| match gpu {
                Some(gpu) => drop(restrictions.quarantined_gpus.insert(gpu, reason)),
                None => restrictions.quarantine_reason = Some(reason),
            });
        }
    }
}
