//! Hocket's bootstrap: how ranks find each other, and exchange small messages on the host.
//!
//! A [`Group`] is one rank's handle on a set of ranks. There are two kinds of rank:
//!
//! - *Local* ranks are threads of one process, and [`Group::local`] makes them all at once. Their
//!   messages travel through memory.
//! - *Joined* ranks may be in any process on any host. They find each other at a *rendezvous*,
//!   which is a small server whose address is in a [`UniqueId`]. Their messages travel over TCP
//!   connections that are opened on first use. Each joined rank has one thread, its *event loop*,
//!   that serves those connections.
//!
//! Allgathers, splits and the news of failures are all built from messages, and so work in the same
//! way for both kinds. What concerns all the ranks travels along a binary tree of the ranks.
//!
//! Anyone who knows the [`UniqueId`] is trusted, and nobody else is. A connection is authenticated
//! when it opens. The data that follows is neither encrypted nor signed.

mod attempt;
mod collectives;
mod command;
mod contact;
mod context;
mod error;
mod event_loop;
mod fork;
mod frames;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod group;
mod handshake;
mod host;
mod id;
mod inquiry;
mod join;
mod launcher;
mod local;
mod mailbox;
mod message;
mod options;
mod poller;
mod publish;
mod rank_map;
mod rendezvous;
mod share;
mod state;
mod streams;
mod timeout_pause;
mod tree;

pub use attempt::Attempt;
pub use error::{Error, Result};
pub use fork::{Process, uninherited};
pub use group::Group;
pub use host::Member;
pub use id::UniqueId;
pub use inquiry::{Absence, Inquirer, Inquiry};
pub use launcher::Launcher;
pub use options::Options;
pub use timeout_pause::PauseObserver;
