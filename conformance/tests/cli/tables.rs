//! A table in, and a table of parameters and answers out.

use serde_json::json;

use crate::support::Sandbox;

/// Those columns of a CSV file, from the first that is not one of ours.
fn answers(csv: &str) -> Vec<String> {
    let rows = csv::ReaderBuilder::new().has_headers(false).from_reader(csv.as_bytes());
    let rows = Vec::from_iter(rows.into_records().map(Result::unwrap));
    let ours = rows[0].iter().position(|name| name == "job_id").unwrap() + 1;
    rows.iter().map(|row| Vec::from_iter(row.iter().skip(ours)).join("|")).collect()
}

#[test]
fn a_spreadsheets_sweep_gives_parameters_and_answers_in_two_commands() {
    let sandbox = Sandbox::new();
    sandbox.write("sweep.csv", "\u{feff}alpha;step size\r\n-0.5;4\r\n;\r\n\r\n2;\"10\"\r\n");
    let script = r#"coaster run -q --scheduler slurm --table sweep.csv -- awk 'BEGIN {print {alpha} * {step size}}'
        coaster results --with-output --format csv >answers.csv"#;
    assert_eq!(sandbox.on("slurm", script).exits(0).stderr, "");
    let rows = answers(&sandbox.read("answers.csv"));
    assert_eq!(rows, ["stdout|alpha|step size", "-2|-0.5|4", "20|2|10"]);
}

#[test]
fn the_example_of_a_sweep_works_as_its_page_says() {
    let page = include_str!("../../../docs/tables.md");
    let commands = page.split("```sh\n").nth(1).unwrap().split_once("```").unwrap().0;
    let sandbox = Sandbox::new();
    sandbox.ok(concat!("ln -s ", env!("CARGO_MANIFEST_DIR"), "/../examples examples"));
    sandbox.ok(&format!("set -e\n{commands}"));
    let rows = answers(&sandbox.read("answers.csv"));
    assert_eq!(
        rows[..3],
        ["stdout|place|gravity|length", "2.006|Earth|9.81|1", "4.012|Earth|9.81|4"]
    );
    assert_eq!(rows.len(), 6);
}

#[test]
fn cells_stay_text_in_the_shell_and_in_a_spreadsheet() {
    let cells =
        ["$(touch x)", "'; touch x; '", "a \"b\"\n`touch x`", " * ", "", "=1+1", "-1+2", "{n}"];
    let rows = cells.iter().map(|cell| format!("1,\"{}\"\n", cell.replace('"', "\"\"")));
    let sandbox = Sandbox::new();
    sandbox.write("t.csv", format!("n,text\n{}", String::from_iter(rows)));
    for command in ["printf %s {text}", "'printf %s {text}'", r#"sh -c 'printf %s "{text}"'"#] {
        sandbox.ok(&format!("coaster run -q -j2 --table t.csv -- {command}"));
        let rows = crate::support::json_lines(&sandbox.ok("coaster results --with-output"));
        for (row, cell) in rows.iter().zip(cells) {
            assert_eq!(
                (&row["stdout"], &row["params"]),
                (&json!(cell), &json!({"n": "1", "text": cell}))
            );
        }
        assert!(rows.len() == cells.len() && !sandbox.path("x").exists());
    }
    let rows = answers(&sandbox.ok("coaster results --with-output --format csv --task 6-7"));
    assert_eq!(rows[1..], ["'=1+1|1|'=1+1", "'-1+2|1|'-1+2"]);
}

#[test]
fn other_braces_keep_their_meaning() {
    let sandbox = Sandbox::new();
    sandbox.write("t.tsv", "file\tn\nd/a.txt\t2\n");
    for (command, expected) in [
        ("'V=v; echo ${V} x{a,b} {1..{n}} {file/.} | awk \"{print}\"'", "v xa xb 1 2 a"),
        ("echo '${HOME}' {{word}} {{n}} {file//} {2} {#}", "${HOME} {word} {n} d 2 1"),
        ("'echo \"{{word}}\" {}'", "{word} d/a.txt 2"),
        ("echo", "d/a.txt 2"),
        ("'for n in 1; do echo $n {n}; done | awk \"{if (1) print}\"'", "1 2"),
        ("echo {n} {} ::: x", "2 x"),
    ] {
        let ran = sandbox.sh(&format!("coaster run -j1 --table - <t.tsv -- {command}")).exits(0);
        assert!(ran.stdout.trim_end() == expected && !ran.stderr.contains("warning"), "{ran:?}");
    }
    assert_eq!(sandbox.column("params"), [json!({"file": "d/a.txt", "n": "2", "item1": "x"})]);
    assert_eq!(sandbox.ok("coaster run -j1 -- echo {n} {{n}} ::: x"), "{n} {{n}} x\n");
    for command in ["echo ${n}", "echo --n $n", "echo --n=${n}"] {
        let ran = sandbox.sh(&format!("coaster run -j1 --table t.tsv -- '{command}'"));
        ran.says("write {n} for the cell");
    }
}

