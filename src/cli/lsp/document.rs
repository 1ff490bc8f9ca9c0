//! The files that the editor has open.

use std::path::PathBuf;
use std::sync::Arc;

use ls_types::Uri;

/// One version of a file that the editor has open.
#[derive(Clone)]
pub struct Document {
    pub uri: Uri,
    /// The path beside which imports are looked for.
    pub path: PathBuf,
    pub version: i32,
    pub text: Arc<str>,
}

impl Document {
    pub fn new(uri: Uri, version: i32, text: String) -> Self {
        let path = uri.to_file_path().map_or("untitled.coll".into(), PathBuf::from);
        Self { uri, path, version, text: text.into() }
    }
}
