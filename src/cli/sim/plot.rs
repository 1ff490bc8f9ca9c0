//! Plots simulated time against size, with a line for each algorithm and one for the lower bound.

use bytesize::ByteSize;
use hocket::Error;
use itertools::Itertools;
use plotters::prelude::*;

use super::row::Row;

pub fn svg(rows: &[Row]) -> Result<Vec<u8>, Error> {
    let mut text = String::new();
    draw(&mut text, rows).map_err(|error| Error::System(format!("cannot plot: {error}")))?;
    Ok(text.into_bytes())
}

fn draw(text: &mut String, rows: &[Row]) -> Result<(), Box<dyn std::error::Error>> {
    let line = |rows: &[Row], time: fn(&Row) -> Option<f64>| {
        let point =
            |row: &Row| Some(((row.bytes as f64).log2(), time(row).filter(|&it| it > 0.0)?));
        rows.iter().sorted_by_key(|row| row.bytes).filter_map(point).collect_vec()
    };
    let algorithms = rows.chunk_by(|a, b| a.series == b.series).collect_vec();
    let simulated = algorithms.iter().enumerate().map(|(index, rows)| {
        (&*rows[0].series, Palette99::pick(index).to_rgba(), line(rows, |row| Some(row.time_us)))
    });
    let bounds = algorithms.iter().map(|rows| line(rows, |row| row.bound_us)).dedup();
    let bounds = bounds.map(|points| ("lower bound", BLACK.to_rgba(), points));
    let lines = simulated.chain(bounds).filter(|line| !line.2.is_empty()).collect_vec();
    let range = |axis: fn(&(f64, f64)) -> f64| {
        let values = lines.iter().flat_map(|line| &line.2).map(axis);
        values.minmax().into_option().unwrap_or((1.0, 1.0))
    };
    let ((least, most), (quickest, slowest)) = (range(|it| it.0), range(|it| it.1));

    let page = SVGBackend::with_string(text, (900, 560)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .caption(format!("{} ranks, simulated", rows[0].ranks), ("sans-serif", 20))
        .margin(15)
        .x_label_area_size(45)
        .y_label_area_size(80)
        .build_cartesian_2d(least - 0.5..most + 0.5, (quickest / 2.0..slowest * 2.0).log_scale())?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_label_formatter(&|power| ByteSize(power.exp2() as u64).to_string())
        .x_desc("size")
        .y_desc("microseconds")
        .draw()?;
    for (name, colour, points) in lines {
        let style = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(points, style).point_size(2))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE).draw()?;
    Ok(page.present()?)
}
