//! The argument of a kernel, and the other structures that the host and a kernel share.

use bytemuck::{Pod, Zeroable};

use super::PAGE_ENTRIES;
use super::routing::RoutingWork;
use crate::{MAX_ARGUMENTS, MAX_OPERANDS};

/// The fewest threads in a block. An unrolled kernel needs a thread for each entry of its table.
pub const MIN_THREADS: u32 = 256;
/// The most threads in a block. With this many, each thread can still have 128 registers.
pub const MAX_THREADS: u32 = 512;

/// Whether a kernel can be launched with this many threads in a block.
pub fn is_block_size(threads: u32) -> bool {
    threads.is_multiple_of(32) && (MIN_THREADS..=MAX_THREADS).contains(&threads)
}

/// The bytes that one TMA copy moves.
pub const TMA_BUFFER_BYTES: u32 = 8 << 10;
/// The dynamic shared memory of a kernel that uses TMA, which is a buffer and a barrier for each
/// warp.
pub const TMA_SHARED_BYTES: u32 = MAX_THREADS / 32 * (TMA_BUFFER_BYTES + 8);

/// The layout of one area of the scratch during one call.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Staging {
    /// The offset of the area in the workspace, for calls that use the first half.
    pub offset: u32,
    /// The distance in bytes between consecutive slots.
    pub slot_bytes: u32,
    /// The bytes of all slots of one block in one tile.
    pub tile_bytes: u32,
}

/// The argument of a collective's kernel, which describes one call of one rank program.
///
/// Each address refers to this rank's memory. Adding the stride that goes with an address gives the
/// same byte on the next rank of the domain.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
#[allow(missing_docs, reason = "addresses, strides and the fields of `Slicing`")]
pub struct Work {
    pub table: u64,
    pub workspace: u64,
    pub workspace_stride: u64,
    pub input: u64,
    pub input_stride: u64,
    pub output: u64,
    pub output_stride: u64,
    pub part_bytes: u64,
    pub chunk_bytes: u64,
    pub slice_bytes: u32,
    pub slices: u32,
    pub tiles: u32,
    /// The amount by which each tile advances [`BlockState::clock`].
    pub steps: u32,
    pub depth: u32,
    /// A hash of everything that the ranks must agree on.
    pub fingerprint: u32,
    /// The data type and the operator, as a [`super::reduction_code`].
    pub reduction: u32,
    /// The number of blocks that run the call.
    pub blocks: u32,
    /// The number of [`BlockState`]s in the workspace.
    pub states: u32,
    /// The number of ranks, which an average divides by.
    pub ranks: u32,
    pub row_bytes: u32,
    pub half_bytes: u32,
    /// The bytes at the start of each half of the workspace that are cleared before flags repeat.
    pub flagged_bytes: u32,
    pub staging: [Staging; 4],
    pub network_half_bytes: u32,
    /// The address of the rank's [`Status`].
    pub status: u64,
    /// How long one wait may last.
    pub timeout_ns: u64,
    /// For a pre-multiplied sum, the bits of the factor that this rank's input is multiplied by.
    pub factor: u64,
    /// Whether `factor` is instead the address of the factor, which is read when the call runs.
    pub is_factor_address: u32,
    /// Whether the stream's next kernel may be loaded onto the GPU while this one runs.
    pub yields_early: u32,

    /// The address of the network's workspace. This field and those after it are only passed to the
    /// kernels that need them.
    pub network: u64,
    /// The offsets of the input and the output in their windows.
    pub window_offsets: [u64; 2],
    /// The numbers of the network's memory regions that hold the input and the output.
    pub regions: [u32; 2],
    pub rings: u64,
    /// The number of proxies with their own connections, which is zero without a network.
    pub contexts: u32,
    /// Whether the moves that allow it use the NVLink switch.
    pub uses_multicast: u32,
    /// The [slice that the switch cannot take](super::Slicing::odd_slice).
    pub odd_slice: u32,
    /// How many [`Timing`]s each lane has room for in the timeline.
    pub timings: u32,
    pub timeline: u64,
    /// On the host, an `extern "C" fn() -> u64` that gives the time in nanoseconds.
    pub clock: u64,
    /// The multicast addresses of the input, the output and the workspace.
    pub multicast: [u64; 3],
    /// The number of [segments](super::Segment), or zero unless the call is fused.
    pub segments: u32,
    /// Whether each segment has to wait on this rank until all earlier ones have ended.
    pub is_ordered: u32,
    /// The address of the [table of counts](super::CountsLayout), or zero unless the call is
    /// uneven. That table replaces the buffers, their lengths and the number of tiles.
    pub count_table: u64,
    /// The address of the counts of an uneven call, by their [numbers](crate::CountNumbers).
    pub counts: u64,
    /// The number of chunks in a part.
    pub pieces: u32,
    /// The [`Stages`](super::Stages) that a launch of a routed program runs.
    pub stages: u32,
}

