//! Emits an entry point that runs one rank's part of a schedule. Each block does this:
//!
//! ```text
//! find its lane, and load its state           table.rs, call_state.rs
//! synchronise with the peers                  prologue.rs
//! for each tile:
//!     for each page of the lane's entries:
//!         turn the entries into addresses     resolve.rs
//!         for each stage of the page:
//!             wait                            wait.rs
//!             move data, or post it           moves/, ring.rs
//!             signal
//! save its state                              call_state.rs
//! ```
//!
//! The code for a stage is emitted from the stage's header. In an unrolled kernel the header is a
//! constant, so every decision that depends on it is made at compile time. A looped kernel reads
//! the header from the page. The general kernel is a looped kernel that also chooses its arithmetic
//! at run time.

use std::collections::BTreeSet;

use hocket_plan::Operator;
use hocket_plan::abi::{Entry, MoveShape, PAGE_ENTRIES, Request, Stage, Stages, Walk, flags};

use super::arithmetic::load_factor;
use super::block::ThreadBlock;
use super::call_state::CallState;
use super::moves::{self, Mover};
use super::network::Network;
use super::page::{Batch, Page, Resolved};
use super::parameters::{self, work};
use super::prologue::Prologue;
use super::resolve::Resolver;
use super::ring::{Holds, RequestRing};
use super::routing;
use super::segments::Segments;
use super::split::Split;
use super::table::{EntryRange, LaneTable};
use super::timer::StageTimer;
use super::uneven::CountTable;
use super::variant::Variant;
use super::wait::{Scope, Waiter};
use crate::backend::Order;
use crate::ir::{Val, Var};

pub fn emit(block: ThreadBlock, variant: Variant) {
    let (ir, backend) = (block.ir, block.backend);
    let [posted, timed_stages] = [3, 4].map(|index| backend.persistent_counter(index));
    let table = LaneTable::find(block, variant.shape().walk());
    moves::prepare_tma(block);
    if !backend.is_resumable() {
        parameters::prefetch(block, variant.spec().parameter_bytes());
    }

    backend.await_stream(work!(block, yields_early).is_not(0));
    let call = CallState::load(block, variant);
    let factor = factor(block, variant);
    let [tile, page, entry] = [0, 1, 2].map(|index| backend.persistent_counter(index));

    let network = Network::new(block, variant);
    let waiter = Waiter::for_schedule(block, network, &table, &call);
    let ring = RequestRing::new(block, variant, posted);
    let timer = StageTimer::new(block, variant, table.slice(), timed_stages);
    let split = Split::new(block, variant);
    Prologue::new(block, variant, &table, &call, &waiter, &ring, entry).emit(&timer, split, tile);
    if variant.is_routed() {
        routing::check_room(block, &waiter);
    }
    if let Some(table) = CountTable::of(block, variant) {
        table.on_failure(|it| waiter.wait_with_report(Scope::Thread, || (it.failure.is(0), it)));
    }
    let (parts, counters) = ((&table, &call, &waiter), [tile, page, entry]);
    let kernel = Kernel::new(block, variant, parts, (ring, timer, factor), counters);
    kernel.run_tiles(variant, table.slice());
    ir.when(!split.runs(Stages::Sending), || call.save());
    kernel.timer.record_end();
}

fn factor<'a>(block: ThreadBlock<'_, 'a>, variant: Variant) -> Val<'a> {
    let is_needed = variant.operator() == Operator::PreMulSum || variant.is_general();
    if is_needed { load_factor(block) } else { block.ir.u64(0) }
}

/// The stages of a tile that one call of a device function runs.
#[derive(Clone, Copy)]
pub struct Half<'a> {
    /// The index in the lane's body at which the second half starts.
    pub first_receiving: Val<'a>,
    pub is_second: Val<'a>,
}

/// Emits the loops over tiles, pages and stages.
pub struct Kernel<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    call: &'k CallState<'k, 'a>,
    split: Split<'k, 'a>,
    network: Network<'k, 'a>,
    resolver: Resolver<'k, 'a>,
    mover: Mover<'k, 'a>,
    waiter: &'k Waiter<'k, 'a>,
    ring: RequestRing<'k, 'a>,
    timer: StageTimer<'k, 'a>,
    body: EntryRange<'a>,
    half: Option<Half<'a>>,
    /// The loop counters, which keep the fields of the current [`Position`] across checkpoints.
    tile: Var<'a>,
    page: Var<'a>,
    entry: Var<'a>,
}

/// The position of a stage in a call.
#[derive(Clone, Copy)]
struct Position<'a> {
    tile: Val<'a>,
    /// The index in the lane's body of the page's first entry.
    page: Val<'a>,
    /// The index in the page of the stage's header.
    entry: Val<'a>,
}

