//! Averages of floats at both ends of their range.

use std::time::Duration;

use hocket::{Backend, Call, Communicator, DataType, Error, Kind, Library, Operator};
use hocket_plan::Encoding;
use hocket_runtime::Kernels;
use itertools::{Itertools, iproduct};
use strum::VariantArray;

use crate::support::*;

on_both!(no_algorithm_overflows_or_loses_the_smallest, nor_does_the_invariant_mode);

/// The bit pattern of a float type's greatest finite number. Consecutive bit patterns, counted from
/// zero, are consecutive numbers.
fn largest(data_type: DataType) -> Option<u64> {
    let Encoding::Float(float) = data_type.encoding() else { return None };
    let ones = (1 << (float.exponent_bits + float.mantissa_bits)) - 1;
    Some(ones - if float.has_infinity { 1 << float.mantissa_bits } else { 1 })
}

/// Checks averages of numbers that are the same on all ranks. The tolerance allows half a unit in
/// the last place for each hop. It allows the same for each rank's division before the sum, since
/// NCCL also divides first.
fn check_extremes(
    communicator: &mut Communicator,
    call: Call,
    data_type: DataType,
) -> Result<(), Error> {
    let (ranks, width) = (u64::from(communicator.ranks()), data_type.bytes());
    let (top, sign) = (largest(data_type).unwrap(), 1 << (8 * width - 1));
    let codes = [top, top | sign, top - 1, 1, 2, ranks, ranks + 1, 0];
    let codes = codes.into_iter().cycle().take(840 * 8).collect_vec();
    let buffer = communicator.allocate(data_type, codes.len())?;
    let bytes = codes.iter().flat_map(|code| code.to_le_bytes().into_iter().take(width));
    buffer.view().write(&bytes.collect_vec())?;
    communicator.run(&call.operator(Operator::Avg), Some(buffer.view()), Some(buffer.view()))?;
    for (bytes, code) in buffer.view().read::<u8>()?.chunks(width).zip(codes) {
        let found = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let is_right = found & !sign <= top && found.abs_diff(code) <= ranks / 2;
        assert!(is_right, "{data_type} on {ranks} ranks: {code:#x} became {found:#x} in {call:?}");
    }
    Ok(())
}

fn floats() -> impl Iterator<Item = DataType> + Clone {
    DataType::VARIANTS.iter().copied().filter(|data_type| data_type.is_float())
}

fn no_algorithm_overflows_or_loses_the_smallest(backend: Backend) {
    let algorithms =
        crate::support::untyped_algorithms().filter(|it| it.kind() == Some(Kind::AllReduce));
    let algorithms = algorithms.collect_vec();
    // One kernel serves them all, and another test holds the specialised ones to its bits.
    let mut config = config(backend, Duration::from_secs(60));
    config.kernels = Kernels::General;
    for ranks in [4, 6] {
        let communicators = Library::new().communicators(ranks, &config).unwrap();
        let check_all = |communicator: &mut Communicator| {
            iproduct!(&algorithms, floats()).try_for_each(|(algorithm, data_type)| {
                check_extremes(communicator, Call::algorithm(algorithm.name()), data_type)
            })
        };
        hocket::on_each_rank(communicators, check_all).unwrap();
    }
}

fn nor_does_the_invariant_mode(backend: Backend) {
    let mut config = config(backend, Duration::from_secs(60));
    (config.invariant, config.nodes) = (true, Some(2));
    let check_all = |communicator: &mut Communicator| {
        floats().try_for_each(|it| check_extremes(communicator, Call::new(Kind::AllReduce), it))
    };
    hocket::on_each_rank(Library::new().communicators(6, &config).unwrap(), check_all).unwrap();
}
