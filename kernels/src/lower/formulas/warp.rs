//! Runs code in the 32 threads of a warp.
//!
//! The CPU has no warps, so it loops over the threads, and keeps their values in arrays. It thus
//! adds in the same order as a GPU, and gets the same bits.

use inkwell::types::{BasicType, BasicTypeEnum};
use inkwell::values::PointerValue;

use crate::ir::{Val, Var};
use crate::lower::block::ThreadBlock;

pub const THREADS: u32 = 32;

/// The distance between two threads' values in an array, which suits the widest vector.
const STRIDE: u32 = 32;

/// A value that each thread of the warp has.
#[derive(Clone, Copy)]
pub enum PerThread<'a> {
    Register(Val<'a>),
    Array(PointerValue<'a>, BasicTypeEnum<'a>),
}

#[derive(Clone, Copy)]
pub struct Warp<'k, 'a>(pub ThreadBlock<'k, 'a>);

impl<'a> Warp<'_, 'a> {
    fn is_emulated(self) -> bool {
        self.0.backend.warp_size() < THREADS
    }

    /// The warp's index in its block.
    pub fn index(self) -> Val<'a> {
        self.0.backend.thread() / u64::from(self.0.backend.warp_size())
    }

    /// The number of warps in the block.
    pub fn count(self) -> Val<'a> {
        self.0.backend.threads() / u64::from(self.0.backend.warp_size())
    }

    /// Runs `body` in each thread, which it is given the index of, and keeps its results.
    pub fn map_all(self, body: impl FnOnce(Val<'a>) -> Vec<Val<'a>>) -> Vec<PerThread<'a>> {
        if !self.is_emulated() {
            return body(self.0.warp_lane()).into_iter().map(PerThread::Register).collect();
        }
        let (ir, mut arrays) = (self.0.ir, Vec::new());
        ir.for_each(ir.u32(THREADS), |thread| {
            for value in body(thread) {
                let array = ir.local(ir.words(STRIDE / 4).ty().array_type(THREADS));
                self.slot(array, value.ty(), thread).set(value);
                arrays.push(PerThread::Array(array, value.ty()));
            }
        });
        arrays
    }

    /// Does the same as [`Self::map_all`] for several lists of results.
    pub fn map_lists(
        self,
        body: impl FnOnce(Val<'a>) -> Vec<Vec<Val<'a>>>,
    ) -> Vec<Vec<PerThread<'a>>> {
        let mut lengths = Vec::new();
        let all = self.map_all(|thread| {
            let lists = body(thread);
            lengths.extend(lists.iter().map(Vec::len));
            lists.concat()
        });
        let mut all = all.into_iter();
        lengths.into_iter().map(|length| all.by_ref().take(length).collect()).collect()
    }

    pub fn map(self, body: impl FnOnce(Val<'a>) -> Val<'a>) -> PerThread<'a> {
        self.map_all(|thread| vec![body(thread)])[0]
    }

    pub fn each(self, body: impl FnOnce(Val<'a>)) {
        self.map_all(|thread| {
            body(thread);
            Vec::new()
        });
    }

    fn slot(self, array: PointerValue<'a>, ty: BasicTypeEnum<'a>, thread: Val<'a>) -> Var<'a> {
        self.0.ir.at(array, thread * u64::from(STRIDE), ty)
    }

    /// Returns the value of `thread`, which must be the thread that is running.
    pub fn own(self, value: PerThread<'a>, thread: Val<'a>) -> Val<'a> {
        match value {
            PerThread::Register(own) => own,
            PerThread::Array(array, ty) => self.slot(array, ty, thread).get(),
        }
    }

    /// Returns the f32 of any thread. All threads must call this together.
    pub fn of(self, value: PerThread<'a>, thread: Val<'a>) -> Val<'a> {
        match value {
            PerThread::Register(own) => {
                let bits = own.reinterpret(thread.ty());
                self.0.backend.shuffle(thread, bits).reinterpret(own.ty())
            }
            array => self.own(array, thread),
        }
    }

    /// Combines the f32s of each `width` consecutive threads in a tree, and gives the result to all
    /// of them.
    pub fn fold(
        self,
        value: PerThread<'a>,
        width: u32,
        combine: impl Fn(Val<'a>, Val<'a>) -> Val<'a>,
    ) -> PerThread<'a> {
        (0..width.ilog2()).fold(value, |value, level| {
            self.map(|thread| {
                combine(self.own(value, thread), self.of(value, thread ^ (1 << level)))
            })
        })
    }
}
