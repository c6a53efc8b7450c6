//! Pairs sends with receives, and finds an order in which a pass can run.
//!
//! One pass decides deadlock for any number. Each end of a FIFO belongs to one role, so a primitive that can
//! start stays able to, and every order of running gets equally far. A pass that ends leaves all FIFOs empty,
//! so running the passes one after another is one such order.

use crate::error::{Fault, counted, fault};
use crate::ir::{Inbound, Outbound};
use crate::script::{Script, Step};

/// The most waits of a cycle that a message spells out.
const WAITS_SHOWN: usize = 6;

/// A step, by its strand and its index there.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Event {
    pub strand: usize,
    pub index: usize,
}

/// The sends and receives of one FIFO, in order.
#[derive(Clone, Default)]
struct Connection {
    sends: Vec<Event>,
    receives: Vec<Event>,
}

/// A step's use of a connection.
#[derive(Clone, Copy, Default)]
struct Port {
    connection: usize,
    /// How many transfers come before this one.
    turn: usize,
}

/// Whose progress a step awaits.
enum Wait {
    Data(Event),
    Room(Event),
}

/// A script in which every send has its receive.
pub(super) struct Pass<'a> {
    pub script: &'a Script,
    /// Whether a transfer may leave as one chunk and arrive as another.
    permutes: bool,
    connections: Vec<Connection>,
    /// One for each of the script's legs: of each step the inbound, then the outbound.
    ports: Vec<Port>,
}

impl<'a> Pass<'a> {
    pub(super) fn connect(script: &'a Script, permutes: bool) -> Result<Self, Fault> {
        let mut connections = vec![Connection::default(); script.connections.len()];
        let mut ports = vec![Port::default(); script.leg_count()];
        for (strand, role) in script.strands().iter().enumerate() {
            let rank = role.rank;
            for (index, step) in script.steps(role).iter().enumerate() {
                let (from, to) = script.legs(step);
                for (place, &leg) in from.iter().chain(to).enumerate() {
                    let (connection, inbound) = (leg as usize, place < from.len());
                    let peer = script.connections[connection][usize::from(!inbound)];
                    let (uses, verb) = match &mut connections[connection] {
                        Connection { receives, .. } if inbound => (receives, "receive from"),
                        Connection { sends, .. } => (sends, "send to"),
                    };
                    if uses.first().is_some_and(|first| first.strand != strand) {
                        fault!(
                            step.site,
                            "two roles of rank {rank} {verb} {}, but each end of a connection belongs to one role",
                            script.name(peer)
                        );
                    }
                    ports[step.leg_range().start + place] = Port {
                        connection,
                        turn: uses.len(),
                    };
                    uses.push(Event { strand, index });
                }
            }
        }
        let pass = Self {
            script,
            permutes,
            connections,
            ports,
        };
        let mut by_ends = Vec::from_iter(script.connections.iter().zip(&script.vias).zip(0..));
        by_ends.sort();
        for ((&[sender, receiver], _), connection) in by_ends {
            pass.match_ends(sender, receiver, &pass.connections[connection])?;
        }
        Ok(pass)
    }

