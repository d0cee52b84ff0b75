//! The documented JSON form of runs, jobs, artifacts and cache entries.

use chrono::{DateTime, Utc};
use gridci_proto::{Annotation, Artifact, Job, ListedCache, Phase, Run, Step};
use serde_json::{Map, Value, json};

use crate::findings::JobFindingsExt;
use crate::format::format_timestamp_ms;
use crate::status::JobExt;

pub trait RunJsonExt {
    /// Returns the run as JSON, without its jobs.
    fn to_summary_json(&self) -> Value;

    fn to_json(&self, now: DateTime<Utc>) -> Value;
}

impl RunJsonExt for Run {
    fn to_summary_json(&self) -> Value {
        json!({
            "id": self.id.to_string(),
            "status": self.status().as_str(),
            "conclusion": self.conclusion().as_str(),
            "reason": self.reason,
            "repository": self.repository,
            "workflow": self.workflow,
            "path": self.path,
            "title": self.title,
            "event": self.event,
            "ref": self.git_ref,
            "sha": self.commit,
            "actor": self.actor,
            "submitted": self.is_submitted,
            "partial": self.is_partial,
            "attempt": self.attempt,
            "created_at": format_timestamp_ms(self.created_at),
            "finished_at": self.finished_at.map(format_timestamp_ms),
        })
    }

    fn to_json(&self, now: DateTime<Utc>) -> Value {
        let mut report = self.to_summary_json();
        report["expected_at"] = json!(self.estimated_finish_at.map(format_timestamp_ms));
        report["failures"] = json!(self.failures);
        report["omitted"] = json!(self.omitted_cells);
        report["jobs"] = self.jobs.iter().map(|job| job.to_json(now)).collect();
        report["earlier_attempts"] =
            self.earlier_attempts.iter().map(|job| job.to_json(now)).collect();
        report
    }
}

pub trait JobJsonExt {
    fn to_json(&self, now: DateTime<Utc>) -> Value;
}

impl JobJsonExt for Job {
    fn to_json(&self, now: DateTime<Utc>) -> Value {
        let findings = self.findings.clone().unwrap_or_default();
        json!({
            "id": self.id,
            "number": self.number,
            "name": self.name,
            "matrix": serde_json::from_str::<Value>(&self.matrix_json).unwrap_or_default(),
            "status": self.status().as_str(),
            "conclusion": self.conclusion().as_str(),
            "reason": self.reason,
            "lost": self.is_lost,
            "attempt": self.attempt,
            "run_ms": self.compute_run_time(now).map(|duration| duration.num_milliseconds()),
            "labels": self.labels,
            "estimate_ms": self.estimate_ms,
            "runner": self.runner,
            "gpus": self.gpus,
            "retries": self.retry_reasons,
            "usage": self.usage,
            "outputs": serde_json::from_str::<Map<_, _>>(&self.outputs_json).unwrap_or_default(),
            "queued_at": self.queued_at.map(format_timestamp_ms),
            "started_at": self.started_at.map(format_timestamp_ms),
            "finished_at": self.finished_at.map(format_timestamp_ms),
            "steps": Value::from_iter(self.steps.iter().map(Step::to_json)),
            "annotations": Value::from_iter(self.annotations.iter().map(Annotation::to_json)),
            "summary": self.summary,
            "causes": self.causes(),
            "warnings": findings.warning_count,
            "new_warnings": findings.new_warning_count.map(|_| &findings.new_warnings),
            "phases": Value::from_iter(findings.phases.iter().map(Phase::to_json)),
            "tests": findings.tests,
            "flaky": self.is_flaky,
            "progress": self.progress,
            "artifacts": Value::from_iter(self.artifacts.iter().map(Artifact::to_json)),
        })
    }
}

/// Converts a message whose JSON form does not depend on the current time.
pub trait ToJson {
    fn to_json(&self) -> Value;
}

impl ToJson for Phase {
    fn to_json(&self) -> Value {
        json!({
            "name": self.name,
            "log_line": self.log_line,
            "started_at": format_timestamp_ms(self.started_ms),
            "finished_at": format_timestamp_ms(self.ended_ms),
        })
    }
}

impl ToJson for Step {
    fn to_json(&self) -> Value {
        json!({
            "name": self.name,
            "conclusion": self.conclusion().as_str(),
            "outcome": self.outcome().as_str(),
            "exit_code": self.exit_code,
            "started_at": self.started_at.map(format_timestamp_ms),
            "finished_at": self.finished_at.map(format_timestamp_ms),
        })
    }
}

impl ToJson for Annotation {
    fn to_json(&self) -> Value {
        json!({
            "level": self.level,
            "message": self.message,
            "title": self.title,
            "file": self.file,
            "line": self.line,
            "end_line": self.end_line,
            "column": self.column,
            "end_column": self.end_column,
        })
    }
}

impl ToJson for ListedCache {
    fn to_json(&self) -> Value {
        json!({
            "key": self.key,
            "scope": self.scope,
            "version": self.version,
            "bytes": self.bytes,
            "created_at": format_timestamp_ms(self.created_at),
            "used_at": format_timestamp_ms(self.used_at),
        })
    }
}

impl ToJson for Artifact {
    fn to_json(&self) -> Value {
        json!({ "id": self.id, "name": self.name, "bytes": self.bytes, "sha256": self.sha256 })
    }
}
