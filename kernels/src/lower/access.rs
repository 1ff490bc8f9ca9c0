//! How one thread reads and writes its units of a place, in each format and at any alignment.
//!
//! ```text
//! packets   | data | flag | data | flag |                4 bytes each; one thread's 16-byte store
//! lines     | 16 | 16 | 16 | 16 | 16 | 16 | 16 | flag |   eight threads' stores, which arrive as one
//! ```

use hocket_plan::abi::Format;

use super::Kernel;
use crate::ir::Val;
use crate::target::Side;

/// How a unit of a bare place is accessed.
#[derive(Clone, Copy)]
pub enum Width {
    /// In one access of so many bytes.
    Whole(u32),
    /// A whole vector that may be misaligned: by aligned accesses, shifted in registers.
    Shifted,
    /// Up to so many bytes that may be misaligned: element by element if they are.
    Ragged(u32),
}

impl Width {
    pub fn bytes(self) -> u32 {
        match self {
            Self::Whole(bytes) | Self::Ragged(bytes) => bytes,
            Self::Shifted => 16,
        }
    }
}

/// What one thread moves in one pass.
#[derive(Clone, Copy)]
pub struct Unit<'a> {
    pub width: Width,
    /// Where the vectors of its slice start.
    body_start: Val<'a>,
    /// Where it is in a bare place, and how many of the slice's bytes start there.
    offset: Val<'a>,
    remaining: Val<'a>,
    has_data: Val<'a>,
    /// Where it is in a flagged place, and whether anything is stored there.
    stored_offset: Val<'a>,
    is_stored: Val<'a>,
}

/// The bytes of a slice that go by vectors. What lies around them goes element by element.
#[derive(Clone, Copy)]
pub struct Body<'a> {
    start: Val<'a>,
    pub length: Val<'a>,
}

const THREADS_IN_LINE: u64 = 8;
/// The threads of a warp that get a shifted vector. Each needs the next thread's load as well, and an
/// even number keeps their stores on whole sectors.
const SHIFTING_THREADS: u64 = 30;
/// The GPU's memory writes less than this much only by reading it first.
const SECTOR_BYTES: u64 = 32;

