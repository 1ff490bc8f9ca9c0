//! The interface between the runtime and its kernels, called the kernel ABI.
//!
//! A kernel runs one rank's share of a schedule, and gets what it needs in three pieces:
//!
//! - The [`KernelShape`] is all of the schedule that is compiled into the kernel.
//! - The *table* of a [`RankProgram`] holds everything that differs from rank to rank.
//! - The [`Work`] is the kernel's argument, and holds everything that differs from call to call.

mod channels;
mod copies;
mod encoder;
mod entry;
mod function;
mod lines;
mod listing;
mod posts;
mod probe;
mod program;
mod queue;
mod ring;
mod routing;
mod segments;
mod shape;
mod signals;
mod slicing;
mod spec;
mod transfers;
mod typing;
mod uneven;
mod work;
mod workspace;

pub use channels::{ChannelBudget, ChannelLayout, LEASE_UNIT, Mailbox, grant, header};
pub use copies::{ChunkCopy, Copies};
pub use encoder::{MAX_PLACES, TooWide};
pub use entry::{Entry, EntryKind, LocalRanks, PAGE_ENTRIES, flags};
pub use function::{BoundCall, NotCallable, function_shape};
pub use posts::{Post, posts};
pub use probe::{ProbeLaunch, ProbeSlot};
pub use program::RankProgram;
pub use queue::{ListedRegion, NicQueue, Posting, Queue, RingHeader};
pub use ring::{Descriptor, Request, Ring};
pub use routing::{
    BAD_CHOICE, CHOICE_GROUP, RoutedEntry, RoutingLayout, RoutingPhase, RoutingWork, Stages,
    TOKENS_IN_WORD,
};
pub use segments::{FusedLaunch, MAX_SEGMENTS, Segment};
pub use shape::{
    Access, Fan, Format, KernelShape, MoveShape, OwnSource, Routine, Stage, Typing, Unrolled, Walk,
};
pub use signals::SignalLaunch;
pub use slicing::{Granule, SPAN_TOTAL_BYTES, Slicing, VECTOR_BYTES};
pub use spec::{KernelKind, KernelSpec, entry_point, reduction_code};
pub use transfers::{Channels, JobState, LaneState, Message, TransferLaunch, Way};
pub use typing::{
    ASSUMED_TYPE, DEFAULT_ROW, Demands, MAX_REDUCED_ROW, SCALED_SPAN_BYTES, SPAN_ELEMENTS,
    UNIT_ELEMENTS, relative_size, relative_sizes,
};
pub use uneven::{
    CountedBuffer, CountsLaunch, CountsLayout, CountsPhase, CountsSummary, UnevenEntry,
    WORDS_IN_LAUNCH,
};
pub use work::{
    BlockState, CollectiveLaunch, Failure, Frame, HostCode, HostFunction, ListLaunch, MAX_TENSORS,
    MAX_THREADS, MIN_THREADS, OperandMemory, RoutingLaunch, Staging, Status, TMA_BUFFER_BYTES,
    TMA_SHARED_BYTES, Tensor, Timing, TypedWork, Waits, Work, is_block_size,
};
pub use workspace::Workspace;

/// The version of this interface, which includes a hash of all of this crate's source. A kernel may
/// only be launched by a build that has the same digest as the build that compiled it.
pub const DIGEST: &str = env!("ABI");
