//! One rank's stream and buffers, which all contenders use.

use std::sync::Arc;

use anyhow::{Result, bail};
use roundel::cuda::cudarc::driver::{CudaContext, CudaSlice, CudaStream};

pub struct Rank {
    pub input: CudaSlice<f32>,
    pub output: CudaSlice<f32>,
    pub stream: Arc<CudaStream>,
}

/// What an input holds, before its rank's factor. Sums of these are exact, and never zero.
fn pattern(index: usize) -> f32 {
    (1 + index % 251) as f32
}

impl Rank {
    /// Its input is the pattern times `rank + 1`.
    pub fn new(context: &Arc<CudaContext>, rank: usize, count: usize) -> Result<Self> {
        let stream = context.new_stream()?;
        let values = Vec::from_iter((0..count).map(|index| pattern(index) * (rank + 1) as f32));
        let (input, output) = (stream.clone_htod(&values)?, stream.alloc_zeros(count)?);
        stream.synchronize()?;
        Ok(Self {
            input,
            output,
            stream,
        })
    }

    pub fn clear(&mut self, count: usize) -> Result<()> {
        Ok((self.stream).memset_zeros(&mut self.output.slice_mut(..count))?)
    }

    pub fn copy(&mut self, count: usize) -> Result<()> {
        let (input, mut output) = (self.input.slice(..count), self.output.slice_mut(..count));
        Ok(self.stream.memcpy_dtod(&input, &mut output)?)
    }

    /// Fails unless the output starts with the pattern times `factor`.
    pub fn check(&self, count: usize, factor: usize) -> Result<()> {
        let output = self.stream.clone_dtoh(&self.output.slice(..count))?;
        self.stream.synchronize()?;
        for (index, found) in output.into_iter().enumerate() {
            let expected = pattern(index) * factor as f32;
            if found != expected {
                bail!("element {index} is {found}, not {expected}");
            }
        }
        Ok(())
    }
}
