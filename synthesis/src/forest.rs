//! The result of every method of synthesis. A *forest* gives each chunk of each demand the tree of
//! routes along which the chunk travels.

use std::ops::Range;

use crate::fabric::{Fabric, RouteId};
use crate::translations::Translations;

/// One hop of a tree.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    pub route: RouteId,
    /// The step of the transfer. It is later than the step that brought the data to the sender.
    pub step: u32,
}

#[derive(Clone, Debug)]
pub struct Tree {
    pub demand: usize,
    /// The chunks of the demand's part that travel along this tree.
    pub pieces: Range<u32>,
    /// The transfers. Each comes after the transfer that brought its data, and no two have the same
    /// receiver.
    pub transfers: Vec<Transfer>,
}

#[derive(Clone, Debug)]
pub struct Forest {
    /// The number of chunks in each part.
    pub chunks: u32,
    pub trees: Vec<Tree>,
    /// If this is set, the trees are only those of rank 0, and every rank uses a shifted copy.
    pub translations: Option<Translations>,
}

/// Assigns steps to the routes of a tree, so that each rank forwards a chunk as soon as it arrives.
pub fn earliest_transfers(fabric: &Fabric, routes: &[RouteId]) -> Vec<Transfer> {
    let mut depth = vec![0; fabric.ranks()];
    let transfer = |&route: &RouteId| {
        let step = depth[fabric[route].from.index()];
        depth[fabric[route].to.index()] = step + 1;
        Transfer { route, step }
    };
    routes.iter().map(transfer).collect()
}

impl Forest {
    /// Creates a forest from one tree for each chunk, listed demand after demand.
    pub fn of_chunks(chunks: u32, trees: impl Iterator<Item = Vec<Transfer>>) -> Self {
        let tree = |(chunk, transfers): (u32, _)| {
            let (demand, piece) = ((chunk / chunks) as usize, chunk % chunks);
            Tree { demand, pieces: piece..piece + 1, transfers }
        };
        Self { chunks, trees: (0..).zip(trees).map(tree).collect(), translations: None }
    }

    pub fn steps(&self) -> u32 {
        let transfers = self.trees.iter().flat_map(|tree| &tree.transfers);
        transfers.map(|transfer| transfer.step + 1).fold(0, u32::max)
    }

    /// Adds to `links` the microseconds for which the forest keeps each link busy, per byte of a
    /// part.
    pub fn load(&self, fabric: &Fabric, links: &mut [f64]) {
        let class = |id: RouteId| match &self.translations {
            Some(translations) => translations.offset(&fabric[id]),
            None => id.index(),
        };
        let mut carried = vec![0; fabric.routes.len()];
        for tree in &self.trees {
            tree.transfers.iter().for_each(|one| carried[class(one.route)] += tree.pieces.len());
        }
        for (id, route) in fabric.route_ids().zip(&fabric.routes) {
            let parts = carried[class(id)] as f64 / f64::from(self.chunks);
            route.hops.iter().for_each(|hop| links[hop.link.index()] += parts * fabric.cost(hop));
        }
    }
}
