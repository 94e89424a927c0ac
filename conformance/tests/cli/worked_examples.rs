//! The manual's worked examples, run as they are printed on a mock of Slurm.
//!
//! A block that follows a line ending in "`NAME`:" is that file. In a `console` block, each `$ ` line
//! is run and must print what follows it. A line of `…` stands for any lines.

use regex_lite::Regex;

use crate::support::Sandbox;

/// What differs from run to run.
const VARYING: [(&str, &str); 8] = [
    (r"\d{4}-\d\d-\d\d \d\d:\d\d", "DATE"),
    (r"\b\d+(\.\d+)?s\b", "TIME"),
    (r"(<|\b)\d+\.\d\d( core-hours|  +(slurm|local|cluster))", "COST"),
    (r"\b\d+(\.\d+)?[KMG]\b", "SIZE"),
    (r"\bnode\d\b", "NODE"),
    (r"\b\d+_\d\b|\bNODE +\d+\b", "JOB"),
    (r"NODE +JOB", "JOB"),
    (r" +", " "),
];

fn steady(text: &str) -> String {
    let replace = |text: String, (from, to): (&str, &str)| {
        Regex::new(from).unwrap().replace_all(&text, to).into_owned()
    };
    VARYING.into_iter().fold(text.to_owned(), replace)
}

fn follow(page: &str) {
    let (sandbox, mut script, mut expected) = (Sandbox::new(), String::new(), Vec::new());
    let parts = Vec::from_iter(page.split("```"));
    for pair in parts.chunks_exact(2) {
        let (kind, block) = pair[1].split_once('\n').unwrap();
        if kind == "console" {
            for step in format!("\n{block}").split("\n$ ").skip(1) {
                let (command, output) = step.split_once('\n').unwrap_or((step, ""));
                script += &format!("echo '>>>'; {{ {command}\n}} 2>&1\n");
                expected.push((command.to_owned(), output.trim_end().to_owned()));
            }
        } else if let Some((_, name)) =
            pair[0].trim_end().strip_suffix("`:").and_then(|it| it.rsplit_once('`'))
        {
            script += &format!("cat >{name} <<'END OF FILE'\n{block}END OF FILE\n");
        }
    }
    let printed = sandbox.on("slurm", &format!("{script}true")).exits(0).stdout;
    let outputs = Vec::from_iter(printed.split(">>>\n").skip(1));
    assert!(outputs.len() == expected.len() && !outputs.is_empty());
    let is_wrong = |((_, expected), output): &(&(String, String), &str)| {
        let lines = steady(expected);
        let lines = lines.lines().map(|line| {
            if line == "…" { "(.*\n)*".to_owned() } else { regex_lite::escape(line) + "\n" }
        });
        // A slow machine is told how far it has come.
        let output = output
            .lines()
            .filter(|line| !(line.starts_with("coaster: ") && line.contains(" slots")));
        let output = String::from_iter(output.map(|line| steady(line) + "\n"));
        !Regex::new(&format!("^{}$", String::from_iter(lines))).unwrap().is_match(&output)
    };
    let wrong = expected.iter().zip(outputs).filter(is_wrong);
    let wrong =
        String::from_iter(wrong.map(|((command, _), output)| format!("$ {command}\n{output}")));
    assert!(wrong.is_empty(), "these print otherwise:\n{wrong}");
}

#[test]
fn the_tutorial_prints_what_it_shows() {
    follow(include_str!("../../../docs/tutorial.md"));
}

#[test]
fn each_recipe_prints_what_it_shows_in_an_empty_directory() {
    let recipes = include_str!("../../../docs/cookbook.md").split("\n## ").skip(1);
    crate::support::at_once(recipes, follow);
}

#[test]
fn the_example_of_the_api_prints_what_it_shows() {
    follow(include_str!("../../../docs/api.md"));
}
