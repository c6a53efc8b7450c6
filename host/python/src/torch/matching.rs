//! Sends and receives with tags, and receives from any rank. Each message is a header, and then its bytes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use roundel::Error;
use roundel::raw::Buffer;
use roundel::{Call, ErrorKind, Transfers};

use super::header::{Encoded, Header, TypeName};

/// A send or a receive. Its buffer is lent until its ticket has ended.
#[derive(Clone, Copy)]
pub struct Post {
    pub ticket: u64,
    pub is_send: bool,
    /// `None` for a receive from any rank.
    pub peer: Option<usize>,
    pub tag: i64,
    pub data_type: TypeName,
    pub buffer: Buffer,
}

impl Post {
    fn header(&self) -> Header {
        Header {
            tag: self.tag,
            len: self.buffer.len,
            data_type: self.data_type,
        }
    }

    fn takes(&self, sender: usize, tag: i64) -> bool {
        self.tag == tag && self.peer.is_none_or(|peer| peer == sender)
    }
}

/// A message that came before its receive.
struct Early {
    sender: usize,
    header: Header,
    bytes: Vec<u8>,
}

enum Sending {
    Header(
        #[expect(dead_code, reason = "the transfer reads it")] Encoded,
        Post,
    ),
    Bytes(Post),
}

enum Receiving {
    Header(Encoded),
    Bytes(Post),
    Early(Early),
}

pub struct Matcher {
    /// First, so that it stops before the buffers below are freed.
    transfers: Transfers,
    rank: usize,
    ranks: usize,
    sending: BTreeMap<usize, Sending>,
    receiving: BTreeMap<usize, Receiving>,
    sends: BTreeMap<usize, VecDeque<Post>>,
    receives: Vec<Post>,
    early: Vec<Early>,
    /// The tickets that the program has not asked after. As in Gloo, they cannot time out yet.
    pub unheeded: BTreeSet<u64>,
    /// Tickets, each with the sender of its message.
    pub ended: Vec<(u64, Result<usize, Error>)>,
}

impl Matcher {
    pub fn new(comm: roundel::Communicator) -> Self {
        Self {
            rank: comm.rank(),
            ranks: comm.ranks(),
            transfers: Transfers::new(comm),
            sending: BTreeMap::new(),
            receiving: BTreeMap::new(),
            sends: BTreeMap::new(),
            receives: Vec::new(),
            early: Vec::new(),
            unheeded: BTreeSet::new(),
            ended: Vec::new(),
        }
    }

    /// # Safety
    ///
    /// The buffer stays valid, and otherwise unused, until its ticket has ended or this is dropped.
    pub unsafe fn post(&mut self, post: Post) {
        self.unheeded.insert(post.ticket);
        match (post.is_send, post.peer) {
            (true, Some(peer)) if peer != self.rank => {
                self.sends.entry(peer).or_default().push_back(post)
            }
            (true, _) => {
                // SAFETY: the caller's promise.
                let bytes = unsafe { &*post.buffer.bytes() }.to_vec();
                self.arrive(Early {
                    sender: self.rank,
                    header: post.header(),
                    bytes,
                });
                self.ended.push((post.ticket, Ok(self.rank)));
            }
            (false, _) => match self
                .early
                .iter()
                .position(|early| post.takes(early.sender, early.header.tag))
            {
                Some(index) => {
                    let early = self.early.remove(index);
                    self.deliver(early, post);
                }
                None => self.receives.push(post),
            },
        }
    }

    /// Whether only a new post can end a ticket.
    pub fn is_idle(&self) -> bool {
        let is_local = |post: &Post| post.peer == Some(self.rank) || self.ranks == 1;
        let is_chance = |state: &Receiving| matches!(state, Receiving::Header(_));
        self.sending.is_empty()
            && self.sends.is_empty()
            && self.receives.iter().all(is_local)
            && self.receiving.values().all(is_chance)
    }

    pub fn awaits_any_rank(&self) -> bool {
        (self.receives.iter())
            .any(|post| post.peer.is_none() && !self.unheeded.contains(&post.ticket))
    }

    pub fn take_ended(&mut self) -> Vec<(u64, Result<usize, Error>)> {
        for (ticket, _) in &self.ended {
            self.unheeded.remove(ticket);
        }
        std::mem::take(&mut self.ended)
    }

