//! The handshake in which both ends of a new connection prove that they know a key.
//!
//! ```text
//! both:      preamble, nonce
//! dialler:   intent, hash(key, "dialler", both nonces, intent)
//! listener:  hash(key, "listener", both nonces, intent), or zeros for a refusal
//! ```
//!
//! The listener sends its proof last, for two reasons. A caller who lacks the key gets no hash from
//! which to guess it. And if the connection ends early, the dialler knows that it was not accepted
//! and can safely try again.
//!
//! Every part has a fixed size. The handshake reads nothing beyond its last part, so any data that
//! follows stays in the socket.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};

use crate::frames::{drain, encode, fill};
use crate::host::random;
use crate::message::{GroupId, Topic, WorldRank};

pub type Key = [u8; 32];

/// The version of the protocol. Increase it whenever the format of anything that is sent changes.
const VERSION: u8 = 3;
pub const PREAMBLE: [u8; 8] = [b'h', b'o', b'c', b'k', b'e', b't', 0, VERSION];
/// The size of what both ends send first: the preamble and a nonce.
const HEADER_BYTES: usize = PREAMBLE.len() + 32;
const INTENT_BYTES: usize = 48;
const PROOF_BYTES: usize = blake3::OUT_LEN;

/// What the dialler wants to use a connection for.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Intent {
    /// Joining a group at the rendezvous.
    Join,
    /// Sending messages to the listener's rank.
    Messages { from: WorldRank },
    /// A stream that is handed to the group's user.
    Stream { from: WorldRank, group: GroupId, topic: Topic },
}

pub enum HandshakeError {
    /// The connection failed or ended.
    Io(io::Error),
    /// The other end has another protocol, version or key. The text is the rest of a sentence whose
    /// subject is the other end, such as "is not Hocket".
    Rejected(String),
}

impl From<io::Error> for HandshakeError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

pub fn check_preamble(preamble: &[u8]) -> Result<(), String> {
    match preamble.split_last() {
        _ if preamble == PREAMBLE => Ok(()),
        Some((version, name)) if name == &PREAMBLE[..7] => Err(format!(
            "speaks version {version} of Hocket's protocol, and this process version {VERSION}; \
             use one release of Hocket on all ranks"
        )),
        _ => Err("is not Hocket".into()),
    }
}

pub struct Handshake {
    pub socket: OwnedFd,
    key: Key,
    /// What the connection is for, if this end is the dialler. A listener has `None`.
    intent: Option<Intent>,
    nonce: [u8; 32],
    has_sent_proof: bool,
    input: Vec<u8>,
    output: VecDeque<u8>,
}

impl Handshake {
    pub fn new(socket: OwnedFd, key: Key, intent: Option<Intent>) -> Self {
        let nonce = random();
        let output = PREAMBLE.into_iter().chain(nonce).collect();
        Self { socket, key, intent, nonce, has_sent_proof: false, input: Vec::new(), output }
    }

    /// Takes the handshake as far as it can go without blocking. Returns the dialler's intent once
    /// both ends are authenticated.
    pub fn advance(&mut self) -> Result<Option<Intent>, HandshakeError> {
        let sent = drain(&self.socket, &mut self.output);
        let has_header = fill(&self.socket, &mut self.input, HEADER_BYTES);
        // A peer with another version closes the connection. Check its preamble before any I/O
        // error, so that the message names the real cause.
        if let Some(preamble) = self.input.get(..PREAMBLE.len()) {
            check_preamble(preamble).map_err(HandshakeError::Rejected)?;
        }
        sent?;
        match self.intent {
            _ if !has_header? => Ok(None),
            Some(intent) => self.advance_dialler(intent),
            None => self.advance_listener(),
        }
    }

    fn advance_dialler(&mut self, intent: Intent) -> Result<Option<Intent>, HandshakeError> {
        let mut padded = encode(&intent);
        padded.resize(INTENT_BYTES, 0);
        if !std::mem::replace(&mut self.has_sent_proof, true) {
            self.output.extend(&padded);
            self.output.extend(self.proof("dialler", &padded).as_bytes());
            drain(&self.socket, &mut self.output)?;
        }
        if !fill(&self.socket, &mut self.input, HEADER_BYTES + PROOF_BYTES)? {
            return Ok(None);
        }
        if self.proof("listener", &padded) != self.input[HEADER_BYTES..] {
            return Err(HandshakeError::Rejected(
                "has another secret, and so serves another job".into(),
            ));
        }
        Ok(Some(intent))
    }

    fn advance_listener(&mut self) -> Result<Option<Intent>, HandshakeError> {
        if !fill(&self.socket, &mut self.input, HEADER_BYTES + INTENT_BYTES + PROOF_BYTES)? {
            return Ok(None);
        }
        let (padded, proof) = self.input[HEADER_BYTES..].split_at(INTENT_BYTES);
        // Comparing a `Hash` takes constant time, so the timing reveals nothing about the proof.
        let is_proved = self.proof("dialler", padded) == *proof;
        let intent = is_proved.then(|| postcard::from_bytes(padded).ok()).flatten();
        let answer = intent.map_or([0; PROOF_BYTES], |_| self.proof("listener", padded).into());
        self.output.extend(answer);
        drain(&self.socket, &mut self.output)?;
        match intent {
            Some(intent) if self.output.is_empty() => Ok(Some(intent)),
            _ => Err(HandshakeError::Rejected("does not know the secret".into())),
        }
    }

    fn proof(&self, role: &str, intent: &[u8]) -> blake3::Hash {
        let (mine, theirs) = (&self.nonce[..], &self.input[PREAMBLE.len()..HEADER_BYTES]);
        let (first, second) = if self.intent.is_some() { (mine, theirs) } else { (theirs, mine) };
        blake3::keyed_hash(&self.key, &[role.as_bytes(), first, second, intent].concat())
    }
}
