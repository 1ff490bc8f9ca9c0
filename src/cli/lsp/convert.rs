//! Converts places in a program to the protocol's types.

use std::path::PathBuf;

use hocket_engine::authoring::{Location, Position, library_file};
use ls_types::{Range, Uri};

use super::document::Document;

pub fn position(ls_types::Position { line, character }: ls_types::Position) -> Position {
    Position { line, column: character }
}

pub fn range(Location { range, .. }: &Location) -> Range {
    let position = |Position { line, column }| ls_types::Position::new(line, column);
    Range::new(position(range.start), position(range.end))
}

pub fn location(document: &Document, location: &Location) -> Option<ls_types::Location> {
    let uri = match library_file(&location.path) {
        _ if location.path == document.path => document.uri.clone(),
        Some(text) => Uri::from_file_path(copy_of_built_in(location, text)?)?,
        None => Uri::from_file_path(&location.path)?,
    };
    Some(ls_types::Location::new(uri, range(location)))
}

/// Writes a built-in algorithm's file to the cache folder, because an editor can only open files.
fn copy_of_built_in(location: &Location, text: &str) -> Option<PathBuf> {
    let folder = std::path::absolute(hocket_engine::cache_folder()?.join("library")).ok()?;
    let path = folder.join(&location.path);
    std::fs::create_dir_all(folder).ok()?;
    if std::fs::read(&path).ok().is_none_or(|old| old != text.as_bytes()) {
        hocket_files::replace(&path, text.as_bytes()).ok()?;
    }
    Some(path)
}
