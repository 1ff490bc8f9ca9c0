//! Flags that several subcommands take.

use std::str::FromStr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use clap::Args;
use clap::builder::{ArgPredicate, PossibleValuesParser, TypedValueParser};
use hocket::{
    Algorithm, Backend, Config, DataType, Engine, Error, Kind, Operator, Rank, RowFor, Target,
    Transport, Tuning,
};
use hocket_engine::registry;
use hocket_engine::trial::Trial;
use hocket_plan::Definition;
use hocket_topology::Topology;
use strum::{Display, EnumString, VariantNames};

const DEFAULT_RANKS: u32 = 4;

/// Parses an enum from the name of a variant. Clap lists the names in its help and its errors.
pub fn named<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse())
}

/// Parses a size in bytes. `K`, `M` and `G` are powers of two, as in nccl-tests.
pub fn size(text: &str) -> Result<u64, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text)
}

pub fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.trim().into(), value.trim().into()))
}

/// Loads an algorithm, and sets its parameters to the values given with `--set`.
pub fn load(name: &str, settings: &[(String, String)]) -> Result<Algorithm, Error> {
    settings.iter().try_fold(registry::load(name)?, |it, (name, value)| it.set(name, value))
}

pub fn topology(text: &str) -> Result<Arc<Topology>, Error> {
    hocket::load_topology(text).map(Arc::new)
}

/// The value of `HOCKET_TOPOLOGY`, which is the default of `--topology`. A default can be
/// overridden by `--nodes`, whereas a value from clap's own `env` option would conflict with that
/// flag.
fn topology_of_environment() -> Option<&'static str> {
    static VALUE: LazyLock<Option<String>> =
        LazyLock::new(|| std::env::var("HOCKET_TOPOLOGY").ok());
    VALUE.as_deref().filter(|value| !value.is_empty())
}

pub fn seconds(text: &str) -> Result<Duration, Box<dyn std::error::Error + Send + Sync>> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Buffers {
    Plain,
    Registered,
}

/// The flags that `bench` and `tune` share. Every combination of the listed values is timed.
#[derive(Args)]
pub struct Sweep {
    /// Numbers of ranks [default: 4]
    #[arg(long, value_delimiter = ',')]
    pub ranks: Vec<u32>,
    /// Types of elements
    #[arg(long = "dtype", default_value = "f32")]
    #[arg(value_delimiter = ',', value_parser = named::<DataType>())]
    pub data_types: Vec<DataType>,
    /// Kinds of buffer. Peers can address registered buffers directly
    #[arg(long, default_value = "plain", value_delimiter = ',', value_parser = named::<Buffers>())]
    pub buffers: Vec<Buffers>,
    /// Reduce every element in the same order, whatever the size of the call
    #[arg(long)]
    pub invariant: bool,
    /// Issue calls one by one, not as a CUDA graph
    #[arg(long)]
    pub no_graph: bool,
}

/// What the user has named.
pub enum Subject {
    Algorithm(Algorithm),
    /// A standard collective, which stands for the algorithm that Hocket chooses for it.
    Collective(Kind),
}

impl Subject {
    pub fn algorithm(&self) -> Option<&Algorithm> {
        match self {
            Self::Algorithm(algorithm) => Some(algorithm),
            Self::Collective(_) => None,
        }
    }

    pub fn kind(&self) -> Option<Kind> {
        match self {
            Self::Algorithm(algorithm) => algorithm.kind(),
            Self::Collective(kind) => Some(*kind),
        }
    }
}

#[derive(Args, Clone)]
pub struct Instance {
    /// Simulate this many nodes by dividing the ranks among them. By default, a network joins the
    /// nodes
    #[arg(long)]
    pub nodes: Option<u32>,
    /// The machine: a preset such as dgx-h100:4, a family such as torus:4x4, or a file. The default
    /// is the value of HOCKET_TOPOLOGY
    #[arg(long, conflicts_with = "nodes", value_parser = topology)]
    #[arg(default_value = topology_of_environment())]
    #[arg(default_value_if("nodes", ArgPredicate::IsPresent, None))]
    pub topology: Option<Arc<Topology>>,
    /// The root, for a collective that has one [default: 0]
    #[arg(long)]
    pub root: Option<u32>,
    /// Set a parameter of the algorithm
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = setting)]
    pub settings: Vec<(String, String)>,
    /// Take the algorithm's backward pass, which is its transposed program
    #[arg(long)]
    pub transposed: bool,
}

