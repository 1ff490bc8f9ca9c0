//! Emits loads and stores of data, with or without a policy for the L2 cache.

use inkwell::types::BasicTypeEnum;

use crate::backend::interface::CachePolicies;
use crate::ir::{Ir, Val};

pub struct Accesses<'i, 'a>(pub &'i Ir<'a>);

impl<'a> Accesses<'_, 'a> {
    pub fn load(
        &self,
        policy: Option<Val<'a>>,
        address: Val<'a>,
        bytes: u32,
        active: Val<'a>,
    ) -> Val<'a> {
        let words = bytes.div_ceil(4) as usize;
        // A predicated load may leave its registers unwritten. Unless they are zeroed first, ptxas
        // treats them as live from the start of the kernel.
        let zeros: String = (0..words).map(|word| format!("mov.b32 ${word}, 0; ")).collect();
        let (suffix, last_operand) = suffix(bytes, policy.map(|_| words + 2));
        let (guard, results) = (words + 1, operands(0, words));
        let text = format!("{zeros}@${guard} ld.{suffix} {results}, [${words}]{last_operand};");
        let results: Vec<BasicTypeEnum> = vec![self.0.context.i32_type().into(); words];
        let inputs = [&[address, active], policy.as_slice()].concat();
        Val::join(&self.0.assembly(&text, &results, &inputs))
    }

    pub fn store(
        &self,
        policy: Option<Val<'a>>,
        address: Val<'a>,
        data: Val<'a>,
        bytes: u32,
        active: Val<'a>,
    ) {
        let words = data.split();
        let (suffix, last_operand) = suffix(bytes, policy.map(|_| words.len() + 2));
        let text = format!("@$1 st.{suffix} [$0], {}{last_operand};", operands(2, words.len()));
        self.0.assembly(&text, &[], &[&[address, active], &words[..], policy.as_slice()].concat());
    }
}

/// The end of an access's opcode, and the end of its operands. `policy` is the number of the
/// operand that holds the policy.
fn suffix(bytes: u32, policy: Option<usize>) -> (String, String) {
    let ty = if bytes <= 4 { format!("u{}", bytes * 8) } else { format!("v{}.u32", bytes / 4) };
    match policy {
        Some(operand) => (format!("global.L2::cache_hint.{ty}"), format!(", ${operand}")),
        None => (format!("global.{ty}"), String::new()),
    }
}

pub fn operands(first: usize, count: usize) -> String {
    let names: Vec<String> = (first..first + count).map(|operand| format!("${operand}")).collect();
    if count == 1 { names.concat() } else { format!("{{{}}}", names.join(", ")) }
}

impl<'a> CachePolicies<'a> for Accesses<'_, 'a> {
    fn policy(&self, is_evicted_first: Val<'a>) -> Val<'a> {
        let create = |priority| {
            let text = format!("createpolicy.fractional.L2::evict_{priority}.b64 $0;");
            self.0.assembly(&text, &[self.0.u64(0).ty()], &[])[0]
        };
        is_evicted_first.select(create("first"), create("normal"))
    }

    fn load_with(&self, policy: Val<'a>, address: Val<'a>, bytes: u32, active: Val<'a>) -> Val<'a> {
        self.load(Some(policy), address, bytes, active)
    }

    fn store_with(
        &self,
        policy: Val<'a>,
        address: Val<'a>,
        data: Val<'a>,
        bytes: u32,
        active: Val<'a>,
    ) {
        self.store(Some(policy), address, data, bytes, active);
    }
}
