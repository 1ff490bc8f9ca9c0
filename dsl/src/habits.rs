//! Says what to write in place of things that Python has and this language lacks.

const WHILE: &str = "every loop is a `for` over a list: write `for i in 0..n { if condition { ... } }`, \
    or `for d in powers_of_two(n)` for a distance that doubles";

/// Returns the advice for an unknown name, if Python has that name.
pub fn for_name(name: &str) -> Option<&'static str> {
    Some(match name {
        "while" => WHILE,
        "break" => {
            "a loop cannot be left early: put the rest of its body in an `if`, or put the loop in \
             a function and use `return`"
        }
        "continue" => "put the rest of the loop's body in an `if`",
        "pass" => "a block may be empty: write `{}`",
        "True" | "False" => "write `true` and `false` in lower case",
        "None" => "use a number such as -1, or the empty list `[]`, to stand for no value",
        "range" => "write `0..n` for `range(n)`, and `a..b` for `range(a, b)`",
        "reversed" => "write `reverse(list)`",
        "list" | "tuple" | "int" => "no conversion is needed: leave it out",
        "pow" => "write `a ** b`",
        "sum" => "add up chunks with `reduce(...)`, and numbers with a variable and a `for` loop",
        "any" => "write `len([x for x in list if condition]) > 0`",
        "rank" => "a program describes all ranks at once: write `for rank in all { ... }`",
        "world_size" => "the number of ranks is `ranks`",
        _ => return None,
    })
}

/// Returns the advice for a syntax error, if it looks like Python. The parser has accepted the text
/// `before` on the error's line, and has refused the text `after` it.
pub fn for_syntax(before: &str, after: &str) -> Option<&'static str> {
    let is_in_word = |character: char| character.is_alphanumeric() || character == '_';
    let previous = before.trim_end().rsplit(|it| !is_in_word(it)).next().unwrap_or_default();
    let next = after.split(|it| !is_in_word(it)).next().unwrap_or_default();
    let is_in_index = before.matches('[').count() > before.matches(']').count();
    let follows_word = |word: &str| after.strip_prefix(word).map(str::trim_start);
    Some(match (previous, next, before.chars().next_back(), after.chars().next()) {
        _ if before.split(|it| !is_in_word(it)).any(|word| word == "while") => WHILE,
        ("def" | "lambda", ..) | (_, "def", ..) => {
            "write `fn name(parameters) { ... }`, outside any algorithm"
        }
        ("elif", ..) | (_, "elif", ..) => "write `else if`",
        ("assert", ..) => "write `require condition, \"message\"`",
        ("import", ..) | (_, "from", None, _) => "write `import \"other.coll\"`",
        (_, "if", ..) if after.contains("else") => {
            "a conditional value is written `if condition { a } else { b }`"
        }
        (_, "not", ..) if follows_word("not").is_some_and(|rest| rest.starts_with("in")) => {
            "write `not (x in list)`"
        }
        (_, "is", ..) => "compare with `==` or `!=`",
        (_, name, None, _) if follows_word(name).is_some_and(|rest| rest.starts_with('=')) => {
            "a constant is declared with `let name = value`"
        }
        (.., Some(':')) if is_in_index => "a slice is written with two dots, as in `list[1..3]`",
        (.., Some(':')) => "a block is written in braces, as in `for r in all { ... }`",
        (.., Some('+' | '-' | '*' | '/' | '%' | '|' | '&' | '^' | '<' | '>'), Some('=')) => {
            "write the whole assignment, as in `x = x + 1`, or `a = reduce(a, b)` for chunks"
        }
        (.., Some('/'), Some('/')) => "`/` already rounds down, and a comment starts with `#`",
        (.., Some('/')) if after.starts_with("//") => "a comment starts with `#`",
        (.., Some('&'), Some('&')) | (.., Some('|'), Some('|')) | (.., Some('!')) => {
            "the logical operators are `and`, `or` and `not`"
        }
        (.., Some('.')) if after[1..].starts_with(char::is_alphabetic) => {
            "values have no methods: write `list = list + [item]` to append an item"
        }
        (.., Some(',')) if matches!(before.split_whitespace().nth_back(1), Some("for" | "let")) => {
            "put several variables in brackets, as in `for (i, r) in enumerate(all)`"
        }
        (.., Some('\'')) => "a text is written in double quotes",
        _ => return None,
    })
}
