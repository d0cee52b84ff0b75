//! Parses YAML as GitHub does: with the 1.2 core schema, with aliases expanded to copies, and
//! without merge keys.

use std::borrow::Cow;
use std::collections::HashMap;

use granit_parser::{ErrorKind, Event, Marker, Parser, ScalarStyle, Span, StrInput, Tag};

use crate::diagnostic::{Position, Problem, sanitize_text};
use crate::template::{Kind, Template};
use crate::value::{Value, parse_numeric_literal};

const MAX_CHARACTERS: usize = 1024 * 1024;
const MAX_DEPTH: usize = 50;
const MAX_UNSEPARATED_COMMENTS: usize = 20;
const MAX_NODES: usize = 50_000;
const MAX_EXPANDED_BYTES: usize = 10 * 1024 * 1024;

pub(crate) fn parse(source: &str) -> Result<Template, Problem> {
    if source.chars().nth(MAX_CHARACTERS).is_some() {
        let message = format!("the file is longer than the limit of {MAX_CHARACTERS} characters");
        return Err(Problem::error(Position::START, message));
    }
    let mut source = Cow::from(source.trim_start_matches('\u{feff}'));
    for _ in 0..MAX_UNSEPARATED_COMMENTS {
        let mut reader = Reader::new(&source);
        let result = reader.parse_document();
        // GitHub's parser accepts a comment directly after `]` or a quote, so insert the missing
        // space and retry.
        let Some(offset) = reader.unseparated_comment_offset else { return result };
        drop(reader);
        source.to_mut().insert(offset, ' ');
    }
    Reader::new(&source).parse_document()
}

/// The size of a node after alias expansion.
#[derive(Clone, Copy, Default)]
struct Size {
    node_count: usize,
    byte_count: usize,
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, (Template, Size)>,
    total_size: Size,
    source: &'a str,
    /// The end positions of the previous event and the current event.
    event_ends: [Marker; 2],
    /// The offset of a `#` that caused a parse error because no space precedes it.
    unseparated_comment_offset: Option<usize>,
}

impl<'a> Reader<'a> {
    fn new(source: &'a str) -> Self {
        let (parser, event_ends) = (Parser::new_from_str(source), [Marker::new(0, 1, 0); 2]);
        Self {
            parser,
            anchors: HashMap::new(),
            total_size: Size::default(),
            source,
            event_ends,
            unseparated_comment_offset: None,
        }
    }

    /// Returns the position of the `|` or `>` of a block scalar. GitHub reports that position,
    /// whereas the parser reports the first content line.
    fn find_block_header(&self) -> Option<Position> {
        let previous_end = to_position(&self.event_ends[0]);
        let rest = self.source.get(self.event_ends[0].byte_offset()?..)?;
        rest.lines().zip(previous_end.line..).find_map(|(text, line)| {
            let offset =
                text.chars().take_while(|&c| c != '#').position(|c| c == '|' || c == '>')?;
            Some(Position {
                line,
                column: offset + if line == previous_end.line { previous_end.column } else { 1 },
            })
        })
    }

