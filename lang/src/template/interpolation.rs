//! Parses the `${{ }}` expressions in a string.

use std::sync::Arc;

use super::Kind;
use super::error::NodeError;
use crate::Value;
use crate::expr::{self, Expr, MAX_LENGTH};

const OPEN_DELIMITER: &str = "${{";

pub(super) fn parse(text: &Arc<str>, allowed_names: &[&str]) -> Result<Kind, NodeError> {
    if !text.contains(OPEN_DELIMITER) {
        return Ok(Kind::Scalar(Value::String(text.clone())));
    }
    let mut parts = Vec::new();
    // GitHub rewrites the text as one `format('…{0}…', …)` call and limits the length of that call.
    let mut format_call_length = "format('')".len();
    let mut rest = &**text;
    while !rest.is_empty() {
        let (literal, tail) = rest.split_at(rest.find(OPEN_DELIMITER).unwrap_or(rest.len()));
        if !literal.is_empty() {
            format_call_length +=
                literal.encode_utf16().count() + literal.matches(['\'', '{', '}']).count();
            parts.push(Expr::Literal(literal.into()));
        }
        let Some(tail) = tail.strip_prefix(OPEN_DELIMITER) else { break };
        let (source, remainder) =
            split_at_closing_delimiter(tail).ok_or(NodeError::UnterminatedExpression)?;
        match source.trim() {
            "" => return Err(NodeError::EmptyExpression),
            "insert" if parts.is_empty() && remainder.is_empty() => return Ok(Kind::Insert),
            "insert" => return Err(NodeError::InsertInString),
            source => {
                format_call_length += source.encode_utf16().count() + "{0}, ".len();
                parts.push(expr::parse(source, allowed_names)?);
            }
        }
        rest = remainder;
    }
    let expr = match <[Expr; 1]>::try_from(parts) {
        Ok([Expr::Literal(text @ Value::String(_))]) => return Ok(Kind::Scalar(text)),
        Ok([single_expr]) => single_expr,
        Err(_) if format_call_length > MAX_LENGTH => return Err(NodeError::InterpolationTooLong),
        Err(parts) => Expr::Concatenation(parts),
    };
    Ok(Kind::Expression(expr.into(), text.clone()))
}

fn split_at_closing_delimiter(text: &str) -> Option<(&str, &str)> {
    let mut is_in_string = false;
    let close_index = text.as_bytes().windows(2).position(|pair| {
        is_in_string ^= pair[0] == b'\'';
        !is_in_string && pair == b"}}"
    })?;
    Some((&text[..close_index], &text[close_index + 2..]))
}
