//! Averages of floats at both ends of their range, and the scaling operators in new collectives.

use std::time::Duration;

use hocket::{Algorithm, Backend, Call, Communicator, DataType, Error, Kind, Library, Operator};
use hocket_plan::Encoding;
use hocket_runtime::Kernels;
use itertools::{Itertools, iproduct};
use strum::VariantArray;

use crate::formulas::{Case, check_case};
use crate::support::*;

on_both!(
    no_algorithm_overflows_or_loses_the_smallest,
    nor_does_the_invariant_mode,
    new_collectives_average_and_premultiply,
    so_do_collectives_with_formulas,
);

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

/// Each partial sum of a scan is both a result and the operand of the next reduction.
fn new_collectives_average_and_premultiply(backend: Backend) {
    let text = "collective scan: input[1] -> output[1] {
        output[0] = input[0]
        for r in 1..ranks { output[r] = reduce(output[r - 1], input[r]) }
    }";
    let library = Library::new().with(Algorithm::parse("scan.coll", text).unwrap());
    on_ranks(&library, backend, 6, |communicator| {
        let (own, buffer) =
            (communicator.rank().0 as f32, communicator.allocate(DataType::F32, 9)?);
        let (scan, data) = (Call::algorithm("scan"), Some(buffer.view()));
        let squares = (0..=own as u32).map(|rank| (rank * rank) as f32).sum::<f32>();
        for (call, due) in
            [(scan.operator(Operator::Avg), own / 2.0), (scan.premultiplied(own), squares)]
        {
            for &protocol in protocols(communicator) {
                buffer.view().write(&[own; 9])?;
                communicator.run(&call.tuning(forcing(protocol)), data, data)?;
                assert_eq!(buffer.view().read::<f32>()?, [due; 9]);
            }
        }
        let integers = buffer.elements_at(0, DataType::I32, 9);
        let error =
            communicator.run(&scan.operator(Operator::Avg), integers, integers).unwrap_err();
        assert!(error.to_string().contains("only a standard collective can average i32"));
        Ok(())
    });
}

fn so_do_collectives_with_formulas(backend: Backend) {
    let names = ["allreduce_rmsnorm_two_shot", "allreduce_fp8", "reduce_scatter_f32"];
    on_ranks(&Library::new(), backend, 3, |communicator| {
        let protocols = protocols(communicator).iter().cycle();
        let cases = iproduct!([Operator::Avg, Operator::PreMulSum], names).zip(protocols);
        for ((operator, name), &protocol) in cases {
            let case = Case { operator, protocol, ..Case::new(DataType::Bf16) };
            check_case(communicator, &Algorithm::load(name)?, case)?;
        }
        Ok(())
    });
}
