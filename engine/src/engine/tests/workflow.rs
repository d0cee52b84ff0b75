//! The workflow and the history of the runs that the fixture submits.

use chrono::TimeDelta;
use gridci_lang::Value;
use gridci_proto::{RunId, Source};

use crate::history::{CellIdentity, History};
use crate::model::Spec;

const WORKFLOW: &str = "on: push
concurrency: {group: '${{ vars.GROUP }}', queue: max}
jobs:
  build: {runs-on: x, strategy: {max-parallel: 2, matrix: {n: [1, 2, 3]}}}
  call: {needs: build, uses: ./called.yml, strategy: {max-parallel: 1, matrix: {n: [1, 2]}}, concurrency: calls}
  deploy: {needs: build, runs-on: x, concurrency: {group: deploy, cancel-in-progress: true}}
  report: {needs: [call, deploy], if: always(), runs-on: x}";
const CALLED_WORKFLOW: &str = "on: workflow_call
concurrency: called
jobs:
  first: {runs-on: x}
  second: {needs: first, if: '!cancelled()', runs-on: x, strategy: {matrix: {n: \"${{ fromJSON(needs.first.outputs.list || '[0]') }}\"}}}";

/// An extra job for even-numbered runs, which also use `needs-cell`. Its third cell has no paired
/// cell.
const LAST_JOB: &str = "\n  last: {needs: call, runs-on: x, strategy: {matrix: {n: [1, 2, 3]}}}";
const PAIRED_TUNING: &str = "workflows: {ci.yml: {jobs: {call: {needs-cell: {build: [n]}}, last: {needs-cell: {call: [n]}}}}}";

pub fn create_history(run: RunId) -> History {
    let identity = CellIdentity {
        job_id: "build".into(),
        name: "build (3)".into(),
        matrix: r#"{"n":3}"#.into(),
    };
    History::new(
        Vec::from_iter((run > RunId(1)).then_some((identity, TimeDelta::milliseconds(5)))),
        Default::default(),
    )
}

pub fn create_spec(run: RunId) -> Spec {
    let is_paired = run.0.is_multiple_of(2);
    Spec {
        workflows: vec![
            ("ci.yml".into(), [WORKFLOW, if is_paired { LAST_JOB } else { "" }].concat()),
            ("called.yml".into(), CALLED_WORKFLOW.into()),
        ],
        tuning: is_paired.then(|| PAIRED_TUNING.into()),
        source: Source::default(),
        github: Value::Null,
        inputs: Value::Null,
        vars: Value::object([("GROUP", if run.0 % 3 == 1 { "shared" } else { "other" })]),
        selection: Default::default(),
        is_from_fork: false,
        is_stale: false,
        cache_scopes: Vec::new(),
        trust_policy: None,
    }
}
