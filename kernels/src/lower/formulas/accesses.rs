//! Reads and writes one thread's units of a place, as the words in which they are stored.

use hocket_plan::abi::{Access, OwnSource, SCALED_SPAN_BYTES, SPAN_ELEMENTS, UNIT_ELEMENTS, flags};
use hocket_plan::{DataType, Element};

use super::Context;
use super::flagged::{Flagged, Held};
use super::routed::{Token, strip_in};
use super::runs::{Run, Runs};
use super::teams::{Strip, first_column};
use crate::ir::Val;
use crate::lower::block::ThreadBlock;
use crate::lower::page::Page;
use crate::lower::parameters;
use crate::lower::wait::Scope;

/// A source or a destination.
#[derive(Clone, Copy)]
pub struct Place {
    /// The place's position in its move, with the sources before the destinations.
    pub position: u32,
    pub access: Access,
    pub element: Element,
}

#[derive(Clone, Copy)]
pub struct Accesses<'k, 'a> {
    pub context: Context<'k, 'a>,
    /// The number of the move's sources.
    pub sources: u32,
    pub own: Option<&'k OwnSource>,
}

impl<'k, 'a> Accesses<'k, 'a> {
    pub fn data_type(self, element: Element) -> DataType {
        element.data_type(self.context.variant.reduction().0)
    }

    fn unit_words(self, element: Element) -> u32 {
        UNIT_ELEMENTS * self.data_type(element).bytes() as u32 / 4
    }

    /// The registers that a thread needs to read one unit of a place.
    pub fn registers(self, place: Place) -> u32 {
        let scales = if place.element == Element::ScaledFp8 { 2 } else { 0 };
        self.flagged(place).map_or(self.unit_words(place.element) + scales, Flagged::registers)
    }

    fn flagged(self, Place { access, element, .. }: Place) -> Option<Flagged<'k, 'a>> {
        let (words, has_scales) = (self.unit_words(element), element == Element::ScaledFp8);
        access.is_flagged().then_some(Flagged { context: self.context, access, words, has_scales })
    }