    pub(super) fn step(&self, event: Event) -> &'a Step {
        &self.script.steps(&self.script.strands()[event.strand])[event.index]
    }

    pub(super) fn rank(&self, event: Event) -> usize {
        self.script.strands()[event.strand].rank
    }

    /// The step that sent what `event` receives from the peer at a place in its list.
    pub(super) fn sender(&self, event: Event, place: usize) -> Event {
        let port = &self.ports[self.step(event).leg_range().start + place];
        self.connections[port.connection].sends[port.turn]
    }

    /// A value for every step, indexed by strand and then by step.
    pub(super) fn table<T: Clone>(&self, value: T) -> Vec<Vec<T>> {
        let strands = self.script.strands().iter();
        strands
            .map(|strand| vec![value.clone(); self.script.steps(strand).len()])
            .collect()
    }

    fn match_ends(
        &self,
        sender: usize,
        receiver: usize,
        connection: &Connection,
    ) -> Result<(), Fault> {
        let Connection { sends, receives } = connection;
        let agree = |send: &Step, receive: &Step| {
            // A direct write lands at the index that it leaves from. An offer tells its reader of one chunk.
            let may_move = self.permutes
                && match send.primitive.outbound {
                    Some(Outbound::Write) => false,
                    Some(Outbound::Offer) => send.count == 1,
                    _ => true,
                };
            send.chunks() == receive.chunks()
                || may_move && send.chunks().count == receive.chunks().count
        };
        let agreed = (sends.iter().zip(receives))
            .take_while(|&(&send, &receive)| {
                let (send, receive) = (self.step(send), self.step(receive));
                agree(send, receive)
                    && send.primitive.outbound.map(counterpart) == receive.primitive.inbound
            })
            .count();
        if agreed == sends.len() && agreed == receives.len() {
            return Ok(());
        }
        let (sender, receiver) = (self.script.name(sender), self.script.name(receiver));
        if receives.len() > sends.len() {
            let receive = self.step(receives[agreed]);
            fault!(
                receive.site,
                "no send matches {receiver}'s receive of {} from {sender}: a pass has {} and {} between them",
                receive.chunks(),
                counted(sends.len(), "send"),
                counted(receives.len(), "receive"),
            );
        }
        let send = self.step(sends[agreed]);
        if sends.len() > receives.len() {
            fault!(
                send.site,
                "no receive matches {sender}'s send of {} to {receiver}: a pass has {} and {} between them",
                send.chunks(),
                counted(sends.len(), "send"),
                counted(receives.len(), "receive"),
            );
        }
        let receive = self.step(receives[agreed]);
        if !agree(send, receive) {
            fault!(
                receive.site,
                "{receiver} expects {} from {sender}, which sends {}",
                receive.chunks(),
                send.chunks()
            );
        }
        let (sent, needed) = match send.primitive.outbound {
            Some(Outbound::Write) => ("as a direct write", "`directRecv` or `directRecvCopySend`"),
            Some(Outbound::Offer) => ("as an offer", "one of the `read` primitives"),
            _ => ("through the FIFO", "one of the `recv` primitives"),
        };
        fault!(
            receive.site,
            "{sender} sends {} {sent}, so {receiver} must take it with {needed}",
            send.chunks()
        );
    }

    /// Every step, in an order in which they can run when a FIFO holds `capacity` transfers.
    pub(super) fn order(&self, capacity: usize) -> Result<Vec<Event>, Fault> {
        let strands = self.script.strands();
        let mut done = vec![0; strands.len()];
        let mut order = Vec::new();
        let mut waiters = vec![Vec::new(); strands.len()];
        let mut runnable: Vec<usize> = (0..strands.len()).rev().collect();
        while let Some(strand) = runnable.pop() {
            while done[strand] < self.script.steps(&strands[strand]).len() {
                let event = Event {
                    strand,
                    index: done[strand],
                };
                if let Some(Wait::Data(other) | Wait::Room(other)) =
                    self.wait(event, &done, capacity)
                {
                    waiters[other.strand].push(strand);
                    break;
                }
                order.push(event);
                done[strand] += 1;
                runnable.append(&mut waiters[strand]);
            }
        }
        match (0..strands.len())
            .find(|&strand| done[strand] < self.script.steps(&strands[strand]).len())
        {
            Some(stuck) => Err(self.deadlock(stuck, &done, capacity)),
            None => Ok(order),
        }
    }

    /// What keeps a step from starting, when each strand has `done` so many.
    fn wait(&self, event: Event, done: &[usize], capacity: usize) -> Option<Wait> {
        let ports = &self.ports[self.step(event).leg_range()];
        let (inbound, outbound) = ports.split_at(self.script.senders(self.step(event)).len());
        for port in inbound {
            let send = self.connections[port.connection].sends[port.turn];
            if done[send.strand] <= send.index {
                return Some(Wait::Data(send));
            }
        }
        for port in outbound {
            if port.turn >= capacity {
                let receive = self.connections[port.connection].receives[port.turn - capacity];
                if done[receive.strand] <= receive.index {
                    return Some(Wait::Room(receive));
                }
            }
        }
        None
    }

    /// Follows the waits from a stuck strand until they close a cycle.
    fn deadlock(&self, mut strand: usize, done: &[usize], capacity: usize) -> Fault {
        let mut path: Vec<(usize, String)> = Vec::new();
        loop {
            let event = Event {
                strand,
                index: done[strand],
            };
            let step = self.step(event);
            if let Some(start) = path.iter().position(|(seen, _)| *seen == strand) {
                let mut waits: Vec<String> = path.drain(start..).map(|(_, wait)| wait).collect();
                if waits.len() > WAITS_SHOWN {
                    let hidden = waits.split_off(WAITS_SHOWN).len();
                    waits.push(format!("and {hidden} more"));
                }
                return Fault {
                    site: step.site,
                    message: format!("ranks wait in a cycle: {}", waits.join("; ")),
                };
            }
            let wait = self.wait(event, done, capacity);
            let (other, awaited) = match wait.expect("a stuck strand waits for another") {
                Wait::Data(other) => (other, format!("for {} from", step.chunks())),
                Wait::Room(other) => (
                    other,
                    format!(
                        "to send {}, with all {capacity} slots full, to",
                        step.chunks()
                    ),
                ),
            };
            let [rank, peer] = [event, other].map(|event| self.script.name(self.rank(event)));
            path.push((strand, format!("{rank} waits {awaited} {peer}")));
            strand = other.strand;
        }
    }
}

fn counterpart(outbound: Outbound) -> Inbound {
    match outbound {
        Outbound::Fifo => Inbound::Fifo,
        Outbound::Write => Inbound::Written,
        Outbound::Offer => Inbound::Read,
    }
}
