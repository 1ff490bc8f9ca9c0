//! The backend for the host CPU.
//!
//! A block is a single thread with wide vectors. A kernel never spins: when it has to wait, it
//! records its position in a [`Frame`] and returns, and the runtime calls it again later.
//!
//! Every load of a shared word acquires and every store releases, so the kernels do not depend on
//! the strong memory order of x86.

use std::cell::{OnceCell, RefCell};
use std::mem::offset_of;

use hocket_plan::abi::Frame;
use inkwell::basic_block::BasicBlock;
use inkwell::types::BasicTypeEnum;
use inkwell::values::{BasicValue, InstructionValue, PointerValue};
use inkwell::{AddressSpace, AtomicOrdering, AtomicRMWBinOp};

use super::interface::{Atomics, Backend, Order, Wait};
use crate::ir::{Ir, Val, Var, built};

struct HostAtomics<'i, 'a>(&'i Ir<'a>);

pub struct Host<'i, 'a> {
    ir: &'i Ir<'a>,
    atomics: HostAtomics<'i, 'a>,
    /// The last basic block of the code that runs on every entry, and the checkpoints so far.
    /// `finish` ends that block with a jump to the checkpoint that the frame names.
    checkpoints: RefCell<Option<(BasicBlock<'a>, Vec<BasicBlock<'a>>)>>,
    row_totals: OnceCell<PointerValue<'a>>,
}

impl<'i, 'a> Host<'i, 'a> {
    /// Begins a function with the signature `fn(work: *const Work, block: u32, frame: *mut Frame)`.
    pub fn begin(ir: &'i Ir<'a>, name: &str) -> Self {
        let pointer = ir.context.ptr_type(AddressSpace::default()).into();
        let ty = ir
            .context
            .void_type()
            .fn_type(&[pointer, ir.context.i32_type().into(), pointer], false);
        ir.begin(ir.module.add_function(name, ty, None));
        Self {
            ir,
            atomics: HostAtomics(ir),
            checkpoints: RefCell::new(None),
            row_totals: OnceCell::new(),
        }
    }

    fn parameter(&self, index: u32) -> Val<'a> {
        self.ir.val(self.ir.function().get_nth_param(index).expect("there are three"))
    }

    fn frame(&self, offset: usize, like: Val<'a>) -> Var<'a> {
        self.ir.at(
            self.parameter(2).raw.into_pointer_value(),
            self.ir.u64(offset as u64),
            like.ty(),
        )
    }

    fn return_with(&self, resume: Val<'a>) {
        self.frame(offset_of!(Frame, resume), resume).set(resume);
        self.ir.ret(None);
    }
}

impl<'a> HostAtomics<'_, 'a> {
    fn at(&self, address: Val<'a>, ty: BasicTypeEnum<'a>) -> Var<'a> {
        self.0.at(self.0.pointer(address), self.0.u32(0), ty)
    }
}

fn instruction(value: Val<'_>) -> InstructionValue<'_> {
    value.raw.as_instruction_value().expect("a load")
}

fn unaligned(access: InstructionValue) {
    access.set_alignment(1).expect("a load or a store");
}

fn update<'a>(ir: &Ir<'a>, how: AtomicRMWBinOp, address: Val<'a>, value: Val<'a>) -> Val<'a> {
    let (pointer, value) = (ir.pointer(address), value.raw.into_int_value());
    ir.val(built(ir.builder.build_atomicrmw(how, pointer, value, AtomicOrdering::AcquireRelease)))
}

impl<'a> Atomics<'a> for HostAtomics<'_, 'a> {
    fn load_word(&self, address: Val<'a>, _: Order) -> Val<'a> {
        let word = self.at(address, address.ty()).get();
        instruction(word).set_atomic_ordering(AtomicOrdering::Acquire).expect("a load");
        word
    }

    fn store_word(&self, address: Val<'a>, value: Val<'a>) {
        self.at(address, value.ty())
            .set(value)
            .set_atomic_ordering(AtomicOrdering::Release)
            .expect("a store");
    }

    fn swap_word(&self, address: Val<'a>, value: Val<'a>) -> Val<'a> {
        update(self.0, AtomicRMWBinOp::Xchg, address, value)
    }

    fn add_word(&self, address: Val<'a>, value: Val<'a>) -> Val<'a> {
        update(self.0, AtomicRMWBinOp::Add, address, value)
    }

    fn fence(&self) {}

    fn load_entry(&self, address: Val<'a>) -> Val<'a> {
        let entry = self.at(address, self.0.words(4).ty()).get();
        unaligned(instruction(entry));
        entry
    }
}

