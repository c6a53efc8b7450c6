//! Makes the manual's tables of variables. `INSTA_UPDATE=always` writes them.

use std::{env, fs};

use roundel_settings::{Scope, VARIABLES, Variable};

fn table(scope: Scope) -> String {
    let rows = Vec::from_iter(VARIABLES.iter().filter(|row| row.scope == scope));
    let cells = |row: &Variable| {
        let twin = row.twin.map(|twin| format!("`{twin}`")).unwrap_or_default();
        [
            format!("`{}`", row.name),
            twin,
            row.default.into(),
            row.meaning.into(),
        ]
    };
    let is_used = |column: &usize| rows.iter().any(|row| !cells(row)[*column].is_empty());
    let columns = Vec::from_iter((0..4).filter(is_used));
    let line = |cells: [String; 4]| {
        let shown = Vec::from_iter(columns.iter().map(|&column| &*cells[column]));
        format!("| {} |\n", shown.join(" | "))
    };
    let head = [
        ["Variable", "NCCL's name", "Default", "Meaning"],
        ["---"; 4],
    ];
    let head = head.map(|words| words.map(String::from));
    (head
        .into_iter()
        .chain(rows.iter().map(|row| cells(row)))
        .map(line))
    .collect()
}

#[test]
fn the_manual_shows_the_table() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
    let found = fs::read_to_string(path).unwrap();
    let mut made = found.clone();
    for (heading, scope) in [
        ("Communicators", Scope::Communicator),
        ("Plugins", Scope::Process),
        ("The C library and PyTorch", Scope::FrontEnd),
        ("Launchers", Scope::Launcher),
        ("Builds", Scope::Build),
        ("Tests", Scope::Tests),
        ("Set by build scripts", Scope::Internal),
    ] {
        let section = made.find(&format!("\n## {heading}\n")).unwrap();
        let start = section + made[section..].find("\n|").unwrap() + 1;
        let end = (made[start..].find("\n\n")).map_or(made.len(), |len| start + len + 1);
        made.replace_range(start..end, &table(scope));
    }
    if env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        return fs::write(path, made).unwrap();
    }
    assert_eq!(found, made, "run this with INSTA_UPDATE=always");
}