    /// The tag of the place at a position in the move.
    pub fn tag(self, strip: Strip<'a>, position: u32) -> Val<'a> {
        Page::of(self.context.block).get(strip.first_place + u64::from(position)).tag()
    }

    fn address(self, strip: Strip<'a>, place: Place) -> Val<'a> {
        Page::of(self.context.block).reload_address(strip.first_place + u64::from(place.position))
    }

    /// Prepares the accesses to a place without flags.
    fn runs(self, strip: Strip<'a>, place: Place) -> Runs<'k, 'a> {
        let Context { block, variant, .. } = self.context;
        let cache = block.backend.cache_policies();
        let policy = cache.filter(|_| variant.is_long() && variant.is_aligned()).map(|cache| {
            let entry = Page::of(block).get(strip.first_place + u64::from(place.position));
            cache.policy(entry.is_callers())
        });
        let list = if let Access::List(operand) = place.access { Some(operand) } else { None };
        let element_bytes = self.data_type(place.element).bytes() as u32;
        Runs { context: self.context, element_bytes, list, policy }
    }

    fn strip_in(self, strip: Strip<'a>, place: Place) -> Strip<'a> {
        strip_in(self.context, strip, place.position, place.access)
    }

    /// The type in which an operand stores its elements.
    fn stored_element(self, operand: usize) -> Element {
        self.context.variant.shape().typing().expect("it has operands").operands[operand]
    }

    /// Prepares the accesses to a place in a routed operand.
    fn token(
        self,
        strip: Strip<'a>,
        thread: Val<'a>,
        place: Place,
        operand: usize,
    ) -> Token<'k, 'a> {
        let runs = self.runs(strip, Place { element: self.stored_element(operand), ..place });
        let number = self.address(strip, place).narrow() + strip.row;
        Token { runs, operand, number, strip, thread }
    }

    /// Returns a thread's unit in each span of a place without flags.
    fn units(self, strip: Strip<'a>, thread: Val<'a>, place: Place) -> Vec<Run<'a>> {
        let (block, size) = (self.context.block, self.data_type(place.element).bytes() as u64);
        let (column, span_bytes) = (strip.column_of(thread), u64::from(SPAN_ELEMENTS) * size);
        let (offset, stride) = match place.access {
            _ if place.element == Element::ScaledFp8 => {
                return self.scaled(strip, place, thread * u64::from(UNIT_ELEMENTS));
            }
            Access::Dense => (((strip.row_start + column) * size).wide(), span_bytes),
            Access::List(_) => ((strip.row_start + column).wide(), SPAN_ELEMENTS.into()),
            Access::Strided(operand) => {
                let [_, _, row_stride, _] =
                    parameters::operand(block, block.ir.u32(operand as u32));
                (strip.row.wide() * row_stride + (column * size).wide(), span_bytes)
            }
            Access::PerRow => ((strip.row * size).wide(), 0),
            Access::Packets | Access::Lines => unreachable!("the place has no flags"),
            Access::Routed(_) | Access::Weighted(_) => unreachable!("the routing has its rows"),
        };
        let first = self.address(strip, place) + offset;
        let unit = |span: u32| Run {
            start: first + u64::from(span) * stride,
            remaining: strip.remaining(span, thread),
        };
        (0..strip.spans).map(unit).collect()
    }

    /// Returns the bytes at `offset` in each span of scaled blocks. Such a span is stored whole.
    fn scaled(self, strip: Strip<'a>, place: Place, offset: Val<'a>) -> Vec<Run<'a>> {
        let (ir, stride) = (self.context.block.ir, u64::from(SCALED_SPAN_BYTES));
        let offset = (strip.earlier_spans + strip.first_span()) * stride + offset;
        let first = self.address(strip, place) + offset.wide();
        let run = |span: u32| Run {
            start: first + u64::from(span) * stride,
            remaining: strip.has_data(span).select(ir.u32(UNIT_ELEMENTS), 0),
        };
        (0..strip.spans).map(run).collect()
    }

    fn scales(self, strip: Strip<'a>, place: Place) -> Option<Vec<Run<'a>>> {
        let offset = self.context.block.ir.u32(SPAN_ELEMENTS);
        (place.element == Element::ScaledFp8).then(|| self.scaled(strip, place, offset))
    }

    /// Reads a thread's units of some sources, and waits for those that have flags. The result has
    /// an item for each source, which has one for each span.
    pub fn read(self, strip: Strip<'a>, thread: Val<'a>, places: &[Place]) -> Vec<Vec<Held<'a>>> {
        let mut data = self.read_with_own(strip, thread, places);
        for (place, spans) in places.iter().zip(&mut data) {
            let tag = self.tag(strip, place.position);
            for held in spans {
                held[0] = self.context.premultiply(place.element, held[0], tag);
            }
        }
        data
    }

    fn read_with_own(
        self,
        strip: Strip<'a>,
        thread: Val<'a>,
        places: &[Place],
    ) -> Vec<Vec<Held<'a>>> {
        let may_be_own = |it: &&Place| self.own.is_some_and(|own| own.among.contains(&it.position));
        let Some((own, first)) = self.own.zip(places.iter().find(may_be_own)) else {
            return self
                .read_each(thread, &places.iter().map(|&it| (strip, it)).collect::<Vec<_>>());
        };
        let (block, tag) = (self.context.block, self.tag(strip, self.sources));
        let turn = tag >> u64::from(flags::OWN_SOURCE_SHIFT) & u64::from(flags::OWN_SOURCE_MASK);
        let is_own = |place: &Place| match may_be_own(&place) {
            true => turn.is(u64::from(place.position)),
            false => block.ir.bool(false),
        };
        let is_needed = places.iter().map(is_own).reduce(|a, b| a | b).expect("there are places");
        let own_strip = Strip { first_place: strip.first_place + turn, ..strip.only_if(is_needed) };
        let own_place = Place { position: 0, access: own.access, ..*first };
        let read_own = || self.read_bare(self.strip_in(own_strip, own_place), thread, own_place);
        // Finding a routed row takes a load of its own, which should not hold up the other loads.
        let is_late = matches!(own.access, Access::Routed(_)) && !first.access.is_flagged();
        let early = (!is_late).then(read_own);

        let other = |place: &Place| match place.access {
            // Polling a neighbour's slot again takes fewer instructions than skipping the loads.
            Access::Packets | Access::Lines => {
                let is_first = place.position == own.among.start;
                let neighbour =
                    if is_first { strip.first_place + 1 } else { strip.first_place - 1 };
                let first_place = is_own(place).select(neighbour, strip.first_place);
                (Strip { first_place, ..strip }, *place)
            }
            _ => (strip.only_if(!is_own(place)), *place),
        };
        let others: Vec<_> = places.iter().map(other).collect();
        let mut data = self.read_each(thread, &others);
        let own_data = early.unwrap_or_else(read_own);
        for (place, spans) in places.iter().zip(&mut data).filter(|it| may_be_own(&it.0)) {
            for (held, own) in spans.iter_mut().zip(&own_data) {
                held[0] = is_own(place).select(own[0], held[0]);
            }
        }
        data
    }

