//! Lets the lowering write structured code, with conditions, loops and variables, in place of
//! LLVM's basic blocks.
//!
//! A method that takes a closure calls it while the kernel is being generated. The code that the
//! closure emits becomes the body of the condition or loop.

mod value;

use inkwell::AddressSpace;
use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::basic_block::BasicBlock;
use inkwell::builder::Builder;
use inkwell::context::Context;
use inkwell::intrinsics::Intrinsic;
use inkwell::module::{Linkage, Module};
use inkwell::types::{BasicMetadataTypeEnum, BasicType, BasicTypeEnum};
use inkwell::values::{
    BasicMetadataValueEnum, BasicValue, FunctionValue, InstructionValue, PointerValue,
};

pub use value::{Val, built, vector_of};

/// A module that is being written, and the builder that appends instructions to it.
pub struct Ir<'a> {
    pub context: &'a Context,
    pub builder: &'a Builder<'a>,
    pub module: Module<'a>,
}

/// A location in memory that holds one value.
#[derive(Clone, Copy)]
pub struct Var<'a> {
    pointer: PointerValue<'a>,
    ty: BasicTypeEnum<'a>,
    builder: &'a Builder<'a>,
}

impl<'a> Var<'a> {
    pub fn pointer(self) -> PointerValue<'a> {
        self.pointer
    }

    pub fn get(self) -> Val<'a> {
        Val {
            raw: built(self.builder.build_load(self.ty, self.pointer, "")),
            builder: self.builder,
        }
    }

    /// Reads the value with a load that LLVM may neither remove nor merge with an earlier one.
    pub fn get_volatile(self) -> Val<'a> {
        let value = self.get();
        value.raw.as_instruction_value().expect("a load").set_volatile(true).expect("a load");
        value
    }

    pub fn set(self, value: Val<'a>) -> InstructionValue<'a> {
        built(self.builder.build_store(self.pointer, value.raw))
    }
}

impl<'a> Ir<'a> {
    pub fn new(context: &'a Context, builder: &'a Builder<'a>, module: Module<'a>) -> Self {
        Self { context, builder, module }
    }

    pub fn val(&self, raw: impl BasicValue<'a>) -> Val<'a> {
        Val { raw: raw.as_basic_value_enum(), builder: self.builder }
    }

    pub fn bool(&self, value: bool) -> Val<'a> {
        self.val(self.context.bool_type().const_int(value.into(), false))
    }

