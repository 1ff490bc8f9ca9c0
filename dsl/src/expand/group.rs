//! The group of ranks on which an algorithm runs, and the predefined values that describe it.

use std::cell::{OnceCell, RefCell, RefMut};
use std::rc::Rc;

use hocket_plan::{AxisSet, Digit, Digits, Rank, Symmetry, Target};
use rustc_hash::FxHashMap;

use super::memo::{Context, Memo};
use super::outcome::{Outcome, fail};
use super::value::{List, Region, Value};
use crate::ast::Predefined;
use crate::sources::Span;

/// The ranks on which an algorithm runs. The algorithm sees them as *members* numbered from 0.
pub struct Group {
    pub ranks: List,
    pub root: Option<u32>,
    layout: Rc<Layout>,
    /// Not set until the algorithm's header has been evaluated.
    buffers: OnceCell<Buffers>,
    /// The operands and the arguments, if the algorithm is the main one and has a signature.
    pub declared: OnceCell<Vec<(Box<str>, Value)>>,
    /// For each axis, the member that is the image of member 0.
    member_strides: OnceCell<Vec<Option<u32>>>,
}

/// How the members of a group lie in the machine. That is the same for all images of the group.
#[derive(Default)]
pub struct Layout {
    ranks: Rc<[Rank]>,
    nodes_and_rails: OnceCell<[Value; 2]>,
    rings: OnceCell<Value>,
    neighbours: OnceCell<Value>,
    memo: RefCell<Memo>,
}

/// The layouts of all groups so far, which later calls and later attempts reuse.
#[derive(Default)]
pub struct Layouts(FxHashMap<Rc<[Rank]>, Rc<Layout>>);

pub struct Buffers {
    pub input: Rc<Region>,
    pub output: Rc<Region>,
    chunks: u32,
}

impl Group {
    pub fn new(ranks: List, root: Option<u32>, layouts: &mut Layouts) -> Rc<Self> {
        let new =
            |ranks: &Rc<[Rank]>| Rc::new(Layout { ranks: ranks.clone(), ..Layout::default() });
        let layout = layouts.0.entry(ranks.indices().map(Rank).collect()).or_insert_with_key(new);
        let (buffers, declared, member_strides) = Default::default();
        Rc::new(Self { ranks, root, layout: layout.clone(), buffers, declared, member_strides })
    }

    pub fn memo(&self) -> RefMut<'_, Memo> {
        self.layout.memo.borrow_mut()
    }

    pub fn context(&self) -> Context {
        let length = |region: &Region| region.chunk_count() / region.unit;
        let lengths = |it: &Buffers| [it.chunks, length(&it.input), length(&it.output)];
        (self.root, self.buffers.get().map(lengths))
    }

    pub fn len(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// Returns the digits by which `axes` rotate the members, if there are `len` members and the
    /// axes may map the group onto itself.
    pub fn member_digits(&self, axes: AxisSet, len: u32, symmetry: &Symmetry) -> Option<Digits> {
        (len == self.len()).then_some(())?;
        let ranks = &self.layout.ranks;
        let stride = |shift| {
            let image = symmetry.rank(ranks[0], shift);
            ranks.iter().position(|&rank| rank == image).map(|member| member as u32)
        };
        let strides =
            self.member_strides.get_or_init(|| symmetry.generators().map(stride).collect());
        axes.iter().map(|axis| Some(Digit { axis, stride: strides[axis]? })).collect()
    }

    /// Sets what the names `input`, `output` and `chunks` mean in the algorithm.
    pub fn set_buffers(&self, input: &Region, output: &Region, chunks: u32, unit: u32) {
        let (input, output) =
            (input.rename("input", unit).into(), output.rename("output", unit).into());
        self.buffers.get_or_init(|| Buffers { input, output, chunks });
    }

    pub fn buffers(&self, span: Span) -> Outcome<&Buffers> {
        self.buffers
            .get()
            .map_or_else(|| fail(span, "an algorithm's header cannot use its chunks", ""), Ok)
    }

    /// The value of a name in the header of the algorithm's collective.
    pub fn declared(&self, name: &str, span: Span) -> Outcome<Value> {
        let found = self.declared.get().into_iter().flatten().find(|it| &*it.0 == name);
        found.map_or_else(
            || fail(span, format!("`{name}` has no value here"), ""),
            |it| Ok(it.1.clone()),
        )
    }

    pub fn predefined(
        &self,
        predefined: Predefined,
        target: &Target,
        span: Span,
    ) -> Outcome<Value> {
        let Layout { ranks, nodes_and_rails, rings, neighbours, .. } = &*self.layout;
        let layout = || nodes_and_rails.get_or_init(|| self.compute_nodes_and_rails(target));
        Ok(match predefined {
            Predefined::All => Value::List(List::range(0, self.ranks.len() as i64)),
            Predefined::Ranks => Value::Integer(self.ranks.len() as i64),
            Predefined::Nodes => layout()[0].clone(),
            Predefined::Rails => layout()[1].clone(),
            Predefined::Rings => rings.get_or_init(|| lists(target.rings(ranks))).clone(),
            Predefined::Neighbours => {
                neighbours.get_or_init(|| lists(target.neighbours(ranks))).clone()
            }
            Predefined::Chunks => Value::Integer(self.buffers(span)?.chunks.into()),
            Predefined::Input => Value::Chunks(self.buffers(span)?.input.clone()),
            Predefined::Output => Value::Chunks(self.buffers(span)?.output.clone()),
            Predefined::Root => match self.root {
                Some(root) => Value::Integer(root.into()),
                None => {
                    return fail(
                        span,
                        "this collective has no root",
                        "broadcast, reduce, gather and scatter have one",
                    );
                }
            },
        })
    }

    /// How many steps of the budget it costs to compute a predefined value. The result is cached,
    /// so only the first use costs anything.
    pub fn cost_of(&self, predefined: Predefined, target: &Target) -> u64 {
        let (ranks, Layout { neighbours, rings, .. }) = (self.ranks.len(), &*self.layout);
        match predefined {
            Predefined::Neighbours if neighbours.get().is_none() => ranks * ranks,
            Predefined::Rings if rings.get().is_none() && target.wiring.is_some() => 64 * ranks,
            _ => 0,
        }
    }

    /// Computes `nodes`, which lists the members on each node, and `rails`, which lists the members
    /// that have the same position in their nodes.
    fn compute_nodes_and_rails(&self, target: &Target) -> [Value; 2] {
        let nodes = target.nodes_of(&self.layout.ranks);
        let rail = |position| nodes.iter().filter_map(|node| node.get(position).copied()).collect();
        let rails = (0..nodes.iter().map(Vec::len).max().unwrap_or(0)).map(rail).collect();
        [lists(nodes), lists(rails)]
    }
}

fn lists(lists: Vec<Vec<usize>>) -> Value {
    let number = |member: usize| Value::Integer(member as i64);
    lists.into_iter().map(|list| list.into_iter().map(number).collect::<Value>()).collect()
}
