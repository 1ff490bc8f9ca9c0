//! Runs an algorithm, either as the main algorithm on all ranks or as a call on a group of them.

use std::rc::Rc;

use hocket_plan::{Area, Collective, Custom, Definition, Kind, Rank, Shift, Trace};
use itertools::Itertools;

use super::calls::{Actual, take};
use super::expander::{Assignment, Expander, Hints};
use super::group::Group;
use super::images::follows_alike;
use super::outcome::{Outcome, Stop, fail, mismatch};
use super::signatures;
use super::store::Store;
use super::value::{List, Region, Value};
use crate::ast::{Argument, Binding, ExprKind, Item, ItemId, ItemKind};
use crate::diagnostic::{Diagnostic, did_you_mean};
use crate::sources::Span;

/// The evaluated header of an algorithm.
struct Header {
    /// For a user-defined collective, the required outputs are filled in only when the algorithm is
    /// the main one.
    collective: Collective,
    chunks: u32,
}

impl Expander<'_> {
    pub(super) fn run_main(&mut self, id: ItemId, unit: u64) -> Outcome<()> {
        let (item, request) = (self.program.item(id), self.request);
        let actuals = request
            .settings
            .iter()
            .map(|(name, text)| self.setting(item, name, text))
            .try_collect()?;
        let ranks = self.target.ranks;
        if has_root(item) && request.root.0 >= ranks {
            let message = format!("the root, {}, is not one of the {ranks} ranks", request.root);
            return Err(Stop::unsuitable(Diagnostic::new(None, message)));
        }
        let root = has_root(item).then_some(request.root.0);
        self.group = Group::new(self.group.ranks.clone(), root, self.layouts);
        self.enter(item, actuals, None, |this| {
            let header = this.header(item, true)?;
            // The body of a collective has already been run once, as its definition.
            if let (ItemKind::Collective(_), Some(journal)) = (&item.kind, &mut this.journal) {
                journal.printed.clear();
            }
            this.start_trace(item, header, unit)?;
            if !(request.wants_only_collective && matches!(item.kind, ItemKind::Collective(_))) {
                this.run_body(item)?;
            }
            this.finish_trace(item.name.span)
        })
    }

    fn finish_trace(&mut self, span: Span) -> Outcome<()> {
        let trace = self.trace.as_mut().expect("it has been started");
        self.store.finish(trace).ok_or(Stop::Asymmetric(span))
    }

    /// Turns a setting from the user's request into an argument of the main algorithm.
    fn setting<'s>(&self, item: &Item, name: &'s str, text: &str) -> Outcome<Actual<'s>> {
        let names = || item.parameters.iter().map(|parameter| &*parameter.name.text);
        if !names().contains(name) {
            let error = Diagnostic::new(
                item.name.span,
                format!("`{}` has no parameter `{name}`", item.name.text),
            );
            return Err(Stop::unsuitable(error.hint(did_you_mean(name, names()))));
        }
        let is_value = |id: &&ItemId| !matches!(self.program.item(**id).kind, ItemKind::Constant);
        let algorithm = || self.program.scope.get(text).filter(is_value).map(|&it| Value::Item(it));
        let literal =
            text.parse().map(Value::Integer).ok().or(text.parse().map(Value::Boolean).ok());
        let value = literal.or_else(algorithm).ok_or_else(|| {
            let message =
                format!("`{name}` cannot be `{text}`: that is no number, truth value or algorithm");
            let hint = did_you_mean(text, self.program.scope.keys().map(|name| &**name));
            Stop::unsuitable(Diagnostic::new(None, message).hint(hint))
        })?;
        Ok(Actual { name: Some(name), value, span: item.name.span })
    }

    /// Evaluates the header of `item`. Its parameters must already be bound.
    fn header(&mut self, item: &Item, needs_outputs: bool) -> Outcome<Header> {
        let ranks = self.group.len();
        let (name, arguments) = match &item.kind {
            ItemKind::Algorithm { collective, arguments } => (collective, arguments),
            ItemKind::Collective(declarations) => {
                let mut custom = self.declare(&item.name, declarations)?;
                if needs_outputs {
                    custom = self.define(item, custom)?;
                }
                signatures::simplify(&mut custom);
                return Ok(Header {
                    collective: Collective { ranks, definition: Definition::Custom(custom) },
                    chunks: 1,
                });
            }
            ItemKind::Function | ItemKind::Constant => unreachable!("these have no header"),
        };

        let is_named = |argument: &Argument, wanted: &str| {
            argument.name.as_ref().is_some_and(|name| &*name.text == wanted)
        };
        let is_lossy =
            |it: &&Argument| is_named(it, "lossy") && matches!(it.value.kind, ExprKind::Boolean(_));
        let (counts, others): (Vec<_>, Vec<_>) =
            arguments.iter().filter(|it| !is_lossy(it)).partition(|it| is_named(it, "chunks"));
        let chunks = counts.last().map_or(Ok(1), |count| self.count(&count.value, "chunks"))?;
        let collective = match (name.binding, others.first()) {
            (Binding::Standard(kind), None) => {
                Collective::standard(kind, ranks, Rank(self.group.root.unwrap_or(0)))
            }
            (Binding::Standard(kind), Some(other)) => {
                return fail(
                    other.value.span,
                    format!("`{kind}` takes only `chunks = ...` and `lossy = true`"),
                    "",
                );
            }
            (Binding::Item(id), _)
                if matches!(self.program.item(id).kind, ItemKind::Collective(_)) =>
            {
                let definition = self.program.item(id);
                let mut actuals = self.actuals(arguments)?;
                take(&mut actuals, "chunks");
                if definition.parameters.iter().all(|it| &*it.name.text != "lossy")
                    && arguments.iter().any(|it| is_lossy(&it))
                {
                    take(&mut actuals, "lossy");
                }
                let header = |this: &mut Self| this.header(definition, needs_outputs);
                self.enter(definition, actuals, Some(name.span), header)?.collective
            }
            _ => return fail(name.span, format!("`{}` is not a collective", name.text), ""),
        };
        Ok(Header { collective, chunks })
    }

    /// Works out what the outputs of a user-defined collective must hold, by running its definition
    /// into a separate trace.
    fn define(&mut self, item: &Item, mut custom: Custom) -> Outcome<Custom> {
        let group = Group::new(self.group.ranks.clone(), None, self.layouts);
        let collective =
            Collective { ranks: group.len(), definition: Definition::Custom(custom.clone()) };
        let (outer, variables) = (std::mem::replace(&mut self.group, group), self.locals.clone());
        self.start_trace(item, Header { collective, chunks: 1 }, 1)?;
        self.is_defining = true;
        let outcome = self.run_body(item);
        self.is_defining = false;
        match outcome {
            Err(Stop::Subdivide(_, span)) => {
                return fail(
                    span,
                    "a definition cannot cut its parts into smaller chunks",
                    "call an algorithm with fewer chunks",
                );
            }
            outcome => outcome?,
        }
        self.finish_trace(item.name.span)?;
        (self.group, self.locals) = (outer, variables);
        self.origins.clear();
        self.callers.clear();
        let trace = self.trace.take().expect("it was started above");
        (custom.outputs, custom.applications) = trace.outputs().map_err(|fault| {
            Stop::fatal(Diagnostic::new(item.name.span, format!("this definition {fault}")))
        })?;
        custom.signature.iter_mut().for_each(|it| signatures::note_roundings(it, &trace));
        Ok(custom)
    }

    fn start_trace(
        &mut self,
        item: &Item,
        Header { collective, chunks }: Header,
        unit: u64,
    ) -> Outcome<()> {
        let span = item.name.span;
        let (symmetry, pieces) = (self.symmetry().clone(), u64::from(chunks) * unit);
        (self.size, self.cells) = (0, 0);
        self.add_cells(
            collective.parts_of_representatives(&symmetry).saturating_mul(pieces),
            span,
        )?;
        symmetry.check(collective.ranks, pieces as u32, 0).or(Err(Stop::Asymmetric(span)))?;
        self.store = Store::new(symmetry.clone());
        let mut trace = Trace::new(item.name.text.to_string(), collective, pieces, symmetry)
            .or(Err(Stop::TooLarge(span)))?;
        (trace.lanes, trace.is_lossy) = (self.guess.lanes.clone(), item.kind.is_lossy());
        let parts = [trace.collective.input_parts(), trace.collective.output_parts()];
        let [input, output] =
            [(Area::Input, parts[0]), (Area::Output, parts[1])].map(|(area, parts)| {
                let chunks = parts * trace.pieces;
                let buffer = self.store.add_buffer(chunks, Some(trace.action.digits(area).into()));
                Region::whole("", buffer, self.group.ranks.clone(), chunks, 1)
            });
        let [input, output] = match trace.collective.signature() {
            Some(it) => {
                let values = signatures::values(it, [&input, &output], trace.pieces, unit as u32);
                let first = |position: usize| match &values[position].1 {
                    Value::Chunks(region) => Region::clone(region),
                    _ => unreachable!("the operands come before the arguments"),
                };
                let firsts = [first(0), first(it.inputs.len())];
                self.group.declared.get_or_init(|| values);
                firsts
            }
            None => [input, output],
        };
        self.trace = Some(trace);
        if let Some(journal) = &mut self.journal {
            (journal.buffers, journal.operations) =
                (vec!["input".into(), "output".into()], Vec::new());
        }
        self.group.set_buffers(&input, &output, chunks, unit as u32);
        Ok(())
    }

    fn run_body(&mut self, item: &Item) -> Outcome<()> {
        match self.block(&item.body) {
            Err(Stop::Return(_)) => fail(
                item.name.span,
                "an algorithm cannot `return`",
                "it assigns its result to `output`",
            ),
            outcome => outcome,
        }
    }

    /// Runs `target = algorithm(source, ...)`.
    pub(super) fn call_algorithm(
        &mut self,
        id: ItemId,
        mut actuals: Vec<Actual>,
        target: Rc<Region>,
        span: Span,
    ) -> Outcome<()> {
        let item = self.program.item(id);
        let source = match (!actuals.is_empty()).then(|| actuals.remove(0)) {
            Some(Actual { name: None, value: Value::Chunks(source), .. }) => source,
            _ => {
                return fail(
                    span,
                    "an algorithm's first argument is its input",
                    "such as `input[group]`",
                );
            }
        };
        let ranks = self.ranks_of(&source, span)?;
        if ranks != self.ranks_of(&target, span)? || !ranks.iter().all_unique() {
            return fail(
                span,
                "the two sides of this call must name the same ranks, each once",
                "write `b[group] = algorithm(a[group])`",
            );
        }
        if !follows_alike(&source.ranks, &self.rank_digits, self.symmetry())
            || !source.ranks.numbers().eq(target.ranks.numbers())
        {
            return Err(Stop::Asymmetric(span));
        }
        let root = match has_root(item).then(|| take(&mut actuals, "root")) {
            None => None,
            Some(None) => Some(0),
            Some(Some(Actual { value: Value::Integer(root), span, .. })) => {
                self.within(&root.into(), ranks.len() as u64, "root", span)?;
                Some(root as u32)
            }
            Some(Some(other)) => return mismatch(other.span, "a number", &other.value),
        };

        // The callee's statements run one after another, even if the call is inside a `step`.
        let group = Group::new(source.ranks.clone(), root, self.layouts);
        let outer_group = std::mem::replace(&mut self.group, group);
        let (outer_step, outer_hints) = (self.step.take(), self.hints.clone());
        self.hints = Hints { on: None, ..outer_hints.clone() };
        let must_stage = outer_step.is_some() || source.buffer == target.buffer;
        let staged = self.enter(item, actuals, Some(span), |this| {
            this.run_on(item, &source, &target, must_stage, span)
        });
        (self.group, self.step) = (outer_group, outer_step);
        let outcome = staged.and_then(|staged| match staged {
            Some((result, collective)) => self.copy_out(result, target, &collective, span),
            None => Ok(()),
        });
        self.hints = outer_hints;
        outcome
    }

    fn ranks_of(&mut self, region: &Region, span: Span) -> Outcome<Vec<u32>> {
        if region.chunks.len() == 0 || region.ranks.len() == 0 {
            return fail(span, "an algorithm needs at least one rank and one chunk", "");
        }
        self.charge(region.ranks.len(), span)?;
        Ok(region.ranks.indices().collect())
    }

    /// Runs a called algorithm. If its result had to be staged in a temporary buffer, returns that
    /// buffer, which the caller must copy to `target`.
    fn run_on(
        &mut self,
        item: &Item,
        source: &Region,
        target: &Region,
        must_stage: bool,
        span: Span,
    ) -> Outcome<Option<(Region, Collective)>> {
        let Header { collective, chunks } = self.header(item, false)?;
        if collective.signature().is_some_and(|signature| !signatures::is_callable(signature)) {
            let message = format!("`{}` needs more than an input and an output", item.name.text);
            return fail(span, message, "put the statements that algorithms share in a `fn`");
        }
        let (input_parts, output_parts) =
            (u64::from(collective.input_parts()), u64::from(collective.output_parts()));
        let (given, wanted) = (source.chunks.len(), input_parts * u64::from(chunks));
        if given * output_parts != target.chunks.len() * input_parts {
            let (from, to) =
                (source.chunk_count() / source.unit, target.chunk_count() / target.unit);
            let message = format!("`{}` cannot turn {from} chunks into {to}", item.name.text);
            return fail(
                span,
                message,
                &format!("here its input and output are as {input_parts} to {output_parts}"),
            );
        }
        if given % wanted != 0 {
            return Err(Stop::Subdivide(
                (wanted / num_integer::gcd(given, wanted)).min(u32::MAX.into()),
                span,
            ));
        }

        // Where the collective leaves an output undefined, the caller's value must survive. So such
        // a collective writes to a temporary buffer.
        let defines_all =
            collective.kind().is_some_and(|kind| !matches!(kind, Kind::Reduce | Kind::Gather));
        let staged = (must_stage || !defines_all)
            .then(|| self.add_buffer("result", target.chunks.len(), 1, target.element, span))
            .transpose()?;
        self.group.set_buffers(
            source,
            staged.as_ref().unwrap_or(target),
            chunks,
            (given / wanted) as u32,
        );
        self.run_body(item)?;
        Ok(staged.map(|result| (result, collective)))
    }

    /// Copies the chunks that a called algorithm has defined from its temporary buffer to `target`.
    fn copy_out(
        &mut self,
        result: Region,
        target: Rc<Region>,
        collective: &Collective,
        span: Span,
    ) -> Outcome<()> {
        let (symmetry, free) = (self.symmetry().clone(), self.store.free());
        let is_first = |&member: &u32| {
            symmetry.along(symmetry.split(result.cell(member, 0).rank).shift, free) == Shift::NONE
        };
        let copy = |this: &Self, source: Region, target| {
            let sources = Rc::from([Rc::new(source)]);
            Assignment { sources, target, formula: None, hints: this.hints.clone(), span }
        };
        let mut written = Vec::new();
        for member in (0..target.rank_count()).filter(is_first) {
            let is_written = |&chunk: &u32| self.store.read(result.cell(member, chunk)).is_some();
            let chunks = (0..target.chunk_count()).filter(is_written);
            written.push((
                member,
                chunks.filter(|_| collective.uses_output(Rank(member))).collect_vec(),
            ));
        }
        if written.iter().all(|(_, chunks)| chunks.len() as u64 == target.chunks.len()) {
            let assignment = copy(self, result, target);
            return self.copy_pairs(assignment);
        }
        // A chunk that seems to be unwritten may have a value that depends on the order of a loop.
        if !symmetry.is_trivial() && (!free.is_empty() || self.store.has_ambiguities) {
            return Err(Stop::Asymmetric(span));
        }
        self.simultaneously(|this| {
            written.into_iter().try_for_each(|(member, chunks)| {
                let narrow = |region: &Region| {
                    let chunks: List =
                        chunks.iter().map(|&it| region.chunks.at(it.into())).collect();
                    Region { chunks, ..region.only(member) }
                };
                let assignment = copy(this, narrow(&result), Rc::new(narrow(&target)));
                this.combine(assignment)
            })
        })
    }
}

fn has_root(item: &Item) -> bool {
    matches!(&item.kind, ItemKind::Algorithm { collective, .. }
        if matches!(collective.binding, Binding::Standard(kind) if kind.has_root()))
}
