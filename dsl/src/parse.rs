//! Parses a file into a syntax tree. Pest matches the grammar, and this module converts the
//! resulting *pairs*, each of which is a rule and the text that it matched.

use std::iter::Peekable;

use itertools::Itertools;
use pest::Parser;

use crate::ast::*;
use crate::diagnostic::Diagnostic;
use crate::grammar::{Grammar, Rule};
use crate::sources::{FileId, Source, Span};
use crate::{declarations, syntax_error};

/// The most operands and operators in one expression. This bounds the depth of its tree.
const MAX_EXPRESSION_PARTS: usize = 256;

pub type Pair<'a> = pest::iterators::Pair<'a, Rule>;
type Parsed<T> = Result<T, Diagnostic>;

#[derive(Default)]
pub struct File {
    pub imports: Vec<(String, Span)>,
    pub items: Vec<Item>,
}

/// Returns the pair of the whole file.
pub fn match_grammar(file: FileId, source: &Source) -> Result<Pair<'_>, Vec<Diagnostic>> {
    syntax_error::check_nesting(file, source).map_err(|error| vec![error])?;
    let pairs = Grammar::parse(Rule::file, &source.text);
    Ok(next(&mut pairs.map_err(|error| syntax_error::explain(file, source, error))?))
}

pub fn parse(file: FileId, source: &Source) -> Result<File, Vec<Diagnostic>> {
    let builder = Builder { file };
    let mut parsed = File::default();
    for pair in children(match_grammar(file, source)?) {
        match pair.as_rule() {
            Rule::import => {
                let path = next(&mut children(pair));
                parsed.imports.push((unquote(&path), builder.span(&path)));
            }
            _ => parsed.items.push(builder.item(pair).map_err(|error| vec![error])?),
        }
    }
    Ok(parsed)
}

/// A pair's children, without the keywords and punctuation that the syntax tree does not need.
fn children(pair: Pair<'_>) -> impl Iterator<Item = Pair<'_>> {
    use Rule::*;
    pair.into_inner().filter(|child| {
        let is_token = child.clone().into_inner().next().is_none();
        !is_token
            || matches!(
                child.as_rule(),
                name | integer
                    | decimal
                    | literal
                    | boolean
                    | string
                    | prefix
                    | operator
                    | dots
                    | on_kw
                    | lane_kw
                    | via_kw
            )
    })
}

fn next<'a>(pairs: &mut impl Iterator<Item = Pair<'a>>) -> Pair<'a> {
    pairs.next().expect("the grammar requires it")
}

fn unquote(string: &Pair) -> String {
    string.as_str().trim_matches('"').into()
}

struct Builder {
    file: FileId,
}

impl Builder {
    fn span(&self, pair: &Pair) -> Span {
        let start = pair.as_span().start();
        // If a pair ends in an optional part, its span includes the blanks and the comment after
        // it. Use the end of its last child instead.
        let last = pair.clone().into_inner().last();
        let end = last.map_or(pair.as_span().end(), |last| self.span(&last).end as usize);
        Span::new(self.file, start..end)
    }

    fn name(&self, pair: Pair) -> Name {
        Name { text: pair.as_str().into(), span: self.span(&pair), binding: Binding::Unresolved }
    }

    fn item(&self, pair: Pair) -> Parsed<Item> {
        let rule = pair.as_rule();
        let mut parts = children(pair).peekable();
        let name = self.name(next(&mut parts));
        if rule == Rule::constant {
            let value = self.expression(next(&mut parts))?;
            let body = vec![Statement { span: value.span, kind: StatementKind::Return(value) }];
            let (kind, parameters) = (ItemKind::Constant, Vec::new());
            return Ok(Item { name, kind, parameters, body, locals: 0 });
        }
        let parameters = parts.next_if(|part| part.as_rule() == Rule::parameters);
        let parameters = parameters.into_iter().flat_map(children);
        let parameters = parameters.map(|parameter| self.parameter(parameter)).try_collect()?;
        let kind = match rule {
            Rule::algorithm => {
                let collective = self.name(next(&mut parts));
                let arguments = parts.next_if(|part| part.as_rule() == Rule::arguments);
                let arguments = arguments.map(|list| self.arguments(list)).transpose()?;
                ItemKind::Algorithm { collective, arguments: arguments.unwrap_or_default() }
            }
            Rule::collective => {
                let inputs = self.side(next(&mut parts), false)?;
                let all: Vec<_> =
                    inputs.into_iter().chain(self.side(next(&mut parts), true)?).collect();
                declarations::check_names(&all)?;
                ItemKind::Collective(all)
            }
            _ => ItemKind::Function,
        };
        Ok(Item { name, kind, parameters, body: self.block(next(&mut parts))?, locals: 0 })
    }

