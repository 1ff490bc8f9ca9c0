//! Extends a permutation of the GPUs to all devices and links, if the machine looks the same after
//! it.
//!
//! Devices are matched level by level, going outwards from the GPUs. A device's image is one whose
//! links to the lower levels are the images of the device's own. Hashes find the candidates, and
//! the result is then checked link by link.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use hocket_plan::{Rank, Symmetry};
use itertools::{Itertools, chain};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{Device, DeviceId, Link, LinkId, LinkKind, Topology};

/// Looks for the automorphisms of one topology.
pub struct Automorphisms<'a> {
    topology: &'a Topology,
    /// For each device, the fewest links between it and a GPU.
    levels: Vec<u32>,
    /// The devices other than GPUs, in order of level and then of id.
    outwards: Vec<DeviceId>,
    /// The devices with each signature, in order.
    by_signature: FxHashMap<u64, Vec<DeviceId>>,
    /// For each device, its position among those with its signature.
    ordinals: Vec<u32>,
    by_ends: FxHashMap<(DeviceId, DeviceId, LinkKind), LinkId>,
}

impl<'a> Automorphisms<'a> {
    /// Prepares for any number of searches.
    pub fn of(topology: &'a Topology) -> Self {
        let (devices, gpus) = (topology.devices().len(), topology.ranks());
        let mut levels = vec![u32::MAX; devices];
        let mut queue: VecDeque<_> = (0..gpus).map(|gpu| (DeviceId(gpu), 0)).collect();
        while let Some((device, level)) = queue.pop_front() {
            if levels[device.index()] == u32::MAX {
                levels[device.index()] = level;
                let next = topology.graph.links_from(device).map(|link| (link.to, level + 1));
                queue.extend(next.filter(|(to, _)| levels[to.index()] == u32::MAX));
            }
        }
        let others = (gpus..devices as u32).map(DeviceId);
        let outwards = others.sorted_by_key(|device| levels[device.index()]).collect();
        let ends = topology.links().iter().map(|link| (link.from, link.to, link.kind));
        let by_ends = ends.zip((0..).map(LinkId)).collect();
        let (by_signature, ordinals) = (FxHashMap::default(), vec![0; devices]);
        let mut own = Self { topology, levels, outwards, by_signature, ordinals, by_ends };
        for device in own.outwards.clone() {
            let alike = own.by_signature.entry(own.signature(device, |it| it)).or_default();
            own.ordinals[device.index()] = alike.len() as u32;
            alike.push(device);
        }
        own
    }

    /// Hashes a device's kind and its links to lower levels, whose far ends are mapped by `image`.
    fn signature(&self, device: DeviceId, image: impl Fn(DeviceId) -> DeviceId) -> u64 {
        let topology = self.topology;
        let links = chain(topology.leaving(device), topology.entering(device));
        let hash = |&Link { from, to, kind, bandwidth, .. }: &Link| {
            let other = if from == device { to } else { from };
            let is_lower = self.levels[other.index()] < self.levels[device.index()];
            let hash = FxBuildHasher.hash_one((is_lower.then(|| image(other))?, kind, bandwidth));
            // The hashes are added up, so they must not be linear in the ids.
            Some(hash.wrapping_mul(hash >> 29 | 1))
        };
        let sum = links.filter_map(|&link| hash(&topology[link])).fold(0, u64::wrapping_add);
        FxBuildHasher.hash_one((sum, topology[device].kind))
    }

    /// Returns the image of each link, if each GPU can be mapped to its item of `gpus` without
    /// changing the machine or the choice of NICs. Routes are then mapped to routes.
    pub fn extend(&self, gpus: &[Rank]) -> Option<Vec<LinkId>> {
        let topology = self.topology;
        let mut images = gpus.iter().map(|&gpu| DeviceId::from(gpu)).collect_vec();
        images.resize(topology.devices().len(), DeviceId(0));
        for &device in &self.outwards {
            let alike = self.by_signature.get(&self.signature(device, |it| images[it.index()]))?;
            images[device.index()] = *alike.get(self.ordinals[device.index()] as usize)?;
        }
        let keeps_nics = |(gpu, &image): (u32, &Rank)| {
            let nics = topology.nics(Rank(gpu)).iter().map(|nic| images[nic.index()]);
            nics.sorted_unstable().eq(topology.nics(image).iter().copied())
        };
        let keeps_kind =
            |(device, &image): (&Device, &DeviceId)| device.kind == topology[image].kind;
        let keeps_kinds = topology.devices().iter().zip(&images).all(keeps_kind);
        (keeps_kinds && (0..).zip(gpus).all(keeps_nics)).then_some(())?;
        let mut is_taken = vec![false; topology.links().len()];
        let image = |link: &Link| {
            let (from, to) = (images[link.from.index()], images[link.to.index()]);
            let image = *self.by_ends.get(&(from, to, link.kind))?;
            let is_new = !std::mem::replace(&mut is_taken[image.index()], true);
            (is_new && topology[image] == Link { from, to, ..*link }).then_some(image)
        };
        topology.links().iter().map(image).collect()
    }
}

impl Topology {
    /// Returns a symmetry of the ranks that maps the whole machine onto itself. Whatever holds for
    /// one of its representatives holds for all the ranks that it stands for.
    pub(crate) fn symmetry(&self) -> Symmetry {
        let (automorphisms, ranks) = (Automorphisms::of(self), (0..self.ranks()).map(Rank));
        let holds = |symmetry: &Symmetry| {
            symmetry.generators().all(|shift| {
                let images = ranks.clone().map(|rank| symmetry.rank(rank, shift)).collect_vec();
                automorphisms.extend(&images).is_some()
            })
        };
        self.target().symmetries().into_iter().map(|it| it.symmetry).find(holds).unwrap_or_default()
    }
}
