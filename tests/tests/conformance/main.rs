//! Every operation gives exactly the right bits, through the public API.

mod algorithms;
mod arithmetic;
mod exchanges;
mod extensions;
mod gallery;
mod groups;
mod invariant;
mod processes;
mod properties;
mod repeats;
mod shared;
mod sizes;
mod specialised;
mod stages;
mod summation;
mod support;
mod verdicts;