impl Instance {
    pub fn load(&self, name: &str) -> Result<Algorithm, Error> {
        let algorithm = load(name, &self.settings)?;
        if self.transposed { algorithm.transposed() } else { Ok(algorithm) }
    }

    /// Loads an algorithm, unless `name` is that of a collective.
    pub fn subject(&self, name: &str) -> Result<Subject, Error> {
        match name.parse::<Kind>() {
            Err(_) => self.load(name).map(Subject::Algorithm),
            Ok(_) if !self.settings.is_empty() => {
                Err(Error::Usage("--set needs an algorithm, not a collective".into()))
            }
            Ok(kind) if self.transposed => Ok(Subject::Collective(kind.transposed())),
            Ok(kind) => Ok(Subject::Collective(kind)),
        }
    }

    /// The configuration of a communicator whose ranks are laid out as in [`Instance::target`].
    pub fn config(&self, setting: &Setting) -> Config {
        let mut config = setting.config();
        (config.nodes, config.topology) = (self.nodes, self.topology.clone());
        config
    }

    /// The target to compile for. If the algorithm is a compiled schedule or an MSCCL file, its own
    /// number of ranks and its own root are the defaults.
    pub fn target(
        &self,
        algorithm: Option<&Algorithm>,
        ranks: Option<u32>,
    ) -> Result<Target, Error> {
        let compiled = algorithm.and_then(Algorithm::fixed_collective);
        let mut target = match &self.topology {
            Some(topology) => match ranks.filter(|&ranks| ranks != topology.ranks()) {
                Some(ranks) => {
                    let (name, gpus) = (topology.name(), topology.ranks());
                    return Err(Error::Usage(format!("{name} has {gpus} GPUs, not {ranks}")));
                }
                None => topology.target(),
            },
            None => Target::new(ranks.or(compiled.map(|own| own.ranks)).unwrap_or(DEFAULT_RANKS))
                .on_nodes(self.nodes.unwrap_or(1))
                .map_err(Error::Usage)?,
        };
        target.root = match (self.root, compiled.map(|own| &own.definition)) {
            (Some(root), _) => Rank(root),
            (None, Some(Definition::Standard { root, .. })) => *root,
            _ => Rank(0),
        };
        Ok(target)
    }
}

/// The values of a list flag. An empty list gives a single `None`, which stands for the default.
pub fn or_default<T: Copy>(values: &[T]) -> Vec<Option<T>> {
    if values.is_empty() { vec![None] } else { values.iter().copied().map(Some).collect() }
}

/// The values of `--backend`.
#[derive(Clone, Copy, PartialEq, Eq, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
enum Platform {
    Auto,
    Cpu,
    Cuda,
    /// The CUDA back end, with a virtual machine in place of NVIDIA's driver.
    Virtual,
}

#[derive(Args)]
#[command(next_help_heading = "Ranks and transports")]
pub struct Setting {
    /// What the ranks run on
    #[arg(long, default_value = "auto", value_parser = named::<Platform>())]
    backend: Platform,
    /// Run each rank in a process of its own, instead of a thread
    #[arg(long)]
    pub processes: bool,
    /// Force a transport. A network transport carries the traffic between nodes, or all traffic if
    /// there is only one node
    #[arg(long, value_parser = named::<Transport>())]
    pub transport: Option<Transport>,
    /// Do not use the NVLink switch's multicast
    #[arg(long)]
    no_nvls: bool,
    /// How long a rank waits for a peer before it fails. 0 means no limit
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    timeout: Duration,
    /// The network interface to use between hosts, as in NCCL_SOCKET_IFNAME
    #[arg(long, value_name = "[^][=]NAME,...")]
    interface: Option<String>,
    /// The NICs for verbs and libfabric, as in NCCL_IB_HCA
    #[arg(long = "nic", value_name = "[^][=]NAME[:PORT],...")]
    nics: Option<String>,
    /// The number of proxy threads for each rank. Each thread has its own connections
    #[arg(long)]
    contexts: Option<u32>,
    /// Let kernels post to mlx5 NICs without a proxy, if a trial passes. No real NIC has run this
    #[arg(long)]
    gdaki: bool,
    /// The index of the RoCE GID [default: the best for the port]
    #[arg(long)]
    gid_index: Option<u8>,
    /// The position of the partition key in the port's table, as in NCCL_IB_PKEY
    #[arg(long, default_value_t = 0)]
    pkey_index: u16,
    /// The verbs traffic class
    #[arg(long, default_value_t = 0)]
    traffic_class: u8,
    /// The verbs service level
    #[arg(long, default_value_t = 0)]
    service_level: u8,
    /// The libfabric provider [default: any that reaches an RDMA NIC]
    #[arg(long, env = "FI_PROVIDER")]
    provider: Option<String>,
    /// NCCL's net plugins to try before Hocket's own networks, as in NCCL_NET_PLUGIN
    #[arg(long = "net-plugin", value_name = "NAME,...", value_delimiter = ',')]
    plugins: Vec<String>,
    /// NCCL's RMA plugins to try after those, as in NCCL_RMA_PLUGIN
    #[arg(long = "rma-plugin", value_name = "NAME,...", value_delimiter = ',')]
    rma_plugins: Vec<String>,
}

