//! Parses a file's XML. Only the attributes that affect what the steps do are required. Sizes that
//! would take too long to verify are rejected.

use hocket_plan::{Kind, LaneId, MAX_LANES, Rank, StepId};

use super::document::{Document, Element, decode};
use crate::msccl::error::Error;
use crate::msccl::program::{
    Action, Block, Buffer, Channel, Connection, Dependency, Gpu, Location, MAX_CHUNKS, Program,
    Proto, Step,
};
use crate::msccl::runtimes::kind_named;

/// The most GPUs. A file lists the steps of every rank, so no symmetry shortens its verification.
const MAX_GPUS: u32 = 4096;

/// The most blocks on one GPU. Verifying a file takes a lane for each block, and one more.
const MAX_BLOCKS: u32 = MAX_LANES - 1;

pub fn read(file: &str, bytes: &[u8]) -> Result<Program, Error> {
    let text = decode(bytes);
    let mut document = Document::new(file, &text);
    let Some(algo) = document.child(None, "algo")? else {
        return Err(document.fault("found no <algo>, in UTF-8 or after a byte-order mark"));
    };
    let ranks = algo.number("ngpus", 1..=MAX_GPUS)?;
    let mut program = header(file, &algo)?;
    let mut gpus = Numbered::default();
    while let Some(gpu) = document.child(Some(&algo), "gpu")? {
        let rank = Rank(gpu.number("id", 0..=ranks - 1)?);
        gpus.insert(&gpu, rank.index(), read_gpu(&mut document, &gpu, rank, ranks)?)?;
    }
    program.gpus = gpus.without_holes(&algo, "gpu", ranks as usize)?;
    if program.counts_one_part() {
        let stated = program.gpus.iter().flat_map(|gpu| &gpu.stated_lengths);
        program.chunks = stated.map(|&(_, length)| length).fold(program.chunks, u32::max);
    }
    let Program { kind, chunks, .. } = program;
    let has_parts = !matches!(kind, None | Some(Kind::AllReduce | Kind::Broadcast | Kind::Reduce));
    if has_parts && !chunks.is_multiple_of(ranks) {
        return Err(algo.fault(format!("has {chunks} chunks, which {ranks} gpus cannot share")));
    }
    match document.child(None, "algo")? {
        Some(second) => Err(second.fault("is the second, and a file holds one")),
        None => Ok(program),
    }
}

fn header(file: &str, algo: &Element) -> Result<Program, Error> {
    let kind = algo.text("coll").and_then(kind_named);
    let chunks = algo.number("nchunksperloop", 1..=MAX_CHUNKS)?;
    let proto = algo.text("proto").map(|_| algo.word("proto", "Simple, LL or LL128"));
    let max_bytes = algo.text("maxBytes").map(|_| algo.number("maxBytes", 0..=u64::MAX));
    let name = algo.text("name").filter(|name| !name.is_empty()).unwrap_or(file);
    let serves_in_place = algo.flag("inplace")?;
    Ok(Program {
        file: file.into(),
        name: name.replace(char::is_control, " "),
        kind,
        proto: proto.transpose()?.unwrap_or(Proto::Simple),
        chunks,
        serves_in_place,
        serves_out_of_place: algo.flag("outofplace")? || !serves_in_place,
        max_bytes: max_bytes.transpose()?.filter(|&bytes| bytes > 0),
        gpus: Vec::new(),
    })
}

fn read_gpu(document: &mut Document, gpu: &Element, rank: Rank, ranks: u32) -> Result<Gpu, Error> {
    let scratch_chunks = gpu.number("s_chunks", 0..=MAX_CHUNKS)?;
    let stated_lengths = [(Buffer::Input, "i_chunks"), (Buffer::Output, "o_chunks")]
        .into_iter()
        .filter(|(_, key)| gpu.text(key).is_some())
        .map(|(buffer, key)| Ok((buffer, gpu.number(key, 0..=MAX_CHUNKS)?)))
        .collect::<Result<_, Error>>()?;
    let mut blocks = Numbered::default();
    while let Some(tb) = document.child(Some(gpu), "tb")? {
        let id = tb.number("id", 0..=MAX_BLOCKS - 1)?;
        let channel = Channel(tb.number("chan", 0..=u16::MAX.into())?);
        let incoming = tb.index("recv", ranks)?.map(Rank);
        let outgoing = tb.index("send", ranks)?.map(Rank);
        let mut block = Block {
            incoming: incoming.map(|from| Connection { from, to: rank, channel }),
            outgoing: outgoing.map(|to| Connection { from: rank, to, channel }),
            channel,
            steps: Vec::new(),
        };
        while let Some(step) = document.child(Some(&tb), "step")? {
            block.steps.push(read_step(&step)?);
        }
        blocks.insert(&tb, id as usize, block)?;
    }
    Ok(Gpu {
        stated_lengths,
        scratch_chunks,
        blocks: blocks.without_holes(gpu, "tb", 0)?,
        line: gpu.line,
    })
}

fn read_step(step: &Element) -> Result<Step, Error> {
    let action: Action = step.word("type", "s, r, rcs, rrs, rrc, rrcs, cpy, re or nop")?;
    let location = |buffer, offset| {
        let buffer = step.word(buffer, "i, o or s")?;
        step.number(offset, 0..=MAX_CHUNKS).map(|chunk| Location { buffer, chunk })
    };
    let dependency = |block| {
        let awaited = step.number("deps", 0..=MAX_CHUNKS);
        awaited.map(|awaited| Dependency { block: LaneId(block), step: StepId(awaited) })
    };
    let awaits = step.index("depid", MAX_BLOCKS)?.map(dependency).transpose()?;
    if action == Action::Nop {
        return Ok(Step { awaits, line: step.line, ..Step::NOP });
    }
    Ok(Step {
        action,
        source: action.has_source().then(|| location("srcbuf", "srcoff")).transpose()?,
        destination: action.has_destination().then(|| location("dstbuf", "dstoff")).transpose()?,
        count: step.number("cnt", 1..=MAX_CHUNKS)?,
        awaits,
        publishes: step.number("hasdep", 0..=1)? == 1,
        line: step.line,
    })
}

/// Collects elements by their ids. The file may list them in any order.
struct Numbered<T>(Vec<Option<T>>);

impl<T> Default for Numbered<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Numbered<T> {
    fn insert(&mut self, element: &Element, id: usize, item: T) -> Result<(), Error> {
        self.0.resize_with(self.0.len().max(id + 1), || None);
        match self.0[id].replace(item) {
            Some(_) => Err(element.fault(format!("repeats the id {id}"))),
            None => Ok(()),
        }
    }

    fn without_holes(
        mut self,
        parent: &Element,
        name: &str,
        least: usize,
    ) -> Result<Vec<T>, Error> {
        self.0.resize_with(self.0.len().max(least), || None);
        let lacks = |id| parent.fault(format!("has no <{name}> with the id {id}"));
        self.0.into_iter().enumerate().map(|(id, item)| item.ok_or_else(|| lacks(id))).collect()
    }
}
