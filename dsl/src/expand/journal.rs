//! What an expansion writes down for the author: the lines that the program prints, and the values
//! of the loops' variables at each assignment.
//!
//! An ordinary expansion keeps no journal. One that does has no symmetry, so that every iteration
//! is really run.

use std::rc::Rc;

use hocket_plan::Cell;
use itertools::Itertools;

use crate::sources::Span;

/// The most variables that a history shows for one assignment.
const MAX_SHOWN_VARIABLES: usize = 6;

#[derive(Default)]
pub struct Journal {
    pub printed: Vec<String>,
    /// The name of each buffer, by its id.
    pub buffers: Vec<String>,
    /// The assignment that made each operation of the trace.
    pub operations: Vec<Moment>,
    /// The innermost iteration or call that is running.
    pub iteration: Option<Rc<Iteration>>,
    /// A loop that is to be run as if it were in a `step` block. The span is that of its list.
    pub as_step: Option<Span>,
}

/// One execution of an assignment.
#[derive(Clone)]
pub struct Moment {
    pub span: Span,
    pub iteration: Option<Rc<Iteration>>,
}

/// One iteration of a loop, or one call of a function.
pub struct Iteration {
    /// The span of the loop's list. A call has none.
    pub list: Option<Span>,
    /// The loop's variables or the function's parameters, with their values.
    pub variables: Vec<(Box<str>, String)>,
    pub outer: Option<Rc<Iteration>>,
}

impl Journal {
    pub fn name_of(&self, Cell { buffer, rank, chunk }: Cell) -> String {
        format!("{}[{rank}][{chunk}]", self.buffers[buffer.index()])
    }
}

impl Moment {
    /// The iterations and calls that the assignment is in, from the innermost outwards.
    pub fn iterations(&self) -> impl Iterator<Item = &Iteration> {
        std::iter::successors(self.iteration.as_deref(), |inner| inner.outer.as_deref())
    }

    /// Lists the innermost variables, as in `d = 1, r = 0`. The text is empty outside all loops.
    pub fn variables(&self) -> String {
        let all = self.iterations().flat_map(|iteration| iteration.variables.iter().rev());
        let shown = all.unique_by(|(name, _)| name).take(MAX_SHOWN_VARIABLES).collect_vec();
        shown.iter().rev().map(|(name, value)| format!("{name} = {value}")).join(", ")
    }
}
