//! Error messages that point to a place in the source, and how they are printed.

use std::fmt;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use itertools::{Itertools, chain};

use crate::sources::{Location, Source, Span};

/// No more errors than this are reported at once.
pub const MAX_ERRORS: usize = 10;

#[derive(Clone, Debug)]
pub struct Diagnostic {
    pub message: String,
    pub span: Option<Span>,
    /// The box keeps every `Result` of the interpreter small.
    pub detail: Box<Detail>,
    pub hint: Option<String>,
    /// The calls that led here, innermost first.
    pub calls: Vec<Span>,
    /// True if the program is well formed and the request is sensible, but the algorithm is wrong.
    pub is_algorithms_fault: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Detail {
    /// The words beside the carets.
    pub label: Option<String>,
    pub notes: Vec<String>,
}

impl Diagnostic {
    pub fn new(span: impl Into<Option<Span>>, message: impl Into<String>) -> Self {
        let (span, message) = (span.into(), message.into());
        let (detail, hint, calls) = Default::default();
        Self { message, span, detail, hint, calls, is_algorithms_fault: false }
    }

    pub fn hint(self, hint: impl Into<Option<String>>) -> Self {
        Self { hint: hint.into(), ..self }
    }

    fn render(&self, sources: &[Arc<Source>], renderer: &Renderer) -> String {
        let snippet = |span: Span, kind: AnnotationKind, label: Option<String>| {
            let source = &sources[span.file.0 as usize];
            let annotation = kind.span(span.bytes()).label(label);
            Snippet::source(&source.text).path(source.path.to_string_lossy()).annotation(annotation)
        };
        let primary =
            self.span.map(|span| snippet(span, AnnotationKind::Primary, self.detail.label.clone()));
        let calls = self.calls.iter().unique().filter(|&&call| Some(call) != self.span).take(3);
        let calls =
            calls.map(|&call| snippet(call, AnnotationKind::Context, Some("called here".into())));
        let group = (Level::ERROR.primary_title(&self.message).elements(primary).elements(calls))
            .elements(self.detail.notes.iter().map(|note| Level::NOTE.message(note)))
            .elements(self.hint.iter().map(|hint| Level::HELP.message(hint)));
        renderer.render(&[group])
    }
}

/// Suggests the known name that is most like a misspelt one.
pub fn did_you_mean<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let distances =
        known.into_iter().map(|known| (strsim::damerau_levenshtein(name, known), known));
    let (distance, nearest) = distances.min()?;
    (distance <= name.len().div_ceil(3)).then(|| format!("did you mean `{nearest}`?"))
}

/// One error, in the form in which an editor shows it.
#[derive(Clone, Debug)]
pub struct Message {
    /// What is wrong, with any notes and advice on further lines.
    pub text: String,
    /// The place of the error and then those of the calls that led there, where they are known.
    pub locations: Vec<Location>,
}

/// One or more errors, each shown with its source line.
#[derive(Clone)]
pub struct Diagnostics {
    pub(crate) list: Vec<Diagnostic>,
    pub(crate) sources: Vec<Arc<Source>>,
}

impl Diagnostics {
    /// Whether the errors are all mistakes in the algorithm itself. It is false if a file could not
    /// be read or parsed, or if the request does not suit the algorithm.
    pub fn is_algorithms_fault(&self) -> bool {
        self.list.iter().all(|error| error.is_algorithms_fault)
    }

    /// Returns each error without its source line.
    pub fn messages(&self) -> impl Iterator<Item = Message> {
        self.list.iter().map(|Diagnostic { message, span, detail, hint, calls, .. }| {
            let locate = |span: &Span| self.sources[span.file.0 as usize].locate(*span);
            let help = hint.as_ref().map(|hint| format!("help: {hint}"));
            let text = chain!([message], &detail.label, &detail.notes, &help).join("\n");
            Message { text, locations: chain(span, calls).map(locate).collect() }
        })
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let renderer = Renderer::plain();
        let mut errors = self.list.iter().map(|error| error.render(&self.sources, &renderer));
        f.write_str(&errors.join("\n\n"))
    }
}

impl fmt::Debug for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

impl std::error::Error for Diagnostics {}
