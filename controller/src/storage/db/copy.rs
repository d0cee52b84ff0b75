//! Copies all rows between two databases, each SQLite or PostgreSQL.

use itertools::Itertools;

use super::sql::{Value, for_each_row};
use super::{Connection, execute, query_scalar, schema};
use crate::storage::Result;

/// Rows per `INSERT`. One round trip per row would take hours for a large deployment.
const BATCH_ROW_COUNT: usize = 100;

/// Returns true if the database contains no runs, tokens or secrets.
pub fn is_unused(db: &Connection) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT 1 FROM runs) OR EXISTS (SELECT 1 FROM tokens) OR EXISTS (SELECT 1 FROM secrets)";
    Ok(query_scalar(db, sql, [])? == 0)
}

/// Replaces all rows of `destination` with those of `source`. Returns the number of runs.
pub fn copy_rows(source: &Connection, destination: &Connection) -> Result<u64> {
    for table in schema::list_tables()? {
        execute(destination, &format!("DELETE FROM {table}"), [])?;
        let mut batch: Vec<Vec<OwnedValue>> = Vec::new();
        for_each_row(source, &format!("SELECT * FROM {table}"), [], |row| {
            batch.push(row.values.iter().map(OwnedValue::new).collect());
            if batch.len() == BATCH_ROW_COUNT {
                insert_batch(destination, &table, &mut batch)
            } else {
                Ok(())
            }
        })?;
        insert_batch(destination, &table, &mut batch)?;
    }
    query_scalar(destination, "SELECT COUNT(*) FROM runs", [])
}

fn insert_batch(db: &Connection, table: &str, batch: &mut Vec<Vec<OwnedValue>>) -> Result<()> {
    let Some(column_count) = batch.first().map(Vec::len) else { return Ok(()) };
    let format_placeholders = |row| {
        (1..=column_count).map(|column| format!("?{}", row * column_count + column)).join(", ")
    };
    let rows = (0..batch.len()).map(format_placeholders).join("), (");
    let sql = format!("INSERT INTO {table} VALUES ({rows})");
    execute(db, &sql, batch.iter().flatten().map(OwnedValue::as_value).collect_vec())?;
    batch.clear();
    Ok(())
}

enum OwnedValue {
    Text(String),
    Other(Value<'static>),
}

impl OwnedValue {
    fn new(value: &Value) -> Self {
        match *value {
            Value::Text(text) => Self::Text(text.to_owned()),
            Value::Null => Self::Other(Value::Null),
            Value::Bool(is_true) => Self::Other(Value::Bool(is_true)),
            Value::Integer(number) => Self::Other(Value::Integer(number)),
        }
    }

    fn as_value(&self) -> Value<'_> {
        match self {
            Self::Text(text) => Value::Text(text),
            Self::Other(value) => *value,
        }
    }
}
