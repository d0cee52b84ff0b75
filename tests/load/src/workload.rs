//! Submits runs of one GPU matrix workflow for the fake runners.

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use gridci_proto::Submission;

use crate::deployment::{Deployment, create_pair};

const CELLS_PER_SHARD: usize = 10;

#[derive(Clone, Copy, clap::Args)]
pub struct MatrixSize {
    /// Number of shards; a run has ten jobs per shard
    #[arg(long, default_value_t = 25, value_parser = clap::value_parser!(u8).range(1..=25))]
    shards: u8,
}

impl MatrixSize {
    pub fn count_jobs(self) -> usize {
        usize::from(self.shards) * CELLS_PER_SHARD
    }

    /// Returns the workflow's source. It has five distinct GPU requests, which all compete for the
    /// same hosts.
    fn render_workflow(self) -> String {
        let shards = format!("{:?}", Vec::from_iter(1..=self.shards));
        include_str!("../workflows/matrix.yml").replace("[1]", &shards)
    }
}

pub struct Workload {
    matrix_size: MatrixSize,
    submission: Submission,
    /// The ids of all submitted runs.
    pub run_ids: Vec<u64>,
}

impl Workload {
    pub fn new(deployment: &Deployment, matrix_size: MatrixSize) -> Self {
        Self {
            matrix_size,
            submission: deployment.build_submission("matrix.yml", &matrix_size.render_workflow()),
            run_ids: Vec::new(),
        }
    }

    /// Submits enough runs to contain at least `min_jobs` jobs, and returns their actual job count.
    pub async fn submit_jobs(&mut self, deployment: &Deployment, min_jobs: usize) -> Result<usize> {
        let run_count = min_jobs.div_ceil(self.matrix_size.count_jobs());
        let submissions =
            stream::iter(self.run_ids.len()..self.run_ids.len() + run_count).map(|serial_number| {
                // A unique variable prevents two runs from being treated as duplicates.
                let vars = vec![create_pair("SERIAL", serial_number)];
                deployment.start_run(Submission { vars, ..self.submission.clone() })
            });
        let ids: Vec<_> = submissions.buffered(4).try_collect().await?;
        self.run_ids.extend(ids);
        Ok(run_count * self.matrix_size.count_jobs())
    }
}
