//! A rank's fault: seeing it, setting it, and spreading it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::control::{Address, Answer, Desk, Envelope, Question, Reply, ask};
use crate::fault::Fault;

/// How long a question that is only a courtesy, or will be asked again, waits for its answer.
pub(crate) const BRIEFLY: Duration = Duration::from_millis(50);
/// The same across a network, where a question takes three round trips.
const BRIEFLY_AFAR: Duration = Duration::from_millis(400);
/// How long a failing rank spends telling the others. Those that it misses find out when they wait for it.
const FAREWELL: Duration = Duration::from_millis(500);

/// Lets any thread see or set a rank's fault.
#[derive(Clone, Debug)]
pub struct Handle(pub(crate) Arc<Desk>);

impl Handle {
    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.rank
    }

    /// Whether both are ranks of one communicator.
    pub fn is_same_job(&self, other: &Self) -> bool {
        self.0.id == other.0.id
    }

    /// What has ended the communicator, if anything has.
    #[inline]
    pub fn fault(&self) -> Option<&Fault> {
        self.0.fault.get()
    }

    /// Ends the communicator on every rank, and returns the cause: this fault, unless another came first.
    pub fn fail(&self, fault: Fault) -> Fault {
        if self.0.fault.set(fault.clone()).is_ok() {
            tracing::warn!(rank = self.rank(), %fault, "the communicator has failed");
            self.tell_everyone(&fault);
        }
        self.fault().cloned().unwrap_or(fault)
    }

    pub(crate) fn tell_everyone(&self, fault: &Fault) {
        let farewell = Instant::now();
        for peer in (0..self.0.settings.ranks).filter(|&peer| peer != self.rank()) {
            let (asked, briefly) = (Instant::now(), self.briefly(peer));
            let is_patient = || asked.elapsed() < briefly && farewell.elapsed() < FAREWELL;
            let envelope = self.envelope(peer, Question::Fail(fault.clone()));
            drop(ask(
                &self.0.id,
                self.0.address_of(peer),
                &envelope,
                is_patient,
            ));
            if farewell.elapsed() >= FAREWELL {
                return;
            }
        }
    }

    pub(crate) fn briefly(&self, peer: usize) -> Duration {
        match self.0.address_of(peer) {
            Address::Local(..) => BRIEFLY,
            Address::Tcp(_) => BRIEFLY_AFAR,
        }
    }

    fn envelope(&self, to: usize, question: Question) -> Envelope {
        Envelope {
            from: self.rank(),
            to,
            question,
        }
    }

    /// Asks a peer, and takes on its fault if it has one. Gives up at once on an abort.
    pub(crate) fn ask(
        &self,
        peer: usize,
        question: Question,
        patience: Duration,
    ) -> Result<Reply, Fault> {
        self.ask_at(self.0.address_of(peer), peer, question, patience)
    }

    pub(crate) fn ask_at(
        &self,
        address: Address,
        peer: usize,
        question: Question,
        patience: Duration,
    ) -> Result<Reply, Fault> {
        let asked = Instant::now();
        match ask(&self.0.id, address, &self.envelope(peer, question), || {
            self.fault().is_none() && asked.elapsed() < patience
        })? {
            Reply::Answered(Answer::Failed(fault), _) => {
                Err(self.0.fault.get_or_init(|| fault).clone())
            }
            reply => self.fault().cloned().map_or(Ok(reply), Err),
        }
    }
}
