//! A warp's loads, stores and atomic operations.

use std::rc::Rc;

use rand::RngExt;
use smallvec::SmallVec;

use super::block_state::BlockState;
use super::launch::KernelFault;
use crate::hardware::Fault;
use crate::model::{
    Access, Alias, BlockOrder, Contents, Delay, Event, Home, Level, Message, Place, Site, Time,
    Unit, word_of,
};
use crate::ptx::{Form, Lanes, Reduction, Scope, Space, WARP_SIZE, each_lane};
use crate::world::World;

/// One value for each thread and each element of a vector.
pub type Vectors = [Lanes; 4];

const LINE_BYTES: u64 = 128;
const LANES_IN_LINE: usize = 8;
/// A strong store is delayed by at most 2 to this power ticks.
const MAX_DELAY_BITS: u32 = 10;

/// One execution of a memory instruction by some threads of a warp.
pub struct MemoryInstruction<'a> {
    pub world: &'a mut World,
    pub block: &'a mut BlockState,
    pub warp: u8,
    pub active: u32,
    pub site: Site,
    pub form: &'a Form,
    pub addresses: &'a Lanes,
}

/// Joins neighbouring lanes for which `is_same` holds, and gives the first lane and the mask of
/// each run.
pub fn runs(
    active: u32,
    is_same: impl Fn(usize, usize) -> bool,
) -> impl Iterator<Item = (usize, u32)> {
    let mut lanes = each_lane(active).peekable();
    std::iter::from_fn(move || {
        let first = lanes.next()?;
        let rest = std::iter::from_fn(|| lanes.next_if(|&lane| is_same(first, lane)));
        Some((first, rest.fold(1 << first, |mask, lane| mask | 1 << lane)))
    })
}

