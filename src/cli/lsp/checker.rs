//! Verifies documents in the background, and publishes what it finds. A version of a document is
//! skipped if a newer one has already arrived.

use std::collections::HashMap;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use ls_types::PublishDiagnosticsParams;
use ls_types::notification::{Notification as _, PublishDiagnostics};
use lsp_server::Notification;

use super::document::Document;
use super::findings::{Machine, findings};

pub struct Checker {
    documents: Sender<Document>,
    thread: JoinHandle<()>,
}

impl Checker {
    pub fn start(machines: Vec<Machine>, publish: impl Fn(Notification) + Send + 'static) -> Self {
        let (documents, queue) = channel::<Document>();
        let thread = std::thread::spawn(move || {
            while let Ok(first) = queue.recv() {
                let waiting = std::iter::once(first).chain(queue.try_iter());
                let latest: HashMap<_, _> = waiting.map(|it| (it.uri.clone(), it)).collect();
                for (uri, document) in latest {
                    let found = findings(&document, &machines);
                    let params = PublishDiagnosticsParams::new(uri, found, Some(document.version));
                    publish(Notification::new(PublishDiagnostics::METHOD.into(), params));
                }
            }
        });
        Self { documents, thread }
    }

    pub fn check(&self, document: Document) {
        self.documents.send(document).expect("the thread runs until it is stopped");
    }

    pub fn stop(self) {
        drop(self.documents);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    }
}
