//! Reads and writes one thread's unit of a place, as the words in which it is stored.

use std::mem::offset_of;

use hocket_plan::abi::{Access, SCALED_SPAN_BYTES, SPAN_ELEMENTS, Tensor, UNIT_ELEMENTS};
use hocket_plan::{DataType, Element};

use crate::ir::Val;
use crate::lower::block::ThreadBlock;
use crate::lower::page::Page;
use crate::lower::parameters;
use crate::lower::variant::Variant;
use crate::lower::wait::{Scope, Waiter};

/// The elements of one move that a warp works on.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    /// The index in the page of the move's first source.
    pub first_place: Val<'a>,
    /// The index in the table of the page's first entry.
    pub page_start: Val<'a>,
    /// The row's index in the slice.
    pub row: Val<'a>,
    /// The index in the slice of the row's first element.
    pub row_start: Val<'a>,
    /// The number of elements in this row, or zero if the warp has no row.
    pub row_length: Val<'a>,
    /// The index in the row of the span's first element.
    pub column: Val<'a>,
    /// The most registers for the sources that are read before the first of them is used.
    pub registers: u32,
}

impl<'a> Span<'a> {
    /// The index in the row of a thread's first element.
    pub fn column_of(self, thread: Val<'a>) -> Val<'a> {
        self.column + thread * u64::from(UNIT_ELEMENTS)
    }

    /// The number of the row's elements from a thread's first one on.
    pub fn remaining(self, thread: Val<'a>) -> Val<'a> {
        self.row_length.saturating_sub(self.column_of(thread))
    }

    pub fn has_data(self) -> Val<'a> {
        self.column.below(self.row_length)
    }
}

/// A source or a destination.
#[derive(Clone, Copy)]
pub struct Place {
    /// The place's position in its move, with the sources before the destinations.
    pub position: u32,
    pub access: Access,
    pub element: Element,
}

/// Consecutive bytes of a place that one thread reads or writes.
#[derive(Clone, Copy)]
struct Run<'a> {
    /// The offset from the start of the place, in bytes of data. In a list it counts elements.
    offset: Val<'a>,
    bytes: u32,
    element_bytes: u32,
    /// The number of elements that exist from the run's first one on.
    remaining: Val<'a>,
    /// The operand's position, if the place is in a list.
    list: Option<usize>,
}

pub struct Accesses<'k, 'a> {
    pub block: ThreadBlock<'k, 'a>,
    pub variant: Variant<'k>,
    pub waiter: &'k Waiter<'k, 'a>,
    /// The flag that marks packets as new.
    pub flag: Val<'a>,
}

