//! Turns a failure of the parser into errors that say what was expected. Where possible, it finds
//! several errors in one file.

use itertools::Itertools;
use pest::Parser;
use pest::error::{Error, ErrorVariant, InputLocation};

use crate::diagnostic::{Diagnostic, MAX_ERRORS};
use crate::grammar::{Grammar, Rule};
use crate::habits;
use crate::sources::{FileId, Source, Span};

/// How deeply brackets may nest. This bounds the parser's recursion.
const MAX_NESTING: usize = 64;

/// The brackets outside comments and strings, with their positions.
fn brackets(text: &str) -> impl Iterator<Item = (usize, char)> {
    let mut skipping_until = None;
    text.char_indices().filter(move |&(_, character)| {
        match (skipping_until, character) {
            (Some(end), _) if character == end || character == '\n' => skipping_until = None,
            (None, '#') => skipping_until = Some('\n'),
            (None, '"') => skipping_until = Some('"'),
            (None, '(' | ')' | '[' | ']' | '{' | '}') => return true,
            _ => {}
        }
        false
    })
}

pub fn check_nesting(file: FileId, source: &Source) -> Result<(), Diagnostic> {
    let mut depth: usize = 0;
    for (at, bracket) in brackets(&source.text) {
        depth = if "([{".contains(bracket) { depth + 1 } else { depth.saturating_sub(1) };
        if depth > MAX_NESTING {
            let message = format!("brackets nest more than {MAX_NESTING} deep");
            return Err(Diagnostic::new(Span::new(file, at..at + 1), message));
        }
    }
    Ok(())
}

/// Reports the error `first`, then blanks out its line and parses again to find the next one. It
/// stops at a line with braces, since removing that would unbalance the blocks.
pub fn explain(file: FileId, source: &Source, first: Error<Rule>) -> Vec<Diagnostic> {
    let mut text = source.text.clone();
    let mut errors = Vec::new();
    let mut next = Some(first);
    while let Some(error) = next.take().filter(|_| errors.len() < MAX_ERRORS) {
        let (InputLocation::Pos(at) | InputLocation::Span((at, _))) = error.location;
        let (diagnostic, cause) = describe(file, &text, at, &error.variant);
        errors.push(diagnostic);
        let line = source.line_bytes(source.line_of(cause as u32)).expect("it is in the file");
        let has_braces = brackets(&text[line.clone()]).any(|(_, bracket)| "{}".contains(bracket));
        if !has_braces && source.line_of(at as u32) <= source.line_of(cause as u32) + 1 {
            text.replace_range(line.clone(), &" ".repeat(line.len()));
            let is_later = |error: &Error<Rule>| match error.location {
                InputLocation::Pos(at) | InputLocation::Span((at, _)) => at > line.end,
            };
            next = Grammar::parse(Rule::file, &text).err().filter(is_later);
        }
    }
    errors
}

/// Returns the diagnostic for one error, and the position of the text that caused it.
fn describe(
    file: FileId,
    text: &str,
    at: usize,
    error: &ErrorVariant<Rule>,
) -> (Diagnostic, usize) {
    let rest = &text[at..];
    let word = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default();
    let length = word.len().max(rest.chars().next().map_or(0, char::len_utf8));
    let found = match &rest[..length] {
        "" => "the end of the file".into(),
        "\n" | "#" => "the end of the line".into(),
        found => format!("`{}`", found.escape_debug()),
    };
    let rules = match error {
        ErrorVariant::ParsingError { positives, .. } => &positives[..],
        ErrorVariant::CustomError { .. } => &[],
    };

    let unexpected =
        Diagnostic::new(Span::new(file, at..at + length), format!("did not expect {found}"));
    let before = text[..at].rsplit('\n').next().unwrap_or_default();
    if let Some(advice) = habits::for_syntax(before, rest.split('\n').next().unwrap_or_default()) {
        return (unexpected.hint(advice.to_string()), at);
    }

    // Line breaks are allowed inside brackets. So after an unclosed bracket the parser fails on a
    // later line that is not at fault, and the bracket should be reported instead.
    let mut open = Vec::new();
    for (position, bracket) in brackets(&text[..at]) {
        if "([{".contains(bracket) {
            open.push((position, bracket))
        } else {
            open.truncate(open.len().saturating_sub(1))
        }
    }
    let starts_line = before.trim().is_empty();
    let wants_closing = rules.contains(&Rule::close_round) || rules.contains(&Rule::close_square);
    if let Some(&(position, bracket)) = open.last()
        && (rest.is_empty() || starts_line && wants_closing && bracket != '{')
    {
        let error = Diagnostic::new(
            Span::new(file, position..position + 1),
            format!("this `{bracket}` is never closed"),
        );
        return (error.hint(format!("its closing bracket is needed before {found}")), position);
    }

    let mut expected = rules.iter().filter_map(|&rule| expectation(rule)).unique().collect_vec();
    if rules.contains(&Rule::operator) && expected.len() > 2 {
        expected.retain(|&what| what != "an operator");
    }
    if expected.contains(&"a value") {
        expected.retain(|&what| what != "a text in double quotes");
    }
    if rules.contains(&Rule::algorithm_kw) {
        expected.retain(|&what| what != "a statement");
    }
    let hint = match &expected[..] {
        [] => None,
        [only] => Some(format!("expected {only}")),
        [others @ .., last] => Some(format!("expected {} or {last}", others.join(", "))),
    };
    (unexpected.hint(hint), at)
}

fn expectation(rule: Rule) -> Option<&'static str> {
    use Rule::*;
    Some(match rule {
        file | import | algorithm | collective | function | import_kw | algorithm_kw | fn_kw
        | collective_kw | constant => "`algorithm`, `collective`, `fn`, `let` or `import`",
        statement | hint | let_kw | step_kw | scratch_kw | require_kw | return_kw | on_kw
        | lane_kw | via_kw => "a statement",
        expression | argument | prefix | decimal | literal | integer | boolean | choice | tuple
        | list | if_kw => "a value",
        name | pattern | parameter | side | declaration => "a name",
        operator => "an operator",
        string => "a text in double quotes",
        block | open_curly => "`{`",
        parameters | open_round => "`(`",
        open_square => "`[`",
        close_curly => "`}`",
        close_round => "`)`",
        close_square => "`]`",
        default | equals => "`=`",
        choices | among_kw => "`among`",
        in_kw => "`in`",
        else_kw => "`else`",
        arrow => "`->`",
        colon => "`:`",
        comma => "`,`",
        _ => return None,
    })
}
