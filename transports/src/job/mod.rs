//! What a rank knows of its job: who the ranks are, how each pair is linked, and which calls it has made.

pub(crate) mod history;
pub(crate) mod member;
pub(crate) mod members;
pub(crate) mod rails;
mod reasons;
pub(crate) mod roster;
