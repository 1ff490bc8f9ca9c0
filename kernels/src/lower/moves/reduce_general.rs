//! Combines the sources of a move in the general kernel, which learns the data type and the
//! operator only at run time.
//!
//! The arithmetic is in two subroutines, each with a case for every type and operator. `accumulate`
//! adds a source to a total, and `conclude` turns a total into words. The cases come from the same
//! [`Arithmetic`] as a specialised kernel's code, and the sources are combined in the same order,
//! so both kernels give the same bits.

use hocket_plan::Operator;

use super::layout::Unit;
use super::places::Places;
use crate::backend::Multimem;
use crate::ir::{Ir, Val, Var};
use crate::lower::arithmetic::{Arithmetic, Partial, Scalars, reductions};
use crate::lower::block::ThreadBlock;
use crate::lower::multicast::switch_reductions;
use crate::lower::parameters::work;

/// The number of words of data that the subroutines process in one call.
const DATA_WORDS: u32 = 4;
/// The number of words in the largest [`Partial`] for that much data.
const TOTAL_WORDS: u32 = 16;

/// Whether, in this call, a move with the given number of sources needs no arithmetic.
pub fn only_copies<'a>(block: ThreadBlock<'_, 'a>, sources: Val<'a>) -> Val<'a> {
    sources.is(1) & !has_operator(block, Operator::PreMulSum)
}

fn has_operator<'a>(block: ThreadBlock<'_, 'a>, operator: Operator) -> Val<'a> {
    (work!(block, reduction) & 0xff).is(operator as u64)
}

/// Each public method reads one thread's units of all sources, and returns the result for each
/// unit.
pub struct GeneralReducer<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    places: &'k Places<'k, 'a>,
    scalars: Scalars<'a>,
}

impl<'k, 'a> GeneralReducer<'k, 'a> {
    pub fn new(
        block: ThreadBlock<'k, 'a>,
        places: &'k Places<'k, 'a>,
        scalars: Scalars<'a>,
    ) -> Self {
        Self { block, places, scalars }
    }

    /// Reduces any number of sources, one after another.
    pub fn looped(&self, units: &[Unit<'a>]) -> Vec<Val<'a>> {
        let (ir, places, sources) = (self.block.ir, self.places, self.places.source_count());
        let zeros = |unit: &Unit| ir.var(ir.words(unit.width.bytes() / 4));
        let data: Vec<Var> = units.iter().map(zeros).collect();
        let totals: Vec<Var> = units.iter().map(|_| ir.var(ir.words(TOTAL_WORDS))).collect();
        let computes = !only_copies(self.block, sources);
        let of_last = places.last_source_position();
        ir.for_each(sources, |position| {
            let index = position
                .is(of_last)
                .select(sources - 1, position.below(of_last).select(position, position - 1));
            places.read_into(index, units, &data);
            ir.when(computes, || {
                for (total, data) in totals.iter().zip(&data) {
                    let (so_far, data, tag) = (total.get(), data.get(), places.get(index).tag());
                    total.set(self.accumulate(so_far, data, tag, position));
                }
            });
        });
        ir.when(computes, || {
            for (total, data) in totals.iter().zip(&data) {
                let words = self.conclude(total.get()).split();
                data.set(Val::join(&words[..data.get().split().len()]));
            }
        });
        data.iter().map(|data| data.get()).collect()
    }

    /// Lets the switch reduce. The first source has the address of the multicast group.
    pub fn in_switch(&self, multimem: &dyn Multimem<'a>, units: &[Unit<'a>]) -> Vec<Val<'a>> {
        let (block, ir, group) = (self.block, self.block.ir, self.places.first_source());
        let load = |unit: &Unit<'a>| {
            let arguments = [
                work!(block, reduction),
                unit.offset.within(group.address),
                unit.has_data.narrow(),
            ];
            let total = ir.subroutine("load_reduced", &arguments, ir.words(4).ty(), |given| {
                let (code, address, has_data) = (given[0], given[1], given[2]);
                let total = ir.var(ir.words(4));
                ir.switch(code, switch_reductions(), |reduction| {
                    total.set(multimem.load_reduced(address, reduction, has_data.is_not(0)));
                });
                total.get()
            });
            let result = ir.var(total);
            ir.when(has_operator(block, Operator::Avg), || {
                let total = self.accumulate(ir.words(TOTAL_WORDS), total, group.tag(), ir.u32(0));
                result.set(self.conclude(total));
            });
            result.get()
        };
        units.iter().map(load).collect()
    }

    /// Combines `total` with the data of one more source. The source at position zero replaces the
    /// total instead.
    fn accumulate(
        &self,
        total: Val<'a>,
        data: Val<'a>,
        tag: Val<'a>,
        position: Val<'a>,
    ) -> Val<'a> {
        let ir = self.block.ir;
        let arguments = [total, padded(ir, data.split(), DATA_WORDS), tag, position];
        self.call_subroutine("accumulate", &arguments, TOTAL_WORDS, |arithmetic, given| {
            let (total, data, tag, position) = (given[0], given[1], given[2], given[3]);
            let next = arithmetic.start(data, tag);
            let combined = arithmetic.combine(unpack(total, &next), next.clone());
            let words = next.into_iter().zip(combined).flat_map(|(next, combined)| {
                position.is(0).select(next, combined).reinterpret(ir.words(DATA_WORDS).ty()).split()
            });
            padded(ir, words.collect(), TOTAL_WORDS)
        })
    }

    fn conclude(&self, total: Val<'a>) -> Val<'a> {
        let (ir, arguments) = (self.block.ir, [total, self.places.result_tag()]);
        self.call_subroutine("conclude", &arguments, DATA_WORDS, |arithmetic, given| {
            let (total, tag) = (given[0], given[1]);
            let like = arithmetic.start(ir.words(DATA_WORDS), ir.u32(0));
            arithmetic.finish(unpack(total, &like), tag)
        })
    }

    /// Calls a subroutine that has a case for each reduction, and returns a vector of `words`
    /// words. `case` emits one case, given its arithmetic and the parameters that stand for
    /// `arguments`.
    fn call_subroutine(
        &self,
        name: &str,
        arguments: &[Val<'a>],
        words: u32,
        case: impl Fn(Arithmetic<'_, 'a>, &[Val<'a>]) -> Val<'a>,
    ) -> Val<'a> {
        let (block, ir, Scalars { ranks, factor, .. }) = (self.block, self.block.ir, self.scalars);
        let all = [&[work!(block, reduction), ranks, factor], arguments].concat();
        ir.subroutine(name, &all, ir.words(words).ty(), |given| {
            let (code, scalars) =
                (given[0], Scalars { ranks: given[1], factor: given[2], ..self.scalars });
            let result = ir.var(ir.words(words));
            ir.switch(code, reductions(), |reduction| {
                result.set(case(Arithmetic::new(block, reduction, scalars), &given[3..]));
            });
            result.get()
        })
    }
}

/// Builds a vector of `count` words from `words`, followed by zeros.
fn padded<'a>(ir: &Ir<'a>, mut words: Vec<Val<'a>>, count: u32) -> Val<'a> {
    assert!(words.len() <= count as usize, "every type's total fits");
    words.resize(count as usize, ir.u32(0));
    Val::join(&words)
}

/// Splits the first words of `total` into parts that have the same types as the parts of `like`.
fn unpack<'a>(total: Val<'a>, like: &Partial<'a>) -> Partial<'a> {
    let words = total.split();
    let part = |(words, like): (_, &Val<'a>)| Val::join(words).reinterpret(like.ty());
    words.chunks(DATA_WORDS as usize).zip(like).map(part).collect()
}
