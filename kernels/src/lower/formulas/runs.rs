//! Loads and stores *runs*, which are units without flags. A run may be misaligned, may be cut
//! short by the end of its row, and in a list it may reach over several tensors.

use std::mem::offset_of;

use hocket_plan::abi::{SPAN_ELEMENTS, Tensor, UNIT_ELEMENTS};

use super::Context;
use crate::ir::Val;
use crate::lower::parameters;

const UNIT: u64 = UNIT_ELEMENTS as u64;

#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// The address of the first element. In a list, see [`Tensor::PART_SHIFT`].
    pub start: Val<'a>,
    /// The number of elements that exist from the run's first one on.
    pub remaining: Val<'a>,
}

impl<'a> Run<'a> {
    /// Returns a run that is empty unless `condition` holds.
    pub fn only_if(self, condition: Val<'a>) -> Self {
        Self { remaining: condition.select(self.remaining, 0), ..self }
    }
}

/// Elements of a run that have consecutive addresses.
struct Segment<'a> {
    address: Val<'a>,
    /// The number of elements that exist, and that number with the padding that follows them.
    existing: Val<'a>,
    padded: Val<'a>,
}

/// Accesses the runs of one place. The runs of one call of a method are in consecutive spans.
#[derive(Clone, Copy)]
pub struct Runs<'k, 'a> {
    pub context: Context<'k, 'a>,
    pub element_bytes: u32,
    /// The operand's position, if the place is in a list.
    pub list: Option<usize>,
    /// The policy for the cache, if there is one.
    pub policy: Option<Val<'a>>,
}

