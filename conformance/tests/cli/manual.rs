//! What the README and the examples show, and the report of a run.

use crate::support::{Sandbox, assert_hellos};

const README: &str = include_str!("../../../README.md");

/// The README's `coaster` commands, in their order. Those of `cargo` are what runs this test.
#[test]
fn the_readmes_commands_work() {
    let blocks = README.split("```sh\n").skip(1).filter_map(|rest| Some(rest.split_once("```")?.0));
    let commands: Vec<&str> =
        blocks.flat_map(str::lines).filter(|line| line.starts_with("coaster ")).collect();
    assert!(commands.len() >= 10);
    let sandbox = Sandbox::new();
    assert_hellos(&sandbox.ok(commands[0]), 1000);
    sandbox
        .write("tasks.txt", "echo a\n".repeat(7))
        .write("job.sh", "#!/bin/sh\necho $SLURM_ARRAY_TASK_ID")
        .write("sweep.csv", "alpha,beta\n1,2\n")
        .ok("seq 9 | split -l1 --additional-suffix .dat; ln -s /bin/echo model");
    sandbox.on("slurm", &format!("set -ex\n{}", commands[1..].join("\n"))).exits(0);
    assert_eq!(sandbox.ok("ls *.dat.gz report.html | wc -l"), "10\n");
    assert_eq!(sandbox.ok("sort -n slurm-*.out | uniq | wc -l"), "200\n");
    assert!(sandbox.read("answers.csv").trim_end().ends_with("--alpha 1 --beta 2,1,2"));
}

#[test]
fn the_readme_shows_what_the_conformance_suite_prints() {
    let command = README.lines().find(|line| line.starts_with("coaster-conformance ")).unwrap();
    let table = Sandbox::new().sh(command).exits(1).stdout;
    let table = &table[table.find("CHECK ").unwrap()..];
    assert!(
        table.lines().filter(|line| !line.contains("job ")).all(|line| README.contains(line)),
        "{table}"
    );
}

#[test]
fn every_link_of_the_manual_leads_to_a_file_and_a_heading() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let pages = std::fs::read_dir(root.join("docs")).unwrap().map(|page| page.unwrap().path());
    for page in pages.chain([root.join("README.md")]) {
        let text = std::fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let headings = std::fs::read_to_string(&target)
                .unwrap_or_default()
                .to_lowercase()
                .replace(' ', "-");
            let has_heading = anchor.is_empty() || headings.contains(&format!("#-{anchor}\n"));
            assert!(target.exists() && has_heading, "{}: {link}", page.display());
        }
    }
}

#[test]
fn every_promise_names_a_test_that_exists() {
    let page = include_str!("../../../docs/guarantees.md");
    let promises = page.split("\n## ").nth(1).unwrap().lines().filter(|line| line.starts_with('|'));
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli")).unwrap();
    let tests: String = files.flat_map(|file| std::fs::read_to_string(file?.path())).collect();
    let names: Vec<&str> = promises.skip(2).map(|row| row.rsplit('`').nth(1).unwrap()).collect();
    assert!(names.len() >= 10);
    for name in names {
        assert!(tests.contains(&format!("#[test]\nfn {name}()")), "{name}");
    }
}

#[test]
fn a_report_tells_of_live_and_ended_runs_and_keeps_text_as_text() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "t.jsonl",
        r#"{"command": "echo '<b>bad</b>' >&2; exit 4", "name": "<script>x</script>"}
        {"command": "exit 4"}
        {"command": "await '[ -e go ]'"}"#,
    );
    sandbox
        .sh("coaster run -j3 t.jsonl & await 'coaster status | grep \"2 failed\"'
        coaster report -o live.html; touch go; wait; coaster report -o ended.html")
        .exits(0);
    let (live, ended) = (sandbox.read("live.html"), sandbox.read("ended.html"));
    assert!(live.contains(" so far. ") && !ended.contains("so far"));
    for page in [live, ended] {
        assert!(
            page.contains("<td>2</td><td>exit code 4</td>") && page.contains("&lt;script&gt;x"),
            "{page}"
        );
        assert!(
            page.contains("&lt;b&gt;bad")
                && !page.contains("<script")
                && page.matches("<svg").count() == 3
        );
    }
}
