//! Tests the publisher with a simulated clock and the real engine, database and API client.

use std::path::Path;
use std::time::Duration;

use gridci_engine::model::Phase;
use gridci_engine::{Engine, EngineConfig};
use gridci_fake_github::GitHub as FakeGitHub;
use gridci_proto::report::Event;
use gridci_proto::{CellKey, Conclusion, DispatchRequest, Hello, JobEnd, Report, decode_timestamp};

use super::*;
use crate::github::client::apps::App;
use crate::github::credentials::Credentials;
use crate::github::{GitHub, GitHubConfig};
use crate::storage::db::commit_output;
use crate::storage::writer::create_channel;

const REPOSITORY: &str = "acme/lib";
const RUNNER_ID: &str = "host";
const WORKFLOW: &str = "on: workflow_dispatch
jobs:
  test:
    runs-on: x
    strategy: {fail-fast: false, matrix: {a: [1, 2, 3, 4, 5, 6], b: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]}}
    steps: [run: 'true']";

enum ScheduledEvent {
    StartRun,
    FinishJob(CellKey),
}

/// Starts a minimal driver thread, which commits each batch and marks the changed runs.
fn start_driver(storage: Arc<Storage>, changed_runs: ChangedRuns) -> Writer {
    let (writer, queue) = create_channel();
    std::thread::spawn(move || {
        let (mut engine, _) =
            Engine::new(EngineConfig::default(), Vec::new(), Vec::new(), gridci_common::now());
        while let Some(mut batch) = queue.receive_batch(None) {
            let now = gridci_common::now();
            engine.set_time(now);
            let output = storage.database.write(|db| {
                batch.apply(&mut engine, db, now)?;
                let output = engine.drain_output();
                commit_output(db, &output).map(|()| output)
            });
            changed_runs.mark_changed(output.unwrap().cells.keys().map(|key| key.run));
            batch.complete(&engine);
        }
    });
    writer
}

fn connect_to_fake(fake_github: &FakeGitHub, data_directory: &Path) -> GitHub {
    let storage = Arc::new(Storage::open(data_directory).unwrap());
    let gridci_fake_github::App { id, slug, pem, client_id, client_secret, .. } =
        fake_github.create_app();
    let credentials = Credentials {
        server: fake_github.url(),
        repositories: vec![REPOSITORY.into()],
        app: Some(App { id, slug, pem, webhook_secret: None, client_id, client_secret }),
        ..Credentials::default()
    };
    credentials.connect(&storage).unwrap();
    let changed_runs = ChangedRuns::default();
    let writer = start_driver(storage.clone(), changed_runs.clone());
    let config = GitHubConfig {
        server_url: fake_github.url(),
        public_url: None,
        settings: Default::default(),
    };
    let now_ms = fake_github.create_clock_fn();
    let clock = Arc::new(move || decode_timestamp(now_ms()));
    GitHub::open(storage, writer, changed_runs, config, clock).unwrap().unwrap()
}

/// Finishes the job `key`. Every tenth job fails.
async fn finish_job(writer: &Writer, key: CellKey) {
    let conclusion =
        if key.cell.0.is_multiple_of(10) { Conclusion::Failure } else { Conclusion::Success };
    let job_end = JobEnd {
        conclusion: conclusion.into(),
        finished_at: gridci_common::now_ms(),
        ..JobEnd::default()
    };
    let event = Some(Event::End(job_end));
    let report = Report { key: Some(key.into()), number: 1, event, ..Report::default() };
    let update = writer.call(move |transaction| {
        transaction.engine.apply_report(&RUNNER_ID.into(), report);
        Ok(())
    });
    update.await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_runs_per_hour_publish_promptly_within_rate_limits() {
    let (fake_github, data_directory) = (FakeGitHub::start(), tempfile::tempdir().unwrap());
    fake_github.create_repository(REPOSITORY, &[(".github/workflows/ci.yml", WORKFLOW)]);
    fake_github.freeze_clock();
    fake_github.enforce_rate_limits();
    let GitHub { dispatcher, publisher, .. } = connect_to_fake(&fake_github, data_directory.path());
    let Publisher { storage, writer, clock, .. } = &*publisher;
    let hello = Hello {
        runner_id: RUNNER_ID.into(),
        matches_any_plain_label: true,
        slots: 600,
        ..Hello::default()
    };
    writer.send(move |transaction| {
        transaction.engine.fleet_mut().connect_runner(&hello);
    });

    let start_time = clock();
    let mut schedule: BTreeMap<_, _> = (0..10)
        .map(|index| (start_time + TimeDelta::minutes(4) * index, vec![ScheduledEvent::StartRun]))
        .collect();
    let (mut state, mut commits, mut end_times) =
        (PublisherState::default(), Vec::new(), BTreeMap::new());
    while !schedule.is_empty() || !state.backlogs.is_empty() {
        let now = clock();
        for event in schedule.remove(&now).unwrap_or_default() {
            if let ScheduledEvent::FinishJob(key) = event {
                finish_job(writer, key).await;
                end_times.insert(key.run, now);
                continue;
            }
            let files = [("time", &*now.to_string())];
            commits.push(fake_github.push_commit(REPOSITORY, "main", "maintainer", "next", &files));
            let request = DispatchRequest {
                repository: REPOSITORY.into(),
                workflow: "ci.yml".into(),
                ..DispatchRequest::default()
            };
            let run = dispatcher.dispatch_workflow("me", request).await.unwrap();
            let cells = storage.read(move |db| reports::list_cells(db, run)).await.unwrap();
            for cell in &cells[1..] {
                assert_eq!(cell.phase, Phase::Running);
                // The last three runs finish simultaneously.
                let end_time = if run.0 > 7 && cell.number.0 == 1 {
                    start_time + TimeDelta::hours(1)
                } else {
                    now + TimeDelta::seconds(60 + i64::from(cell.number.0 * 37 % 12) * 100)
                };
                let event = ScheduledEvent::FinishJob(CellKey { run, cell: cell.number });
                schedule.entry(end_time).or_default().push(event);
            }
        }
        let write_latency = TimeDelta::milliseconds(250);
        let delay = publisher.send_next_write(&mut state).await.unwrap().max(write_latency);
        let step = schedule.keys().next().map_or(delay, |next_time| delay.min(*next_time - now));
        fake_github.advance_clock(step.to_std().unwrap());
    }

    assert_eq!(
        (fake_github.count_rate_limit_errors(), fake_github.list_violations()),
        (0, Vec::new())
    );
    assert_eq!((commits.len(), end_times.len()), (10, 10));
    for (commit, end_time) in commits.iter().zip(end_times.into_values()) {
        let checks = fake_github.list_checks(REPOSITORY, commit);
        let count_checks = |conclusion: &str| {
            checks.iter().filter(|check| check.conclusion.as_deref() == Some(conclusion)).count()
        };
        assert_eq!((checks.len(), count_checks("success"), count_checks("failure")), (61, 54, 7));
        let summary = fake_github
            .find_latest_check(REPOSITORY, commit, "gridci / ci.yml (workflow_dispatch)")
            .unwrap();
        let latency = (decode_timestamp(summary.updated_ms) - end_time).to_std().unwrap();
        assert!(latency <= Duration::from_secs(5), "{latency:?}");
        assert!(summary.title.starts_with("6 failed, 54 passed in "), "{}", summary.title);
    }
}
