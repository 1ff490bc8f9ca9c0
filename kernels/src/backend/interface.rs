//! The operations that the lowering needs from a processor.
//!
//! The methods emit code, and their descriptions say what that code does when it runs. Addresses
//! are 64-bit integers. Data is a vector of 32-bit words, and data that is shorter than a word is
//! zero-extended.
//!
//! The methods that order memory track their caller, because the PTX says which line of the
//! lowering has asked for each such instruction.

use hocket_plan::{DataType, Operator};
use inkwell::values::PointerValue;

use crate::ir::{Val, Var};

/// The memory order of a load from a word that another rank writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// For code that needs only the word itself, and none of the writer's earlier writes.
    Relaxed,
    /// After the load, the data that the writer published before the word can be read too.
    Acquire,
}

/// Accesses to 64-bit words that other ranks, or the host, use at the same time.
///
/// These are separate from [`Backend`] because they use no state of the kernel's function, so a
/// subroutine can use them too.
pub trait Atomics<'a> {
    #[track_caller]
    fn load_word(&self, address: Val<'a>, order: Order) -> Val<'a>;
    #[track_caller]
    fn store_word(&self, address: Val<'a>, value: Val<'a>);
    fn swap_word(&self, address: Val<'a>, value: Val<'a>) -> Val<'a>;
    /// Adds to a word, and returns its old value.
    fn add_word(&self, address: Val<'a>, value: Val<'a>) -> Val<'a>;
    /// Makes the block's earlier writes visible to any reader of the next word that this thread
    /// stores.
    #[track_caller]
    fn fence(&self);
    /// Reads a 16-byte entry of a table. A table never changes, so this load needs no ordering.
    fn load_entry(&self, address: Val<'a>) -> Val<'a>;
}

/// Describes a wait to [`Backend::wait`]. Each closure emits code.
pub struct Wait<'w, 'a> {
    /// Checks the awaited condition once, and returns whether the wait is over.
    pub attempt: &'w mut dyn FnMut() -> Val<'a>,
    /// Decides whether to give up. Its argument says whether the deadline has passed.
    pub give_up: &'w dyn Fn(Val<'a>) -> Val<'a>,
    pub timeout_ns: Val<'a>,
    /// Reads the low half of [`hocket_plan::abi::Status::timeout_pauses`]. Only a GPU uses this,
    /// because the runtime keeps the time for a kernel on the host.
    pub timeout_pauses: &'w dyn Fn() -> Val<'a>,
    /// Whether all threads of the warp execute this wait, and must leave it together.
    pub as_warp: bool,
    /// Whether a successful attempt jumps straight out of the loop. What it has read then needs no
    /// registers during the check for failures.
    pub leaves_at_once: bool,
}

/// Emits a store to each destination of a move. Its argument emits a store to one address.
pub type Stores<'s, 'a> = &'s dyn Fn(&dyn Fn(Val<'a>));

/// Asynchronous copies, which the Tensor Memory Accelerator (TMA) makes on behalf of one thread.
/// Addresses and lengths must be multiples of 16.
pub trait TmaCopies<'a> {
    /// Must be called once in each thread that will copy.
    fn prepare(&self);
    /// Makes the writes that this thread has seen visible to the copies that follow.
    fn begin(&self);
    fn copy(&self, from: Val<'a>, bytes: Val<'a>, to: Stores<'_, 'a>);
    /// Waits for the thread's copies. Afterwards they are ordered like the thread's own writes.
    fn end(&self);
}

/// Accesses that an NVLink switch applies to every member of a multicast group (NVLS). Each access
/// covers 16 aligned bytes.
pub trait Multimem<'a> {
    #[track_caller]
    fn load_reduced(&self, address: Val<'a>, how: (DataType, Operator), active: Val<'a>)
    -> Val<'a>;
    #[track_caller]
    fn store_to_all(&self, address: Val<'a>, data: Val<'a>, active: Val<'a>);
    /// Orders accesses through the group's address with accesses through the members' addresses.
    #[track_caller]
    fn fence_aliases(&self);
}

