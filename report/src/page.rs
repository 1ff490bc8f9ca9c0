//! Joins the files in `page/` and the schedule's data into one HTML document.
//!
//! All text from the user is in the data, and the data is encoded as base64, so nothing needs
//! escaping here. The scripts insert the user's text only as text nodes, never as markup.

use std::io::{BufWriter, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Map, Value, json};

use crate::data::Data;

macro_rules! modules {
    ($($name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../page/", $name, ".js")))),*]
    };
}

const MODULES: &[(&str, &str)] = &modules![
    "chunks", "colours", "details", "dom", "drawing", "focus", "grid", "header", "keys", "lines",
    "main", "painter", "picture", "plot", "schedule", "source", "timeline", "topology", "viewport",
    "words",
];

pub fn assemble(data: &Data) -> String {
    include_str!("../page/index.html")
        .replacen("/* style.css */", include_str!("../page/style.css"), 1)
        .replacen("{{modules}}", &import_map().to_string(), 1)
        .replacen("{{data}}", &BASE64_STANDARD.encode(compress(data)), 1)
}

/// Embeds the scripts in an import map, so that they can import each other by name without a
/// bundler.
fn import_map() -> Value {
    let entry = |&(name, text): &(&str, &str)| {
        let named = BASE64_STANDARD.encode(format!("{text}//# sourceURL={name}.js\n"));
        (name.to_string(), Value::from(format!("data:text/javascript;base64,{named}")))
    };
    json!({ "imports": MODULES.iter().map(entry).collect::<Map<_, _>>() })
}

fn compress(data: &Data) -> Vec<u8> {
    let mut bytes = Vec::new();
    // Without the buffer, the compressor would be called once for each number.
    let mut writer = BufWriter::new(GzEncoder::new(&mut bytes, Compression::default()));
    serde_json::to_writer(&mut writer, data).expect("plain data goes into memory");
    writer.flush().expect("memory can be written");
    drop(writer);
    bytes
}
