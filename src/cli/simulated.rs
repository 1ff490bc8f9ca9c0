//! The flags that describe a machine to the simulator.

use clap::{Args, ValueEnum};
use hocket::{Error, Hardware, NicReach, Target};
use hocket_engine::selection::refused;
use hocket_plan::Shape;
use hocket_tuner::{SimulatedMachine, assumed_hardware};

use super::flags::Instance;

#[derive(Clone, Copy, Default, ValueEnum)]
enum Processors {
    /// Each rank has an H100. Without a topology, they are linked as in a DGX
    #[default]
    Gpus,
    /// All ranks share one H100, with TCP between nodes
    OneGpu,
    /// Ranks run on the CPU, with TCP between nodes
    Cpu,
}

#[derive(Args, Clone, Default)]
pub struct Simulated {
    /// The number of ranks [default: 4]
    #[arg(long)]
    pub ranks: Option<u32>,
    /// What the ranks run on
    #[arg(long, value_enum, default_value = "gpus", conflicts_with = "topology")]
    on: Processors,
}

impl Simulated {
    /// Says in a few words what is simulated.
    pub fn describe(&self, instance: &Instance, target: &Target) -> String {
        let nodes = target.domains.count();
        let nodes = if nodes > 1 { &format!(" in {nodes} nodes") } else { "" };
        match (&instance.topology, self.on) {
            (Some(topology), _) => topology.name().into(),
            (None, Processors::Gpus) => format!("DGX H100 GPUs{nodes}"),
            (None, Processors::OneGpu) => format!("one shared H100{nodes}"),
            (None, Processors::Cpu) => format!("the CPU{nodes}"),
        }
    }

    /// The machine to simulate. `target` must come from [`Instance::target`] of the same
    /// `instance`.
    pub fn machine(&self, instance: &Instance, target: &Target) -> Result<SimulatedMachine, Error> {
        let (gpus, nic_reach) = match (&instance.topology, self.on) {
            (Some(topology), _) => return Ok(SimulatedMachine::new(topology.clone())),
            (None, Processors::Gpus) => (target.ranks, NicReach::Windows),
            (None, Processors::OneGpu) => (1, NicReach::Scratch),
            (None, Processors::Cpu) => (0, NicReach::OwnBuffers),
        };
        let Target { ranks, nodes, domains, .. } = target.clone();
        let mut hardware = assumed_hardware(Shape { ranks, nodes, domains }, gpus);
        hardware.nic_reach = nic_reach;
        SimulatedMachine::of(hardware).map_err(refused)
    }
}

/// The hardware that a communicator on this machine would report.
pub fn hardware(machine: &SimulatedMachine) -> Hardware {
    let mut hardware = machine.hardware().clone();
    // Ranks in one memory domain use no network. The runtime's set-up reports them in this way too.
    if hardware.domains.is_whole() {
        hardware.nic_reach = NicReach::Scratch;
    }
    hardware
}