    fn read_each(self, thread: Val<'a>, places: &[(Strip<'a>, Place)]) -> Vec<Vec<Held<'a>>> {
        let places = &Vec::from_iter(places.iter().map(|&(it, at)| (self.strip_in(it, at), at)));
        let is_flagged = |(_, place): &(Strip, Place)| place.access.is_flagged();
        let read_bare = |it: &(Strip<'a>, Place)| match is_flagged(it) {
            true => Vec::new(),
            false => self.read_bare(it.0, thread, it.1),
        };
        let mut data: Vec<_> = places.iter().map(read_bare).collect();
        if places.iter().any(is_flagged) {
            let ThreadBlock { ir, backend, .. } = self.context.block;
            if places.iter().any(|it| it.1.access == Access::Lines) {
                // A line's flag vouches for its data only if its threads load at the same time.
                backend.sync_warp();
            }
            self.context.waiter.wait(Scope::BusyWarp, || {
                let (mut has_all, mut late_entry) = (ir.bool(true), ir.u32(0));
                for (&(strip, place), data) in places.iter().zip(&mut data) {
                    let Some(flagged) = self.flagged(place) else { continue };
                    let has_arrived;
                    (*data, has_arrived) = flagged.poll(self.address(strip, place), strip, thread);
                    let entry = strip.page_start + strip.first_place + u64::from(place.position);
                    (has_all, late_entry) =
                        (has_all & has_arrived, has_arrived.select(late_entry, entry));
                }
                (has_all, late_entry)
            });
        }
        // A token that a place does not hold counts as zero, but polling it returns anything.
        let are_polled = |it: &(&(Strip, Place), _)| is_flagged(it.0);
        for ((strip, _), spans) in places.iter().zip(&mut data).filter(are_polled) {
            for item in spans.iter_mut().flatten().filter(|_| self.context.variant.is_routed()) {
                *item = strip.row_length.is_not(0).select(*item, 0);
            }
        }
        data
    }

    fn read_bare(self, strip: Strip<'a>, thread: Val<'a>, place: Place) -> Vec<Held<'a>> {
        let routed = match place.access {
            Access::Routed(operand) => Some(self.token(strip, thread, place, operand).load()),
            Access::Weighted(operand) => Some(
                self.token(strip, thread, place, operand)
                    .load_weighted(self.stored_element(operand)),
            ),
            _ => None,
        };
        if let Some(spans) = routed {
            return spans.into_iter().map(|words| vec![words]).collect();
        }
        let (runs, units) = (self.runs(strip, place), self.units(strip, thread, place));
        if place.access == Access::PerRow {
            return vec![vec![runs.load_repeated(units[0])]; units.len()];
        }
        let mut held: Vec<Held> = runs.load(&units).into_iter().map(|words| vec![words]).collect();
        let scales = self.scales(strip, place).map(|scales| runs.load(&scales));
        held.iter_mut().zip(scales.unwrap_or_default()).for_each(|(held, own)| held.push(own));
        held
    }

    /// Reads a thread's unit of an argument that is a row, in the strip's first span.
    pub fn read_row(self, strip: Strip<'a>, thread: Val<'a>, at: u8, element: Element) -> Val<'a> {
        let (block, element_bytes) = (self.context.block, self.data_type(element).bytes() as u32);
        let offset = (first_column(block) + strip.column_of(thread)) * u64::from(element_bytes);
        let start = parameters::argument(block, at) + offset.wide();
        let runs = Runs { context: self.context, element_bytes, list: None, policy: None };
        runs.load(&[Run { start, remaining: strip.remaining(0, thread) }])[0]
    }

    /// Writes a thread's unit of each span.
    pub fn write(self, strip: Strip<'a>, thread: Val<'a>, place: Place, data: &[Held<'a>]) {
        let strip = self.strip_in(strip, place);
        if let Some(flagged) = self.flagged(place) {
            return flagged.send(self.address(strip, place), strip, thread, data);
        }
        let items = |at: usize| Vec::from_iter(data.iter().filter_map(|it| it.get(at).copied()));
        if let Access::Routed(operand) = place.access {
            return self.token(strip, thread, place, operand).store(&items(0), &items(1));
        }
        let (runs, units) = (self.runs(strip, place), self.units(strip, thread, place));
        if place.access == Access::PerRow {
            let is_first = (first_column(self.context.block) + strip.column_of(thread)).is(0);
            return runs.store_first(units[0].only_if(is_first), data[0][0]);
        }
        runs.store(&units, &items(0));
        if let Some(scales) = self.scales(strip, place) {
            let own: Vec<_> = scales.iter().map(|run| run.only_if(thread.is(0))).collect();
            runs.store(&own, &items(1));
        }
    }
}