impl<'a> Runs<'_, 'a> {
    fn bytes(self) -> u32 {
        UNIT_ELEMENTS * self.element_bytes
    }

    /// Returns the words of each run. Elements that do not exist are zero.
    pub fn load(self, runs: &[Run<'a>]) -> Vec<Val<'a>> {
        let (ir, backend) = (self.context.block.ir, self.context.block.backend);
        let words: Vec<_> = runs.iter().map(|_| ir.var(ir.words(self.bytes() / 4))).collect();
        let whole = |run: usize, address: Val<'a>, exists| {
            let load = |start: u32| {
                let (address, bytes) = (address + u64::from(start), self.bytes().min(16));
                match backend.cache_policies().zip(self.policy) {
                    Some((cache, policy)) => cache.load_with(policy, address, bytes, exists),
                    None => backend.load(address, bytes, exists),
                }
            };
            let vectors = (0..self.bytes()).step_by(16).flat_map(|start| load(start).split());
            words[run].set(Val::join(&vectors.collect::<Vec<_>>()));
        };
        self.access(runs, whole, |run, offset, address, exists| {
            let (mut all, word) = (words[run].get().split(), offset as usize / 4);
            let element = backend.load(address, self.element_bytes, exists).lane(0);
            all[word] = all[word] | element << (offset % 4 * 8);
            words[run].set(Val::join(&all));
        });
        words.iter().map(|words| words.get()).collect()
    }

    pub fn store(self, runs: &[Run<'a>], words: &[Val<'a>]) {
        let backend = self.context.block.backend;
        let whole = |run: usize, address: Val<'a>, exists| {
            for (vector, start) in words[run].split().chunks(4).zip((0..).step_by(16)) {
                let (address, data, bytes) =
                    (address + start, Val::join(vector), self.bytes().min(16));
                match backend.cache_policies().zip(self.policy) {
                    Some((cache, policy)) => cache.store_with(policy, address, data, bytes, exists),
                    None => backend.store(address, data, bytes, exists),
                }
            }
        };
        self.access(runs, whole, |run, offset, address, exists| {
            let element = words[run].lane(offset as u32 / 4) >> (offset % 4 * 8);
            backend.store(address, Val::join(&[element]), self.element_bytes, exists);
        });
    }

    /// Reads the one element at the start of a run, and fills the run's words with it.
    pub fn load_repeated(self, run: Run<'a>) -> Val<'a> {
        let block = self.context.block;
        let element = block.backend.load(run.start, self.element_bytes, run.remaining.is_not(0));
        let bytes = (0..4).step_by(self.element_bytes as usize);
        let copies = bytes.map(|byte| 1 << (8 * byte)).sum::<u64>();
        (element.lane(0) * copies).splat_like(block.ir.words(self.bytes() / 4))
    }

    /// Writes only the first element of a run.
    pub fn store_first(self, run: Run<'a>, words: Val<'a>) {
        let (first, exists) = (Val::join(&[words.lane(0)]), run.remaining.is_not(0));
        self.context.block.backend.store(run.start, first, self.element_bytes, exists);
    }

    /// Emits the accesses to all runs. If each run is either empty, or whole and aligned, `whole`
    /// is given a run's index, its address, and whether it exists. Otherwise `element` is given a
    /// run's index, an element's offset in the run, its address, and whether it exists.
    fn access(
        self,
        runs: &[Run<'a>],
        whole: impl Fn(usize, Val<'a>, Val<'a>),
        element: impl Fn(usize, u64, Val<'a>, Val<'a>),
    ) {
        let Context { block, variant, .. } = self.context;
        let (ir, size) = (block.ir, u64::from(self.element_bytes));
        let first = self.locate(runs[0], ir.u32(0));
        let all_whole = || {
            for (index, run) in runs.iter().enumerate() {
                let in_list = || first.address + index as u64 * u64::from(SPAN_ELEMENTS) * size;
                whole(index, self.list.map_or(run.start, |_| in_list()), run.remaining.is_not(0));
            }
        };
        if variant.is_aligned() && self.list.is_none() {
            return all_whole();
        }
        let must_be_zero =
            if block.backend.needs_alignment() { self.bytes().min(16) - 1 } else { 0 };
        let extent = (runs.len() as u64 - 1) * u64::from(SPAN_ELEMENTS) + UNIT;
        let wanted = runs[0].remaining.min(extent);
        let is_whole = first.existing.at_least(wanted)
            & !wanted.has(UNIT_ELEMENTS - 1)
            & !first.address.has(must_be_zero);

        let by_segments = |(index, &run): (usize, &Run<'a>)| {
            let (done, end) = (ir.var(ir.u32(0)), run.remaining.min(UNIT));
            ir.repeat(|| {
                let Segment { address, existing, padded } = self.locate(run, done.get());
                let start = address - (done.get() * size).wide();
                for at in 0..UNIT {
                    let exists = (ir.u32(at as u32) - done.get()).below(existing);
                    element(index, at * size, start + at * size, exists);
                }
                done.set(done.get() + padded);
                ir.bool(self.list.is_some()) & done.get().below(end)
            });
        };
        ir.if_else(is_whole, all_whole, || runs.iter().enumerate().for_each(by_segments));
    }

    /// Finds the segment that starts at the element `index` of a run.
    fn locate(self, run: Run<'a>, index: Val<'a>) -> Segment<'a> {
        let (size, remaining) = (u64::from(self.element_bytes), run.remaining - index);
        let Some(operand) = self.list else {
            let address = run.start + (index * size).wide();
            return Segment { address, existing: remaining, padded: remaining };
        };
        let (block, ir, position) =
            (self.context.block, self.context.block.ir, run.start + index.wide());
        let part = position >> Tensor::PART_SHIFT;
        let position = position & ((1 << Tensor::PART_SHIFT) - 1);

        // This searches for the last tensor that starts at or before the element.
        let [first, end] = parameters::list(block, operand).map(|bound| ir.var(bound));
        ir.repeat_while(
            || (first.get() + 1).below(end.get()),
            || {
                let middle = (first.get() + end.get()) / 2;
                let is_later =
                    position.below(parameters::tensor(block, middle, offset_of!(Tensor, start)));
                first.set(is_later.select(first.get(), middle));
                end.set(is_later.select(middle, end.get()));
            },
        );
        let fields = [
            offset_of!(Tensor, address),
            offset_of!(Tensor, start),
            offset_of!(Tensor, piece),
            offset_of!(Tensor, len),
        ];
        let [address, start, piece, len] =
            fields.map(|it| parameters::tensor(block, first.get(), it));
        let in_tensor = part * piece + (position - start);
        let padded = (start + piece).saturating_sub(position).min(remaining.wide());
        let existing = padded.min(len.saturating_sub(in_tensor));
        let (existing, padded) = (existing.narrow(), padded.narrow());
        Segment { address: address + in_tensor * size, existing, padded }
    }
}