#[test]
fn a_column_with_no_table_gets_a_warning() {
    let sandbox = Sandbox::new();
    sandbox
        .write("t.csv", "a,b\n1,2\n")
        .sh("coaster run -j1 -- echo {a} :::: t.csv")
        .says("--table FILE");
    sandbox.write("t.jsonl", r#"{"command": "echo {a}", "params": {"a": 1}}"#);
    sandbox.sh("coaster run -j1 t.jsonl").says("t.jsonl:1: {a} stays as it is");
}

#[test]
fn a_bad_table_or_column_is_refused_before_anything_starts() {
    let sandbox = Sandbox::new();
    let good = "alpha,step size\n1,2\n";
    for (table, rest, words) in [
        (
            good,
            "-- touch ran {alhpa}",
            "t.csv:1: unknown column `alhpa`\n  help: did you mean `alpha`?",
        ),
        (good, "-- touch ran '{Step sise}'", "did you mean `step size`?"),
        (good, "-- touch ran '{learning rate}'", "unknown column `learning rate`"),
        (good, "-- touch ran {alpha:.2f}", "unknown column `alpha:.2f`"),
        ("T (K)\n1\n", "-- touch ran '{T(K)}'", "unknown column `T(K)`"),
        ("T (K)\n1\n", "-- touch ran '{T (C)}'", "unknown column `T (C)`"),
        (
            good,
            "--input {alpha} --stdout {alpha} -- touch ran",
            "t.csv:2: the input \"1\" would be emptied",
        ),
        (good, "--joblog t.csv -- touch ran", "that file is no job log"),
        (good, "--stdout {x/.} -- touch ran", "for the text {x/.}, write {{x/.}}"),
        ("My sweep\nalpha,b\n", "-- touch ran {alpha}", "remove any title"),
        (good, "-- touch ran ::: 1 2", "uses no column"),
        ("a,b,a\n1,2,3\n", "-- touch ran", "t.csv:1: two columns are named `a`"),
        ("a,b\r\n1,2\r\n\r\n3\r\n", "-- touch ran", "t.csv:4: the row has 1 cell"),
        ("a,b\n1,2\nx,2\n", "-- 'touch ran $(({a}))'", "t.csv:3: the item `x` is not a number"),
        ("a,b\n1,2\n,2\n", "--stdout {a} -- touch ran", "t.csv:3: the name of the file"),
    ] {
        sandbox.write("t.csv", table);
        sandbox.sh(&format!("coaster run -j1 --table t.csv {rest}")).exits(2).says(words);
    }
    let ran = sandbox.sh("printf 'a,b\\n1,2\\n3\\n' | coaster run -j1 --table - -- touch ran");
    ran.exits(2).says("stdin:3: ");
    sandbox.sh("coaster run -j1 --table /dev/zero -- touch ran").exits(2).says("limit of 1 MiB");
    assert!(!sandbox.path("ran").exists() && !sandbox.path("coaster-runs/001").exists());
}

#[test]
fn rows_and_cells_that_may_not_be_meant_get_a_warning() {
    let sandbox = Sandbox::new();
    for (table, words) in [
        ("a;b\n0,5;1\n", "t.csv:2: the comma in `0,5`"),
        ("a.fa,1\nb.fa,2\n", "t.csv:1: this row is taken as the header"),
        ("a,b\nkg,m\n1,2\n", "t.csv:2: this row may be units"),
        ("a,b\nx,2\nTotal,2\n\n", "t.csv:3: this row may be a total"),
        ("a,b\nsum,2\nmax,none\n", ""),
    ] {
        let ran = sandbox.write("t.csv", table).sh("coaster run -q -j1 --table t.csv -- true");
        assert_eq!(ran.exits(0).says(words).stderr.is_empty(), words.is_empty());
    }
}

#[test]
fn a_dry_run_shows_the_first_commands_with_their_names_files_and_prerequisites() {
    let sandbox = Sandbox::new();
    sandbox.write("t.csv", "a\nx y\n");
    let options = "--name 'n-{a}' --stdin {a}.in --stderr {#}.err --range 1-12";
    let shown =
        sandbox.ok(&format!("coaster run -j1 --dry-run --table t.csv {options} -- cat {{a}} {{}}"));
    let lines = Vec::from_iter(shown.lines());
    assert_eq!(lines[1], "  cat 'x y' 1  # name 'n-x y', stdin 'x y.in', stderr 1.err");
    assert_eq!(lines[11], "  … and 2 more");
}

#[test]
fn options_fill_in_what_a_files_tasks_leave_unsaid() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "t.jsonl",
        r#"{"command": "a", "name": "own", "stdout": "o", "after_any": []}
        {"command": "b"}"#,
    );
    let shown = sandbox.ok("coaster run -j1 --dry-run --name 'n{#}' --stdout '{#}.out' t.jsonl");
    assert!(shown.contains("  a  # name own, stdout o\n  b  # name n2, stdout 2.out\n"), "{shown}");
    sandbox.sh("coaster run -j1 --name {} t.jsonl").exits(2).says("has no items for --name");
    sandbox.sh("coaster run -j1 --dry-run --stdout log -- echo ::: 1 2").says("may overwrite");
}

#[test]
fn resuming_says_that_the_table_has_changed() {
    let sandbox = Sandbox::new();
    sandbox.write("t.csv", "a\n1\n").sh("coaster run -j1 --table t.csv -- false").exits(1);
    sandbox.write("t.csv", "a\n2\n").sh("coaster resume").says("t.csv has changed");
}

#[test]
fn after_is_for_the_tasks_that_name_no_prerequisite_of_their_own() {
    let sandbox = Sandbox::new();
    sandbox.write("t.jsonl", "{\"command\": \"true\"}\n{\"command\": \"true\", \"after\": 1}");
    let script = "coaster serve -j1 --dir s --detach; submit() { coaster submit --dir s \"$@\"; }
        submit --name 'is-{}' -- {} x ::: true false
        submit --after 1 --after is-false t.jsonl; submit --after 1 --after-any is-false -- true
        coaster stop s; coaster results s --format csv | cut -d, -f4 | xargs";
    assert!(sandbox.ok(script).ends_with("state done failed cancelled done done\n"));
}
