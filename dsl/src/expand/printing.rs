//! Writes values as text for the journal: those that a program prints, and those of the variables
//! of its loops.

use std::fmt::Write;
use std::rc::Rc;

use super::expander::Expander;
use super::journal::{Iteration, Journal};
use super::outcome::Outcome;
use super::value::{List, Value};
use crate::ast::{Argument, ExprKind, Name};
use crate::sources::Span;

const MAX_PRINTED_LINES: usize = 10_000;
/// The most bytes of one printed value. A range can have 2^64 items.
const MAX_PRINTED_BYTES: usize = 4096;
/// The most bytes of a variable's value that a history shows.
const MAX_SHOWN_BYTES: usize = 24;

impl Expander<'_> {
    /// Runs `body` as an iteration of the loop over `list`, or as a call if that is `None`. `names`
    /// gives the variables that have just been bound.
    #[inline]
    pub(super) fn as_iteration<'n>(
        &mut self,
        list: Option<Span>,
        names: impl FnOnce() -> Vec<&'n Name>,
        body: impl FnOnce(&mut Self) -> Outcome<()>,
    ) -> Outcome<()> {
        let Some(outer) = self.journal.as_ref().map(|it| it.iteration.clone()) else {
            return body(self);
        };
        let describe = |name: &Name| {
            let value = &self.locals[self.frame + name.slot() as usize];
            (name.text.clone(), self.show(value, MAX_SHOWN_BYTES))
        };
        let variables = names().into_iter().map(describe).collect();
        self.set_iteration(Some(Rc::new(Iteration { list, variables, outer: outer.clone() })));
        let outcome = body(self);
        self.set_iteration(outer);
        outcome
    }

    fn set_iteration(&mut self, iteration: Option<Rc<Iteration>>) {
        self.journal.as_mut().expect("the caller has checked").iteration = iteration;
    }

    /// Runs a call of `print`. The arguments are evaluated even without a journal, because they may
    /// call functions that move chunks.
    pub(super) fn print(&mut self, arguments: &[Argument]) -> Outcome<Value> {
        let is_wanted =
            self.journal.as_ref().is_some_and(|it| it.printed.len() < MAX_PRINTED_LINES);
        let mut words = Vec::new();
        for Argument { name, value } in arguments {
            let word = match &value.kind {
                ExprKind::Text(text) => is_wanted.then(|| text.to_string()),
                _ => {
                    let value = self.evaluate(value)?;
                    is_wanted.then(|| self.show(&value, MAX_PRINTED_BYTES))
                }
            };
            words.extend(word.map(|word| match name {
                Some(name) => format!("{} = {word}", name.text),
                None => word,
            }));
        }
        if let Some(Journal { printed, .. }) = self.journal.as_mut().filter(|_| is_wanted) {
            printed.push(words.join(" "));
            if printed.len() == MAX_PRINTED_LINES {
                printed.push(format!("... only the first {MAX_PRINTED_LINES} lines are printed"));
            }
        }
        Ok(Value::Nothing)
    }

    /// Writes a value as a program would. Lists are cut short after about `most` bytes.
    fn show(&self, value: &Value, most: usize) -> String {
        let mut text = String::new();
        self.write_value(&mut text, value, most);
        text
    }

    fn write_value(&self, text: &mut String, value: &Value, most: usize) {
        match value {
            Value::Integer(number) => _ = write!(text, "{number}"),
            Value::Boolean(truth) => _ = write!(text, "{truth}"),
            Value::List(items) => self.write_list(text, items.iter(), most),
            Value::Chunks(region) => {
                let first_pieces = region.chunks.indices().step_by(region.unit as usize);
                let chunks = first_pieces.map(|piece| Value::Integer((piece / region.unit).into()));
                *text += &region.name;
                for index in [&region.ranks, &chunks.collect::<List>()] {
                    *text += "[";
                    match index.len() {
                        1 => self.write_value(text, &index.at(0), most),
                        _ => self.write_list(text, index.iter(), most),
                    }
                    *text += "]";
                }
            }
            Value::Item(item) => *text += &self.program.item(*item).name.text,
            Value::Builtin(builtin) => *text += builtin.into(),
            Value::Varying(_)
            | Value::Reduction(_)
            | Value::Formula(_)
            | Value::Cast(_)
            | Value::Nothing => *text += value.describe(),
        }
    }

    fn write_list(&self, text: &mut String, items: impl Iterator<Item = Value>, most: usize) {
        *text += "[";
        for (position, item) in items.enumerate() {
            *text += if position > 0 { ", " } else { "" };
            if text.len() >= most {
                *text += "...";
                break;
            }
            self.write_value(text, &item, most);
        }
        *text += "]";
    }
}
