//! The short cut between a rank's buffers and a stream of bytes, which spares long payloads their copy through a slot.
//!
//! It applies under Simple. Nothing keeps a buffer's address between calls, so a failed call needs no clean-up.

use std::fmt::Debug;

/// A connection's relay over a stream, which the rank's own thread drives.
pub trait Stream: Debug + Send {
    /// Sends the one step that is published, whose slot lacks its payload. What the stream does not take at once
    /// is copied there.
    fn send(&self, payload: &[u8]);

    /// Reads on in the next step, and no further. Its payload may go to `landing`, which must then be offered
    /// until the step has arrived.
    fn receive(&self, landing: Option<&mut [u8]>);
}
