//! The PostgreSQL backend. Socket I/O runs on a dedicated thread, so a caller on any thread can
//! block on a query.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::error::Error;
use std::fmt::{self, Write};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytes::BytesMut;
use futures_util::TryStreamExt;
use itertools::Itertools;
use pollster::block_on;
use tokio::runtime::Runtime;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::types::{Format, FromSql, IsNull, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, Config, SimpleQueryMessage, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

use super::{DatabaseError, Row, Value};
use crate::storage::config::ConfigError;
use crate::storage::{Result, StorageError};

type BoxError = Box<dyn Error + Sync + Send>;

/// The first half of an advisory lock's key; distinguishes deployments in different schemas.
pub const DEPLOYMENT_LOCK_KEY: &str = "'site'::regclass::oid::int";
pub const WRITE_LOCK_KEY: u32 = 1;

const NETWORK_TIMEOUT: Duration = Duration::from_secs(10);

/// Settings for every session. The idle timeout prevents a process that hangs in a transaction from
/// blocking the others indefinitely.
const SESSION_SETTINGS: &str = "SET idle_in_transaction_session_timeout = '60s';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', FALSE) WHERE current_setting('synchronous_commit') = 'off'";

static IO_RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("postgres").enable_all().build()
});

#[derive(Clone)]
pub struct Server {
    config: Config,
    tls: MakeRustlsConnect,
}

impl Server {
    /// Parses `url`. A remote host must present a trusted certificate, unless `url` has
    /// `sslmode=disable`.
    pub fn new(url: &str) -> Result<Self> {
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(ConfigError::InvalidDatabaseUrl.into());
        }
        let url = url.replace("sslmode=verify-full", "sslmode=require");
        let mut config: Config = url.parse().context(ConfigError::InvalidDatabaseUrl)?;
        let is_local = config.get_hosts().iter().all(|host| match host {
            Host::Tcp(name) => gridci_transport::is_loopback(name),
            Host::Unix(_) => true,
        });
        if config.get_ssl_mode() == SslMode::Prefer {
            config.ssl_mode(if is_local { SslMode::Disable } else { SslMode::Require });
        }
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        config
            .application_name("gridci")
            .connect_timeout(NETWORK_TIMEOUT)
            .tcp_user_timeout(NETWORK_TIMEOUT);
        config.keepalives_idle(NETWORK_TIMEOUT).keepalives_interval(NETWORK_TIMEOUT / 5);
        let mut roots = RootCertStore::empty();
        if config.get_ssl_mode() != SslMode::Disable {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        let provider = tokio_rustls::rustls::crypto::aws_lc_rs::default_provider();
        let tls = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .context("cannot configure TLS for the database")?;
        let tls = tls.with_root_certificates(roots).with_no_client_auth();
        Ok(Self { config, tls: MakeRustlsConnect::new(tls) })
    }

    pub fn connect(&self) -> Result<Session> {
        let runtime = IO_RUNTIME
            .as_ref()
            .map_err(|error| anyhow!("cannot start the PostgreSQL I/O thread: {error}"))?;
        let Self { config, tls } = self.clone();
        let client = block_on(runtime.spawn(async move {
            let connect_future = tokio::time::timeout(NETWORK_TIMEOUT, config.connect(tls));
            let (client, connection) =
                connect_future.await.map_err(|_| DatabaseError::Timeout)??;
            tokio::spawn(connection);
            client.batch_execute(SESSION_SETTINGS).await?;
            Ok::<_, StorageError>(client)
        }))??;
        Ok(Session { client, statements: RefCell::default(), has_failed: Cell::default() })
    }
}

/// Formats the database name and hosts, without the password.
impl fmt::Display for Server {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut hosts = self.config.get_hosts().iter().map(|host| match host {
            Host::Tcp(name) => name.clone(),
            Host::Unix(directory) => directory.display().to_string(),
        });
        let name = self.config.get_dbname().or(self.config.get_user()).unwrap_or_default();
        write!(formatter, "{name} on {}", hosts.join(", "))
    }
}

pub struct Session {
    pub client: Client,
    statements: RefCell<HashMap<String, Statement>>,
    /// True if a statement of the current transaction has failed. `COMMIT` would then roll back
    /// without reporting an error.
    has_failed: Cell<bool>,
}

