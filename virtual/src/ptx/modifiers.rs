//! The words of an opcode, such as `ld`, `acquire`, `sys`, `global` and `u64`.

use super::kernel::{Form, Scope, Semantics, Space};
use super::types::Type;

/// The words that have not been interpreted yet. An opcode is known only if none is left over, so a
/// modifier that the executor does not implement is never ignored.
pub struct Modifiers<'t>(Vec<&'t str>);

impl<'t> Modifiers<'t> {
    /// Splits an opcode into its first word and the rest.
    pub fn of(opcode: &'t str) -> (&'t str, Self) {
        let mut words = opcode.split('.');
        (words.next().unwrap_or_default(), Self(words.collect()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Removes the first word that `interpret` has a meaning for, and returns that meaning.
    pub fn take_with<T>(&mut self, interpret: impl Fn(&'t str) -> Option<T>) -> Option<T> {
        let (at, meaning) =
            self.0.iter().enumerate().find_map(|(at, it)| Some((at, interpret(it)?)))?;
        self.0.remove(at);
        Some(meaning)
    }

    pub fn one_of(&mut self, words: &[&str]) -> Option<&'t str> {
        self.take_with(|word| words.contains(&word).then_some(word))
    }

    pub fn take(&mut self, word: &str) -> bool {
        self.one_of(&[word]).is_some()
    }

    /// Removes all of `words`, or returns `None` if one is missing.
    pub fn require(&mut self, words: &[&str]) -> Option<()> {
        words.iter().all(|word| self.take(word)).then_some(())
    }

    pub fn ty(&mut self) -> Option<Type> {
        self.take_with(Type::named)
    }

    pub fn vector_length(&mut self) -> u32 {
        self.one_of(&["v2", "v4"]).map_or(1, |word| if word == "v2" { 2 } else { 4 })
    }

    pub fn space(&mut self) -> Option<Space> {
        self.take_with(|word| match word {
            "global" => Some(Space::Global),
            "shared" | "shared::cta" => Some(Space::Shared),
            _ => None,
        })
    }

    pub fn scope(&mut self) -> Option<Scope> {
        self.take_with(|word| match word {
            "cta" => Some(Scope::Block),
            "cluster" => Some(Scope::Cluster),
            "gpu" => Some(Scope::Gpu),
            "sys" => Some(Scope::System),
            _ => None,
        })
    }

    /// The form of a memory instruction. `default_scope` is the scope that the instruction has if
    /// it names none, or `None` if it is then weak.
    pub fn form(&mut self, default_scope: Option<Scope>) -> Option<Form> {
        let order = self.one_of(&["weak", "volatile", "relaxed", "acquire", "release", "acq_rel"]);
        let scope = match order {
            Some("weak") => None,
            // The ISA gives a volatile access the meaning of a relaxed one with system scope.
            Some("volatile") => Some(Scope::System),
            Some(_) => Some(self.scope().or(default_scope)?),
            None => default_scope.map(|default| self.scope().unwrap_or(default)),
        };
        let semantics = Semantics {
            scope,
            acquires: matches!(order, Some("acquire" | "acq_rel")),
            releases: matches!(order, Some("release" | "acq_rel")),
            is_non_coherent: scope.is_none() && self.take("nc"),
        };
        // No instruction here makes a generic address of any other space.
        let space = self.space().unwrap_or(Space::Global);
        let (elements, element) = (self.vector_length(), self.ty()?);
        Some(Form { space, semantics, element, elements }).filter(|form| form.bytes() <= 16)
    }
}
