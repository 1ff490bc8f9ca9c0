//! Reads an edge list, in which each line is one link. GPUs are written as numbers, and any other
//! name is a switch.

use std::collections::BTreeSet;
use std::str::FromStr;

use hocket_plan::MAX_RANKS;
use itertools::{Either, Itertools};
use rustc_hash::FxHashMap;

use super::lines::statements;
use crate::build::too_many_links;
use crate::description::{Description, Links, Nodes, Switches};
use crate::error::{Error, Result, quoted, refuse};
use crate::graph::MAX_LINKS;
use crate::{Bandwidth, LinkKind};

#[derive(Default)]
struct List {
    gpus: BTreeSet<u32>,
    switches: BTreeSet<String>,
    links: Vec<Links>,
    /// For each direction of each link, the number of the line that defined it.
    lines: FxHashMap<(String, String), usize>,
}

pub(super) fn read(text: &str) -> Result<Description> {
    let directions = statements(text).map(|(_, line)| if line.contains("->") { 1 } else { 2 });
    if directions.sum::<usize>() > MAX_LINKS {
        return Err(too_many_links());
    }
    let mut list = List::default();
    for (number, line) in statements(text) {
        list.add(number, line).map_err(|error| error.on_line(number))?;
    }
    if list.gpus.is_empty() {
        refuse!("it has no GPU: in an edge list, GPUs are numbers and other names are switches");
    }
    if let Some((missing, _)) = (0..).zip(&list.gpus).find(|(expected, gpu)| expected != *gpu) {
        refuse!("GPU {missing} has no link: GPUs are numbered from 0, without gaps");
    }
    // A switch must have two neighbours. Otherwise a title or a header line would be read as a link
    // between two switches.
    let peers = list.lines.keys().flat_map(|(a, b)| [(a, b), (b, a)]).unique();
    let peers = peers.counts_by(|(device, _)| device);
    if let Some(switch) = list.switches.iter().find(|switch| peers[switch] < 2) {
        let lines = list.lines.iter().filter(|((from, to), _)| from == switch || to == switch);
        let line = lines.map(|(_, &line)| line).min().unwrap_or(1);
        let advice = "as a switch it would lead nowhere. If this is a heading, start it with #";
        return Err(
            Error::new(format!("`{switch}` is not a GPU's number, and {advice}")).on_line(line)
        );
    }
    let switches = list.switches.into_iter().map(Switches::named).collect();
    Ok(Description::of(vec![Nodes { switches, links: list.links, ..Nodes::one(list.gpus.len()) }]))
}

impl List {
    fn add(&mut self, number: usize, line: &str) -> Result<()> {
        let one_way = line.contains("->");
        let spaced = line.replacen(if one_way { "->" } else { "--" }, " ", 1);
        let words = words(&spaced)?;
        let [from, to, figures @ ..] = &words[..] else { return Err(not_a_link(line)) };
        let (kinds, figures): (Vec<LinkKind>, Vec<String>) =
            figures.iter().partition_map(|word| match word.to_lowercase().parse::<LinkKind>() {
                Ok(kind) => Either::Left(kind),
                Err(_) => Either::Right(word.to_string()),
            });
        let Ok(kind) = kinds.into_iter().at_most_one() else { refuse!("a link has only one kind") };
        let mut figures = figures.into_iter().coalesce(|figure, next| {
            if next.starts_with(char::is_alphabetic) {
                Ok(figure + &next)
            } else {
                Err((figure, next))
            }
        });
        let (bandwidth, latency) = (figures.next(), figures.next());
        let is_wordy = bandwidth.as_ref().is_some_and(|word| word.starts_with(char::is_alphabetic));
        if is_wordy || figures.next().is_some() {
            return Err(not_a_link(line));
        }
        let bandwidth = with_unit(bandwidth, "GB/s")?.unwrap_or(Bandwidth::gigabytes(50));
        let latency = with_unit(latency, "us")?;
        let (Some(from), Some(to)) = (self.device(from)?, self.device(to)?) else {
            return Err(not_a_link(line));
        };
        if from == to {
            refuse!("`{from}` is linked to itself");
        }
        for (from, to) in [(&from, &to), (&to, &from)].into_iter().take(if one_way { 1 } else { 2 })
        {
            if let Some(earlier) = self.lines.insert((from.clone(), to.clone()), number) {
                refuse!(
                    "line {earlier} already links `{from}` to `{to}`: write `->` for one \
                     direction, and one line with their total bandwidth for parallel links"
                );
            }
        }
        let link = Links::new(from, to, kind.unwrap_or(LinkKind::Nvlink), bandwidth);
        self.links.push(Links { latency, one_way, ..link });
        Ok(())
    }

    /// Returns the name of the device that `word` stands for, or `None` if `word` is not a valid
    /// name.
    fn device(&mut self, word: &str) -> Result<Option<String>> {
        let is_plain = |character: char| character.is_alphanumeric() || "_-.".contains(character);
        match word.parse::<u64>() {
            Ok(gpu) if gpu < MAX_RANKS.into() => {
                self.gpus.insert(gpu as u32);
                Ok(Some(format!("gpu{gpu}")))
            }
            Ok(gpu) => refuse!("GPUs are numbered below {MAX_RANKS}, so none is {gpu}"),
            Err(_) if word.starts_with(char::is_alphabetic) && word.chars().all(is_plain) => {
                self.switches.insert(word.into());
                Ok(Some(word.into()))
            }
            Err(_) => Ok(None),
        }
    }
}

/// Splits a line into words. The separator is whichever of white space, a comma and a semicolon
/// comes first in the line, so a decimal comma never splits a number.
fn words(line: &str) -> Result<Vec<&str>> {
    let Some(separator @ ("," | ";")) = line.matches([' ', '\t', ',', ';']).next() else {
        return Ok(line.split_whitespace().collect());
    };
    let cells = line.split(separator).map(str::trim).collect_vec();
    if let Some(empty) = cells.iter().position(|cell| cell.is_empty()) {
        refuse!("column {} is empty", empty + 1);
    }
    Ok(cells)
}

fn with_unit<T: FromStr<Err = Error>>(figure: Option<String>, unit: &str) -> Result<Option<T>> {
    let read = |figure: String| match figure.parse::<f64>() {
        Ok(_) => format!("{figure} {unit}").parse(),
        Err(_) => figure.parse(),
    };
    figure.map(read).transpose()
}

fn not_a_link(line: &str) -> Error {
    Error::new(format!(
        "{} is not a link such as `0 1` or `0 -> 1 25GB/s 2us pcie`, and the file is not RON, NCCL's \
         XML, `nvidia-smi topo -m`, `rocm-smi --showtopo` or Slurm's topology.conf",
        quoted(line)
    ))
}
