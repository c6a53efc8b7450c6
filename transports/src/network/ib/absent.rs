//! What stands for the transport in a build without it.

use std::io;

use super::{Port, Terms};
use crate::network::relay::{Relay, Staging};
use crate::options::Options;

#[derive(Debug)]
pub(crate) enum Verbs {}

#[derive(Debug)]
pub(crate) enum Prepared {}

impl Verbs {
    pub fn open(_: &Options) -> Result<Self, String> {
        Err("this build lacks the `ib` feature".into())
    }

    pub fn ports(&self) -> Vec<Port> {
        match *self {}
    }

    pub fn prepare(&self, _: Staging, _: Terms) -> io::Result<Prepared> {
        match *self {}
    }
}

impl Prepared {
    pub fn greeting(&self) -> Vec<u8> {
        match *self {}
    }

    pub fn connect(self, _: &[u8]) -> io::Result<Box<dyn Relay>> {
        match self {}
    }
}
