//! Formats a program. It changes indentation, spaces and blank lines, and removes semicolons that
//! separate nothing. Every token, comment and line break stays, and so does the meaning.

use std::path::Path;
use std::sync::Arc;

use crate::diagnostic::Diagnostics;
use crate::grammar::Rule;
use crate::parse::{Pair, match_grammar};
use crate::sources::{FileId, Source};
use crate::stack::with_large_stack;

const INDENT: &str = "    ";

/// Returns the formatted text of a program, or its syntax errors. Messages call the text `path`.
pub fn format(path: &Path, text: &str) -> Result<String, Diagnostics> {
    let source = Arc::new(Source::new(path, text));
    let outcome = with_large_stack(|| {
        let mut writer = Writer { source: &source.text, ..Writer::default() };
        writer.pair(match_grammar(FileId(0), &source)?, Rule::file);
        writer.gap(source.text.len(), true);
        writer.text.extend((!writer.text.is_empty()).then_some('\n'));
        Ok(writer.text)
    });
    outcome.map_err(|list| Diagnostics { list, sources: vec![source] })
}

#[derive(Clone, Copy)]
struct Token<'a> {
    rule: Rule,
    /// The rule of the pair that holds the token.
    parent: Rule,
    text: &'a str,
}

impl Token<'_> {
    fn opens(self) -> bool {
        matches!(self.rule, Rule::open_curly | Rule::open_round | Rule::open_square)
    }

    fn closes(self) -> bool {
        matches!(self.rule, Rule::close_curly | Rule::close_round | Rule::close_square)
    }

    fn has_space_before(self, previous: Self) -> bool {
        use Rule::*;
        match (previous.rule, self.rule) {
            (open_round | open_square, _) | (open_curly, close_curly) => false,
            (_, close_round | close_square | comma | colon) => false,
            (prefix, _) => previous.text == "not",
            (_, open_round | open_square) if !matches!(self.parent, tuple | list | pattern) => {
                false
            }
            _ => previous.text != ".." && self.text != "..",
        }
    }
}

/// A bracket that has not been closed yet.
struct Bracket {
    /// The indentation of its closing bracket, if that starts a line.
    depth: usize,
    /// The indentation of the statement that holds the bracket.
    statement_depth: usize,
}

#[derive(Default)]
struct Writer<'a> {
    source: &'a str,
    /// The byte of the source up to which it has been written.
    position: usize,
    text: String,
    previous: Option<Token<'a>>,
    brackets: Vec<Bracket>,
    /// The indentation of the current line.
    depth: usize,
    /// The indentation of the line on which the current statement starts.
    statement_depth: usize,
    /// Whether the next token is the first of a statement or an item.
    starts_statement: bool,
}

impl<'a> Writer<'a> {
    fn pair(&mut self, pair: Pair<'a>, parent: Rule) {
        let (rule, span) = (pair.as_rule(), pair.as_span());
        self.starts_statement |= rule == Rule::statement || parent == Rule::file;
        let children = pair.into_inner();
        if !children.is_empty() {
            children.for_each(|child| self.pair(child, rule));
        } else if rule != Rule::EOI {
            self.token(Token { rule, parent, text: span.as_str() }, span.start());
            self.position = span.end();
        }
    }

    fn token(&mut self, token: Token<'a>, start: usize) {
        let has_semicolon = self.source[self.position..start].contains(';');
        match (self.gap(start, token.closes()), self.previous) {
            (true, _) | (_, None) => self.indent(self.depth_of(token)),
            (_, Some(previous)) => {
                let separates = has_semicolon && !previous.opens() && !token.closes();
                self.text.extend(separates.then_some(';'));
                self.text.extend((separates || token.has_space_before(previous)).then_some(' '));
            }
        }
        self.text += token.text;
        if std::mem::take(&mut self.starts_statement) {
            self.statement_depth = self.depth;
        }
        if token.opens() {
            let depth = if token.parent == Rule::block { self.statement_depth } else { self.depth };
            self.brackets.push(Bracket { depth, statement_depth: self.statement_depth });
        } else if token.closes() {
            self.statement_depth = self.brackets.pop().expect("the text parses").statement_depth;
        }
        self.previous = Some(token);
    }

    /// Writes the comments and the line breaks between the last token and the byte `end`. Returns
    /// whether there is a line break. `is_last` says that a closing bracket or the end comes next.
    fn gap(&mut self, end: usize, is_last: bool) -> bool {
        let comment = |line: &'a str| line.find('#').map(|start| line[start..].trim_end());
        let mut lines = self.source[self.position..end].split('\n');
        if self.previous.is_some() {
            let trailing = lines.next().and_then(comment);
            self.text.extend(trailing.into_iter().flat_map(|comment| ["  ", comment]));
        }
        let mut may_be_blank = self.previous.is_some_and(|previous| !previous.opens());
        let mut breaks = 0;
        for line in lines {
            breaks += 1;
            if let Some(comment) = comment(line) {
                self.break_line(may_be_blank && breaks > 1);
                self.indent(self.inner_depth());
                self.text += comment;
                (breaks, may_be_blank) = (0, true);
            }
        }
        if breaks > 0 && end < self.source.len() {
            self.break_line(may_be_blank && breaks > 1 && !is_last);
        }
        breaks > 0
    }

    fn break_line(&mut self, adds_blank_line: bool) {
        if !self.text.is_empty() {
            self.text += if adds_blank_line { "\n\n" } else { "\n" };
        }
    }

    fn indent(&mut self, depth: usize) {
        self.depth = depth;
        self.text += &INDENT.repeat(depth);
    }

    fn inner_depth(&self) -> usize {
        self.brackets.last().map_or(0, |bracket| bracket.depth + 1)
    }

    /// The indentation of a line that starts with `token`.
    fn depth_of(&self, token: Token) -> usize {
        let continues = |previous: Token| {
            matches!(previous.rule, Rule::operator | Rule::equals | Rule::colon)
                || (previous.rule, previous.parent) == (Rule::comma, Rule::require)
                || (previous.rule, previous.parent) == (Rule::comma, Rule::side)
        };
        match token.parent {
            _ if token.closes() => self.inner_depth() - 1,
            Rule::choice if token.rule == Rule::else_kw => self.inner_depth() + 1,
            _ if token.rule == Rule::arrow => self.inner_depth() + 1,
            _ => self.inner_depth() + usize::from(self.previous.is_some_and(continues)),
        }
    }
}
