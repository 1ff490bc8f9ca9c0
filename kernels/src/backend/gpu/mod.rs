//! The backend for NVIDIA GPUs.
//!
//! Every access that synchronises with a peer has system scope, so that kernels are also correct
//! between GPUs that NVLink connects.

mod accesses;
mod conversions;
mod multimem;
mod origin;
mod shared_memory;
mod tma;

use hocket_plan::Capability;
use hocket_plan::DataType;
use hocket_plan::abi::{BoundCall, MAX_THREADS};
use inkwell::AddressSpace;
use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::types::{AnyType, BasicTypeEnum};
use inkwell::values::{FunctionValue, PointerValue};

use super::interface::{Atomics, Backend, CachePolicies, Multimem, Order, TmaCopies, Wait};
use crate::ir::{Ir, Val, Var, built};
use accesses::Accesses;
use multimem::GpuMultimem;
use origin::with_origin;
use tma::Tma;

pub use multimem::switch_reduces;

/// Reading the clock and the host's abort flag is slow, so a wait does it only once in this many
/// attempts.
const ATTEMPTS_BETWEEN_CHECKS: u64 = 4096;
/// The bits of the count of timeout pauses that a wait remembers.
const TIMEOUT_PAUSE_MASK: u64 = 0xffff;

struct GpuAtomics<'i, 'a>(&'i Ir<'a>);

pub struct Gpu<'i, 'a> {
    ir: &'i Ir<'a>,
    accesses: Accesses<'i, 'a>,
    atomics: GpuAtomics<'i, 'a>,
    multimem: GpuMultimem<'i, 'a>,
    capability: Capability,
    page: PointerValue<'a>,
    /// Whether this thread has given up a wait.
    failed: Var<'a>,
    tma: Option<Tma<'i, 'a>>,
    /// In a device function, the copy of the call's parameters and the index of the block.
    caller: Option<(PointerValue<'a>, Val<'a>)>,
}

/// The arguments of a device function, apart from those that the backend provides.
#[derive(Clone, Copy)]
pub struct FunctionArguments<'a> {
    pub tile: Val<'a>,
    /// Whether the second half of the tile is to run.
    pub finishes: Val<'a>,
}

impl<'i, 'a> Gpu<'i, 'a> {
    /// Begins an entry point that takes its parameters by value, and reserves shared memory for a
    /// page with the given number of `entries`.
    pub fn begin(
        ir: &'i Ir<'a>,
        name: &str,
        capability: Capability,
        parameter_bytes: u32,
        entries: u32,
    ) -> Self {
        let context = ir.context;
        let parameter = context.ptr_type(AddressSpace::default());
        let kernel = ir.module.add_function(
            name,
            context.void_type().fn_type(&[parameter.into()], false),
            None,
        );
        let list = context.i64_type().array_type(parameter_bytes / 8);
        let by_value = context.create_type_attribute(
            Attribute::get_named_enum_kind_id("byval"),
            list.as_any_type_enum(),
        );
        kernel.add_attribute(AttributeLoc::Param(0), by_value);
        kernel.add_attribute(AttributeLoc::Param(0), ir.attribute("align", 8));
        kernel.add_attribute(AttributeLoc::Function, ir.attribute("convergent", 0));
        for (key, value) in [("kernel", 1), ("maxntidx", MAX_THREADS), ("minctasm", 1)] {
            annotate(ir, kernel, key, value);
        }

        Self::enter(ir, kernel, capability, entries)
    }

