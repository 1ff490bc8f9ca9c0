//! A program, which is the set of source files that have been loaded and the items that they
//! define.

use std::ops::Range;
use std::sync::Arc;

use crate::ast::{Item, ItemId};
use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::names::Scope;
use crate::sources::{Source, Span};

/// A set of files that have been parsed and whose names have been resolved.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub(crate) sources: Vec<Arc<Source>>,
    pub(crate) items: Vec<Arc<Item>>,
    /// The items that the main file can see. A library has no main file, and lists what it exports.
    pub(crate) scope: Scope,
    /// The ids of the items that the main file itself defines.
    pub(crate) own: Range<u32>,
    /// Whether any item names the built-in function `print`.
    pub(crate) has_print: bool,
}

impl Program {
    pub(crate) fn item(&self, id: ItemId) -> &Item {
        &self.items[id.0 as usize]
    }

    pub(crate) fn source(&self, span: Span) -> &Source {
        &self.sources[span.file.0 as usize]
    }

    pub(crate) fn fail(&self, error: Diagnostic) -> Diagnostics {
        Diagnostics { list: vec![error], sources: self.sources.clone() }
    }
}