/// Accesses that tell the cache how long to keep their data. They are otherwise like
/// [`Backend::load`] and [`Backend::store`].
pub trait CachePolicies<'a> {
    /// The policy that evicts data first if `is_evicted_first` holds, and otherwise the usual one.
    fn policy(&self, is_evicted_first: Val<'a>) -> Val<'a>;
    fn load_with(&self, policy: Val<'a>, address: Val<'a>, bytes: u32, active: Val<'a>) -> Val<'a>;
    fn store_with(
        &self,
        policy: Val<'a>,
        address: Val<'a>,
        data: Val<'a>,
        bytes: u32,
        active: Val<'a>,
    );
}

/// Emits the processor-specific code of one entry point.
pub trait Backend<'a> {
    fn atomics(&self) -> &dyn Atomics<'a>;
    fn tma(&self) -> Option<&dyn TmaCopies<'a>> {
        None
    }
    fn multimem(&self) -> Option<&dyn Multimem<'a>> {
        None
    }
    fn cache_policies(&self) -> Option<&dyn CachePolicies<'a>> {
        None
    }
    /// The number of threads that work on consecutive vectors.
    fn warp_size(&self) -> u32;
    /// The size of the widest access that one thread can make.
    fn vector_bytes(&self) -> u32;
    /// How many vector loads a thread should issue before it uses the first result.
    fn loads_in_flight(&self) -> u32;
    /// Whether an access must be aligned to its size.
    fn needs_alignment(&self) -> bool;
    /// Converts the narrow floats in `words` to the bits of f32 values, if the processor has an
    /// instruction for that. Vector `j` of the result holds element `j` of every word.
    fn widen(&self, _: DataType, _words: Val<'a>) -> Option<Vec<Val<'a>>> {
        None
    }
    /// Rounds vectors of f32 and packs them into words, if the processor has an instruction for
    /// that. Vector `j` of `parts` becomes element `j` of every word.
    fn round(&self, _: DataType, _parts: &[Val<'a>]) -> Option<Val<'a>> {
        None
    }
    /// Whether the kernel returns to its caller when it has to wait. The caller then calls the
    /// kernel again, and the kernel resumes at its last [`checkpoint`](Self::checkpoint).
    fn is_resumable(&self) -> bool;

    /// The launch's parameters, which start with a [`hocket_plan::abi::Work`].
    fn parameters(&self) -> PointerValue<'a>;
    /// The memory in which the block's threads share the current page of the table.
    fn page(&self) -> PointerValue<'a>;
    /// Further memory that the block's threads share. Every call in one kernel must ask for the
    /// same size, and is given the same memory.
    fn row_totals(&self, bytes: u32) -> PointerValue<'a>;

    fn block(&self) -> Val<'a>;
    fn thread(&self) -> Val<'a>;
    fn threads(&self) -> Val<'a>;

    /// Waits until the stream's previous kernel has ended. Before this, the kernel may read no
    /// memory except its table.
    #[track_caller]
    fn await_stream(&self, yields_early: Val<'a>);
    /// One of five counters that start at zero and keep their values across checkpoints. Ask for
    /// each counter only once, because a GPU makes a new variable for every request.
    fn persistent_counter(&self, index: u32) -> Var<'a>;
    /// Stores a rarely used value in memory, so that it occupies no register. All threads of the
    /// block must pass the same value. Read it with [`Var::get_volatile`].
    fn spill(&self, value: Val<'a>) -> Var<'a>;
    /// Marks a point at which the kernel can resume. The code before the first checkpoint runs on
    /// every entry, so its values stay usable. No value computed later survives a checkpoint.
    fn checkpoint(&self);
    /// Says that the following code works on the entry at this index of the table. The virtual
    /// machine uses that to name the line of the algorithm in its reports.
    fn mark_source(&self, _table: Val<'a>, _entry: Val<'a>) {}
    #[track_caller]
    fn wait(&self, wait: Wait<'_, 'a>);
    /// The time in nanoseconds. The host gets it by calling the function at the address `clock`.
    fn now(&self, clock: Val<'a>) -> Val<'a>;
    /// Marks this thread as failed if `condition` holds. This stops a launch that was queued before
    /// the failure of an earlier launch could be known.
    fn fail_if(&self, condition: &dyn Fn() -> Val<'a>);
    /// Whether this thread has given up a wait. If so, it must send nothing more to any peer.
    fn has_failed(&self) -> Val<'a>;
    /// Waits for the block's other threads. If any thread has failed, they all end here.
    #[track_caller]
    fn barrier(&self);
    /// Waits for the block's other threads, and returns whether `condition` holds in any thread.
    #[track_caller]
    fn barrier_any(&self, condition: Val<'a>) -> Val<'a>;
    /// Ends the entry point.
    fn finish(&self);

    /// Reads from `address` if `active` holds, and otherwise returns zeros.
    fn load(&self, address: Val<'a>, bytes: u32, active: Val<'a>) -> Val<'a>;
    fn store(&self, address: Val<'a>, data: Val<'a>, bytes: u32, active: Val<'a>);
    /// Reads 16 bytes that a peer may be writing at the same time.
    #[track_caller]
    fn load_flagged(&self, address: Val<'a>, active: Val<'a>) -> Val<'a>;
    /// Writes 16 bytes that a peer may be reading at the same time.
    #[track_caller]
    fn store_flagged(&self, address: Val<'a>, data: Val<'a>, active: Val<'a>);
    /// Makes the warp's threads converge, so that their next stores are issued together.
    #[track_caller]
    fn sync_warp(&self);
    /// Returns the `word` that another thread of the warp passed. `lane` is that thread's index
    /// modulo the warp size.
    fn shuffle(&self, lane: Val<'a>, word: Val<'a>) -> Val<'a>;
}
