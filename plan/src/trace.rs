//! The trace, which is the flat list of copies and reductions that remains when a program's loops
//! and calls have been run.
//!
//! Each source of an operation names the earlier write whose value it reads, so the buffers are
//! only names. If the trace has a symmetry, each operation also stands for all its images.

use std::ops::Range;

use thiserror::Error;

use crate::{
    Action, Application, AxisSet, BufferId, Collective, CountOverflow, Custom, Definition, Digits,
    Formula, FormulaId, LaneId, Origin, OriginId, Rank, Sum, Symmetry, Terms, WriteId,
};

/// The limit on the number of chunks in all buffers of all representatives. It also limits the
/// total number of sources and destinations of a trace's operations.
pub const MAX_CELLS: u64 = 1 << 27;

/// One chunk of one buffer on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cell {
    /// The buffer. Scratch buffers are numbered after the input and the output.
    pub buffer: BufferId,
    /// The rank that holds the chunk.
    pub rank: Rank,
    /// The chunk's index in the buffer.
    pub chunk: u32,
}

/// A cell with the value that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Read {
    /// The cell.
    pub cell: Cell,
    /// The write that gave the cell its value, or an image of which did. It means nothing for a
    /// cell of the input.
    pub write: WriteId,
}

impl Read {
    /// Reads a chunk of the input.
    pub fn input(rank: Rank, chunk: u32) -> Self {
        Self { cell: Cell { buffer: Trace::INPUT, rank, chunk }, write: WriteId(0) }
    }
}

/// The author's hints on how to carry out an operation. They affect speed, but not which inputs end
/// up in which outputs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    /// The rank that does the work.
    pub on: Option<Rank>,
    /// The lane in which the work is done.
    pub lane: LaneId,
    /// Whether to use the NVLink switch if the sources or the destinations cover a whole domain.
    pub via_nvls: bool,
}

/// A copy or a reduction in a trace. It reduces its sources in order, or copies its only source,
/// and writes the result to each destination.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    /// The author's hints.
    pub hints: Hints,
    /// See [`Move::keeps_order`](crate::Move::keeps_order).
    pub keeps_order: AxisSet,
    /// What the operation computes, unless it is a copy or a reduction in a single type.
    pub formula: Option<FormulaId>,
    /// The source line that the operation came from.
    pub origin: OriginId,
}

/// The error for a trace that would exceed [`MAX_CELLS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
#[error("the program uses more than {MAX_CELLS} chunks")]
pub struct TooLarge;

/// An algorithm that has been expanded for one target. It is a list of *groups* of operations, and
/// no operation reads what its own group writes.
#[derive(Clone, Debug)]
pub struct Trace {
    /// The algorithm's name.
    pub name: String,
    /// The collective that the algorithm is meant to compute.
    pub collective: Collective,
    /// The number of chunks in each part of the input and the output.
    pub pieces: u32,
    /// The formulas that operations refer to, each with one result. A trace that has any has no
    /// symmetry.
    pub formulas: Vec<Formula>,
    /// See [`Schedule::is_lossy`](crate::Schedule::is_lossy).
    pub is_lossy: bool,
    /// The source lines that operations refer to.
    pub origins: Vec<Origin>,
    /// The symmetry that gives the operations that are not listed.
    pub action: Action,
    /// The digits of a lane's number that the symmetry rotates.
    pub lanes: Digits,
    /// The final values of the representatives' output chunks that have been written, in order of
    /// rank and then of chunk.
    pub results: Vec<Read>,
    reads: Vec<Read>,
    writes: Vec<Cell>,
    /// Each operation, with the ends of its reads and its writes.
    operations: Vec<(Operation, u32, u32)>,
    group_ends: Vec<u32>,
}

impl Trace {
    /// The input of every rank.
    pub const INPUT: BufferId = BufferId(0);
    /// The output of every rank.
    pub const OUTPUT: BufferId = BufferId(1);