/// Where an operand of a signature lies in this rank's memory.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct OperandMemory {
    /// The address of the first element.
    pub address: u64,
    /// The bytes from the start of one part to the start of the next.
    pub part_stride: u64,
    /// The bytes from the start of one [granule](super::Granule) to the start of the next.
    pub granule_stride: u64,
    /// The bytes from one element of a granule to the next.
    pub element_stride: u64,
}

/// What the kernel of a typed program needs besides its [`Work`].
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct TypedWork {
    /// The operands, if the collective has a signature.
    pub operands: [OperandMemory; MAX_OPERANDS],
    /// The address of each argument, or the bits of a scalar that is passed by value.
    pub arguments: [u64; MAX_ARGUMENTS],
    /// For each operand that is a list, the start and the end of its tensors in a [`ListLaunch`].
    pub lists: [[u32; 2]; MAX_OPERANDS],
    /// The number of granules in a chunk.
    pub chunk_granules: u64,
    /// The number of granules of which a slice has elements.
    pub slice_granules: u32,
    /// The nominal length of those granules.
    pub granules_bytes: u32,
    /// The number of elements in a row.
    pub row: u32,
    /// The most elements of one row that a slice has.
    pub slice_columns: u32,
    /// The base-2 logarithm of the number of spans that hold them, rounded up.
    pub slice_spans_log: u32,
    /// The base-2 logarithm of the number of blocks that share each row.
    pub sharing: u32,
    /// The offset in the workspace of the [totals](super::Slicing::span_totals) of shared rows, for
    /// calls that use the first half.
    pub span_totals: u32,
    /// The bytes that each shared row has there.
    pub row_totals_bytes: u32,
    /// A bit for each argument that is passed by value.
    pub by_value: u32,
    /// Whether the call may use the aligned entry point. Only the host reads this.
    pub is_aligned: u32,
    /// The routing. Only the kernels of routed programs are sure to be given it.
    pub routing: RoutingWork,
}

/// The argument of any collective's kernel. Only a typed program's kernel is given the second part.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
#[allow(missing_docs, reason = "the types are documented")]
pub struct CollectiveLaunch {
    pub work: Work,
    pub typed: TypedWork,
}

/// The argument of the [routing kernel](super::KernelKind::Routing).
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct RoutingLaunch {
    /// The kernel uses the routing, the numbers of blocks and of ranks, and what a failure needs.
    pub launch: CollectiveLaunch,
    /// The address of the caller's choices or weights.
    pub given: u64,
    /// The [`RoutingPhase`](super::RoutingPhase).
    pub phase: u32,
    /// The rank that runs the kernel.
    pub rank: u32,
}

/// The most tensors in all lists of a call. They have to fit in a kernel's 4 KiB of parameters.
pub const MAX_TENSORS: usize = 96;

/// One tensor of an operand that is a list.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Tensor {
    /// The address of the first element.
    pub address: u64,
    /// The index, in each part of the operand, of the first element of this tensor's piece.
    pub start: u64,
    /// The number of elements in each piece, which is not zero.
    pub piece: u64,
    /// The number of elements in the tensor. Any further elements of its pieces are padding, which
    /// is read as zero and is not written.
    pub len: u64,
}

impl Tensor {
    /// A list has no addresses of its own. Its [`OperandMemory`] makes a place's address the part's
    /// number shifted by this, plus the index in that part of the place's first element.
    pub const PART_SHIFT: u64 = 44;
}

/// The argument of a kernel that has lists among its operands.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
#[allow(missing_docs, reason = "the types are documented")]
pub struct ListLaunch {
    pub launch: CollectiveLaunch,
    pub tensors: [Tensor; MAX_TENSORS],
}

const _: () = assert!(size_of::<ListLaunch>() <= 4096);

/// The times, in nanoseconds, at which a lane's first block got through one stage. The first timing
/// of a lane is for the kernel's prologue. The last has only the time at which the lane ended, and
/// is written after all others.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Timing {
    /// The position of the stage's header in the table.
    pub entry: u64,
    /// The time at which the stage's waits were over.
    pub ready: u64,
    /// The time at which the stage ended.
    pub done: u64,
}

/// The state that a block keeps from call to call. Every block has its own copy, so no atomic
/// operation is needed. The host never changes it, so a CUDA graph can be replayed.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct BlockState {
    /// The number of calls that have finished.
    pub calls: u64,
    /// The number of steps in all tiles of all finished calls. The values of counters and flags
    /// continue from this number, so they never have to be reset.
    pub clock: u64,
    /// The value that the clock had before the last call.
    pub previous_clock: u64,
    /// A 32-bit hash of the fingerprints of all finished calls. Ranks compare this hash, so once
    /// they have disagreed on one call, they disagree on all later calls.
    pub history: u64,
}

