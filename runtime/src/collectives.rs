//! The standard collectives by name. Each is [`Communicator::run`] with its [`Call`].

use hocket_plan::{Kind, Operator, Rank};

use crate::error::Result;
use crate::{Call, Communicator, View};

impl Communicator {
    /// Every rank gets the reduction of all inputs.
    pub fn allreduce(&mut self, input: View, output: View, operator: Operator) -> Result<()> {
        self.run(&Call::new(Kind::AllReduce).operator(operator), Some(input), Some(output))
    }

    /// Every rank gets all inputs, in rank order.
    pub fn allgather(&mut self, input: View, output: View) -> Result<()> {
        self.run(&Call::new(Kind::AllGather), Some(input), Some(output))
    }

    /// Rank `r` gets the reduction of part `r` of all inputs.
    pub fn reduce_scatter(&mut self, input: View, output: View, operator: Operator) -> Result<()> {
        self.run(&Call::new(Kind::ReduceScatter).operator(operator), Some(input), Some(output))
    }

    /// Rank `r` gets part `r` of all inputs, in rank order.
    pub fn alltoall(&mut self, input: View, output: View) -> Result<()> {
        self.run(&Call::new(Kind::AllToAll), Some(input), Some(output))
    }

    /// Every rank gets the root's input.
    pub fn broadcast(&mut self, input: Option<View>, output: View, root: Rank) -> Result<()> {
        self.run(&Call::new(Kind::Broadcast).root(root), input, Some(output))
    }

    /// The root gets the reduction of all inputs.
    pub fn reduce(
        &mut self,
        input: View,
        output: Option<View>,
        operator: Operator,
        root: Rank,
    ) -> Result<()> {
        self.run(&Call::new(Kind::Reduce).operator(operator).root(root), Some(input), output)
    }

    /// The root gets all inputs, in rank order.
    pub fn gather(&mut self, input: View, output: Option<View>, root: Rank) -> Result<()> {
        self.run(&Call::new(Kind::Gather).root(root), Some(input), output)
    }

    /// Rank `r` gets part `r` of the root's input.
    pub fn scatter(&mut self, input: Option<View>, output: View, root: Rank) -> Result<()> {
        self.run(&Call::new(Kind::Scatter).root(root), input, Some(output))
    }

    /// No rank's later calls begin until every rank has reached this one.
    pub fn barrier(&mut self) -> Result<()> {
        let token = self.token.take().expect("it is only out during a barrier");
        let outcome = self.run(&Call::new(Kind::Barrier), Some(token.view()), Some(token.view()));
        self.token = Some(token);
        outcome
    }
}