impl Setting {
    pub fn is_virtual(&self) -> bool {
        self.backend == Platform::Virtual
    }

    pub fn config(&self) -> Config {
        let mut config = Config::default();
        config.backend = match self.backend {
            Platform::Auto => Backend::Auto,
            Platform::Cpu => Backend::Cpu,
            Platform::Cuda | Platform::Virtual => Backend::Cuda,
        };
        config.transport = self.transport;
        config.timeout = Some(self.timeout).filter(|timeout| !timeout.is_zero());
        config.nvls = !self.no_nvls;
        let network = &mut config.network;
        (network.interface, network.provider) = (self.interface.clone(), self.provider.clone());
        network.rma_plugins.clone_from(&self.rma_plugins);
        network.gdaki = self.gdaki;
        network.plugins.clone_from(&self.plugins);
        (network.nics, network.contexts) = (self.nics.clone(), self.contexts);
        (network.traffic_class, network.service_level) = (self.traffic_class, self.service_level);
        (network.gid_index, network.verbs.pkey) =
            (self.gid_index, hocket::Pkey::Index(self.pkey_index));
        config
    }
}

#[derive(Args)]
pub struct Execution {
    /// The number of elements in a row, for a collective that has rows [default: 4096]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    row: Option<u32>,
    /// The number of experts, for a routed collective [default: 8 on each rank]
    #[arg(long)]
    experts: Option<u32>,
    /// The number of experts that a token chooses [default: 8]
    #[arg(long)]
    top_k: Option<u32>,
    /// What a rank that gets a token has a row for [default: expert, if the collective allows it]
    #[arg(long, value_parser = named::<RowFor>())]
    row_for: Option<RowFor>,
    #[command(flatten)]
    pub skew: Skew,
    /// How elements are reduced
    #[arg(long = "op", default_value = "sum", value_parser = named::<Operator>())]
    pub operator: Operator,
    /// Run in place, so that the output buffer overlaps the input buffer
    #[arg(long)]
    pub in_place: bool,
    /// The fewest thread blocks that a kernel may use
    #[arg(long)]
    min_blocks: Option<u32>,
    /// The most thread blocks that a rank may use
    #[arg(long)]
    pub max_blocks: Option<u32>,
    /// The number of thread blocks in a cluster
    #[arg(long)]
    cluster: Option<u32>,
    /// The hardware that copies the data
    #[arg(long, value_parser = named::<Engine>())]
    engine: Option<Engine>,
    /// Prefer the copy engines, where the schedule allows them
    #[arg(long)]
    zero_sm: bool,
    /// A label for the calls in logs, profilers and timelines
    #[arg(long, default_value = "")]
    pub tag: String,
}

impl Execution {
    pub fn tuning(&self) -> Tuning {
        let mut tuning = Tuning::default();
        (tuning.max_blocks, tuning.cluster) = (self.max_blocks, self.cluster);
        (tuning.engine, tuning.zero_sm) = (self.engine, self.zero_sm.then_some(true));
        tuning.min_blocks = self.min_blocks;
        tuning
    }

    pub fn row(&self) -> Option<usize> {
        self.row.map(|row| row as usize)
    }

    pub fn trial(&self, mut trial: Trial) -> Trial {
        if let Some(routing) = trial.typed.as_mut().and_then(|typed| typed.routing.as_mut()) {
            routing.experts = self.experts.unwrap_or(routing.experts);
            routing.choices = self.top_k.unwrap_or(routing.choices);
            (routing.row_for, routing.skew) =
                (self.row_for.unwrap_or(routing.row_for), self.skew.skew);
        }
        Trial { operator: self.operator, in_place: self.in_place, ..trial }
    }
}

#[derive(Args, Clone, Copy, Default)]
pub struct Skew {
    /// The share of the tokens of a routed collective that choose expert 0, from 0 to 1
    #[arg(long, default_value = "0", value_parser = share)]
    pub skew: f64,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|it| (0.0..=1.0).contains(it)).ok_or("give a number from 0 to 1")
}