    /// Creates a trace with an input and an output of `pieces` chunks for each part, and no
    /// operations.
    pub fn new(
        name: String,
        collective: Collective,
        pieces: u64,
        symmetry: Symmetry,
    ) -> Result<Self, TooLarge> {
        if collective.parts_of_representatives(&symmetry).saturating_mul(pieces) > MAX_CELLS {
            return Err(TooLarge);
        }
        let pieces = pieces as u32;
        Ok(Self {
            name,
            action: Action::new(symmetry, &collective, pieces),
            collective,
            pieces,
            formulas: Vec::new(),
            is_lossy: false,
            origins: Vec::new(),
            lanes: Digits::new(),
            results: Vec::new(),
            reads: Vec::new(),
            writes: Vec::new(),
            operations: Vec::new(),
            group_ends: Vec::new(),
        })
    }

    /// Frees the operations, and returns the name, collective, pieces and origins.
    pub fn into_header(self) -> (String, Collective, u32, Vec<Origin>) {
        (self.name, self.collective, self.pieces, self.origins)
    }

    /// Returns the total number of sources and destinations of all operations.
    pub fn size(&self) -> usize {
        self.reads.len() + self.writes.len()
    }

    /// The id that the next operation's first destination will get.
    pub fn next_write(&self) -> WriteId {
        WriteId::at(self.writes.len())
    }

    /// Returns the cell that a write goes to.
    pub fn written(&self, write: WriteId) -> Cell {
        self.writes[write.index()]
    }

    /// Adds an operation to the current group, which [`Trace::commit`] ends.
    pub fn push(
        &mut self,
        sources: &[Read],
        destinations: &[Cell],
        operation: Operation,
    ) -> Result<(), TooLarge> {
        assert!(!sources.is_empty(), "an operation needs a source");
        if (self.size() + sources.len() + destinations.len()) as u64 > MAX_CELLS {
            return Err(TooLarge);
        }
        self.reads.extend_from_slice(sources);
        self.writes.extend_from_slice(destinations);
        self.operations.push((operation, self.reads.len() as u32, self.writes.len() as u32));
        Ok(())
    }

    /// Ends a group of simultaneous operations.
    pub fn commit(&mut self) {
        self.group_ends.push(self.operations.len() as u32);
    }

    /// The number of groups so far.
    pub fn group_count(&self) -> usize {
        self.group_ends.len()
    }

    /// Removes all but the first `groups` groups.
    pub fn truncate(&mut self, groups: usize) {
        self.group_ends.truncate(groups);
        self.operations.truncate(self.group_ends.last().map_or(0, |&end| end as usize));
        let (reads, writes) = self.starts(self.operations.len());
        self.reads.truncate(reads);
        self.writes.truncate(writes);
    }

    /// Returns the groups in order, each as the positions of its operations.
    pub fn groups(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = std::iter::once(&0).chain(&self.group_ends);
        starts.zip(&self.group_ends).map(|(&start, &end)| start as usize..end as usize)
    }

    /// Returns the operation at `position`, with its sources and its destinations.
    pub fn operation(&self, position: usize) -> (&Operation, &[Read], &[Cell]) {
        let (start, end) = (self.starts(position), self.starts(position + 1));
        (&self.operations[position].0, &self.reads[start.0..end.0], &self.writes[start.1..end.1])
    }

    /// Returns where the reads and the writes of the operation at `position` start.
    fn starts(&self, position: usize) -> (usize, usize) {
        let previous = position.checked_sub(1).map(|previous| self.operations[previous]);
        previous.map_or((0, 0), |(_, reads, writes)| (reads as usize, writes as usize))
    }

    /// Returns the number of operations.
    pub fn len(&self) -> usize {
        self.operations.len()
    }

    /// Whether the trace has no operation.
    pub fn is_empty(&self) -> bool {
        self.operations.is_empty()
    }

