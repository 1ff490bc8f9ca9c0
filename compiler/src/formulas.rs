//! Gives every task of a typed program its formula, and fuses formulas into the tasks that already
//! hold their data.
//!
//! After this pass, a task that is not a plain copy or reduction does not use the switch.
//! A copy of its own does that for it. Fusing keeps every rounding, so it changes no bit. A typed
//! program has no symmetry, so the pass can take the tasks apart and put them together again.

use std::collections::hash_map::Entry;

use hocket_plan::{
    Area, Collective, Element, Formula, Function, Fused, Image, Layout, MAX_NODES, Node, NodeId,
    OriginId, Place, Primitive,
};
use itertools::{Itertools, chain};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::tasks::{Attributes, LocationId, LocationRef, Multicast, Task, TaskId, Tasks};

/// A source or a destination, with the line that asked for it.
type Operand = (LocationId, OriginId);

/// A task that can still be changed.
struct Draft {
    task: Task,
    attributes: Attributes,
    from: Vec<Operand>,
    to: Vec<Operand>,
    /// The formula has a result for each destination.
    formula: Formula,
    /// The other lines whose work the task does.
    absorbed: Vec<OriginId>,
    /// The task from which the draft was made, if there is one.
    old: Option<TaskId>,
}

impl Draft {
    fn locations(&self) -> impl Iterator<Item = LocationId> {
        self.from.iter().chain(&self.to).map(|operand| operand.0)
    }

    /// Returns the formula without the repetitions at the end of its results.
    fn shortest_formula(&self) -> Formula {
        let mut formula = self.formula.clone();
        while let [.., previous, last] = formula.results[..]
            && previous == last
        {
            formula.results.pop();
        }
        formula
    }
}

struct Drafts<'a> {
    /// The tasks as they were placed. New locations are added to them too.
    old: Tasks,
    collective: &'a Collective,
    pieces: u32,
    /// Each draft comes after those that write its sources.
    all: Vec<Draft>,
}

pub fn assign(old: Tasks, collective: &Collective, pieces: u32) -> Tasks {
    let mut drafts = Drafts { old, collective, pieces, all: Vec::new() };
    drafts.take_apart();
    drafts.fuse();
    drafts.drop_unread();
    for draft in std::mem::take(&mut drafts.all) {
        drafts.add_with_copy(draft);
    }
    drafts.put_together()
}

