//! The lines of a program from which a schedule's moves come.

use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::OriginId;

/// A line of a program, as one chain of calls reaches it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Origin {
    /// The file's name, without its folders.
    pub file: String,
    /// The line, counted from 1.
    pub line: u32,
    /// The line that called this line's algorithm or function. It comes earlier in the same list.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub caller: Option<OriginId>,
}

impl Origin {
    /// Creates a line that has no caller.
    pub fn new(file: String, line: u32) -> Self {
        Self { file, line, caller: None }
    }

    /// Names those of `all` lines that `ids` refer to, as in `ring.coll:7 and 10`.
    pub fn describe(all: &[Self], ids: impl IntoIterator<Item = OriginId>) -> String {
        let lines = ids.into_iter().sorted_unstable().filter_map(|id| all.get(id.index()));
        let mut last_file = None;
        let name = |(file, line)| match last_file.replace(file) == Some(file) {
            true => format!("{line}"),
            false => format!("{file}:{line}"),
        };
        let names = lines.map(|origin| (&origin.file, origin.line)).unique().map(name);
        match &names.collect_vec()[..] {
            [most @ .., last] if !most.is_empty() => format!("{} and {last}", most.join(", ")),
            at_most_one => at_most_one.concat(),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// The origins of a move that does the work of several lines.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fused {
    /// For each source and then for each destination, the line that asked for that access.
    pub places: Vec<OriginId>,
    /// The lines of the earlier reductions that the move's own reduction includes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reductions: Vec<OriginId>,
}
