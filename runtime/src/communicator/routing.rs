//! The methods that make a routing. Each launches the routing kernel to fill this rank's part of a
//! table, and then an allgather of that table.

use hocket_plan::abi::{
    CollectiveLaunch, MAX_THREADS, RoutingLaunch, RoutingLayout, RoutingPhase, Work,
};
use hocket_plan::{DataType, Experts, Kind, RowFor};

use super::Communicator;
use crate::calls::{Arguments, Call, Routing, View};
use crate::device::LaunchAttributes;
use crate::error::{Error, Result, usage};
use crate::launcher::launch_kernel;
use crate::plans::PlanId;

/// The launches that share a table among all ranks.
pub(super) struct PreparedTable {
    routing: RoutingLaunch,
    phase: RoutingPhase,
    most_blocks: u32,
    plan: PlanId,
    allgather: CollectiveLaunch,
}

impl Communicator {
    /// The number of i32s that a routing needs.
    pub fn routing_len(&self, experts: Experts) -> Result<usize> {
        Ok(RoutingLayout::new(experts, self.ranks()).map_err(Error::Usage)?.words())
    }

    /// Makes a routing in `memory`, together with the other ranks. `choices` has the i64 numbers of
    /// the experts that each of this rank's tokens has chosen, with -1 for none.
    ///
    /// The choices are read when the call runs. If one of them names no expert, the communicator
    /// fails on all ranks.
    pub fn route<'m>(
        &mut self,
        experts: Experts,
        choices: View,
        memory: View<'m>,
    ) -> Result<Routing<'m>> {
        let _label = self.label("route", "");
        let routing = Routing::in_memory(experts, self.ranks(), memory, false)?;
        let prepared = self.prepare_table(routing, RoutingPhase::Choices, choices)?;
        // SAFETY: the views are still borrowed.
        unsafe { self.start_table(prepared) }.map(|()| routing)
    }

    /// Gives each choice of each of this rank's tokens an f32 weight, together with the other
    /// ranks. Only the routing that is returned applies the weights.
    pub fn weigh<'m>(&mut self, routing: Routing<'m>, weights: View) -> Result<Routing<'m>> {
        let _label = self.label("weigh", "");
        let prepared = self.prepare_table(routing, RoutingPhase::Weights, weights)?;
        // SAFETY: the views are still borrowed.
        unsafe { self.start_table(prepared) }.map(|()| Routing { is_weighted: true, ..routing })
    }

    /// `given` is this rank's choices or weights.
    pub(super) fn prepare_table(
        &mut self,
        routing: Routing,
        phase: RoutingPhase,
        given: View,
    ) -> Result<PreparedTable> {
        let (layout, Experts { choices, capacity, row_for, .. }) =
            (routing.layout(), routing.experts);
        let (name, data_type, table) = match phase {
            RoutingPhase::Weights if row_for == RowFor::Rank => {
                return usage("only a routing with a row for each expert has weights");
            }
            RoutingPhase::Weights => ("weights", DataType::F32, layout.weights.clone()),
            _ => ("choices", DataType::I64, layout.choices.clone()),
        };
        given.check_device(self.resources.device())?;
        routing.check_ranks(self.ranks())?;
        let tokens = given.len() / choices as usize;
        if given.data_type() != data_type || tokens * choices as usize != given.len() {
            return usage(format!("the {name} must be {choices} {data_type}s for each token"));
        }
        if tokens > capacity as usize {
            return usage(format!(
                "rank {} has {name} for {tokens} tokens, but the capacity is {capacity}",
                self.rank()
            ));
        }
        if given.overlaps(routing.memory) {
            return usage(format!("the {name} overlap the routing"));
        }

        let (rank, all) = (self.rank().index(), routing.table(table));
        let part = all.len() / self.ranks() as usize;
        let buffers = [Some(all.part(rank * part..(rank + 1) * part)), Some(all)];
        let (call, mut allgather) = (Call::new(Kind::AllGather), CollectiveLaunch::default());
        let plan = self.prepare(&call, buffers, &Arguments::default(), &mut allgather)?;
        self.resources.routing_kernel()?;

        let work = Work { ranks: self.ranks(), ..self.resources.common_work() };
        let mut launch = CollectiveLaunch { work, ..CollectiveLaunch::default() };
        launch.typed.routing = layout.work(routing.memory.address(), tokens as u32, 0);
        // Peers address each other's rows only if all ranks are in one domain.
        launch.typed.routing.peers *= u32::from(self.hardware().domains.is_whole());
        let routing =
            RoutingLaunch { launch, given: given.address(), phase: 0, rank: self.rank().0 };
        let most_blocks = self.defaults.tuning.budget(self.hardware())?;
        Ok(PreparedTable { routing, phase, most_blocks, plan, allgather })
    }

    /// # Safety
    /// The buffers for which the launches were prepared are alive.
    pub(super) unsafe fn start_table(&mut self, mut prepared: PreparedTable) -> Result<()> {
        let routing = prepared.routing.launch.typed.routing;
        let blocks = (routing.capacity * routing.groups).div_ceil(MAX_THREADS);
        // SAFETY: the caller's promise.
        unsafe {
            self.launch_phase(&prepared, prepared.phase, blocks)?;
            self.start(prepared.plan, &mut prepared.allgather)?;
            if prepared.phase == RoutingPhase::Choices {
                self.launch_phase(&prepared, RoutingPhase::Rows, routing.bins + routing.peers)?;
            }
        }
        self.monitor().check_calls()
    }

    /// # Safety
    /// As for [`Self::start_table`].
    unsafe fn launch_phase(
        &self,
        prepared: &PreparedTable,
        phase: RoutingPhase,
        blocks: u32,
    ) -> Result<()> {
        let mut launch = RoutingLaunch { phase: phase as u32, ..prepared.routing };
        launch.launch.work.blocks = blocks.clamp(1, prepared.most_blocks);
        let kernel = self.resources.routing_kernel()?;
        let attributes =
            LaunchAttributes { threads: MAX_THREADS, cluster: 1, ..Default::default() };
        // SAFETY: the tables and the caller's buffer have the lengths that the parameters imply.
        unsafe { launch_kernel(&self.resources, kernel, &mut launch, attributes, &[]) }
    }
}
