//! A recursive descent parser for one expression.

use super::lexer::{Token, tokenize};
use super::{Comparison, Expr, Function, ParseError};
use crate::diagnostic::Suggestion;
use crate::value::{Value, parse_number};

pub const MAX_LENGTH: usize = 21_000;
pub(super) const MAX_DEPTH: usize = 50;
/// Limits parser recursion. Parentheses deepen the call stack without deepening the tree.
const MAX_NESTING: usize = 100;

/// Parses `source`. `allowed_names` lists the available contexts and restricted functions.
pub fn parse(source: &str, allowed_names: &[&str]) -> Result<Expr, ParseError> {
    if source.len() > MAX_LENGTH && source.encode_utf16().count() > MAX_LENGTH {
        return Err(ParseError::TooLong);
    }
    let mut parser =
        Parser { tokens: tokenize(source)?, token_index: 0, nesting_depth: 0, allowed_names };
    let tree = parser.parse_or()?;
    parser.expect_token(Token::End)?;
    Ok(tree.expr)
}

struct Tree {
    expr: Expr,
    depth: usize,
}

impl Tree {
    fn from_operand_depth(max_operand_depth: usize, expr: Expr) -> ParseResult {
        if max_operand_depth >= MAX_DEPTH {
            return Err(ParseError::TooDeep);
        }
        Ok(Self { expr, depth: max_operand_depth + 1 })
    }
}

type ParseResult = Result<Tree, ParseError>;

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    token_index: usize,
    nesting_depth: usize,
    allowed_names: &'a [&'a str],
}

