//! Memory that collectives read and write.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use hocket_plan::DataType;
use strum::VariantArray;

use crate::device::{Memory, RankDevice, Stream};
use crate::error::{Error, Result, out_of_memory, usage};
use crate::team::Team;

/// A Rust type that is one of the [`DataType`]s. `u8` also serves for the bytes of any type.
pub trait Element: bytemuck::Pod {
    /// The data type that this Rust type stands for.
    const TYPE: DataType;
}

macro_rules! elements {
    ($($rust:ty => $data_type:ident),*) => {
        $(impl Element for $rust {
            const TYPE: DataType = DataType::$data_type;
        })*
    };
}
elements!(i8 => I8, u8 => U8, i32 => I32, u32 => U32, i64 => I64, u64 => U64);
elements!(half::f16 => F16, half::bf16 => Bf16, f32 => F32, f64 => F64);

/// What a registered buffer has in addition to a plain one.
pub struct Window {
    /// The id of the group that registered the buffer. Any other group treats the buffer as plain.
    pub group: u128,
    /// The window's number, which is the same on all ranks and starts at 1. The network uses it as
    /// the name of the memory region.
    pub number: u32,
    /// Whether the multicast switch can reach the window.
    pub is_multicast: bool,
    /// The network keeps the memory registered for as long as this reference exists.
    pub _lease: Arc<()>,
}

/// An array of elements in one rank's memory. A buffer may be dropped while calls that use it are
/// still running.
pub struct Buffer {
    device: Arc<RankDevice>,
    memory: Memory,
    window: Option<Window>,
    data_type: DataType,
    len: usize,
    /// Calls write through shared references, so only one thread may have them.
    _not_sync: PhantomData<Cell<u8>>,
}

/// Consecutive elements of a [`Buffer`].
#[derive(Clone, Copy)]
pub struct View<'a> {
    buffer: &'a Buffer,
    address: u64,
    /// A reference fills its word. The compiler would copy the padding after a single byte in
    /// overlapping pieces, which stalls every call.
    data_type: &'static DataType,
    len: usize,
}

fn lasting(data_type: DataType) -> &'static DataType {
    &DataType::VARIANTS[data_type as usize]
}

impl Buffer {
    pub(crate) fn new(
        device: Arc<RankDevice>,
        memory: Memory,
        window: Option<Window>,
        data_type: DataType,
        len: usize,
    ) -> Self {
        Self { device, memory, window, data_type, len, _not_sync: PhantomData }
    }

    /// A view of all the buffer's elements.
    pub fn view(&self) -> View<'_> {
        self.slice(0..self.len)
    }

    /// A view of some of the elements. Like a slice, this panics if the range is out of bounds.
    pub fn slice(&self, range: Range<usize>) -> View<'_> {
        assert!(
            range.start <= range.end && range.end <= self.len,
            "{range:?} is outside a buffer of {}",
            self.len
        );
        let (data_type, len) = (self.data_type, range.len());
        let address = self.memory.address + (range.start * data_type.bytes()) as u64;
        View { buffer: self, address, data_type: lasting(data_type), len }
    }

    /// A view of `len` elements of any type, starting `offset` bytes into the buffer. Returns
    /// `None` if the elements are misaligned or out of bounds.
    pub fn elements_at(&self, offset: u64, data_type: DataType, len: usize) -> Option<View<'_>> {
        let end = offset.checked_add(len.checked_mul(data_type.bytes())? as u64)?;
        let address = self.memory.address.checked_add(offset)?;
        let is_inside = end <= (self.len * self.data_type.bytes()) as u64;
        (is_inside && address.is_multiple_of(data_type.bytes() as u64)).then_some(View {
            buffer: self,
            address,
            data_type: lasting(data_type),
            len,
        })
    }
}

impl<'a> From<&'a Buffer> for View<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        buffer.view()
    }
}

impl<'a> View<'a> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the view has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The type of the elements.
    pub fn data_type(&self) -> DataType {
        *self.data_type
    }

    /// The address of the first element, for use by other kernels or libraries.
    pub fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn bytes(&self) -> usize {
        self.len * self.data_type().bytes()
    }

    /// A view of some of the elements, which must be in bounds.
    pub(crate) fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        let address = self.address + (range.start * self.data_type.bytes()) as u64;
        Self { address, len: range.len(), ..self }
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.bytes() as u64
    }

    pub(crate) fn overlaps(&self, other: View) -> bool {
        let (own, other) = (self.addresses(), other.addresses());
        own.start.max(other.start) < own.end.min(other.end)
    }

    /// The memory of the whole buffer.
    pub(crate) fn memory(&self) -> &'a Memory {
        &self.buffer.memory
    }

    /// The buffer's window, if this team registered the buffer.
    pub(crate) fn window_in(&self, team: &Team) -> Option<&'a Window> {
        self.buffer.window.as_ref().filter(|window| window.group == team.group().id())
    }

    pub(crate) fn check_device(&self, device: &Arc<RankDevice>) -> Result<()> {
        match Arc::ptr_eq(&self.buffer.device, device) {
            true => Ok(()),
            false => usage("a buffer belongs to another rank or communicator"),
        }
    }

    fn check<T: Element>(&self) -> Result<()> {
        match T::TYPE == self.data_type() || T::TYPE == DataType::U8 {
            true => Ok(()),
            false => usage(format!("the buffer holds {}, not {}", self.data_type(), T::TYPE)),
        }
    }

    /// Waits for the rank's calls so far, and then overwrites the elements with `data`.
    pub fn write<T: Element>(&self, data: &[T]) -> Result<()> {
        self.check::<T>()?;
        if size_of_val(data) != self.bytes() {
            return usage(format!("{} bytes cannot fill {}", size_of_val(data), self.bytes()));
        }
        // SAFETY: the view is inside its buffer, which only this thread can reach.
        unsafe { self.buffer.device.write(self.address(), bytemuck::cast_slice(data)) }
    }

    /// Waits for the rank's calls so far, and then returns the elements. This fails if one of those
    /// calls failed.
    pub fn read<T: Element>(&self) -> Result<Vec<T>> {
        self.check::<T>()?;
        let mut data = bytemuck::zeroed_vec(self.bytes() / size_of::<T>());
        // SAFETY: as in `write`.
        unsafe { self.buffer.device.read(self.address(), bytemuck::cast_slice_mut(&mut data)) }?;
        match self.buffer.device.has_failed(self.buffer.window.is_some()) {
            true => Err(Error::Poisoned("a call failed; `health` says why".into())),
            false => Ok(data),
        }
    }
}

impl Stream {
    /// Queues a copy of `from` over `to`, by the driver's own kernel.
    pub fn copy(&self, from: View, to: View) -> Result<()> {
        // SAFETY: both views have that many bytes.
        unsafe { self.copy_bytes(from.address(), to.address(), from.bytes().min(to.bytes())) }
    }
}

/// The number of bytes to allocate for `len` elements, which is at least 1.
pub fn bytes_of(data_type: DataType, len: usize) -> Result<u64> {
    const MAX_BYTES: u64 = 1 << 46;
    let bytes = (len as u64).saturating_mul(data_type.bytes() as u64);
    if bytes > MAX_BYTES { Err(out_of_memory(bytes, "any")) } else { Ok(bytes.max(1)) }
}