impl Drafts<'_> {
    fn take_apart(&mut self) {
        let (old, mut elements) = (&self.old, FxHashMap::<LocationId, Element>::default());
        for id in old.by_level() {
            let (attributes, from, to) = (old.attributes(id), old.from(id), old.to(id));
            let mut formula = match (attributes.applies, old.place(from[0])) {
                (Function::Formula(formula), _) => old.moves().formulas[formula.index()].clone(),
                (_, Place { area: area @ Area::Input, chunk, .. }) => {
                    Formula::plain(self.collective.element(area, chunk / self.pieces), from.len())
                }
                _ => Formula::plain(elements[&from[0].of], from.len()),
            };
            formula.results = vec![formula.result(0); to.len()];
            elements.extend(to.iter().map(|location| (location.of, formula.result_element(0))));
            let origin = |at: usize| old.fused(id).map_or(attributes.origin, |it| it.places[at]);
            let operands = |side: &[LocationRef], first: usize| {
                side.iter().zip(first..).map(|(location, at)| (location.of, origin(at))).collect()
            };
            self.all.push(Draft {
                task: old[id],
                attributes,
                from: operands(from, 0),
                to: operands(to, from.len()),
                formula,
                absorbed: old.fused(id).map(|it| it.reductions.clone()).unwrap_or_default(),
                old: Some(id),
            });
        }
    }

    /// See `Schedule::plain_element`.
    fn plain_element(&self, draft: &Draft) -> Option<Element> {
        let is_dense = |location| {
            let Place { area, chunk, .. } = self.old.place(location);
            let signature = self.collective.signature().filter(|_| area.is_callers());
            let located = signature.and_then(|it| it.locate(area, chunk / self.pieces));
            located.is_none_or(|it| it.operand.layout == Layout::Dense)
        };
        draft.shortest_formula().plain_element().filter(|_| draft.locations().all(is_dense))
    }

    /// Whether only a plain task can use a location at its best.
    fn needs_plain_task(&self, location: LocationId) -> bool {
        self.old.pinned.contains_key(&location)
    }

    fn fuse(&mut self) {
        // For each location and rank, the draft that first had the location's data in registers.
        let mut holders = FxHashMap::default();
        for draft in std::mem::take(&mut self.all) {
            let rank = draft.task.rank;
            let hosts = draft.from.iter().filter_map(|it| holders.get(&(it.0, rank)).copied());
            let fused = hosts.unique().find_map(|host| Some((host, self.fused(host, &draft)?)));
            let locations = draft.locations().collect_vec();
            let position = fused.as_ref().map_or(self.all.len(), |it| it.0);
            match fused {
                Some((host, both)) => self.all[host] = both,
                None => self.all.push(draft),
            }
            for location in locations {
                holders.entry((location, rank)).or_insert(position);
            }
        }
    }

    /// Returns one draft that does the work of two, if it would have to wait for nothing more than
    /// the first does.
    fn fused(&self, host: usize, guest: &Draft) -> Option<Draft> {
        let host = &self.all[host];
        let is_free = |it: &Draft| {
            !it.task.is_remote && !it.locations().any(|location| self.needs_plain_task(location))
        };
        let computes = [host, guest].iter().any(|draft| self.plain_element(draft).is_none());
        (computes && is_free(host) && is_free(guest) && host.task.lane == guest.task.lane)
            .then_some(())?;

        let (mut formula, mut from) = (host.formula.clone(), host.from.clone());
        let sources = formula.nodes.iter().positions(|it| matches!(it.0, Primitive::Source(_)));
        let nodes = chain(sources.map(NodeId::at), formula.results.iter().copied());
        let mut held: FxHashMap<LocationId, NodeId> = host.locations().zip(nodes).collect();
        let (mut guest_sources, mut renamed) = (guest.from.iter(), Vec::<NodeId>::new());
        for Node(primitive, operands) in &guest.formula.nodes {
            let operands = operands.iter().map(|operand| renamed[operand.index()]).collect();
            let node = Node(*primitive, operands);
            renamed.push(if let Primitive::Source(_) = primitive {
                let &source @ (location, _) = guest_sources.next().expect("each has a location");
                let Place { area, rank, .. } = self.old.place(location);
                match held.entry(location) {
                    Entry::Occupied(known) => *known.get(),
                    Entry::Vacant(new) if area == Area::Input && rank == host.task.rank => {
                        from.push(source);
                        *new.insert(formula.push(*primitive, &[]))
                    }
                    Entry::Vacant(_) => return None,
                }
            } else {
                let same = formula.nodes.iter().position(|known| *known == node);
                same.map_or_else(|| formula.push(node.0, &node.1), NodeId::at)
            });
        }
        formula.results.extend(guest.formula.results.iter().map(|result| renamed[result.index()]));
        formula.check(usize::MAX, MAX_NODES).ok()?;
        let lines = chain!(&host.absorbed, &guest.absorbed, [&guest.attributes.origin]).copied();
        Some(Draft {
            from,
            to: [&host.to[..], &guest.to].concat(),
            formula,
            absorbed: lines.filter(|&line| line != host.attributes.origin).unique().collect(),
            ..*host
        })
    }

    /// Removes the scratch through which fused tasks would have passed their values.
    fn drop_unread(&mut self) {
        let read: FxHashSet<_> = self.all.iter().flat_map(|it| &it.from).map(|it| it.0).collect();
        for Draft { to, formula, .. } in &mut self.all {
            let is_needed = |(it, _): &(Operand, NodeId)| {
                self.old.area(it.0) == Area::Output || read.contains(&it.0)
            };
            let both = to.iter().copied().zip(formula.results.iter().copied());
            (*to, formula.results) = both.filter(is_needed).unzip();
        }
    }

    /// Adds a draft, with a copy that writes those of its destinations that it cannot use.
    fn add_with_copy(&mut self, mut draft: Draft) {
        if self.plain_element(&draft).is_some() {
            return self.all.push(draft);
        }
        let (task, piece) = (draft.task, draft.attributes.piece);
        // A draft with such destinations has not been fused, and so has only one result.
        let (element, result) = (draft.formula.result_element(0), draft.formula.result(0));
        let (special, others): (Vec<Operand>, Vec<Operand>) =
            draft.to.iter().partition(|it| self.needs_plain_task(it.0));
        if special.is_empty() {
            return self.all.push(draft);
        }
        let staged =
            (self.old.add_location(Area::Scratch, task.rank, 0).of, draft.attributes.origin);
        draft.to = chain(others, [staged]).collect();
        draft.formula.results = vec![result; draft.to.len()];
        let attributes = Attributes { piece, origin: special[0].1, ..Attributes::default() };
        let mut formula = Formula::plain(element, 1);
        formula.results = vec![formula.result(0); special.len()];
        let (from, to, absorbed) = (vec![staged], special, Vec::new());
        self.all
            .extend([draft, Draft { task, attributes, from, to, formula, absorbed, old: None }]);
    }

    fn put_together(self) -> Tasks {
        let old = &self.old;
        let mut new = Tasks::with_capacity(old.rank_count(), old.action().clone(), self.all.len());
        let used: FxHashSet<LocationId> = self.all.iter().flat_map(Draft::locations).collect();
        // The switch takes only whole chunks in the call's type, and only from plain tasks.
        let unfit = self.all.iter().filter(|it| {
            self.collective.is_routed() || self.plain_element(it) != Some(Element::OfCall)
        });
        let pin = |location| old.pinned.get(&location).copied();
        let batch = |it: Image<Multicast>| it.of.batch;
        let unpinned: FxHashSet<_> = (unfit.flat_map(|draft| {
            let is_hub = |side: &&Vec<Operand>| {
                side.iter().any(|it| old.place(it.0).rank != draft.task.rank)
            };
            [&draft.from, &draft.to].into_iter().filter(is_hub).flatten().filter_map(|it| pin(it.0))
        }))
        .map(batch)
        .collect();

        let mut locations = FxHashMap::default();
        for id in old.representatives().flat_map(|rank| old.locations_of(rank)) {
            if used.contains(&id) {
                let Place { area, rank, chunk } = old.place(id);
                let location = new.add_location(area, rank, chunk);
                let pinned = pin(id).filter(|&it| !unpinned.contains(&batch(it)));
                new.pinned.extend(pinned.map(|multicast| (location.of, multicast)));
                locations.insert(id, location);
            }
        }
        let mut tasks = FxHashMap::default();
        for draft in &self.all {
            let [from, to] = [&draft.from, &draft.to]
                .map(|side| side.iter().map(|operand| locations[&operand.0]).collect_vec());
            let writers = from.iter().filter_map(|&location| new.writer(location));
            let level = writers.map(|writer| new[writer.of].level + 1).fold(0, u32::max);
            let applies = new.function_for(draft.shortest_formula());
            let attributes = Attributes { applies, ..draft.attributes };
            let id = new.add(Task { level, ..draft.task }, attributes, &from, &to);
            let places = draft.from.iter().chain(&draft.to).map(|operand| operand.1).collect_vec();
            if !draft.absorbed.is_empty() || places.iter().any(|&it| it != attributes.origin) {
                new.set_fused(id, Fused { places, reductions: draft.absorbed.clone() });
            }
            tasks.extend(draft.old.map(|old| (old, id)));
        }
        let renamed = |puts: &Vec<TaskId>| puts.iter().map(|put| tasks[put]).collect();
        new.messages = old.messages.iter().map(renamed).collect();
        new.packs_messages = old.packs_messages;
        new
    }
}