impl<'a> Parser<'a> {
    fn peek(&self) -> Token<'a> {
        self.tokens.get(self.token_index).copied().unwrap_or(Token::End)
    }

    fn next_token(&mut self) -> Token<'a> {
        let token = self.peek();
        self.token_index += 1;
        token
    }

    fn consume_symbol(&mut self, symbol: &'static str) -> bool {
        let is_match = self.peek() == Token::Symbol(symbol);
        self.token_index += usize::from(is_match);
        is_match
    }

    fn expect_token(&mut self, expected: Token) -> Result<(), ParseError> {
        let actual = self.next_token();
        if actual == expected { Ok(()) } else { Err(create_unexpected_token_error(actual)) }
    }

    fn parse_or(&mut self) -> ParseResult {
        self.parse_chain("||", Self::parse_and)
    }

    fn parse_and(&mut self) -> ParseResult {
        self.parse_chain("&&", Self::parse_equality)
    }

    /// Parses operands that are separated by `symbol`. `a && (b && c)` is flattened to one node, so
    /// a long chain does not count toward `MAX_DEPTH`.
    fn parse_chain(
        &mut self,
        symbol: &'static str,
        parse_operand: fn(&mut Self) -> ParseResult,
    ) -> ParseResult {
        let mut tree = parse_operand(self)?;
        if self.peek() != Token::Symbol(symbol) {
            return Ok(tree);
        }
        let (mut operands, mut max_depth) = (Vec::new(), 0);
        loop {
            match (symbol, tree.expr) {
                ("&&", Expr::And(nested_operands)) | ("||", Expr::Or(nested_operands)) => {
                    max_depth = max_depth.max(tree.depth - 1);
                    operands.extend(nested_operands);
                }
                (_, other) => {
                    max_depth = max_depth.max(tree.depth);
                    operands.push(other);
                }
            }
            if !self.consume_symbol(symbol) {
                let create_node = if symbol == "&&" { Expr::And } else { Expr::Or };
                return Tree::from_operand_depth(max_depth, create_node(operands));
            }
            tree = parse_operand(self)?;
        }
    }

    fn parse_equality(&mut self) -> ParseResult {
        self.parse_comparisons(
            &[("==", Comparison::Equal), ("!=", Comparison::NotEqual)],
            Self::parse_relational,
        )
    }

    fn parse_relational(&mut self) -> ParseResult {
        use Comparison::{Greater, GreaterOrEqual, Less, LessOrEqual};
        let operators = [("<", Less), ("<=", LessOrEqual), (">", Greater), (">=", GreaterOrEqual)];
        self.parse_comparisons(&operators, Self::parse_unary)
    }

    fn parse_comparisons(
        &mut self,
        operators: &[(&'static str, Comparison)],
        parse_operand: fn(&mut Self) -> ParseResult,
    ) -> ParseResult {
        let mut left = parse_operand(self)?;
        while let Some(&(_, comparison)) =
            operators.iter().find(|(symbol, _)| self.consume_symbol(symbol))
        {
            let right = parse_operand(self)?;
            let expr = Expr::Compare(comparison, left.expr.into(), right.expr.into());
            left = Tree::from_operand_depth(left.depth.max(right.depth), expr)?;
        }
        Ok(left)
    }

    fn parse_unary(&mut self) -> ParseResult {
        self.nesting_depth += 1;
        if self.nesting_depth > MAX_NESTING {
            return Err(ParseError::TooDeep);
        }
        let tree = if self.consume_symbol("!") {
            self.parse_unary().and_then(|operand| {
                Tree::from_operand_depth(operand.depth, Expr::Not(operand.expr.into()))
            })
        } else {
            self.parse_primary()
        };
        self.nesting_depth -= 1;
        tree
    }

    fn parse_primary(&mut self) -> ParseResult {
        let create_literal = |value: Value| Tree::from_operand_depth(0, Expr::Literal(value));
        let base = match self.next_token() {
            Token::StringLiteral(text) => return create_literal(text.replace("''", "'").into()),
            Token::Word("null") => return create_literal(Value::Null),
            Token::Word(word @ ("true" | "false")) => {
                return create_literal((word == "true").into());
            }
            Token::Word("NaN") => return create_literal(f64::NAN.into()),
            Token::Word(word) if !parse_number(word).is_nan() => {
                return create_literal(parse_number(word).into());
            }
            Token::Word(name) if is_identifier(name) && self.consume_symbol("(") => {
                self.parse_call(name)?
            }
            Token::Word(name) if is_identifier(name) => self.parse_context(name)?,
            Token::Symbol("(") => {
                let inner_tree = self.parse_or()?;
                self.expect_token(Token::Symbol(")"))?;
                inner_tree
            }
            other => return Err(create_unexpected_token_error(other)),
        };
        self.parse_accessors(base)
    }

    fn parse_accessors(&mut self, mut base: Tree) -> ParseResult {
        loop {
            let key = if self.consume_symbol(".") {
                match self.next_token() {
                    Token::Symbol("*") => None,
                    Token::Word(name) if is_identifier(name) => {
                        Some(Tree::from_operand_depth(0, Expr::Literal(name.into()))?)
                    }
                    other => return Err(create_unexpected_token_error(other)),
                }
            } else if self.consume_symbol("[") {
                let key = if self.consume_symbol("*") { None } else { Some(self.parse_or()?) };
                self.expect_token(Token::Symbol("]"))?;
                key
            } else {
                return Ok(base);
            };
            base = match key {
                Some(key) => Tree::from_operand_depth(
                    base.depth.max(key.depth),
                    Expr::Index(base.expr.into(), key.expr.into()),
                )?,
                None => Tree::from_operand_depth(base.depth, Expr::Wildcard(base.expr.into()))?,
            };
        }
    }

    fn is_allowed(&self, name: &str) -> bool {
        self.allowed_names.iter().any(|allowed_name| allowed_name.eq_ignore_ascii_case(name))
    }

    fn parse_context(&self, name: &str) -> ParseResult {
        if !self.is_allowed(name) || Function::from_name(name).is_some_and(Function::is_restricted)
        {
            let contexts = self
                .allowed_names
                .iter()
                .copied()
                .filter(|name| Function::from_name(name).is_none());
            let suggestion = Suggestion::new(name, contexts);
            return Err(ParseError::UnavailableContext { name: name.to_owned(), suggestion });
        }
        Tree::from_operand_depth(0, Expr::Context(name.to_ascii_lowercase()))
    }

    fn parse_call(&mut self, name: &str) -> ParseResult {
        let function = Function::from_name(name).ok_or_else(|| ParseError::UnknownFunction {
            name: name.to_owned(),
            suggestion: Suggestion::new(name, Function::iter_names()),
        })?;
        if function.is_restricted() && !self.is_allowed(name) {
            return Err(ParseError::UnavailableFunction(name.to_owned()));
        }
        let (mut arguments, mut max_depth) = (Vec::new(), 0);
        while !self.consume_symbol(")") {
            if !arguments.is_empty() {
                self.expect_token(Token::Symbol(","))?;
            }
            let argument = self.parse_or()?;
            max_depth = max_depth.max(argument.depth);
            arguments.push(argument.expr);
        }
        // Status functions accept job names only in a job's `if`, where the `steps` context is
        // unavailable.
        function.check_arity(arguments.len(), !self.is_allowed("steps"))?;
        Tree::from_operand_depth(max_depth, Expr::Call(function, arguments))
    }
}

fn is_identifier(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
}

fn create_unexpected_token_error(token: Token) -> ParseError {
    match token {
        Token::End => ParseError::UnexpectedEnd,
        Token::Word(word) if word.starts_with('"') => {
            ParseError::DoubleQuotedString(word.to_owned())
        }
        Token::Word(text) | Token::StringLiteral(text) | Token::Symbol(text) => {
            ParseError::UnexpectedToken(text.to_owned())
        }
    }
}
