//! A new communicator's keywords.

use std::collections::BTreeMap;
use std::time::Duration;

use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDelta, PyDict};
use roundel::{Config, Launcher, Protocol, Summation, Transport};
use roundel_foreign::{Place, gpu, log};

use crate::error::{invalid, raise};
use crate::names::find;

const OPTIONS: &str =
    "timeout, summation, transport, direct, buffer_sizes, max_blocks, reducers, nvls, variables";

/// Names the keyword in an error that is not Roundel's own.
pub fn of_keyword(python: Python<'_>, name: &str, error: PyErr) -> PyErr {
    match error.is_instance_of::<crate::error::Error>(python) {
        true => error,
        false => invalid(format!("`{name}` is wrong: {error}")),
    }
}

/// Gives `take` each keyword that is not `None`. It returns false for one that is not among the [`OPTIONS`].
fn each_keyword<'py>(
    keywords: Option<&Bound<'py, PyDict>>,
    mut take: impl FnMut(&str, &Bound<'py, PyAny>) -> PyResult<bool>,
) -> PyResult<()> {
    for (name, value) in keywords.into_iter().flatten() {
        let name: &str = name.extract()?;
        let is_known = match value.is_none() {
            true => OPTIONS.split(", ").any(|known| known == name),
            false => take(name, &value).map_err(|error| of_keyword(value.py(), name, error))?,
        };
        if !is_known {
            let message = format!("there is no option `{name}`; choose from {OPTIONS}");
            return Err(PyTypeError::new_err(message));
        }
    }
    Ok(())
}

/// A rank or a count, or a list of them. PyO3 would call a negative one an overflow.
pub fn natural<'py, T: FromPyObjectOwned<'py>>(given: &Bound<'py, PyAny>) -> PyResult<T> {
    given.extract::<T>().map_err(|error| {
        let error: PyErr = error.into();
        match error.is_instance_of::<PyOverflowError>(given.py()) {
            true => invalid(format!(
                "a rank or a count cannot be negative or so large as in `{given}`"
            )),
            false => error,
        }
    })
}

/// Seconds, or a `timedelta`.
pub fn duration(given: &Bound<'_, PyAny>) -> PyResult<Duration> {
    let seconds: f64 = match given.is_instance_of::<PyDelta>() {
        true => given.call_method0("total_seconds")?.extract()?,
        false => given.extract()?,
    };
    match seconds > 0.0 {
        true => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        false => Err(invalid(format!(
            "a timeout is a positive number of seconds, not {seconds}"
        ))),
    }
}

pub fn summation(given: &Bound<'_, PyAny>) -> PyResult<Summation> {
    find(
        "summation",
        given.extract()?,
        Summation::ALL,
        Summation::name,
    )
}

pub fn protocol(name: &str) -> PyResult<Protocol> {
    find("protocol", name, Protocol::ALL, Protocol::name)
}

pub fn config(options: Option<&Bound<'_, PyDict>>) -> PyResult<Config> {
    log::start();
    let mut config = Config::new();
    each_keyword(options, |name, value| {
        let so_far = std::mem::take(&mut config);
        config = match name {
            "timeout" => so_far.timeout(duration(value)?),
            "summation" => so_far.summation(summation(value)?),
            "transport" => {
                let name = value.extract()?;
                so_far.transport(find("transport", name, Transport::ALL, Transport::name)?)
            }
            "direct" => so_far.direct(value.extract()?),
            "buffer_sizes" => (value.extract::<BTreeMap<String, usize>>()?.iter()).try_fold(
                so_far,
                |config, (name, &bytes)| {
                    protocol(name).map(|protocol| config.buffer_size(protocol, bytes))
                },
            )?,
            "max_blocks" => so_far.max_blocks(value.extract()?),
            "reducers" => so_far.reducers(value.extract::<Vec<String>>()?),
            "nvls" => so_far.nvls(value.extract()?),
            "variables" => (value.extract::<BTreeMap<String, String>>()?.iter())
                .fold(so_far, |config, (name, text)| config.variable(name, text)),
            _ => return Ok(false),
        };
        Ok(true)
    })?;
    Ok(config)
}

/// `cpu`, `cuda:N`, or `cuda` for the GPU that `usual` gives. PyTorch's devices print so.
pub fn place(
    device: Option<&Bound<'_, PyAny>>,
    usual: fn() -> roundel::Result<usize>,
) -> PyResult<Place> {
    let Some(device) = device else {
        return Ok(Place::Host);
    };
    let name = device.str()?.to_str()?.trim().to_ascii_lowercase();
    match (&*name, name.strip_prefix("cuda:").map(str::parse)) {
        ("cpu", _) => Ok(Place::Host),
        ("cuda", _) => usual().map(Place::Gpu).map_err(raise),
        (_, Some(Ok(ordinal))) => Ok(Place::Gpu(ordinal)),
        _ => Err(invalid(format!(
            "a device is `cpu`, `cuda` or `cuda:N`, not `{device}`"
        ))),
    }
}

pub fn place_name(place: Place) -> String {
    match place {
        Place::Host => "cpu".into(),
        Place::Gpu(ordinal) => format!("cuda:{ordinal}"),
    }
}

pub fn gpu_of_local_rank() -> roundel::Result<usize> {
    match Launcher::detect()? {
        Some(launcher) => Ok(launcher.local_rank() % roundel::cuda::device_count()?),
        None => gpu::current(),
    }
}