impl<'a> Accesses<'_, 'a> {
    pub fn data_type(&self, element: Element) -> DataType {
        element.data_type(self.variant.reduction().0)
    }

    /// The registers that a thread needs to read its unit of a place.
    pub fn registers(&self, place: Place) -> u32 {
        let words = UNIT_ELEMENTS * self.data_type(place.element).bytes() as u32 / 4;
        let words = words + if place.element == Element::ScaledFp8 { 2 } else { 0 };
        // Polling keeps the flags and the address too.
        if place.access == Access::Packets { 2 * words + 2 } else { words }
    }

    fn address(&self, span: Span<'a>, place: Place) -> Val<'a> {
        Page::of(self.block).reload_address(span.first_place + u64::from(place.position))
    }

    fn unit(&self, element: Element, offset: Val<'a>, remaining: Val<'a>) -> Run<'a> {
        let element_bytes = self.data_type(element).bytes() as u32;
        Run { offset, bytes: UNIT_ELEMENTS * element_bytes, element_bytes, remaining, list: None }
    }

    /// The runs of a thread's unit. Scaled blocks have a second run, which holds the span's scales.
    fn runs(&self, span: Span<'a>, thread: Val<'a>, place: Place) -> Vec<Run<'a>> {
        let (ir, size) = (self.block.ir, self.data_type(place.element).bytes() as u64);
        let (column, remaining) = (span.column_of(thread), span.remaining(thread));
        let offset = match place.access {
            // A span of scaled blocks is stored whole, so that its length needs no other rule.
            _ if place.element == Element::ScaledFp8 => {
                let spans = (span.row_start + span.column) / u64::from(SPAN_ELEMENTS);
                let start = spans * u64::from(SCALED_SPAN_BYTES);
                let remaining = span.has_data().select(ir.u32(UNIT_ELEMENTS), 0);
                let offsets = [thread * u64::from(UNIT_ELEMENTS), ir.u32(SPAN_ELEMENTS)];
                return offsets
                    .map(|at| self.unit(place.element, (start + at).wide(), remaining))
                    .into();
            }
            Access::Dense | Access::Packets => ((span.row_start + column) * size).wide(),
            Access::List(operand) => {
                let run = self.unit(place.element, (span.row_start + column).wide(), remaining);
                return vec![Run { list: Some(operand), ..run }];
            }
            Access::Strided(operand) => {
                let [.., row_stride] = parameters::operand(self.block, ir.u32(operand as u32));
                span.row.wide() * row_stride + (column * size).wide()
            }
            Access::PerRow => (span.row * size).wide(),
        };
        vec![self.unit(place.element, offset, remaining)]
    }

    /// Reads a thread's units of some sources, and waits for those that are packets.
    pub fn read(&self, span: Span<'a>, thread: Val<'a>, places: &[Place]) -> Vec<Vec<Val<'a>>> {
        let read_bare = |&place: &Place| {
            let (address, runs) = (self.address(span, place), self.runs(span, thread, place));
            match place.access {
                Access::Packets => Vec::new(),
                Access::PerRow => vec![self.load_repeated(address, runs[0])],
                _ => runs.into_iter().map(|run| self.load(address, run)).collect(),
            }
        };
        let mut data: Vec<_> = places.iter().map(read_bare).collect();
        let is_flagged = |place: &Place| place.access == Access::Packets;
        if places.iter().any(is_flagged) {
            let ir = self.block.ir;
            self.waiter.wait(Scope::BusyWarp, || {
                let (mut has_all, mut late_source) = (ir.bool(true), ir.u32(0));
                for (&place, data) in places.iter().zip(&mut data).filter(|it| is_flagged(it.0)) {
                    let (address, mut has_arrived) = (self.address(span, place), ir.bool(true));
                    let poll = |run| self.poll(address, run, &mut has_arrived);
                    *data = self.runs(span, thread, place).into_iter().map(poll).collect();
                    has_all = has_all & has_arrived;
                    late_source = has_arrived.select(late_source, u64::from(place.position));
                }
                (has_all, span.page_start + span.first_place + late_source)
            });
        }
        data
    }

    /// Reads a thread's unit of an argument that is a row.
    pub fn read_row(&self, span: Span<'a>, thread: Val<'a>, at: u8, element: Element) -> Val<'a> {
        let offset = span.column_of(thread) * self.data_type(element).bytes() as u64;
        let run = self.unit(element, offset.wide(), span.remaining(thread));
        self.load(parameters::argument(self.block, at), run)
    }

    /// Writes a thread's unit. `data` has the words of each run.
    pub fn write(&self, span: Span<'a>, thread: Val<'a>, place: Place, data: &[Val<'a>]) {
        let (backend, address) = (self.block.backend, self.address(span, place));
        for (index, (mut run, &words)) in
            self.runs(span, thread, place).into_iter().zip(data).enumerate()
        {
            if index > 0 {
                run.remaining = thread.is(0).select(run.remaining, 0);
            }
            match place.access {
                Access::PerRow => {
                    let is_first = span.column_of(thread).is(0) & run.remaining.is_not(0);
                    let first = Val::join(&[words.lane(0)]);
                    backend.store(address + run.offset, first, run.element_bytes, is_first);
                }
                Access::Packets => {
                    for (pair, (at, exists)) in words.split().chunks(2).zip(packets(address, run)) {
                        let packet = Val::join(&[pair[0], self.flag, pair[1], self.flag]);
                        backend.store_flagged(at, packet, exists & !backend.has_failed());
                    }
                }
                _ => self.store(address, run, words),
            }
        }
    }

    fn poll(&self, place: Val<'a>, run: Run<'a>, has_arrived: &mut Val<'a>) -> Val<'a> {
        let data = packets(place, run).flat_map(|(address, exists)| {
            let packet = self.block.backend.load_flagged(address, exists);
            let is_new = packet.lane(1).is(self.flag) & packet.lane(3).is(self.flag);
            *has_arrived = *has_arrived & (is_new | !exists);
            [packet.lane(0), packet.lane(2)]
        });
        Val::join(&data.collect::<Vec<_>>())
    }

    /// Reads the one element at the start of a run, and fills the run's words with it.
    fn load_repeated(&self, place: Val<'a>, run: Run<'a>) -> Val<'a> {
        let exists = run.remaining.is_not(0);
        let element =
            self.block.backend.load(place + run.offset, run.element_bytes, exists).lane(0);
        let copies =
            (0..4).step_by(run.element_bytes as usize).map(|byte| 1 << (8 * byte)).sum::<u64>();
        (element * copies).splat_like(self.block.ir.words(run.bytes / 4))
    }

    /// Returns the address of the element at `index` of a run, and how many elements of the run
    /// exist at consecutive addresses from there on.
    fn locate(&self, place: Val<'a>, run: Run<'a>, index: Val<'a>) -> (Val<'a>, Val<'a>) {
        let (size, remaining) = (u64::from(run.element_bytes), run.remaining - index);
        let Some(operand) = run.list else {
            return (place + run.offset + (index * size).wide(), remaining);
        };
        let (block, ir, position) = (self.block, self.block.ir, place + run.offset + index.wide());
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
        let existing = (start + piece).saturating_sub(position).min(len.saturating_sub(in_tensor));
        (address + in_tensor * size, existing.min(remaining.wide()).narrow())
    }

    /// Runs `vectors` with the run's address, and with whether the run is whole and aligned. If it
    /// is not, `element` is then given each element's address, whether that element exists, and its
    /// offset in the run.
    fn by_alignment(
        &self,
        place: Val<'a>,
        run: Run<'a>,
        vectors: impl FnOnce(Val<'a>, Val<'a>),
        element: impl FnOnce(Val<'a>, Val<'a>, Val<'a>),
    ) {
        let (ir, unit) = (self.block.ir, u64::from(UNIT_ELEMENTS));
        let (address, existing) = self.locate(place, run, ir.u32(0));
        if self.variant.is_aligned() && run.list.is_none() {
            return vectors(address, existing.is_not(0));
        }
        let must_be_zero =
            if self.block.backend.needs_alignment() { run.bytes.min(16) - 1 } else { 0 };
        let is_whole = existing.at_least(unit) & !address.has(must_be_zero);
        vectors(address, is_whole);
        ir.for_each((!is_whole).select(run.remaining.min(unit), 0), |index| {
            let (address, existing) = self.locate(place, run, index);
            element(address, existing.is_not(0), index * u64::from(run.element_bytes));
        });
    }

    fn load(&self, place: Val<'a>, run: Run<'a>) -> Val<'a> {
        let (ir, backend) = (self.block.ir, self.block.backend);
        let words = ir.var(ir.words(run.bytes / 4));
        let vectors = |address: Val<'a>, exists| {
            let load =
                |start: u32| backend.load(address + u64::from(start), run.bytes.min(16), exists);
            let all: Vec<_> =
                (0..run.bytes).step_by(16).flat_map(|start| load(start).split()).collect();
            words.set(Val::join(&all));
        };
        self.by_alignment(place, run, vectors, |address, exists, offset| {
            let placed =
                backend.load(address, run.element_bytes, exists).lane(0) << ((offset & 3) * 8);
            let with =
                |(word, at): (Val<'a>, u64)| (offset >> 2).is(at).select(word | placed, word);
            let all: Vec<_> = words.get().split().into_iter().zip(0..).map(with).collect();
            words.set(Val::join(&all));
        });
        words.get()
    }

    fn store(&self, place: Val<'a>, run: Run<'a>, words: Val<'a>) {
        let (backend, words) = (self.block.backend, words.split());
        let vectors = |address: Val<'a>, exists| {
            for (vector, start) in words.chunks(4).zip((0..).step_by(16)) {
                backend.store(address + start, Val::join(vector), run.bytes.min(16), exists);
            }
        };
        self.by_alignment(place, run, vectors, |address, exists, offset| {
            let pick =
                |other, (&word, at): (&Val<'a>, u64)| (offset >> 2).is(at).select(word, other);
            let element = words.iter().zip(0..).fold(words[0], pick) >> ((offset & 3) * 8);
            backend.store(address, Val::join(&[element]), run.element_bytes, exists);
        });
    }
}

/// Returns the address of each packet of a run, and whether that packet has any data. The run must
/// start at a packet.
fn packets<'a>(place: Val<'a>, run: Run<'a>) -> impl Iterator<Item = (Val<'a>, Val<'a>)> {
    (0..u64::from(run.bytes)).step_by(8).map(move |start| {
        let exists = run.remaining.at_least(start / u64::from(run.element_bytes) + 1);
        (place + run.offset * 2 + start * 2, exists)
    })
}
