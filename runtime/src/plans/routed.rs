//! Checks the operands of a routed collective against the call's routing.

use hocket_plan::abi::{OperandMemory, RoutingLayout, RoutingWork};
use hocket_plan::{DataType, Element, Layout, Operand, RowFor, Signature};

use crate::calls::{Routing, View};
use crate::error::{Result, usage};

/// Collects what a call's routed operands have in common.
pub struct RoutedOperands<'a> {
    routing: Routing<'a>,
    layout: RoutingLayout,
    row: usize,
    /// The number of rows in the operands so far.
    rows: Option<usize>,
    scales: Option<View<'a>>,
}

impl<'a> RoutedOperands<'a> {
    /// `scales` is what the call gives under that name.
    pub fn new(routing: Routing<'a>, row: usize, scales: Option<View<'a>>) -> Self {
        Self { routing, layout: routing.layout(), row, rows: None, scales }
    }

    /// Checks a routed operand, and returns where it lies.
    pub fn locate(
        &mut self,
        operand: &Operand,
        view: View,
        is_input: bool,
    ) -> Result<OperandMemory> {
        let (Operand { name, layout, .. }, row) = (operand, self.row);
        let (rows, most) = (view.len() / row, self.layout.most_rows());
        let fault = match (self.routing.experts.row_for, layout) {
            _ if rows * row != view.len() => format!("does not consist of rows of {row} elements"),
            (RowFor::Rank, Layout::Weighted) => "needs a routing with a row for each expert".into(),
            (RowFor::Expert, Layout::Routed) if is_input => {
                "needs a routing with a row for each rank, because it is not `weighted`".into()
            }
            (RowFor::Expert, _) if rows != most => format!("must have {most} rows, not {rows}"),
            _ if *self.rows.get_or_insert(rows) != rows => {
                "must have as many rows as the other routed operands".into()
            }
            _ => {
                let element_stride = view.data_type().bytes() as u64;
                let (address, granule_stride) = (view.address(), element_stride * row as u64);
                return Ok(OperandMemory {
                    address,
                    part_stride: 0,
                    granule_stride,
                    element_stride,
                });
            }
        };
        usage(format!("`{name}` {fault}"))
    }

    /// Returns the kernel's parameters, given the number of elements in each operand that is not
    /// routed.
    pub fn work(&self, signature: &Signature, own_elements: usize) -> Result<RoutingWork> {
        let (row, rows, capacity) =
            (self.row, self.rows.unwrap_or(0), self.routing.experts.capacity);
        let tokens = own_elements / row;
        if tokens * row != own_elements {
            return usage(format!("{own_elements} elements would cut a row of {row} in two"));
        }
        if tokens > capacity as usize {
            return usage(format!("the call has {tokens} tokens, but the capacity is {capacity}"));
        }
        let is_scaled = signature.outputs.iter().any(|it| it.element == Element::ScaledFp8);
        let due = is_scaled.then_some((DataType::F32, rows * (row / Element::BLOCK as usize)));
        match (due, self.scales.map(|it| (it.data_type(), it.len()))) {
            (None, Some(_)) => return usage("this collective has no `scales`"),
            (Some((_, len)), given) if given != due => {
                return usage(format!("the call must give {len} f32s as `scales`"));
            }
            _ => {}
        }
        let (address, rows) = (self.routing.memory.address(), rows.min(self.layout.most_rows()));
        Ok(RoutingWork {
            scales: self.scales.map_or(0, |it| it.address()),
            is_weighted: self.routing.is_weighted.into(),
            ..self.layout.work(address, tokens as u32, rows as u32)
        })
    }

    /// The number of elements in a part, which has room for as many tokens as any rank may have.
    pub fn count(&self) -> usize {
        self.routing.experts.capacity as usize * self.row
    }

    /// Checks that the scales and the routing have memory of their own.
    pub fn check_overlap(&self, name: &str, view: View, is_output: bool) -> Result<()> {
        let (routing, scales) = (self.routing.memory, self.scales);
        if scales.is_some_and(|it| it.overlaps(view) || it.overlaps(routing)) {
            return usage(format!("`scales` overlaps `{name}` or the routing"));
        }
        match is_output && view.overlaps(routing) {
            true => usage(format!("`{name}` overlaps the routing")),
            false => Ok(()),
        }
    }
}
