//! One line of a record, which describes one kind of call.

use hocket_plan::table::BufferKind;
use hocket_plan::{MAX_LANES, Sizes};
use hocket_runtime::Query;
use serde::{Deserialize, Serialize};

use crate::{DataType, Direction, Engine, Hardware, Kind, NicReach, Operator, Protocol};

const VERSION: u32 = 1;

const MAX_CALL_BYTES: u64 = 1 << 48;

/// One line of a record. It stands for all calls that the selection treats alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recorded {
    version: u32,
    /// The number of ranks on each of the communicator's nodes.
    pub shape: Sizes,
    /// The number of ranks in each domain, or `None` if the domains are the nodes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub domains: Option<Sizes>,
    /// The number of GPUs that the communicator uses, which is zero on the CPU.
    pub gpus: u32,
    /// The memory that the communicator's network can read and write directly.
    #[serde(default, skip_serializing_if = "is_default", with = "Reach")]
    pub nic_reach: NicReach,
    /// The standard collective, or `None` if the algorithm computes one that the user defined.
    #[serde(default, skip_serializing_if = "is_default", with = "by_name")]
    pub collective: Option<Kind>,
    /// The algorithm, if the calls name one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub algorithm: Option<String>,
    /// The root rank.
    #[serde(default, skip_serializing_if = "is_default")]
    pub root: u32,
    /// The type of the elements.
    pub dtype: DataType,
    /// The reduction operator.
    pub op: Operator,
    /// The bytes in the larger of a rank's two buffers, rounded up to a power of two.
    pub bytes: u64,
    /// Whether either buffer is a window.
    pub buffers: BufferKind,
    /// Whether the calls are reductions in the invariant mode.
    #[serde(default, skip_serializing_if = "is_default")]
    pub invariant: bool,
    /// The most thread blocks that the calls may use.
    pub max_blocks: u32,
    /// The protocol, if the calls force one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub protocol: Option<Protocol>,
    /// The direction, if the calls force one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub direction: Option<Direction>,
    /// Whether the calls are pipelined, if they force that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pipeline: Option<bool>,
    /// The engine, if the calls force one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub engine: Option<Engine>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Stores a [`NicReach`] with the spelling of the flag `--nic-reach`.
#[derive(Serialize, Deserialize)]
#[serde(remote = "NicReach", rename_all = "lowercase")]
enum Reach {
    Scratch,
    Windows,
    #[serde(rename = "all")]
    OwnBuffers,
}

/// Stores a [`Kind`] with the spelling of the flag `--collective`.
mod by_name {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use crate::Kind;

    pub fn serialize<S: Serializer>(kind: &Option<Kind>, to: S) -> Result<S::Ok, S::Error> {
        kind.map(|it| it.to_string()).serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Option<Kind>, D::Error> {
        let name = String::deserialize(from)?;
        name.parse().map(Some).map_err(|_| Error::custom(format!("`{name}` is no collective")))
    }
}

impl Recorded {
    pub(super) fn of(query: &Query) -> Self {
        let section = crate::table::section_for(query.hardware);
        Self {
            version: VERSION,
            shape: section.shape,
            domains: section.domains,
            gpus: section.gpus,
            nic_reach: query.hardware.nic_reach,
            collective: query.kind,
            algorithm: query.algorithm.map(String::from),
            root: query.root.0,
            dtype: query.data_type,
            op: query.operator,
            bytes: query.bytes,
            buffers: query.registered.into(),
            invariant: query.reduction_order.is_some(),
            max_blocks: query.max_blocks,
            protocol: query.tuning.protocol,
            direction: query.tuning.direction,
            pipeline: query.tuning.pipeline,
            engine: query.tuning.engine,
        }
    }

    /// The number of ranks in the communicator.
    pub fn ranks(&self) -> u32 {
        self.shape.each().iter().sum::<usize>() as u32
    }

    /// Whether `hardware` has the same nodes, domains and back end as the recorded communicator.
    pub fn is_for(&self, hardware: &Hardware) -> bool {
        let own = crate::table::section_for(hardware);
        (&self.shape, &self.domains, self.gpus > 0) == (&own.shape, &own.domains, own.gpus > 0)
    }

    pub(super) fn to_line(&self) -> String {
        serde_json::to_string(self).expect("a call is plain data") + "\n"
    }

    /// Parses one line of a record. An error is a phrase that follows "line N" in a message.
    pub fn from_line(line: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        if let Ok(Versioned { version }) = serde_json::from_str(line)
            && version != VERSION
        {
            return Err(format!("has format version {version}, and this Hocket reads {VERSION}"));
        }
        let call: Self = serde_json::from_str(line).map_err(|error| {
            format!("is not a recorded call: {}", error.to_string().replace(" line 1 ", " "))
        })?;
        match () {
            _ if call.collective.is_none() && call.algorithm.is_none() => {
                Err("has neither a collective nor an algorithm".into())
            }
            _ if call.root >= call.ranks() => Err("has a root that is not one of its ranks".into()),
            _ if call.bytes > MAX_CALL_BYTES => Err("has a size above 256 TiB".into()),
            _ if !(1..=MAX_LANES).contains(&call.max_blocks) => {
                Err(format!("has a max_blocks that is not from 1 to {MAX_LANES}"))
            }
            _ => Ok(call),
        }
    }
}

/// Whether `line` is the beginning of a recorded call whose end was never written.
pub(super) fn is_unfinished(line: &str) -> bool {
    let start = format!(r#"{{"version":{VERSION},"shape":"#);
    (line.starts_with(&start) || start.starts_with(line))
        && serde_json::from_str::<Recorded>(line).is_err_and(|error| error.is_eof())
}
