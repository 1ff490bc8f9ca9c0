//! Tells a virtual machine which lines of an algorithm a kernel's table comes from.

use hocket_plan::Rank;
use hocket_plan::abi::RankProgram;
use hocket_virtual_protocol::{Call, Caller, Connection, Request};

/// Does nothing unless this process runs on a virtual machine.
pub fn send_source_map(rank: Rank, program: &RankProgram) {
    let Ok(connection) = Connection::open() else { return };
    let line = |entry| program.blame(entry).1;
    let request = Request::SourceMap {
        table: bytemuck::cast_slice(&program.table).to_vec(),
        rank: rank.0,
        lines: (0..program.table.len()).map(line).collect(),
    };
    // Without the map, the machine's reports only lack the lines.
    connection.call(&Call { caller: Caller::of_process(), request }).ok();
}
