//! Sends and receives values on a non-blocking socket. Each value travels as a *frame*, which is
//! its length in four bytes followed by its encoding.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most bytes in one message, or in all the values of one allgather.
pub const MESSAGE_LIMIT: usize = 64 << 20;
const FRAME_LIMIT: usize = MESSAGE_LIMIT + 1024;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("this crate's types can be encoded")
}

/// Reads from the socket until `input` holds `wanted` bytes, and never reads beyond them. Returns
/// false if the rest has not arrived yet.
pub fn fill(socket: &OwnedFd, input: &mut Vec<u8>, wanted: usize) -> io::Result<bool> {
    let mut block = [0; 16 << 10];
    while input.len() < wanted {
        let room = block.len().min(wanted - input.len());
        match recv(socket, &mut block[..room], RecvFlags::empty()) {
            Ok((0, _)) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok((count, _)) => input.extend_from_slice(&block[..count]),
            Err(Errno::AGAIN) => return Ok(false),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(true)
}

/// Sends as much of `output` as the socket accepts now, and removes that part from `output`.
pub fn drain(socket: &OwnedFd, output: &mut VecDeque<u8>) -> io::Result<()> {
    while !output.is_empty() {
        // A host program written in C may not be ignoring SIGPIPE.
        match send(socket, output.as_slices().0, SendFlags::NOSIGNAL) {
            Ok(count) => drop(output.drain(..count)),
            Err(Errno::AGAIN) => break,
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// One end of a connection. Frames can be written before the socket is connected, and are then
/// buffered.
#[derive(Default)]
pub struct Frames {
    pub socket: Option<OwnedFd>,
    input: Vec<u8>,
    output: VecDeque<u8>,
}

impl Frames {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket: Some(socket), ..Self::default() }
    }

    pub fn write(&mut self, value: &impl Serialize) {
        let bytes = encode(value);
        self.output.extend((bytes.len() as u32).to_le_bytes());
        self.output.extend(&bytes);
        self.flush();
    }

    pub fn unsent_bytes(&self) -> usize {
        self.output.len()
    }

    /// Sends as much buffered output as possible. If the connection is broken, [`Self::read`]
    /// reports that, once it has returned the last frames that the peer sent.
    pub fn flush(&mut self) {
        if self.socket.as_ref().is_some_and(|it| drain(it, &mut self.output).is_err()) {
            self.output.clear();
        }
    }

    /// Returns the next value, or `None` if it has not completely arrived.
    pub fn read<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some(socket) = &self.socket else { return Ok(None) };
        fill(socket, &mut self.input, 4)?;
        let Some(&header) = self.input.first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(header) as usize;
        if length > FRAME_LIMIT {
            return Err(io::Error::other("a frame is too long"));
        }
        if !fill(socket, &mut self.input, 4 + length)? {
            return Ok(None);
        }
        let frame = std::mem::take(&mut self.input);
        postcard::from_bytes(&frame[4..]).map(Some).map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn an_endless_frame_is_refused() {
        let (mut near, far) = UnixStream::pair().unwrap();
        near.write_all(&u32::MAX.to_le_bytes()).unwrap();
        let error = Frames::new(far.into()).read::<u8>().unwrap_err();
        assert_eq!(error.to_string(), "a frame is too long");
    }
}