    /// Begins a device function, which all threads of a block call together. Its C type is `int
    /// (const BoundCall *, unsigned block, unsigned tile, int finishes)`, and it returns 0 if the
    /// call has failed.
    pub fn begin_function(
        ir: &'i Ir<'a>,
        name: &str,
        capability: Capability,
        entries: u32,
    ) -> (Self, FunctionArguments<'a>) {
        let (word, address) = (ir.context.i32_type(), ir.context.i64_type());
        let ty = word.fn_type(&[address.into(), word.into(), word.into(), word.into()], false);
        let function = ir.module.add_function(name, ty, None);
        function.add_attribute(AttributeLoc::Function, ir.attribute("convergent", 0));
        let gpu = Self::enter(ir, function, capability, entries);
        let [call, block, tile, finishes] =
            [0, 1, 2, 3].map(|at| ir.val(function.get_nth_param(at).expect("there are four")));

        // The call may be in any kind of memory, and the lowering reads it over and over.
        let words = size_of::<BoundCall>() as u32 / 8;
        let copy = shared_memory::words(ir, words, &format!("{name}_call"));
        ir.count(ir.var(gpu.thread()), ir.u32(words), gpu.threads(), |index| {
            let word = |base| ir.at(base, index * 8, address);
            word(copy).set(word(ir.pointer(call)).get());
        });
        gpu.barrier_any(ir.bool(false));
        let arguments = FunctionArguments { tile, finishes: finishes.is_not(0) };
        (Self { caller: Some((copy, block)), ..gpu }, arguments)
    }

    fn enter(
        ir: &'i Ir<'a>,
        function: FunctionValue<'a>,
        capability: Capability,
        entries: u32,
    ) -> Self {
        let name = format!("{}_page", function.get_name().to_string_lossy());
        let page = shared_memory::words(ir, 2 * entries.max(1), &name);
        ir.begin(function);
        Self {
            ir,
            accesses: Accesses(ir),
            atomics: GpuAtomics(ir),
            multimem: GpuMultimem::new(ir),
            capability,
            page,
            failed: ir.var(ir.bool(false)),
            tma: None,
            caller: None,
        }
    }

    fn leave(&self, has_succeeded: bool) {
        self.ir.ret(self.caller.map(|_| self.ir.u32(has_succeeded.into())));
    }

    pub fn with_tma(self) -> Self {
        Self { tma: Some(Tma::new(self.ir, self.thread() / 32)), ..self }
    }

    /// Keeps the page's address in a register. NVIDIA's assembler otherwise computes that address
    /// again before most uses, from a special register that is slow to read. A shuffle hides from
    /// it where the address comes from.
    pub fn with_page_in_register(self) -> Self {
        let (ir, word) = (self.ir, self.ir.context.i32_type());
        let address = ir.val(built(ir.builder.build_ptr_to_int(self.page, word, "")));
        let hidden = self.shuffle(ir.u32(0), address).raw.into_int_value();
        Self { page: built(ir.builder.build_int_to_ptr(hidden, self.page.get_type(), "")), ..self }
    }

    fn register(&self, name: &str) -> Val<'a> {
        self.ir.intrinsic(&format!("llvm.nvvm.read.ptx.sreg.{name}"), &[])
    }

    fn vote(&self, how: &str, condition: Val<'a>) -> Val<'a> {
        self.ir.assembly(
            &format!("vote.sync.{how}.pred $0, $1, -1;"),
            &[condition.ty()],
            &[condition],
        )[0]
    }
}

fn annotate<'a>(ir: &Ir<'a>, kernel: FunctionValue<'a>, key: &str, value: u32) {
    let fields = [
        kernel.as_global_value().as_pointer_value().into(),
        ir.context.metadata_string(key).into(),
        ir.u32(value).raw.into(),
    ];
    ir.module
        .add_global_metadata("nvvm.annotations", &ir.context.metadata_node(&fields))
        .expect("it is a node");
}

impl<'a> Atomics<'a> for GpuAtomics<'_, 'a> {
    fn load_word(&self, address: Val<'a>, order: Order) -> Val<'a> {
        let order = if order == Order::Acquire { "acquire" } else { "relaxed" };
        self.0.assembly(
            &with_origin(&format!("ld.{order}.sys.global.u64 $0, [$1];")),
            &[address.ty()],
            &[address],
        )[0]
    }

    fn store_word(&self, address: Val<'a>, value: Val<'a>) {
        self.0.assembly(
            &with_origin("st.relaxed.sys.global.u64 [$0], $1;"),
            &[],
            &[address, value],
        );
    }

    fn swap_word(&self, address: Val<'a>, value: Val<'a>) -> Val<'a> {
        self.0.assembly("atom.global.exch.b64 $0, [$1], $2;", &[value.ty()], &[address, value])[0]
    }

