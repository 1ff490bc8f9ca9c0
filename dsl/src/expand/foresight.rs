//! Refuses nested loops that are sure to pass the limit on steps, before they run.
//!
//! A loop pays for its turns when it starts. So a turn of an outer loop takes at least the turns of
//! the inner loops that it always reaches, where their lists are the same each time.

use super::statements::STEPS_FOR_EACH_TURN;
use super::{Expander, Outcome};
use crate::ast::{Binding, Expr, ExprKind, Pattern, Statement, StatementKind};

impl Expander<'_> {
    /// Looks at a loop the first time that it starts.
    pub(super) fn foresee(&mut self, statement: &Statement) -> Outcome<()> {
        let StatementKind::For(pattern, list, _) = &statement.kind else { return Ok(()) };
        if !self.foreseen.insert(statement.span) || !is_steady(statement) {
            return Ok(());
        }
        let steps = self.least_steps(statement, first_slot(pattern));
        if steps > self.budget { self.spend(steps, list.span) } else { Ok(()) }
    }

    /// The variables from slot `changing` on belong to the outermost loop.
    fn least_steps(&mut self, statement: &Statement, changing: u32) -> u64 {
        let (turns, each) = match &statement.kind {
            StatementKind::If(..) => return 0,
            // A list that cannot be evaluated is reported when its loop starts.
            StatementKind::For(_, list, _) if is_fixed(list, changing) => {
                (self.list(list).map_or(0, |items| items.len()), STEPS_FOR_EACH_TURN)
            }
            StatementKind::For(..) => return 0,
            _ => (1, 0),
        };
        let inner = inside(statement).map(|inner| self.least_steps(inner, changing));
        inner.fold(each, u64::saturating_add).saturating_mul(turns)
    }
}

fn inside(statement: &Statement) -> impl Iterator<Item = &Statement> {
    use StatementKind::*;
    let (arms, rest): (&[_], &[_]) = match &statement.kind {
        If(arms, otherwise) => (arms, otherwise),
        For(_, _, body) | Block(body) | Step(body) => (&[], body),
        Hinted(_, inner) => (&[], std::slice::from_ref(&**inner)),
        _ => (&[], &[]),
    };
    arms.iter().flat_map(|(_, body)| body).chain(rest)
}

/// Whether it neither leaves early nor changes a variable.
fn is_steady(statement: &Statement) -> bool {
    match &statement.kind {
        StatementKind::Return(_) => false,
        StatementKind::Assign(Expr { kind: ExprKind::Name(name), .. }, _) => {
            !matches!(name.binding, Binding::Local(_))
        }
        _ => inside(statement).all(is_steady),
    }
}

/// Whether it is made only of operators, numbers and names from outside the loops.
fn is_fixed(expression: &Expr, changing: u32) -> bool {
    match &expression.kind {
        ExprKind::Integer(_) => true,
        ExprKind::Name(name) => !matches!(name.binding, Binding::Local(slot) if slot >= changing),
        ExprKind::Binary(_, sides) => sides.iter().all(|side| is_fixed(side, changing)),
        _ => false,
    }
}

fn first_slot(pattern: &Pattern) -> u32 {
    match pattern {
        Pattern::Name(name) => name.slot(),
        Pattern::Tuple(parts, _) => parts.first().map_or(0, first_slot),
    }
}
