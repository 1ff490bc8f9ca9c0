//! Answers an editor's questions about the names in a file.

use hocket_plan::Kind;
use itertools::{Itertools, chain};
use strum::{EnumMessage, VariantNames};

use crate::ast::{Binding, Builtin, ItemKind, Predefined};
use crate::names::Reference;
use crate::program::Program;
use crate::sources::{FileId, Location, Position, Span};

/// The words that have a meaning in the grammar.
const KEYWORDS: [&str; 22] = [
    "algorithm",
    "among",
    "and",
    "collective",
    "else",
    "false",
    "fn",
    "for",
    "if",
    "import",
    "in",
    "lane",
    "let",
    "not",
    "on",
    "or",
    "require",
    "return",
    "scratch",
    "step",
    "true",
    "via",
];

/// What kind of thing a [`Symbol`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SymbolKind {
    /// An algorithm.
    Algorithm,
    /// A standard collective, or one that a program defines.
    Collective,
    /// A built-in function, or one that a program defines.
    Function,
    /// A predefined name or a constant.
    Constant,
    /// A variable, a parameter or a scratch buffer.
    Variable,
    /// A word of the grammar.
    Keyword,
}

/// Something that a name can refer to.
#[derive(Clone, Debug)]
pub struct Symbol {
    /// The name.
    pub name: String,
    /// What kind of thing it is.
    pub kind: SymbolKind,
    /// The line that defines the symbol, up to its block, and the name's place in that line.
    pub definition: Option<(String, Location)>,
    /// What the symbol means, or an empty text.
    pub doc: String,
}

/// The names of one file, which may have errors.
pub struct Outline {
    program: Program,
    file: FileId,
    references: Vec<Reference>,
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

impl Outline {
    pub(crate) fn new(program: Program, file: FileId, references: Vec<Reference>) -> Self {
        Self { program, file, references }
    }

    /// Returns what the name at a position refers to.
    pub fn symbol_at(&self, position: Position) -> Option<Symbol> {
        let source = &self.program.sources[self.file.0 as usize];
        let at = source.byte_at(position) as u32;
        let found =
            self.references.iter().find(|it| (it.span.start..=it.span.end).contains(&at))?;
        Some(self.symbol(&source.text[found.span.bytes()], found.binding, found.declaration))
    }

    /// Returns the names that may be typed at a position.
    ///
    /// A file rarely parses while a name is being typed. So variables are not looked up in scopes,
    /// and every other word in the file's code is offered as one.
    pub fn completions(&self, position: Position) -> Vec<Symbol> {
        let source = &self.program.sources[self.file.0 as usize];
        let (before, after) = source.text.split_at(source.byte_at(position));
        let before = before.trim_end_matches(is_in_name);
        let line = before.rsplit('\n').next().unwrap_or_default().trim();
        let code = [before, after].into_iter().flat_map(str::lines);
        let code = code.filter_map(|line| line.split(['#', '"']).next());
        let words = code.flat_map(|code| code.split(|it| !is_in_name(it)));
        let words = words.filter(|word| word.starts_with(|it: char| !it.is_ascii_digit()));
        if line.contains('#') {
            return Vec::new();
        }
        let plain = |name: &str, kind| Symbol {
            name: name.into(),
            kind,
            definition: None,
            doc: String::new(),
        };
        if line.starts_with("algorithm") && line.ends_with(':') && !line.contains('{') {
            let standard = self.standard(Kind::VARIANTS, Binding::Standard);
            let own = words.tuple_windows().filter(|(keyword, _)| *keyword == "collective");
            let own = own.map(|(_, name)| plain(name, SymbolKind::Collective));
            let known = self.items().filter(|it| it.kind == SymbolKind::Collective);
            return chain!(standard, known, own).unique_by(|it| it.name.clone()).collect();
        }
        let all = chain!(
            self.items(),
            self.standard(Predefined::VARIANTS, Binding::Predefined),
            self.standard(Builtin::VARIANTS, Binding::Builtin),
            KEYWORDS.map(|word| plain(word, SymbolKind::Keyword)),
            words.unique().map(|word| plain(word, SymbolKind::Variable)),
        );
        all.unique_by(|it| it.name.clone()).collect()
    }

    fn items(&self) -> impl Iterator<Item = Symbol> {
        self.program.scope.iter().map(|(name, &id)| self.symbol(name, Binding::Item(id), None))
    }

    fn standard<T: std::str::FromStr>(
        &self,
        names: &'static [&'static str],
        bind: fn(T) -> Binding,
    ) -> impl Iterator<Item = Symbol> {
        names.iter().filter_map(move |name| Some(self.symbol(name, bind(name.parse().ok()?), None)))
    }

    fn symbol(&self, name: &str, binding: Binding, declaration: Option<Span>) -> Symbol {
        let (kind, span, doc) = match binding {
            Binding::Item(id) => {
                let item = self.program.item(id);
                let kind = match item.kind {
                    ItemKind::Algorithm { .. } => SymbolKind::Algorithm,
                    ItemKind::Collective(_) => SymbolKind::Collective,
                    ItemKind::Function => SymbolKind::Function,
                    ItemKind::Constant => SymbolKind::Constant,
                };
                (kind, Some(item.name.span), None)
            }
            Binding::Predefined(it) => (SymbolKind::Constant, None, it.get_documentation()),
            Binding::Builtin(it) => (SymbolKind::Function, None, it.get_documentation()),
            Binding::Standard(it) => (SymbolKind::Collective, None, it.get_documentation()),
            Binding::Cast(_) => {
                (SymbolKind::Function, None, Some("Rounds a formula to this type."))
            }
            Binding::Local(_) | Binding::Declared(_) | Binding::Unresolved => {
                (SymbolKind::Variable, declaration, None)
            }
        };
        let define = |span: Span| {
            let source = self.program.source(span);
            let line = source.line_at(span).split('#').next().unwrap_or_default();
            let has_block = !line.trim_start().starts_with("let");
            let header = line.split_once('{').filter(|_| has_block).map_or(line, |it| it.0);
            (header.trim().to_string(), source.locate(span))
        };
        let above = span.filter(|_| kind != SymbolKind::Variable);
        let above = above.map(|span| self.program.source(span).doc_above(span));
        let doc = doc.map(String::from).or(above).unwrap_or_default();
        Symbol { name: name.into(), kind, definition: span.map(define), doc }
    }
}