    fn add_word(&self, address: Val<'a>, value: Val<'a>) -> Val<'a> {
        self.0.assembly("atom.global.add.u64 $0, [$1], $2;", &[value.ty()], &[address, value])[0]
    }

    fn fence(&self) {
        self.0.assembly(&with_origin("fence.acq_rel.sys;"), &[], &[]);
    }

    fn load_entry(&self, address: Val<'a>) -> Val<'a> {
        let words: [BasicTypeEnum; 4] = [self.0.context.i32_type().into(); 4];
        Val::join(&self.0.assembly(
            "ld.global.nc.v4.u32 {$0, $1, $2, $3}, [$4];",
            &words,
            &[address],
        ))
    }
}

impl<'a> Backend<'a> for Gpu<'_, 'a> {
    fn atomics(&self) -> &dyn Atomics<'a> {
        &self.atomics
    }

    fn tma(&self) -> Option<&dyn TmaCopies<'a>> {
        self.tma.as_ref().map(|tma| tma as _)
    }

    fn cache_policies(&self) -> Option<&dyn CachePolicies<'a>> {
        self.capability.has_cache_policies().then_some(&self.accesses)
    }

    fn warp_size(&self) -> u32 {
        32
    }

    fn vector_bytes(&self) -> u32 {
        16
    }

    fn loads_in_flight(&self) -> u32 {
        16
    }

    fn needs_alignment(&self) -> bool {
        true
    }

    fn widen(&self, data_type: DataType, words: Val<'a>) -> Option<Vec<Val<'a>>> {
        conversions::widen(self.ir, self.capability, data_type, words)
    }

    fn round(&self, data_type: DataType, parts: &[Val<'a>]) -> Option<Val<'a>> {
        conversions::round(self.ir, self.capability, data_type, parts)
    }

    fn is_resumable(&self) -> bool {
        false
    }

    fn parameters(&self) -> PointerValue<'a> {
        let own = || self.ir.function().get_first_param().expect("there is one");
        self.caller.map_or_else(|| own().into_pointer_value(), |(copy, _)| copy)
    }

    fn page(&self) -> PointerValue<'a> {
        self.page
    }

    fn row_totals(&self, bytes: u32) -> PointerValue<'a> {
        let name = format!("{}_row_totals", self.ir.function().get_name().to_string_lossy());
        let known = self.ir.module.get_global(&name).map(|global| global.as_pointer_value());
        known.unwrap_or_else(|| shared_memory::words(self.ir, bytes / 8, &name))
    }

    fn block(&self) -> Val<'a> {
        self.caller.map_or_else(|| self.register("ctaid.x"), |(_, block)| block)
    }

    fn thread(&self) -> Val<'a> {
        self.register("tid.x")
    }

    fn threads(&self) -> Val<'a> {
        self.register("ntid.x")
    }

    fn await_stream(&self, yields_early: Val<'a>) {
        if self.capability.has_dependent_launch() {
            self.ir.assembly(
                &with_origin("griddepcontrol.wait; @$0 griddepcontrol.launch_dependents;"),
                &[],
                &[yields_early],
            );
        }
    }

    fn persistent_counter(&self, _: u32) -> Var<'a> {
        self.ir.var(self.ir.u32(0))
    }

    /// Every thread stores the value, so no barrier is needed before a thread reads it back.
    fn spill(&self, value: Val<'a>) -> Var<'a> {
        let word =
            self.ir.at(shared_memory::words(self.ir, 1, "aside"), self.ir.u32(0), value.ty());
        word.set(value).set_volatile(true).expect("a store");
        word
    }

    fn checkpoint(&self) {}

    /// The mark is a comment, so NVIDIA's assembler drops it, and the code that computes `entry`.
    fn mark_source(&self, table: Val<'a>, entry: Val<'a>) {
        self.ir.assembly("//@source $0, $1;", &[], &[table, entry]);
    }

    fn wait(&self, wait: Wait<'_, 'a>) {
        let Wait { attempt, give_up, timeout_ns, timeout_pauses, as_warp, leaves_at_once } = wait;
        let ir = self.ir;
        let together = |how, condition| if as_warp { self.vote(how, condition) } else { condition };
        let (attempts, start_time) = (ir.var(ir.u32(0)), ir.var(ir.u64(0)));
        // NVIDIA's assembler removes this copy. It is there so that `tools/mutate-ptx` can end the
        // wait early.
        let copy = with_origin("mov.pred $0, $1;");
        let after = leaves_at_once.then(|| ir.new_block());
        ir.repeat(|| {
            let is_over = attempt();
            let is_over = ir.assembly(&copy, &[is_over.ty()], &[is_over])[0] | self.failed.get();
            let is_waiting = !together("all", is_over);
            after.inspect(|&after| ir.jump_if(!is_waiting, after));
            attempts.set(attempts.get() + 1);
            ir.when(is_waiting & (attempts.get() & (ATTEMPTS_BETWEEN_CHECKS - 1)).is(0), || {
                let now = self.now(timeout_ns);
                // The timeout restarts whenever the host changes the count of timeout pauses, and
                // for as long as the count is odd. To save a register, the last count that was seen
                // replaces the low bits of the start time.
                let pauses = timeout_pauses().wide() & TIMEOUT_PAUSE_MASK;
                let is_new = (start_time.get() & TIMEOUT_PAUSE_MASK).is_not(pauses);
                let restarts = start_time.get().is(0) | is_new | pauses.has(1);
                start_time
                    .set(restarts.select(now & !TIMEOUT_PAUSE_MASK | pauses, start_time.get()));
                // Only a thread whose own attempt failed knows which peer is late, so only such a
                // thread may report a timeout.
                let has_expired = !is_over & timeout_ns.below(now.saturating_sub(start_time.get()));
                self.failed.set(together("any", give_up(has_expired)));
            });
            is_waiting
        });
        after.inspect(|&after| ir.jump(after, after));
    }

    fn now(&self, clock: Val<'a>) -> Val<'a> {
        self.ir.assembly("mov.u64 $0, %globaltimer;", &[clock.ty()], &[])[0]
    }

    fn fail_if(&self, condition: &dyn Fn() -> Val<'a>) {
        self.failed.set(condition());
    }

    fn has_failed(&self) -> Val<'a> {
        self.failed.get()
    }

    fn barrier(&self) {
        self.ir.when(self.barrier_any(self.failed.get()), || self.leave(false));
        self.failed.set(self.ir.bool(false));
    }

    fn barrier_any(&self, condition: Val<'a>) -> Val<'a> {
        let text = with_origin("bar.red.or.pred $0, 0, $1;");
        self.ir.assembly(&text, &[condition.ty()], &[condition])[0]
    }

    fn finish(&self) {
        self.leave(true);
        self.ir.end();
    }

    fn load(&self, address: Val<'a>, bytes: u32, active: Val<'a>) -> Val<'a> {
        self.accesses.load(None, address, bytes, active)
    }

    fn store(&self, address: Val<'a>, data: Val<'a>, bytes: u32, active: Val<'a>) {
        self.accesses.store(None, address, data, bytes, active);
    }

    /// PTX guarantees only that each element of a vector is read or written in one piece. With
    /// 64-bit elements, a packet's data and its flag therefore arrive together.
    fn load_flagged(&self, address: Val<'a>, active: Val<'a>) -> Val<'a> {
        let text = "mov.b64 $0, 0; mov.b64 $1, 0; @$3 ld.volatile.global.v2.u64 {$0, $1}, [$2];";
        let halves = self.ir.assembly(&with_origin(text), &[address.ty(); 2], &[address, active]);
        Val::join(&halves).reinterpret(self.ir.words(4).ty())
    }

    fn store_flagged(&self, address: Val<'a>, data: Val<'a>, active: Val<'a>) {
        let halves = data.reinterpret(self.ir.context.i64_type().vec_type(2));
        let text = with_origin("@$1 st.volatile.global.v2.u64 [$0], {$2, $3};");
        self.ir.assembly(&text, &[], &[address, active, halves.lane(0), halves.lane(1)]);
    }

    fn shuffle(&self, lane: Val<'a>, word: Val<'a>) -> Val<'a> {
        self.ir.assembly("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", &[word.ty()], &[word, lane])[0]
    }

    fn multimem(&self) -> Option<&dyn Multimem<'a>> {
        self.capability.has_multimem().then_some(&self.multimem)
    }

    fn sync_warp(&self) {
        self.ir.assembly(&with_origin("bar.warp.sync -1;"), &[], &[]);
    }
}
