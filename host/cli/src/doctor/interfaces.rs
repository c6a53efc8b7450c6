//! The interface that a job across machines would use.

use roundel_transports::{Hardware, InterfaceChoice, Options};

use super::finding::{Finding, Verdict};

pub(super) fn check(options: &Options) -> Vec<Finding> {
    let is_asked = options.interfaces.is_some() || options.family.is_some();
    let cure = "bring up an interface that reaches the other machines, and name it in ROUNDEL_SOCKET_IFNAME";
    let InterfaceChoice {
        chosen,
        passed_over,
        for_streams,
    } = match InterfaceChoice::new(
        options,
        &Hardware::find(options.topology.as_deref()).unwrap_or_default(),
    ) {
        Ok(choice) => choice,
        Err(why) if is_asked => {
            let [name, family] =
                ["ROUNDEL_SOCKET_IFNAME", "ROUNDEL_SOCKET_FAMILY"].map(|own| options.name(own));
            let cure = format!("name one of those, or unset {name} and {family}");
            return vec![Finding::new(Verdict::Failed, why, cure)];
        }
        // A job on one machine needs none.
        Err(why) => return vec![Finding::new(Verdict::Warning, why, cure)],
    };
    let (verdict, mut fact) = match chosen.drawback() {
        None => (Verdict::Ok, format!("a job would listen on {chosen}")),
        Some(kind) => (
            Verdict::Warning,
            format!(
                "a job would listen on {chosen}, which is {kind} and may not reach other machines"
            ),
        ),
    };
    for each in &for_streams {
        fact += &format!("\nstreams would take turns on {each}");
    }
    for (other, reason) in passed_over
        .iter()
        .filter(|(other, _)| !for_streams.contains(other))
    {
        fact += &format!("\nnot {other}: {reason}");
    }
    vec![Finding::new(verdict, fact, cure)]
}
