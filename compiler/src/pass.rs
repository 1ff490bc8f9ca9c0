//! The names of the compiler's passes, and the means to stop after one of them.

use std::ops::ControlFlow;

use hocket_plan::{Target, Trace};
use strum::{Display, EnumString, VariantArray};

use crate::text::Printer;

/// A pass of the compiler. The variants are in the order in which the passes run, and each is
/// displayed and parsed as the name of its module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Pass {
    /// Builds the graph of values from the trace, and routes transfers along links.
    Dataflow,
    /// Removes the values that no output depends on.
    DeadValues,
    /// Joins a chain of reductions on one rank into one reduction.
    Fusion,
    /// Turns values into tasks, by deciding where each value is stored and which rank moves it.
    Placement,
    /// In a typed program, fuses formulas into the tasks that already hold their data.
    Formulas,
    /// Gives the puts of one network message the same level, so that they are sent together.
    Levels,
    /// In a pipelined schedule, spreads the work around the network over more levels.
    Waves,
    /// Keeps an in-place call from overwriting an input that is still needed.
    Aliasing,
    /// Marks the moves that an NVLink switch can make.
    Multicast,
    /// In a pipelined schedule, gives each phase lanes of its own.
    Phases,
    /// Gives every value in scratch a slot. This is the last pass that changes the tasks.
    Scratch,
    /// Groups the tasks into steps.
    Steps,
    /// Finds every step of another lane that a step has to come after.
    Conflicts,
    /// Keeps only the waits that other waits do not imply, and chooses the depth of the scratch.
    Ordering,
    /// Writes the steps as a schedule's lanes, with a signal for every wait.
    Lanes,
    /// Decides when each lane checks that its peers are making the same call.
    Agreement,
}

/// The pass after which the compiler stops and prints the program, if there is one.
pub struct Stop(Option<(Pass, Printer)>);

impl Stop {
    pub const NEVER: Self = Self(None);

    pub fn at(last: Pass, trace: &Trace, target: &Target) -> Self {
        Self(Some((last, Printer::of_trace(trace, target))))
    }

    /// Breaks with the result of `print` if `pass` is the one to stop after.
    pub fn after(&self, pass: Pass, print: impl FnOnce(&Printer) -> String) -> ControlFlow<String> {
        match &self.0 {
            Some((last, printer)) if *last == pass => ControlFlow::Break(print(printer)),
            _ => ControlFlow::Continue(()),
        }
    }
}
