//! `roundel explain --draw`.

use std::path::Path;

use crate::{Outcome, roundel};

const DASHED: &str = "stroke-dasharray=\"8 4\"";
const DOTTED: &str = "stroke-dasharray=\"2 2\"";

/// Runs in the tutorial's folder, and turns the switch on for the algorithms that need it.
fn explain(arguments: &str, file: &Path) -> Outcome {
    let mut command = roundel(&format!("explain {arguments} --draw"));
    let tutorial = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/tutorial");
    if arguments.contains("nvls") {
        command.env("ROUNDEL_NVLS", "1");
    }
    Outcome::of(command.arg(file).current_dir(tutorial))
}

fn draw(arguments: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    explain(arguments, file.path()).success();
    std::fs::read_to_string(file).unwrap()
}

fn elements<'a>(svg: &'a str, class: &str) -> Vec<&'a str> {
    let class = format!("class=\"{class}\"");
    svg.lines().filter(|line| line.contains(&class)).collect()
}

fn attribute<'a>(element: &'a str, name: &str) -> &'a str {
    let (_, rest) = element.split_once(&format!(" {name}=\"")).unwrap();
    rest.split_once('"').unwrap().0
}

/// Asserts that each arrow runs rightwards between two boxes of its own colour, and through none.
fn assert_arrows_join_boxes(svg: &str) {
    let boxes = Vec::from_iter(elements(svg, "step").into_iter().map(|step| {
        let [x, y, width, height] =
            ["x", "y", "width", "height"].map(|name| attribute(step, name).parse::<u32>().unwrap());
        (x..x + width, y..y + height, attribute(step, "stroke"))
    }));
    for arrow in elements(svg, "transfer") {
        let numbers = attribute(arrow, "points").split([' ', ',']);
        let numbers = Vec::from_iter(numbers.map(|number| number.parse::<u32>().unwrap()));
        let (corners, _) = numbers.as_chunks::<2>();
        let (head, tail) = (corners[0], corners[corners.len() - 1]);
        for [x, y] in [[head[0] + 10, head[1]], [tail[0] - 1, tail[1]]] {
            let end = (boxes.iter()).find(|(xs, ys, _)| xs.contains(&x) && ys.contains(&y));
            assert_eq!(
                end.map(|end| end.2),
                Some(attribute(arrow, "stroke")),
                "{arrow}"
            );
        }
        for &[[right, a], [left, b]] in corners.array_windows() {
            let crosses = boxes.iter().any(|(xs, ys, _)| {
                left < xs.end && xs.start < right && a.min(b) <= ys.end && ys.start <= a.max(b)
            });
            assert!(left < right && !crosses, "{arrow}");
        }
    }
}

#[test]
fn each_primitive_has_a_box_and_each_transfer_an_arrow() {
    // The counts are of boxes, of arrows, of those over the network and of those through the switch.
    for (arguments, expected) in [
        ("--algo ring --ranks 4", [28, 24, 0, 0]),
        ("--algo ring --ranks 2 --transport socket", [6, 4, 4, 0]),
        ("--algo tree --cluster alps --nodes 2", [15, 14, 2, 0]),
        ("--algo halving_doubling --ranks 5", [28, 14, 0, 0]),
        ("--algo nvls --cluster h100 --ranks 4", [36, 32, 0, 32]),
        (
            "--algo collnet_chain --cluster alps --nodes 2 --reducers 1",
            [17, 16, 4, 0],
        ),
    ] {
        let svg = draw(&format!("all_reduce 1M {arguments}"));
        let arrows = elements(&svg, "transfer");
        let count = |dashes| arrows.iter().filter(|own| own.contains(dashes)).count();
        let boxes = elements(&svg, "step").len();
        let counts = [boxes, arrows.len(), count(DASHED), count(DOTTED)];
        assert_eq!(counts, expected, "{arguments}");
        assert_arrows_join_boxes(&svg);
    }
}

#[test]
fn a_send_has_the_lanes_of_its_two_ends() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = explain("gather 1M --ranks 4", file.path()).success();
    assert!(text.contains("from rank 0 to rank 3"), "{text}");
    let svg = std::fs::read_to_string(file).unwrap();
    assert_eq!(svg.matches(">rank ").count(), 2, "{svg}");
    assert!(
        svg.contains(">rank 0<") && svg.contains(">rank 3<"),
        "{svg}"
    );
}

#[test]
fn the_tutorial_shows_what_its_command_draws() {
    let arguments = include_str!("../../../../docs/tutorial.md")
        .lines()
        .find_map(|line| line.strip_prefix("roundel explain "))
        .and_then(|line| line.strip_suffix(" --draw doubling.svg"));
    assert!(
        draw(arguments.unwrap()) == include_str!("../../../../docs/images/doubling.svg"),
        "draw docs/images/doubling.svg again, with the tutorial's command"
    );
}

#[test]
fn what_cannot_be_drawn_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("ring.svg");
    for (job, primitives) in [
        ("--ranks 23", 1035),
        ("--cluster alps --nodes 256", 2_096_128),
    ] {
        explain(&format!("all_reduce 1G --algo ring {job}"), &file).refusal(&format!(
            "at most 1024 primitives, and this pass has {primitives};"
        ));
    }
    assert!(!file.exists());
    explain("all_reduce 1M", &file.join("ring.svg")).refusal("there is no folder");
}
