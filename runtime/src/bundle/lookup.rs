//! Finds the stored choice and the stored schedule for a call. A schedule matches if it suits the
//! communicator once its ranks have been renumbered.
//!
//! The result of a lookup depends only on the query and the file, so ranks in different processes
//! get the same result.

use hocket_plan::{Protocol, Rank, ReductionOrder, Renumbering, Shape, Target};
use itertools::Itertools;

use super::Bundle;
use super::index::{Case, CaseKey, Launch, Section, StoredSchedule, Variant, links};
use crate::error::Result;
use crate::programs::{Choice, Query, Recipe};

impl Section {
    /// Returns the renumbering that turns a stored schedule into a schedule for `shape` and `root`.
    /// If `order` is given, the renumbered schedule must reduce in that order. Returns `None` if
    /// there is no such renumbering.
    fn fit(
        &self,
        stored: &StoredSchedule,
        (shape, root): (&Shape, Rank),
        order: Option<&ReductionOrder>,
    ) -> Option<Renumbering> {
        let roots = stored.root.zip(Some(root));
        if stored.is_tied && roots.is_some_and(|(stored, wanted)| stored != wanted) {
            return None;
        }
        let renumbering = self.shape.renumbering(shape, roots)?;
        let keeps = |order: &ReductionOrder| {
            let own = ReductionOrder::by_nodes(self.shape.ranks, &self.shape.nodes);
            stored.is_invariant && own.renumbered(&renumbering) == *order
        };
        ((!stored.is_tied || renumbering.is_identity()) && order.is_none_or(keeps))
            .then_some(renumbering)
    }

    /// Whether the section was made for the links of `target`. A target that knows of no missing
    /// links matches any section, because the links that the bundle was made for are assumed to
    /// exist.
    fn has_links_of(&self, target: &Target) -> bool {
        links(target).is_none_or(|links| Some(links) == self.links)
    }

    /// Returns the stored choice for a call, or the reason why there is none.
    pub fn choice(&self, query: &Query) -> std::result::Result<Choice, &'static str> {
        let (shape, key) = (query.hardware.shape(), CaseKey::of(query));
        if self.shape.renumbering(&shape, None).is_none() {
            return Err("its ranks share memory in other sets than the topology's");
        }
        if !self.has_links_of(&query.hardware.target()) {
            return Err("it was made for other links between the ranks");
        }
        let is_alike = |case: &&Case| {
            let data_type = if key.only_copies() { key.data_type } else { case.key.data_type };
            CaseKey { data_type, ..case.key.clone() } == key
        };
        let cases = self.cases.iter().filter(is_alike).collect_vec();
        if cases.is_empty() {
            return Err("nothing is stored for such a call");
        }
        let launch_of = |case: &Case| {
            let reached = case.launches.iter().rposition(|(least, _)| *least <= query.bytes);
            let longer = case.launches[reached.unwrap_or(0)..].iter();
            let mut longer =
                longer.filter_map(|&(_, it)| Some((it, self.schedules.get(it.schedule.0)?)));
            // Where lines may be split, a call runs as the next longer one that uses none.
            let is_safe = |(_, it): &(_, &StoredSchedule)| {
                query.hardware.keeps_lines_whole || it.variant.protocol != Protocol::Lines
            };
            let (launch, schedule) = longer.clone().find(is_safe).or(longer.next())?;
            self.fit(schedule, (&shape, query.root), query.reduction_order)?;
            Some((launch, schedule, case.key != key))
        };
        let (tuning, most_blocks) = (query.tuning, query.max_blocks);
        let is_as_forced = |launch: &Launch, variant: &Variant| {
            tuning.protocol.is_none_or(|forced| forced == variant.protocol)
                && tuning.direction.is_none_or(|forced| Some(forced) == variant.direction)
                && tuning.pipeline.is_none_or(|forced| forced == variant.is_pipelined)
                && tuning.engine.is_none_or(|forced| forced == launch.engine)
        };
        // Several cases can match, because recorded calls with the same key may force different
        // choices or have different limits on blocks. Prefer a case that can run the call, then one
        // with the call's own data type, and then the one whose lane limit is nearest to the call's
        // block limit.
        let nearest =
            cases.into_iter().filter_map(launch_of).min_by_key(|(launch, it, is_other)| {
                let cannot_run = !is_as_forced(launch, &it.variant) || it.widest > most_blocks;
                (cannot_run, *is_other, it.lanes.abs_diff(most_blocks))
            });
        let (launch, StoredSchedule { variant, lanes, widest, .. }, _) =
            nearest.ok_or(match query.reduction_order {
                Some(_) => "its schedule reduces in another order",
                None => "its schedule is tied to ranks that are numbered in another way",
            })?;
        let is_as_forced = is_as_forced(&launch, variant);
        match () {
            _ if !is_as_forced => {
                Err("the call forces a protocol, direction, pipelining or engine \
                                       that the bundle did not choose, as a --table can make it")
            }
            _ if *widest > most_blocks => Err("its schedule needs more blocks than the call may \
                                               use, unless it is made with --max-blocks"),
            _ => Ok(Choice {
                recipe: variant.recipe(query.hardware, query.root, most_blocks.min(*lanes)),
                engine: launch.engine,
                blocks: launch.blocks.min(most_blocks),
                threads: tuning.threads.unwrap_or(launch.threads),
                slice_bytes: tuning.slice_bytes.unwrap_or(launch.slice_bytes),
            }),
        }
    }

    fn schedule(
        &self,
        recipe: &Recipe,
        shape: &Shape,
        order: Option<&ReductionOrder>,
    ) -> Option<(&StoredSchedule, Renumbering)> {
        let (variant, root, lanes) = (Variant::of(recipe), recipe.target.root, recipe.target.lanes);
        let suits = |stored: &&StoredSchedule| {
            stored.variant == variant && (stored.widest..=stored.lanes).contains(&lanes)
        };
        let fitted = self
            .schedules
            .iter()
            .filter(suits)
            .filter_map(|stored| Some((stored, self.fit(stored, (shape, root), order)?)));
        fitted.min_by_key(|(stored, _)| stored.lanes)
    }
}

impl Bundle {
    /// Returns the section whose nodes have the same sizes as the nodes of `shape`.
    pub(super) fn section(&self, shape: &Shape) -> Result<Option<&Section>> {
        let sizes = shape.node_sizes().to_string();
        self.shapes.iter().find(|it| it.name == sizes).map(|it| it.get(&self.file)).transpose()
    }

    /// Finds a stored schedule that matches `recipe` once its ranks are renumbered, and returns it
    /// with that renumbering.
    pub(super) fn schedule(
        &self,
        recipe: &Recipe,
        shape: &Shape,
        order: Option<&ReductionOrder>,
    ) -> Result<Option<(&StoredSchedule, Renumbering)>> {
        let section = self.section(shape)?.filter(|section| section.has_links_of(&recipe.target));
        Ok(section.and_then(|section| section.schedule(recipe, shape, order)))
    }
}
