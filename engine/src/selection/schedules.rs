//! Compiles the schedules of candidates.
//!
//! All candidates of one algorithm share a trace. An expansion can be limited, so that an algorithm
//! that is too large or too slow for a machine of many ranks costs little time.

use std::sync::Arc;

use hocket_dsl::{Exceeded, Limits};
use hocket_plan::{Rank, Trace};
use hocket_runtime::Recipe;

use crate::memo::Memo;
use crate::{Algorithm, Error, Verified};

/// Verified schedules, by their recipes.
pub(crate) type Schedules = Memo<Recipe, Arc<Verified>>;

/// The name of an algorithm, whether it is built in, the root, and the limits on its expansion.
type TraceKey = (String, bool, Rank, Limits);

/// The traces for one machine.
#[derive(Default)]
pub(crate) struct Traces(Memo<TraceKey, Result<Arc<Trace>, Exceeded>>);

impl Traces {
    /// Returns the size of the algorithm's trace, or the limit that the trace exceeds.
    pub fn size(
        &self,
        algorithm: &Algorithm,
        recipe: &Recipe,
        limits: Limits,
    ) -> Result<Result<usize, Exceeded>, Error> {
        match algorithm.compiled() {
            Some(_) => Ok(Ok(0)),
            None => Ok(self.get(algorithm, recipe, limits)?.map(|trace| trace.size())),
        }
    }

    fn get(
        &self,
        algorithm: &Algorithm,
        Recipe { algorithm: name, is_built_in, target }: &Recipe,
        limits: Limits,
    ) -> Result<Result<Arc<Trace>, Exceeded>, Error> {
        let mut target = target.clone();
        target.direction = None;
        self.0.get((name.clone(), *is_built_in, target.root, limits), || {
            Ok(algorithm.expand_within(&target, limits)?.map(Arc::new))
        })
    }

    /// Compiles a recipe, whose trace is known to be within `limits`.
    pub fn compile(
        &self,
        (algorithm, recipe): (&Algorithm, &Recipe),
        limits: Limits,
        schedules: &Schedules,
    ) -> Result<Arc<Verified>, Error> {
        schedules.get(recipe.clone(), || match algorithm.compiled() {
            Some(_) => algorithm.compile(&recipe.target),
            None => {
                let trace = self.get(algorithm, recipe, limits)?.expect("it is within the limits");
                algorithm.compile_trace(Trace::clone(&trace), &recipe.target)
            }
        })
    }
}
