//! The methods for parts of different lengths.
//!
//! Such a call fills a table of counts on the device, and then runs an ordinary schedule that reads
//! its lengths from that table. Unless every rank's host knows all counts, an allgather exchanges
//! them first, and the counts kernel checks them.

use bytemuck::Zeroable;
use hocket_plan::abi::{
    CollectiveLaunch, CountedBuffer, CountsLaunch, CountsLayout, CountsPhase, CountsSummary,
    MAX_THREADS, VECTOR_BYTES, WORDS_IN_LAUNCH, Work,
};
use hocket_plan::{Area, Collective, DataType, Kind, Operator};

use super::Communicator;
use crate::calls::{Arguments, Buffer, Call, Counts, View};
use crate::device::LaunchAttributes;
use crate::digest::digest;
use crate::error::{Result, usage};
use crate::launcher::launch_kernel;
use crate::plans::{Capacity, OnMiss, PlanId, Request};

/// The most ranks that can exchange a count for each pair of them.
const MAX_PAIRED_RANKS: u32 = 4096;

/// An uneven call that has its plan and its table.
struct Prepared {
    plan: PlanId,
    launch: CollectiveLaunch,
    layout: CountsLayout,
    table: Buffer,
}

impl Communicator {
    /// Sends `inputs[r]` to rank `r`, and receives `outputs[r]` from it. Parts may be uneven or
    /// empty.
    pub fn alltoallv(&mut self, inputs: &[View], outputs: &[View]) -> Result<()> {
        self.run_uneven(&Call::new(Kind::AllToAll), inputs, outputs)
    }

    /// Every rank gets rank `r`'s input in `outputs[r]`. Parts may be uneven or empty.
    pub fn allgatherv(&mut self, input: View, outputs: &[View]) -> Result<()> {
        self.run_uneven(&Call::new(Kind::AllGather), &[input], outputs)
    }

    /// Rank `r` gets the reduction of every rank's `inputs[r]`. Parts may be uneven or empty.
    pub fn reduce_scatterv(
        &mut self,
        inputs: &[View],
        output: View,
        operator: Operator,
    ) -> Result<()> {
        self.run_uneven(&Call::new(Kind::ReduceScatter).operator(operator), inputs, &[output])
    }

    /// Makes a call of an alltoall, an allgather or a reduce-scatter, with a view for each part.
    /// The call may name any algorithm for those collectives.
    pub fn run_uneven(&mut self, call: &Call, inputs: &[View], outputs: &[View]) -> Result<()> {
        let (_label, rank) = (self.label(call.subject, call.tag), self.rank().index());
        let (kind, parts) = self.shape_of(call)?;
        for (views, due) in [inputs, outputs].into_iter().zip(parts) {
            if views.len() != due {
                let (ranks, given) = (self.ranks(), views.len());
                return usage(format!("{kind} on {ranks} ranks needs {due} parts, not {given}"));
            }
            views.iter().try_for_each(|view| view.check_device(self.resources.device()))?;
        }
        let [sent, kept] = [inputs, outputs].map(|parts| parts[rank.min(parts.len() - 1)]);
        if sent.bytes() != kept.bytes() {
            let (sent, kept) = (sent.len(), kept.len());
            return usage(format!(
                "this rank's part has {sent} elements, but its output has {kept}"
            ));
        }
        let all = || inputs.iter().chain(outputs);
        let data_type = if kind.reduces() { sent.data_type() } else { DataType::U8 };
        if kind.reduces() && all().any(|view| view.data_type() != data_type) {
            return usage("the parts hold different types");
        }
        self.count_tables.check_overlaps([inputs, outputs], rank)?;

        // Only in an alltoall does a rank not know all counts.
        let known = match kind {
            Kind::AllToAll => None,
            Kind::AllGather => Some(outputs),
            _ => Some(inputs),
        };
        let bytes = |view: &View| view.bytes() as u64;
        let part_bytes = known.and_then(|parts| parts.iter().map(bytes).max());
        let gathered = known.map_or(inputs.len(), |_| 0);
        let mut prepared =
            self.prepare_uneven(call, Capacity { data_type, part_bytes }, gathered)?;
        let Prepared { plan, launch: CollectiveLaunch { work, typed }, layout, .. } = &mut prepared;
        let may_be_misaligned = known.is_none() && self.plans[*plan].loaded().program.relays;
        let misaligned = all().fold(0, |bits, view| bits | view.address() | bytes(view));
        typed.is_aligned = (misaligned.is_multiple_of(VECTOR_BYTES) && !may_be_misaligned).into();
        let lengths =
            known.unwrap_or_default().iter().fold(0, |hash, it| digest((hash, it.bytes())));
        work.fingerprint = (digest((work.fingerprint, lengths)) >> 32) as u32;

        let summary = CountsSummary { unit_bytes: 1, tiles: work.tiles, ..Default::default() };
        let words = &mut self.count_tables.words;
        words.clear();
        words.extend(bytemuck::cast::<_, [u64; CountsLayout::SUMMARY]>(summary));
        let (address, bytes): (&dyn Fn(&View) -> u64, _) = (&|view| view.address(), &bytes);
        let lists = [
            (&layout.inputs, inputs, address),
            (&layout.outputs, outputs, address),
            (&layout.given, known.unwrap_or(inputs), bytes),
            (&layout.expected, outputs, bytes),
        ];
        for (list, views, word) in lists {
            words.extend(views.iter().map(word));
            words.resize(list.end, 0);
        }

        let mut launch = self.counts_launch(&prepared, (1, u64::MAX));
        self.copy_words(&mut launch)?;
        if known.is_none() {
            let given = prepared.table.slice(prepared.layout.given.clone());
            self.gather_counts(call, given, &prepared)?;
            self.launch_counts(&mut launch, CountsPhase::Compare)?;
        }
        // SAFETY: the views are still borrowed, and the table has their addresses and lengths.
        unsafe { self.start(prepared.plan, &mut prepared.launch) }
    }

