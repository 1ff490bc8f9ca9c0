//! The description of a topology, as it is stored in a RON file. `docs/topology-files.md` explains
//! every field.

use std::num::NonZeroU16;

use hocket_plan::Capability;
use ron::extensions::Extensions;
use ron::ser::PrettyConfig;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, refuse};
use crate::names::Names;
use crate::units::Latency;
use crate::{Bandwidth, LinkKind};

/// The version of the format that is read and written.
pub const TOPOLOGY_VERSION: u32 = 1;

const MAX_NESTING: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename = "Topology", deny_unknown_fields)]
pub(crate) struct Description {
    pub version: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The GPUs' compute capability.
    #[serde(default, skip_serializing_if = "is_default")]
    pub capability: Option<Capability>,
    pub nodes: Vec<Nodes>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub network: Option<Network>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub switches: Vec<Switches>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<Links>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed: Vec<Failure>,
}

/// A group of identical nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Nodes {
    pub names: Names,
    pub gpus: Names,
    #[serde(default, skip_serializing_if = "Names::is_empty")]
    pub cpus: Names,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nics: Vec<Nics>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub switches: Vec<Switches>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub links: Vec<Links>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Nics {
    pub names: Names,
    pub bandwidth: Bandwidth,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Switches {
    pub names: Names,
    #[serde(default, skip_serializing_if = "is_default")]
    pub multicast: bool,
    /// The number of consecutive nodes that share one such switch.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared_by: Option<NonZeroU16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Links {
    pub from: Names,
    pub to: Names,
    pub kind: LinkKind,
    /// The number of parallel links between each pair of devices. Each link has the full
    /// `bandwidth`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub count: Option<NonZeroU16>,
    pub bandwidth: Bandwidth,
    #[serde(default, skip_serializing_if = "is_default")]
    pub latency: Option<Latency>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub one_way: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub all_pairs: bool,
}

/// A network in which leaf switches connect the NICs, and a spine switch connects the leaves.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Network {
    pub rails: NonZeroU16,
    #[serde(skip_serializing_if = "is_default")]
    pub nodes_per_leaf: Option<NonZeroU16>,
    pub spine: bool,
    pub oversubscription: f64,
    #[serde(skip_serializing_if = "is_default")]
    pub latency: Option<Latency>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Failure {
    pub from: Names,
    /// The other ends of the failed links. If this is absent, the devices or nodes in `from` have
    /// themselves failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub to: Option<Names>,
    /// How many of the parallel links have failed. If this is absent, all have failed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub count: Option<NonZeroU16>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn options() -> ron::Options {
    ron::Options::default()
        .with_default_extension(Extensions::IMPLICIT_SOME)
        .with_recursion_limit(MAX_NESTING)
}

impl Description {
    pub fn of(nodes: Vec<Nodes>) -> Self {
        Self {
            version: TOPOLOGY_VERSION,
            notes: Vec::new(),
            capability: None,
            nodes,
            network: None,
            switches: Vec::new(),
            links: Vec::new(),
            failed: Vec::new(),
        }
    }

    pub fn from_ron(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename = "Topology")]
        struct Versioned {
            version: u32,
        }
        let parsed = options().from_str::<Self>(text);
        let version = match &parsed {
            Ok(description) => Some(description.version),
            Err(_) => options().from_str::<Versioned>(text).ok().map(|stored| stored.version),
        };
        if let Some(version) = version.filter(|&version| version != TOPOLOGY_VERSION) {
            refuse!("it has version {version}, and this Hocket reads version {TOPOLOGY_VERSION}");
        }
        parsed.map_err(|error| {
            let ron::error::Position { line, col } = error.span.start;
            let message = match error.code {
                ron::Error::ExpectedString => {
                    "expected text in quotes, such as \"gpu[0-7]\" or \"50 GB/s\"".into()
                }
                code => code.to_string(),
            };
            Error::new(message).under(format_args!("line {line}, column {col}"))
        })
    }

    pub fn to_ron(&self) -> String {
        let pretty = PrettyConfig::new().depth_limit(4);
        options().to_string_pretty(self, pretty).expect("a description is plain data") + "\n"
    }
}

impl Nodes {
    /// A single node with nothing but GPUs.
    pub fn one(gpus: usize) -> Self {
        Self { names: "node0".into(), gpus: Names::numbered("gpu", gpus), ..Self::default() }
    }
}

impl Switches {
    pub fn named(names: impl Into<Names>) -> Self {
        Self { names: names.into(), ..Self::default() }
    }
}

impl Links {
    pub fn new(
        from: impl Into<Names>,
        to: impl Into<Names>,
        kind: LinkKind,
        bandwidth: Bandwidth,
    ) -> Self {
        let (from, to) = (from.into(), to.into());
        Self {
            from,
            to,
            kind,
            count: None,
            bandwidth,
            latency: None,
            one_way: false,
            all_pairs: false,
        }
    }
}

impl Default for Network {
    fn default() -> Self {
        let rails = NonZeroU16::MIN;
        Self { rails, nodes_per_leaf: None, spine: true, oversubscription: 1.0, latency: None }
    }
}
