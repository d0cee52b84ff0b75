//! Converts `rules/*.yml` to JSON and adds the required literals of each pattern. At run time, a
//! job then parses no YAML and compiles only the patterns whose literals occur in its log.

#![allow(clippy::disallowed_methods, reason = "clippy.toml restricts only the library")]

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use serde_json::{Map, Value};

#[path = "src/rules/literals.rs"]
mod literals;

/// Rule files in order of precedence: the first rule that matches a line classifies it.
const RULE_FILES: [&str; 9] = [
    "shells",
    "tests",
    "compilers",
    "builds",
    "packages",
    "programs",
    "symptoms",
    "possible_errors",
    "last_line",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=rules");
    let mut all_rules = Vec::new();
    for file in RULE_FILES {
        let text = fs::read_to_string(format!("rules/{file}.yml"))?;
        let rules: Vec<Map<String, Value>> =
            serde_yaml::from_str(&text).map_err(|error| format!("{file}.yml: {error}"))?;
        for mut rule in rules {
            // Skip rules that list their own, more selective `literals`, and `ends-log` rules,
            // which run only once and need no prefilter.
            if rule.contains_key("literals") || rule.contains_key("ends-log") {
                all_rules.push(rule);
                continue;
            }
            let pattern =
                rule.get("pattern").and_then(Value::as_str).ok_or("a rule has no pattern")?;
            let literals =
                literals::extract_literals(pattern).map_err(|error| error.to_string())?;
            if literals.is_empty()
                && !["prefix", "ends-traceback"].iter().any(|key| rule.contains_key(*key))
            {
                return Err(format!("{pattern} has no literal, and would run on every line").into());
            }
            rule.insert("literals".into(), literals.into());
            all_rules.push(rule);
        }
    }
    fs::write(
        Path::new(&env::var("OUT_DIR")?).join("rules.json"),
        serde_json::to_string(&all_rules)?,
    )?;
    Ok(())
}
