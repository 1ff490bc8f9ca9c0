//! Fills the page: turns a run of the table's entries into addresses and values for one tile.
//!
//! The entries are resolved in parallel, one by each thread. The stages then find everything that
//! they need in the page, and do no address arithmetic for the tile themselves.

use hocket_plan::abi::{EntryKind, Format, Routine, SCALED_SPAN_BYTES, SPAN_ELEMENTS, flags};
use hocket_plan::{Area, Element};
use strum::VariantArray;

use super::block::ThreadBlock;
use super::call_state::CallState;
use super::formulas::first_column;
use super::multicast::Multicast;
use super::network::{Network, remote_address};
use super::page::{Page, Resolved};
use super::parameters::{self, typed_work, work, work_element};
use super::routing::{SliceTokens, count_ones, own_columns};
use super::segments::{Buffers, Segments};
use super::table::LaneTable;
use super::uneven::CountTable;
use super::variant::Variant;
use super::workspace::{self, Staging};
use crate::ir::Val;

/// Emits the code that fills the page.
pub struct Resolver<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    variant: Variant<'k>,
    network: Network<'k, 'a>,
    table: &'k LaneTable<'k, 'a>,
    call: &'k CallState<'k, 'a>,
}

impl<'k, 'a> Resolver<'k, 'a> {
    pub fn new(
        block: ThreadBlock<'k, 'a>,
        variant: Variant<'k>,
        table: &'k LaneTable<'k, 'a>,
        call: &'k CallState<'k, 'a>,
    ) -> Self {
        Self { block, variant, network: Network::new(block, variant), table, call }
    }

    /// Replaces the page with `count` entries of the lane's body, starting at `first`.
    pub fn load_page(&self, tile: Val<'a>, first: Val<'a>, count: Val<'a>) {
        let (ir, backend) = (self.block.ir, self.block.backend);
        // Other threads may still be using the previous page, if there was one.
        ir.when((tile | first).is_not(0), || backend.barrier());
        self.table.for_each_body_entry(first, count, |index, entry| {
            Page::of(self.block).set(index, self.resolve(entry, tile));
        });
        backend.barrier();
    }

    /// Resolves the whole body for a tile into the page from index `start` on, with no barrier.
    pub fn load_ahead(&self, tile: Val<'a>, start: Val<'a>) {
        let (block, count) = (self.block, self.table.body().count);
        self.table.for_each_body_entry(block.ir.u32(0), count, |index, entry| {
            Page::of(block).set(start + index, self.resolve(entry, tile));
        });
    }

