//! A plugin's reduction, whose code for the CPU is a shared library.
//!
//! That exports `roundel_fold`, a [`LoadedFold`], and `ROUNDEL_ELEMENT`: two `i32`s, with the size of its elements and
//! NCCL's number for their type, or -1 for a struct.

use std::error::Error;
use std::fs::File;
use std::io::Write;
use std::os::fd::IntoRawFd;
use std::sync::OnceLock;

use libloading::Library;
use roundel_device::arch::cpu::reduce::LoadedFold;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::call::custom::Combiner;
use crate::{DataType, Ptx};

pub(super) struct Reduction {
    pub name: &'static str,
    hash: u64,
    ptx: Ptx,
    compressed: Vec<u8>,
    /// It is opened on first use, so that the plugin's collectives run on any processor.
    opened: OnceLock<Result<(Combiner, [i32; 2]), String>>,
}

impl Reduction {
    /// # Safety
    ///
    /// `roundel build` made the library and the PTX of one function.
    pub(super) unsafe fn new(name: String, hash: u64, ptx: Ptx, compressed: Vec<u8>) -> Self {
        Self {
            name: name.leak(),
            hash,
            ptx,
            compressed,
            opened: OnceLock::new(),
        }
    }

    /// Its loops, if it combines elements of this type, or structs of its size.
    pub(super) fn combiner(&self, data_type: DataType) -> Result<&Combiner, String> {
        let open = || {
            self.open()
                .map_err(|error| format!("cannot be loaded: {error}"))
        };
        let (combiner, [size, number]) = self.opened.get_or_init(open).as_ref()?;
        match DataType::ALL.iter().find(|&&known| known as i32 == *number) {
            Some(&own) if own != data_type => {
                Err(format!("combines {}, not {}", own.name(), data_type.name()))
            }
            None if *size as usize != data_type.size() => Err(format!(
                "combines structs of {size} bytes, not {}",
                data_type.size()
            )),
            _ => Ok(combiner),
        }
    }

    fn open(&self) -> Result<(Combiner, [i32; 2]), Box<dyn Error>> {
        let image = miniz_oxide::inflate::decompress_to_vec_zlib(&self.compressed)
            .map_err(|error| error.to_string())?;
        let mut file = File::from(memfd_create("roundel-plugin", MemfdFlags::CLOEXEC)?);
        file.write_all(&image)?;
        // SAFETY: promised to `new`. The loader knows the library by its path, so the descriptor is never closed.
        unsafe {
            let library = Library::new(format!("/proc/self/fd/{}", file.into_raw_fd()))
                .map_err(with_cause)?;
            let library = Box::leak(Box::new(library));
            let fold = *library.get::<LoadedFold>("roundel_fold")?;
            let element = **library.get::<*const [i32; 2]>("ROUNDEL_ELEMENT")?;
            Ok((
                Combiner::loaded(self.name, self.hash, self.ptx, fold, element[0] as usize),
                element,
            ))
        }
    }
}

fn with_cause(error: libloading::Error) -> String {
    error
        .source()
        .map_or_else(|| error.to_string(), ToString::to_string)
}
