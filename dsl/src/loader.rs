//! Builds a [`Program`]. It reads and parses files, follows their imports and resolves their names,
//! on top of a library that every file can see.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hocket_files::Limit;

use crate::ast::{Item, ItemId, ItemKind};
use crate::diagnostic::{Diagnostic, Diagnostics, MAX_ERRORS};
use crate::names::{self, Reference, Scope};
use crate::outline::Outline;
use crate::parse;
use crate::program::Program;
use crate::sources::{FileId, Source};
use crate::stack::with_large_stack;

/// The limit on the size of one file.
pub const LIMIT: Limit = Limit { of: "a program", mebibytes: 16 };

const MAX_FILES: usize = 1024;

impl Program {
    /// Builds a library from the names and texts of its files. Those files can all see each other's
    /// items. Files that are added later see the library's algorithms, but not its functions or
    /// its constants.
    pub fn library<'a>(
        files: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, Diagnostics> {
        let sources: Vec<Source> =
            files.into_iter().map(|(name, text)| Source::new(Path::new(name), text)).collect();
        let mut loader = Loader::new(Self::default());
        sources.into_iter().for_each(|source| loader.add(source));
        let everything = loader.files.iter().flat_map(|file| file.defined.clone()).collect();
        loader.program.scope = everything;
        let mut library = loader.finish()?;
        let items = &library.items;
        library.scope.retain(|_, id| items[id.0 as usize].kind.is_runnable());
        Ok(library)
    }

    /// Makes a program from this library, the file at `path`, and the files that it imports.
    pub fn with_file(&self, path: &Path) -> Result<Self, Diagnostics> {
        let source = read(path).map_err(|message| self.fail(Diagnostic::new(None, message)))?;
        self.with_source(source)
    }

    /// Makes a program from this library and the source `text`. Messages call the text `path`, and
    /// its imports are looked for in the folder of `path`.
    pub fn with_text(&self, path: &Path, text: &str) -> Result<Self, Diagnostics> {
        if let Err(error) = LIMIT.check(text.len() as u64) {
            return Err(self.fail(Diagnostic::new(None, unreadable(path, error))));
        }
        self.with_source(Source::new(path, text))
    }

    fn with_source(&self, source: Source) -> Result<Self, Diagnostics> {
        with_large_stack(|| {
            let mut loader = Loader::new(self.clone());
            loader.add(source);
            loader.follow_imports();
            let (scope, own) = (loader.scope_of(0), loader.files[0].items.clone());
            Ok(Self { scope, own, ..loader.finish()? })
        })
    }

    /// Finds what the names in a text refer to. Unlike [`Self::with_text`], this accepts a text
    /// that has errors. After a syntax error, only the library's names are known.
    pub fn outline(&self, path: &Path, text: &str) -> Outline {
        let text = if LIMIT.check(text.len() as u64).is_ok() { text } else { "" };
        with_large_stack(|| {
            let (mut loader, mut references) = (Loader::new(self.clone()), Vec::new());
            let file = FileId(self.sources.len() as u32);
            loader.add(Source::new(path, text));
            loader.follow_imports();
            if loader.errors.is_empty() {
                loader.resolve_names(Some(&mut references));
                loader.program.scope = loader.scope_of(0);
            }
            references.retain(|reference| reference.span.file == file);
            Outline::new(loader.program, file, references)
        })
    }
}

fn unreadable(path: &Path, error: std::io::Error) -> String {
    format!("cannot read {}: {error}", path.display())
}

fn read(path: &Path) -> Result<Source, String> {
    Ok(Source::new(path, &LIMIT.read_text(path).map_err(|error| unreadable(path, error))?))
}

struct LoadedFile {
    parsed: parse::File,
    items: Range<u32>,
    defined: Scope,
    /// The imported files, as indices into [`Loader::files`].
    imported: Vec<usize>,
}

struct Loader {
    program: Program,
    files: Vec<LoadedFile>,
    errors: Vec<Diagnostic>,
}

impl Loader {
    fn new(program: Program) -> Self {
        Self { program, files: Vec::new(), errors: Vec::new() }
    }

    fn add(&mut self, source: Source) {
        let id = FileId(self.program.sources.len() as u32);
        let parsed = parse::parse(id, &source).unwrap_or_else(|errors| {
            self.errors.extend(errors);
            parse::File::default()
        });
        self.program.sources.push(Arc::new(source));

        let first =
            self.files.last().map_or(self.program.items.len() as u32, |file| file.items.end);
        let mut defined = Scope::new();
        for (Item { name, .. }, id) in parsed.items.iter().zip(first..) {
            if defined.insert(name.text.clone(), ItemId(id)).is_some() {
                self.errors
                    .push(Diagnostic::new(name.span, format!("`{}` is defined twice", name.text)));
            }
        }
        let items = first..first + parsed.items.len() as u32;
        self.files.push(LoadedFile { parsed, items, defined, imported: Vec::new() });
    }

    /// Loads all imported files. Each is loaded only once, so files may import each other.
    fn follow_imports(&mut self) {
        let identity = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        let main = self.program.sources.last().expect("the main file is loaded");
        let mut known: HashMap<PathBuf, usize> = HashMap::from([(identity(&main.path), 0)]);
        let mut next = 0;
        while next < self.files.len() {
            for (name, span) in std::mem::take(&mut self.files[next].parsed.imports) {
                let path = self.program.source(span).path.with_file_name("").join(name);
                let position = *known.entry(identity(&path)).or_insert(self.files.len());
                if position == self.files.len() {
                    let source = match position {
                        MAX_FILES.. => Err(format!("a program has at most {MAX_FILES} files")),
                        _ => read(&path),
                    };
                    match source {
                        Ok(source) => self.add(source),
                        Err(message) => return self.errors.push(Diagnostic::new(span, message)),
                    }
                }
                self.files[next].imported.push(position);
            }
            next += 1;
        }
    }

    /// The items that a file can see. Its own shadow the imported ones, which shadow the library's.
    fn scope_of(&self, file: usize) -> Scope {
        let mut scope = self.program.scope.clone();
        for &visible in self.files[file].imported.iter().chain([&file]) {
            scope.extend(self.files[visible].defined.clone());
        }
        scope
    }

    fn resolve_names(&mut self, mut references: Option<&mut Vec<Reference>>) {
        let known = self.program.items.iter().map(|item| &**item);
        let items = known.chain(self.files.iter().flat_map(|file| &file.parsed.items));
        let header = |(item, id): (&Item, u32)| match &item.kind {
            ItemKind::Collective(all) => Some((
                ItemId(id),
                all.iter().map(|it| (it.name.text.clone(), it.name.span)).collect(),
            )),
            _ => None,
        };
        let headers: names::Headers = items.zip(0..).filter_map(header).collect();
        for file in 0..self.files.len() {
            let scope = self.scope_of(file);
            for mut item in std::mem::take(&mut self.files[file].parsed.items) {
                let references = references.as_deref_mut();
                self.program.has_print |=
                    names::resolve(&mut item, &scope, &headers, &mut self.errors, references);
                self.program.items.push(Arc::new(item));
            }
        }
    }

    fn finish(mut self) -> Result<Program, Diagnostics> {
        // Skip name resolution after an error, because the items of a file that did not parse would
        // all be reported as unknown.
        if self.errors.is_empty() {
            self.resolve_names(None);
        }
        if self.errors.is_empty() {
            return Ok(self.program);
        }
        self.errors.truncate(MAX_ERRORS);
        Err(Diagnostics { list: self.errors, sources: self.program.sources })
    }
}
