//! `hocket sim`.

mod call;
mod plot;
mod row;

use std::path::{Path, PathBuf};

use clap::Args;
use hocket::Error;
use hocket_tuner::StepTime;
use itertools::Itertools;
use serde_json::json;

use super::files::write_whole;
use super::flags::size;
use super::output::{self, Report};
pub use call::{Outcome, Simulation};
pub use row::Row;

/// The most combinations of values that `--set` may list.
const MAX_COMBINATIONS: usize = 4096;

type Settings = Vec<(String, String)>;

#[derive(Args)]
pub struct Sim {
    /// Algorithms, as built-in names or files, or collectives. A collective is simulated with the
    /// algorithm that Hocket chooses for each size
    #[arg(value_name = "ALGO|COLLECTIVE", required = true, value_delimiter = ',')]
    subjects: Vec<String>,
    /// Sizes of the larger of a rank's two buffers [default: 1KiB to 16GiB, in steps of a factor of
    /// 4]
    #[arg(long = "size", value_delimiter = ',', value_parser = size)]
    sizes: Vec<u64>,
    #[command(flatten)]
    simulation: Simulation,
    /// Also list when each step of the first tile starts and ends. This needs a single size
    #[arg(long)]
    steps: bool,
    /// Write the times to a .csv file, or plot them in an .svg file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Sim {
    pub fn run(&self) -> Result<Report, Error> {
        let render = self.output.as_deref().map(renderer).transpose()?;
        let sizes = match self.sizes.is_empty() {
            true => (10..=34).step_by(2).map(|power| 1 << power).collect(),
            false => self.sizes.clone(),
        };
        let combinations = combinations(&self.simulation.form.instance.settings)?;
        if self.steps && sizes.len() * self.subjects.len() * combinations.len() > 1 {
            return Err(Error::Usage("--steps needs one algorithm and one --size".into()));
        }
        let cases = self.subjects.iter().cartesian_product(&combinations);
        let outcomes = cases.map(|(name, settings)| self.simulate(name, settings, &sizes));
        let (rows, steps): (Vec<Row>, Vec<_>) =
            outcomes.flatten_ok().process_results(|all| all.unzip())?;
        if let Some((path, render)) = self.output.as_ref().zip(render) {
            write_whole(path, &render(&rows)?)?;
        }
        let mut report = match &rows[..] {
            [row] => Report::new(row.sentences(), json!(row)),
            _ => Report::new(row::table(&rows), json!({ "rows": rows })),
        };
        if let [Some(steps)] = &steps[..] {
            report.text += &format!("\n\n{}", table_of_steps(steps));
            report.json["steps"] = json!(steps);
        }
        Ok(report)
    }

    fn simulate(
        &self,
        name: &str,
        settings: &Settings,
        sizes: &[u64],
    ) -> Result<Vec<Simulated>, Error> {
        let mut simulation = self.simulation.clone();
        let listed = std::mem::replace(&mut simulation.form.instance.settings, settings.clone());
        let swept = settings.iter().zip(listed).filter(|(_, (_, all))| all.contains(','));
        let swept = swept.map(|((name, value), _)| format!("{name}={value}")).join(", ");
        let (form, subject) = (&simulation.form, simulation.form.instance.subject(name)?);
        let keep = |outcome: Outcome| {
            let mut row = Row::new(&outcome);
            row.algorithm.extend((!swept.is_empty()).then(|| format!("({swept})")));
            row.series = if subject.algorithm().is_some() { &row.algorithm } else { name }.into();
            (row, self.steps.then(|| outcome.schedule.model.timeline(&outcome.estimate)))
        };
        simulation.run(&subject, sizes, &|algorithm, target| form.compile(algorithm, target), keep)
    }
}

/// A row of the table, with the times of its steps if they were asked for.
type Simulated = (Row, Option<Vec<StepTime>>);

/// Lists every combination of the values in settings such as `depth=1,2,4`.
fn combinations(settings: &Settings) -> Result<Vec<Settings>, Error> {
    let values = |(name, all): &(String, String)| {
        all.split(',').map(|value| (name.clone(), value.trim().to_string())).collect_vec()
    };
    let all = settings.iter().map(values).multi_cartesian_product();
    let all = all.take(MAX_COMBINATIONS + 1).collect_vec();
    match all.len() {
        ..=MAX_COMBINATIONS => Ok(all),
        _ => Err(Error::Usage(format!("--set lists at most {MAX_COMBINATIONS} combinations"))),
    }
}

fn table_of_steps(steps: &[StepTime]) -> String {
    let row = |&StepTime { rank, lane, step, start_us, end_us }: &StepTime| {
        let times = [start_us, end_us, end_us - start_us].map(|time| format!("{time:.3}"));
        [[rank.to_string(), lane.to_string(), step.to_string()], times].concat()
    };
    let header = ["rank", "lane", "step", "start (us)", "end (us)", "duration (us)"];
    output::table(header).add_rows(steps.iter().map(row)).trim_fmt()
}

type Renderer = fn(&[Row]) -> Result<Vec<u8>, Error>;

fn renderer(path: &Path) -> Result<Renderer, Error> {
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("csv") => Ok(csv),
        Some("svg") => Ok(plot::svg),
        _ => Err(Error::Usage(format!("{} is neither a .csv nor an .svg file", path.display()))),
    }
}

fn csv(rows: &[Row]) -> Result<Vec<u8>, Error> {
    let mut text = Vec::new();
    let mut writer = csv::Writer::from_writer(&mut text);
    let written = rows.iter().try_for_each(|row| writer.serialize(row));
    drop(writer);
    written.map(|()| text).map_err(|error| Error::System(error.to_string()))
}
