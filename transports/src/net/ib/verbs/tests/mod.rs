//! The relays on real verbs, with both ends in one process. `scripts/check-verbs` runs these in its guest,
//! one at a time, as they count what the whole machine holds and sends.

mod failures;
mod harness;
mod layout;
mod set_up;
mod traffic;