    /// Returns the position of the operation that makes a write.
    pub fn writer(&self, write: WriteId) -> usize {
        self.operations.partition_point(|&(.., end)| end <= write.0)
    }

    /// Returns the id of the first write of the operation at `position`.
    pub fn first_write(&self, position: usize) -> WriteId {
        WriteId::at(self.starts(position).1)
    }

    /// Runs a trace without symmetry on symbolic values, and returns what each write stores.
    pub fn values(&self, terms: &mut Terms) -> Result<Vec<Sum>, CountOverflow> {
        let mut values: Vec<Sum> = Vec::new();
        for position in 0..self.operations.len() {
            let (operation, sources, destinations) = self.operation(position);
            let read = |&Read { cell, write }: &Read| match cell.buffer {
                Self::INPUT => terms.input(cell.rank, cell.chunk),
                _ => values[write.index()].clone(),
            };
            let sources: Vec<Sum> = sources.iter().map(read).collect();
            let result = match operation.formula.map(|id| &self.formulas[id.index()]) {
                Some(formula) => {
                    let piece = sources[0].terms()[0].chunk % self.pieces;
                    terms.evaluate(formula, sources, piece)?.swap_remove(formula.result(0).index())
                }
                None => Sum::total(&sources)?,
            };
            values.extend(std::iter::repeat_n(result, destinations.len()));
        }
        Ok(values)
    }

    /// Whether the trace has operands with types, or formulas.
    pub fn is_typed(&self) -> bool {
        !self.formulas.is_empty() || self.collective.signature().is_some()
    }

    /// Returns the inputs that an output chunk has to hold. The sum is empty if the collective
    /// leaves the chunk undefined.
    pub fn required(&self, rank: Rank, chunk: u32) -> Sum {
        let (part, piece) = (chunk / self.pieces, chunk % self.pieces);
        self.collective.required(rank, part).renumbered(|part| part * self.pieces + piece)
    }

    /// Returns the contents of every output chunk of a trace without symmetry, with those of rank 0
    /// first, and the applications that they refer to. The required result of a user's own
    /// collective is computed in this way, so that it does not depend on the compiler.
    pub fn outputs(&self) -> Result<(Vec<Sum>, Vec<Application>), CountOverflow> {
        let mut terms = Terms::new(&self.collective, self.pieces);
        let values = self.values(&mut terms)?;
        let chunks = (self.collective.output_parts() * self.pieces) as usize;
        let mut outputs = vec![Sum::default(); self.collective.ranks as usize * chunks];
        for Read { cell, write } in &self.results {
            outputs[cell.rank.index() * chunks + cell.chunk as usize] =
                values[write.index()].clone();
        }
        Ok((outputs, terms.into_applications()))
    }

    /// Replaces the collective of a trace without symmetry by one that requires whatever the trace
    /// computes. A wrong program then passes the verifier, and so can be simulated and shown.
    pub fn into_own_collective(mut self) -> Result<Self, CountOverflow> {
        let mut results = std::mem::take(&mut self.results);
        results.retain(|Read { cell, .. }| !self.required(cell.rank, cell.chunk).is_empty());
        self.results = results;
        let mut signature = self.collective.signature().cloned();
        let operands =
            signature.iter_mut().flat_map(|it| it.inputs.iter_mut().chain(&mut it.outputs));
        operands.for_each(|operand| operand.parts *= self.pieces);
        let custom = Custom {
            name: self.collective.name(),
            input_parts: self.collective.input_parts() * self.pieces,
            output_parts: self.collective.output_parts() * self.pieces,
            signature: signature.map(Box::new),
            ..Custom::default()
        };
        (self.collective.definition, self.pieces) = (Definition::Custom(custom.clone()), 1);
        let (outputs, applications) = self.outputs()?;
        self.collective.definition = Definition::Custom(Custom { outputs, applications, ..custom });
        self.is_lossy = self.is_typed();
        self.action = Action::new(Symmetry::default(), &self.collective, 1);
        Ok(self)
    }
}