impl<'a> Kernel<'_, 'a> {
    fn lane(&self) -> Val<'a> {
        self.target.thread() & u64::from(self.target.warp_size() - 1)
    }

    fn element_bytes(&self) -> u32 {
        self.spec.data_type.bytes() as u32
    }

    fn carries_flag(&self) -> Val<'a> {
        (self.lane() & (THREADS_IN_LINE - 1)).is(THREADS_IN_LINE - 1)
    }

    fn shifts(&self) -> bool {
        !self.is_aligned && self.target.needs_alignment()
    }

    /// Whether slices of this format have elements outside their [`Body`].
    pub(super) fn has_edges(&self, format: Format) -> bool {
        format == Format::Bare && !self.is_aligned
    }

    /// Where vectors may be misaligned, they are lined up with the first destination, since loads
    /// are cheaper to shift than stores.
    pub(super) fn body(&self, format: Format, length: Val<'a>, destination: Val<'a>) -> Body<'a> {
        let zero = self.ir.u32(0);
        if !self.has_edges(format) {
            return Body { start: zero, length };
        }
        let to_sector = (zero - destination.narrow()) & (SECTOR_BYTES - 1);
        let start = if self.shifts() { to_sector.min(length) } else { zero };
        Body { start, length: (length - start) & !u64::from(self.target.vector_bytes() - 1) }
    }

    /// The bytes of data that a warp moves in one pass.
    pub(super) fn warp_bytes(&self, format: Format) -> u64 {
        let (threads, (data, stored)) = (u64::from(self.target.warp_size()), format.unit_bytes());
        match format {
            Format::Bare if self.shifts() => SHIFTING_THREADS * 16,
            Format::Bare => threads * u64::from(self.target.vector_bytes()),
            _ => threads * 16 * data / stored,
        }
    }

    /// This thread's unit in pass `first_pass + pass` over `body`.
    pub(super) fn unit(
        &self,
        format: Format,
        first_pass: Val<'a>,
        pass: u32,
        Body { start: body_start, length }: Body<'a>,
    ) -> Unit<'a> {
        let (lane, pass, stride) = (self.lane(), u64::from(pass), self.warp_bytes(format));
        let (bytes, in_pass) = match format {
            Format::Bare => {
                (self.target.vector_bytes(), lane * u64::from(self.target.vector_bytes()))
            }
            Format::Packets => (8, lane * 8),
            Format::Lines => (16, (lane - lane / THREADS_IN_LINE) * 16),
        };
        // The pass is added last and in 64 bits, so that it becomes the instruction's own offset.
        let start = first_pass * stride + in_pass;
        let offset = start + pass * stride;
        let (width, has_data) = match format {
            Format::Bare if self.shifts() => {
                (Width::Shifted, offset.below(length) & lane.below(SHIFTING_THREADS))
            }
            Format::Bare => (Width::Whole(bytes), offset.below(length)),
            _ => (
                if self.is_aligned { Width::Whole(bytes) } else { Width::Ragged(bytes) },
                offset.below(length),
            ),
        };
        let (has_data, is_stored) = match format {
            Format::Lines => {
                let line = offset - (lane & (THREADS_IN_LINE - 1)) * 16;
                (has_data & !self.carries_flag(), line.below(length))
            }
            _ => (has_data, has_data),
        };
        let stored_stride = u64::from(self.target.warp_size()) * 16;
        Unit {
            width,
            body_start,
            offset: (body_start + start).wide() + pass * stride,
            remaining: length - offset,
            has_data,
            stored_offset: (first_pass * stored_stride + lane * 16).wide() + pass * stored_stride,
            is_stored,
        }
    }

    /// Deals out among a warp the elements of a slice that lie before and after its body.
    pub(super) fn each_edge_element(
        &self,
        length: Val<'a>,
        body: Body<'a>,
        work: impl FnOnce(Unit<'a>),
    ) {
        let (ir, bytes) = (self.ir, self.element_bytes());
        let (first, step) =
            (self.lane() * u64::from(bytes), ir.u32(bytes * self.target.warp_size()));
        ir.count(ir.var(first), length - body.length, step, |in_edges| {
            let offset = in_edges.below(body.start).select(in_edges, in_edges + body.length);
            work(Unit {
                width: Width::Whole(bytes),
                body_start: body.start,
                offset: offset.wide(),
                remaining: length - offset,
                has_data: ir.truth(true),
                stored_offset: offset.wide(),
                is_stored: ir.truth(false),
            });
        });
    }

    /// How far past an aligned address a place's vectors start.
    fn skew(&self, place: Val<'a>, units: &[Unit<'a>]) -> Val<'a> {
        (place.narrow() + units[0].body_start) & 15
    }

    /// Reads a unit of a flagged place once. Returns its data, and whether that is this tile's.
    pub(super) fn poll(
        &self,
        format: Format,
        place: Val<'a>,
        unit: &Unit<'a>,
        flag: Val<'a>,
    ) -> (Val<'a>, Val<'a>) {
        let stored = self.target.load_flagged(place + unit.stored_offset, unit.is_stored);
        let (data, has_come) = match format {
            Format::Lines => (stored, stored.lane(3).is(flag) | !self.carries_flag()),
            _ => (
                Val::join(&[stored.lane(0), stored.lane(2)]),
                stored.lane(1).is(flag) & stored.lane(3).is(flag),
            ),
        };
        (data, has_come | !unit.is_stored)
    }

    pub(super) fn send(
        &self,
        format: Format,
        place: Val<'a>,
        units: &[Unit<'a>],
        data: &[Val<'a>],
        flag: Val<'a>,
    ) {
        if format == Format::Lines {
            self.target.converge();
        }
        for (unit, data) in units.iter().zip(data) {
            let words = data.split();
            let stored = match format {
                Format::Lines => {
                    [words[0], words[1], words[2], self.carries_flag().select(flag, words[3])]
                }
                _ => [words[0], flag, words[1], flag],
            };
            let is_sent = unit.is_stored & !self.target.has_failed();
            self.target.store_flagged(place + unit.stored_offset, Val::join(&stored), is_sent);
        }
    }

    /// Issues the loads of a bare place. [`Kernel::settle`] turns them into its data.
    pub(super) fn read(&self, place: Val<'a>, units: &[Unit<'a>]) -> Vec<Val<'a>> {
        let target = self.target;
        let skew = self.skew(place, units);
        let read = |unit: &Unit<'a>| match unit.width {
            Width::Whole(bytes) => target.load(place + unit.offset, bytes, unit.has_data),
            // Every vector holds a byte that is wanted, so none leaves the allocation.
            Width::Shifted => {
                let is_last_wanted = unit.remaining.is(0) & skew.is_not(0);
                let is_within =
                    unit.remaining.compare(inkwell::IntPredicate::SGT, 0) | is_last_wanted;
                target.load(
                    place - skew.wide() + unit.offset,
                    16,
                    is_within & self.lane().below(SHIFTING_THREADS + 1),
                )
            }
            Width::Ragged(bytes) => {
                let (address, is_whole) = (place + unit.offset, self.is_whole(place, unit, bytes));
                let mut words = target.load(address, bytes, unit.has_data & is_whole).split();
                for start in (0..bytes).step_by(self.element_bytes() as usize) {
                    let is_wanted =
                        unit.has_data & !is_whole & self.ir.u32(start).below(unit.remaining);
                    let element =
                        target.load(address + u64::from(start), self.element_bytes(), is_wanted);
                    for (word, part) in words[start as usize / 4..].iter_mut().zip(element.split())
                    {
                        *word = *word | part << u64::from(start % 4 * 8);
                    }
                }
                Val::join(&words)
            }
        };
        units.iter().map(read).collect()
    }

    /// This is apart from `read`, so that all places' loads are in flight before any is waited for.
    pub(super) fn settle(
        &self,
        place: Val<'a>,
        units: &[Unit<'a>],
        loaded: Vec<Val<'a>>,
    ) -> Vec<Val<'a>> {
        let Width::Shifted = units[0].width else { return loaded };
        let skew = self.skew(place, units);
        let data: Vec<_> = loaded.into_iter().map(|vector| self.ir.var(vector)).collect();
        self.ir.when(skew.is_not(0), || {
            for vector in &data {
                vector.set(self.shift(vector.get(), self.beside(vector.get(), Side::Next), skew));
            }
        });
        data.iter().map(|vector| vector.get()).collect()
    }

    fn beside(&self, vector: Val<'a>, side: Side) -> Val<'a> {
        let words = vector.split().into_iter().map(|word| self.target.neighbours(word, side));
        Val::join(&words.collect::<Vec<_>>())
    }

    pub(super) fn write(&self, place: Val<'a>, units: &[Unit<'a>], data: &[Val<'a>]) {
        let (ir, target) = (self.ir, self.target);
        let each = |write: &dyn Fn(&Unit<'a>, Val<'a>, Val<'a>)| {
            units.iter().zip(data).for_each(|(unit, &data)| write(unit, place + unit.offset, data));
        };
        let whole = |unit: &Unit<'a>, address, data| {
            target.store(address, data, unit.width.bytes(), unit.has_data)
        };
        match units[0].width {
            Width::Whole(_) => each(&whole),
            Width::Shifted => {
                let skew = self.skew(place, units);
                ir.either(
                    skew.is(0),
                    || each(&whole),
                    || each(&|unit, address, data| self.write_shifted(unit, address, data, skew)),
                );
            }
            Width::Ragged(bytes) => each(&|unit, address, data| {
                let is_whole = self.is_whole(place, unit, bytes);
                target.store(address, data, bytes, unit.has_data & is_whole);
                self.write_elements(address, data, |start| {
                    unit.has_data & !is_whole & start.below(unit.remaining)
                });
            }),
        }
    }

    fn is_whole(&self, place: Val<'a>, unit: &Unit<'a>, bytes: u32) -> Val<'a> {
        let must_be_zero = if self.target.needs_alignment() { bytes - 1 } else { 0 };
        !place.has(must_be_zero) & unit.remaining.at_least(u64::from(bytes))
    }

    /// Writes the aligned vector that this thread's data starts in, with its neighbour's help. The
    /// threads at the warp's two ends write their loose elements one by one.
    fn write_shifted(&self, unit: &Unit<'a>, address: Val<'a>, data: Val<'a>, skew: Val<'a>) {
        let in_first_vector = self.ir.u32(16) - skew;
        let is_first = self.lane().is(0);
        let is_last = self.lane().is(SHIFTING_THREADS - 1) | unit.remaining.below(32);
        let vector = self.shift(self.beside(data, Side::Previous), data, in_first_vector);
        self.target.store(address - skew.wide(), vector, 16, unit.has_data & !is_first);
        self.write_elements(address, data, |start| {
            unit.has_data & start.below(in_first_vector).select(is_first, is_last)
        });
    }

    fn write_elements(
        &self,
        address: Val<'a>,
        data: Val<'a>,
        is_wanted: impl Fn(Val<'a>) -> Val<'a>,
    ) {
        let (words, bytes) = (data.split(), self.element_bytes());
        for start in (0..4 * words.len() as u32).step_by(bytes as usize) {
            let element = Val::join(&words[start as usize / 4..][..bytes.div_ceil(4) as usize]);
            let element = element >> u64::from(start % 4 * 8);
            self.target.store(
                address + u64::from(start),
                element,
                bytes,
                is_wanted(self.ir.u32(start)),
            );
        }
    }

    /// The 16 bytes that start `skew` bytes into `low` and go on in `high`.
    fn shift(&self, low: Val<'a>, high: Val<'a>, skew: Val<'a>) -> Val<'a> {
        let mut words = [low.split(), high.split()].concat();
        for by in [2, 1].into_iter().filter(|by| 4 * by >= self.element_bytes()) {
            let moved = words.iter().zip(&words[by as usize..]);
            words = moved.map(|(&near, &far)| skew.has(4 * by).select(far, near)).collect();
        }
        let word = |index: usize| match self.element_bytes() {
            4.. => words[index],
            _ => self.ir.intrinsic("llvm.fshr", &[words[index + 1], words[index], skew * 8]),
        };
        Val::join(&[0, 1, 2, 3].map(word))
    }
}
