//! Keeps track of the write whose value each cell holds, and proves that the iterations of a loop
//! do not depend on each other.
//!
//! An axis is *free* until a loop over it starts. Whatever happens while an axis is free is the
//! same along that axis, so one entry serves a cell and its images along all free axes.
//!
//! One iteration can stand for others only if the order of the iterations does not matter. So each
//! iteration of such a loop writes to a *scope* of its own. When the loop ends, the scopes are
//! merged, and the loop fails if an iteration has read a cell that another one, or an image of one,
//! writes. A cell that several iterations write, as they do with temporary values, may not be read
//! afterwards.

use hocket_plan::{AxisSet, BufferId, Cell, Digits, Rank, Read, Shift, Symmetry, Trace, WriteId};
use rustc_hash::FxHashMap;

/// The contents of a cell. It is zero for a cell without a value, and otherwise one more than the
/// id of the write.
type Entry = u32;

/// This bit of an entry says that the value depends on the order of a loop's iterations.
const AMBIGUOUS: Entry = 1 << 31;

/// Whether an entry was written at or after `write`.
fn is_since(entry: Entry, write: WriteId) -> bool {
    entry & !AMBIGUOUS > write.0
}

struct Buffer {
    chunks: u32,
    /// The digits of a chunk's number that rotate. A scratch buffer gets them at its first write.
    digits: Option<Digits>,
}

/// The accesses of a loop that is running.
struct Scope {
    free: AxisSet,
    /// The buffers from this one on were declared inside the loop, and end with their iteration.
    first_buffer: BufferId,
    first_write: WriteId,
    /// The buffers that got their digits inside the loop.
    undecided: Vec<BufferId>,
    /// The writes of the current iteration.
    current: FxHashMap<Cell, Entry>,
    /// The writes of the earlier iterations.
    finished: Vec<(Cell, Entry)>,
    /// The cells whose values from before the loop were read, and whether the same iteration then
    /// wrote them. Those of the current iteration start at `first_read`.
    reads: Vec<(Cell, bool)>,
    first_read: usize,
}

#[derive(Default)]
pub struct Store {
    symmetry: Symmetry,
    buffers: Vec<Buffer>,
    /// The entries outside all scopes, with a row for each buffer of a representative.
    rows: FxHashMap<(BufferId, Rank), Vec<Entry>>,
    scopes: Vec<Scope>,
    /// Whether any cell has ever had an ambiguous value.
    pub has_ambiguities: bool,
}

impl Store {
    pub fn new(symmetry: Symmetry) -> Self {
        Self { symmetry, ..Self::default() }
    }

    pub fn add_buffer(&mut self, chunks: u32, digits: Option<Digits>) -> BufferId {
        self.buffers.push(Buffer { chunks, digits });
        BufferId::at(self.buffers.len() - 1)
    }

    pub fn buffer_count(&self) -> usize {
        self.buffers.len()
    }

    pub fn digits(&self, buffer: BufferId) -> Option<&Digits> {
        self.buffers[buffer.index()].digits.as_ref()
    }

    /// Sets the digits of a scratch buffer. Fails unless they permute its chunks.
    pub fn set_digits(&mut self, buffer: BufferId, digits: Digits) -> Option<()> {
        let own = &mut self.buffers[buffer.index()];
        self.symmetry.permutes(&digits, own.chunks).then_some(())?;
        own.digits = Some(digits);
        self.scopes.iter_mut().for_each(|scope| scope.undecided.push(buffer));
        Some(())
    }

    pub fn free(&self) -> AxisSet {
        self.scopes.last().map_or_else(|| self.symmetry.all_axes(), |scope| scope.free)
    }

    /// Returns the image of `cell` whose rank has the digit zero on the `free` axes.
    fn original(&self, cell: Cell, free: AxisSet) -> Cell {
        if free.is_empty() {
            return cell;
        }
        let symmetry = &self.symmetry;
        match symmetry.inverse(symmetry.along(symmetry.split(cell.rank).shift, free)) {
            Shift::NONE => cell,
            back => {
                let digits = self.digits(cell.buffer).map_or(&[][..], |digits| digits);
                let chunk = symmetry.number(cell.chunk, digits, back);
                Cell { rank: symmetry.rank(cell.rank, back), chunk, ..cell }
            }
        }
    }