impl Session {
    fn block_on_query<T>(
        &self,
        query: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T> {
        Ok(block_on(query).inspect_err(|_| self.has_failed.set(true))?)
    }

    pub(super) fn clear_failure(&self) {
        self.has_failed.set(false);
    }

    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    /// Executes one or more statements, and returns the first value of the last row.
    pub fn execute_batch(&self, sql: &str) -> Result<Option<String>> {
        let messages = self.block_on_query(self.client.simple_query(sql))?;
        Ok(messages.iter().rev().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.get(0).map(str::to_owned),
            _ => None,
        }))
    }

    pub(super) fn begin_write(&self, epoch: Option<u64>) -> Result<()> {
        self.clear_failure();
        let current_epoch = self.execute_batch(&format!(
            "BEGIN; SELECT pg_advisory_xact_lock({DEPLOYMENT_LOCK_KEY}, {WRITE_LOCK_KEY}); SELECT value FROM site WHERE name = 'epoch'"
        ))?;
        if epoch.is_some_and(|epoch| Some(epoch.to_string()) != current_epoch) {
            return Err(StorageError::TermEnded);
        }
        Ok(())
    }

    pub(super) fn commit(&self) -> Result<()> {
        if self.has_failed.get() {
            return Err(anyhow!("cannot commit: a statement of the transaction has failed").into());
        }
        self.execute_batch("COMMIT").map(drop)
    }

    fn prepare(&self, sql: &str) -> Result<Statement> {
        if let Some(statement) = self.statements.borrow().get(sql) {
            return Ok(statement.clone());
        }
        let statement = self.block_on_query(self.client.prepare(&sql.replace('?', "$")))?;
        self.statements.borrow_mut().insert(sql.to_owned(), statement.clone());
        Ok(statement)
    }

    pub(super) fn execute(&self, sql: &str, values: &[Value]) -> Result<usize> {
        Ok(self.block_on_query(self.client.execute_raw(&self.prepare(sql)?, values))? as usize)
    }

    pub(super) fn for_each_row(
        &self,
        sql: &str,
        values: &[Value],
        visit: &mut dyn FnMut(&Row) -> Result<()>,
    ) -> Result<()> {
        let statement = self.prepare(sql)?;
        let column_names =
            statement.columns().iter().map(|column| column.name().to_owned()).collect_vec();
        let mut rows =
            std::pin::pin!(self.block_on_query(self.client.query_raw(&statement, values))?);
        while let Some(row) = self.block_on_query(rows.try_next())? {
            let values: Vec<_> =
                (0..column_names.len()).map(|index| row.try_get(index)).try_collect()?;
            visit(&Row { column_names: &column_names, values: &values })?;
        }
        Ok(())
    }
}

/// Encodes values as text, which the server parses as the inferred parameter type.
impl ToSql for Value<'_> {
    fn to_sql(&self, _: &Type, buffer: &mut BytesMut) -> Result<IsNull, BoxError> {
        match self {
            Value::Null => return Ok(IsNull::Yes),
            Value::Bool(is_true) => write!(buffer, "{}", u8::from(*is_true))?,
            Value::Integer(number) => write!(buffer, "{number}")?,
            // Step output can contain NUL, which is invalid in a `TEXT` value.
            Value::Text(text) => write!(buffer, "{}", text.split('\0').format("\u{fffd}"))?,
        }
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

impl<'a> FromSql<'a> for Value<'a> {
    fn from_sql(sql_type: &Type, bytes: &'a [u8]) -> Result<Self, BoxError> {
        Ok(match *sql_type {
            Type::BOOL => Value::Bool(bool::from_sql(sql_type, bytes)?),
            Type::INT4 => Value::Integer(i32::from_sql(sql_type, bytes)?.into()),
            Type::INT8 => Value::Integer(i64::from_sql(sql_type, bytes)?),
            _ => Value::Text(FromSql::from_sql(sql_type, bytes)?),
        })
    }

    fn from_sql_null(_: &Type) -> Result<Self, BoxError> {
        Ok(Value::Null)
    }

    fn accepts(sql_type: &Type) -> bool {
        matches!(*sql_type, Type::BOOL | Type::INT4 | Type::INT8 | Type::TEXT | Type::NAME)
    }
}
