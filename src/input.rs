//! Reads the files and directories that command-line arguments name.

use std::fs::{self, DirBuilder, File};
use std::io::Read;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

use crate::args::DataDir;

const MAX_FILE_BYTES: u64 = 32 << 20;

/// Reads a text file as UTF-8, or as UTF-16 if its byte order mark indicates that. The mark is
/// removed.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read_result =
        File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    read_result.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "{} is larger than the limit of {} MiB",
        path.display(),
        MAX_FILE_BYTES >> 20
    );
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, "{} is not UTF-8 text; save it as UTF-8", path.display());
    Ok(text.into_owned())
}

pub fn read_config<T: DeserializeOwned + Default>(path: Option<&PathBuf>) -> Result<T> {
    let Some(path) = path else { return Ok(T::default()) };
    let config: Option<T> =
        serde_yaml::from_str(&read_text(path)?).with_context(|| path.display().to_string())?;
    Ok(config.unwrap_or_default())
}

/// Reads a secrets file. Error messages contain the line number, but never the line's content.
pub fn read_secrets(path: &Path) -> Result<Vec<(String, String)>> {
    parse_secrets(&read_text(path)?).with_context(|| path.display().to_string())
}

/// Parses `NAME=value` lines, each with an optional `export` prefix. A quoted value may span lines.
/// Values that other dotenv parsers interpret inconsistently are rejected unless they are
/// single-quoted.
fn parse_secrets(text: &str) -> Result<Vec<(String, String)>> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n") + "\n";
    let mut secrets = Vec::new();
    let mut remaining_text = text.trim_start();
    while let Some((line, after_line)) = remaining_text.split_once('\n') {
        let line_offset = text.len() - remaining_text.len();
        let build_error = |reason: &str| {
            anyhow!("line {} {reason}", 1 + text[..line_offset].matches('\n').count())
        };
        if line.starts_with('#') {
            remaining_text = after_line.trim_start();
            continue;
        }
        let (name, value) = line.split_once('=').ok_or_else(|| build_error("is not NAME=VALUE"))?;
        let (value, after_value) = match value.trim_start().chars().next() {
            Some(quote @ ('"' | '\'')) => {
                let quoted_text = &remaining_text[line.len() - value.trim_start().len() + 1..];
                let (value, after_value) = quoted_text
                    .split_once(quote)
                    .ok_or_else(|| build_error("has an unterminated quote"))?;
                ensure!(
                    quote == '\'' || !value.contains('\\'),
                    build_error("has a backslash in double quotes; use single quotes")
                );
                let trailing_text = after_value.lines().next().unwrap_or_default().trim_start();
                ensure!(
                    trailing_text.is_empty() || trailing_text.starts_with('#'),
                    build_error("has text after its closing quote")
                );
                (value, after_value)
            }
            _ if value.contains(" #") || value.contains("\t#") => {
                return Err(build_error(
                    "has a '#' that may start a comment; put the value in quotes",
                ));
            }
            _ => (value.trim(), after_line),
        };
        secrets.push((
            name.strip_prefix("export ").unwrap_or(name).trim().to_owned(),
            value.to_owned(),
        ));
        remaining_text = after_value.trim_start();
    }
    Ok(secrets)
}

impl DataDir {
    pub fn resolve_path(&self) -> Result<PathBuf> {
        let data_home =
            std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
        let default_path = data_home
            .or_else(|| Some(std::env::home_dir()?.join(".local/share")))
            .map(|data_home| data_home.join("gridci"));
        Ok(std::path::absolute(
            self.data_dir
                .clone()
                .or(default_path)
                .context("cannot determine the home directory; specify --data-dir")?,
        )?)
    }

    pub fn create_if_missing(&self) -> Result<PathBuf> {
        let path = self.resolve_path()?;
        let create_directory = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            // If the directory is in a working tree, its key and logs must not be included in a
            // snapshot or commit.
            if fs::read_dir(&path)?.next().is_none() {
                fs::write(path.join(".gitignore"), "*\n")?;
            }
            std::io::Result::Ok(())
        };
        create_directory()
            .with_context(|| format!("cannot create the data directory {}", path.display()))?;
        Ok(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_secrets_accepts_common_dotenv_syntax() {
        let text =
            "# keys\r\nA=one$two#3 \r\n\r\nexport B = \"x=y\" # note\rC='line 1\r\n  line 2'\r\nD=";
        let expected = [("A", "one$two#3"), ("B", "x=y"), ("C", "line 1\n  line 2"), ("D", "")];
        assert_eq!(
            parse_secrets(text).unwrap(),
            expected.map(|(name, value)| (name.to_owned(), value.to_owned()))
        );
    }

    #[test]
    fn parse_error_reports_line_number_without_content() {
        assert_eq!(
            parse_secrets("A=1\nhunter2").unwrap_err().to_string(),
            "line 2 is not NAME=VALUE"
        );
        assert_eq!(
            parse_secrets("A=\"open").unwrap_err().to_string(),
            "line 1 has an unterminated quote"
        );
        for ambiguous_line in ["A=b # c", "A=\"b\\n\"", "A='b'c"] {
            assert!(parse_secrets(ambiguous_line).is_err(), "{ambiguous_line}");
        }
    }
}
