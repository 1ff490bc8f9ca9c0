//! Collects the reports of a job's processes.
//!
//! A survey asks twice. The first question makes all ranks forget their waits, and finds out which
//! ranks are silent. The second comes a little later, and so sees only the waits that go on.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hocket_bootstrap::{Inquirer, Inquiry};
use hocket_plan::Rank;
use itertools::Itertools;

use crate::job::JobStatus;
use crate::process::{Process, ProcessReport, Question, encode};

/// A call that is waiting notes that at least once in this time.
const OBSERVATION: Duration = Duration::from_millis(100);

enum Stage {
    Forgetting,
    Observing,
    Reporting,
}

pub struct Survey {
    process: Arc<Process>,
    /// How long each question waits for its answers.
    timeout: Duration,
    stage: Stage,
    stage_start: Instant,
    inquiries: Vec<(Arc<Inquirer>, Inquiry)>,
    /// By the identity of their process.
    reports: BTreeMap<u64, ProcessReport>,
    asked: HashSet<u64>,
}

impl Survey {
    pub fn start(process: Arc<Process>, timeout: Duration) -> Self {
        let (question, mut asked) = (encode(&Question::Forget), HashSet::new());
        process.answer(&question);
        asked.insert(process.member.process);
        // An answer covers all communicators of its process, so a few large ones reach everything.
        let adds_process = |inquirer: &Arc<Inquirer>| {
            let before = asked.len();
            asked.extend((0..inquirer.ranks()).map(|rank| inquirer.member(Rank(rank)).process));
            asked.len() > before
        };
        let largest_first = process.inquirers().into_iter().sorted_by_key(|it| !it.ranks());
        let ask = |inquirer: Arc<Inquirer>| (inquirer.clone(), inquirer.ask(&question, &[]));
        let inquiries = largest_first.filter(adds_process).map(ask).collect();
        let (stage, stage_start, reports) = (Stage::Forgetting, Instant::now(), BTreeMap::new());
        Self { process, timeout, stage, stage_start, inquiries, reports, asked }
    }

    /// Returns the result, once there is one. Call this often.
    pub fn poll(&mut self) -> Option<JobStatus> {
        let answers = self.inquiries.iter_mut().flat_map(|(_, it)| it.poll()).collect_vec();
        answers.iter().for_each(|(_, answer)| self.add(answer));
        let elapsed = self.stage_start.elapsed();
        let is_over = elapsed > self.timeout || self.inquiries.iter().all(|it| it.1.is_complete());
        self.stage = match self.stage {
            Stage::Forgetting if is_over => Stage::Observing,
            Stage::Observing if elapsed > OBSERVATION => {
                let question = encode(&Question::Report(self.process.facts.clone()));
                self.add(&self.process.answer(&question));
                for (inquirer, inquiry) in &mut self.inquiries {
                    *inquiry = inquirer.ask(&question, &inquiry.silent());
                }
                Stage::Reporting
            }
            Stage::Reporting if is_over => {
                return Some(JobStatus::merge(&self.process, &self.reports, &self.asked));
            }
            _ => return None,
        };
        self.stage_start = Instant::now();
        None
    }

    fn add(&mut self, answer: &[u8]) {
        if let Ok(report) = postcard::from_bytes::<ProcessReport>(answer) {
            self.reports.insert(report.member.process, report);
        }
    }
}
