//! Extracts the literals that every match of a pattern must contain. The build script also includes
//! this module.

use std::cmp::Reverse;

use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, Hir, HirKind};

/// Minimum length of a literal that the prefilter can search for.
pub const MIN_LITERAL_BYTES: usize = 4;
/// A literal of this length is selective enough; longer ones are not preferred.
const SELECTIVE_LITERAL_BYTES: usize = 12;
/// Maximum number of strings to which a subpattern such as `[Ee]rror(?:s)?` is expanded.
const MAX_EXPANSIONS: usize = 16;
const MAX_LITERALS: usize = 128;

/// Returns a set of literals such that every match of `pattern` contains at least one, or an empty
/// set if there is none.
pub fn extract_literals(pattern: &str) -> Result<Vec<String>, Box<regex_syntax::Error>> {
    let tree = ParserBuilder::new().unicode(false).utf8(false).build().parse(pattern)?;
    let is_usable = |set: &Vec<String>| {
        set.len() <= MAX_LITERALS && compute_min_length(set) >= MIN_LITERAL_BYTES
    };
    Ok(extract_from_hir(&tree).filter(is_usable).unwrap_or_default())
}

fn extract_from_hir(tree: &Hir) -> Option<Vec<String>> {
    match tree.kind() {
        HirKind::Capture(group) => extract_from_hir(&group.sub),
        HirKind::Repetition(repetition) if repetition.min > 0 => extract_from_hir(&repetition.sub),
        HirKind::Alternation(branches) => {
            Some(branches.iter().map(extract_from_hir).collect::<Option<Vec<_>>>()?.concat())
        }
        HirKind::Concat(parts) => {
            let sequences = (0..parts.len())
                .flat_map(|start| expand_prefixes(&parts[start..]).take(SELECTIVE_LITERAL_BYTES));
            let sets = parts.iter().filter_map(extract_from_hir).chain(sequences);
            sets.max_by_key(|set| {
                (compute_min_length(set).min(SELECTIVE_LITERAL_BYTES), Reverse(set.len()))
            })
        }
        _ => expand_hir(tree),
    }
}

fn compute_min_length(set: &[String]) -> usize {
    set.iter().map(String::len).min().unwrap_or(0)
}

/// Returns every string that `tree` matches, or `None` if there are more than `MAX_EXPANSIONS`.
fn expand_hir(tree: &Hir) -> Option<Vec<String>> {
    let expansions = match tree.kind() {
        HirKind::Empty | HirKind::Look(_) => vec![String::new()],
        HirKind::Literal(literal) => vec![str::from_utf8(&literal.0).ok()?.to_owned()],
        HirKind::Class(Class::Bytes(class)) if class.is_ascii() => {
            let bytes = class.iter().flat_map(|range| range.start()..=range.end());
            bytes.map(|byte| char::from(byte).to_string()).collect()
        }
        HirKind::Capture(group) => expand_hir(&group.sub)?,
        HirKind::Repetition(repetition) if (repetition.min, repetition.max) == (0, Some(1)) => {
            [expand_hir(&repetition.sub)?, vec![String::new()]].concat()
        }
        HirKind::Alternation(branches) => {
            branches.iter().map(expand_hir).collect::<Option<Vec<_>>>()?.concat()
        }
        HirKind::Concat(parts) => expand_prefixes(parts).nth(parts.len() - 1)?,
        HirKind::Class(_) | HirKind::Repetition(_) => return None,
    };
    (expansions.len() <= MAX_EXPANSIONS).then_some(expansions)
}

/// Yields the expansions of successively longer prefixes of `parts`, until their number exceeds
/// `MAX_EXPANSIONS`.
fn expand_prefixes(parts: &[Hir]) -> impl Iterator<Item = Vec<String>> {
    parts.iter().scan(vec![String::new()], |prefixes, part| {
        let suffixes = expand_hir(part)
            .filter(|suffixes| prefixes.len() * suffixes.len() <= MAX_EXPANSIONS)?;
        *prefixes = prefixes
            .iter()
            .flat_map(|prefix| suffixes.iter().map(move |suffix| format!("{prefix}{suffix}")))
            .collect();
        Some(prefixes.clone())
    })
}
