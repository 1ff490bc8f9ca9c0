//! Polls and sends the spans of a place of packets or lines.
//!
//! A slot holds whole spans, and a warp covers a span in *passes*. In each pass, its threads access
//! 32 consecutive vectors of 16 bytes, so each thread keeps its own unit and the access is
//! coalesced.
//!
//! - As packets, each vector has two words of the unit and two flags. The scales of scaled blocks
//!   follow as one more packet.
//! - As lines, each vector has four words of the unit. The last thread of each line has the flag in
//!   place of its fourth word. Those *displaced* words follow in one more line, with those of the
//!   first line of every pass in its first vector, and so on.

use hocket_plan::abi::Access;

use super::Context;
use super::teams::Strip;
use super::warp::THREADS;
use crate::ir::Val;
use crate::lower::moves::{THREADS_IN_LINE, carries_flag};

/// The words of a thread's unit. For scaled blocks, the span's two scales follow as a second item.
pub type Held<'a> = Vec<Val<'a>>;

const VECTOR_BYTES: u64 = 16;
const LINE_BYTES: u64 = THREADS_IN_LINE * VECTOR_BYTES;
const PASS_BYTES: u64 = THREADS as u64 * VECTOR_BYTES;

/// The form in which a place stores its spans.
#[derive(Clone, Copy)]
pub struct Flagged<'k, 'a> {
    pub context: Context<'k, 'a>,
    /// [`Access::Packets`] or [`Access::Lines`].
    pub access: Access,
    /// The number of words in a unit.
    pub words: u32,
    /// Whether each span also has two scales.
    pub has_scales: bool,
}

/// One thread's access to one span.
#[derive(Clone, Copy)]
struct Span<'a> {
    /// The address of the strip's first span, and that of the thread's vector in its first pass.
    first: Val<'a>,
    own: Val<'a>,
    /// The distance from the strip's first span. It is added last, so that it becomes the immediate
    /// offset of each access.
    offset: u64,
    thread: Val<'a>,
    has_data: Val<'a>,
    /// Whether the thread's unit has data.
    has_unit: Val<'a>,
}

impl<'a> Span<'a> {
    fn in_pass(self, pass: u64) -> Val<'a> {
        self.own + (self.offset + pass * PASS_BYTES)
    }

    /// The address of a vector of the line that follows all passes.
    fn after(self, passes: u64, vector: Val<'a>) -> Val<'a> {
        self.first + (vector * VECTOR_BYTES).wide() + (self.offset + passes * PASS_BYTES)
    }
}

