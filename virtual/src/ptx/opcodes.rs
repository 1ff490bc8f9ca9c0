//! The meaning of each opcode that needs no knowledge of the surrounding function.

use super::arithmetic::{binary_operation, computation, for_each_lane};
use super::kernel::{Action, Form, Reduction, Scope, Space};
use super::modifiers::Modifiers;

/// What an opcode does, and which operands it takes.
pub struct Meaning {
    pub action: Action,
    /// The number of registers that it writes, which make up its first operand.
    pub outputs: usize,
    /// The number of values that it reads, where each element of a vector counts as one.
    pub inputs: usize,
    /// Whether it needs compute capability 9.0.
    pub needs_hopper: bool,
}

pub fn meaning(opcode: &str) -> Option<Meaning> {
    let (name, mut words) = Modifiers::of(opcode);
    let needs_hopper = matches!(name, "multimem" | "cp" | "mbarrier" | "griddepcontrol");
    let (action, outputs, inputs) = match name {
        "ld" | "st" | "atom" | "multimem" => memory_access(name, &mut words)?,
        "cp" | "mbarrier" => asynchronous_copy(name, &mut words)?,
        "fence" | "membar" => (fence(name, &mut words)?, 0, 0),
        "bar" | "vote" | "shfl" | "griddepcontrol" => synchronisation(name, &mut words)?,
        "createpolicy" => {
            words.one_of(&["L2::evict_first", "L2::evict_normal"])?;
            words.require(&["fractional", "b64"])?;
            (Action::Compute(for_each_lane(|_, _, _| 0)), 1, 0)
        }
        "exit" => (Action::Exit, 0, 0),
        "trap" => (Action::Trap, 0, 0),
        "//@source" => (Action::MarkSource, 0, 2),
        _ => computation(name, &mut words).map(|(it, inputs)| (Action::Compute(it), 1, inputs))?,
    };
    words.is_empty().then_some(Meaning { action, outputs, inputs, needs_hopper })
}

fn memory_access(name: &str, words: &mut Modifiers) -> Option<(Action, usize, usize)> {
    let count = |form: Form| form.elements as usize;
    let is_load = |form: &Form| !form.semantics.releases;
    let is_store = |form: &Form| !form.semantics.acquires && !form.semantics.is_non_coherent;
    Some(match name {
        "ld" if words.take("param") => {
            let elements = words.vector_length() as usize;
            (Action::LoadParameter(words.ty()?), elements, 1)
        }
        // A cache policy is one more operand, which changes no value and no ordering.
        "ld" => {
            let policies = usize::from(words.take("L2::cache_hint"));
            words
                .form(None)
                .filter(is_load)
                .map(|it| (Action::Load(it), count(it), 1 + policies))?
        }
        "st" => {
            let policies = usize::from(words.take("L2::cache_hint"));
            let form = words.form(None).filter(is_store)?;
            (Action::Store(form), 0, 1 + count(form) + policies)
        }
        "atom" => {
            let form = words.form(Some(Scope::Gpu)).filter(|form| form.elements == 1)?;
            let operation = words.one_of(&["exch", "cas", "add", "min", "max"])?;
            let update: Box<dyn Fn(u64, u64, u64) -> u64> = match operation {
                "exch" => Box::new(|_, new, _| new),
                "cas" => {
                    Box::new(
                        move |old, expected, new| {
                            if form.extend(old) == form.extend(expected) { new } else { old }
                        },
                    )
                }
                _ => {
                    let combine = binary_operation(operation, form.element)?;
                    Box::new(move |old, operand, _| combine(old, operand))
                }
            };
            (Action::Atomic(form, update), 1, if operation == "cas" { 3 } else { 2 })
        }
        _ => {
            let form = words.form(Some(Scope::System)).filter(|it| it.space == Space::Global)?;
            if words.take("st") {
                return is_store(&form).then_some((Action::StoreToAll(form), 0, 1 + count(form)));
            }
            words.require(&["ld_reduce"]).filter(|()| is_load(&form))?;
            let (operation, element) = (words.one_of(&["add", "min", "max"])?, form.element);
            let widens = operation == "add" && words.take("acc::f32");
            let reduction =
                Reduction { element, combine: binary_operation(operation, element)?, widens };
            (Action::LoadReduced(form, reduction), count(form), 1)
        }
    })
}

fn fence(name: &str, words: &mut Modifiers) -> Option<Action> {
    if words.take("proxy") {
        return match words.one_of(&["alias", "async"])? {
            "alias" => Some(Action::AliasFence),
            _ => Some(Action::AsyncFence(words.space())),
        };
    }
    let is_sequential = name == "membar" || words.one_of(&["sc", "acq_rel"]) == Some("sc");
    let scope = if name == "membar" && words.take("gl") { Scope::Gpu } else { words.scope()? };
    Some(Action::Fence { scope, is_sequential })
}

fn synchronisation(name: &str, words: &mut Modifiers) -> Option<(Action, usize, usize)> {
    match name {
        "bar" if words.take("warp") => {
            words.require(&["sync"]).map(|()| (Action::WarpBarrier, 0, 1))
        }
        "bar" if words.take("sync") => Some((Action::Barrier, 0, 1)),
        "bar" => words.require(&["red", "or", "pred"]).map(|()| (Action::Barrier, 1, 2)),
        "vote" => {
            let needs_all = words.one_of(&["all", "any"])? == "all";
            words.require(&["sync", "pred"]).map(|()| (Action::Vote { needs_all }, 1, 2))
        }
        "shfl" => words.require(&["sync", "idx", "b32"]).map(|()| (Action::Shuffle, 1, 4)),
        _ if words.take("wait") => Some((Action::AwaitPreviousGrid, 0, 0)),
        _ => words.require(&["launch_dependents"]).map(|()| (Action::LaunchDependents, 0, 0)),
    }
}

fn asynchronous_copy(name: &str, words: &mut Modifiers) -> Option<(Action, usize, usize)> {
    if name == "mbarrier" {
        words.require(&["shared::cta", "b64"])?;
        return match words.one_of(&["init", "arrive", "try_wait"])? {
            "init" => Some((Action::InitMbarrier, 0, 2)),
            "arrive" => words.require(&["expect_tx"]).map(|()| (Action::ArriveAndExpect, 1, 2)),
            _ => words.require(&["parity"]).map(|()| (Action::TryWait, 1, 2)),
        };
    }
    words.require(&["async", "bulk"])?;
    match words.one_of(&["commit_group", "wait_group", "shared::cluster", "global"])? {
        "commit_group" => Some((Action::CommitGroup, 0, 0)),
        "wait_group" => Some((Action::WaitGroup { only_reads: words.take("read") }, 0, 1)),
        "global" => {
            words.require(&["shared::cta", "bulk_group"]).map(|()| (Action::BulkStore, 0, 3))
        }
        _ => words
            .require(&["global", "mbarrier::complete_tx::bytes"])
            .map(|()| (Action::BulkLoad, 0, 4)),
    }
}
