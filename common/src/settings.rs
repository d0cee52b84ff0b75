//! Deserializers for the durations and sizes in the controller's and the runner's settings.

use std::time::Duration;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

pub fn deserialize_duration<'de, D: Deserializer<'de>, T: From<Duration>>(
    deserializer: D,
) -> Result<T, D::Error> {
    let text = String::deserialize(deserializer)?;
    let parsed_duration =
        humantime::parse_duration(&text).ok().filter(|duration| duration.as_secs() < 1 << 32);
    let build_error = || Error::custom(format!("'{text}' is not a duration such as 90s or 5m"));
    parsed_duration.map(T::from).ok_or_else(build_error)
}

pub fn deserialize_size<'de, D: Deserializer<'de>, T: From<u64>>(
    deserializer: D,
) -> Result<T, D::Error> {
    let text = String::deserialize(deserializer)?;
    let parsed_size = text.parse::<bytesize::ByteSize>().map(|size| size.as_u64().into());
    parsed_size.map_err(|_| Error::custom(format!("'{text}' is not a size such as 500MB or 10GiB")))
}
