//! Reads a topology file in any supported format. The format is detected from the file's contents.

mod edges;
mod host;
mod lines;
mod matrix;
mod paste;
mod rocm;
mod slurm;
mod table;
mod trays;
mod xml;

pub use host::Host;
pub(crate) use trays::describe_domains;
pub use xml::PcieTree;

use crate::description::Description;
use crate::error::{Result, refuse};
use crate::{Card, Gpu, Pci, Peer, Role, Topology};

/// The size of the largest file that is read.
pub const MAX_FILE_BYTES: usize = 16 << 20;

impl Topology {
    /// Parses Hocket's RON, NCCL's or RCCL's XML, the output of `nvidia-smi topo -m` or
    /// `rocm-smi --showtopo`, Slurm's `topology.conf`, or an edge list.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        // The readers of XML and of the tools' output search the whole pasted text. The other
        // readers get the text without shell prompts.
        let pasted = text(bytes)?;
        let text = paste::without_prompts(&pasted);
        let start = text.trim_start();
        let description = if pasted.trim().is_empty() {
            refuse!("the file is empty")
        } else if starts_as_ron(start) {
            Description::from_ron(&text)?
        } else if let Some(offset) = xml::start(&pasted) {
            xml::read(&pasted, offset)?
        } else if matrix::is_in(&pasted) {
            matrix::read(&pasted)?
        } else if rocm::is_in(&pasted) {
            rocm::read(&pasted)?
        } else if slurm::is_in(&text) {
            slurm::read(&text, None)?
        } else if start.starts_with('<') {
            xml::read(&text, 0)?
        } else if ["(", "//", "/*"].iter().any(|ron| start.starts_with(ron)) {
            Description::from_ron(&text)?
        } else {
            edges::read(&text)?
        };
        Self::new(description).map_err(|error| error.within(&text))
    }
}

/// Whether a text starts like a RON topology. An opening parenthesis is not enough, because many
/// pasted lines start with conda's `(base)`.
fn starts_as_ron(text: &str) -> bool {
    let comments = r"(\s|//.*\n|(?s:/\*.*?\*/))*";
    paste::pattern(&format!(r"^{comments}(#!\[|(Topology)?\s*\({comments}\w+\s*:)")).is_match(text)
}

/// Reads Slurm's `topology.conf`. Every node is a copy of the first node of the topology that
/// `node` returns.
pub(crate) fn parse_with_node(
    bytes: &[u8],
    node: impl FnOnce() -> Result<Topology>,
) -> Result<Topology> {
    let text = paste::without_prompts(&text(bytes)?);
    if !slurm::is_in(&text) {
        refuse!("what follows the colon must be a number of nodes");
    }
    Topology::new(slurm::read(&text, Some(node()?.description))?)
}

fn text(bytes: &[u8]) -> Result<String> {
    if bytes.len() > MAX_FILE_BYTES {
        refuse!("a topology file has at most {} MiB", MAX_FILE_BYTES >> 20);
    }
    Ok(paste::plain(bytes))
}