    /// Returns the write whose value `cell` holds, unless it has no value or an ambiguous one.
    pub fn read(&mut self, mut cell: Cell) -> Option<WriteId> {
        let unambiguous = |entry| (1..AMBIGUOUS).contains(&entry).then(|| WriteId(entry - 1));
        for level in (0..self.scopes.len()).rev() {
            cell = self.original(cell, self.scopes[level].free);
            let scope = &mut self.scopes[level];
            if let Some(&entry) = scope.current.get(&cell) {
                return unambiguous(entry);
            }
            (cell.buffer < scope.first_buffer).then_some(())?;
            scope.reads.push((cell, false));
        }
        let Cell { buffer, rank, chunk } = self.original(cell, self.symmetry.all_axes());
        unambiguous(self.rows.get(&(buffer, rank))?[chunk as usize])
    }

    /// Returns a cell's entry in the innermost scope.
    fn entry(&mut self, cell: Cell) -> &mut Entry {
        let cell @ Cell { buffer, rank, chunk } = self.original(cell, self.free());
        match self.scopes.last_mut() {
            Some(scope) => scope.current.entry(cell).or_default(),
            None => {
                let empty = || vec![0; self.buffers[buffer.index()].chunks as usize];
                &mut self.rows.entry((buffer, rank)).or_insert_with(empty)[chunk as usize]
            }
        }
    }

    /// Records a write. Fails if the cell was already written at or after the write `first`.
    pub fn write(&mut self, cell: Cell, write: WriteId, first: WriteId) -> Option<()> {
        (!is_since(std::mem::replace(self.entry(cell), write.0 + 1), first)).then_some(())
    }

    /// Starts a loop, in whose iterations the axes `free` are still free.
    pub fn start_loop(&mut self, free: AxisSet, first_write: WriteId) {
        let first_buffer = BufferId::at(self.buffers.len());
        let (undecided, current, finished, reads, first_read) = Default::default();
        self.scopes.push(Scope {
            free,
            first_buffer,
            first_write,
            undecided,
            current,
            finished,
            reads,
            first_read,
        });
    }

    pub fn end_iteration(&mut self) {
        let scope = self.scopes.last_mut().expect("a loop has started");
        for (cell, is_written) in &mut scope.reads[scope.first_read..] {
            *is_written = scope.current.contains_key(cell);
        }
        scope.first_read = scope.reads.len();
        let lasting = scope.current.drain().filter(|(cell, _)| cell.buffer < scope.first_buffer);
        scope.finished.extend(lasting);
    }

    /// Ends a loop whose iterations have all ended. If they depend on each other, this fails, and
    /// the loop has to be cancelled.
    pub fn end_loop(&mut self) -> Option<()> {
        let mut scope = self.scopes.pop().expect("a loop has started");
        for (cell, entry) in &mut scope.finished {
            let outer = self.entry(*cell);
            let is_ambiguous = is_since(*outer, scope.first_write);
            *entry = std::mem::replace(outer, *entry | if is_ambiguous { AMBIGUOUS } else { 0 });
            self.has_ambiguities |= is_ambiguous;
        }
        let is_independent = scope.reads.iter().all(|&(cell, is_own)| {
            let entry = self.innermost(cell);
            !is_since(entry, scope.first_write) || is_own && entry < AMBIGUOUS
        });
        if !is_independent {
            for &(cell, old) in scope.finished.iter().rev() {
                *self.entry(cell) = old;
            }
            if let Some(outer) = self.scopes.last_mut() {
                outer.current.retain(|_, entry| *entry != 0);
            }
            self.scopes.push(scope);
        }
        is_independent.then_some(())
    }

    fn innermost(&self, cell: Cell) -> Entry {
        let cell @ Cell { buffer, rank, chunk } = self.original(cell, self.free());
        match self.scopes.last() {
            Some(scope) => scope.current.get(&cell).copied().unwrap_or(0),
            None => self.rows.get(&(buffer, rank)).map_or(0, |row| row[chunk as usize]),
        }
    }

    /// Forgets everything that the innermost loop has done.
    pub fn cancel_loop(&mut self) {
        let scope = self.scopes.pop().expect("a loop has started");
        scope.undecided.iter().for_each(|buffer| self.buffers[buffer.index()].digits = None);
    }

    /// Stores the final outputs in the trace. Fails if one of them is ambiguous.
    pub fn finish(&self, trace: &mut Trace) -> Option<()> {
        for rank in self.symmetry.representatives(trace.collective.ranks) {
            let row = self.rows.get(&(Trace::OUTPUT, rank)).into_iter().flatten();
            for (chunk, &entry) in (0..).zip(row).filter(|(_, entry)| **entry != 0) {
                let write = (entry < AMBIGUOUS).then(|| WriteId(entry - 1))?;
                let cell = Cell { buffer: Trace::OUTPUT, rank, chunk };
                trace.results.push(Read { cell, write });
            }
        }
        Some(())
    }
}
