//! Expression values, with GitHub's type coercion rules.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Maximum nesting depth of user-supplied JSON: event payloads and the argument of `fromJSON`.
const MAX_INPUT_DEPTH: usize = 100;
/// Maximum nesting depth of contexts and matrices, which embed user-supplied JSON in other values.
const MAX_INTERNAL_DEPTH: usize = 2 * MAX_INPUT_DEPTH;

/// An expression value that is cheap to clone. Arrays and objects compare by identity, as on
/// GitHub.
#[derive(Clone, Debug, Default)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Number(f64),
    String(Arc<str>),
    Array(Arc<[Value]>),
    Object(Arc<Object>),
}

/// An insertion-ordered map. Key lookup ignores case unless `is_case_sensitive` is set.
#[derive(Clone, Debug, Default)]
pub struct Object {
    entries: IndexMap<String, Value>,
    is_case_sensitive: bool,
}

impl Object {
    pub fn into_case_sensitive(self) -> Self {
        Self { is_case_sensitive: true, ..self }
    }

    fn find_index(&self, key: &str) -> Option<usize> {
        match self.entries.get_index_of(key) {
            None if !self.is_case_sensitive => {
                let is_ascii = key.is_ascii();
                let is_same_key = |other_key: &String| {
                    if is_ascii {
                        other_key.eq_ignore_ascii_case(key)
                    } else {
                        fold_case(other_key).eq(fold_case(key))
                    }
                };
                self.entries.keys().position(is_same_key)
            }
            exact_index => exact_index,
        }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.find_index(key).map(|index| &self.entries[index])
    }

    /// Replaces the value that [`get`](Self::get) returns for `key`, or appends a new entry.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        match self.find_index(key) {
            Some(index) => self.entries[index] = value.into(),
            None => drop(self.entries.insert(key.to_owned(), value.into())),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.entries.iter().map(|(key, value)| (key.as_str(), value))
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

impl<K: Into<String>, V: Into<Value>> FromIterator<(K, V)> for Object {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let entries = pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        Self { entries, is_case_sensitive: false }
    }
}

impl Value {
    pub fn object<K: Into<String>, V: Into<Value>>(
        pairs: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        Object::from_iter(pairs).into()
    }

    /// Returns the property `key`, or null.
    pub fn get(&self, key: &str) -> &Value {
        match self {
            Self::Object(object) => object.get(key).unwrap_or(&Self::Null),
            _ => &Self::Null,
        }
    }

    /// Returns the value at a dotted `path` such as `pull_request.base.ref`, or null.
    pub fn get_path(&self, path: &str) -> &Value {
        path.split('.').fold(self, Self::get)
    }

    /// Sets the property `key`. A value that is not an object is replaced with an object.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        match self {
            Self::Object(object) => Arc::make_mut(object).set(key, value),
            other => *other = Self::object([(key, value)]),
        }
    }

    /// Returns the properties of an object, or an empty iterator for any other value.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &Value)> {
        let object = if let Self::Object(object) = self { Some(object) } else { None };
        object.into_iter().flat_map(|object| object.iter())
    }

    /// Returns the properties of an object, with each value converted to a string.
    pub fn text_entries(&self) -> impl Iterator<Item = (String, String)> {
        self.entries().map(|(key, value)| (key.to_owned(), value.to_string()))
    }

    /// Returns the items of an array. Null has no items, and any other value is treated as an array
    /// of one item.
    pub fn items(&self) -> &[Value] {
        match self {
            Self::Array(items) => items,
            Self::Null => &[],
            value => std::slice::from_ref(value),
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub fn is_primitive(&self) -> bool {
        !matches!(self, Self::Array(_) | Self::Object(_))
    }

    pub fn is_truthy(&self) -> bool {
        match self {
            Self::Null => false,
            Self::Bool(value) => *value,
            Self::Number(number) => *number != 0.0 && !number.is_nan(),
            Self::String(text) => !text.is_empty(),
            Self::Array(_) | Self::Object(_) => true,
        }
    }

    pub fn to_number(&self) -> f64 {
        match self {
            Self::Null => 0.0,
            Self::Bool(value) => f64::from(*value),
            Self::Number(number) => *number,
            Self::String(text) => parse_number(text),
            Self::Array(_) | Self::Object(_) => f64::NAN,
        }
    }

    pub fn to_text(&self) -> Cow<'_, str> {
        match self {
            Self::Null => "".into(),
            Self::Bool(value) => if *value { "true" } else { "false" }.into(),
            Self::Number(number) => format_number(*number).into(),
            Self::String(text) => Cow::Borrowed(text),
            Self::Array(_) => "Array".into(),
            Self::Object(_) => "Object".into(),
        }
    }

    /// Joins all non-empty leaf values with commas, as in a job's display name.
    pub fn to_label(&self) -> String {
        let parts: Vec<_> = match self {
            Self::Array(items) => items.iter().map(Self::to_label).collect(),
            Self::Object(object) => object.iter().map(|(_, item)| item.to_label()).collect(),
            leaf => return leaf.to_string(),
        };
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ")
    }

    /// Compares values as `<` and `==` do: strings ignore case, and values of different types are
    /// coerced to numbers.
    pub fn compare(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::String(a), Self::String(b)) => Some(fold_case(a).cmp(fold_case(b))),
            (Self::Array(a), Self::Array(b)) => Arc::ptr_eq(a, b).then_some(Ordering::Equal),
            (Self::Object(a), Self::Object(b)) => Arc::ptr_eq(a, b).then_some(Ordering::Equal),
            _ => self.to_number().partial_cmp(&other.to_number()),
        }
    }

    pub fn loosely_equals(&self, other: &Self) -> bool {
        self.compare(other) == Some(Ordering::Equal)
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self)
            .expect("JSON serialization cannot fail because all object keys are strings")
    }

    pub fn to_pretty_json(&self) -> String {
        serde_json::to_string_pretty(self)
            .expect("JSON serialization cannot fail because all object keys are strings")
    }
}

