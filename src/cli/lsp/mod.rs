//! `hocket lsp`, the language server. It answers requests at once, and leaves the verifying of
//! documents to a thread of their own (`checker`).

mod answers;
mod checker;
mod convert;
mod document;
mod findings;

use std::collections::HashMap;

use clap::Args;
use hocket::Error;
use ls_types::notification::{
    DidChangeTextDocument, DidCloseTextDocument, DidOpenTextDocument, DidSaveTextDocument,
    Notification as _,
};
use ls_types::request::{Completion, Formatting, GotoDefinition, HoverRequest, Request as _};
use ls_types::{
    DidChangeTextDocumentParams, DidCloseTextDocumentParams, DidOpenTextDocumentParams, Uri,
};
use lsp_server::{Connection, ErrorCode, Message, Notification, Request, Response};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::output::Report;
use checker::Checker;
use document::Document;
use findings::Machine;

#[derive(Args)]
pub struct Lsp {
    /// The numbers of ranks for which algorithms are verified
    #[arg(long, value_delimiter = ',', default_value = "4,3,8")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=4096))]
    ranks: Vec<u32>,
    /// The numbers of nodes among which those ranks are divided
    #[arg(long, value_delimiter = ',', default_value = "1,2")]
    nodes: Vec<u32>,
    /// Talk over standard input and output, as the server always does. Editors pass this flag
    #[arg(long, hide = true)]
    stdio: bool,
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::System(format!("the connection to the editor failed: {cause}"))
}

impl Lsp {
    pub fn run(&self) -> Result<Report, Error> {
        let machines = Machine::all(&self.ranks, &self.nodes)?;
        let (connection, threads) = Connection::stdio();
        let capabilities = json!({
            "textDocumentSync": { "openClose": true, "change": 1, "save": true },
            "hoverProvider": true,
            "definitionProvider": true,
            "completionProvider": {},
            "documentFormattingProvider": true,
        });
        connection.initialize(capabilities).map_err(broken)?;
        let sender = connection.sender.clone();
        let checker = Checker::start(machines, move |message| _ = sender.send(message.into()));
        let mut server = Server { documents: HashMap::new(), checker };
        for message in &connection.receiver {
            match message {
                Message::Request(request)
                    if connection.handle_shutdown(&request).map_err(broken)? =>
                {
                    break;
                }
                Message::Request(request) => {
                    connection.sender.send(server.answer(request).into()).map_err(broken)?;
                }
                Message::Notification(notification) => _ = server.note(notification),
                Message::Response(_) => {}
            }
        }
        server.checker.stop();
        drop(connection);
        threads.join().map_err(broken)?;
        Ok(Report { is_quiet: true, ..Report::new(String::new(), json!({})) })
    }
}

struct Server {
    documents: HashMap<Uri, Document>,
    checker: Checker,
}

impl Server {
    fn answer(&self, Request { id, method, params }: Request) -> Response {
        let answer = match &*method {
            HoverRequest::METHOD => self.about_document(params, answers::hover),
            GotoDefinition::METHOD => self.about_document(params, answers::definition),
            Completion::METHOD => self.about_document(params, answers::completion),
            Formatting::METHOD => self.about_document(params, answers::formatting),
            _ => Err((ErrorCode::MethodNotFound, format!("{method} is not supported"))),
        };
        match answer {
            Ok(result) => Response::new_ok(id, result),
            Err((code, message)) => Response::new_err(id, code as i32, message),
        }
    }

    /// Answers a request about a document. The answer is null if the document is not open.
    fn about_document<P: DeserializeOwned, A: serde::Serialize>(
        &self,
        params: Value,
        answer: fn(&Document, P) -> A,
    ) -> Result<Value, (ErrorCode, String)> {
        let invalid = |error: serde_json::Error| (ErrorCode::InvalidParams, error.to_string());
        let uri = serde_json::from_value(params["textDocument"]["uri"].clone()).map_err(invalid)?;
        let params = serde_json::from_value(params).map_err(invalid)?;
        Ok(json!(self.documents.get::<Uri>(&uri).map(|document| answer(document, params))))
    }

    /// A malformed notification is ignored, because the protocol has no way to answer it.
    fn note(&mut self, Notification { method, params }: Notification) -> serde_json::Result<()> {
        match &*method {
            DidOpenTextDocument::METHOD => {
                let DidOpenTextDocumentParams { text_document: it } =
                    serde_json::from_value(params)?;
                self.update(Document::new(it.uri, it.version, it.text));
            }
            DidChangeTextDocument::METHOD => {
                let DidChangeTextDocumentParams { text_document: it, mut content_changes } =
                    serde_json::from_value(params)?;
                if let Some(change) = content_changes.pop() {
                    self.update(Document::new(it.uri, it.version, change.text));
                }
            }
            // Imports are read from the disk, so saving one file can change the findings in all.
            DidSaveTextDocument::METHOD => {
                self.documents.values().for_each(|document| self.checker.check(document.clone()));
            }
            DidCloseTextDocument::METHOD => {
                let DidCloseTextDocumentParams { text_document: it } =
                    serde_json::from_value(params)?;
                // An empty text has no findings, so checking it removes the old ones.
                if let Some(old) = self.documents.remove(&it.uri) {
                    self.checker.check(Document { text: "".into(), ..old });
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn update(&mut self, document: Document) {
        self.checker.check(document.clone());
        self.documents.insert(document.uri.clone(), document);
    }
}
