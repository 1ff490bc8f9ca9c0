//! Checks the readers of files. A file must either be refused, or work in every later stage.

use hocket_engine::{Algorithm, Kind, Rank, Target, Topology, Verified};
use hocket_plan::abi::RankProgram;
use hocket_plan::table::Table;
use hocket_plan::{Schedule, verify};
use hocket_tuner::{nccl_table, nccl_tests};

/// The later stages are skipped for more ranks than this, because they would only slow the fuzzer.
const MOST_RANKS: u32 = 16;

pub fn use_schedule(verified: &Verified) {
    let schedule = verified.schedule();
    let stored = Schedule::from_ron(&schedule.to_ron()).expect("a stored schedule is read");
    assert!(stored == *schedule);
    verified.costs();
    _ = verified.reduction_order();
    for rank in (0..schedule.collective.ranks.min(MOST_RANKS)).map(Rank) {
        _ = RankProgram::new(verified, rank);
    }
}

pub fn language(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    // Imports must not read real files, so they may only name files in a folder that does not
    // exist.
    (!text.contains("import") || !text.contains('/')).then_some(())?;
    let format = |text| hocket_dsl::format("fuzzed.coll".as_ref(), text);
    let formatted = format(text).ok()?;
    assert_eq!(format(&formatted).expect("a formatted program parses"), formatted);
    let algorithm = Algorithm::parse("absent/fuzzed.coll", text).ok()?;
    let target = Target::new(4).on_nodes(2).expect("they divide");
    algorithm.compile(&target).ok().map(|verified| use_schedule(&verified))
}

pub fn msccl(input: &[u8]) -> Option<()> {
    let trace = hocket_compiler::msccl::import("fuzzed.xml", input).ok()?.trace;
    let target = Target::new(trace.collective.ranks);
    if target.ranks <= MOST_RANKS {
        let schedule = hocket_compiler::compile(trace, &target);
        use_schedule(&verify(schedule).expect("a file that was judged right compiles"));
    }
    Some(())
}

pub fn topology(input: &[u8]) -> Option<()> {
    let topology = Topology::parse(input).ok()?;
    if topology.ranks() <= MOST_RANKS && topology.links().len() <= 1000 {
        let stored = Topology::parse(topology.to_ron().as_bytes()).expect("its own text is read");
        assert_eq!(stored.to_graphviz(), topology.to_graphviz());
        topology.target();
        for kind in [Kind::AllGather, Kind::AllReduce, Kind::Broadcast] {
            topology.bandwidth_bound(kind, Rank(0));
            topology.latency_bound(kind, Rank(0));
        }
    }
    Some(())
}

pub fn schedule(input: &[u8]) -> Option<()> {
    let schedule = Schedule::from_ron(str::from_utf8(input).ok()?).ok()?;
    verify(schedule).ok().map(|verified| use_schedule(&verified))
}

/// Checks the readers of selection tables, tables for NCCL, nccl-tests' output and records.
pub fn tables(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    let selection = Table::from_ron(text).map(|table| {
        assert_eq!(Table::from_ron(&table.to_ron()).expect("its own text is read"), table);
    });
    let for_nccl = nccl_table::Table::parse(text).map(|table| {
        nccl_table::Table::parse(&table.to_ron()).expect("its own text is read");
    });
    let measured = text.parse::<nccl_tests::Table>().map(drop);
    let recorded = hocket_engine::record::Recorded::from_line(text).map(|call| _ = call.ranks());
    selection.ok().or(for_nccl.ok()).or(measured.ok()).or(recorded.ok())
}
