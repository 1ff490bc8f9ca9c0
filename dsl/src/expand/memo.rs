//! The stored results of calls of functions, which `remembering` looks up.

use rustc_hash::FxHashMap;

use super::value::Value;
use crate::ast::ItemId;

/// All that a function can find out about the algorithm that calls it, apart from the layout of the
/// group: the root, the chunks in a part, and the chunks of the input and the output.
pub type Context = (Option<u32>, Option<[u32; 3]>);

pub struct Call {
    pub context: Context,
    pub arguments: Vec<(Option<String>, Value)>,
    pub result: Value,
}

/// The remembered calls for one layout of a group.
#[derive(Default)]
pub struct Memo(pub FxHashMap<ItemId, Vec<Call>>);
