//! Divides a machine's resources into *orbits*, which are the sets that a symmetry maps onto
//! themselves.
//!
//! If a schedule and a machine have the same symmetry, all resources of an orbit are equally busy
//! at all times. So only the representatives' steps are simulated, and one resource stands for each
//! orbit. A machine may have less symmetry than a schedule, for example if each leaf switch joins
//! only some nodes. The simulation then has more representatives than the schedule.

use hocket_plan::{Axis, Rank, Shift, Symmetry};
use hocket_topology::{Automorphisms, LinkId, Topology};
use itertools::Itertools;
use petgraph::unionfind::UnionFind;

/// A part of the machine that serves one request at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// One direction of a link.
    Link(LinkId),
    /// The memory of the GPU or the host that this rank is on.
    Memory(Rank),
    /// The proxy thread of a rank.
    Proxy(Rank),
    /// The thread blocks of a rank.
    Blocks(Rank),
}

/// The number of an orbit of [`Resource`]s. The links come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ResourceId(u32);

impl ResourceId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

pub(crate) struct Orbits {
    /// For each axis of the schedule, the fewest steps along it that map the machine onto itself.
    periods: Vec<u32>,
    symmetry: Symmetry,
    /// The orbit of each link.
    of_link: Vec<ResourceId>,
    /// For each representative, the orbits of its memory, its proxy and its blocks.
    of_rank: Vec<[ResourceId; 3]>,
    /// The first resource of each orbit, with the number of a step's images that use it for each
    /// use that the step itself makes of the orbit.
    pub all: Vec<(Resource, f64)>,
    pub links: usize,
}

/// Returns the permutation of the topology's GPUs that goes with a shift of the ranks, if there is
/// one. GPUs without a rank stay in place.
fn gpu_images(
    topology: &Topology,
    gpus: &[Rank],
    symmetry: &Symmetry,
    by: Shift,
) -> Option<Vec<Rank>> {
    let mut images = vec![None; topology.ranks() as usize];
    for (gpu, rank) in gpus.iter().zip((0..).map(Rank)) {
        let image = gpus[symmetry.rank(rank, by).index()];
        (*images[gpu.index()].get_or_insert(image) == image).then_some(())?;
    }
    Some(images.into_iter().zip(0..).map(|(image, own)| image.unwrap_or(Rank(own))).collect())
}

fn coarsened(axis: Axis, period: u32) -> Axis {
    let [ranks, pieces, slots] = [axis.ranks, axis.pieces, axis.slots].map(|it| it * period);
    Axis { size: axis.size / period, ranks, pieces, slots }
}

fn restricted(symmetry: &Symmetry, periods: &[u32]) -> Symmetry {
    let axes = symmetry.axes().zip(periods).map(|(axis, &period)| coarsened(axis, period));
    axes.filter(|axis| axis.size > 1).collect_vec().try_into().expect("they are parts of digits")
}

impl Orbits {
    /// Finds the orbits under as much of `symmetry` as the machine has. `gpus` has each rank's GPU.
    pub fn new(topology: &Topology, gpus: &[Rank], symmetry: &Symmetry) -> Self {
        let (links, ranks) = (topology.links().len(), gpus.len() as u32);
        // The GPUs are numbered after the links.
        let mut sets = UnionFind::<usize>::new(links + topology.ranks() as usize);
        let automorphisms = (!symmetry.is_trivial()).then(|| Automorphisms::of(topology));
        let mut joins = |axis: Axis| {
            let alone = Symmetry::try_from(vec![axis]).ok()?;
            let gpus = gpu_images(topology, gpus, &alone, alone.generator(0))?;
            let images = automorphisms.as_ref()?.extend(&gpus)?.into_iter().map(LinkId::index);
            let images = images.chain(gpus.iter().map(|gpu| links + gpu.index()));
            images.enumerate().for_each(|(own, image)| _ = sets.union(own, image));
            Some(())
        };
        let period = |axis: Axis| {
            let mut divisors = (1..axis.size).filter(|&it| axis.size.is_multiple_of(it));
            divisors.find(|&it| joins(coarsened(axis, it)).is_some()).unwrap_or(axis.size)
        };
        let periods = symmetry.axes().map(period).collect_vec();
        let (symmetry, sets) = (restricted(symmetry, &periods), sets.into_labeling());
        let (mut sizes, mut ids) = (vec![0_u32; sets.len()], vec![None; sets.len()]);
        sets.iter().for_each(|&set| sizes[set] += 1);
        let mut all = Vec::new();
        let mut id_of = |member: Option<usize>, resource| {
            let mut add = |size: u32| {
                all.push((resource, f64::from(symmetry.order()) / f64::from(size)));
                ResourceId(all.len() as u32 - 1)
            };
            match member.map(|member| sets[member]) {
                Some(set) => *ids[set].get_or_insert_with(|| add(sizes[set])),
                None => add(symmetry.order()),
            }
        };
        let of_link = (0..links).map(|it| id_of(Some(it), Resource::Link(LinkId(it as u32))));
        let of_link = of_link.collect_vec();
        let of_rank = symmetry.representatives(ranks).map(|rank| {
            let memory = id_of(Some(links + gpus[rank.index()].index()), Resource::Memory(rank));
            [memory, id_of(None, Resource::Proxy(rank)), id_of(None, Resource::Blocks(rank))]
        });
        let of_rank = of_rank.collect();
        let links = all.partition_point(|(resource, _)| matches!(resource, Resource::Link(_)));
        Self { periods, symmetry, of_link, of_rank, all, links }
    }

    /// Returns the part of a schedule's symmetry that the machine has.
    pub fn restrict(&self, symmetry: &Symmetry) -> Symmetry {
        restricted(symmetry, &self.periods)
    }

    /// Returns the rank that is simulated in place of `rank`.
    pub fn representative(&self, rank: Rank) -> Rank {
        self.symmetry.split(rank).of
    }

    pub fn id(&self, resource: Resource) -> ResourceId {
        let of_rank = |rank| self.of_rank[self.symmetry.position(rank)];
        match resource {
            Resource::Link(link) => self.of_link[link.index()],
            Resource::Memory(rank) => of_rank(rank)[0],
            Resource::Proxy(rank) => of_rank(rank)[1],
            Resource::Blocks(rank) => of_rank(rank)[2],
        }
    }

    /// The factor by which a representative's use of a resource is multiplied.
    pub fn weight(&self, id: ResourceId) -> f64 {
        self.all[id.index()].1
    }
}
