//! The layout of the *workspace*, which is the memory that each rank of a communicator keeps
//! between calls. The layout is the same for every schedule, so that any call can follow any other.
//!
//! ```text
//! | poison | blocks | progress | posts 0 | posts 1 | counters | flags | signals | 2 halves |
//! a half: | packets | lines | scratch |
//! ```
//!
//! A *row* has a word for each rank. In its word of the progress row, a peer says which call it has
//! started. In a row of *posts*, it gives the fingerprint of that call. The two *halves* hold the
//! scratch.
//!
//! Data from the network goes to a second workspace, which the network can access. That workspace
//! has the same rows, but its halves hold only [`Area::Network`].
//!
//! Call `k` uses row `k % 2` of the posts and half `k % 2`. A rank writes to those on a peer only
//! when that peer's progress word shows that the peer has started call `k - 1`, and so has finished
//! call `k - 2`.

use super::BlockState;
use crate::{Area, MAX_LANES};

const LINE: u64 = 128;

/// The sizes that determine the layout of a workspace, which is the memory that a rank keeps
/// between calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workspace {
    /// The number of ranks in the communicator.
    pub ranks: u32,
    /// The most blocks in a launch.
    pub blocks: u32,
    /// The number of one-sided signals between two ranks.
    pub signals: u32,
    /// The bytes of each of [`Area::STAGING`] in one half, each a multiple of 128.
    pub staging: [u64; 4],
}

impl Workspace {
    /// The [`staging`](Self::staging) of a rank on a GPU.
    pub const GPU_STAGING: [u64; 4] = [16 << 20, 2 << 20, 6 << 20, 16 << 20];
    /// The [`staging`](Self::staging) of a rank on the CPU.
    pub const CPU_STAGING: [u64; 4] = [8 << 20, 256 << 10, 0, 4 << 20];

    /// The offset of the word that a thread sets to claim the right to report a failure. Once it is
    /// set, the rank's queued calls do nothing.
    pub const CLAIM: u64 = 0;
    /// The offset of the word in which a peer that has failed writes its rank plus one.
    pub const POISON: u64 = 8;
    /// The offset of the word in which a rank on the CPU says that it is asleep.
    pub const DOORBELL: u64 = 16;
    /// The offset of the row of progress words. The upper bits of a rank's word are the number of
    /// the last call that the rank has started. The lower bits are the top bits of the rank's
    /// [`BlockState::history`], including that call.
    pub const PROGRESS: u64 = Self::ENDED_TILES + MAX_LANES as u64 * 8;
    /// The offset of a word for each block, which holds the clock at the end of the block's latest
    /// tile. Only [ordered](super::Work::is_ordered) calls and device functions write it.
    pub const ENDED_TILES: u64 = Self::STATES + MAX_LANES as u64 * size_of::<BlockState>() as u64;
    /// The offset of the array with each block's [`BlockState`].
    pub const STATES: u64 = LINE;

    /// How many bits of a progress word are taken from the history.
    pub const HISTORY_BITS: u64 = 18;

    /// The number of clock ticks between two clearings of the packets and lines.
    ///
    /// The values of flags repeat after 2^31 ticks. Each half is cleared whenever the clock passes
    /// a multiple of this constant, and no call that uses flags lasts longer than it. An old flag
    /// is therefore never mistaken for a new one.
    pub const ERA_TICKS: u64 = 1 << 29;

    /// The bytes of a row with a word for each rank.
    pub fn row_bytes(&self) -> u64 {
        (u64::from(self.ranks) * 8).next_multiple_of(LINE)
    }

    /// The number of rows of flags that calls on the copy engines use for their barriers.
    pub const FLAG_ROWS: u64 = 4;

    /// Returns the offset of a row of the copy engines' flags. These rows come after the progress
    /// row, the two rows of posts, and a row of counters for each block.
    pub fn flags(&self, row: u64) -> u64 {
        Self::PROGRESS + (3 + u64::from(self.blocks) + row) * self.row_bytes()
    }

    /// Returns the offsets of the three rows of a one-sided signal. The first counts the signals
    /// from each rank. In the other two, the [signal kernel](super::SignalLaunch) counts those that
    /// it has sent to each rank, and those that it has waited for.
    pub fn signal_rows(&self, index: u32) -> [u64; 3] {
        [0, 1, 2].map(|row| self.flags(Self::FLAG_ROWS + 3 * u64::from(index) + row))
    }

    /// Returns the offset of the first of the two halves that hold the scratch.
    pub fn halves(&self) -> u64 {
        self.signal_rows(self.signals)[0]
    }

    /// The bytes of one half.
    pub fn half_bytes(&self) -> u64 {
        self.flagged_bytes() + self.area_bytes(Area::Scratch)
    }

    /// The bytes of `area` in one half.
    pub fn area_bytes(&self, area: Area) -> u64 {
        area.staging_index().map_or(0, |index| self.staging[index])
    }

    /// Returns the offset of `area` in the workspace, for calls that use the first half.
    pub fn area_offset(&self, area: Area) -> u64 {
        self.halves()
            + match area {
                Area::Packets | Area::Network => 0,
                Area::Lines => self.area_bytes(Area::Packets),
                _ => self.flagged_bytes(),
            }
    }

    /// The bytes at the start of a half that hold packets and lines.
    pub fn flagged_bytes(&self) -> u64 {
        self.area_bytes(Area::Packets) + self.area_bytes(Area::Lines)
    }

    /// The bytes of the network's workspace.
    pub fn network_bytes(&self) -> u64 {
        self.halves() + 2 * self.area_bytes(Area::Network)
    }

    /// The total bytes of the workspace, without the network's workspace.
    pub fn bytes(&self) -> u64 {
        self.halves() + 2 * self.half_bytes()
    }
}
