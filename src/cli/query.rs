//! Describes a call to the selection, as a communicator would describe it.

use hocket::{
    Algorithm, DataType, Engine, Error, Hardware, Kind, Library, Operator, Rank, ReductionOrder,
    Registered, Tuning,
};
use hocket_runtime::{Choice, Query};

use super::flags::{Buffers, Subject};

/// Everything about a call but its collective and its ranks.
pub struct Arguments {
    pub bytes: u64,
    pub data_type: DataType,
    pub operator: Operator,
    pub root: Rank,
    pub buffers: Buffers,
    pub in_place: bool,
    pub invariant: bool,
    pub tuning: Tuning,
}

impl Arguments {
    /// Makes the query for a call of `kind`, or of a user's own collective. `order` is the order of
    /// reductions in the invariant mode.
    pub fn query<'a>(
        &self,
        kind: Option<Kind>,
        hardware: &'a Hardware,
        order: &'a ReductionOrder,
    ) -> Result<Query<'a>, Error> {
        let bytes = self.bytes.checked_next_power_of_two().filter(|&it| it <= 1 << 48);
        let bytes = bytes.ok_or(Error::Usage("a size is at most 256 TiB".into()))?;
        let mut query = Query::new(hardware, kind, self.data_type, bytes);
        let reduces = kind.is_none_or(|kind| kind.reduces() && kind != Kind::Barrier);
        (query.root, query.tuning) = (self.root, self.tuning);
        query.operator = if reduces { self.operator } else { Operator::Sum };
        query.reduction_order = (self.invariant && reduces).then_some(order);
        if self.buffers == Buffers::Registered {
            query.registered = Registered::all_of(kind);
            // In an in-place call, a rank's own part is at a different offset on every rank, so
            // that buffer cannot count as registered.
            let is_part = |own| self.in_place && kind == Some(own);
            query.registered.input &=
                !is_part(Kind::AllGather) && query.operator != Operator::PreMulSum;
            query.registered.output &= !is_part(Kind::ReduceScatter);
        }
        query.in_place = self.in_place || query.registered != Registered::BOTH;
        let could_copy = !reduces && hardware.domains.is_whole() && self.tuning.protocol.is_none();
        if query.tuning.zero_sm == Some(true) && could_copy {
            query.tuning.engine.get_or_insert(Engine::Copy);
        }
        query.max_blocks = query.tuning.budget(hardware)?;
        Ok(query)
    }

    /// Returns how a communicator on `hardware` would run the call, and by which algorithm.
    pub fn choose(
        &self,
        subject: &Subject,
        hardware: &Hardware,
    ) -> Result<(Choice, Algorithm), Error> {
        let order = ReductionOrder::by_nodes(hardware.ranks, &hardware.nodes);
        let mut query = self.query(subject.kind(), hardware, &order)?;
        query.algorithm = subject.algorithm().map(Algorithm::name);
        subject.algorithm().cloned().into_iter().fold(Library::new(), Library::with).choose(&query)
    }
}