/// Why a kernel gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u64)]
pub enum Failure {
    /// The host asked the kernel to stop.
    Aborted = 1,
    /// A wait lasted too long.
    TimedOut,
    /// [`Status::peer`] made a different call.
    Mismatch,
    /// [`Status::peer`] gave up first.
    PeerFailed,
    /// [`Status::peer`] has left without making this call.
    PeerLeft,
    /// A token of [`Status::peer`] has chosen the expert [`Status::call`], but there are only
    /// [`Status::entry`] experts.
    NoSuchExpert,
    /// A routing gives this rank or one of its experts [`Status::peer`] rows, but there is room for
    /// only [`Status::entry`].
    TooManyRows,
    /// [`Status::peer`] has given the count [`Status::call`], but the capacity is
    /// [`Status::entry`].
    CountTooLarge,
    /// [`Status::peer`] has given a part the count [`Status::call`], and this rank another.
    CountsDiffer,
    /// The counts of this rank's input add up to [`Status::call`], but the input has room for only
    /// [`Status::entry`]. If [`Status::peer`] is not zero, the output is meant instead.
    BufferTooShort,
}

impl Failure {
    /// This and all later failures are about a wrong value in the caller's memory.
    pub const FIRST_ABOUT_INPUT: Self = Self::NoSuchExpert;
}

/// Host memory through which a kernel reports a failure, and the host controls the kernel's waits.
///
/// A word for each rank follows this structure. The host sets a rank's word once that rank has left
/// and everything that it sent has arrived.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Status {
    /// Set by the host to make every wait give up.
    pub abort: u64,
    /// A [`Failure`], or zero. It is written after the other fields.
    pub failure: u64,
    /// The rank that the failure names, if it names one.
    pub peer: u64,
    /// The address of the table that was running, or zero for a send or a receive.
    pub table: u64,
    /// The entry of the table that was waiting. For a send or a receive, the [`super::Way`] if it
    /// is known.
    pub entry: u64,
    /// The number of the call. For a send or a receive, the number of the message in its channel.
    pub call: u64,
    /// The barrier at which a call on the copy engines is waiting, or zero.
    pub barrier: u64,
    /// The [`POISON`](super::Workspace::POISON) word, as a call on the copy engines found it at its
    /// end.
    pub poison: u64,
    /// The timeout of the running call on the copy engines, or zero if that call has none of its
    /// own.
    pub timeout_ns: u64,
    /// Set by the host once any rank has left, so that a kernel need not read every rank's word
    /// before then.
    pub has_departures: u64,
    /// A counter of timeout pauses, which the host changes whenever it learns that a rank is
    /// compiling. Each change restarts every deadline, and no deadline expires while the counter is
    /// odd.
    pub timeout_pauses: u64,
    /// What kernels are waiting for.
    pub waits: Waits,
}

/// Words in which a long wait keeps noting itself, so that the host can tell where a call is stuck.
/// The host sets them to zero, and reads them a little later. Waits that share a word overwrite
/// each other.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Waits {
    /// The address of the table that was running at the latest wait.
    pub table: u64,
    /// The low 32 bits of the call's number, followed by the entry of the table.
    pub in_table: [u64; Waits::WORDS],
    /// The low 32 bits of a message's number, followed by its peer and its [`super::Way`].
    pub in_transfers: [u64; Waits::WORDS],
}

impl Waits {
    /// The number of words for each kind of wait, which is a power of two.
    pub const WORDS: usize = 16;
}

/// The saved state of a block of a kernel that runs on the CPU. Such a kernel returns from a wait
/// that is not yet satisfied, and is resumed later.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct Frame {
    /// Where to resume: [`Frame::START`], [`Frame::FINISHED`], or the number of a wait.
    pub resume: u32,
    /// The loop counters that have to survive a wait.
    pub position: [u32; 5],
    /// Set by the host when the lane has been at this position for too long.
    pub expired: u64,
    /// The current page of the table, with its entries turned into addresses and values.
    pub page: [[u64; 2]; PAGE_ENTRIES],
}

impl Frame {
    /// The lane has not begun.
    pub const START: u32 = 0;
    /// The lane has ended, or has given up.
    pub const FINISHED: u32 = u32::MAX;
}

/// Runs one block of a launch on the host, until it ends or has to wait.
pub type HostFunction = unsafe extern "C" fn(work: *const Work, block: u32, frame: *mut Frame);

/// A kernel that is linked into this process.
pub trait HostCode: Send + Sync {
    /// Returns the kernel's entry point, which is valid for as long as `self` lives.
    fn function(&self) -> HostFunction;
}