impl<'a> Backend<'a> for Host<'_, 'a> {
    fn atomics(&self) -> &dyn Atomics<'a> {
        &self.atomics
    }

    fn warp_size(&self) -> u32 {
        1
    }

    /// LLVM splits such a vector into as many registers as the CPU needs.
    fn vector_bytes(&self) -> u32 {
        64
    }

    /// A CPU executes out of order, so it overlaps the loads without unrolling.
    fn loads_in_flight(&self) -> u32 {
        1
    }

    fn needs_alignment(&self) -> bool {
        false
    }

    fn is_resumable(&self) -> bool {
        true
    }

    fn parameters(&self) -> PointerValue<'a> {
        self.parameter(0).raw.into_pointer_value()
    }

    fn page(&self) -> PointerValue<'a> {
        self.frame(offset_of!(Frame, page), self.ir.u64(0)).pointer()
    }

    fn row_totals(&self, bytes: u32) -> PointerValue<'a> {
        let ty = self.ir.context.f32_type().array_type(bytes / 4);
        *self.row_totals.get_or_init(|| self.ir.local(ty))
    }

    fn block(&self) -> Val<'a> {
        self.parameter(1)
    }

    fn thread(&self) -> Val<'a> {
        self.ir.u32(0)
    }

    fn threads(&self) -> Val<'a> {
        self.ir.u32(1)
    }

    fn await_stream(&self, _: Val<'a>) {}

    fn persistent_counter(&self, index: u32) -> Var<'a> {
        self.frame(offset_of!(Frame, position) + 4 * index as usize, self.ir.u32(0))
    }

    fn spill(&self, value: Val<'a>) -> Var<'a> {
        self.ir.var(value)
    }

    fn checkpoint(&self) {
        let (ir, next) = (self.ir, self.ir.new_block());
        match &mut *self.checkpoints.borrow_mut() {
            Some((_, checkpoints)) => {
                checkpoints.push(next);
                ir.jump(next, next);
            }
            none => {
                *none = Some((ir.current_block(), vec![next]));
                ir.builder.position_at_end(next);
            }
        }
    }

    fn wait(&self, Wait { attempt, give_up, .. }: Wait<'_, 'a>) {
        let ir = self.ir;
        let checkpoint =
            self.checkpoints.borrow().as_ref().map_or(0, |(_, all)| all.len() as u32 - 1);
        ir.when(!attempt(), || {
            let has_expired = self.frame(offset_of!(Frame, expired), ir.u64(0)).get().is_not(0);
            self.return_with(
                give_up(has_expired).select(ir.u32(Frame::FINISHED), ir.u32(checkpoint)),
            );
        });
    }

    fn now(&self, clock: Val<'a>) -> Val<'a> {
        let ty = self.ir.context.i64_type().fn_type(&[], false);
        let call = built(self.ir.builder.build_indirect_call(ty, self.ir.pointer(clock), &[], ""));
        self.ir.val(call.try_as_basic_value().unwrap_basic())
    }

    fn fail_if(&self, _: &dyn Fn() -> Val<'a>) {}

    fn has_failed(&self) -> Val<'a> {
        self.ir.bool(false)
    }

    fn barrier(&self) {}

    fn barrier_any(&self, condition: Val<'a>) -> Val<'a> {
        condition
    }

    fn finish(&self) {
        let ir = self.ir;
        self.return_with(ir.u32(Frame::FINISHED));
        ir.end();
        let (entry, checkpoints) = self.checkpoints.take().expect("a kernel has a checkpoint");
        ir.builder.position_at_end(entry);
        let resume = self.frame(offset_of!(Frame, resume), ir.u32(0)).get().raw.into_int_value();
        let cases: Vec<_> =
            (0..).map(|number| ir.u32(number).raw.into_int_value()).zip(checkpoints).collect();
        built(ir.builder.build_switch(resume, cases[Frame::START as usize].1, &cases[1..]));
    }

    fn load(&self, address: Val<'a>, bytes: u32, active: Val<'a>) -> Val<'a> {
        let ir = self.ir;
        let zeros = ir.words(bytes.div_ceil(4));
        let stored = if bytes < 4 { zeros.resize(bytes * 8) } else { zeros };
        let data = ir.var(zeros);
        ir.when(active, || {
            let loaded = self.atomics.at(address, stored.ty()).get();
            unaligned(instruction(loaded));
            data.set(loaded.narrow());
        });
        data.get()
    }

    fn store(&self, address: Val<'a>, data: Val<'a>, bytes: u32, active: Val<'a>) {
        let stored = data.resize(bytes.min(4) * 8);
        self.ir.when(active, || unaligned(self.atomics.at(address, stored.ty()).set(stored)));
    }

    fn load_flagged(&self, address: Val<'a>, active: Val<'a>) -> Val<'a> {
        let data = self.ir.var(self.ir.words(4));
        self.ir.when(active, || {
            let halves =
                [0, 8].map(|offset| self.atomics.load_word(address + offset, Order::Acquire));
            data.set(Val::join(&halves).reinterpret(self.ir.words(4).ty()));
        });
        data.get()
    }

    fn store_flagged(&self, address: Val<'a>, data: Val<'a>, active: Val<'a>) {
        let halves = data.reinterpret(self.ir.context.i64_type().vec_type(2));
        self.ir.when(active, || {
            self.atomics.store_word(address, halves.lane(0));
            self.atomics.store_word(address + 8, halves.lane(1));
        });
    }

    fn sync_warp(&self) {}

    fn shuffle(&self, _: Val<'a>, word: Val<'a>) -> Val<'a> {
        word
    }
}
