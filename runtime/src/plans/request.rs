//! What a communicator asks its plan cache for.

use hocket_plan::{DataType, Protocol};

use crate::calls::{Arguments, Call, Defaults, View};
use crate::tuning::Tuning;

/// A call with its buffers, and the defaults of the communicator that it is made on.
#[derive(Clone, Copy)]
pub struct Request<'a, 'v> {
    pub call: &'a Call<'a>,
    /// The input and the output.
    pub buffers: [Option<View<'v>>; 2],
    pub arguments: &'a Arguments<'a>,
    pub defaults: &'a Defaults,
    /// This takes the place of the buffers in an uneven call.
    pub uneven: Option<Capacity>,
}

/// What all ranks know about the parts of an uneven call.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub data_type: DataType,
    /// The most bytes in a part, if that is known.
    pub part_bytes: Option<u64>,
}

impl Capacity {
    /// The size of a rank's buffer, for choosing the plan of a call whose capacity is not known.
    pub const ASSUMED_BYTES: u64 = 16 << 20;

    /// Only a block's threads can follow counts, and flags serve only a limited number of tiles.
    pub(super) fn restrict(self, tuning: Tuning) -> Tuning {
        let protocol = self.part_bytes.map_or(Some(Protocol::Bulk), |_| tuning.protocol);
        Tuning { engine: None, zero_sm: None, protocol, ..tuning }
    }
}
