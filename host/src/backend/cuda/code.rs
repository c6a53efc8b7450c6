//! What a module is made of, and its text for a GPU.

use std::ffi::CString;
use std::fmt;

use roundel_device::element::Arithmetic;
use roundel_device::entry::{Entry, Specialisation};
use roundel_transports::Fault;

use super::driver::{OLDEST_WITH_MULTICAST, driver_version};
use super::jit::newest_target;
use super::ptx_linker;
use crate::call::Operation;
use crate::call::custom::Custom;
use crate::call::element::Reduction;
use crate::call::stage::Stages;
use crate::plan::Key;
use crate::{
    Algorithm, Call, Codec, Collective, DataType, Epilogue, Error, ErrorKind, Op, Protocol, Ptx,
};

/// An algorithm's kernels, and the user's code that is linked into them.
#[derive(Clone, Copy)]
pub(super) struct Code {
    pub algorithm: Algorithm,
    custom: Option<Custom>,
    stages: Stages,
    /// With any such code, the only kernels that are kept.
    only: Option<Specialisation>,
}

/// The kernels that serve a request.
pub(super) fn specialisation_of(key: &Key) -> Specialisation {
    specialisation(key.collective, &key.arithmetic(1), &key.stages)
}

fn specialisation(
    collective: Collective,
    arithmetic: &Arithmetic,
    stages: &Stages,
) -> Specialisation {
    if !collective.reduces() {
        Specialisation::Bytes
    } else if stages.codec.is_some() {
        Specialisation::Any
    } else {
        Specialisation::of(arithmetic)
    }
}

impl Code {
    pub(super) fn of(algorithm: Algorithm, key: &Key) -> Self {
        let epilogue = key.stages.epilogue.filter(|_| key.fuses_epilogue());
        let is_linked = key.custom.is_some() || epilogue.is_some() || key.stages.codec.is_some();
        Self {
            algorithm,
            custom: key.custom,
            stages: Stages {
                epilogue,
                ..key.stages
            },
            only: is_linked.then(|| specialisation_of(key)),
        }
    }

    pub(super) fn key(self) -> [u64; 5] {
        [
            self.algorithm.0.hash,
            self.custom.map_or(0, |custom| custom.0.hash),
            self.stages.epilogue.map_or(0, |epilogue| epilogue.hash),
            self.stages.codec.map_or(0, |codec| codec.hash),
            self.only.map_or(0, |only| 1 + only as u64),
        ]
    }

    /// Whether its module has this one of the algorithm's kernels.
    pub(super) fn keeps(self, entry: Entry) -> bool {
        self.only.is_none_or(|only| entry.specialisation == only)
            && (self.stages.codec.is_none() || entry.protocol == Some(Protocol::Simple))
    }

    /// Refuses stages that a GPU of this compute capability cannot run.
    pub(super) fn check_stages(self, capability: u32) -> Result<(), Fault> {
        if let Some(codec) = self.stages.codec {
            target(codec.ptx, format_args!("{codec:?}"), capability)?;
        }
        if let Some(epilogue) = self.stages.epilogue {
            target(epilogue.ptx, format_args!("{epilogue:?}"), capability)?;
        }
        Ok(())
    }

    /// The module for a GPU of this compute capability.
    pub(super) fn link(self, capability: u32) -> Result<CString, Fault> {
        let mut ptx = self.linked(capability)?;
        if driver_version() < Some(OLDEST_WITH_MULTICAST) {
            ptx = ptx_linker::without_switch(&ptx);
        }
        terminated(ptx)
    }

