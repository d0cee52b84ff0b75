//! Checks the module layers of the controller and the runner, as `docs/architecture.md` lists them.

use std::collections::BTreeSet;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

/// The top-level modules of each crate. A module may import only modules that come after it, which
/// rules out import cycles.
const CONTROLLER_LAYERS: &[&str] =
    &["server", "api", "runs", "github", "launchers", "auth", "metrics", "storage"];
const RUNNER_LAYERS: &[&str] =
    &["daemon", "job", "steps", "exec", "host", "toolkit", "client", "log", "workspace", "sys"];

/// A source file below a top-level module.
struct SourceFile {
    /// Relative to the crate's `src` directory.
    path: String,
    top_level_module: String,
    /// The number of modules between the crate root and the file's items.
    depth: usize,
    tokens: TokenStream,
}

fn read_source_files(crate_directory: &str) -> Vec<SourceFile> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(crate_directory).join("src");
    let paths = walkdir::WalkDir::new(&root).into_iter().map(|entry| entry.unwrap().into_path());
    paths
        .filter_map(|absolute_path| {
            let path = absolute_path.strip_prefix(&root).unwrap().to_str().unwrap();
            let module_path = path.strip_suffix(".rs").filter(|stem| *stem != "lib")?;
            let modules = Vec::from_iter(module_path.trim_end_matches("/mod").split('/'));
            Some(SourceFile {
                path: path.to_owned(),
                top_level_module: modules[0].to_owned(),
                depth: modules.len(),
                tokens: std::fs::read_to_string(&absolute_path).unwrap().parse().unwrap(),
            })
        })
        .collect()
}

/// Returns the names in the crate root that `tokens`, which are `depth` modules below the root,
/// refer to through `crate::` or a chain of `super::`.
fn find_root_names(tokens: TokenStream, depth: usize) -> BTreeSet<String> {
    let is_ident =
        |token: &TokenTree, name: &str| matches!(token, TokenTree::Ident(ident) if ident == name);
    let is_punct = |token: &TokenTree, character| matches!(token, TokenTree::Punct(punct) if punct.as_char() == character);
    let tokens = Vec::from_iter(tokens);
    let (mut names, mut super_count) = (BTreeSet::new(), 0);
    for (index, token) in tokens.iter().enumerate() {
        if let TokenTree::Group(group) = token {
            let is_inline_module = index >= 2 && is_ident(&tokens[index - 2], "mod");
            // The paths in `super::{..}` start one module closer to the root.
            let group_depth = (depth + usize::from(is_inline_module)).saturating_sub(super_count);
            names.extend(find_root_names(group.stream(), group_depth));
        }
        if is_ident(token, "super") {
            super_count += 1;
        } else if !is_punct(token, ':') {
            super_count = 0;
        }
        let is_root =
            is_ident(token, "crate") || (is_ident(token, "super") && super_count == depth);
        match &tokens[index + 1..] {
            [colon, _, TokenTree::Group(group), ..] if is_root && is_punct(colon, ':') => {
                let use_list = Vec::from_iter(group.stream());
                let paths = use_list.split(|token| is_punct(token, ','));
                names.extend(paths.filter_map(|path| path.first().map(ToString::to_string)));
            }
            [colon, _, name, ..] if is_root && is_punct(colon, ':') => {
                names.insert(name.to_string());
            }
            _ => {}
        }
    }
    names
}

fn contains_identifier(tokens: TokenStream, name: &str) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => ident == name,
        TokenTree::Group(group) => contains_identifier(group.stream(), name),
        _ => false,
    })
}

fn find_layer_violations(files: Vec<SourceFile>, layers: &[&str]) -> Vec<String> {
    let mut violations = Vec::new();
    for SourceFile { path, top_level_module, depth, tokens } in files {
        let Some(index) = layers.iter().position(|layer| *layer == top_level_module) else {
            violations.push(format!("{path} is in no layer"));
            continue;
        };
        let forbidden_names = find_root_names(tokens, depth)
            .into_iter()
            .filter(|name| !layers[index..].contains(&name.as_str()));
        violations.extend(forbidden_names.map(|name| format!("{path} imports {name}")));
    }
    violations
}

#[test]
fn modules_import_only_lower_layers() {
    for (crate_directory, layers) in [("controller", CONTROLLER_LAYERS), ("runner", RUNNER_LAYERS)]
    {
        let files = read_source_files(crate_directory);
        let modules = BTreeSet::from_iter(files.iter().map(|file| file.top_level_module.as_str()));
        assert_eq!(modules, layers.iter().copied().collect(), "the modules of {crate_directory}");
        assert_eq!(find_layer_violations(files, layers), [""; 0], "in {crate_directory}");
    }
}

#[test]
fn only_controller_api_uses_tonic() {
    let paths = read_source_files("controller")
        .into_iter()
        .filter(|file| file.top_level_module != "api")
        .filter_map(|file| contains_identifier(file.tokens, "tonic").then_some(file.path));
    assert_eq!(Vec::from_iter(paths), [""; 0]);
}

#[test]
fn layer_check_detects_each_form_of_import() {
    let source = "
        use crate::{low::A, listed::{B, C}};
        use super::{sibling, super::relative};
        pub(crate) fn call() { println!(\"{}\", crate::in_macro::VALUE) }
        mod tests { use super::super::other_sibling; use super::super::super::in_module; }
    ";
    let file = SourceFile {
        path: "middle/file.rs".into(),
        top_level_module: "middle".into(),
        depth: 2,
        tokens: source.parse().unwrap(),
    };
    assert_eq!(
        find_layer_violations(vec![file], &["listed", "middle", "low"]),
        ["in_macro", "in_module", "listed", "relative"]
            .map(|name| format!("middle/file.rs imports {name}"))
    );
}
