//! The data that is embedded in the page, and that `page/schedule.js` reads.
//!
//! Each table is a struct of columns. A column named `first_*` links two tables, and has one more
//! number than its own table has rows. For example, lane `i` owns the steps from `first_step[i]` up
//! to, but not including, `first_step[i + 1]`.

use hocket_plan::{Area, Definition, Links, Move, Origin, Rank, Schedule};
use itertools::Itertools;
use serde::Serialize;
use strum::VariantArray;

use crate::column::Column;
use crate::steps::Steps;
use crate::timing::Timing;
use crate::{Call, Fault, SourceFile, dataflow};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Data<'a> {
    name: &'a str,
    collective: String,
    root: Option<Rank>,
    /// The domain of each rank.
    domains: Vec<u32>,
    /// The linked pairs of ranks, or `None` if every pair is linked.
    links: Option<&'a [(Rank, Rank)]>,
    areas: Vec<AreaInfo>,
    sources: &'a [SourceFile<'a>],
    origins: &'a [Origin],
    call: &'a Call,
    fault: Option<&'a Fault>,
    /// The steps in the order of their start times. Each comes after the steps that it depends on.
    order: Column,
    critical_path: Column,
    /// For each access, the write whose value it reads, or -1 if there is none.
    writers: Column,
    /// The accesses that write the final value of each output chunk.
    results: Column,
    #[serde(flatten)]
    tables: Tables,
}

#[derive(Serialize)]
struct AreaInfo {
    name: String,
    chunks: u64,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Tables {
    lanes: LaneTable,
    steps: StepTable,
    /// For each wait, the step that is waited for.
    waits: Column,
    /// For each signal, the rank that receives it.
    signals: Column,
    moves: MoveTable,
    /// For each move that does the work of several lines, the lines other than its own.
    other_origins: Column,
    accesses: AccessTable,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct LaneTable {
    rank: Column,
    id: Column,
    first_step: Column,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct StepTable {
    start: Column,
    end: Column,
    first_wait: Column,
    first_signal: Column,
    first_move: Column,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct MoveTable {
    origin: Column,
    first_other_origin: Column,
    is_multicast: Column,
    has_formula: Column,
    /// The number of the move's accesses that are reads. The reads come before the writes.
    reads: Column,
    first_access: Column,
}

#[derive(Default, Serialize)]
struct AccessTable {
    area: Column,
    rank: Column,
    chunk: Column,
    /// The line that asked for the access.
    origin: Column,
}

impl<'a> Data<'a> {
    pub fn new(
        steps: &Steps<'a>,
        timing: &Timing,
        (call, fault): (&'a Call, Option<&'a Fault>),
        sources: &'a [SourceFile<'a>],
    ) -> Self {
        let schedule = steps.schedule;
        let ranks = (0..schedule.collective.ranks).map(Rank);
        let area =
            |&area: &Area| AreaInfo { name: area.to_string(), chunks: schedule.chunks(area) };
        let mut order = steps.order.clone();
        order.sort_by_key(|step| timing.spans[step.index()].start);
        let flow = dataflow::trace(steps);
        Self {
            name: &schedule.name,
            collective: schedule.collective.name(),
            root: match schedule.collective.definition {
                Definition::Standard { kind, root } if kind.has_root() => Some(root),
                _ => None,
            },
            domains: ranks.map(|rank| schedule.domains.set_of(rank)).collect(),
            links: match &schedule.links {
                Links::All => None,
                Links::Only(pairs) | Links::InDomains(pairs) => Some(pairs),
            },
            areas: Area::VARIANTS.iter().map(area).collect(),
            sources,
            origins: &schedule.origins,
            call,
            fault,
            order: order.iter().map(|step| step.index()).collect(),
            critical_path: timing.critical_path(steps).iter().map(|step| step.index()).collect(),
            writers: flow.writer.iter().map(|by| by.map_or(-1, |by| i64::from(by.0))).collect(),
            results: flow.results.iter().map(|access| access.0).collect(),
            tables: Tables::new(steps, timing),
        }
    }
}

impl LaneTable {
    fn new(schedule: &Schedule) -> Self {
        let (mut table, mut steps) = (Self::default(), 0);
        table.first_step.push(0);
        for (rank, id, lane) in schedule.lanes() {
            steps += lane.steps.len();
            table.rank.push(rank.0);
            table.id.push(id.0);
            table.first_step.push(steps);
        }
        table
    }
}

impl Tables {
    fn new(steps: &Steps, timing: &Timing) -> Self {
        let mut tables = Self { lanes: LaneTable::new(steps.schedule), ..Self::default() };
        tables.mark_step();
        tables.moves.first_access.push(0);
        tables.moves.first_other_origin.push(0);
        for (node, span) in steps.nodes.iter().zip(&timing.spans) {
            tables.steps.start.push(span.start);
            tables.steps.end.push(span.end);
            node.awaited.iter().for_each(|step| tables.waits.push(step.index()));
            node.step.signals.iter().for_each(|signal| tables.signals.push(signal.to.0));
            for one in &node.step.moves {
                let formula = steps.schedule.formula_of(one);
                tables.add_move(one, formula.is_some_and(|it| it.plain_element().is_none()));
            }
            tables.mark_step();
        }
        tables
    }

    /// Records where the current step's waits, signals and moves end and the next step's begin.
    fn mark_step(&mut self) {
        self.steps.first_wait.push(self.waits.len());
        self.steps.first_signal.push(self.signals.len());
        self.steps.first_move.push(self.moves.origin.len());
    }

    fn add_move(&mut self, one: &Move, has_formula: bool) {
        for place in one.from.iter().chain(&one.to) {
            self.accesses.area.push(place.area as u8);
            self.accesses.rank.push(place.rank.0);
            self.accesses.chunk.push(place.chunk);
        }
        let sources = (0..one.from.len()).map(|position| one.origin_of_source(position));
        let destinations = (0..one.to.len()).map(|position| one.origin_of_destination(position));
        sources.chain(destinations).for_each(|origin| self.accesses.origin.push(origin.0));
        self.moves.origin.push(one.origin.0);
        one.origins().unique().skip(1).for_each(|origin| self.other_origins.push(origin.0));
        self.moves.first_other_origin.push(self.other_origins.len());
        self.moves.is_multicast.push(one.multicast.from || one.multicast.to);
        self.moves.has_formula.push(has_formula);
        self.moves.reads.push(one.from.len());
        self.moves.first_access.push(self.accesses.area.len());
    }
}
