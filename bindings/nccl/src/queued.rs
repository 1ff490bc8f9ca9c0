//! The calls that are queued on a stream, after their arguments have been checked.

use hocket_engine::{Call, DataType, Kind, Operator, Rank, Tuning, View};
use hocket_runtime::Factor;
use hocket_runtime::interop::Signal;

use crate::bytes::Bytes;
use crate::memory::Memory;
use crate::windows::WindowId;

pub enum Queued {
    Collective(Collective),
    Send(Bytes, DataType, Rank),
    Receive(Bytes, DataType, Rank),
    /// Sends a signal. If there is a put, the put goes first. It consists of the source,
    /// the destination window, and the offset in that window.
    Signal(Option<(Bytes, WindowId, u64)>, Signal),
    /// Waits until a signal has come so many more times.
    Wait(u32, Signal),
}

pub struct Collective {
    pub kind: Kind,
    /// The input and the output, if the rank uses them.
    pub buffers: [Option<Bytes>; 2],
    pub data_type: DataType,
    pub operator: Operator,
    pub factor: Option<Factor>,
    pub root: Rank,
    pub tuning: Tuning,
    /// Whether the call may use symmetric windows. If this is false, the buffers may be at
    /// different offsets in a window on different ranks, or in a window on only some ranks.
    pub uses_windows: bool,
    pub algorithm: Option<String>,
    /// Whether it is an error if `algorithm` cannot run the call.
    pub is_forced: bool,
    pub tag: String,
    /// The `cudaEvent_t` that the call's config gives as `launchCompletionEvent`.
    pub launched: Option<usize>,
}

impl Collective {
    /// The `count` that the program has given.
    pub fn count(&self, ranks: u32) -> usize {
        self.part_bytes(ranks) as usize / self.data_type.bytes()
    }

    /// The bytes of the call's `count` elements.
    pub fn part_bytes(&self, ranks: u32) -> u64 {
        let collective = hocket_plan::Collective::standard(self.kind, ranks, self.root);
        let parts = [collective.input_parts(), collective.output_parts()];
        let part = |side: usize| Some(self.buffers[side]?.len / u64::from(parts[side]));
        part(0).or(part(1)).unwrap_or(0)
    }

    /// The tag in the call's config, or zero.
    pub fn user_tag(&self) -> u64 {
        self.tag.parse().unwrap_or(0)
    }

    /// The views of the collective's input and output.
    pub fn operands<'m>(&self, memory: &'m Memory) -> [Option<View<'m>>; 2] {
        match self.uses_windows {
            true => memory.operands(self.buffers, self.data_type),
            false => self.buffers.map(|bytes| Some(memory.plain(bytes?, self.data_type))),
        }
    }

    pub fn call(&self) -> Call<'_> {
        let call = Call::new(self.kind).operator(self.operator).root(self.root);
        let call = self.factor.map_or(call, |factor| call.premultiplied_by(factor));
        let call = match self.algorithm.as_deref() {
            Some(name) if self.is_forced => call.by(name),
            Some(name) => call.preferably_by(name),
            None => call,
        };
        call.tuning(self.tuning).tag(&self.tag)
    }
}