    /// Starts what can start, and moves data until a transfer ends or it `is_interrupted`.
    pub fn advance(
        &mut self,
        timeout: std::time::Duration,
        is_interrupted: impl Fn() -> bool,
    ) -> roundel::Result<()> {
        self.start_headers()?;
        let is_heeded = |post: &Post| !self.unheeded.contains(&post.ticket);
        let is_awaited = |sender, receiver| {
            if sender == self.rank {
                let running = self.sending.get(&receiver).map(|state| match state {
                    Sending::Header(_, post) | Sending::Bytes(post) => post,
                });
                let queued = self.sends.get(&receiver).into_iter().flatten();
                return running.into_iter().chain(queued).any(is_heeded);
            }
            let is_theirs = |post: &&Post| post.peer == Some(sender) || self.ranks == 2;
            self.receives.iter().filter(is_theirs).any(is_heeded)
                || !matches!(self.receiving.get(&sender), Some(Receiving::Header(_)))
        };
        self.transfers.set_timeout(timeout);
        (self.transfers).advance_awaiting(is_awaited, is_interrupted)?;
        let (rank, transfers) = (self.rank, &self.transfers);
        let sent = Vec::from_iter(
            self.sending
                .extract_if(.., |&peer, _| !transfers.is_running(rank, peer)),
        );
        let received = Vec::from_iter(
            self.receiving
                .extract_if(.., |&peer, _| !transfers.is_running(peer, rank)),
        );
        sent.into_iter()
            .try_for_each(|(peer, state)| self.go_on_sending(peer, state))?;
        received
            .into_iter()
            .try_for_each(|(peer, state)| self.go_on_receiving(peer, state))
    }

    fn start_headers(&mut self) -> roundel::Result<()> {
        for (&peer, queue) in &mut self.sends {
            if !self.sending.contains_key(&peer)
                && let Some(post) = queue.pop_front()
            {
                let header = post.header().encode();
                // SAFETY: `sending` keeps the header until the transfer has ended.
                unsafe {
                    self.transfers
                        .start(Call::send(header.as_flattened(), peer))
                }?;
                self.sending.insert(peer, Sending::Header(header, post));
            }
        }
        self.sends.retain(|_, queue| !queue.is_empty());
        let senders = self
            .receives
            .iter()
            .flat_map(|post| post.peer.map_or(0..self.ranks, |peer| peer..peer + 1));
        for peer in senders {
            if peer != self.rank && !self.receiving.contains_key(&peer) {
                let mut header = Header::room();
                // SAFETY: `receiving` keeps the header until the transfer has ended.
                unsafe {
                    self.transfers
                        .start(Call::recv(header.as_flattened_mut(), peer))
                }?;
                self.receiving.insert(peer, Receiving::Header(header));
            }
        }
        Ok(())
    }

    fn go_on_sending(&mut self, peer: usize, state: Sending) -> roundel::Result<()> {
        match state {
            Sending::Header(_, post) => {
                // SAFETY: promised to `post`.
                unsafe {
                    self.transfers
                        .start(Call::send(&*post.buffer.bytes(), peer))
                }?;
                self.sending.insert(peer, Sending::Bytes(post));
            }
            Sending::Bytes(post) => self.ended.push((post.ticket, Ok(self.rank))),
        }
        Ok(())
    }

    fn go_on_receiving(&mut self, sender: usize, state: Receiving) -> roundel::Result<()> {
        match state {
            Receiving::Header(header) => {
                let header = Header::decode(&header);
                let taker = self
                    .receives
                    .iter()
                    .position(|post| post.takes(sender, header.tag));
                let (buffer, next) =
                    match taker.filter(|&index| self.receives[index].header() == header) {
                        Some(index) => (
                            self.receives[index].buffer,
                            Receiving::Bytes(self.receives.remove(index)),
                        ),
                        None => {
                            let mut bytes = vec![0; header.len];
                            (
                                Buffer::of(&mut bytes),
                                Receiving::Early(Early {
                                    sender,
                                    header,
                                    bytes,
                                }),
                            )
                        }
                    };
                // SAFETY: promised to `post`; or `receiving` keeps the bytes until the transfer has ended.
                unsafe {
                    self.transfers
                        .start(Call::recv(&mut *buffer.bytes(), sender))
                }?;
                self.receiving.insert(sender, next);
            }
            Receiving::Bytes(post) => self.ended.push((post.ticket, Ok(sender))),
            Receiving::Early(early) => self.arrive(early),
        }
        Ok(())
    }

    fn arrive(&mut self, early: Early) {
        match self
            .receives
            .iter()
            .position(|post| post.takes(early.sender, early.header.tag))
        {
            Some(index) => {
                let post = self.receives.remove(index);
                self.deliver(early, post);
            }
            None => self.early.push(early),
        }
    }

    fn deliver(
        &mut self,
        Early {
            sender,
            header,
            bytes,
        }: Early,
        post: Post,
    ) {
        let mismatch = |sent: String, received: String| {
            let (tag, rank) = (header.tag, self.rank);
            let message = format!(
                "rank {sender} sent {sent} with tag {tag}, but rank {rank} receives {received}"
            );
            Err(Error::new(ErrorKind::Mismatch, message))
        };
        let outcome = if header.data_type != post.data_type {
            mismatch(header.data_type.to_string(), post.data_type.to_string())
        } else if bytes.len() != post.buffer.len {
            mismatch(
                format!("{} bytes", bytes.len()),
                post.buffer.len.to_string(),
            )
        } else {
            // SAFETY: promised to `post`.
            unsafe { &mut *post.buffer.bytes() }.copy_from_slice(&bytes);
            Ok(sender)
        };
        self.ended.push((post.ticket, outcome));
    }
}