    fn resolve(&self, entry: Val<'a>, tile: Val<'a>) -> Resolved<'a> {
        let kind = entry.lane(0) & u64::from(flags::KIND);
        let is_place = kind.below(EntryKind::Counter as u64);
        let resolved =
            self.counter(entry, kind, tile).or_if(is_place, self.place(entry, kind, tile));
        if self.variant.is_unrolled() {
            return resolved;
        }
        // A looped kernel reads the stages' headers from the page, so they are copied unchanged.
        let raw = entry.reinterpret(self.block.ir.context.i64_type().vec_type(2));
        let header = Resolved { address: raw.lane(0), value: raw.lane(1) };
        resolved.or_if(kind.is(EntryKind::Header as u64), header)
    }

    /// Resolves a source or a destination to the address and length of this block's slice.
    fn place(&self, entry: Val<'a>, kind: Val<'a>, tile: Val<'a>) -> Resolved<'a> {
        let (block, slice) = (self.block, self.table.slice());
        let [mut tag, distance, mut index, mut piece] = [0, 1, 2, 3].map(|word| entry.lane(word));
        let typed = self.variant.shape().typing().map(|typing| {
            let shift = u64::from(flags::TYPED_SHIFT);
            let (operand, element) = (index >> shift, piece >> shift);
            (index, piece) = (index & ((1 << shift) - 1), piece & ((1 << shift) - 1));
            (Some(operand).filter(|_| !typing.operands.is_empty()), element)
        });
        let tokens = (self.variant.is_routed())
            .then(|| SliceTokens::find(block, self.variant, [kind, index, piece], (tile, slice)));
        index = tokens.as_ref().map_or(index, |tokens| tokens.index);
        let slice_bytes = work!(block, slice_bytes).wide();
        let position = tile.wide() * work!(block, slices).wide() + slice.wide();
        let Buffers { input, output, part_bytes, chunk_bytes, start } =
            Segments { block, variant: self.variant }.buffers_at(position);
        // Blocks that share a row have the same group of granules, and start at different columns.
        let (group, column, in_chunk, most) = match self.variant.has_rows() {
            true => {
                let (sharing, granules_bytes) =
                    (typed_work!(block, sharing), typed_work!(block, granules_bytes));
                let (group, column) = (position >> sharing.wide(), first_column(block));
                let skipped = column * u64::from(self.variant.element_bytes());
                let most = granules_bytes.saturating_sub(skipped).wide().min(slice_bytes);
                (group, column.wide(), group * granules_bytes.wide() + skipped.wide(), most)
            }
            false => (position, block.ir.u64(0), (position - start) * slice_bytes, slice_bytes),
        };
        let in_part = piece.wide() * chunk_bytes + in_chunk;
        let length = (part_bytes.saturating_sub(in_part))
            .min(chunk_bytes.saturating_sub(in_chunk))
            .min(most);
        let stored = |length| typed.map_or(length, |it| self.stored_length(length, it.1));
        let length = match &tokens {
            Some(SliceTokens { mask, .. }) => {
                let elements = count_ones(block, *mask) * own_columns(block, column.narrow());
                let bytes = || stored(elements.wide() * u64::from(self.variant.element_bytes()));
                self.network.select(tag, flags::IS_POSTED, bytes, mask.wide())
            }
            None => stored(length),
        };

        // The address if the place is in one of the caller's buffers.
        let is_input = kind.is(EntryKind::Input as u64);
        let base = is_input.select(input, output);
        let stride = is_input.select(work!(block, input_stride), work!(block, output_stride));
        let in_buffer = index.wide() * part_bytes + in_part;
        let callers = match typed {
            Some((Some(operand), _)) => {
                let [address, part_stride, granule_stride, element_stride] =
                    parameters::operand(block, operand);
                match &tokens {
                    // The routing has the rows of a routed operand, so it gets a token's number.
                    Some(tokens) => {
                        let own = address
                            + tokens.first.wide() * granule_stride
                            + column * element_stride;
                        let own = tokens.has_all.select(own, tokens.first_of_all.wide());
                        tokens.registered_row.map_or(own, |(is_registered, row)| {
                            let start = address + distance.signed_wide() * stride;
                            is_registered.select(start + row.wide() * granule_stride, own)
                        })
                    }
                    None => {
                        let granules = piece.wide() * typed_work!(block, chunk_granules)
                            + group * typed_work!(block, slice_granules).wide();
                        let row = address + index.wide() * part_stride + granules * granule_stride;
                        row + column * element_stride
                    }
                }
            }
            _ => base + distance.signed_wide() * stride + in_buffer,
        };
        let [callers, length] = CountTable::of(block, self.variant)
            .map_or([callers, length], |it| {
                it.slice([kind, index, piece], (position, self.call.tiles()), [callers, length])
            });

        // The offset if the place is in a staging area of the workspace.
        let depth = work!(block, depth);
        let in_area = |area| {
            let Staging { offset, slot_bytes, tile_bytes } = workspace::staging(block, area);
            offset + (slice * depth + (tile & (depth - 1))) * tile_bytes + index * slot_bytes
        };
        let is_used = |&area: &Area| {
            self.variant.move_shapes().iter().any(|shape| shape.format == Format::of(area))
        };
        let flagged = [Area::Packets, Area::Lines].into_iter().filter(is_used);
        let offset = flagged.fold(in_area(Area::Scratch), |other, area| {
            kind.is(area as u64).select(in_area(area), other)
        });
        let in_workspace = (offset + self.call.half() * work!(block, half_bytes)).wide();

        let is_callers = kind.below(EntryKind::Scratch as u64);
        let mut address =
            is_callers.select(callers, workspace::of_peer(block, distance) + in_workspace);
        let multicast = Multicast::new(block, self.variant.aligned());
        if multicast.is_supported() {
            let mut is_switched = multicast.is_switched(tag);
            if !self.variant.is_aligned() {
                // The mover learns from the tag whether this slice can go through the switch.
                let is_whole =
                    (tile * work!(block, slices) + slice).is_not(work!(block, odd_slice));
                is_switched = is_switched & is_whole & work!(block, uses_multicast).is_not(0);
                let sides = flags::MULTICAST_FROM | flags::MULTICAST_TO;
                tag = is_switched.select(tag, tag & u64::from(!sides));
            }
            let own = is_callers.select(base + in_buffer, work!(block, workspace) + in_workspace);
            address = is_switched.select(multicast.address(tag, own), address);
        }

        if self.network.is_supported() {
            let staged = (in_area(Area::Network)
                + self.call.half() * work!(block, network_half_bytes))
            .wide();
            let [input, output] = [0, 1].map(|side| work_element!(block, window_offsets[side]));
            let in_window = is_input.select(input, output) + in_buffer;
            let in_region = is_callers.select(in_window, staged);
            address =
                kind.is(EntryKind::Network as u64).select(work!(block, network) + staged, address);
            address = tag.has(flags::REMOTE).select(remote_address(distance, in_region), address);
        }
        Resolved { address, value: tag.wide() << 32 | length }
    }

    /// Turns a nominal length into that of as many elements of the type with the number `element`.
    /// Only the places of plain moves, puts and gets name a type.
    fn stored_length(&self, nominal: Val<'a>, element: Val<'a>) -> Val<'a> {
        let (of_call, _) = self.variant.reduction();
        let count = nominal / of_call.bytes() as u64;
        let routines = self.variant.shape().typing().map_or(&[][..], |typing| &typing.routines);
        let is_named = |&&own: &&Element| {
            self.network.is_supported() || routines.iter().any(|it| it.1 == Routine::Plain(own))
        };
        Element::VARIANTS.iter().filter(is_named).fold(nominal, |other, &own| {
            let length = match own {
                Element::ScaledFp8 => {
                    let span = u64::from(SPAN_ELEMENTS);
                    (count + (span - 1)) / span * u64::from(SCALED_SPAN_BYTES)
                }
                _ => count * own.data_type(of_call).bytes() as u64,
            };
            element.is(own as u64).select(length, other)
        })
    }

    /// Resolves a wait or a signal to the address of a word, and the value to await or to store.
    /// The word is a counter, or else a peer's post if the entry checks that the ranks agree.
    fn counter(&self, entry: Val<'a>, kind: Val<'a>, tile: Val<'a>) -> Resolved<'a> {
        let (block, call) = (self.block, self.call);
        let [tag, distance, rank, step] = [0, 1, 2, 3].map(|word| entry.lane(word));
        let (depth, tiles) = (work!(block, depth), call.tiles());
        let is_agreement = kind.is(EntryKind::Agree as u64);
        let signalling_block =
            (tag >> u64::from(flags::LANE_SHIFT)) * work!(block, slices) + self.table.slice();
        let row = workspace::row(block, is_agreement.select(call.half() + 1, signalling_block + 3));

        // Scratch is reused after `depth` tiles. So the first tiles wait for no credit, and the
        // last tiles give none.
        let lag = tag.has(flags::AWAITS_CREDIT).select(depth, 0);
        let is_skipped = tile.below(lag)
            | tag.has(flags::LAST_TILE) & (tile + 1).below(tiles)
            | tag.has(flags::GIVES_CREDIT) & (tile + depth).at_least(tiles);
        let value =
            is_agreement.select(call.reload_post(), call.clock_at(tile - lag) + step.wide() + 1);
        Resolved {
            address: self.network.word_address(tag, distance, row + rank.wide() * 8),
            value: (!is_skipped).select(value, 0),
        }
    }
}
