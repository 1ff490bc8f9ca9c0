//! Rejects nested loops that are certain to exceed the budget, without running them first.
//!
//! A loop is charged for all its iterations when it starts. Suppose that an outer loop always
//! reaches an inner loop, and that the inner loop's list is the same every time. The cost of the
//! inner loop, times the iterations of the outer one, is then a lower bound on the total cost.

use super::expander::Expander;
use super::outcome::Outcome;
use super::statements::STEPS_PER_ITERATION;
use crate::ast::{Binding, Expr, ExprKind, Pattern, Statement, StatementKind};

impl Expander<'_> {
    /// Fails if a `for` statement is certain to exceed the budget. Each loop is checked only the
    /// first time that it starts.
    pub(super) fn check_loop_budget(&mut self, statement: &Statement) -> Outcome<()> {
        let StatementKind::For(pattern, list, _) = &statement.kind else { return Ok(()) };
        if !self.checked_loops.insert(statement.span) || !has_no_return_or_update(statement) {
            return Ok(());
        }
        // At best, one iteration stands for its images along all axes that are still free.
        let images = self.symmetry().order_of(self.store.free());
        let steps = self.least_steps(statement, first_slot(pattern)) / u64::from(images);
        if steps > self.budget { self.charge(steps, list.span) } else { Ok(()) }
    }

    /// A lower bound on the steps that a statement takes. The variables in slot `changing` and
    /// above are declared in the outermost loop, so their values may differ between iterations.
    fn least_steps(&mut self, statement: &Statement, changing: u32) -> u64 {
        let (iterations, each) = match &statement.kind {
            StatementKind::If(..) => return 0,
            // An error in the list is ignored here, and is reported when that loop starts.
            StatementKind::For(_, list, _) if is_loop_invariant(list, changing) => {
                (self.list(list).map_or(0, |items| items.len()), STEPS_PER_ITERATION)
            }
            StatementKind::For(..) => return 0,
            _ => (1, 0),
        };
        let inner = inside(statement).map(|inner| self.least_steps(inner, changing));
        inner.fold(each, u64::saturating_add).saturating_mul(iterations)
    }
}

pub fn inside(statement: &Statement) -> impl Iterator<Item = &Statement> {
    use StatementKind::*;
    let (arms, rest): (&[_], &[_]) = match &statement.kind {
        If(arms, otherwise) => (arms, otherwise),
        For(_, _, body) | Block(body) | Step(body) => (&[], body),
        Hinted(_, inner) => (&[], std::slice::from_ref(&**inner)),
        _ => (&[], &[]),
    };
    arms.iter().flat_map(|(_, body)| body).chain(rest)
}

/// Whether a statement contains no `return` and no assignment to a variable.
fn has_no_return_or_update(statement: &Statement) -> bool {
    match &statement.kind {
        StatementKind::Return(_) => false,
        StatementKind::Assign(Expr { kind: ExprKind::Name(name), .. }, _) => {
            !matches!(name.binding, Binding::Local(_))
        }
        _ => inside(statement).all(has_no_return_or_update),
    }
}

/// Whether an expression is built only from operators, numbers and names from outside the loops.
fn is_loop_invariant(expression: &Expr, changing: u32) -> bool {
    match &expression.kind {
        ExprKind::Integer(_) => true,
        ExprKind::Name(name) => !matches!(name.binding, Binding::Local(slot) if slot >= changing),
        ExprKind::Binary(_, sides) => sides.iter().all(|side| is_loop_invariant(side, changing)),
        _ => false,
    }
}

pub fn first_slot(pattern: &Pattern) -> u32 {
    match pattern {
        Pattern::Name(name) => name.slot(),
        Pattern::Tuple(parts, _) => parts.first().map_or(0, first_slot),
    }
}
