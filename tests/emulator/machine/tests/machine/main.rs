//! The interpreter against the PTX manual.

mod faults;
mod instructions;
mod litmus;
mod rig;
mod threads;
