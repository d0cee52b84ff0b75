//! Tests the driver thread against real databases.

use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use gridci_engine::EngineConfig;
use gridci_proto::ToRunner;
use gridci_test_dependencies::Postgres;
use tempfile::TempDir;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::{Driver, EngineLoader, OutputPublisher};
use crate::runs::fleet::{SessionError, SessionRegistry};
use crate::storage::config::StorageConfig;
use crate::storage::writer::{Writer, create_channel};
use crate::storage::{Result, Storage};

/// A running driver with one registered runner session.
struct DriverFixture {
    storage: Arc<Storage>,
    writer: Writer,
    messages: UnboundedReceiver<Result<ToRunner, SessionError>>,
    _directory: TempDir,
}

impl DriverFixture {
    async fn start(database: Option<String>) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let config = StorageConfig { database, ..StorageConfig::default() };
        let storage = Arc::new(Storage::open_with(directory.path(), config).unwrap());
        let registry = SessionRegistry::default();
        let loader = EngineLoader {
            storage: storage.clone(),
            owner: "test".into(),
            config: EngineConfig::default(),
        };
        let publisher = OutputPublisher {
            storage: storage.clone(),
            event_bus: Arc::default(),
            registry: registry.clone(),
            lease_cache: Default::default(),
            changed_runs: Default::default(),
            launcher_signal: Default::default(),
        };
        let (writer, queue) = create_channel();
        Driver::spawn(queue, loader, publisher).unwrap();
        let (sender, messages) = unbounded_channel();
        let registration = writer.call(move |_| {
            registry.register("runner".into(), sender);
            Ok(())
        });
        registration.await.unwrap();
        Self { storage, writer, messages, _directory: directory }
    }
}

#[tokio::test]
async fn failed_request_does_not_affect_sessions() {
    let postgres = Postgres::start();
    for database in
        [None].into_iter().chain(postgres.as_ref().map(|server| Some(server.format_url())))
    {
        let DriverFixture { writer, mut messages, _directory, .. } =
            DriverFixture::start(database).await;

        let sql_result = writer
            .call(|transaction| {
                transaction.db.execute_batch("INSERT INTO site VALUES (NULL, NULL)")
            })
            .await;
        let panic_result: Result<()> = writer.call(|_| panic!("expected")).await;

        assert!(!sql_result.unwrap_err().is_unavailable());
        assert!(!panic_result.unwrap_err().is_unavailable());
        assert!(messages.try_recv().is_err() && !messages.is_closed());
    }
}

#[tokio::test]
async fn failed_commit_closes_sessions_and_next_query_reloads_engine() {
    let DriverFixture { writer, mut messages, _directory, .. } = DriverFixture::start(None).await;

    let update = writer.call(|transaction| -> Result<()> {
        transaction.engine.set_time(transaction.now);
        Err(anyhow!("failure after modifying the engine").into())
    });

    assert!(update.await.unwrap_err().is_unavailable());
    let message = messages.recv().await.unwrap();
    assert!(matches!(message, Err(SessionError::Storage(error)) if error.is_unavailable()));
    assert!(messages.recv().await.is_none());
    assert!(writer.query(|engine| engine.fleet().list_runners()).await.unwrap().is_empty());
}

#[tokio::test]
async fn query_is_answered_while_another_connection_holds_write_lock() {
    let DriverFixture { storage, writer, _directory, .. } = DriverFixture::start(None).await;
    let mut connection = storage.database.connect().unwrap();
    let _transaction = storage.database.begin_write(&mut connection).unwrap();

    let query = writer.query(|engine| engine.fleet().list_runners());

    let runners = tokio::time::timeout(Duration::from_secs(10), query).await.unwrap();
    assert!(runners.unwrap().is_empty());
}