    pub fn u32(&self, number: u32) -> Val<'a> {
        self.val(self.context.i32_type().const_int(number.into(), false))
    }

    pub fn u64(&self, number: u64) -> Val<'a> {
        self.val(self.context.i64_type().const_int(number, false))
    }

    pub fn f32(&self, number: f32) -> Val<'a> {
        self.val(self.context.f32_type().const_float(number.into()))
    }

    /// A vector of `count` 32-bit zeros. Kernels hold all data in vectors of such words.
    pub fn words(&self, count: u32) -> Val<'a> {
        self.val(self.context.i32_type().vec_type(count).const_zero())
    }

    pub fn current_block(&self) -> BasicBlock<'a> {
        self.builder.get_insert_block().expect("the builder is in a function")
    }

    pub fn function(&self) -> FunctionValue<'a> {
        self.current_block().get_parent().expect("the block is in a function")
    }

    pub fn new_block(&self) -> BasicBlock<'a> {
        self.context.append_basic_block(self.function(), "")
    }

    pub fn begin(&self, function: FunctionValue<'a>) {
        self.builder.position_at_end(self.context.append_basic_block(function, ""));
    }

    /// Calls a function that is never inlined. The first call with a given name also defines the
    /// function, by calling `body` to compute the result from the parameters.
    pub fn subroutine(
        &self,
        name: &str,
        arguments: &[Val<'a>],
        result: BasicTypeEnum<'a>,
        body: impl FnOnce(&[Val<'a>]) -> Val<'a>,
    ) -> Val<'a> {
        let function = self.module.get_function(name).unwrap_or_else(|| {
            let types: Vec<_> = arguments.iter().map(|argument| argument.ty().into()).collect();
            let function = self.module.add_function(
                name,
                result.fn_type(&types, false),
                Some(Linkage::Internal),
            );
            for name in ["noinline", "convergent"] {
                function.add_attribute(AttributeLoc::Function, self.attribute(name, 0));
            }
            let caller = self.current_block();
            self.begin(function);
            let parameters: Vec<_> = function.get_param_iter().map(|it| self.val(it)).collect();
            self.ret(Some(body(&parameters)));
            self.end();
            self.builder.position_at_end(caller);
            function
        });
        self.call(function, arguments)
    }

    /// Runs the case whose number is `value`. If no case has that number, nothing runs.
    pub fn switch<T>(
        &self,
        value: Val<'a>,
        cases: impl IntoIterator<Item = (u32, T)>,
        emit: impl Fn(T),
    ) {
        let (start, after) = (self.current_block(), self.new_block());
        let block = |(number, case)| {
            let block = self.new_block();
            self.builder.position_at_end(block);
            emit(case);
            self.jump(after, start);
            (self.u32(number).raw.into_int_value(), block)
        };
        let blocks: Vec<_> = cases.into_iter().map(block).collect();
        built(self.builder.build_switch(value.raw.into_int_value(), after, &blocks));
        self.builder.position_at_end(after);
    }

    /// Ends the current block with a jump to `target`, and continues to emit code in `next`.
    pub fn jump(&self, target: BasicBlock<'a>, next: BasicBlock<'a>) {
        built(self.builder.build_unconditional_branch(target));
        self.builder.position_at_end(next);
    }

    /// Jumps to `target` if `condition` holds.
    pub fn jump_if(&self, condition: Val<'a>, target: BasicBlock<'a>) {
        let next = self.new_block();
        built(self.builder.build_conditional_branch(condition.raw.into_int_value(), target, next));
        self.builder.position_at_end(next);
    }

    /// Returns from the function. The code that is emitted next goes into an unreachable block.
    pub fn ret(&self, result: Option<Val<'a>>) {
        built(self.builder.build_return(result.as_ref().map(|result| &result.raw as _)));
        self.builder.position_at_end(self.new_block());
    }

    /// Completes the function by terminating the unreachable block after its last [`Ir::ret`].
    pub fn end(&self) {
        built(self.builder.build_unreachable());
    }

    /// Runs `then` if `condition` holds. A constant condition is decided at compile time, so `then`
    /// may not be called at all.
    pub fn when(&self, condition: Val<'a>, then: impl FnOnce()) {
        match condition.constant() {
            Some(0) => {}
            Some(_) => then(),
            None => {
                let after = self.new_block();
                self.jump_if(!condition, after);
                then();
                self.jump(after, after);
            }
        }
    }

    pub fn if_else(&self, condition: Val<'a>, then: impl FnOnce(), otherwise: impl FnOnce()) {
        let after = self.new_block();
        self.when(condition, || {
            then();
            self.jump(after, self.new_block());
        });
        otherwise();
        self.jump(after, after);
    }

    /// Runs `body` once, and again for as long as it returns true.
    pub fn repeat(&self, body: impl FnOnce() -> Val<'a>) {
        let start = self.new_block();
        self.jump(start, start);
        self.jump_if(body(), start);
    }

    /// Runs `body` and adds `step` to `counter`, for as long as `counter` is below `end`.
    /// Afterwards `counter` holds the first value that was not below `end`.
    pub fn count(&self, counter: Var<'a>, end: Val<'a>, step: Val<'a>, body: impl FnOnce(Val<'a>)) {
        self.when(counter.get().below(end), || {
            self.repeat(|| {
                body(counter.get());
                counter.set(counter.get() + step);
                counter.get().below(end)
            });
        });
    }

    /// Runs `body` for as long as `condition` holds.
    pub fn repeat_while(&self, condition: impl FnOnce() -> Val<'a>, body: impl FnOnce()) {
        self.repeat(|| {
            let holds = condition();
            self.when(holds, body);
            holds
        });
    }

    /// Runs `body` for each number below `count`.
    pub fn for_each(&self, count: Val<'a>, body: impl FnOnce(Val<'a>)) {
        match count.constant() {
            Some(1) => body(self.u32(0)),
            _ => self.count(self.var(self.u32(0)), count, self.u32(1), body),
        }
    }

    /// Marks the loop whose body starts here as one that is rarely run. NVIDIA's assembler would
    /// otherwise unroll it, and take registers for that from the code around it.
    pub fn keep_loop_rolled(&self) {
        if self.module.get_triple().as_str().to_bytes().starts_with(b"nvptx") {
            self.assembly(".pragma \"nounroll\";", &[], &[]);
        }
    }

    /// Declares a local variable, which LLVM's optimiser will move into registers.
    pub fn var(&self, initial: Val<'a>) -> Var<'a> {
        let variable = self.at(self.local(initial.ty()), self.u32(0), initial.ty());
        variable.set(initial);
        variable
    }

    /// Reserves uninitialised memory in the function's frame.
    pub fn local(&self, ty: impl BasicType<'a>) -> PointerValue<'a> {
        let entry = self.function().get_first_basic_block().expect("the function has begun");
        let builder = self.context.create_builder();
        match entry.get_first_instruction() {
            Some(first) => builder.position_before(&first),
            None => builder.position_at_end(entry),
        }
        built(builder.build_alloca(ty, ""))
    }

    /// The value of type `ty` that lies `offset` bytes after `base`.
    pub fn at(&self, base: PointerValue<'a>, offset: Val<'a>, ty: impl BasicType<'a>) -> Var<'a> {
        let pointer = match offset.constant() {
            Some(0) => base,
            // SAFETY: this only builds an instruction, and one index suits any pointer to bytes.
            _ => built(unsafe {
                self.builder.build_gep(
                    self.context.i8_type(),
                    base,
                    &[offset.raw.into_int_value()],
                    "",
                )
            }),
        };
        Var { pointer, ty: ty.as_basic_type_enum(), builder: self.builder }
    }

    pub fn pointer(&self, address: Val<'a>) -> PointerValue<'a> {
        let ty = self.context.ptr_type(AddressSpace::default());
        built(self.builder.build_int_to_ptr(address.raw.into_int_value(), ty, ""))
    }

    pub fn attribute(&self, name: &str, value: u64) -> Attribute {
        self.context.create_enum_attribute(Attribute::get_named_enum_kind_id(name), value)
    }

    fn call(&self, function: FunctionValue<'a>, arguments: &[Val<'a>]) -> Val<'a> {
        let call = built(self.builder.build_call(function, &raw(arguments), ""));
        self.val(call.try_as_basic_value().unwrap_basic())
    }

    /// Calls an LLVM intrinsic. The type of the first argument, if any, selects the overload.
    pub fn intrinsic(&self, name: &str, arguments: &[Val<'a>]) -> Val<'a> {
        let overload: Vec<_> = arguments.iter().take(1).map(|first| first.ty()).collect();
        let function =
            Intrinsic::find(name).and_then(|found| found.get_declaration(&self.module, &overload));
        self.call(function.expect("LLVM has this intrinsic"), arguments)
    }

    /// Emits inline PTX, which LLVM will neither move nor remove. In `text`, the operands `$0`,
    /// `$1` and so on are the results, followed by the arguments.
    pub fn assembly(
        &self,
        text: &str,
        results: &[BasicTypeEnum<'a>],
        arguments: &[Val<'a>],
    ) -> Vec<Val<'a>> {
        let class = |ty: BasicTypeEnum| match ty.into_int_type().get_bit_width() {
            1 => "b",
            32 => "r",
            _ => "l",
        };
        let outputs = results.iter().map(|&ty| format!("={}", class(ty)));
        let inputs = arguments.iter().map(|argument| class(argument.ty()).to_string());
        let constraints: Vec<String> = outputs.chain(inputs).chain(["~{memory}".into()]).collect();
        let parameters: Vec<BasicMetadataTypeEnum> =
            arguments.iter().map(|argument| argument.ty().into()).collect();
        let ty = match results {
            [] => self.context.void_type().fn_type(&parameters, false),
            [only] => only.fn_type(&parameters, false),
            several => self.context.struct_type(several, false).fn_type(&parameters, false),
        };
        let code = self.context.create_inline_asm(
            ty,
            text.into(),
            constraints.join(","),
            true,
            false,
            None,
            false,
        );
        let call = built(self.builder.build_indirect_call(ty, code, &raw(arguments), ""));
        call.add_attribute(AttributeLoc::Function, self.attribute("convergent", 0));
        match (call.try_as_basic_value().basic(), results.len() as u32) {
            (None, _) => Vec::new(),
            (Some(only), 1) => vec![self.val(only)],
            (Some(all), count) => {
                let field = |index| {
                    built(self.builder.build_extract_value(all.into_struct_value(), index, ""))
                };
                (0..count).map(|index| self.val(field(index))).collect()
            }
        }
    }
}

fn raw<'a>(values: &[Val<'a>]) -> Vec<BasicMetadataValueEnum<'a>> {
    values.iter().map(|value| value.raw.into()).collect()
}