impl MemoryInstruction<'_> {
    fn event(&self, time: Time, message: Option<Message>, is_write: bool) -> Rc<Event> {
        Rc::new(Event {
            is_write,
            scope: self.form.semantics.scope,
            element_bytes: self.form.element_bytes(),
            bytes: self.form.bytes(),
            message: message.map(Box::new),
            ..self.block.event(Unit::Warp(self.warp), self.site, time)
        })
    }

    fn locate(&self, lane: usize, is_write: bool) -> Result<Place, KernelFault> {
        let bytes = self.form.bytes();
        let mut place =
            self.block.locate(self.form.space, self.addresses[lane], bytes, bytes, is_write)?;
        if self.form.semantics.is_non_coherent {
            place.alias = Alias::NON_COHERENT;
        }
        Ok(place)
    }

    /// Reads one vector for the threads in `lanes`. Returns its elements, and the message of a
    /// strong write that the read has observed.
    fn read(
        &mut self,
        event: &Rc<Event>,
        lanes: u32,
        place: &Place,
        may_be_stale: bool,
    ) -> ([u64; 4], Option<Rc<Event>>) {
        let (mut buffer, address) = ([0; 16], self.addresses[lanes.trailing_zeros() as usize]);
        let (data, order) = (&mut buffer[..self.form.bytes() as usize], &mut self.block.order);
        let knowledge = &order.knowledge(self.warp, lanes);
        let access = Access { event, lanes, alias: place.alias, knowledge };
        let mut observed = place.read(data, &access, may_be_stale, &mut self.world.checker);

        // The machine does not see the host's own writes, so any other value may come from the
        // host.
        let is_from_host = event.scope == Some(Scope::System)
            && observed.is_empty()
            && matches!(place.contents, Contents::File(_));
        if is_from_host || !observed.is_empty() {
            let host = self.world.host.released_to(event.operation.gpu).map(|view| Message {
                released: [None, None, None, is_from_host.then(|| view.clone())],
                at_barrier: None,
            });
            let observe = |order: &mut BlockOrder| {
                host.iter()
                    .filter(|_| is_from_host)
                    .for_each(|it| order.observe(event, lanes, address, it, Scope::System));
                for (write, message) in
                    observed.iter().filter_map(|it| Some((it, it.message.as_ref()?)))
                {
                    order.observe(event, lanes, address, message, event.relation(write));
                }
            };
            match self.form.semantics.acquires {
                true => order.acquiring(event, lanes, address, observe),
                false => observe(order),
            }
        }
        let mut elements = data.chunks(self.form.element_bytes() as usize).map(word_of);
        (std::array::from_fn(|_| elements.next().unwrap_or_default()), observed.pop())
    }

    fn scatter(&self, results: &mut Vectors, lanes: u32, elements: [u64; 4]) {
        for (result, element) in results.iter_mut().zip(elements).take(self.form.elements as usize)
        {
            each_lane(lanes).for_each(|lane| result[lane] = self.form.extend(element));
        }
    }

    pub fn load(&mut self, results: &mut Vectors) -> Result<(), KernelFault> {
        let (time, addresses) = (self.world.tick(), self.addresses);
        let event = self.event(time, None, false);
        for (lane, lanes) in runs(self.active, |a, b| addresses[a] == addresses[b]) {
            let place = self.locate(lane, false)?;
            let (elements, _) = self.read(&event, lanes, &place, true);
            self.scatter(results, lanes, elements);
        }
        Ok(())
    }

    /// `multimem.ld_reduce`. The ISA leaves the order of the reduction open, and this takes the
    /// GPUs in the order of their numbers.
    pub fn load_reduced(
        &mut self,
        reduction: &Reduction,
        results: &mut Vectors,
    ) -> Result<(), KernelFault> {
        let time = self.world.tick();
        let event = self.event(time, None, false);
        for lane in each_lane(self.active) {
            let places = self.block.locate_all(self.addresses[lane], self.form.bytes())?;
            let all: Vec<_> =
                places.iter().map(|it| self.read(&event, 1 << lane, it, true).0).collect();
            let reduce =
                |at: usize| reduction.apply(&all.iter().map(|it| it[at]).collect::<Vec<_>>());
            self.scatter(results, 1 << lane, std::array::from_fn(reduce));
        }
        Ok(())
    }

    /// What a thread's write tells its readers, if the write is strong.
    fn message(&mut self, lane: usize, time: Time) -> Option<Message> {
        let (scope, address) = (self.form.semantics.scope?, self.addresses[lane]);
        if self.form.semantics.releases {
            self.block.order.release(self.warp, lane, address, scope, time);
        }
        Some(self.block.order.message(self.warp, lane, address))
    }

    fn write(
        &mut self,
        event: &Rc<Event>,
        lanes: u32,
        place: &Place,
        elements: [u64; 4],
        delay: Option<Delay>,
    ) {
        let (mut buffer, size) = ([0; 16], self.form.element_bytes() as usize);
        let data = &mut buffer[..self.form.bytes() as usize];
        data.chunks_mut(size)
            .zip(elements)
            .for_each(|(to, it)| to.copy_from_slice(&it.to_le_bytes()[..size]));
        let knowledge = &self.block.order.knowledge(self.warp, lanes);
        self.world.write(
            place,
            data,
            &Access { event, lanes, alias: place.alias, knowledge },
            delay,
        );
        if let (Contents::File(_), Some(Scope::System), Some(message)) =
            (&place.contents, event.scope, &event.message)
            && let Some(view) = &message.released[Scope::System as usize]
        {
            self.world.host.release_from(event.operation.gpu, view);
        }
    }

    /// Whether the lane's store is part of a whole 128-byte line that its link keeps in one piece.
    fn is_in_whole_line(&self, lane: usize, place: &Place) -> bool {
        let (first, gpu) = (lane / LANES_IN_LINE * LANES_IN_LINE, self.block.running.operation.gpu);
        let start = self.addresses[first];
        let is_in_line = |at: usize| {
            self.active >> (first + at) & 1 == 1
                && self.addresses[first + at] == start + 16 * at as u64
        };
        matches!(place.allocation.home, Home::Gpu(to) if self.world.hardware.keeps_lines_whole(gpu, to))
            && self.form.bytes() == 16
            && start.is_multiple_of(LINE_BYTES)
            && (0..LANES_IN_LINE).all(is_in_line)
    }

    /// `st`, or `multimem.st` if `to_all`.
    pub fn store(&mut self, values: &Vectors, to_all: bool) -> Result<(), KernelFault> {
        let (time, form, addresses) = (self.world.tick(), self.form, self.addresses);
        let is_strong = form.semantics.scope.is_some();
        let random = &mut self.world.random;
        let is_delayed = is_strong && form.space == Space::Global && random.random_bool(0.5);
        let delay = is_delayed
            .then(|| (1 << random.random_range(1..=MAX_DELAY_BITS), random.random::<u64>() >> 1));

        let order = &self.block.order;
        let own_message = each_lane(self.active).filter(|&lane| {
            is_strong && (form.semantics.releases || order.has_released(self.warp, lane))
        });
        let own_message = own_message.fold(0_u32, |lanes, lane| lanes | 1 << lane);
        let elements = |lane: usize| -> [u64; 4] { std::array::from_fn(|at| values[at][lane]) };
        // Strong stores of one value to one address do not race, so they can be made as one.
        let is_same = |a, b| {
            is_strong
                && addresses[a] == addresses[b]
                && elements(a) == elements(b)
                && (form.space == Space::Shared && !form.semantics.releases
                    || own_message >> b & 1 == 0)
        };
        let mut common = None;
        for (lane, lanes) in runs(self.active, is_same) {
            let event = match common.as_ref().filter(|_| own_message >> lane & 1 == 0) {
                Some(event) => Rc::clone(event),
                None => {
                    let message = self.message(lane, time);
                    self.event(time, message, true)
                }
            };
            let places = match to_all {
                true if self.world.hardware.has(Fault::DroppedMulticast) => SmallVec::new(),
                true => self.block.locate_all(addresses[lane], form.bytes())?.into(),
                false => SmallVec::from_buf([self.locate(lane, true)?]),
            };
            for place in &places {
                let delay = delay.map(|(longest, key)| {
                    let tears = !self.is_in_whole_line(lane, place);
                    let part = if tears { lane } else { WARP_SIZE + lane / LANES_IN_LINE };
                    Delay { longest, key: key + 16 * part as u64, tears }
                });
                self.write(&event, lanes, place, elements(lane), delay);
            }
            if own_message >> lane & 1 == 0 {
                common = Some(event);
            }
        }
        Ok(())
    }

    /// `atom`, which always reads the newest value. `operands` are those after the address.
    pub fn atomic(
        &mut self,
        update: &dyn Fn(u64, u64, u64) -> u64,
        operands: &Vectors,
        results: &mut Vectors,
    ) -> Result<(), KernelFault> {
        for lane in each_lane(self.active) {
            let (time, place) = (self.world.tick(), self.locate(lane, true)?);
            let (old, previous) =
                self.read(&self.event(time, None, false), 1 << lane, &place, false);
            let mut message = self.message(lane, time).unwrap_or_default();
            // A reader of the new value also synchronises with the write that this operation read.
            let previous = previous.iter().filter_map(|write| write.message.as_ref());
            for (own, other) in
                message.released.iter_mut().zip(previous.flat_map(|it| &it.released))
            {
                if let Some(other) = other {
                    Rc::make_mut(own.get_or_insert_default()).join(other, Level::Aliased);
                }
            }
            let new = update(old[0], operands[0][lane], operands[1][lane]);
            self.write(
                &self.event(time, Some(message), true),
                1 << lane,
                &place,
                [new, 0, 0, 0],
                None,
            );
            self.scatter(results, 1 << lane, old);
        }
        Ok(())
    }
}