/// Maps each character to a single uppercase character, like .NET's `OrdinalIgnoreCase`.
pub(crate) fn fold_case(text: &str) -> impl Iterator<Item = char> {
    text.chars().map(|c| {
        let mut uppercase_chars = c.to_uppercase();
        if c == 'ı' || uppercase_chars.len() > 1 { c } else { uppercase_chars.next().unwrap_or(c) }
    })
}

/// Parses a decimal number with an optional sign and exponent, a `0x` hexadecimal number or a `0o`
/// octal number.
pub(crate) fn parse_numeric_literal(text: &str) -> Option<f64> {
    for (prefix, radix) in [("0x", 16), ("0o", 8)] {
        if let Some(digits) = text.strip_prefix(prefix).filter(|rest| !rest.starts_with('+')) {
            // GitHub parses these as 32-bit two's complement.
            return u32::from_str_radix(digits, radix).ok().map(|bits| f64::from(bits as i32));
        }
    }
    let is_numeric = text.bytes().all(|byte| byte.is_ascii_digit() || b"+-.eE".contains(&byte));
    if is_numeric { text.parse().ok() } else { None }
}

pub(crate) fn parse_number(text: &str) -> f64 {
    match text.trim() {
        "" => 0.0,
        "Infinity" | "+Infinity" => f64::INFINITY,
        "-Infinity" => f64::NEG_INFINITY,
        literal => parse_numeric_literal(literal).unwrap_or(f64::NAN),
    }
}

/// Formats `number` like .NET's `G15`: 15 significant digits, with an exponent outside the range
/// 0.0001 to 1e15.
fn format_number(number: f64) -> String {
    if number == 0.0 {
        return "0".into();
    }
    let scientific_notation = format!("{number:.14e}");
    let Some((mantissa, exponent)) = scientific_notation.split_once('e') else {
        return scientific_notation.replace("inf", "Infinity");
    };
    match exponent.parse::<i32>().unwrap_or(0) {
        -4..15 => scientific_notation.parse().unwrap_or(number).to_string(),
        exponent => {
            format!("{}E{exponent:+03}", mantissa.trim_end_matches('0').trim_end_matches('.'))
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.to_text())
    }
}

macro_rules! value_from {
    ($($source:ty: $name:ident => $value:expr,)*) => {$(
        impl From<$source> for Value {
            fn from($name: $source) -> Self {
                $value
            }
        }
    )*};
}

value_from! {
    bool: value => Self::Bool(value),
    f64: number => Self::Number(number),
    usize: count => Self::Number(count as f64),
    &str: text => Self::String(text.into()),
    String: text => Self::String(text.into()),
    &String: text => Self::String(text.as_str().into()),
    Vec<Value>: items => Self::Array(items.into()),
    Object: object => Self::Object(Arc::new(object)),
    &Value: value => value.clone(),
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => serializer.serialize_unit(),
            Self::Bool(value) => serializer.serialize_bool(*value),
            Self::Number(number) if number.fract() == 0.0 && number.abs() < 9e15 => {
                serializer.serialize_i64(*number as i64)
            }
            Self::Number(number) => serializer.serialize_f64(*number),
            Self::String(text) => serializer.serialize_str(text),
            Self::Array(items) => serializer.collect_seq(items.iter()),
            Self::Object(object) => serializer.collect_map(object.iter()),
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        DepthLimitedVisitor { depth: 0, max_depth: MAX_INTERNAL_DEPTH }.deserialize(deserializer)
    }
}

/// A user-supplied value. Its lower depth limit ensures that contexts which embed it can still be
/// deserialized.
pub struct InputValue(pub Value);

impl<'de> Deserialize<'de> for InputValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        DepthLimitedVisitor { depth: 0, max_depth: MAX_INPUT_DEPTH }
            .deserialize(deserializer)
            .map(Self)
    }
}

/// Parses JSON that gridci serialized. Unlike `serde_json::from_str`, it accepts the nesting depth
/// of every [`Value`].
pub fn parse_internal_json<T: de::DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    let mut deserializer = serde_json::Deserializer::from_str(text);
    deserializer.disable_recursion_limit();
    T::deserialize(&mut deserializer)
}

#[derive(Clone, Copy)]
struct DepthLimitedVisitor {
    depth: usize,
    max_depth: usize,
}

impl<'de> DeserializeSeed<'de> for DepthLimitedVisitor {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        if self.depth > self.max_depth {
            return Err(de::Error::custom(format!("nested deeper than {} levels", self.max_depth)));
        }
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_numbers {
    ($($method:ident: $number:ty),*) => {$(
        fn $method<E>(self, number: $number) -> Result<Value, E> {
            Ok(Value::Number(number as f64))
        }
    )*};
}

impl<'de> Visitor<'de> for DepthLimitedVisitor {
    type Value = Value;

    visit_numbers!(visit_i64: i64, visit_u64: u64, visit_i128: i128, visit_u128: u128, visit_f64: f64);

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(Self { depth: self.depth + 1, ..self })? {
            items.push(item);
        }
        Ok(items.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let mut object = Object::default();
        while let Some(key) = access.next_key()? {
            object
                .entries
                .insert(key, access.next_value_seed(Self { depth: self.depth + 1, ..self })?);
        }
        Ok(object.into())
    }
}
