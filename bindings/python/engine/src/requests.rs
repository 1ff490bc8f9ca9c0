//! Everything that Python asks of the engine, apart from running a collective.

use std::path::PathBuf;

use hocket::{Algorithm, Error, Experts, Kind, Rank};
use hocket_engine::{authoring, registry};
use hocket_plan::abi::RoutingLayout;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::communicator::{self, Settings};

/// A `communicator` is a number that `join` has returned.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Request {
    Command {
        words: Vec<String>,
    },
    Format {
        path: PathBuf,
        text: String,
    },
    Load {
        name: String,
    },
    Parse {
        path: PathBuf,
        text: String,
    },
    Set {
        key: String,
        name: String,
        value: String,
    },
    Transpose {
        key: String,
    },
    /// Asks what carries gradients back through a collective or an algorithm.
    Backward {
        subject: String,
    },
    UniqueId {
        interface: Option<String>,
    },
    Join(Settings),
    Layout {
        communicator: u64,
        subject: String,
        root: Rank,
    },
    Allocate {
        communicator: u64,
        bytes: usize,
    },
    Free {
        communicator: u64,
        address: u64,
    },
    Barrier {
        communicator: u64,
    },
    /// Asks where the tables of a routing lie.
    Routing {
        experts: Experts,
        ranks: u32,
    },
    Synchronize {
        communicator: u64,
    },
    Abort {
        communicator: u64,
    },
    Close {
        communicator: u64,
    },
}

pub fn answer(request: &str) -> Result<Value, Error> {
    use Request::*;
    use communicator::find;
    let request = serde_json::from_str(request).map_err(|error| {
        let cause = error.to_string();
        Error::Usage(cause.split(" at line ").next().unwrap_or_default().into())
    })?;
    Ok(match request {
        Command { words } => hocket::cli::evaluate(&words)?,
        Format { path, text } => json!(authoring::format(&path, &text)?),
        Load { name } => register(registry::load(&name)?),
        Parse { path, text } => register(Algorithm::parse(path, &text)?),
        Set { key, name, value } => register(registry::load(&key)?.set(&name, value)?),
        Transpose { key } => register(registry::load(&key)?.transposed()?),
        Backward { subject } => json!(backward(&subject)?),
        UniqueId { interface } => {
            json!(hocket::UniqueId::reachable(interface.as_deref())?.to_string())
        }
        Join(settings) => json!(communicator::join(settings)?),
        Layout { communicator, subject, root } => {
            json!(find(communicator)?.layout(&subject, root)?)
        }
        Routing { experts, ranks } => {
            json!(RoutingLayout::new(experts, ranks).map_err(Error::Usage)?)
        }
        Allocate { communicator, bytes } => json!(find(communicator)?.allocate(bytes)?),
        Free { communicator, address } => json!(communicator::free(communicator, address)),
        Barrier { communicator } => json!(find(communicator)?.barrier()?),
        Synchronize { communicator } => json!(find(communicator)?.synchronize()?),
        Abort { communicator } => json!(find(communicator)?.abort()),
        Close { communicator } => json!(communicator::close(communicator)),
    })
}

fn register(algorithm: Algorithm) -> Value {
    let (name, doc) = (algorithm.name().to_string(), algorithm.doc());
    let collective = algorithm.kind().map(|kind| kind.to_string());
    json!({ "key": registry::add(algorithm), "name": name, "collective": collective, "doc": doc })
}

fn backward(subject: &str) -> Result<String, Error> {
    if let Ok(kind) = subject.parse::<Kind>() {
        return Ok(kind.transposed().to_string());
    }
    let forward = registry::load(subject)?;
    match (forward.transposed(), forward.kind()) {
        (Ok(backward), _) => Ok(registry::add(backward)),
        // A compiled schedule or an MSCCL file is no program, so only its collective is known.
        (Err(_), Some(kind)) => Ok(kind.transposed().to_string()),
        (Err(error), None) => Err(error),
    }
}