    /// Makes a call of an alltoall, an allgather or a reduce-scatter whose counts are on the
    /// device. The parts of the input follow each other without gaps, and so do those of the
    /// output.
    ///
    /// If a count is negative or above the capacity, or if the parts do not fit in a buffer, the
    /// communicator fails, and nothing is accessed out of bounds.
    pub fn run_counted(
        &mut self,
        call: &Call,
        input: View,
        output: View,
        Counts { sent, received, row, capacity }: Counts,
    ) -> Result<()> {
        let (_label, data_type) = (self.label(call.subject, call.tag), input.data_type());
        let (_, parts) = self.shape_of(call)?;
        let views = [Some(output), received, Some(input), Some(sent)];
        views.iter().flatten().try_for_each(|it| it.check_device(self.resources.device()))?;
        for (name, counts, due) in
            [("sent", Some(sent), parts[0]), ("received", received, parts[1])]
        {
            if counts.is_some_and(|it| (it.data_type(), it.len()) != (DataType::I64, due)) {
                return usage(format!("the counts of what is {name} must be {due} i64s"));
            }
        }
        if output.data_type() != data_type {
            return usage("the input and the output hold different types");
        }
        let overlaps =
            |at: usize, own: View| views[at + 1..].iter().flatten().any(|it| it.overlaps(own));
        if overlaps(0, output) || received.is_some_and(|it| overlaps(1, it)) {
            return usage("the output or its counts overlap another buffer");
        }
        let unit_bytes = (row as u64).saturating_mul(data_type.bytes() as u64);
        let rows = (capacity as u64).saturating_mul(self.ranks().into());
        if row == 0 || rows > u32::MAX.into() || rows.saturating_mul(unit_bytes) >> 60 > 0 {
            return usage(format!(
                "the ranks cannot each have a capacity of {capacity} rows of {row} elements"
            ));
        }

        let part_bytes = Some(capacity as u64 * unit_bytes);
        let mut prepared =
            self.prepare_uneven(call, Capacity { data_type, part_bytes }, parts[0])?;
        let CollectiveLaunch { work, typed } = &mut prepared.launch;
        typed.is_aligned =
            (input.address() | output.address() | unit_bytes).is_multiple_of(VECTOR_BYTES).into();
        work.fingerprint = (digest((work.fingerprint, unit_bytes)) >> 32) as u32;

        let mut launch = self.counts_launch(&prepared, (unit_bytes, capacity as u64));
        for (buffer, view) in launch.buffers.iter_mut().zip([input, output]) {
            let room = (view.len() / row).try_into().unwrap_or(u32::MAX);
            (buffer.address, buffer.room) = (view.address(), room);
        }
        launch.received = received.map_or(0, |view| view.address());
        self.gather_counts(call, sent, &prepared)?;
        self.launch_counts(&mut launch, CountsPhase::Pack)?;
        // SAFETY: the views are still borrowed, and the counts kernel has checked that the parts
        // fit.
        unsafe { self.start(prepared.plan, &mut prepared.launch) }
    }

