//! The SQLite backend, which runs on the calling thread.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use rusqlite::types::{Assign, ValueRef};
use rusqlite::{Connection, ToSql, params_from_iter};

use super::{Row, Value};
use crate::storage::Result;

pub fn connect(path: &Path) -> Result<Connection> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(Duration::from_secs(30))?;
    connection.set_prepared_statement_cache_capacity(64);
    connection.execute_batch(
        "PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 8388608",
    )?;
    Ok(connection)
}

impl ToSql for Value<'_> {
    fn to_sql(&self, binding: Assign) -> rusqlite::Result<()> {
        match *self {
            Value::Null => binding.assign_null(),
            Value::Bool(is_true) => binding.assign_int(is_true.into()),
            Value::Integer(number) => binding.assign_int(number),
            Value::Text(text) => binding.assign_transient_text(text),
        }
    }
}

pub fn execute(db: &Connection, sql: &str, values: &[Value]) -> Result<usize> {
    Ok(db.prepare_cached(sql)?.execute(params_from_iter(values))?)
}

pub fn for_each_row(
    db: &Connection,
    sql: &str,
    values: &[Value],
    visit: &mut dyn FnMut(&Row) -> Result<()>,
) -> Result<()> {
    let mut statement = db.prepare_cached(sql)?;
    let column_names = Vec::from_iter(statement.column_names().map(str::to_owned));
    let mut rows = statement.query(params_from_iter(values))?;
    while let Some(row) = rows.next()? {
        let values = (0..column_names.len()).map(|index| convert_value(row.get_ref(index)?));
        visit(&Row { column_names: &column_names, values: &values.collect::<Result<Vec<_>>>()? })?;
    }
    Ok(())
}

fn convert_value(value: ValueRef<'_>) -> Result<Value<'_>> {
    match value {
        ValueRef::Null => Ok(Value::Null),
        ValueRef::Integer(number) => Ok(Value::Integer(number)),
        ValueRef::Text(text) => {
            Ok(Value::Text(str::from_utf8(text).context("a TEXT value is not valid UTF-8")?))
        }
        _ => Err(anyhow!("a column has the unsupported type {}", value.data_type()).into()),
    }
}
