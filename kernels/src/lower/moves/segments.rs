//! Divides a batch of moves among the block's warps.
//!
//! The block's slice of each move is cut into segments. The segments of all the moves form one
//! sequence, which the warps take in round-robin order. A few short moves therefore run in
//! parallel, and a long move keeps every warp busy. Within a segment, each thread issues all its
//! loads before it uses the first.

use hocket_plan::Operator;
use hocket_plan::abi::{Fan, Format, MoveShape};

use super::layout::{Layout, Unit, Width};
use super::places::Places;
use crate::ir::Val;
use crate::lower::block::ThreadBlock;
use crate::lower::multicast::Multicast;
use crate::lower::page::{Batch, Resolved};
use crate::lower::parameters::work;
use crate::lower::variant::Variant;

/// The division into segments for moves of one shape.
pub struct Segments<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    variant: Variant<'k>,
    shape: MoveShape,
    layout: Layout<'k, 'a>,
}

impl<'k, 'a> Segments<'k, 'a> {
    pub fn new(block: ThreadBlock<'k, 'a>, variant: Variant<'k>, shape: MoveShape) -> Self {
        Self { block, variant, shape, layout: Layout::new(block, variant, shape) }
    }

    /// Runs `process` on this thread's units of every segment that belongs to its warp.
    ///
    /// `open` is given the index of a move. It returns the move's places, and anything else that
    /// `process` needs for that move. The last argument of `process` is the only destination to
    /// write, if the segment is processed once for each destination.
    pub fn for_each<T>(
        &self,
        batch: Batch<'a>,
        open: impl Fn(Val<'a>) -> (Places<'k, 'a>, T),
        process: impl Fn(&Places<'k, 'a>, &T, &[Unit<'a>], Option<Resolved<'a>>),
    ) {
        let Self { block, variant, shape, layout } = *self;
        let (ir, backend) = (block.ir, block.backend);
        let (warp_size, passes) = (u64::from(backend.warp_size()), self.passes());
        let segment_bytes = layout.warp_bytes() * u64::from(passes);
        // A warp loads the slice's edges together with its first vectors, so that it waits for
        // memory only once. With more than four sources it has no registers for that.
        let merges_edges = layout.width() == Width::Shifted
            && matches!(shape.sources, Fan::Few { bare: ..=4, .. });
        // Shifting a few sources is cheaper than shifting the data to be stored. So the vectors are
        // aligned to the destination, even if a copy must then read its source again for each one.
        let has_one_destination = matches!(shape.destinations, Fan::Few { bare: 1, .. });
        let is_per_destination = merges_edges && (variant.is_copy(shape) || has_one_destination);
        // A task is what a warp takes at a time: a segment, or a segment for one destination.
        let tasks_per_segment = if is_per_destination { batch.destinations } else { ir.u32(1) };
        let tasks_for =
            |bytes: Val<'a>| (bytes + (segment_bytes - 1)) / segment_bytes * tasks_per_segment;
        // All moves in the call's type have the same nominal length, so a warp can skip a move
        // without reading its entries. An uneven call's slices can be far shorter than that.
        let is_even = variant.is_general() || !variant.spec().is_uneven;
        let nominal_tasks = (variant.has_table() && shape.routine.is_none() && is_even)
            .then(|| tasks_for(work!(block, slice_bytes)));
        let next_task = ir.var(self.first_task());

        ir.for_each(batch.moves, |index| {
            let tasks =
                nominal_tasks.unwrap_or_else(|| tasks_for(open(index).0.first_source().length()));
            ir.when(next_task.get().below(tasks), || {
                let (places, extra) = open(index);
                let (source, length) = (places.first_source(), places.first_source().length());
                if layout.has_edges() && !merges_edges {
                    let body = layout.body(length, source.address, ir.u64(0));
                    let elements = (length - body.length()) / u64::from(variant.element_bytes());
                    ir.when(next_task.get().is(0), || {
                        let element = ir.var(block.warp_lane());
                        ir.count(element, elements, ir.u32(backend.warp_size()), |index| {
                            process(&places, &extra, &[layout.edge(index, length, body)], None);
                        });
                    });
                }
                ir.count(next_task, tasks, backend.threads() / warp_size, |task| {
                    let segment = task / tasks_per_segment;
                    let destination = places.destination(task - segment * tasks_per_segment);
                    // A call in place may copy a slice onto itself. That would race with the warps
                    // that are reading the slice for other destinations.
                    let is_needless = ir.bool(is_per_destination && variant.is_copy(shape))
                        & destination.address.is(source.address);
                    ir.when((segment * segment_bytes).below(length) & !is_needless, || {
                        let aligned_to = if is_per_destination { destination } else { source };
                        let body = layout.body(length, aligned_to.address, destination.address);
                        let unit = |pass| layout.unit(segment * u64::from(passes), pass, body);
                        let mut units: Vec<Unit> = (0..passes).map(unit).collect();
                        let end = (segment + 1) * segment_bytes;
                        if merges_edges {
                            units.push(layout.edge_or_prefetch(segment.is(0), end, length, body));
                        }
                        process(&places, &extra, &units, is_per_destination.then_some(destination));
                    });
                });
            });
            next_task.set(next_task.get() - tasks);
        });
    }

    /// The number of passes in a segment, which is as many units as a thread's registers can hold.
    /// Flagged moves get fewer, because they are short and gain more from using many warps.
    fn passes(&self) -> u32 {
        let Self { block, variant, shape, layout } = *self;
        let is_switched = Multicast::new(block, variant).sides(shape).from;
        let sources = match shape.sources {
            _ if is_switched => 1,
            Fan::Few { flagged, bare } => u32::from(flagged + bare),
            Fan::Many if variant.operator() == Operator::Avg => 8,
            Fan::Many => 4,
        };
        let (loads, most) = match (shape.format, block.backend.loads_in_flight()) {
            (Format::Bare, loads) if variant.is_copy(shape) || is_switched => (loads, 8),
            // Shifting many sources is slow, so longer segments would leave the work to few warps.
            (Format::Bare, loads) if layout.width() == Width::Shifted && sources > 2 => (loads, 2),
            (Format::Bare, loads) => (loads, 4),
            (_, loads) => (loads / 2, 2),
        };
        // Widening 8-bit elements needs extra registers, and so does dividing or scaling.
        let scales = matches!(variant.operator(), Operator::Avg | Operator::PreMulSum);
        let halvings = u32::from(variant.element_bytes() == 1) + u32::from(scales);
        let vectors = (loads / sources).min(most);
        let vectors = (vectors >> if variant.computes(shape) { halvings } else { 0 }).max(1);
        match shape.format {
            Format::Bare => vectors * block.backend.vector_bytes() / layout.width().bytes(),
            _ => vectors,
        }
    }

    /// This warp's position in the round-robin order. Short flagged moves leave the last warps
    /// idle, so in a kernel that has flagged moves, the bare moves start with the last warp.
    fn first_task(&self) -> Val<'a> {
        let is_bare = |shape: &MoveShape| shape.format == Format::Bare;
        let thread = match is_bare(&self.shape) && !self.variant.move_shapes().iter().all(is_bare) {
            true => self.block.reversed_thread(),
            false => self.block.backend.thread(),
        };
        thread / u64::from(self.block.backend.warp_size())
    }
}
