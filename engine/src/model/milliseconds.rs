//! Serializes a `TimeDelta` as integer milliseconds, for `#[serde(with = "milliseconds")]`.

use chrono::TimeDelta;
use gridci_proto::decode_duration;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub fn serialize<S: Serializer>(duration: &TimeDelta, serializer: S) -> Result<S::Ok, S::Error> {
    duration.num_milliseconds().serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<TimeDelta, D::Error> {
    i64::deserialize(deserializer).map(decode_duration)
}

/// Serializes an `Option<TimeDelta>` as optional integer milliseconds.
pub mod option {
    use super::*;

    pub fn serialize<S: Serializer>(
        duration: &Option<TimeDelta>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        duration.as_ref().map(TimeDelta::num_milliseconds).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<TimeDelta>, D::Error> {
        Ok(Option::deserialize(deserializer)?.map(decode_duration))
    }
}
