//! Splits an expression into tokens.

use super::ParseError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Token<'a> {
    /// An identifier or a number; the parser distinguishes them.
    Word(&'a str),
    /// The contents of a string literal, still escaped.
    StringLiteral(&'a str),
    Symbol(&'static str),
    End,
}

const SYMBOLS: [&str; 16] =
    ["==", "!=", "<=", ">=", "&&", "||", "(", ")", "[", "]", ",", ".", "*", "!", "<", ">"];

pub(super) fn tokenize(source: &str) -> Result<Vec<Token<'_>>, ParseError> {
    let mut tokens = Vec::new();
    let mut rest = source.trim_start();
    while let Some(first_char) = rest.chars().next() {
        let expects_operand = match tokens.last() {
            Some(Token::Symbol(symbol)) => !matches!(*symbol, ")" | "]" | "*" | "."),
            previous_token => previous_token.is_none(),
        };
        let is_number =
            matches!(first_char, '0'..='9' | '+' | '-') || (first_char == '.' && expects_operand);
        let symbol = SYMBOLS.into_iter().find(|symbol| rest.starts_with(symbol));
        let (token, length) = match symbol {
            Some(symbol) if !is_number => (Token::Symbol(symbol), symbol.len()),
            _ if first_char == '\'' => scan_string_literal(rest)?,
            _ => {
                let is_delimiter = |c: char| {
                    c.is_whitespace() || "()[],!<>=&|".contains(c) || (c == '.' && !is_number)
                };
                let tail = &rest[first_char.len_utf8()..];
                let length = first_char.len_utf8() + tail.find(is_delimiter).unwrap_or(tail.len());
                (Token::Word(&rest[..length]), length)
            }
        };
        tokens.push(token);
        rest = rest[length..].trim_start();
    }
    Ok(tokens)
}

fn scan_string_literal(source: &str) -> Result<(Token<'_>, usize), ParseError> {
    let mut end_index = 1;
    while let Some(quote_index) = source[end_index..].find('\'') {
        end_index += quote_index + 1;
        if !source[end_index..].starts_with('\'') {
            return Ok((Token::StringLiteral(&source[1..end_index - 1]), end_index));
        }
        end_index += 1;
    }
    Err(ParseError::UnterminatedString(source.to_owned()))
}
