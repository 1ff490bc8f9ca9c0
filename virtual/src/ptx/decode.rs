//! Turns a module's syntax tree into kernels. It resolves names, and inlines every call.
//!
//! The parameters of a call become ordinary registers, one for each 32-bit word.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::arithmetic::for_each_lane;
use super::error::PtxError;
use super::kernel::{Action, Instruction, Kernel, Module, Operand, Special};
use super::modifiers::Modifiers;
use super::opcodes::{Meaning, meaning};
use super::registers::compact_registers;
use super::syntax::{self, Function, Statement, Variable};
use super::types::Type;

/// Calls may be nested this deeply. The limit also stops recursion, which cannot be inlined.
const MAX_CALL_DEPTH: usize = 8;
/// The most instructions, and the most registers, that a kernel may have after inlining.
const MAX_SIZE: usize = 1 << 22;
const DYNAMIC_SHARED_ALIGNMENT: u32 = 128;

/// Parses a module and decodes all of its kernels.
pub fn decode(text: &str) -> Result<Module, PtxError> {
    let (module, shared_text) = (syntax::parse(text)?, Rc::<str>::from(text));
    let kernel = |entry| {
        let mut decoder = Decoder { module: &module, state: State::default() };
        let kernel = decoder.kernel(entry, shared_text.clone());
        kernel.map(Rc::new).map_err(|cause| PtxError::new(text, decoder.state.span.start, cause))
    };
    let entries = module.functions.iter().filter(|it| it.is_entry && it.body.is_some());
    let kernels = entries.map(kernel).collect::<Result<_, _>>()?;
    Ok(Module { version: module.version, target: module.target, kernels })
}

#[derive(Clone, Copy)]
enum Symbol {
    Register(u32),
    /// A numbered family of registers: the first, and how many there are.
    Registers(u32, u32),
    /// A parameter of a call: the register of its first word, and the number of words.
    CallParameter(u32, u32),
    /// A variable in shared memory, or a parameter of the kernel.
    Address(u64),
    Label(u32),
}

struct Decoder<'m, 't> {
    module: &'m syntax::Module<'t>,
    state: State<'t>,
}

#[derive(Default)]
struct State<'t> {
    /// The names of each enclosing block, with the innermost last.
    scopes: Vec<FxHashMap<&'t str, Symbol>>,
    /// Until the end, branches hold positions in `labels`, which holds positions in `code`.
    code: Vec<Instruction>,
    labels: Vec<u32>,
    /// For each call that is being inlined, the label that its `ret` jumps to.
    returns: Vec<u32>,
    registers: u32,
    shared_bytes: u32,
    /// The guard and the text of the instruction that is being decoded.
    guard: Option<(u32, bool)>,
    span: Range<usize>,
}

type Decoded<T = ()> = Result<T, String>;

