//! Sends and receives. Each is one rank's part of a verified two-rank schedule, run on a channel,
//! and a group of them is a launch with several works.
//!
//! A group may need more blocks than a launch has. All ranks then cut it along one common order of
//! transfers. The earliest unfinished transfer is thus running at both its ends, so none deadlocks.

use std::sync::Arc;

use hocket_plan::abi::{KernelShape, KernelSpec, MAX_THREADS, Slicing, VECTOR_BYTES, Work};
use hocket_plan::{DataType, Operator, Protocol, Rank, Target};

use crate::device::{Kernel, Launch, Memory};
use crate::error::{Result, usage};
use crate::prepared::{Loaded, digest};
use crate::{Communicator, Recipe, View};

/// As many as fit in a kernel's 4 KiB of parameters.
const WORKS: usize = 16;
const PACKET_BYTES: u64 = 32 << 10;
const BYTES_FOR_EACH_BLOCK: u64 = 32 << 10;

/// The ranks, the rank and the protocol of each program: two ends twice, and a copy within a rank.
const ROLES: [(u32, u32, Protocol); 5] = [
    (2, 0, Protocol::Bulk),
    (2, 1, Protocol::Bulk),
    (2, 0, Protocol::Packets),
    (2, 1, Protocol::Packets),
    (1, 0, Protocol::Bulk),
];

