//! Answers the editor's requests about a document.

use hocket_engine::authoring::{Symbol, SymbolKind, format, library};
use itertools::Itertools;
use ls_types::{
    CompletionItem, CompletionItemKind, DocumentFormattingParams, Documentation, Hover,
    HoverContents, Location, MarkupContent, MarkupKind, Position, Range,
    TextDocumentPositionParams, TextEdit,
};

use super::convert;
use super::document::Document;

fn symbol(document: &Document, at: TextDocumentPositionParams) -> Option<Symbol> {
    library().outline(&document.path, &document.text).symbol_at(convert::position(at.position))
}

/// The text is plain, because the comments that it quotes are the author's.
pub fn hover(document: &Document, at: TextDocumentPositionParams) -> Option<Hover> {
    let Symbol { definition, doc, .. } = symbol(document, at)?;
    let parts = definition.map(|(line, _)| line).into_iter().chain([doc]);
    let value = parts.filter(|part| !part.is_empty()).join("\n\n");
    let contents = HoverContents::Markup(MarkupContent { kind: MarkupKind::PlainText, value });
    Some(Hover { contents, range: None })
}

pub fn definition(document: &Document, at: TextDocumentPositionParams) -> Option<Location> {
    convert::location(document, &symbol(document, at)?.definition?.1)
}

pub fn completion(document: &Document, at: TextDocumentPositionParams) -> Vec<CompletionItem> {
    let item = |Symbol { name, kind, definition, doc }| CompletionItem {
        label: name,
        kind: Some(match kind {
            SymbolKind::Algorithm | SymbolKind::Function => CompletionItemKind::FUNCTION,
            SymbolKind::Collective => CompletionItemKind::INTERFACE,
            SymbolKind::Constant => CompletionItemKind::CONSTANT,
            SymbolKind::Variable => CompletionItemKind::VARIABLE,
            SymbolKind::Keyword => CompletionItemKind::KEYWORD,
        }),
        detail: definition.map(|(line, _)| line),
        documentation: (!doc.is_empty()).then_some(Documentation::String(doc)),
        ..CompletionItem::default()
    };
    let outline = library().outline(&document.path, &document.text);
    outline.completions(convert::position(at.position)).into_iter().map(item).collect()
}

/// A document that has a syntax error is left as it is.
pub fn formatting(document: &Document, _: DocumentFormattingParams) -> Option<Vec<TextEdit>> {
    let text = format(&document.path, &document.text).ok()?;
    // A position past the end of a document means its end.
    let lines = document.text.matches(['\n', '\r']).count() as u32 + 1;
    let whole = Range::new(Position::new(0, 0), Position::new(lines, 0));
    Some(Vec::from_iter((*text != *document.text).then(|| TextEdit::new(whole, text))))
}
