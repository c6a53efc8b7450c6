//! Every operation gives exactly the right bits, through the public API.

mod algorithms;
mod arithmetic;
mod exchanges;
mod groups;
mod processes;
mod properties;
mod sizes;
mod summation;
mod support;
mod verdicts;
