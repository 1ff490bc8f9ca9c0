//! Builds the dataflow graph from a trace.
//!
//! In the graph that this pass returns, every reduction has its operands on its own rank and in the
//! author's order. Transfers follow the target's links wherever links lead to the destination.
//! Apart from multicasts, a value is transferred to a rank at most once.
//!
//! The pass runs through the trace and keeps track of the value that each write stores.

use hocket_plan::{
    Area, Cell, Direction, FormulaId, Image, Kind, Node, Operation, Partition, Place, Primitive,
    Rank, Read, Target, Trace,
};
use rustc_hash::FxHashMap;

use crate::graph::{Batch, BatchId, Graph, Source, Value, ValueId, ValueRef, ValueRefs};
use crate::routing::Router;

/// The most uses of a value that are searched one by one. A value with more uses gets a map of its
/// transfers.
const MAX_SCANNED_USES: usize = 16;

pub fn build(trace: &Trace, target: &Target) -> Graph {
    let mut builder = Builder {
        trace,
        domains: &target.domains,
        router: target.gaps().map(|wiring| Router::new(wiring, &trace.action)),
        // A chunk that is read may be both a new input and a transfer.
        graph: Graph::with_capacity(trace.action.clone(), trace.lanes.clone(), 2 * trace.size()),
        written: Vec::with_capacity(trace.next_write().index()),
        input_values: vec![Vec::new(); trace.action.representatives(target.ranks).len()],
        terms: Vec::new(),
        transfers_by_rank: FxHashMap::default(),
        network_transfers: Vec::new(),
    };
    for group in trace.groups() {
        let first = ValueId::at(builder.graph.bound());
        group.for_each(|position| builder.evaluate(position));
        builder.form_messages(first);
    }
    builder.mark_outputs();
    builder.graph
}

struct Builder<'a> {
    trace: &'a Trace,
    domains: &'a Partition,
    router: Option<Router<'a>>,
    graph: Graph,
    /// For each write so far, the value that it stores and the position of its operation.
    written: Vec<(ValueId, u32)>,
    /// For each representative, the value of each input chunk that has been read.
    input_values: Vec<Vec<Option<ValueId>>>,
    /// For each value, how many input chunks were reduced into it.
    terms: Vec<u32>,
    /// For each value that has many uses, its transfers by destination rank.
    transfers_by_rank: FxHashMap<ValueId, FxHashMap<Rank, ValueId>>,
    /// The transfers between domains that the current group of operations has added.
    network_transfers: Vec<ValueId>,
}

