//! Name resolution, which binds every name to its definition. It reports all unknown names, even in
//! code that would never run.

use std::collections::BTreeMap;

use hocket_plan::Kind;
use rustc_hash::FxHashMap;
use strum::VariantNames;

use crate::ast::*;
use crate::diagnostic::{Diagnostic, MAX_ERRORS, did_you_mean};
use crate::habits;
use crate::sources::Span;

/// The items that a file can see.
pub type Scope = BTreeMap<Box<str>, ItemId>;

/// The names in the header of each collective, with the places where they are declared.
pub type Headers = FxHashMap<ItemId, Vec<(Box<str>, Span)>>;

/// A use of a name, as an editor needs to know it.
pub struct Reference {
    pub span: Span,
    pub binding: Binding,
    /// For a variable, the place where it is declared.
    pub declaration: Option<Span>,
}

/// Resolves the names in `item`. If `references` is given, every name is added to it. Returns
/// whether the item names the built-in function `print`.
pub fn resolve(
    item: &mut Item,
    scope: &Scope,
    headers: &Headers,
    errors: &mut Vec<Diagnostic>,
    references: Option<&mut Vec<Reference>>,
) -> bool {
    let (locals, slots) = Default::default();
    let mut resolver = Resolver {
        scope,
        declared: &[],
        errors,
        references,
        locals,
        slots,
        most: 0,
        has_print: false,
    };
    let own = Binding::Item(scope[&item.name.text]);
    resolver.bind(&mut item.name, own);
    for parameter in &mut item.parameters {
        parameter
            .default
            .iter_mut()
            .chain(&mut parameter.choices)
            .for_each(|value| resolver.expression(value));
        resolver.declare(&mut parameter.name);
    }
    let collective = match &mut item.kind {
        ItemKind::Algorithm { collective, arguments } => {
            resolver.collective(collective);
            arguments.iter_mut().for_each(|argument| resolver.expression(&mut argument.value));
            collective.binding
        }
        ItemKind::Collective(declarations) => {
            for Declaration { role, .. } in declarations {
                if let Role::Operand { parts, .. } = role {
                    resolver.expression(parts);
                }
            }
            own
        }
        ItemKind::Function | ItemKind::Constant => Binding::Unresolved,
    };
    if let Binding::Item(id) = collective {
        resolver.declared = headers.get(&id).map_or(&[], Vec::as_slice);
    }
    resolver.block(&mut item.body);
    item.locals = resolver.most;
    resolver.has_print
}

struct Resolver<'a> {
    scope: &'a Scope,
    /// The names in the header of the item's collective.
    declared: &'a [(Box<str>, Span)],
    errors: &'a mut Vec<Diagnostic>,
    references: Option<&'a mut Vec<Reference>>,
    /// The variables in scope, each with the slot of the outer variable that it shadows, if any.
    locals: Vec<(Box<str>, Span, Option<u32>)>,
    slots: BTreeMap<Box<str>, u32>,
    most: u32,
    has_print: bool,
}