impl<'a> Flagged<'_, 'a> {
    fn passes(self) -> u64 {
        match self.access {
            Access::Packets => self.words / 2,
            _ => self.words.div_ceil(4),
        }
        .into()
    }

    /// Whether a line follows the passes.
    fn has_last_line(self) -> bool {
        self.access == Access::Lines || self.has_scales
    }

    /// The registers that a thread needs to poll one span.
    pub fn registers(self) -> u32 {
        4 * (self.passes() as u32 + u32::from(self.has_last_line()))
    }

    fn spans(
        self,
        place: Val<'a>,
        strip: Strip<'a>,
        thread: Val<'a>,
    ) -> impl Iterator<Item = Span<'a>> {
        let stride = self.passes() * PASS_BYTES + u64::from(self.has_last_line()) * LINE_BYTES;
        // A strip without data gets the addresses of the slot's first span.
        let start = strip.has_data(0).select(strip.earlier_spans + strip.first_span(), 0) * stride;
        let (first, own) = (place + start.wide(), place + (start + thread * VECTOR_BYTES).wide());
        (0..strip.spans).map(move |span| Span {
            first,
            own,
            offset: u64::from(span) * stride,
            thread,
            has_data: strip.has_data(span),
            has_unit: strip.remaining(span, thread).is_not(0),
        })
    }

    /// Reads a thread's unit of each span once. Returns their data, and whether the thread has seen
    /// all the flags that it expects.
    pub fn poll(
        self,
        place: Val<'a>,
        strip: Strip<'a>,
        thread: Val<'a>,
    ) -> (Vec<Held<'a>>, Val<'a>) {
        let block = self.context.block;
        let poll = |span: Span<'a>| {
            // The slot has room for a whole span, so the loads of a single one need no condition.
            let is_read = if strip.spans == 1 { block.ir.bool(true) } else { span.has_data };
            let load = |address| block.backend.load_flagged(address, is_read);
            match self.access {
                Access::Packets => self.poll_packets(span, load),
                _ => self.poll_lines(span, load),
            }
        };
        let (data, arrivals): (Vec<_>, Vec<_>) = self.spans(place, strip, thread).map(poll).unzip();
        (data, all(arrivals))
    }

    fn poll_packets(
        self,
        span: Span<'a>,
        load: impl Fn(Val<'a>) -> Val<'a>,
    ) -> (Held<'a>, Val<'a>) {
        let Context { block, flag, .. } = self.context;
        let unpack = |packets: &[Val<'a>], exist: Val<'a>| {
            let lanes =
                |[a, b]: [u32; 2]| packets.iter().flat_map(move |it| [it.lane(a), it.lane(b)]);
            let are_new = all(lanes([1, 3]).map(|own| own.is(flag)));
            (Val::join(&lanes([0, 2]).collect::<Vec<_>>()), are_new | !exist)
        };
        let own: Vec<_> = (0..self.passes()).map(|pass| load(span.in_pass(pass))).collect();
        let scales = self.has_scales.then(|| load(span.after(self.passes(), block.ir.u32(0))));
        let scales = scales.map(|packet| unpack(&[packet], span.has_data));
        let (held, arrivals): (Vec<_>, Vec<_>) =
            [unpack(&own, span.has_unit)].into_iter().chain(scales).unzip();
        (held, all(arrivals))
    }

    fn poll_lines(self, span: Span<'a>, load: impl Fn(Val<'a>) -> Val<'a>) -> (Held<'a>, Val<'a>) {
        let (Context { block, flag, .. }, thread) = (self.context, span.thread);
        let vectors: Vec<_> = (0..self.passes()).map(|pass| load(span.in_pass(pass))).collect();
        // The threads of each line load the whole last line, rotated so that the thread with the
        // flag gets its own displaced words.
        let position = (thread + thread / THREADS_IN_LINE + 1) & (THREADS_IN_LINE - 1);
        let displaced = load(span.after(self.passes(), position));
        let has_flag = carries_flag(block);
        let is_new = (all(vectors.iter().map(|vector| vector.lane(3).is(flag))) | !has_flag)
            & (displaced.lane(3).is(flag) | position.is_not(THREADS_IN_LINE - 1));

        let restored = vectors.iter().zip(0..).flat_map(|(vector, pass)| {
            let last = has_flag.select(displaced.lane(pass), vector.lane(3));
            [vector.lane(0), vector.lane(1), vector.lane(2), last]
        });
        let words: Vec<_> = restored.collect();
        let items = words.chunks(self.words as usize).take(1 + usize::from(self.has_scales));
        (items.map(Val::join).collect(), is_new | !span.has_data)
    }

    /// Sends a thread's unit of each span. A thread that has failed sends nothing.
    pub fn send(self, place: Val<'a>, strip: Strip<'a>, thread: Val<'a>, data: &[Held<'a>]) {
        let backend = self.context.block.backend;
        let may_send = !backend.has_failed();
        let store = |address, words: [Val<'a>; 4], exists: Val<'a>| {
            backend.store_flagged(address, Val::join(&words), exists & may_send)
        };
        for (span, held) in self.spans(place, strip, thread).zip(data) {
            match self.access {
                Access::Packets => self.send_packets(span, held, store),
                _ => self.send_lines(span, held, store),
            }
        }
    }

    fn send_packets(
        self,
        span: Span<'a>,
        held: &Held<'a>,
        store: impl Fn(Val<'a>, [Val<'a>; 4], Val<'a>),
    ) {
        let Context { block, flag, .. } = self.context;
        for (pair, pass) in held[0].split().chunks(2).zip(0..) {
            store(span.in_pass(pass), [pair[0], flag, pair[1], flag], span.has_unit);
        }
        if let Some(scales) = held.get(1) {
            let packet = [scales.lane(0), flag, scales.lane(1), flag];
            store(
                span.after(self.passes(), block.ir.u32(0)),
                packet,
                span.has_data & span.thread.is(0),
            );
        }
    }

    fn send_lines(
        self,
        span: Span<'a>,
        held: &Held<'a>,
        store: impl Fn(Val<'a>, [Val<'a>; 4], Val<'a>),
    ) {
        let (Context { block, flag, .. }, thread) = (self.context, span.thread);
        let mut words: Vec<_> = held.iter().flat_map(|item| item.split()).collect();
        words.resize(4 * self.passes() as usize, block.ir.u32(0));
        let mut displaced = [block.ir.u32(0), block.ir.u32(0), block.ir.u32(0), flag];
        let holder = thread * THREADS_IN_LINE + (THREADS_IN_LINE - 1);
        for (vector, own) in words.chunks(4).zip(&mut displaced) {
            *own = block.backend.shuffle(holder, vector[3]);
        }
        // A line arrives in one piece only if its eight threads store at the same time.
        block.backend.sync_warp();
        for (vector, pass) in words.chunks(4).zip(0..) {
            let last = carries_flag(block).select(flag, vector[3]);
            store(span.in_pass(pass), [vector[0], vector[1], vector[2], last], span.has_data);
        }
        store(
            span.after(self.passes(), thread),
            displaced,
            span.has_data & thread.below(THREADS_IN_LINE),
        );
    }
}

fn all<'a>(conditions: impl IntoIterator<Item = Val<'a>>) -> Val<'a> {
    conditions.into_iter().reduce(|a, b| a & b).expect("there is a condition")
}
