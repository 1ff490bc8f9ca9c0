//! Source files and positions in them.

use std::ops::Range;
use std::path::{Path, PathBuf};

use hocket_plan::Origin;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    pub file: FileId,
    pub start: u32,
    pub end: u32,
}

impl Span {
    pub fn new(file: FileId, bytes: Range<usize>) -> Self {
        Self { file, start: bytes.start as u32, end: bytes.end as u32 }
    }

    pub fn to(self, last: Span) -> Self {
        Self { end: last.end, ..self }
    }

    pub fn bytes(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// A place in a text as editors count it: a line, and a column in UTF-16 units, both from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// The line.
    pub line: u32,
    /// The column.
    pub column: u32,
}

/// A stretch of text in a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    /// The file's path. A file of a library has only a name.
    pub path: PathBuf,
    /// Where the stretch starts and ends.
    pub range: Range<Position>,
}

#[derive(Debug)]
pub struct Source {
    pub path: PathBuf,
    pub text: String,
    line_starts: Vec<u32>,
}

impl Source {
    pub fn new(path: &Path, text: &str) -> Self {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let breaks = text.match_indices('\n').map(|(at, _)| at as u32 + 1);
        Self { path: path.into(), line_starts: std::iter::once(0).chain(breaks).collect(), text }
    }

    /// The number of the line that holds byte `at`. Lines are counted from 1.
    pub fn line_of(&self, at: u32) -> u32 {
        self.line_starts.partition_point(|&start| start <= at) as u32
    }

    /// The bytes of a line, without its line break.
    pub fn line_bytes(&self, line: u32) -> Option<Range<usize>> {
        let start = *self.line_starts.get((line as usize).checked_sub(1)?)? as usize;
        let end =
            self.line_starts.get(line as usize).map_or(self.text.len(), |&next| next as usize - 1);
        Some(start..end)
    }

    pub fn locate(&self, span: Span) -> Location {
        let position = |at: u32| {
            let line = self.line_of(at) - 1;
            let before = &self.text[self.line_starts[line as usize] as usize..at as usize];
            Position { line, column: before.encode_utf16().count() as u32 }
        };
        Location { path: self.path.clone(), range: position(span.start)..position(span.end) }
    }

    /// The byte at a position, or the end of the position's line if that comes first.
    pub fn byte_at(&self, Position { line, column }: Position) -> usize {
        let Some(bytes) = self.line_bytes(line.saturating_add(1)) else { return self.text.len() };
        let mut units = 0;
        let is_reached = |character: char| {
            units += character.len_utf16();
            units > column as usize
        };
        self.text[bytes.clone()].find(is_reached).map_or(bytes.end, |at| bytes.start + at)
    }

    /// The text of the line on which `span` starts.
    pub fn line_at(&self, span: Span) -> &str {
        &self.text[self.line_bytes(self.line_of(span.start)).expect("the span is in this file")]
    }

    pub fn file_name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn origin(&self, span: Span) -> Origin {
        Origin::new(self.file_name(), self.line_of(span.start))
    }

    /// The `##` comment lines directly above `span`, joined into one paragraph.
    pub fn doc_above(&self, span: Span) -> String {
        let above = (1..self.line_of(span.start)).rev().filter_map(|line| self.line_bytes(line));
        let mut lines: Vec<&str> = above
            .map_while(|bytes| Some(self.text[bytes].trim().strip_prefix("##")?.trim()))
            .collect();
        lines.reverse();
        lines.join(" ")
    }
}
