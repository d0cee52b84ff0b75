//! The transitions of a run's cells. Each module implements one stage as functions over a
//! [`RunContext`].
//!
//! A cell passes through `expansion`, `evaluation`, `preparation`, `admission`, `lease` and
//! `completion`, in that order.

mod admission;
pub mod approval;
pub mod cancellation;
pub mod completion;
mod context;
mod error;
mod evaluation;
pub mod expansion;
mod faults;
pub mod lease;
mod preparation;
pub mod ranking;
pub mod rerun;
mod tuning;

use crate::state::Task;

pub use context::RunContext;
pub use error::CellError;

pub fn run_task(context: &mut RunContext, task: Task) {
    match task {
        Task::EvaluateJob(id) => evaluation::evaluate_job(context, id),
        Task::EvaluateCells(id, cells) => evaluation::evaluate_cells(context, id, cells),
        Task::AdmitCells(id) => admission::admit_cells(context, id),
        Task::GrantGroup(number) => admission::grant_group(context, number),
        Task::CancelCell(number, cancel) => cancellation::cancel_cell(context, number, cancel),
        Task::FinalizeJob(id) => completion::finalize_job(context, id),
    }
}