impl<'t> Decoder<'_, 't> {
    fn kernel(&mut self, entry: &Function<'t>, text: Rc<str>) -> Decoded<Kernel> {
        let body = entry.body.as_deref().unwrap_or_default();
        let (mut names, mut parameters, mut end) = (FxHashMap::default(), Vec::new(), 0_usize);
        for parameter in &entry.parameters {
            let start = end.next_multiple_of(parameter.alignment as usize);
            end = start + parameter.bytes as usize;
            parameters.push(start..end);
            names.insert(parameter.name, Symbol::Address(start as u64));
        }
        let functions = self.module.functions.iter().filter(|it| !it.is_entry);
        let statements = body.iter().chain(functions.flat_map(|it| it.body.iter().flatten()));
        let own = statements.filter_map(|statement| match statement {
            Statement::Variable(variable) if variable.is_shared => Some(variable),
            _ => None,
        });
        let (sized, dynamic): (Vec<&Variable>, Vec<_>) =
            self.module.variables.iter().chain(own).partition(|it| it.bytes > 0);
        let shared_bytes = &mut self.state.shared_bytes;
        for variable in sized {
            let start = shared_bytes.checked_next_multiple_of(variable.alignment);
            let end =
                start.and_then(|it| it.checked_add(variable.bytes)).filter(|it| *it < 1 << 30);
            *shared_bytes = end.ok_or("the kernel has too much shared memory")?;
            names.insert(variable.name, Symbol::Address((*shared_bytes - variable.bytes).into()));
        }
        *shared_bytes = shared_bytes.next_multiple_of(DYNAMIC_SHARED_ALIGNMENT);
        names.extend(dynamic.iter().map(|it| (it.name, Symbol::Address((*shared_bytes).into()))));

        self.state.scopes.push(names);
        self.block(body)?;
        self.state.guard = None;
        self.state.emit(Action::Exit, smallvec![], smallvec![]);
        let mut code = std::mem::take(&mut self.state.code);
        for instruction in &mut code {
            if let Action::Branch(label) = &mut instruction.action {
                *label = self.state.labels[*label as usize];
            }
        }
        Ok(Kernel {
            name: entry.name.into(),
            registers: compact_registers(&mut code, self.state.registers),
            code,
            parameters,
            shared_bytes: self.state.shared_bytes,
            max_threads: entry.max_threads.unwrap_or(1024),
            text,
        })
    }

    fn block(&mut self, statements: &[Statement<'t>]) -> Decoded {
        let mut names = FxHashMap::default();
        for statement in statements {
            let state = &mut self.state;
            let (name, symbol) = match *statement {
                Statement::Label(name) => (name, Symbol::Label(state.new_label())),
                Statement::Registers(name, None) => (name, Symbol::Register(state.reserve(1)?)),
                Statement::Registers(name, Some(count)) => {
                    (name, Symbol::Registers(state.reserve(count)?, count))
                }
                Statement::Variable(Variable { name, is_shared: false, bytes, .. }) => {
                    let words = bytes.div_ceil(4);
                    (name, Symbol::CallParameter(state.reserve(words)?, words))
                }
                _ => continue,
            };
            names.insert(name, symbol);
        }
        self.state.scopes.push(names);
        for statement in statements {
            match statement {
                Statement::Block(inner) => self.block(inner)?,
                Statement::Label(name) => {
                    let label = self.state.label(name)?;
                    self.state.place_label(label);
                }
                Statement::Instruction(instruction) => self.instruction(instruction)?,
                Statement::Registers(..) | Statement::Variable(_) => {}
            }
        }
        self.state.scopes.pop();
        Ok(())
    }

    fn instruction(&mut self, instruction: &syntax::Instruction<'t>) -> Decoded {
        use syntax::Operand::{Address, List, Name};
        let (state, opcode) = (&mut self.state, instruction.opcode);
        state.span = instruction.span.clone();
        state.guard = match instruction.guard {
            Some((name, value)) => Some((state.register(name)?, value)),
            None => None,
        };
        if state.code.len() > MAX_SIZE {
            return Err("the kernel is too long".into());
        }
        let call_parameter = |base: &syntax::Operand| match *base {
            Name(name) => state.lookup(name).filter(|it| matches!(it, Symbol::CallParameter(..))),
            _ => None,
        };
        match (opcode, &instruction.operands[..]) {
            ("bra" | "bra.uni", [Name(label)]) => state.branch(state.label(label)?),
            ("ret", []) => match state.returns.last() {
                Some(&label) => state.branch(label),
                None => state.emit(Action::Exit, smallvec![], smallvec![]),
            },
            ("call" | "call.uni", [List(results), Name(name), List(arguments)]) => {
                self.inline(name, results.iter().chain(arguments))?
            }
            ("mov.b32" | "mov.b64", [List(parts), whole]) => state.unpack(opcode, parts, whole)?,
            ("mov.b32" | "mov.b64", [whole, List(parts)]) => state.pack(opcode, whole, parts)?,
            (_, [Address(base, offset), values] | [values, Address(base, offset)])
                if call_parameter(base).is_some() =>
            {
                let parameter = call_parameter(base).expect("the guard found it");
                state.access_call_parameter(opcode, parameter, *offset, values)?
            }
            (_, operands) => state.plain_instruction(opcode, operands, self.module.target)?,
        }
        Ok(())
    }

    /// `operands` are the call's result, followed by its arguments.
    fn inline<'o>(
        &mut self,
        name: &str,
        operands: impl Iterator<Item = &'o syntax::Operand<'o>>,
    ) -> Decoded {
        let defines = |it: &&Function| it.name == name && it.body.is_some();
        let function = self.module.functions.iter().find(defines);
        let function = function.ok_or(format!("the module has no function `{name}`"))?;
        if self.state.returns.len() == MAX_CALL_DEPTH || self.state.guard.is_some() {
            return Err("a call may be neither recursive nor predicated".into());
        }
        let mut names = FxHashMap::default();
        for (formal, actual) in function.result.iter().chain(&function.parameters).zip(operands) {
            let &syntax::Operand::Name(actual) = actual else {
                return Err("an argument must be a parameter's name".into());
            };
            names.extend(self.state.lookup(actual).map(|symbol| (formal.name, symbol)));
        }
        let end = self.state.new_label();
        self.state.returns.push(end);
        self.state.scopes.push(names);
        self.block(function.body.as_deref().unwrap_or_default())?;
        self.state.scopes.pop();
        self.state.returns.pop();
        self.state.place_label(end);
        Ok(())
    }
}

