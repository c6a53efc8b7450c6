//! A safetensors file, mapped into memory.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use memmap2::Mmap;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors};

pub struct Model {
    bytes: Mmap,
    header_len: usize,
    metadata: Metadata,
}

pub struct Tensor<'a> {
    pub name: String,
    pub dtype: Dtype,
    /// Not always aligned for the type.
    pub bytes: &'a [u8],
}

impl Model {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display();
        let bytes = map(path).with_context(|| format!("cannot read {name}"))?;
        let (json_len, metadata) = SafeTensors::read_metadata(&bytes)
            .map_err(|error| anyhow!("{name} is truncated, or not a safetensors file: {error}"))?;
        Ok(Self {
            bytes,
            header_len: size_of::<u64>() + json_len,
            metadata,
        })
    }

    /// Everything before the first tensor.
    pub fn header(&self) -> &[u8] {
        &self.bytes[..self.header_len]
    }

    /// In the order of the file, which they fill from the header on. All ranks see the same order.
    pub fn tensors(&self) -> Vec<Tensor<'_>> {
        let mut entries = Vec::from_iter(self.metadata.tensors());
        // Empty tensors can share their offsets.
        entries.sort_by_cached_key(|(name, info)| (info.data_offsets, name.clone()));
        let data = &self.bytes[self.header_len..];
        let tensors = entries.into_iter().map(|(name, info)| Tensor {
            name,
            dtype: info.dtype,
            bytes: &data[info.data_offsets.0..info.data_offsets.1],
        });
        tensors.collect()
    }
}

fn map(path: &Path) -> Result<Mmap> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    // SAFETY: sound unless another program changes the file meanwhile. This one never writes to it: even an
    // output of the same name is a new file.
    Ok(unsafe { Mmap::map(&File::open(path)?)? })
}
