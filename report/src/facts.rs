//! What a page says in words, beside what it draws.

use hocket_plan::Rank;
use serde::Serialize;

/// The simulated call that a page shows.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Call {
    /// The call's size, with its unit.
    pub size: String,
    /// The machine, in words.
    pub machine: String,
    /// The time of the whole call, in microseconds.
    pub time_us: f64,
    /// The number of tiles. The timeline shows the first.
    pub tiles: u32,
    /// The number of thread blocks on a rank.
    pub blocks: u32,
    /// What limits the time, and the share of the time that it needs.
    pub bottleneck: (String, f64),
    /// The busiest link, and the share of the time for which it is busy.
    pub busiest_link: Option<(String, f64)>,
}

/// The first wrong output chunk of a wrong program. The page opens with that chunk selected.
#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    /// The rank that has the chunk.
    pub rank: Rank,
    /// The chunk's index in the output.
    pub chunk: u32,
    /// The error, as the command prints it.
    pub message: String,
}