    /// Builds the declarations before or after the arrow of a collective's header.
    fn side(&self, pair: Pair, is_output: bool) -> Parsed<Vec<Declaration>> {
        let declaration = |pair| {
            let mut parts = children(pair).peekable();
            let name = self.name(next(&mut parts));
            let size = parts.next_if(|part| part.as_rule() == Rule::expression);
            let size = size.map(|size| self.expression(size)).transpose()?;
            let words = parts.peeking_take_while(|part| part.as_rule() == Rule::name);
            let words = words.map(|word| self.name(word)).collect_vec();
            let default = parts.next().map(|it| it.as_str().parse().expect("it is a number"));
            declarations::declare(name, size, &words, default, is_output)
        };
        children(pair).map(declaration).collect()
    }

    fn parameter(&self, pair: Pair) -> Parsed<Parameter> {
        let mut parts = children(pair).peekable();
        let name = self.name(next(&mut parts));
        let mut optional = |rule| {
            let part = parts.next_if(|part| part.as_rule() == rule);
            part.map(|part| self.expression(next(&mut children(part)))).transpose()
        };
        Ok(Parameter { name, default: optional(Rule::default)?, choices: optional(Rule::choices)? })
    }

    fn arguments(&self, pair: Pair) -> Parsed<Vec<Argument>> {
        let argument = |pair| {
            let mut parts = children(pair).peekable();
            let name =
                parts.next_if(|part| part.as_rule() == Rule::name).map(|name| self.name(name));
            let value = match next(&mut parts) {
                text if text.as_rule() == Rule::string => {
                    Expr { kind: ExprKind::Text(unquote(&text).into()), span: self.span(&text) }
                }
                value => self.expression(value)?,
            };
            Ok(Argument { name, value })
        };
        children(pair).map(argument).collect()
    }

    fn block(&self, pair: Pair) -> Parsed<Vec<Statement>> {
        children(pair).map(|statement| self.statement(statement)).collect()
    }

    fn statement(&self, pair: Pair) -> Parsed<Statement> {
        let mut parts = children(pair).peekable();
        let mut hints = Vec::new();
        while let Some(hint) = parts.next_if(|part| part.as_rule() == Rule::hint) {
            let mut parts = children(hint);
            let (keyword, value) = (next(&mut parts).as_rule(), next(&mut parts));
            hints.push(match keyword {
                Rule::on_kw => Hint::On(self.expression(value)?),
                Rule::lane_kw => Hint::Lane(self.expression(value)?),
                _ => Hint::Via(self.name(value)),
            });
        }
        let pair = next(&mut parts);
        let span = self.span(&pair);
        let statement = Statement { kind: self.statement_kind(pair)?, span };
        if hints.is_empty() {
            return Ok(statement);
        }
        Ok(Statement { kind: StatementKind::Hinted(hints, Box::new(statement)), span })
    }

    fn statement_kind(&self, pair: Pair) -> Parsed<StatementKind> {
        use StatementKind::*;
        let rule = pair.as_rule();
        if rule == Rule::block {
            return Ok(Block(self.block(pair)?));
        }
        let parts = &mut children(pair);
        Ok(match rule {
            Rule::let_ => Let(self.pattern(next(parts)), self.expression(next(parts))?),
            Rule::for_ => For(
                self.pattern(next(parts)),
                self.expression(next(parts))?,
                self.block(next(parts))?,
            ),
            Rule::if_ => {
                let (arms, otherwise) = self.arms(parts, Self::block)?;
                If(arms, otherwise.unwrap_or_default())
            }
            Rule::step => Step(self.block(next(parts))?),
            Rule::scratch => Scratch(
                self.name(next(parts)),
                self.expression(next(parts))?,
                parts.next().map(|word| declarations::element(&self.name(word))).transpose()?,
            ),
            Rule::require => Require(self.expression(next(parts))?, unquote(&next(parts))),
            Rule::return_ => Return(self.expression(next(parts))?),
            _ => match (self.expression(next(parts))?, parts.next()) {
                (target, Some(value)) => Assign(target, self.expression(value)?),
                (call, None) => Evaluate(call),
            },
        })
    }

    /// The conditions and bodies of an `if`, and the body of its `else`.
    #[expect(clippy::type_complexity, reason = "a pair of the two parts")]
    fn arms<'a, T>(
        &self,
        parts: &mut impl Iterator<Item = Pair<'a>>,
        body: impl Fn(&Self, Pair<'a>) -> Parsed<T>,
    ) -> Parsed<(Vec<(Expr, T)>, Option<T>)> {
        let mut arms = Vec::new();
        loop {
            match (parts.next(), parts.next()) {
                (Some(condition), Some(then)) => {
                    arms.push((self.expression(condition)?, body(self, then)?))
                }
                (last, _) => return Ok((arms, last.map(|last| body(self, last)).transpose()?)),
            }
        }
    }

    fn pattern(&self, pair: Pair) -> Pattern {
        let span = self.span(&pair);
        match children(pair).exactly_one() {
            Ok(name) => Pattern::Name(self.name(name)),
            Err(parts) => Pattern::Tuple(parts.map(|part| self.pattern(part)).collect(), span),
        }
    }