    /// Returns a call's collective, with the numbers of the parts of its input and its output.
    fn shape_of(&mut self, call: &Call) -> Result<(Kind, [usize; 2])> {
        self.check_usable()?;
        let kind = self.plans.kind_of(&self.resources, &self.defaults, call)?;
        let collective = kind.map(|kind| Collective::standard(kind, self.ranks(), call.root));
        match kind
            .zip(collective)
            .filter(|it| it.1.count_numbers(Area::Input, self.rank()).is_some())
        {
            Some((kind, it)) => {
                Ok((kind, [it.input_parts(), it.output_parts()].map(|it| it as usize)))
            }
            None => usage("only alltoall, allgather and reduce_scatter can have uneven parts"),
        }
    }

    /// `gathered` is the number of counts that each rank gives to the others.
    fn prepare_uneven(
        &mut self,
        call: &Call,
        capacity: Capacity,
        gathered: usize,
    ) -> Result<Prepared> {
        if gathered > MAX_PAIRED_RANKS as usize {
            return usage(format!("at most {MAX_PAIRED_RANKS} ranks can exchange these counts"));
        }
        let (arguments, mut launch) = (&Arguments::default(), CollectiveLaunch::default());
        let (buffers, defaults, uneven) = ([None; 2], &self.defaults, Some(capacity));
        let request = Request { call, buffers, arguments, defaults, uneven };
        let plan = self.plans.prepare(&self.resources, request, OnMiss::Compile, &mut launch)?;
        self.set_timeout(call, &mut launch);
        self.resources.counts_kernel()?;

        let layout = CountsLayout::new(self.ranks(), gathered);
        let table = self.count_table(layout.gathered.end)?;
        let counts = if gathered == 0 { &layout.given } else { &layout.gathered };
        launch.work.count_table = table.view().address();
        launch.work.counts = table.slice(counts.clone()).address();
        Ok(Prepared { plan: plan.expect("a missing plan is made"), launch, layout, table })
    }

    fn count_table(&mut self, words: usize) -> Result<Buffer> {
        let (device, tables) = (self.resources.device(), &mut self.count_tables.tables);
        if tables.last().is_none_or(|table| table.bytes < 8 * words as u64) {
            // Unlike an allocation, an upload also works while a graph is being captured.
            tables.push(device.upload(&vec![0; 8 * words])?);
        }
        let memory = tables[tables.len() - 1].clone();
        Ok(Buffer::new(device.clone(), memory, None, DataType::I64, words))
    }

    fn counts_launch(
        &self,
        prepared: &Prepared,
        (unit_bytes, capacity): (u64, u64),
    ) -> CountsLaunch {
        let collective = &self.plans[prepared.plan].loaded().program.collective;
        let buffer = |(area, parts)| {
            let numbers = collective.count_numbers(area, self.rank()).expect("it can be uneven");
            let (first, step) = (numbers.first as u32, numbers.step as u32);
            CountedBuffer { parts, first, step, ..Default::default() }
        };
        let sides =
            [(Area::Input, collective.input_parts()), (Area::Output, collective.output_parts())];
        CountsLaunch {
            work: Work { blocks: 1, states: 0, contexts: 0, ..prepared.launch.work },
            buffers: sides.map(buffer),
            unit_bytes,
            capacity,
            rank: self.rank().0,
            are_shared: collective.kind().is_some_and(Kind::reduces).into(),
            ..Zeroable::zeroed()
        }
    }

    fn copy_words(&self, launch: &mut CountsLaunch) -> Result<()> {
        for (words, first) in
            self.count_tables.words.chunks(WORDS_IN_LAUNCH).zip((0..).step_by(WORDS_IN_LAUNCH))
        {
            launch.words[..words.len()].copy_from_slice(words);
            (launch.first_word, launch.word_count) = (first, words.len() as u32);
            self.launch_counts(launch, CountsPhase::Copy)?;
        }
        Ok(())
    }

    fn gather_counts(&mut self, call: &Call, own: View, prepared: &Prepared) -> Result<()> {
        let buffers = [own, prepared.table.slice(prepared.layout.gathered.clone())].map(Some);
        let (allgather, mut launch) = (Call::new(Kind::AllGather), CollectiveLaunch::default());
        let plan = self.prepare(&allgather, buffers, &Arguments::default(), &mut launch)?;
        self.set_timeout(call, &mut launch);
        // SAFETY: the views are still borrowed.
        unsafe { self.start(plan, &mut launch) }
    }

    fn launch_counts(&self, launch: &mut CountsLaunch, phase: CountsPhase) -> Result<()> {
        launch.phase = phase as u32;
        let attributes =
            LaunchAttributes { threads: MAX_THREADS, cluster: 1, ..Default::default() };
        // SAFETY: the table has the layout that the parameters imply, and any counts that the
        // caller receives have been checked to have room.
        unsafe {
            launch_kernel(&self.resources, self.resources.counts_kernel()?, launch, attributes, &[])
        }
    }
}
