//! Parses workflow commands: `::name key=value::data`, and the legacy form `##[name]data`.

/// A parsed workflow command. `name` is in lower case, and `data` is unescaped.
#[derive(Debug, PartialEq, Eq)]
pub struct Command<'a> {
    pub name: String,
    properties: Vec<(&'a str, String)>,
    pub data: String,
}

const DATA_ESCAPES: &[(&str, &str)] = &[("%0D", "\r"), ("%0A", "\n")];
const PROPERTY_ESCAPES: &[(&str, &str)] =
    &[("%0D", "\r"), ("%0A", "\n"), ("%3A", ":"), ("%2C", ",")];
const LEGACY_ESCAPES: &[(&str, &str)] = &[("%0D", "\r"), ("%0A", "\n"), ("%3B", ";"), ("%5D", "]")];

impl<'a> Command<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let current_syntax_parts =
            line.trim_start().strip_prefix("::").and_then(|rest| rest.split_once("::"));
        let ((head, data), separator, property_escapes, data_escapes) = match current_syntax_parts {
            Some(parts) => (parts, ',', PROPERTY_ESCAPES, DATA_ESCAPES),
            None => {
                (line.split_once("##[")?.1.split_once(']')?, ';', LEGACY_ESCAPES, LEGACY_ESCAPES)
            }
        };
        let (name, properties) = head.split_once(' ').unwrap_or((head, ""));
        let properties = properties
            .split(separator)
            .filter_map(|property| property.trim_start().split_once('='));
        Some(Self {
            name: name.to_lowercase(),
            properties: properties
                .map(|(key, value)| (key, unescape(value.trim_end(), property_escapes)))
                .collect(),
            data: unescape(data, data_escapes),
        })
    }

    pub fn get_property(&self, key: &str) -> Option<&str> {
        let entry = self
            .properties
            .iter()
            .rfind(|(name, value)| name.eq_ignore_ascii_case(key) && !value.is_empty());
        entry.map(|(_, value)| value.as_str())
    }
}

fn unescape(text: &str, escapes: &[(&str, &str)]) -> String {
    escapes
        .iter()
        .chain(&[("%25", "%")])
        .fold(text.to_owned(), |text, (escape, character)| text.replace(escape, character))
}