    fn linked(self, capability: u32) -> Result<String, Fault> {
        let text_of =
            |ptx, owner: &dyn fmt::Debug| text(ptx, format_args!("{owner:?}"), capability);
        let unlinkable =
            |why| Fault::new(ErrorKind::Internal, format!("cannot link {self}: {why}"));
        let mut ptx = text(self.algorithm.ptx(), self.algorithm, capability)?;
        if self.only.is_some() {
            ptx = ptx_linker::keep(&ptx, |name| {
                Entry::named(name).is_some_and(|entry| self.keeps(entry))
            });
        }
        if let Some(custom) = self.custom {
            ptx = ptx_linker::replace(&ptx, &text_of(custom.0.ptx, &custom)?, ptx_linker::FOLD)
                .map_err(unlinkable)?;
        }
        if let Some(codec) = self.stages.codec {
            ptx = ptx_linker::replace(&ptx, &text_of(codec.ptx, codec)?, ptx_linker::CODE)
                .map_err(unlinkable)?;
        }
        if let Some(epilogue) = self.stages.epilogue {
            ptx =
                ptx_linker::append(&ptx, &text_of(epilogue.ptx, epilogue)?).map_err(unlinkable)?;
        }
        Ok(ptx)
    }
}

impl Algorithm {
    /// The PTX that GPUs of a target load for its sums of a type with these stages, for a snapshot test or an assembler.
    pub fn snapshot_with(
        self,
        epilogue: Option<Epilogue>,
        codec: Option<Codec>,
        data_type: DataType,
        target: &str,
    ) -> crate::Result<String> {
        let missing = || {
            Error::invalid(format!(
                "{self} has no PTX for {target}: {}",
                self.ptx().cure()
            ))
        };
        let number = target
            .trim_matches(|letter: char| !letter.is_ascii_digit())
            .parse()
            .ok();
        let capability = number
            .filter(|_| self.ptx().targets().any(|built| built == target))
            .ok_or_else(missing)?;
        let mut call = Call::all_reduce::<u8>(&[], &mut [], Op::Sum);
        call.operation = Operation::Collective {
            collective: self.collective(),
            root: 0,
        };
        call.buffers.data_type = data_type;
        call = epilogue
            .into_iter()
            .fold(call, |call, epilogue| call.epilogue(epilogue, 1));
        let stages = codec.into_iter().fold(call, Call::codec).stages()?;
        let only = Some(specialisation(
            self.collective(),
            &Reduction::Sum.arithmetic(data_type, 1),
            &stages,
        ));
        let code = Code {
            stages,
            only,
            ..self.into()
        };
        code.linked(capability).map_err(Error::from_fault)
    }
}

impl From<Algorithm> for Code {
    fn from(algorithm: Algorithm) -> Self {
        Self {
            algorithm,
            custom: None,
            stages: Stages::default(),
            only: None,
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.algorithm.fmt(formatter)?;
        let linked: [Option<&dyn fmt::Debug>; 3] = [
            self.custom.as_ref().map(|custom| custom as _),
            self.stages.codec.map(|codec| codec as _),
            self.stages.epilogue.map(|epilogue| epilogue as _),
        ];
        (linked.into_iter().flatten()).try_for_each(|code| write!(formatter, " with {code:?}"))
    }
}

/// The newest target of something's PTX that a GPU runs, and its number.
pub(super) fn target(
    ptx: Ptx,
    owner: impl fmt::Display,
    capability: u32,
) -> Result<(u32, &'static str), Fault> {
    newest_target(ptx.targets(), capability).ok_or_else(|| {
        let message = format!("{owner} has no PTX for sm_{capability}: {}", ptx.cure());
        Fault::new(ErrorKind::InvalidArgument, message)
    })
}

/// Its module for that target.
pub(super) fn text(ptx: Ptx, owner: impl fmt::Display, capability: u32) -> Result<String, Fault> {
    ptx.text(target(ptx, owner, capability)?.1).map_err(damaged)
}

/// A module as the driver takes it.
pub(super) fn terminated(ptx: String) -> Result<CString, Fault> {
    CString::new(ptx).map_err(damaged)
}

fn damaged(error: impl ToString) -> Fault {
    Fault::new(ErrorKind::Internal, error.to_string())
}
