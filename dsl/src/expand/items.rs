//! Runs assignments to an item of a list, such as `parent[r] = p`.
//!
//! Lists are values, so such an assignment changes only the one variable. The list is changed in
//! place unless something else still refers to it.

use std::rc::Rc;

use super::expander::Expander;
use super::outcome::{Outcome, Stop, mismatch};
use super::value::{List, Value};
use crate::ast::{Expr, ExprKind, Name};
use crate::sources::Span;

/// Whether a value is chunks, or a list that holds nothing else. An assignment to an item of such a
/// list writes the chunks, and leaves the list as it is.
pub fn holds_only_chunks(value: &Value) -> bool {
    let mut unseen = MAX_SEEN;
    sees_only_chunks(value, &mut unseen)
}

/// Lists that share their items can have far more of them than it took steps to make them.
const MAX_SEEN: u32 = 1 << 20;

fn sees_only_chunks(value: &Value, unseen: &mut u32) -> bool {
    *unseen = unseen.saturating_sub(1);
    match value {
        Value::List(List::Items(items, _)) if *unseen > 0 => {
            items.iter().all(|item| sees_only_chunks(item, unseen))
        }
        other => matches!(other, Value::Chunks(_)),
    }
}

impl Expander<'_> {
    /// Runs `target = value`, where `target` has the form `variable[a][b]...` and is not chunks.
    /// `path` has the evaluated indices.
    pub(super) fn assign_item(
        &mut self,
        variable: &Name,
        path: &[(Value, Span)],
        value: &Expr,
    ) -> Outcome<()> {
        let (new, slot) = (self.evaluate(value)?, self.frame + variable.slot() as usize);
        self.check_nesting(new.nesting() + path.len() as u32, value.span)?;
        let mut list = std::mem::replace(&mut self.locals[slot], Value::Nothing);
        let outcome = self.replace_item(&mut list, path, new);
        self.locals[slot] = list;
        outcome
    }

    /// Evaluates an expression of the form `variable[a][b]...`, and adds its indices to `path`.
    pub(super) fn follow_path(
        &mut self,
        target: &Expr,
        path: &mut Vec<(Value, Span)>,
    ) -> Outcome<Value> {
        let ExprKind::Index(pair) = &target.kind else { return self.evaluate(target) };
        let (of, index) = (self.follow_path(&pair[0], path)?, self.evaluate(&pair[1])?);
        path.push((index.clone(), pair[1].span));
        self.index(of, pair[0].span, index, pair[1].span)
    }

    fn replace_item(&mut self, old: &mut Value, path: &[(Value, Span)], new: Value) -> Outcome<()> {
        let (list, position, span, rest) = match (old, path) {
            (old, []) => {
                *old = new;
                return Ok(());
            }
            (Value::List(list), [(Value::Integer(position), span), rest @ ..]) => {
                (list, *position as usize, *span, rest)
            }
            (_, [(Value::Varying(_), span), ..]) => return Err(Stop::Asymmetric(*span)),
            (_, [(index, span), ..]) => return mismatch(*span, "the number of one item", index),
        };
        if !matches!(list, List::Items(items, _) if Rc::strong_count(items) == 1) {
            self.reserve(list.len(), span)?;
            *list = list.iter().collect();
        }
        let List::Items(items, nesting) = list else { unreachable!("it has just been collected") };
        let item = &mut Rc::make_mut(items)[position];
        self.replace_item(item, rest, new)?;
        *nesting = (item.nesting() + 1).max(*nesting);
        Ok(())
    }
}
