//! The rules for the repository, ref, object and artifact names that messages carry.

use std::collections::BTreeMap;

/// Returns true if `text` is a full object id, and therefore safe to pass to git.
pub fn is_object_id(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Returns true if `name` follows git's rules for a branch, tag or full ref, and cannot be parsed
/// as an option or a refspec.
pub fn is_ref_name(name: &str) -> bool {
    let is_valid_component = |component: &str| {
        !component.is_empty() && !component.starts_with('.') && !component.ends_with(".lock")
    };
    name.split('/').all(is_valid_component)
        && !name.starts_with('-')
        && !name.ends_with('.')
        && !name.contains("..")
        && !name.contains("@{")
        && !name.contains(|c: char| c.is_ascii_control() || " ~^:?*[\\".contains(c))
}

/// Returns true if `name` has the form `owner/name` and contains only characters that GitHub
/// allows.
pub fn is_repository_name(name: &str) -> bool {
    let is_valid_component = |component: &str| {
        (1..=100).contains(&component.len())
            && !matches!(component, "." | "..")
            && component.chars().all(is_repository_name_character)
    };
    name.split_once('/')
        .is_some_and(|(owner, name)| is_valid_component(owner) && is_valid_component(name))
}

pub fn is_repository_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

/// Inserts the ref `name`, and removes each ref that conflicts with it. For example,
/// `refs/heads/a` and `refs/heads/a/b` cannot coexist.
pub fn insert_ref(refs: &mut BTreeMap<String, String>, name: String, id: String) {
    for (index, _) in name.match_indices('/') {
        refs.remove(&name[..index]);
    }
    // `0` is the character after `/`.
    refs.extract_if(format!("{name}/")..format!("{name}0"), |_, _| true).for_each(drop);
    refs.insert(name, id);
}

const MAX_ARTIFACT_NAME_BYTES: usize = 255;

#[derive(Debug, thiserror::Error)]
pub enum ArtifactNameError {
    #[error("an artifact's name cannot contain {0:?}")]
    ForbiddenCharacter(char),
    #[error("'{0}' is not a valid artifact name")]
    Reserved(String),
    #[error("an artifact's name is limited to {MAX_ARTIFACT_NAME_BYTES} bytes")]
    TooLong,
}

/// Checks that `name` is a valid directory name, which it becomes when several artifacts are
/// downloaded.
pub fn check_artifact_name(name: &str) -> Result<(), ArtifactNameError> {
    let is_forbidden = |c: char| c.is_control() || "\":<>|*?\\/".contains(c);
    match name.chars().find(|&c| is_forbidden(c)) {
        Some(c) => Err(ArtifactNameError::ForbiddenCharacter(c)),
        None if matches!(name, "" | "." | "..") => Err(ArtifactNameError::Reserved(name.into())),
        None if name.len() > MAX_ARTIFACT_NAME_BYTES => Err(ArtifactNameError::TooLong),
        None => Ok(()),
    }
}
