//! The requests and responses of the control plane.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::Status;
use crate::config::Settings;
use crate::connection::ConnectionKey;
use crate::fault::Fault;
use crate::job::history::{Lane, Record};
use crate::job::member::Member;
use crate::local::memory::{Segment, Ticket};
use crate::topology::Nic;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Envelope {
    pub from: usize,
    /// A port may pass from one rank to another.
    pub to: usize,
    pub request: Request,
}

impl Envelope {
    /// What stands for any reducer in [`Self::to`]. Jobs number them differently.
    pub(crate) const REDUCER: usize = usize::MAX;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// From rank 0 to the directory: where it listens, or that it need no longer be found.
    Announce(Option<SocketAddr>),
    /// To the directory: where does rank 0 listen?
    Locate,
    /// To a launcher's directory: what sets this job apart?
    Salt,
    /// To rank 0, at start-up.
    Join(Box<Member>, Settings),
    /// To a rank's parent in the tree down which the roster spreads.
    Roster,
    /// From a sender, for the receiver's end of its connection. Over verbs, it brings its own greeting.
    Connect(ConnectionKey, Vec<u8>),
    /// May this socket carry our connections on this route?
    Stream(ConnectionKey),
    /// What do you wait for, and what were your calls in this lane, up to about this number?
    Inspect(Lane, u64),
    /// From a rank that is leaving: these were its last collectives. It is answered as an inspection.
    Farewell(Vec<Record>),
    /// May this socket stay open, to show how either of us ends?
    Heartbeat,
    /// That rank has died.
    Died(usize),
    /// That rank is shrinking the communicator, and will make no more calls on it.
    Shrinking(usize),
    /// From a process that found this rank's name taken.
    Double,
    /// How far have you come in shrinking?
    Regroup,
    /// The communicator has failed.
    Fail(Fault),
    /// To a reducer: which RDMA ports do you have?
    Ports,
    /// To a reducer: may I join this group, for as long as this socket stays open?
    Enrol(Box<Application>),
    /// To a reducer, from this node's member: how far have these groups come?
    Progress(u32, Vec<u128>),
    /// I have taken so many steps of start-up. Have you?
    Meet(u32),
    /// May I map your shared buffers?
    Arena,
    /// From a sender over SHM on a GPU, at start-up: which slab will our first connections lie in?
    Reserve,
    /// From a sender over IPC: may I import the memory pool that your connections lie in?
    Pool,
    /// From a lender: my list of segments has this version. How far have you followed it?
    Lent(u64),
    /// To a lender: what do you lend?
    Segments,
    /// To a lender: may I have the descriptor of this segment?
    Segment(Segment),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Response {
    Failed(Fault),
    /// Ask again soon.
    Later,
    Yes,
    No,
    Located(SocketAddr),
    Salt(u128),
    Absent(Vec<usize>),
    /// All have joined, and this member will have the roster.
    Parent(Box<Member>),
    /// With rank 0's tuning table.
    Roster(Vec<Member>, Vec<u8>),
    /// The descriptor comes with it.
    Memory(Ticket),
    Greeting(Vec<u8>),
    Status(Status),
    Stage(Stage),
    Ports(Result<Vec<Nic>, String>),
    /// Over verbs, with the greetings of the reducer's receiver and sender.
    Enrolled(Option<[Vec<u8>; 2]>),
    /// `None` for a group that does not count the asker among its members.
    Progress(Vec<Option<Progress>>),
    /// A descriptor may come with it.
    Met,
    Borrowed(Borrowed),
    /// With the list's version.
    Segments(u64, Vec<Segment>),
}

/// How far some ranks have followed a lender's list of segments.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Borrowed {
    /// They have mapped this version of it, or a later one.
    pub version: u64,
    /// Whether that is the lender's latest.
    pub is_current: bool,
    /// The loans that they could not map, each with the reason.
    pub refused: Vec<(u64, String)>,
    /// Whether one of them cannot go on until its kernels pause.
    pub is_busy: bool,
}

/// How far a rank has come in shrinking.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) enum Stage {
    #[default]
    Unaware,
    /// With its place in the new communicator. A leader follows itself.
    Following(usize, Box<Member>),
    Decided(Vec<Member>),
}

/// A rank's place in a group.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Membership {
    /// Only the job's ranks can work it out.
    pub group: u128,
    pub node: u32,
    pub nodes: u32,
}

/// What all members of a group must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Shape {
    pub slot_len: u32,
    pub first_step: u64,
}

/// A request to join a group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Application {
    pub membership: Membership,
    pub shape: Shape,
    /// Which of the reducer's ports to use, and the greetings of the rank's sender and receiver. With nothing, the
    /// request's socket carries the data.
    pub verbs: Option<(usize, [Vec<u8>; 2])>,
}

/// How far a group has come, and which other nodes than the asker's hold it up.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// The first that has not been folded.
    pub step: u64,
    /// Some of those whose slice of that step has not come.
    pub unheard: Vec<u32>,
    /// Some of those whose earlier answers leave no room for it.
    pub unread: Vec<u32>,
}
