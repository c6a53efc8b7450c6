//! What the environment asks of a build.

use std::env;
use std::path::PathBuf;

use nvptx_builder::Target;
use roundel_settings::{Variables, value};

use super::Error;

const TARGETS: &str = "ROUNDEL_PTX_TARGETS";
const REQUIRE_PTX: &str = "ROUNDEL_REQUIRE_PTX";
const CACHE_DIR: &str = "ROUNDEL_CACHE_DIR";
const XDG_CACHE_HOME: &str = "XDG_CACHE_HOME";

/// The variables whose change must rerun the build.
pub(super) const VARIABLES: [&str; 4] = [TARGETS, REQUIRE_PTX, CACHE_DIR, XDG_CACHE_HOME];

const DEFAULT_TARGETS: [&str; 3] = ["sm_75", "sm_80", "sm_90"];

pub(super) struct Settings {
    /// Oldest first, without repeats. Empty if the user wants no PTX.
    pub targets: Vec<Target>,
    pub require_ptx: bool,
    pub package: String,
    pub package_dir: PathBuf,
    pub out_dir: PathBuf,
}

/// The targets, and whether they are required.
pub(super) fn targets_and_requirement() -> Result<(Vec<Target>, bool), Error> {
    let targets = parse_targets(&text(TARGETS))?;
    let require_ptx = require_ptx(Variables::REAL)?;
    if require_ptx && targets.is_empty() {
        return Err(Error::Setting(format!(
            "{REQUIRE_PTX} is set, but {TARGETS} is `none`"
        )));
    }
    Ok((targets, require_ptx))
}

impl Settings {
    pub(super) fn from_env() -> Result<Self, Error> {
        let (targets, require_ptx) = targets_and_requirement()?;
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
    let tidy = |dir: PathBuf| {
        dir.to_str()
            .map_or(dir.clone(), |text| value::tidy(text).into())
    };
    match path(CACHE_DIR)
        .map(tidy)
        .filter(|dir| !dir.as_os_str().is_empty())
    {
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
    require_ptx(Variables::REAL).unwrap_or(true)
}

fn path(variable: &str) -> Option<PathBuf> {
    env::var_os(variable)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

fn text(variable: &str) -> String {
    Variables::REAL.text(variable).unwrap_or_default()
}

fn parse_targets(list: &str) -> Result<Vec<Target>, Error> {
    let names: Vec<_> = (list.split([',', ';']).map(value::tidy))
        .flat_map(str::split_whitespace)
        .collect();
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

fn require_ptx(variables: Variables<'_>) -> Result<bool, Error> {
    let switch = variables.parse(REQUIRE_PTX, value::switch);
    Ok(switch.map_err(Error::Setting)?.unwrap_or(false))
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
            targets(" SM_100 ; sm_80 sm_90A,'sm_80',\r"),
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
        let required = |typed: &str| require_ptx(Variables(&|_| Some(typed.into())));
        assert!(required("\"Yes\"\r").unwrap() && !required("off").unwrap());
        let message = required("maybe").unwrap_err().to_string();
        assert!(message.starts_with("ROUNDEL_REQUIRE_PTX is `maybe`, but must be one of"));
    }

    #[test]
    fn fuzz_target_lists() {
        fuzz::text(
            500,
            &["sm_75,sm_90", "SM_100f sm_90a; sm_80", "none"],
            |list| match parse_targets(list) {
                Ok(found) if found.is_empty() => assert!(list.to_lowercase().contains("none")),
                Ok(found) => {
                    assert!(found.is_sorted_by(|a, b| a < b));
                    assert_eq!(parse_targets(&targets(list).join(",")).unwrap(), found);
                }
                Err(error) => assert!(error.to_string().starts_with(TARGETS)),
            },
        );
    }
}
