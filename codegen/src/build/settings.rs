//! What the environment asks of a build.

use std::env;
use std::path::PathBuf;

use nvptx_builder::Target;

use super::Error;

const TARGETS: &str = "ROUNDEL_PTX_TARGETS";
const REQUIRE_PTX: &str = "ROUNDEL_REQUIRE_PTX";
const CACHE_DIR: &str = "ROUNDEL_CACHE_DIR";
const XDG_CACHE_HOME: &str = "XDG_CACHE_HOME";

/// The variables whose change must rerun the build.
pub(super) const VARIABLES: [&str; 4] = [TARGETS, REQUIRE_PTX, CACHE_DIR, XDG_CACHE_HOME];

const DEFAULT_TARGETS: [&str; 2] = ["sm_75", "sm_90"];

pub(super) struct Settings {
    /// Oldest first, without repeats. Empty if the user wants no PTX.
    pub targets: Vec<Target>,
    pub require_ptx: bool,
    pub package: String,
    pub package_dir: PathBuf,
    pub out_dir: PathBuf,
}

impl Settings {
    pub fn from_env() -> Result<Self, Error> {
        let targets = parse_targets(&text(TARGETS))?;
        let require_ptx = parse_switch(REQUIRE_PTX, &text(REQUIRE_PTX))?;
        if require_ptx && targets.is_empty() {
            return Err(Error::Setting(format!(
                "{REQUIRE_PTX} is set, but {TARGETS} is `none`"
            )));
        }
        let from_cargo = |name| {
            path(name).ok_or_else(|| {
                Error::Setting(format!("{name} is not set; call `build` from a build.rs"))
            })
        };
        Ok(Self {
            targets,
            require_ptx,
            package: text("CARGO_PKG_NAME"),
            package_dir: from_cargo("CARGO_MANIFEST_DIR")?,
            out_dir: from_cargo("OUT_DIR")?,
        })
    }
}

/// The folder that holds the user's cached PTX and tools, unless the user has no home.
pub fn cache_dir() -> Result<Option<PathBuf>, Error> {
    match path(CACHE_DIR) {
        // Cargo runs each build script in its own package, so a relative path would name many folders.
        Some(dir) if dir.is_relative() => Err(Error::Setting(format!(
            "{CACHE_DIR} must be an absolute path, not `{}`",
            dir.display()
        ))),
        Some(dir) => Ok(Some(dir)),
        None => Ok(path(XDG_CACHE_HOME)
            .filter(|dir| dir.is_absolute())
            .or_else(|| Some(env::home_dir()?.join(".cache")))
            .map(|dir| dir.join("roundel"))),
    }
}

/// Whether a missing tool must fail the build.
pub fn ptx_is_required() -> bool {
    parse_switch(REQUIRE_PTX, &text(REQUIRE_PTX)).unwrap_or(true)
}

fn path(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

fn text(variable: &str) -> String {
    env::var_os(variable)
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

fn parse_targets(list: &str) -> Result<Vec<Target>, Error> {
    let names: Vec<_> = list.split(',').flat_map(str::split_whitespace).collect();
    let names = match names[..] {
        [] => &DEFAULT_TARGETS[..],
        [name] if name.eq_ignore_ascii_case("none") => &[],
        _ => &names,
    };
    let mut targets = names
        .iter()
        .map(|name| name.parse())
        .collect::<Result<Vec<Target>, _>>()
        .map_err(|error| Error::Setting(format!("{TARGETS}: {error}, or `none` alone")))?;
    targets.sort();
    targets.dedup();
    Ok(targets)
}

fn parse_switch(variable: &str, value: &str) -> Result<bool, Error> {
    match value.trim().to_ascii_lowercase().as_str() {
        "" | "0" | "false" => Ok(false),
        "1" | "true" => Ok(true),
        _ => Err(Error::Setting(format!(
            "{variable} must be 0 or 1, not `{value}`"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn targets(list: &str) -> Vec<String> {
        parse_targets(list)
            .unwrap()
            .iter()
            .map(Target::to_string)
            .collect()
    }

    #[test]
    fn target_lists_are_forgiving() {
        assert_eq!(targets(" "), DEFAULT_TARGETS);
        assert_eq!(
            targets(" SM_100 , sm_80 sm_90A,sm_80,"),
            ["sm_80", "sm_90a", "sm_100"]
        );
        assert!(targets(" None ").is_empty());
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        for (list, culprit) in [("sm_75,sm_52", "`sm_52`"), ("none,sm_90", "`none`")] {
            let message = parse_targets(list).unwrap_err().to_string();
            assert!(
                message.starts_with(&format!("{TARGETS}: unknown PTX target {culprit}")),
                "{message}"
            );
        }
        let message = parse_switch(REQUIRE_PTX, "maybe").unwrap_err().to_string();
        assert_eq!(message, "ROUNDEL_REQUIRE_PTX must be 0 or 1, not `maybe`");
    }
}
