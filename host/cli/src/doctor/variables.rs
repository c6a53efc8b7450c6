//! The `ROUNDEL_` variables, and a launcher's.

use roundel::tune::Tuning;
use roundel::{Launcher, Plugin};
use roundel_settings::{
    NcclFiles, Scope, Unknown, VARIABLES, Variable, Variables, unheeded, value,
};
use roundel_transports::{Fault, Hardware, Options};

use super::finding::{Finding, Verdict};

/// What the valid variables ask for, so that a bad one hides no other finding.
pub(super) fn valid_options() -> Result<Options, Fault> {
    Options::read(|name| Variables::REAL.0(name).filter(|_| read_alone(name).is_ok()))
}

fn read_alone(name: &str) -> Result<Options, Fault> {
    Options::read(|asked| Variables::REAL.0(asked).filter(|_| asked == name))
}

pub(super) fn check() -> Vec<Finding> {
    let mut findings = Vec::new();
    // The build's are judged with the toolchain.
    for &Variable { name, scope, .. } in VARIABLES {
        if matches!(
            scope,
            Scope::Communicator | Scope::Process | Scope::Launcher
        ) && let Some((name, text)) = Variables::REAL.find(name)
        {
            let cure = match NcclFiles::real().source(name) {
                Some(file) => format!("correct it in {}", file.display()),
                None => format!("correct it, or `unset {name}`"),
            };
            findings.push(match validate(name) {
                Ok(Some(warning)) => Finding::new(Verdict::Warning, warning, cure),
                Ok(None) if name.ends_with("_SECRET") => Finding::ok(format!("{name} is set")),
                Ok(None) => Finding::ok(match NcclFiles::real().source(name) {
                    Some(file) => format!("{name} is `{text}`, in {}", file.display()),
                    None => format!("{name} is `{text}`"),
                }),
                Err(why) => Finding::new(Verdict::Failed, why, cure),
            });
        }
    }
    findings.extend(Unknown::in_environment().iter().map(|unknown| {
        let cure = format!("rename it to {}, or unset it", unknown.nearest);
        Finding::new(Verdict::Warning, unknown, cure)
    }));
    let unusable = |why| Finding::new(Verdict::Warning, why, "correct the file, or NCCL_CONF_FILE");
    findings.extend(NcclFiles::real().warnings.iter().map(unusable));
    let cure =
        "see that `roundel topo` shows the links that you expect, and unset it to silence this";
    findings.extend(unheeded().map(|why| Finding::new(Verdict::Warning, why, cure)));
    if findings.is_empty() {
        findings.push(Finding::ok("none is set for jobs"));
    }
    findings.extend(
        Launcher::detect()
            .transpose()
            .map(|launcher| match launcher {
                Ok(launcher) => Finding::ok(format!(
                    "{} started this process as rank {} of {}",
                    launcher.name(),
                    launcher.rank(),
                    launcher.ranks()
                )),
                Err(why) => Finding::new(
                    Verdict::Failed,
                    why,
                    "pass on all of the launcher's variables, or unset them all",
                ),
            }),
    );
    findings
}

/// Gives a warning, if the value is not taken as it stands.
fn validate(name: &str) -> Result<Option<String>, String> {
    if name == "ROUNDEL_ROOT" {
        return Variables::REAL
            .parse(name, value::host_and_port)
            .map(|_| None);
    }
    if name == "ROUNDEL_PLUGINS" {
        return Plugin::from_environment()
            .map(|_| None)
            .map_err(|error| error.to_string());
    }
    let options = read_alone(name).map_err(|fault| fault.message)?;
    if options.topology.is_some() {
        Hardware::find(options.topology.as_deref()).map_err(|fault| fault.message)?;
    }
    if let Some(path) = options.tuning.filter(|text| value::switch(text).is_err()) {
        Tuning::read(path.as_ref()).map_err(|error| error.to_string())?;
    }
    Ok(options.warnings.into_iter().next())
}
