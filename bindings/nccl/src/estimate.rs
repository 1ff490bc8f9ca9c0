//! Predicts a group's time with the simulator, for `ncclGroupSimulateEnd`. The group is not run.

use hocket_engine::selection::Verdict;
use hocket_engine::{DataType, Kind};
use hocket_runtime::Query;

use crate::batch::Batch;
use crate::failure::Outcome;
use crate::queued::Queued;
use crate::setup::LIBRARY;

/// Predicts the time of a group. Different communicators run concurrently, and the calls of one
/// communicator run one after another.
pub fn microseconds(batches: &[Batch]) -> Outcome<f64> {
    batches.iter().try_fold(0.0, |longest, batch| Ok(of_batch(batch)?.max(longest)))
}

fn of_batch(batch: &Batch) -> Outcome<f64> {
    let (mut total, mut longest_transfer) = (0.0, 0);
    let hardware = &batch.comm.place()?.hardware;
    let time = |mut query: Query, bytes: u64| -> Outcome<f64> {
        let mut at = |bytes: u64| -> Outcome<f64> {
            query.bytes = bytes;
            match &LIBRARY.explain(&query)?.0[0].verdict {
                Verdict::Simulated(estimate, _) => Ok(estimate.time_us),
                Verdict::RuledOut(why) => crate::failure::misuse(why),
                _ => unreachable!("the choice is simulated"),
            }
        };
        // Only sizes that are powers of two are simulated, so other sizes are interpolated.
        let (below, above) = (1 << bytes.ilog2(), bytes.next_power_of_two());
        let (least, most) = (at(below)?, at(above)?);
        Ok(least + (most - least) * (bytes - below) as f64 / below as f64)
    };
    for queued in batch.queued() {
        match queued {
            Queued::Collective(own) => {
                let collective =
                    hocket_plan::Collective::standard(own.kind, hardware.ranks, own.root);
                let bytes = own.part_bytes(hardware.ranks) * u64::from(collective.parts());
                let mut query = Query::new(hardware, Some(own.kind), own.data_type, bytes);
                (query.operator, query.root, query.tuning) = (own.operator, own.root, own.tuning);
                query.algorithm = own.algorithm.as_deref().filter(|_| own.is_forced);
                query.max_blocks = own.tuning.budget(hardware)?;
                total += if bytes == 0 { 0.0 } else { time(query, bytes)? };
            }
            Queued::Send(bytes, ..)
            | Queued::Receive(bytes, ..)
            | Queued::Signal(Some((bytes, ..)), _) => {
                longest_transfer = longest_transfer.max(bytes.len);
            }
            Queued::Signal(None, _) | Queued::Wait(..) => {}
        }
    }
    // A rank knows only its own transfers. So they are modelled as an alltoall in which every part
    // is as long as this rank's longest transfer.
    let bytes = longest_transfer * u64::from(hardware.ranks);
    let transfers = Query::new(hardware, Some(Kind::AllToAll), DataType::U8, bytes);
    Ok(total + if bytes == 0 { 0.0 } else { time(transfers, bytes)? })
}
