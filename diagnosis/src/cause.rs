//! The cause of a failure, and the key that identifies equal causes.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::{get_file_name, hash_parts, normalize_message};

/// The category of a failure cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Compile,
    Link,
    Configure,
    Dependency,
    Test,
    Crash,
    Docs,
    /// The GPU ran out of memory.
    GpuMemory,
    /// The binary, toolkit, driver and GPU are incompatible.
    GpuIncompatible,
    /// A GPU hardware fault.
    GpuFault,
    /// The host ran out of memory.
    OutOfMemory,
    Disk,
    Network,
    Timeout,
    #[default]
    Other,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Parses the kebab-case name. The error lists the valid names.
impl FromStr for Kind {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

impl Kind {
    /// Returns true if the host's hardware or resources caused the failure, regardless of how the
    /// program reported it.
    pub(crate) fn is_infrastructure_failure(self) -> bool {
        use Kind::*;
        matches!(self, GpuMemory | GpuIncompatible | GpuFault | OutOfMemory | Disk)
    }
}

/// An error in a job's log that explains its failure.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    pub kind: Kind,
    /// A single line of at most 1,000 bytes.
    pub message: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The number of times that the error was reported, at any source location.
    pub count: u64,
    /// The 1-based log line of the first report.
    pub log_line: u64,
    /// The byte offset of the first report in the log.
    pub offset: u64,
    /// The GPU architecture that the error applies to, such as `gfx1030` or `sm_90`.
    pub gpu_target: Option<String>,
}

impl Cause {
    /// Returns a key that ignores the parts that vary between cells and commits: line numbers,
    /// directories, addresses, times and sizes.
    pub fn compute_key(&self) -> Key {
        Key::new(&self.kind.to_string(), self.file.as_deref(), &self.message)
    }
}

/// Formats as `file:line: message`, omitting `file` and `line` if they are `None`.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{file}:{line}: {}", self.message),
            (Some(file), None) => write!(f, "{file}: {}", self.message),
            (None, _) => f.write_str(&self.message),
        }
    }
}

/// Identifies a cause or a warning across cells and commits. It has 53 bits, so JSON and SQL
/// represent it exactly as a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(pub u64);

impl Key {
    pub(crate) fn new(category: &str, file: Option<&str>, message: &str) -> Self {
        let file = normalize_message(get_file_name(file.unwrap_or_default()));
        let message = normalize_message(message);
        Self(hash_parts(&[category.as_bytes(), file.as_bytes(), message.as_bytes()]) >> 11)
    }
}