/// One half of a message. Those between two ranks match in order, and must have one length and
/// type.
#[derive(Clone, Copy)]
pub enum Transfer<'a> {
    /// Sends these elements to a rank.
    Send(View<'a>, Rank),
    /// Receives these elements from a rank.
    Receive(View<'a>, Rank),
}

#[derive(Clone, Copy)]
struct Pending {
    /// How many earlier transfers of the group use the same channel.
    turn: u32,
    distance: u32,
    from: Rank,
    to: Rank,
    input: Option<u64>,
    output: Option<u64>,
    bytes: u64,
    data_type: DataType,
}

/// The programs, and lists that are kept so that a call allocates nothing.
#[derive(Default)]
pub struct Transfers {
    roles: Vec<Loaded>,
    pending: Vec<Pending>,
    /// For each peer, the group's sends and receives so far.
    turns: Vec<[u32; 2]>,
    peers: Vec<Rank>,
}

impl Transfers {
    pub fn kernel(&self) -> Option<&Kernel> {
        self.roles.first().map(|role| &*role.kernel)
    }
}

impl Communicator {
    /// Sends elements to a rank. It may wait until that rank receives them.
    pub fn send(&mut self, input: View, to: Rank) -> Result<()> {
        self.exchange([Transfer::Send(input, to)])
    }

    /// Receives elements from a rank.
    pub fn receive(&mut self, output: View, from: Rank) -> Result<()> {
        self.exchange([Transfer::Receive(output, from)])
    }

    /// Runs sends and receives as a group, in which none waits for another. What is received must
    /// not overlap anything else in the group, except where a rank sends elements onto themselves.
    pub fn exchange<'v>(&mut self, group: impl IntoIterator<Item = Transfer<'v>>) -> Result<()> {
        self.check_health()?;
        if self.transfers.roles.is_empty() {
            self.load_transfers()?;
        }
        let mut transfers = std::mem::take(&mut self.transfers);
        let outcome =
            self.line_up(group, &mut transfers).and_then(|()| self.launch_all(&mut transfers));
        self.transfers = transfers;
        outcome
    }

    pub(crate) fn load_transfers(&mut self) -> Result<()> {
        let program = |&(ranks, rank, protocol)| {
            let mut target = Target::new(ranks);
            (target.in_place, target.protocol, target.lanes) = (false, protocol, 1);
            let recipe = Recipe { algorithm: "send_receive".into(), is_built_in: true, target };
            self.meeting.excused(|| self.programs.program(&recipe, Rank(rank)))
        };
        let programs = ROLES.iter().map(program).collect::<Result<Vec<_>>>()?;
        let shape = KernelShape::union(programs.iter().map(|program| &program.shape));
        let spec = KernelSpec {
            shape,
            data_type: DataType::U8,
            operator: Operator::Sum,
            works: WORKS as u32,
        };
        let tables: Vec<_> = programs.iter().flat_map(|program| program.table.clone()).collect();
        let (kernel, mut next) = self.device.load(
            &*self.programs,
            &spec,
            bytemuck::cast_slice(&tables),
            &self.meeting,
            None,
        )?;
        let kernel = Arc::new(kernel);
        for program in programs {
            let after = Memory {
                address: next.address + size_of_val(&program.table[..]) as u64,
                ..next.clone()
            };
            let table = std::mem::replace(&mut next, after);
            self.transfers.roles.push(Loaded {
                program,
                kernel: kernel.clone(),
                table,
                identity: 0,
            });
        }
        Ok(())
    }

    /// Checks the group, and sorts it into the order that all ranks share.
    fn line_up<'v>(
        &self,
        group: impl IntoIterator<Item = Transfer<'v>>,
        transfers: &mut Transfers,
    ) -> Result<()> {
        let Transfers { pending, turns, .. } = transfers;
        pending.clear();
        turns.clear();
        turns.resize(self.ranks() as usize, [0; 2]);
        for transfer in group {
            let (Transfer::Send(view, peer) | Transfer::Receive(view, peer)) = transfer;
            self.check_owner(&view)?;
            let Some(turns) = turns.get_mut(peer.index()) else {
                return usage(format!("rank {peer} is not one of the {} ranks", self.ranks()));
            };
            if view.is_empty() {
                continue;
            }
            let (from, to, input, output, turn) = match transfer {
                Transfer::Send(..) => (self.rank, peer, Some(view.address()), None, &mut turns[0]),
                Transfer::Receive(..) => {
                    (peer, self.rank, None, Some(view.address()), &mut turns[1])
                }
            };
            let (distance, bytes, data_type) =
                (self.channels.distance(from, to), view.bytes() as u64, view.data_type());
            pending.push(Pending {
                turn: *turn,
                distance,
                from,
                to,
                input,
                output,
                bytes,
                data_type,
            });
            *turn += 1;
        }
        pending.sort_unstable_by_key(|one| (one.turn, one.distance, one.from));

        // A rank's send to itself and its receive are one copy.
        pending.dedup_by(|second, first| {
            let key = |one: &Pending| (one.turn, one.distance, one.bytes, one.data_type);
            let is_pair = first.distance == 0 && key(first) == key(second);
            if is_pair {
                (first.input, first.output) =
                    (first.input.or(second.input), first.output.or(second.output));
            }
            is_pair
        });
        pending.retain(|one| one.input != one.output);
        match pending.iter().any(|one| one.distance == 0 && one.input.and(one.output).is_none()) {
            true => usage(
                "a rank's send to itself needs a receive of the same length and type in its group",
            ),
            false => Ok(()),
        }
    }

    fn launch_all(&self, transfers: &mut Transfers) -> Result<()> {
        let Transfers { roles, pending, peers, .. } = transfers;
        let unused = Work { first_block: u32::MAX, ..Work::default() };
        // Cutting between a distance's send and its receive would make the ranks take turns.
        let mut pairs =
            pending.chunk_by(|a, b| (a.turn, a.distance) == (b.turn, b.distance)).peekable();
        while let Some(turn) = pairs.peek().map(|pair| pair[0].turn) {
            let (mut works, mut count, mut blocks) = ([unused; WORKS], 0, 0);
            peers.clear();
            while let Some(pair) = pairs.next_if(|pair| {
                let needed: u32 = pair.iter().map(|one| self.blocks_for(one)).sum();
                let fits = count + pair.len() <= WORKS && blocks + needed <= self.hardware.blocks;
                count == 0 || pair[0].turn == turn && fits
            }) {
                for one in pair {
                    works[count] = Work { first_block: blocks, ..self.work_for(one, roles) };
                    (count, blocks) = (count + 1, blocks + works[count].blocks);
                    peers.push(if one.from == self.rank { one.to } else { one.from });
                }
            }
            let bits = works
                .iter()
                .fold(0, |bits, work| bits | work.input | work.output | work.part_bytes);
            let (kernel, is_aligned) = (&*roles[0].kernel, bits.is_multiple_of(VECTOR_BYTES));
            let launch = Launch {
                kernel,
                works: &mut works,
                blocks,
                threads: MAX_THREADS,
                cluster: 1,
                is_aligned,
                peers,
            };
            // SAFETY: the programs are verified, each view is as long as its work's part, and each
            // work has a channel to itself.
            unsafe { self.device.launch(launch) }?;
            self.check_health()?;
        }
        Ok(())
    }

    /// Both ends work this out alike, without knowing the rest of each other's group.
    fn blocks_for(&self, one: &Pending) -> u32 {
        one.bytes.div_ceil(BYTES_FOR_EACH_BLOCK).min(self.channels.layout.blocks.into()) as u32
    }

    fn work_for(&self, one: &Pending, roles: &[Loaded]) -> Work {
        let is_sender = one.output.is_none();
        let has_packets = self.hardware.gpus > 0 && one.bytes <= PACKET_BYTES;
        let role = match one.distance {
            0 => &roles[4],
            _ => &roles[2 * usize::from(has_packets) + usize::from(!is_sender)],
        };
        let layout = &self.channels.layout;
        let slicing =
            Slicing::new(&role.program, layout, one.bytes, (self.blocks_for(one), 1), u64::MAX);
        let slicing = slicing.expect("a channel has room for one slot");
        let work = role.work(layout, &self.channels.workspace(one.from, one.to), &slicing);
        Work {
            input: one.input.unwrap_or(0),
            output: one.output.unwrap_or(0),
            fingerprint: (digest((one.data_type, slicing)) >> 32) as u32,
            // A sender's end has no halves to clear.
            flagged_bytes: if is_sender { 0 } else { work.flagged_bytes },
            ..self.watched(work)
        }
    }
}