impl Resolver<'_> {
    fn bind(&mut self, name: &mut Name, binding: Binding) {
        name.binding = binding;
        self.has_print |= binding == Binding::Builtin(Builtin::Print);
        if let Some(references) = &mut self.references {
            let declaration = match binding {
                Binding::Local(slot) => Some(self.locals[slot as usize].1),
                Binding::Declared(position) => Some(self.declared[position as usize].1),
                _ => None,
            };
            references.push(Reference { span: name.span, binding, declaration });
        }
    }

    fn declare(&mut self, name: &mut Name) {
        let slot = self.locals.len() as u32;
        let hidden = self.slots.insert(name.text.clone(), slot);
        self.locals.push((name.text.clone(), name.span, hidden));
        self.bind(name, Binding::Local(slot));
        self.most = self.most.max(slot + 1);
    }

    fn scoped(&mut self, inside: impl FnOnce(&mut Self)) {
        let outer = self.locals.len();
        inside(self);
        for (name, _, hidden) in self.locals.drain(outer..).rev() {
            match hidden {
                Some(slot) => self.slots.insert(name, slot),
                None => self.slots.remove(&name),
            };
        }
    }

    fn unknown<'n>(&mut self, name: &Name, what: &str, known: impl Iterator<Item = &'n str>) {
        if self.errors.len() < MAX_ERRORS {
            let error =
                Diagnostic::new(name.span, format!("there is no {what} named `{}`", name.text));
            let habit = habits::for_name(&name.text).map(String::from);
            self.errors.push(error.hint(habit.or_else(|| did_you_mean(&name.text, known))));
        }
    }

    fn collective(&mut self, name: &mut Name) {
        let scope = self.scope;
        let own = scope.get(&name.text).map(|&item| Binding::Item(item));
        match name.text.parse().ok().map(Binding::Standard).or(own) {
            Some(binding) => self.bind(name, binding),
            None => {
                let known = Kind::VARIANTS.iter().copied().chain(scope.keys().map(|name| &**name));
                self.unknown(name, "collective", known);
            }
        }
    }

    fn name(&mut self, name: &mut Name) {
        let text = &*name.text;
        let declared = self.declared.iter().position(|it| &*it.0 == text);
        let is_predefined = matches!(text, "input" | "output");
        let binding = (self.slots.get(text).map(|&slot| Binding::Local(slot)))
            .or_else(|| declared.filter(|_| !is_predefined).map(|at| Binding::Declared(at as u32)))
            .or_else(|| self.scope.get(text).map(|&item| Binding::Item(item)))
            .or_else(|| text.parse().ok().map(Binding::Predefined))
            .or_else(|| text.parse().ok().map(Binding::Builtin))
            .or_else(|| text.parse().ok().map(Binding::Cast));
        match binding {
            Some(binding) => self.bind(name, binding),
            None if self.errors.len() < MAX_ERRORS => {
                let declared = self.declared.iter().map(|it| &it.0);
                let known: Vec<Box<str>> =
                    self.slots.keys().chain(declared).chain(self.scope.keys()).cloned().collect();
                let standard = Predefined::VARIANTS.iter().chain(Builtin::VARIANTS).copied();
                self.unknown(name, "value", known.iter().map(|name| &**name).chain(standard));
            }
            None => {}
        }
    }

    fn pattern(&mut self, pattern: &mut Pattern) {
        match pattern {
            Pattern::Name(name) => self.declare(name),
            Pattern::Tuple(parts, _) => parts.iter_mut().for_each(|part| self.pattern(part)),
        }
    }

    fn block(&mut self, block: &mut [Statement]) {
        self.scoped(|inner| block.iter_mut().for_each(|statement| inner.statement(statement)));
    }

    fn statement(&mut self, statement: &mut Statement) {
        use StatementKind::*;
        match &mut statement.kind {
            Let(pattern, value) => {
                self.expression(value);
                self.pattern(pattern);
            }
            For(pattern, list, body) => self.scoped(|inner| {
                inner.expression(list);
                inner.pattern(pattern);
                inner.block(body);
            }),
            If(arms, otherwise) => {
                for (condition, body) in arms {
                    self.expression(condition);
                    self.block(body);
                }
                self.block(otherwise);
            }
            Block(body) | Step(body) => self.block(body),
            Hinted(hints, inner) => {
                for hint in hints {
                    if let crate::ast::Hint::On(value) | crate::ast::Hint::Lane(value) = hint {
                        self.expression(value);
                    }
                }
                self.statement(inner);
            }
            Scratch(name, chunks, _) => {
                self.expression(chunks);
                self.declare(name);
            }
            Require(value, _) | Return(value) | Evaluate(value) => self.expression(value),
            Assign(target, value) => {
                let errors = self.errors.len();
                self.expression(target);
                if let (ExprKind::Name(name), Some(error)) =
                    (&target.kind, self.errors.get_mut(errors))
                {
                    error.hint.get_or_insert(format!("declare it with `let {} = ...`", name.text));
                }
                self.expression(value);
            }
        }
    }

    fn expression(&mut self, expression: &mut Expr) {
        use ExprKind::*;
        match &mut expression.kind {
            Integer(_) | Decimal(_) | Boolean(_) | Text(_) => {}
            Name(name) => self.name(name),
            List(items) => items.iter_mut().for_each(|item| self.expression(item)),
            Comprehension(item, clauses) => self.scoped(|inner| {
                for Clause { pattern, list, condition } in clauses {
                    inner.expression(list);
                    inner.pattern(pattern);
                    condition.iter_mut().for_each(|condition| inner.expression(condition));
                }
                inner.expression(item);
            }),
            Negate(inner) | Not(inner) => self.expression(inner),
            Binary(_, pair) | Index(pair) => pair.iter_mut().for_each(|side| self.expression(side)),
            Choice(arms, otherwise) => {
                for (condition, value) in arms {
                    self.expression(condition);
                    self.expression(value);
                }
                self.expression(otherwise);
            }
            Slice { of, start, end } => {
                [of].into_iter().chain(start).chain(end).for_each(|part| self.expression(part));
            }
            Call(callee, arguments) => {
                self.expression(callee);
                arguments.iter_mut().for_each(|argument| self.expression(&mut argument.value));
            }
        }
    }
}
