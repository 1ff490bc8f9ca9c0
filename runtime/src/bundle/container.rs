//! The file format of a bundle. A header is followed by *blobs*, which are byte strings that refer
//! to each other by [`Span`]. The *manifest* is the blob from which all others can be reached.
//!
//! ```text
//! | "HOCKETBN" | version: u32 | length: u64 | the manifest's span | blobs ... |
//! ```
//!
//! Numbers are little-endian. A span includes the checksum of its blob. The manifest's checksum
//! therefore covers every blob in the file, and yet any blob can be checked without reading the
//! others. The first twelve bytes have the same meaning in every version of the format.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, usage};

/// The version of the format that this release writes.
pub const VERSION: u32 = 3;

const MAGIC: &[u8; 8] = b"HOCKETBN";
const HEADER_BYTES: usize = 20 + Span::BYTES;

/// The position, the length and the checksum of a blob.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Span {
    offset: u64,
    pub bytes: u64,
    pub checksum: u128,
}

impl Span {
    pub const BYTES: usize = 32;

    pub fn to_bytes(self) -> Vec<u8> {
        [&self.offset.to_le_bytes()[..], &self.bytes.to_le_bytes(), &self.checksum.to_le_bytes()]
            .concat()
    }

    pub fn from_bytes(bytes: &[u8; Self::BYTES]) -> Self {
        Self {
            offset: u64::from_le_bytes(field(bytes, 0)),
            bytes: u64::from_le_bytes(field(bytes, 8)),
            checksum: u128::from_le_bytes(field(bytes, 16)),
        }
    }
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the field is inside its record")
}

/// Returns the first 128 bits of the BLAKE3 hash of `bytes`.
pub fn checksum(bytes: &[u8]) -> u128 {
    u128::from_le_bytes(field(blake3::hash(bytes).as_bytes(), 0))
}

pub fn compress(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = DeflateEncoder::new(Vec::new(), Compression::new(2));
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("memory takes any write")
}

/// Encodes a value as compressed JSON. Because JSON names its fields, a later release can add a
/// field with a default value and still read older bundles.
pub fn pack(value: &impl Serialize) -> Vec<u8> {
    compress(&serde_json::to_vec(value).expect("it is plain data"))
}

pub struct Writer {
    bytes: Vec<u8>,
    known: HashMap<u128, Span>,
}

impl Writer {
    pub fn new() -> Self {
        Self { bytes: vec![0; HEADER_BYTES], known: HashMap::new() }
    }

    /// Appends a blob and returns its span. If an identical blob was added before, this returns
    /// that blob's span instead.
    pub fn add(&mut self, blob: &[u8]) -> Span {
        let checksum = checksum(blob);
        *self.known.entry(checksum).or_insert_with(|| {
            let offset = self.bytes.len() as u64;
            self.bytes.extend_from_slice(blob);
            Span { offset, bytes: blob.len() as u64, checksum }
        })
    }

    pub fn finish(mut self, manifest: &impl Serialize) -> Vec<u8> {
        let manifest = self.add(&pack(manifest)).to_bytes();
        let length = (self.bytes.len() as u64).to_le_bytes();
        let header = [&MAGIC[..], &VERSION.to_le_bytes(), &length, &manifest].concat();
        self.bytes[..HEADER_BYTES].copy_from_slice(&header);
        self.bytes
    }
}

/// An open bundle file. The file is accessed with reads and is not memory-mapped, so truncating it
/// causes an error instead of a `SIGBUS`.
#[derive(Debug)]
pub struct Reader {
    file: File,
    pub path: PathBuf,
    pub bytes: u64,
    pub manifest: Span,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display();
        let unreadable = |error| Error::Usage(format!("cannot read the bundle {name}: {error}"));
        let damaged = |fault: String| Err(Error::Damaged(format!("the bundle {name} {fault}")));
        let file = File::open(path).map_err(unreadable)?;
        let bytes = file.metadata().map_err(unreadable)?.len();
        let mut header = Vec::new();
        (&file).take(HEADER_BYTES as u64).read_to_end(&mut header).map_err(unreadable)?;

        if !header.starts_with(MAGIC) {
            return usage(format!("{name} is not a bundle"));
        }
        let version = header[MAGIC.len()..].first_chunk().copied().map(u32::from_le_bytes);
        if let Some(version) = version.filter(|&version| !(1..=VERSION).contains(&version)) {
            return usage(format!(
                "the bundle {name} has format version {version}, and this Hocket reads 1 to {VERSION}"
            ));
        }
        if header.len() < HEADER_BYTES {
            return damaged(format!("is truncated: it has only {bytes} bytes"));
        }
        let (length, manifest) = (u64::from_le_bytes(field(&header, 12)), field(&header, 20));
        match bytes.cmp(&length) {
            std::cmp::Ordering::Less => {
                damaged(format!("is truncated: it has {bytes} of its {length} bytes"))
            }
            std::cmp::Ordering::Greater => {
                damaged(format!("is corrupt: it has {bytes} bytes, and should have {length}"))
            }
            _ => Ok(Self { file, path: path.into(), bytes, manifest: Span::from_bytes(&manifest) }),
        }
    }

    pub fn corrupt(&self, what: impl Display, fault: impl Display) -> Error {
        Error::Damaged(format!("the bundle {} is corrupt: {what} {fault}", self.path.display()))
    }

    /// Reads a blob and checks its checksum, without decompressing it. `what` names the blob in
    /// error messages.
    pub fn raw(&self, span: Span, what: &dyn Display) -> Result<Vec<u8>> {
        if span.offset.saturating_add(span.bytes) > self.bytes {
            return Err(self.corrupt(what, "lies outside the file"));
        }
        let mut blob = vec![0; span.bytes as usize];
        let read = self.file.read_exact_at(&mut blob, span.offset);
        read.map_err(|error| self.corrupt(what, format!("cannot be read: {error}")))?;
        match checksum(&blob) == span.checksum {
            true => Ok(blob),
            false => Err(self.corrupt(what, "does not match its checksum")),
        }
    }

    pub fn decompress(&self, span: Span, what: &dyn Display) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let read = DeflateDecoder::new(&self.raw(span, what)?[..]).read_to_end(&mut bytes);
        read.map_err(|error| self.corrupt(what, format!("is malformed: {error}")))?;
        Ok(bytes)
    }

    pub fn unpack<T: DeserializeOwned>(&self, span: Span, what: &dyn Display) -> Result<T> {
        serde_json::from_slice(&self.decompress(span, what)?)
            .map_err(|error| self.corrupt(what, format!("is malformed: {error}")))
    }
}
