//! The CUDA backend and the shipped PTX, on the emulated GPU.

mod arithmetic;
mod bits;
mod conformance;
mod connecting;
mod exchanges;
mod faults;
mod gallery;
mod graphs;
mod holds;
mod launches;
mod links;
mod mutations;
mod pools;
mod processes;
mod registered;
mod rings;
mod short;
mod specialised;
mod split;
mod stages;
mod streams;
mod support;
mod switch;
mod traffic;
