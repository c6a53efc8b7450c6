//! The interpreter against the PTX manual.

mod clock;
mod faults;
mod instructions;
mod litmus;
mod multimem;
mod rig;
mod rust;
mod threads;
