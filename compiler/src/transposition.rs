//! Turns a trace into that of its backward pass.
//!
//! Copies and sums are linear, so the gradient of a program is the program's *transpose*. That runs
//! the operations backwards. Each takes the sum of the gradients of its destinations, and hands it
//! to each of its sources. A copy to several ranks thus becomes a reduction, and a reduction
//! becomes a copy to several ranks. Every gradient travels back along the route by which its value
//! came.

use hocket_plan::{
    BufferId, Cell, Hints, Operation, Rank, Read, Symmetry, TooLarge, Trace, WriteId,
};
use itertools::Itertools;
use rustc_hash::FxHashMap;

/// The buffer that holds all gradients of intermediate values.
const GRADIENTS: BufferId = BufferId(2);

/// Returns the transpose of a trace, which must have no symmetry.
pub fn transpose(forward: &Trace, name: String) -> Result<Trace, TooLarge> {
    assert!(forward.action.is_trivial(), "the images of an operation are not transposed");
    let collective = forward.collective.transposed();
    let mut backward = Trace::new(name, collective, forward.pieces.into(), Symmetry::default())?;
    backward.origins = forward.origins.clone();
    let mut transposer = Transposer {
        forward,
        backward,
        of_write: vec![Vec::new(); forward.next_write().index()],
        of_input: FxHashMap::default(),
    };
    for &Read { cell: Cell { rank, chunk, .. }, write } in &forward.results {
        if !forward.required(rank, chunk).is_empty() {
            transposer.of_write[write.index()].push(Read::input(rank, chunk));
        }
    }
    for group in forward.groups().collect_vec().into_iter().rev() {
        let gradients: Vec<_> = group.clone().map(|it| transposer.gradients(it)).try_collect()?;
        transposer.backward.commit();
        group
            .zip(gradients)
            .try_for_each(|(position, own)| transposer.hand_back(position, &own))?;
        transposer.backward.commit();
    }
    transposer.finish()
}

struct Transposer<'a> {
    forward: &'a Trace,
    backward: Trace,
    /// For each write of the forward trace, the terms of its gradient so far. They are all on the
    /// rank of that write.
    of_write: Vec<Vec<Read>>,
    /// The same for each chunk of the input, with the operation that first reads the chunk.
    of_input: FxHashMap<(Rank, u32), (Vec<Read>, Operation)>,
}

/// Returns `operation` without the hints that apply only to transfers.
fn within_rank(operation: &Operation) -> Operation {
    Operation { hints: Hints { lane: operation.hints.lane, ..Hints::default() }, ..*operation }
}

impl Transposer<'_> {
    /// Adds up the gradient of each destination of the operation at `position`, on the
    /// destination's rank. A destination that reaches no output has none.
    fn gradients(&mut self, position: usize) -> Result<Vec<Read>, TooLarge> {
        let (operation, _, destinations) = self.forward.operation(position);
        let mut gradients = Vec::new();
        for (&cell, write) in destinations.iter().zip(self.forward.first_write(position).index()..)
        {
            match std::mem::take(&mut self.of_write[write])[..] {
                [] => {}
                [only] => gradients.push(only),
                ref terms => {
                    let cell = Cell { buffer: GRADIENTS, ..cell };
                    gradients.push(Read { cell, write: self.backward.next_write() });
                    self.backward.push(terms, &[cell], within_rank(operation))?;
                }
            }
        }
        Ok(gradients)
    }

    /// Hands the sum of `gradients` to each source of the operation at `position`.
    fn hand_back(&mut self, position: usize, gradients: &[Read]) -> Result<(), TooLarge> {
        let (operation, sources, destinations) = self.forward.operation(position);
        let Some(first) = gradients.first() else { return Ok(()) };
        // The gradients meet on the rank that sent the value to its destinations.
        let usual = if let [only] = sources { only.cell.rank } else { destinations[0].rank };
        let hub = operation.hints.on.unwrap_or(usual);
        let is_on_the_way = first.cell.rank == hub || sources.iter().all(|it| it.cell.rank == hub);
        let on = (gradients.len() > 1 || !is_on_the_way).then_some(hub);
        let cells = sources.iter().map(|it| Cell { buffer: GRADIENTS, ..it.cell }).collect_vec();
        for ((source, &cell), write) in
            sources.iter().zip(&cells).zip(self.backward.next_write().0..)
        {
            let terms = match source.cell.buffer {
                Trace::INPUT => {
                    let entry = self.of_input.entry((cell.rank, cell.chunk));
                    let (terms, reader) = entry.or_insert((Vec::new(), *operation));
                    *reader = *operation;
                    terms
                }
                _ => &mut self.of_write[source.write.index()],
            };
            terms.push(Read { cell, write: WriteId(write) });
        }
        let hints = Hints { on, ..operation.hints };
        self.backward.push(gradients, &cells, Operation { hints, ..*operation })
    }

    /// Adds up the gradient of each chunk of the input, which is the backward pass's output.
    fn finish(self) -> Result<Trace, TooLarge> {
        let (mut backward, inputs) = (self.backward, self.of_input.into_iter());
        for ((rank, chunk), (terms, reader)) in inputs.sorted_unstable_by_key(|(key, _)| *key) {
            let cell = Cell { buffer: Trace::OUTPUT, rank, chunk };
            backward.results.push(Read { cell, write: backward.next_write() });
            backward.push(&terms, &[cell], within_rank(&reader))?;
        }
        backward.commit();
        Ok(backward)
    }
}
