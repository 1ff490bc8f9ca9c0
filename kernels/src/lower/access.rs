//! How one thread reads and writes its units of a place, in each format and at any alignment.
//!
//! ```text
//! packets   | data | flag | data | flag |                4 bytes each; one thread's 16-byte store
//! lines     | 16 | 16 | 16 | 16 | 16 | 16 | 16 | flag |   eight stores that arrive as one
//! ```

use hocket_plan::abi::Format;

use super::Kernel;
use crate::ir::Val;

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
    pub body_start: Val<'a>,
    /// Where it is in a bare place, and how many of the slice's bytes start there.
    pub offset: Val<'a>,
    pub remaining: Val<'a>,
    pub has_data: Val<'a>,
    /// Where it is in a flagged place, and whether anything is stored there.
    stored_offset: Val<'a>,
    is_stored: Val<'a>,
}

impl<'a> Unit<'a> {
    pub fn only_if(self, condition: Val<'a>) -> Self {
        Self { has_data: self.has_data & condition, ..self }
    }
}

/// The bytes of a slice that go by vectors. What lies around them goes element by element.
#[derive(Clone, Copy)]
pub struct Body<'a> {
    start: Val<'a>,
    pub length: Val<'a>,
}

const THREADS_IN_LINE: u64 = 8;
/// The GPU's memory writes less than this much only by reading it first.
const SECTOR_BYTES: u64 = 32;

impl<'a> Kernel<'_, 'a> {
    pub(super) fn lane(&self) -> Val<'a> {
        self.target.thread() & u64::from(self.target.warp_size() - 1)
    }

    pub(super) fn element_bytes(&self) -> u32 {
        self.spec.data_type.bytes() as u32
    }

    fn carries_flag(&self) -> Val<'a> {
        (self.lane() & (THREADS_IN_LINE - 1)).is(THREADS_IN_LINE - 1)
    }

    pub(super) fn shifts(&self) -> bool {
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
        // Both edges together must have no more elements than a warp has threads.
        let boundary = SECTOR_BYTES.min(16 * u64::from(self.element_bytes()));
        let to_boundary = (zero - destination.narrow()) & (boundary - 1);
        let start = if self.shifts() { to_boundary.min(length) } else { zero };
        Body { start, length: (length - start) & !u64::from(self.target.vector_bytes() - 1) }
    }

    /// The bytes of data that a warp moves in one pass.
    pub(super) fn warp_bytes(&self, format: Format) -> u64 {
        let (threads, (data, stored)) = (u64::from(self.target.warp_size()), format.unit_bytes());
        match format {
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
            Format::Bare if self.shifts() => (Width::Shifted, offset.below(length)),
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

    /// The `index`-th of the elements that lie before and after a slice's body, if there is one.
    pub(super) fn edge(&self, index: Val<'a>, length: Val<'a>, body: Body<'a>) -> Unit<'a> {
        let in_edges = index * u64::from(self.element_bytes());
        let offset = in_edges.below(body.start).select(in_edges, in_edges + body.length);
        Unit {
            width: Width::Whole(self.element_bytes()),
            body_start: body.start,
            offset: offset.wide(),
            remaining: length - offset,
            has_data: offset.below(length),
            stored_offset: offset.wide(),
            is_stored: self.ir.truth(false),
        }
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
        let read = |unit: &Unit<'a>| match unit.width {
            Width::Whole(bytes) => target.load(place + unit.offset, bytes, unit.has_data),
            Width::Shifted => self.read_aligned(place, unit),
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
        units.iter().map(read).chain(self.read_beyond(place, units)).collect()
    }

    pub(super) fn write(&self, place: Val<'a>, units: &[Unit<'a>], data: &[Val<'a>]) {
        self.write_shifted(place, units, data);
        for (unit, &data) in units.iter().zip(data) {
            let address = place + unit.offset;
            match unit.width {
                Width::Whole(bytes) => self.target.store(address, data, bytes, unit.has_data),
                Width::Shifted => {}
                Width::Ragged(bytes) => {
                    let is_whole = self.is_whole(place, unit, bytes);
                    self.target.store(address, data, bytes, unit.has_data & is_whole);
                    self.write_elements(address, data, |start| {
                        unit.has_data & !is_whole & start.below(unit.remaining)
                    });
                }
            }
        }
    }

    fn is_whole(&self, place: Val<'a>, unit: &Unit<'a>, bytes: u32) -> Val<'a> {
        let must_be_zero = if self.target.needs_alignment() { bytes - 1 } else { 0 };
        !place.has(must_be_zero) & unit.remaining.at_least(u64::from(bytes))
    }

    pub(super) fn write_elements(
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
}
