//! The examples in the language's manual.

use crate::definitions;

#[test]
fn every_example_parses_and_checks() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/language.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let examples: Vec<&str> = manual
        .split("```")
        .filter_map(|part| part.strip_prefix("rust"))
        .collect();
    assert!(!examples.is_empty());
    for example in examples {
        let found = definitions(example);
        assert_eq!(found.len(), 1, "{example}");
        found[0].check().unwrap();
    }
}
