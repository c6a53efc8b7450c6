//! `ncclConfig_t`, and the settings that come of it.

use std::ffi::{CStr, c_char, c_int, c_void};

use roundel::Config;
use roundel_settings::{Variables, value};

use crate::status::{Result, invalid};

const MAGIC: u32 = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;

/// How each of NCCL's growing structs begins.
#[derive(Clone, Copy)]
#[repr(C)]
struct Header {
    size: usize,
    magic: u32,
    version: u32,
}

const BLANK: Header = Header {
    size: 0,
    magic: 0,
    version: 0,
};

/// The fields that mean something here. The later ones tune what only NCCL has.
#[repr(C)]
pub(crate) struct CommConfig {
    header: Header,
    blocking: c_int,
    cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
}

/// `ncclCollConfig_t`.
#[repr(C)]
pub(crate) struct CallConfig {
    header: Header,
    extensions: *const c_void,
    hints: [c_int; 4],
    algorithms: *const c_char,
    forces_algorithms: c_int,
    policy: c_int,
    profiler_tag: u64,
    launch_event: *const c_void,
}

/// Overwrites the defaults with as much as the caller's struct has, and gives its version.
///
/// # Safety
///
/// `given` begins with a header and is as long as that says. `T` is its C layout, for which any bytes are valid.
unsafe fn overlay<T>(given: *const T, defaults: &mut T) -> Result<u32> {
    // SAFETY: the caller's promise.
    let header = unsafe { given.cast::<Header>().read() };
    if header.magic != MAGIC || header.size < size_of::<Header>() {
        return Err(invalid(
            "the config was not set up with its INITIALIZER macro",
        ));
    }
    // SAFETY: both are at least that long.
    unsafe {
        std::ptr::from_mut(defaults)
            .cast::<u8>()
            .copy_from(given.cast(), header.size.min(size_of::<T>()))
    };
    Ok(header.version)
}

/// Refuses a call's config if ignoring it would break a promise.
///
/// # Safety
///
/// `given` points to a valid config.
pub(crate) unsafe fn check_call_config(given: *const CallConfig) -> Result<()> {
    let none = std::ptr::null();
    let mut config = CallConfig {
        header: BLANK,
        extensions: none,
        hints: [UNSET; 4],
        algorithms: none.cast(),
        forces_algorithms: 1,
        policy: UNSET,
        profiler_tag: 0,
        launch_event: none,
    };
    // SAFETY: the caller's promise, which covers the string.
    let selects = unsafe {
        overlay(given, &mut config)?;
        config.algorithms.as_ref().is_some_and(|&first| first != 0)
    };
    let field = match config {
        _ if selects && config.forces_algorithms != 0 => "algSelection",
        _ if !config.launch_event.is_null() => "launchCompletionEvent",
        _ => return Ok(()),
    };
    Err(invalid(format!(
        "Roundel does not implement the config's {field}"
    )))
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub config: Config,
    pub is_blocking: bool,
}

impl Settings {
    /// # Safety
    ///
    /// `given` is null or valid.
    pub(crate) unsafe fn read(given: *const CommConfig) -> Result<Self> {
        let unset = || CommConfig {
            header: BLANK,
            blocking: UNSET,
            cluster_size: UNSET,
            min_ctas: UNSET,
            max_ctas: UNSET,
            net_name: std::ptr::null(),
        };
        let mut fields = unset();
        // Before 2.17, what followed `blocking` was padding.
        // SAFETY: the caller's promise.
        if !given.is_null() && unsafe { overlay(given, &mut fields) }? < 21700 {
            fields = CommConfig {
                blocking: fields.blocking,
                ..unset()
            };
        }
        let is_blocking = match fields.blocking {
            UNSET | 1 => true,
            0 => false,
            other => {
                return Err(invalid(format!(
                    "the config's blocking is {other}, but must be 0 or 1"
                )));
            }
        };
        let forced = Variables::REAL
            .parse_noting("ROUNDEL_COMM_BLOCKING", value::switch, |_, warning| {
                warning
                    .iter()
                    .for_each(|warning| tracing::warn!("{warning}"));
            })
            .map_err(invalid)?;
        let config = crate::roundel_nccl_algorithms()
            .into_iter()
            .fold(Config::new(), Config::prefer);
        let mut config = fields.bound_channels(config)?;
        if !fields.net_name.is_null() {
            // SAFETY: the caller's promise.
            let name = unsafe { CStr::from_ptr(fields.net_name) }.to_string_lossy();
            let is_socket = value::choice(&name, &[("Socket", true), ("IB", false)]);
            if is_socket
                .map_err(|why| invalid(format!("the config's netName is `{name}`, but {why}")))?
            {
                config = config.variable("ROUNDEL_IB_DISABLE", "1");
            }
        }
        Ok(Self {
            config,
            is_blocking: forced.unwrap_or(is_blocking),
        })
    }
}

impl CommConfig {
    /// As in NCCL, the stricter of a field and its variable applies.
    fn bound_channels(&self, mut config: Config) -> Result<Config> {
        let (least, most) = (self.min_ctas, self.max_ctas);
        if least != UNSET && most != UNSET && least > most {
            return Err(invalid(format!(
                "the config's minCTAs, {least}, is above its maxCTAs, {most}"
            )));
        }
        let stricter: [fn(c_int, c_int) -> c_int; 2] = [c_int::max, c_int::min];
        let fields = [
            ("minCTAs", least, "ROUNDEL_MIN_NCHANNELS"),
            ("maxCTAs", most, "ROUNDEL_MAX_NCHANNELS"),
        ];
        for ((field, count, variable), stricter) in fields.into_iter().zip(stricter) {
            if count == UNSET {
                continue;
            }
            if count < 1 {
                return Err(invalid(format!(
                    "the config's {field} is {count}, but must be at least 1"
                )));
            }
            let set = Variables::REAL.parse(variable, |text| value::number(text, 0..=c_int::MAX));
            let count = set
                .map_err(invalid)?
                .map_or(count, |set| stricter(set, count));
            config = config.variable(variable, &count.to_string());
        }
        Ok(config)
    }
}