impl<'k, 'a> Kernel<'k, 'a> {
    pub fn new(
        block: ThreadBlock<'k, 'a>,
        variant: Variant<'k>,
        (table, call, waiter): (&'k LaneTable<'k, 'a>, &'k CallState<'k, 'a>, &'k Waiter<'k, 'a>),
        (ring, timer, factor): (RequestRing<'k, 'a>, StageTimer<'k, 'a>, Val<'a>),
        [tile, page, entry]: [Var<'a>; 3],
    ) -> Self {
        Self {
            block,
            call,
            split: Split::new(block, variant),
            network: Network::new(block, variant),
            resolver: Resolver::new(block, variant, table, call),
            mover: Mover::for_schedule(block, variant, waiter, call, factor),
            waiter,
            ring,
            timer,
            body: table.body(),
            half: None,
            tile,
            page,
            entry,
        }
    }

    /// Runs one half of the current tile.
    pub fn run_half(self, variant: Variant, half: Half<'a>) {
        let own = Self { half: Some(half), ..self };
        own.looped_tile(&variant.move_shapes());
        let flush = || own.network.when_present(|| own.ring.flush(own.waiter));
        own.block.ir.when(half.is_second, flush);
    }

    fn run_tiles(&self, variant: Variant, slice: Val<'a>) {
        let (call, segments) = (self.call, Segments { block: self.block, variant });
        self.block.ir.repeat(|| {
            let position = || self.tile.get() * work!(self.block, slices) + slice;
            segments.await_earlier((call, self.waiter), position, self.body.first);
            match variant.shape().walk() {
                Walk::Unrolled(lane) => self.unrolled_tile(&lane.stages, variant.is_long()),
                Walk::Looped(shapes) => self.looped_tile(shapes),
            }
            self.tile.set(self.tile.get() + 1);
            if self.network.is_supported() {
                self.block.backend.checkpoint();
                let is_due = !self.split.leaves_requests(self.tile.get());
                self.block
                    .ir
                    .when(is_due, || self.network.when_present(|| self.ring.flush(self.waiter)));
            }
            segments.announce(call, self.tile.get());
            self.tile.get().below(call.tiles())
        });
    }

    /// Emits each stage separately. The body of an unrolled lane fits in one page.
    ///
    /// Filling the page between two tiles makes all warps wait for the slowest. So a kernel for
    /// long calls alternates between the halves of the page, and fills one while it runs from the
    /// other. A warp may then start a tile while others end the tile before, if that uses other
    /// scratch.
    fn unrolled_tile(&self, stages: &[Stage], is_long: bool) {
        let (ir, tile, count) = (self.block.ir, || self.tile.get(), self.body.count);
        let ahead = stage_to_load_after(stages).filter(|_| is_long);
        let start_of = |tile: Val<'a>| if ahead.is_some() { (tile & 1) * count } else { ir.u32(0) };
        match ahead {
            Some(_) => ir.when(tile().is(self.split.first_tile()), || {
                self.resolver.load_ahead(tile(), start_of(tile()));
                self.block.backend.barrier();
            }),
            None => self.resolver.load_page(tile(), ir.u32(0), count),
        }
        let mut entry = start_of(tile());
        for (position, stage) in stages.iter().enumerate() {
            self.block.backend.checkpoint();
            let Entry { tag, distance, index, detail } = Entry::header(stage);
            let header = [tag, distance, index, detail].map(|word| ir.u32(word));
            let at = Position { tile: tile(), page: ir.u32(0) - start_of(tile()), entry };
            entry = self.stage(header, &stage.shape.into_iter().collect(), at);
            if ahead == Some(position) {
                let load = || self.resolver.load_ahead(tile() + 1, start_of(tile() + 1));
                ir.when(self.split.has_stage(header[0], tile()), load);
            }
        }
        if ahead.is_some() {
            ir.when(work!(self.block, depth).is(1), || self.block.backend.barrier());
        }
    }

    /// Emits one stage that can make moves of all the `shapes`, in loops over pages and stages.
    fn looped_tile(&self, shapes: &BTreeSet<MoveShape>) {
        let (ir, &Self { tile, page, entry, .. }) = (self.block.ir, self);
        let page_length = || (self.body.count - page.get()).min(PAGE_ENTRIES as u64);
        page.set(ir.u32(0));
        ir.repeat(|| {
            self.resolver.load_page(tile.get(), page.get(), page_length());
            entry.set(ir.u32(0));
            ir.when(page_length().is_not(0), || {
                ir.repeat(|| {
                    self.block.backend.checkpoint();
                    let at = Position { tile: tile.get(), page: page.get(), entry: entry.get() };
                    let header = Page::of(self.block).header(at.entry);
                    entry.set(self.stage([0, 1, 2, 3].map(|word| header.lane(word)), shapes, at));
                    entry.get().below(page_length()) & !header.lane(0).has(flags::ENDS_PAGE)
                });
            });
            page.set(page.get() + PAGE_ENTRIES as u64);
            page.get().below(self.body.count)
        });
    }

    /// Emits a stage whose moves have one of `shapes`, and returns the index of the next header.
    fn stage(
        &self,
        header: [Val<'a>; 4],
        shapes: &BTreeSet<MoveShape>,
        at: Position<'a>,
    ) -> Val<'a> {
        let [tag, counters, moves, places] = header;
        let places = moves * ((places & 0xffff) + (places >> 16));
        let is_run = match self.half {
            Some(half) => (at.page + at.entry).at_least(half.first_receiving).is(half.is_second),
            None => self.split.has_stage(tag, at.tile),
        };
        self.block.ir.when(is_run, || self.run_stage(header, shapes, at));
        at.entry + 1 + (counters & 0xffff) + places + (counters >> 16)
    }

    fn run_stage(&self, header: [Val<'a>; 4], shapes: &BTreeSet<MoveShape>, at: Position<'a>) {
        let (block, ir, network) = (self.block, self.block.ir, self.network);
        let [tag, counters, moves, places] = header;
        let tag = if self.split.is_possible { tag & u64::from(!flags::RECEIVES) } else { tag };
        let (waits, signals) = (counters & 0xffff, counters >> 16);
        let (first_wait, page_start) = (at.entry + 1, self.body.first + at.page);
        let (sources, destinations) = (places & 0xffff, places >> 16);
        let first = first_wait + waits;
        let batch = Batch { first, moves, sources, destinations, tile: at.tile, page_start };
        let first_signal = first + moves * (sources + destinations);

        block.mark_source(page_start + at.entry);
        self.wait(page_start, first_wait, waits);
        ir.when(network.has_flag(tag, flags::FLUSHES), || self.ring.flush(self.waiter));
        ir.when(tag.has(flags::BARRIER), || block.backend.barrier());
        self.timer.record_ready(page_start + at.entry);

        ir.when(network.has_flag(tag, flags::POSTS_MOVES), || {
            self.ring.post_moves(batch, self.waiter)
        });
        self.mover.run_any_of(shapes, tag >> u64::from(flags::SHAPE_SHIFT), batch);

        // The last tiles give no credits. If the stage has no other signals, it skips the barrier.
        let is_needless = tag.has(flags::ONLY_CREDITS)
            & (at.tile + work!(block, depth)).at_least(self.call.tiles());
        ir.when(signals.is_not(0), || {
            ir.when(!is_needless, || {
                block.backend.barrier();
                self.signal(tag, first_signal, signals);
            });
        });
        self.timer.record_done(page_start + at.entry);
    }

    /// Waits for the `count` words whose entries start at index `first` of the page.
    fn wait(&self, page_start: Val<'a>, first: Val<'a>, count: Val<'a>) {
        self.block.distribute_reversed(count, |index| {
            let Resolved { address, value } = Page::of(self.block).get(first + index);
            // A counter only grows, so any value from the awaited one up will do. A post must match
            // exactly. Only posts have their top bit set.
            let is_post = value.at_least(1 << 63);
            let attempt = || {
                let seen = self.block.atomics().load_word(address, Order::Acquire);
                (is_post.select(seen.is(value), seen.at_least(value)), page_start + first + index)
            };
            self.block.ir.when(value.is_not(0), || self.waiter.wait(Scope::Thread, attempt));
        });
    }

    /// Sends the `count` signals whose entries start at index `first` of the page.
    fn signal(&self, tag: Val<'a>, first: Val<'a>, count: Val<'a>) {
        let (block, ir, page) = (self.block, self.block.ir, Page::of(self.block));
        let is_posted = self.network.has_flag(tag, flags::POSTS_SIGNALS);
        ir.when(is_posted, || {
            block.distribute_reversed(count, |index| {
                let Resolved { address, value } = page.get(first + index);
                self.ring.post_word(index, Request::Signal, value.is_not(0), address, value);
            });
            self.ring.submit(count, Holds::Signals, self.waiter);
        });
        // A peer that waits for this signal may first see a later one in the same counter, which
        // may have no fence of its own. The ISA then orders this stage's writes only if the thread
        // that sends the later signal has passed this fence. So one warp sends all signals, and all
        // of its threads pass each fence, which takes a single instruction.
        ir.when(!is_posted, || {
            let fence = || ir.when(tag.has(flags::FENCES), || block.atomics().fence());
            block.in_last_warp(fence, count, |index| {
                let Resolved { address, value } = page.get(first + index);
                ir.when(value.is_not(0), || block.atomics().store_word(address, value));
            });
        });
    }
}

/// The stage after which the next tile's entries can be loaded, if a lane has one. A barrier must
/// come before that point, so that no thread still uses the entries' place, and another must come
/// after it.
fn stage_to_load_after(stages: &[Stage]) -> Option<usize> {
    let has_barrier = |stage: &Stage| {
        let tag = Entry::header(stage).tag;
        tag & flags::BARRIER != 0 || stage.signals > 0 && tag & flags::ONLY_CREDITS == 0
    };
    let fits = 2 * stages.iter().map(Stage::entries).sum::<u32>() <= PAGE_ENTRIES as u32;
    let (first, last) =
        (stages.iter().position(has_barrier)?, stages.iter().rposition(has_barrier)?);
    // Only the waits that end the call may be without a barrier before the next tile's moves.
    let are_waits_shared =
        stages[last + 1..].iter().all(|it| it.waits == 0 || it.moves == 0 && it.signals == 0);
    (fits && first < last && are_waits_shared).then_some(first)
}