    fn expression(&self, pair: Pair) -> Parsed<Expr> {
        if pair.clone().into_inner().len() > MAX_EXPRESSION_PARTS {
            let message = format!("an expression has at most {MAX_EXPRESSION_PARTS} parts");
            return Err(
                Diagnostic::new(self.span(&pair), message).hint("split it with `let`".to_string())
            );
        }
        self.climb(&mut children(pair).peekable(), 0)
    }

    /// Builds an expression by precedence climbing. It stops at the first operator whose precedence
    /// is below `least`.
    fn climb<'a>(
        &self,
        parts: &mut Peekable<impl Iterator<Item = Pair<'a>>>,
        least: u8,
    ) -> Parsed<Expr> {
        let first = next(parts);
        let start = self.span(&first);
        let mut left = match (first.as_rule(), first.as_str()) {
            (Rule::prefix, sign) => {
                let is_not = sign == "not";
                let inner =
                    self.climb(parts, if is_not { Operator::NOT } else { Operator::NEGATE })?;
                let build = if is_not { ExprKind::Not } else { ExprKind::Negate };
                Expr { span: start.to(inner.span), kind: build(Box::new(inner)) }
            }
            _ => self.primary(first)?,
        };
        while let Some(suffix) = parts.next_if(|part| part.as_rule() != Rule::operator) {
            left = Expr { span: start.to(self.span(&suffix)), kind: self.suffix(left, suffix)? };
        }
        let operator =
            |pair: &Pair| pair.as_str().parse::<Operator>().expect("the grammar lists them");
        while let Some(pair) = parts.next_if(|part| operator(part).precedence() >= least) {
            let operator = operator(&pair);
            let groups_left = operator != Operator::Power;
            let right = self.climb(parts, operator.precedence() + u8::from(groups_left))?;
            let span = start.to(right.span);
            left = Expr { span, kind: ExprKind::Binary(operator, Box::new([left, right])) };
        }
        Ok(left)
    }

    fn suffix(&self, left: Expr, suffix: Pair) -> Parsed<ExprKind> {
        if suffix.as_rule() == Rule::arguments {
            return Ok(ExprKind::Call(Box::new(left), self.arguments(suffix)?));
        }
        let mut parts = children(suffix).peekable();
        let mut bound = || {
            let bound = parts.next_if(|part| part.as_rule() == Rule::expression);
            let bound = bound.map(|bound| self.expression(bound)).transpose();
            bound.map(|bound| (bound, parts.next().is_some()))
        };
        Ok(match bound()? {
            (Some(index), false) => ExprKind::Index(Box::new([left, index])),
            (start, _) => {
                let (start, end) = (start.map(Box::new), bound()?.0.map(Box::new));
                ExprKind::Slice { of: Box::new(left), start, end }
            }
        })
    }

    fn primary(&self, pair: Pair) -> Parsed<Expr> {
        let span = self.span(&pair);
        let kind = match pair.as_rule() {
            Rule::integer => {
                let number = pair.as_str().replace('_', "").parse();
                ExprKind::Integer(
                    number.map_err(|_| {
                        Diagnostic::new(span, "this number does not fit in 64 bits")
                    })?,
                )
            }
            Rule::decimal => match pair.as_str().parse::<f32>() {
                Ok(number) if number.is_finite() => ExprKind::Decimal(number),
                _ => return Err(Diagnostic::new(span, "this number does not fit in an f32")),
            },
            Rule::boolean => ExprKind::Boolean(pair.as_str() == "true"),
            Rule::name => ExprKind::Name(self.name(pair)),
            Rule::choice => {
                let (arms, otherwise) = self.arms(&mut children(pair), Self::expression)?;
                ExprKind::Choice(arms, Box::new(otherwise.expect("the grammar requires an `else`")))
            }
            rule => {
                let (clauses, items): (Vec<_>, Vec<_>) =
                    children(pair).partition(|part| part.as_rule() == Rule::clause);
                let mut items: Vec<Expr> =
                    items.into_iter().map(|item| self.expression(item)).try_collect()?;
                if clauses.len() > MAX_EXPRESSION_PARTS {
                    return Err(Diagnostic::new(
                        span,
                        format!("a list has at most {MAX_EXPRESSION_PARTS} `for`s"),
                    ));
                }
                let clauses: Vec<Clause> =
                    clauses.into_iter().map(|one| self.clause(one)).try_collect()?;
                match (rule, items.len(), clauses.len()) {
                    (Rule::tuple, 1, _) => items.remove(0).kind,
                    (_, _, 0) => ExprKind::List(items),
                    _ => ExprKind::Comprehension(Box::new(items.remove(0)), clauses),
                }
            }
        };
        Ok(Expr { kind, span })
    }

    fn clause(&self, pair: Pair) -> Parsed<Clause> {
        let parts = &mut children(pair);
        let (pattern, list) = (self.pattern(next(parts)), self.expression(next(parts))?);
        let condition = parts.next().map(|condition| self.expression(condition)).transpose()?;
        Ok(Clause { pattern, list, condition })
    }
}