impl Builder<'_> {
    fn evaluate(&mut self, position: usize) {
        let (operation, sources, destinations) = self.trace.operation(position);
        let Some(first) = destinations.first() else { return };
        let on = operation.hints.on;
        let result = match (sources, operation.formula) {
            ([only], Some(formula)) if on.is_none() && self.widens(formula) == Some(true) => {
                for &Cell { rank, .. } in destinations {
                    let value = self.compute(formula, &[*only], rank, operation);
                    self.written.push((value.of, position as u32));
                }
                return;
            }
            (_, Some(formula)) => {
                let sender = self.widens(formula).map(|_| sources[0].cell.rank);
                self.compute(formula, sources, on.or(sender).unwrap_or(first.rank), operation)
            }
            ([only], None) => {
                let value = self.read(only, operation);
                on.map_or(value, |on| self.route(value, on, Some(Direction::Pull), operation))
            }
            (_, None) => self.reduce(sources, on.unwrap_or(first.rank), operation),
        };

        // For a reduction, `on` has only chosen the rank that reduces. For a copy, `on` also asks
        // that rank to do the work, so it pulls the source and pushes to the destinations.
        let direction = on
            .filter(|_| sources.len() == 1 && operation.formula.is_none())
            .map(|_| Direction::Push);
        let multicast = self.multicast(self.graph.rank(result), destinations.iter(), operation);
        for &Cell { rank, .. } in destinations {
            let value = match multicast {
                Some(batch) => {
                    self.add_multicast_transfer(result, rank, Direction::Push, batch, operation)
                }
                None => self.route(result, rank, direction, operation),
            };
            self.written.push((value.of, position as u32));
        }
    }

    /// Returns the image on `rank` of a value of that rank's representative.
    fn on_rank(&self, value: ValueId, rank: Rank) -> ValueRef {
        Image { of: value, shift: self.trace.action.split(rank).shift }
    }

    fn read(&mut self, &Read { cell, write }: &Read, operation: &Operation) -> ValueRef {
        let (Cell { buffer, rank, chunk }, Trace { action, collective, pieces, .. }) =
            (cell, self.trace);
        if buffer != Trace::INPUT {
            return self.on_rank(self.written[write.index()].0, rank);
        }
        let Image { of: own, shift } = action.split_place(Place { area: Area::Input, rank, chunk });
        let row = &mut self.input_values[action.position(rank)];
        row.resize((collective.input_parts() * pieces) as usize, None);
        if let Some(of) = row[own.chunk as usize] {
            return Image { of, shift };
        }
        let value = self.add(rank, Source::Input(chunk), &[], operation);
        self.input_values[action.position(rank)][own.chunk as usize] = Some(value.of);
        value
    }

    fn reduce(&mut self, sources: &[Read], rank: Rank, operation: &Operation) -> ValueRef {
        let multicast = self.multicast(rank, sources.iter().map(|it| &it.cell), operation);
        let mut operands = ValueRefs::new();
        for source in sources {
            let value = self.read(source, operation);
            operands.push(match multicast {
                Some(batch) => {
                    self.add_multicast_transfer(value, rank, Direction::Pull, batch, operation)
                }
                None => self.route(value, rank, None, operation),
            });
        }
        let (collective, keeps_order) = (&self.trace.collective, operation.keeps_order);
        let completes = self.terms_of(&operands) == collective.ranks
            && collective.kind().is_some_and(Kind::reduces);
        self.add(rank, Source::Reduce { completes, keeps_order }, &operands, operation)
    }

    /// If a formula only changes the type of its source, returns whether the new type is the wider.
    /// The narrower type is the one that travels.
    fn widens(&self, formula: FormulaId) -> Option<bool> {
        match self.trace.formulas[formula.index()].nodes[..] {
            [Node(Primitive::Source(from), _), Node(Primitive::Round(to), _)] => {
                Some(to.precision() > from.precision())
            }
            _ => None,
        }
    }

    fn compute(
        &mut self,
        formula: FormulaId,
        sources: &[Read],
        rank: Rank,
        operation: &Operation,
    ) -> ValueRef {
        let mut operands = ValueRefs::new();
        for source in sources {
            let value = self.read(source, operation);
            operands.push(self.route(value, rank, None, operation));
        }
        self.add(rank, Source::Formula(formula), &operands, operation)
    }

    /// Starts a multicast if the author asked for one, and `cells` has one cell on every rank of
    /// the domain of `rank`.
    fn multicast<'c>(
        &mut self,
        rank: Rank,
        cells: impl ExactSizeIterator<Item = &'c Cell>,
        operation: &Operation,
    ) -> Option<BatchId> {
        let (ranks, members) = (self.trace.collective.ranks, cells.len() as u32);
        let is_wanted = operation.hints.via_nvls && members > 1 && self.router.is_none();
        (is_wanted && self.domains.is_set(rank, ranks, cells.map(|cell| cell.rank)))
            .then(|| self.graph.add_batch(Batch::Multicast { members }))
    }

    fn add_multicast_transfer(
        &mut self,
        value: ValueRef,
        rank: Rank,
        direction: Direction,
        multicast: BatchId,
        operation: &Operation,
    ) -> ValueRef {
        let source = Source::Transfer { direction: Some(direction), batch: Some(multicast) };
        self.add(rank, source, &[value], operation)
    }

    /// Transfers `value` to `rank`, and returns the value there. Other ranks forward it if there is
    /// no direct link.
    fn route(
        &mut self,
        mut value: ValueRef,
        rank: Rank,
        direction: Option<Direction>,
        operation: &Operation,
    ) -> ValueRef {
        while let owner = self.graph.rank(value)
            && owner != rank
        {
            let next = match &mut self.router {
                Some(router) if !router.links(owner, rank) => {
                    let graph = &self.graph;
                    let users = || graph.uses(value).take(MAX_SCANNED_USES);
                    router.next(owner, rank, |other| users().any(|user| graph.rank(user) == other))
                }
                _ => rank,
            };
            value = self.send(value, next, direction, operation);
        }
        value
    }

    /// Transfers `value` over one link. An earlier transfer to `rank` is reused if there is one.
    fn send(
        &mut self,
        value: ValueRef,
        rank: Rank,
        direction: Option<Direction>,
        operation: &Operation,
    ) -> ValueRef {
        if let Some(known) = self.find_transfer(value, rank) {
            return known;
        }
        let owner = self.graph.rank(value);
        if let Some(router) = &mut self.router {
            router.add_load(owner, rank);
        }
        let source = Source::Transfer { direction, batch: None };
        let transfer = self.add(rank, source, &[value], operation);
        if let Some(index) = self.transfers_by_rank.get_mut(&value.of) {
            let action = &self.trace.action;
            index.insert(action.rank(rank, action.inverse(value.shift)), transfer.of);
        }
        if self.domains.separates(owner, rank) {
            self.network_transfers.push(transfer.of);
        }
        transfer
    }

    fn find_transfer(&mut self, value: ValueRef, rank: Rank) -> Option<ValueRef> {
        let (graph, action) = (&self.graph, &self.trace.action);
        let seen_from_owner = || action.rank(rank, action.inverse(value.shift));
        if let Some(index) = self.transfers_by_rank.get(&value.of) {
            return index.get(&seen_from_owner()).map(|&it| self.on_rank(it, rank));
        }
        let is_transfer = |id: ValueId| !graph[id].is_computed() && graph.multicast(id).is_none();
        let transfers = || graph.uses(value.of).filter(|user| is_transfer(user.of));
        if graph.uses(value.of).nth(MAX_SCANNED_USES).is_some() {
            let index = transfers().map(|transfer| (graph.rank(transfer), transfer.of)).collect();
            self.transfers_by_rank.insert(value.of, index);
        }
        let found = transfers().find(|&transfer| graph.rank(transfer) == seen_from_owner());
        found.map(|transfer| action.shifted(transfer, value.shift))
    }

    fn terms_of(&self, operands: &[ValueRef]) -> u32 {
        let counts = operands.iter().map(|operand| self.terms[operand.of.index()]);
        counts.reduce(u32::saturating_add).unwrap_or(1)
    }

    fn add(
        &mut self,
        rank: Rank,
        source: Source,
        operands: &[ValueRef],
        at: &Operation,
    ) -> ValueRef {
        self.terms.push(self.terms_of(operands));
        let piece = match source {
            Source::Input(chunk) => chunk % self.trace.pieces,
            _ => self.graph.piece(operands[0]),
        };
        // The line that first read an input may only have given it another name.
        for operand in operands {
            let is_input = matches!(self.graph[operand.of].source, Source::Input(_));
            if is_input && self.graph.uses(operand.of).next().is_none() {
                self.graph[operand.of].origin = at.origin;
            }
        }
        let (lane, origin, outputs) = (at.hints.lane, at.origin, Default::default());
        self.graph.add(Value { rank, source, lane, origin, piece, outputs }, operands)
    }

    /// Joins the current group's transfers between domains into messages, with one message for each
    /// pair of ranks and each lane. `first` is the first value that the group added.
    fn form_messages(&mut self, first: ValueId) {
        if self.network_transfers.len() < 2 {
            return self.network_transfers.clear();
        }
        // A transfer cannot share a message with a transfer that it depends on. So transfers share
        // a message only if the same number of this group's transfers leads up to them.
        let (graph, mut hops) = (&self.graph, Vec::<u32>::new());
        for value in (first.index()..graph.bound()).map(ValueId::at) {
            let new =
                graph.operands(value).filter_map(|it| it.of.index().checked_sub(first.index()));
            let is_transfer = matches!(graph[value].source, Source::Transfer { .. });
            hops.push(new.map(|at| hops[at]).fold(0, u32::max) + u32::from(is_transfer));
        }
        let key = |transfer: ValueId| {
            let (from, to) = (graph.rank(graph.first_operand(transfer)), &graph[transfer]);
            (from, to.rank, to.lane, hops[transfer.index() - first.index()])
        };
        let mut network_transfers: Vec<_> =
            self.network_transfers.drain(..).map(|id| (key(id), id)).collect();
        network_transfers.sort_unstable();
        for message in
            network_transfers.chunk_by(|a, b| a.0 == b.0).filter(|message| message.len() > 1)
        {
            let id = self.graph.add_batch(Batch::Message);
            for &(_, transfer) in message {
                if let Source::Transfer { batch, .. } = &mut self.graph[transfer].source {
                    *batch = Some(id);
                }
            }
        }
    }

    /// Marks the values that the output chunks hold at the end. A chunk that the collective leaves
    /// undefined is not marked, because the author only used it as working space.
    fn mark_outputs(&mut self) {
        let Trace { collective, pieces, action, results, .. } = self.trace;
        for &Read { cell: Cell { rank, chunk, .. }, write } in results.iter().rev() {
            if collective.required(rank, chunk / pieces).is_empty() {
                continue;
            }
            let (value, position) = self.written[write.index()];
            let (operation, ..) = self.trace.operation(position as usize);
            self.graph.add_output(value, chunk, operation.origin);
            if let Source::Input(_) = self.graph[value].source {
                let back = action.inverse(action.split(self.trace.written(write).rank).shift);
                self.graph[value].lane = self.graph.shift_lane(operation.hints.lane, back);
            }
        }
    }
}
