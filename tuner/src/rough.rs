//! Rough estimates, which the selection uses to discard slow candidates cheaply.
//!
//! A rough estimate is a latency and a time per byte, so one estimate serves calls of every size.

use crate::{Error, Limits, Model};

/// A call size at which latency is negligible.
const LONG_CALL_BYTES: u64 = 1 << 30;
/// A call's time as a linear function of its size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RoughEstimate {
    /// The microseconds of the shortest call.
    pub latency_us: f64,
    /// The microseconds that each byte adds.
    pub per_byte_us: f64,
}

impl RoughEstimate {
    /// The estimated microseconds for a call of this size.
    pub fn time_us(self, bytes: u64) -> f64 {
        self.latency_us + self.per_byte_us * bytes as f64
    }
}

impl Model {
    /// Makes a rough estimate by simulating the shortest call and a very long one.
    pub fn rough(&self, limits: Limits) -> Result<RoughEstimate, Error> {
        let time = |bytes| self.best_launch(bytes, limits).map(|it| it.time_us);
        Ok(RoughEstimate {
            latency_us: time(1)?,
            per_byte_us: time(LONG_CALL_BYTES)? / LONG_CALL_BYTES as f64,
        })
    }
}
