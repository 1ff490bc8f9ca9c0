//! Reads the words that describe an operand or an argument in the header of a collective.

use hocket_plan::{Element, Layout};
use itertools::Itertools;
use strum::VariantNames;

use crate::ast::{Declaration, Expr, Name, Predefined, Role};
use crate::diagnostic::{Diagnostic, did_you_mean};

const LAYOUTS: [(&str, Layout); 6] = [
    ("strided", Layout::Strided),
    ("columns", Layout::Columns),
    ("per_row", Layout::PerRow),
    ("list", Layout::List),
    ("routed", Layout::Routed),
    ("weighted", Layout::Weighted),
];

fn fail<T>(at: &Name, message: impl Into<String>, hint: &str) -> Result<T, Diagnostic> {
    Err(Diagnostic::new(at.span, message).hint(hint.to_string()))
}

/// Reads the name of a type.
pub fn element(word: &Name) -> Result<Element, Diagnostic> {
    word.text.parse().map_err(|_| {
        let known = Element::VARIANTS.iter().copied();
        let hint = did_you_mean(&word.text, known.clone())
            .unwrap_or_else(|| format!("the types are {}", known.format(", ")));
        Diagnostic::new(word.span, format!("there is no type named `{}`", word.text)).hint(hint)
    })
}

/// `parts` is the number in square brackets, and `words` are those after the colon. `default`
/// is the number after an equals sign.
pub fn declare(
    name: Name,
    parts: Option<Expr>,
    words: &[Name],
    default: Option<f32>,
    is_output: bool,
) -> Result<Declaration, Diagnostic> {
    let (mut own_element, mut layout, mut is_same, mut argument) = (None, None, false, None);
    for word in words {
        let named_layout = LAYOUTS.iter().find(|it| it.0 == &*word.text).map(|it| it.1);
        let is_repeated = match (&*word.text, named_layout, &parts) {
            (_, Some(named), Some(_)) => layout.replace(named).is_some(),
            ("same", _, Some(_)) => std::mem::replace(&mut is_same, true),
            ("row", _, None) => argument.replace(Role::Row).is_some(),
            ("scalar", _, None) => argument.replace(Role::Scalar { default }).is_some(),
            ("row" | "scalar", ..) => {
                return fail(word, format!("a {} has no parts", word.text), "remove the brackets");
            }
            ("same", ..) | (_, Some(_), _) => {
                let message = format!("only an operand can be `{}`", word.text);
                return fail(word, message, "give the number of its parts, as in `[1]`");
            }
            _ => own_element.replace(element(word)?).is_some(),
        };
        if is_repeated {
            let message = format!("`{}` conflicts with an earlier word", word.text);
            return fail(word, message, "give at most one type and one layout");
        }
    }
    let role = match (parts, argument) {
        (_, None | Some(Role::Row)) if default.is_some() => {
            return fail(&name, "only a scalar can have a default", "remove the number");
        }
        _ if default.is_some_and(|number| !number.is_finite()) => {
            return fail(&name, "the default is too large for an f32", "");
        }
        (Some(parts), _) => {
            Role::Operand { parts, is_output, layout: layout.unwrap_or_default(), is_same }
        }
        (None, Some(Role::Scalar { .. })) if own_element.is_some_and(|it| it != Element::F32) => {
            return fail(&name, "a scalar is always an f32", "remove its type");
        }
        (None, Some(role)) if !is_output => role,
        _ => {
            let hint = "write `name[1]` for an operand. Before the arrow, `name: row` and \
                        `name: scalar` declare arguments";
            return fail(&name, format!("`{}` needs the number of its parts", name.text), hint);
        }
    };
    Ok(Declaration { name, element: own_element.unwrap_or_default(), role })
}

/// Checks that the operands start with `input` and with `output`, and that no name hides another.
pub fn check_names(all: &[Declaration]) -> Result<(), Diagnostic> {
    let is_output = |it: &Declaration| matches!(it.role, Role::Operand { is_output: true, .. });
    let firsts = [(0, "input"), (all.iter().position(is_output).unwrap_or(0), "output")];
    for (position, Declaration { name, role, .. }) in all.iter().enumerate() {
        match firsts.iter().find(|first| first.0 == position) {
            Some(&(_, due)) if &*name.text != due || !matches!(role, Role::Operand { .. }) => {
                let hint = format!("write `{due}[1]`, and any further operands after it");
                return fail(name, format!("this side must start with `{due}`"), &hint);
            }
            None if name.text.parse::<Predefined>().is_ok()
                || all[..position].iter().any(|earlier| earlier.name.text == name.text) =>
            {
                return fail(name, format!("`{}` has a meaning already", name.text), "rename it");
            }
            _ => {}
        }
    }
    Ok(())
}
