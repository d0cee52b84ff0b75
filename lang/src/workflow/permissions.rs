//! The `permissions` of a job's token.

use itertools::{Itertools, izip};

use super::schema::PERMISSION_SCOPES;
use crate::diagnostic::Problems;
use crate::template::Template;
use crate::template::schema::Schema;

const LEVELS: [&str; 3] = ["none", "read", "write"];

/// The access level of each scope, as an index into [`LEVELS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Permissions([u8; PERMISSION_SCOPES.len()]);

impl Permissions {
    pub(super) fn read(parent: &Template, problems: &mut Problems) -> Option<Self> {
        let node = parent.get("permissions")?;
        if let Some(level) = node.get("id-token").filter(|level| level.as_str() == Some("write")) {
            let message = "gridci issues no OIDC tokens: a step that requests one will fail";
            problems.add_warning(level.position, message);
        }
        Some(Self(std::array::from_fn(|index| {
            let (scope, schema) = &PERMISSION_SCOPES[index];
            let can_write = matches!(schema, Schema::Keyword(levels) if levels.contains(&"write"));
            match node.get(scope).unwrap_or(node).as_str() {
                Some("write" | "write-all") if can_write => 2,
                Some("read" | "read-all" | "write-all") => 1,
                _ => 0,
            }
        })))
    }

    /// Returns each granted scope and whether it has write access.
    pub fn iter_granted_scopes(&self) -> impl Iterator<Item = (&'static str, bool)> {
        let scopes = PERMISSION_SCOPES.iter().zip(self.0).filter(|(_, level)| *level > 0);
        scopes.map(|((name, _), level)| (*name, level == 2))
    }

    pub fn can_write(&self, scope: &str) -> bool {
        PERMISSION_SCOPES.iter().zip(self.0).any(|((name, _), level)| *name == scope && level == 2)
    }

    /// Describes the permissions of `self` that exceed `limit`, or returns `None` if there are
    /// none.
    pub(crate) fn describe_excess(&self, limit: &Self) -> Option<String> {
        let description = izip!(PERMISSION_SCOPES, self.0, limit.0)
            .filter(|(_, requested_level, granted_level)| requested_level > granted_level)
            .map(|((scope, _), requested_level, granted_level)| {
                format!(
                    "{scope}: {} (granted: {})",
                    LEVELS[usize::from(requested_level)],
                    LEVELS[usize::from(granted_level)]
                )
            })
            .join(", ");
        (!description.is_empty()).then_some(description)
    }
}