fn unknown<T>(opcode: &str) -> Decoded<T> {
    Err(format!("the virtual machine does not know the instruction `{opcode}`"))
}

/// The elements of a vector, or else the operand itself.
fn elements<'o, 't>(operand: &'o syntax::Operand<'t>) -> &'o [syntax::Operand<'t>] {
    match operand {
        syntax::Operand::List(elements) => elements,
        scalar => std::slice::from_ref(scalar),
    }
}

impl State<'_> {
    fn emit(
        &mut self,
        action: Action,
        outputs: SmallVec<[u32; 4]>,
        inputs: SmallVec<[Operand; 3]>,
    ) {
        let (guard, span) = (self.guard, self.span.clone());
        self.code.push(Instruction { guard, action, outputs, inputs, span });
    }

    fn compute(&mut self, to: u32, from: &[Operand], function: impl Fn(u64, u64) -> u64 + 'static) {
        let action = Action::Compute(for_each_lane(move |a, b, _| function(a, b)));
        self.emit(action, smallvec![to], from.into());
    }

    fn branch(&mut self, label: u32) {
        self.emit(Action::Branch(label), smallvec![], smallvec![]);
    }

    /// Makes `count` new registers, and returns the first.
    fn reserve(&mut self, count: u32) -> Decoded<u32> {
        self.registers = self.registers.saturating_add(count);
        match self.registers as usize <= MAX_SIZE {
            true => Ok(self.registers - count),
            false => Err("the kernel has too many registers".into()),
        }
    }

    fn new_label(&mut self) -> u32 {
        self.labels.push(0);
        self.labels.len() as u32 - 1
    }

    fn place_label(&mut self, label: u32) {
        self.labels[label as usize] = self.code.len() as u32;
    }

    fn lookup(&self, name: &str) -> Option<Symbol> {
        let family = name.trim_end_matches(|it: char| it.is_ascii_digit());
        let number: Option<u32> = name[family.len()..].parse().ok();
        self.scopes.iter().rev().find_map(|names| match (names.get(family), number) {
            (Some(&Symbol::Registers(first, count)), Some(number)) if number < count => {
                Some(Symbol::Register(first + number))
            }
            _ => names.get(name).copied(),
        })
    }

    fn label(&self, name: &str) -> Decoded<u32> {
        match self.lookup(name) {
            Some(Symbol::Label(label)) => Ok(label),
            _ => Err(format!("`{name}` is not a label")),
        }
    }

    fn register(&self, name: &str) -> Decoded<u32> {
        match self.lookup(name) {
            Some(Symbol::Register(register)) => Ok(register),
            _ => Err(format!("`{name}` is not a register")),
        }
    }

    fn output(&mut self, operand: &syntax::Operand) -> Decoded<u32> {
        match *operand {
            syntax::Operand::Name("_") => self.reserve(1),
            syntax::Operand::Name(name) => self.register(name),
            _ => Err("the result must go to a register".into()),
        }
    }

    fn input(&self, operand: &syntax::Operand) -> Decoded<Operand> {
        Ok(match *operand {
            syntax::Operand::Number(number) => Operand::Constant(number),
            syntax::Operand::Name("%tid.x") => Operand::Special(Special::Thread),
            syntax::Operand::Name("%ntid.x") => Operand::Special(Special::Threads),
            syntax::Operand::Name("%ctaid.x") => Operand::Special(Special::Block),
            syntax::Operand::Name("%nctaid.x") => Operand::Special(Special::Blocks),
            syntax::Operand::Name("%globaltimer") => Operand::Special(Special::Timer),
            syntax::Operand::Name(name) => match self.lookup(name) {
                Some(Symbol::Address(address)) => Operand::Constant(address),
                _ => Operand::Register(self.register(name)?, 0),
            },
            syntax::Operand::Address(ref base, offset) => match self.input(base)? {
                Operand::Constant(address) => Operand::Constant(address.wrapping_add(offset)),
                Operand::Register(register, _) => Operand::Register(register, offset),
                Operand::Special(_) => return Err("a special register is not an address".into()),
            },
            syntax::Operand::List(_) => return Err("a vector cannot be used here".into()),
        })
    }

    fn plain_instruction(
        &mut self,
        opcode: &str,
        operands: &[syntax::Operand],
        target: u32,
    ) -> Decoded {
        let Some(Meaning { action, outputs, inputs, needs_hopper }) = meaning(opcode) else {
            return unknown(opcode);
        };
        if needs_hopper && target < 90 {
            return Err(format!("`{opcode}` needs the target sm_90"));
        }
        let operands: Vec<_> = operands.iter().flat_map(elements).collect();
        if operands.len() != outputs + inputs {
            return Err(format!("`{opcode}` takes {} values", outputs + inputs));
        }
        let (written, read) = operands.split_at(outputs);
        let outputs = written.iter().map(|it| self.output(it)).collect::<Decoded<_>>()?;
        let inputs: SmallVec<_> = read.iter().map(|it| self.input(it)).collect::<Decoded<_>>()?;
        if matches!(action, Action::Barrier) && !matches!(inputs[0], Operand::Constant(0)) {
            return Err("the virtual machine has only barrier 0".into());
        }
        self.emit(action, outputs, inputs);
        Ok(())
    }

    /// The type of each half of the register that `mov` splits or joins.
    fn half_of(opcode: &str, parts: &[syntax::Operand]) -> Decoded<Type> {
        match parts.len() {
            2 => Ok(Type::Unsigned(if opcode == "mov.b64" { 32 } else { 16 })),
            count => unknown(&format!("{opcode} with {count} parts")),
        }
    }

    fn unpack(
        &mut self,
        opcode: &str,
        parts: &[syntax::Operand],
        whole: &syntax::Operand,
    ) -> Decoded {
        let (half, whole) = (Self::half_of(opcode, parts)?, self.input(whole)?);
        for (part, shift) in parts.iter().zip([0, half.bits()]) {
            let part = self.output(part)?;
            self.compute(part, &[whole], move |whole, _| half.extend(whole >> shift));
        }
        Ok(())
    }

    fn pack(
        &mut self,
        opcode: &str,
        whole: &syntax::Operand,
        parts: &[syntax::Operand],
    ) -> Decoded {
        let (half, whole) = (Self::half_of(opcode, parts)?, self.output(whole)?);
        let parts = [self.input(&parts[0])?, self.input(&parts[1])?];
        self.compute(whole, &parts, move |low, high| high << half.bits() | half.extend(low));
        Ok(())
    }

    /// Decodes `ld.param` or `st.param` on a parameter of a call.
    fn access_call_parameter(
        &mut self,
        opcode: &str,
        parameter: Symbol,
        offset: u64,
        values: &syntax::Operand,
    ) -> Decoded {
        let (name, mut words) = Modifiers::of(opcode);
        let (is_parameter, _, ty) = (words.take("param"), words.vector_length(), words.ty());
        let (Symbol::CallParameter(first, count), Some(ty), true) =
            (parameter, ty, is_parameter && words.is_empty())
        else {
            return unknown(opcode);
        };
        for (value, index) in elements(values).iter().zip(0..) {
            let at = offset.saturating_add(index * u64::from(ty.bytes()));
            if at.saturating_add(ty.bytes().into()) > 4 * u64::from(count) {
                return Err("the access is outside the parameter".into());
            }
            let (low, shift) = (first + at as u32 / 4, at % 4 * 8);
            let high = low + u32::from(ty.bytes() == 8);
            match name {
                "ld" => {
                    let (to, words) =
                        (self.output(value)?, [low, high].map(|it| Operand::Register(it, 0)));
                    let join = |low: u64, high: u64| high << 32 | u64::from(low as u32);
                    self.compute(to, &words, move |low, high| ty.extend(join(low, high) >> shift));
                }
                "st" if ty.bytes() >= 4 => {
                    let value = [self.input(value)?];
                    for (word, shift) in (low..=high).zip([0, 32]) {
                        self.compute(word, &value, move |value, _| value >> shift);
                    }
                }
                _ => return unknown(opcode),
            }
        }
        Ok(())
    }
}
