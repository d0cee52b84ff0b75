//! Parameter and row types that both backends share.

use anyhow::anyhow;
use chrono::{DateTime, TimeDelta, Utc};
use gridci_proto::{CellNumber, RunId, RunnerId, decode_duration, decode_timestamp};

use crate::storage::{Result, StorageError};

#[derive(Clone, Copy, Debug)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    Text(&'a str),
}

/// A type that can be bound to a statement's placeholder.
pub trait Parameter {
    fn as_value(&self) -> Value<'_>;
}

/// A type that can be read from a column.
pub trait Column: Sized {
    /// Returns `None` if `value` has an incompatible type.
    fn from_value(value: Value) -> Option<Self>;
}

impl<T: Parameter + ?Sized> Parameter for &T {
    fn as_value(&self) -> Value<'_> {
        (**self).as_value()
    }
}

impl<T: Parameter> Parameter for Option<T> {
    fn as_value(&self) -> Value<'_> {
        self.as_ref().map_or(Value::Null, T::as_value)
    }
}

impl<T: Column> Column for Option<T> {
    fn from_value(value: Value) -> Option<Self> {
        if matches!(value, Value::Null) { Some(None) } else { T::from_value(value).map(Some) }
    }
}

impl Parameter for str {
    fn as_value(&self) -> Value<'_> {
        Value::Text(self)
    }
}

impl Parameter for String {
    fn as_value(&self) -> Value<'_> {
        Value::Text(self)
    }
}

impl Parameter for std::borrow::Cow<'_, str> {
    fn as_value(&self) -> Value<'_> {
        Value::Text(self)
    }
}

impl Column for String {
    fn from_value(value: Value) -> Option<Self> {
        let Value::Text(text) = value else { return None };
        Some(text.to_owned())
    }
}

impl Parameter for bool {
    fn as_value(&self) -> Value<'_> {
        Value::Bool(*self)
    }
}

impl Column for bool {
    fn from_value(value: Value) -> Option<Self> {
        Some(i64::from_value(value)? != 0)
    }
}

/// Implements the conversions for integer types. A `u64` above the range of `BIGINT` wraps when
/// written and is restored when read.
macro_rules! impl_for_integers {
    ($($rust_type:ty),*) => {$(
        impl Parameter for $rust_type {
            fn as_value(&self) -> Value<'_> {
                Value::Integer(*self as i64)
            }
        }

        impl Column for $rust_type {
            fn from_value(value: Value) -> Option<Self> {
                match value {
                    Value::Integer(number) => Some(number as Self),
                    Value::Bool(is_true) => Some(is_true.into()),
                    _ => None,
                }
            }
        }
    )*};
}

impl_for_integers!(i32, i64, u32, u64, usize);

/// Implements the conversions for id types, which are stored as their inner value.
macro_rules! impl_for_ids {
    ($($id:ident),*) => {$(
        impl Parameter for $id {
            fn as_value(&self) -> Value<'_> {
                self.0.as_value()
            }
        }

        impl Column for $id {
            fn from_value(value: Value) -> Option<Self> {
                Column::from_value(value).map(Self)
            }
        }
    )*};
}

impl_for_ids!(RunId, CellNumber, RunnerId);

/// A time is stored as Unix milliseconds.
impl Parameter for DateTime<Utc> {
    fn as_value(&self) -> Value<'_> {
        Value::Integer(self.timestamp_millis())
    }
}

impl Column for DateTime<Utc> {
    fn from_value(value: Value) -> Option<Self> {
        i64::from_value(value).map(decode_timestamp)
    }
}

/// A duration is the difference of two time columns, in milliseconds.
impl Column for TimeDelta {
    fn from_value(value: Value) -> Option<Self> {
        i64::from_value(value).map(decode_duration)
    }
}

/// A parameter list: `[]`, `[value]`, a tuple, or the result of [`params!`](crate::storage::db::params).
pub trait Params {
    fn to_values(&self) -> Vec<Value<'_>>;
}

impl Params for &[&dyn Parameter] {
    fn to_values(&self) -> Vec<Value<'_>> {
        self.iter().map(|parameter| parameter.as_value()).collect()
    }
}

impl Params for Vec<Value<'_>> {
    fn to_values(&self) -> Vec<Value<'_>> {
        self.clone()
    }
}

impl Params for [&dyn Parameter; 0] {
    fn to_values(&self) -> Vec<Value<'_>> {
        Vec::new()
    }
}

impl<T: Parameter> Params for [T; 1] {
    fn to_values(&self) -> Vec<Value<'_>> {
        vec![self[0].as_value()]
    }
}

pub struct Row<'a> {
    pub(super) column_names: &'a [String],
    pub values: &'a [Value<'a>],
}

/// A column index or a column name.
pub trait ColumnIndex: Copy + std::fmt::Display {
    fn resolve_index(self, column_names: &[String]) -> Option<usize>;
}

impl ColumnIndex for usize {
    fn resolve_index(self, _: &[String]) -> Option<usize> {
        Some(self)
    }
}

impl ColumnIndex for &str {
    fn resolve_index(self, column_names: &[String]) -> Option<usize> {
        column_names.iter().position(|name| name == self)
    }
}

impl Row<'_> {
    pub fn get<I: ColumnIndex, T: Column>(&self, column: I) -> Result<T> {
        let value = column
            .resolve_index(self.column_names)
            .and_then(|index| self.values.get(index))
            .ok_or_else(|| anyhow!("cannot read the column {column}: it does not exist"))?;
        Ok(T::from_value(*value).ok_or_else(|| {
            anyhow!("cannot read the column {column}: unexpected value {value:?}")
        })?)
    }
}

macro_rules! impl_for_tuples {
    ($(($($rust_type:ident $index:tt),*))*) => {$(
        impl<$($rust_type: Parameter),*> Params for ($($rust_type,)*) {
            fn to_values(&self) -> Vec<Value<'_>> {
                vec![$(self.$index.as_value()),*]
            }
        }

        impl<$($rust_type: Column),*> TryFrom<&Row<'_>> for ($($rust_type,)*) {
            type Error = StorageError;

            fn try_from(row: &Row) -> Result<Self> {
                Ok(($(row.get::<usize, _>($index)?,)*))
            }
        }
    )*};
}

impl_for_tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));