    fn next_event(&mut self) -> Result<(Event<'a>, Span), Problem> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => {
                self.event_ends = [self.event_ends[1], span.end];
                Ok((event, span))
            }
            Some(Err(error)) => {
                let is_unseparated_comment = matches!(error.kind(), ErrorKind::CommentNotSeparated);
                self.unseparated_comment_offset =
                    error.marker().byte_offset().filter(|_| is_unseparated_comment);
                let position = to_position(error.marker());
                let mut nearby_lines =
                    self.source.lines().zip(1..).skip(position.line.saturating_sub(2)).take(2);
                let no_break_space_line = nearby_lines.find(|(text, _)| text.contains('\u{a0}'));
                let hint = no_break_space_line.map(|(_, line)| {
                    format!("; line {line} has a no-break space, which YAML does not treat as whitespace")
                });
                Err(Problem::error(
                    position,
                    format!("invalid YAML: {}{}", error.info(), hint.unwrap_or_default()),
                ))
            }
            None => Err(Problem::error(Position::START, "invalid YAML: unexpected end of file")),
        }
    }

    fn parse_document(&mut self) -> Result<Template, Problem> {
        let mut root = None;
        loop {
            match self.next_event()? {
                (Event::StreamEnd { .. }, _) => {
                    return root
                        .ok_or_else(|| Problem::error(Position::START, "the file is empty"));
                }
                (Event::DocumentStart { .. }, span) if root.is_some() => {
                    let message = "a second YAML document starts here; a file may contain only one";
                    return Err(Problem::error(to_position(&span.start), message));
                }
                (Event::DocumentStart { .. }, _) => root = self.parse_node(1)?,
                _ => {}
            }
        }
    }

    /// Parses the next node. Returns `None` at the end of a collection.
    fn parse_node(&mut self, depth: usize) -> Result<Option<Template>, Problem> {
        let (event, span) = self.next_event()?;
        let is_block = matches!(
            event.scalar(),
            Some((_, ScalarStyle::Literal { .. } | ScalarStyle::Folded { .. }))
        );
        let position = is_block
            .then(|| self.find_block_header())
            .flatten()
            .unwrap_or(to_position(&span.start));
        let size_before = self.total_size;
        let anchor = event.anchor_id();
        let kind = match event {
            Event::Alias { anchor_id, .. } => {
                return self.expand_alias(anchor_id, depth, position).map(Some);
            }
            Event::Scalar { value, style, tag, .. } => {
                self.add_size(Size { node_count: 1, byte_count: value.len() }, position)?;
                let value = parse_scalar(&value, style, tag.as_deref());
                Kind::Scalar(value.map_err(|error| Problem::error(position, error))?)
            }
            Event::SequenceStart { .. } => Kind::Sequence(self.parse_children(depth, position)?),
            Event::MappingStart { .. } => Kind::Mapping(
                itertools::Itertools::tuples(self.parse_children(depth, position)?.into_iter())
                    .collect(),
            ),
            _ => return Ok(None),
        };
        let node = Template::new(position, kind);
        if let Some(anchor) = anchor {
            let size = Size {
                node_count: self.total_size.node_count - size_before.node_count,
                byte_count: self.total_size.byte_count - size_before.byte_count,
            };
            self.anchors.insert(anchor, (node.clone(), size));
        }
        Ok(Some(node))
    }

    fn parse_children(
        &mut self,
        depth: usize,
        position: Position,
    ) -> Result<Vec<Template>, Problem> {
        check_depth(depth, position)?;
        // GitHub counts the start and the end of a collection as two nodes.
        self.add_size(Size { node_count: 2, byte_count: 0 }, position)?;
        std::iter::from_fn(|| self.parse_node(depth + 1).transpose()).collect()
    }

    fn expand_alias(
        &mut self,
        anchor: usize,
        depth: usize,
        position: Position,
    ) -> Result<Template, Problem> {
        let Some((node, size)) = self.anchors.get(&anchor).cloned() else {
            return Err(Problem::error(
                position,
                "this alias is recursive: it is inside its own anchor",
            ));
        };
        self.add_size(size, position)?;
        check_depth(depth + compute_height(&node) - 1, position)?;
        Ok(node)
    }

    fn add_size(&mut self, size: Size, position: Position) -> Result<(), Problem> {
        self.total_size.node_count += size.node_count;
        self.total_size.byte_count += size.byte_count;
        if self.total_size.node_count > MAX_NODES || self.total_size.byte_count > MAX_EXPANDED_BYTES
        {
            let message = format!(
                "after alias expansion, the file exceeds the limit of {MAX_NODES} YAML nodes or {} MiB",
                MAX_EXPANDED_BYTES >> 20
            );
            return Err(Problem::error(position, message));
        }
        Ok(())
    }
}

fn check_depth(depth: usize, position: Position) -> Result<(), Problem> {
    if depth > MAX_DEPTH {
        return Err(Problem::error(
            position,
            format!("nested deeper than the limit of {MAX_DEPTH} levels"),
        ));
    }
    Ok(())
}

fn compute_height(node: &Template) -> usize {
    node.children().map(|child| 1 + compute_height(child)).max().unwrap_or(0)
}

fn to_position(marker: &Marker) -> Position {
    Position { line: marker.line().max(1), column: marker.col() + 1 }
}

#[derive(Debug, thiserror::Error)]
enum TagError {
    #[error("the tag !!{kind} needs an unquoted {kind}, not '{}'", sanitize_text(.text))]
    InvalidValue { kind: String, text: String },
    #[error("GitHub does not support the tag {0}")]
    Unsupported(String),
}

fn parse_scalar(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value, TagError> {
    let is_plain = matches!(style, ScalarStyle::Plain { .. });
    let Some(tag) = tag else {
        return Ok(if is_plain { resolve_plain_scalar(text) } else { text.into() });
    };
    match (tag.core_suffix(), resolve_plain_scalar(text)) {
        (Some("str"), _) => Ok(text.into()),
        (Some("bool"), value @ Value::Bool(_))
        | (Some("null"), value @ Value::Null)
        | (Some("float"), value @ Value::Number(_))
            if is_plain =>
        {
            Ok(value)
        }
        (Some("int"), value @ Value::Number(_)) if is_plain && !text.contains('.') => Ok(value),
        (Some(kind @ ("bool" | "null" | "float" | "int")), _) => {
            Err(TagError::InvalidValue { kind: kind.to_owned(), text: text.to_owned() })
        }
        _ => Err(TagError::Unsupported(tag.original().to_string())),
    }
}

fn resolve_plain_scalar(text: &str) -> Value {
    match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" => true.into(),
        "false" | "False" | "FALSE" => false.into(),
        ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" => f64::INFINITY.into(),
        "-.inf" | "-.Inf" | "-.INF" => f64::NEG_INFINITY.into(),
        ".nan" | ".NaN" | ".NAN" => f64::NAN.into(),
        _ => parse_numeric_literal(text).map_or_else(|| text.into(), Value::Number),
    }
}
