//! `coaster results` and `coaster output` over many tasks and attempts.

use serde_json::{Value, json};

use crate::support::{Sandbox, json_lines};

fn cells(sandbox: &Sandbox, options: &str, fields: &[&str]) -> Value {
    let rows = json_lines(&sandbox.ok(&format!("coaster results {options}")));
    rows.iter().map(|row| Value::from_iter(fields.iter().map(|it| row[it].clone()))).collect()
}

#[test]
fn many_outputs_take_one_command() {
    let sandbox = Sandbox::new();
    sandbox.sh("coaster run -q -j4 --range 1-2100 -- expr {} % 1000").exits(1);
    sandbox.ok("coaster output | cmp - <(seq 2100 | awk '{print $1 % 1000}')");
    assert_eq!(sandbox.ok("coaster output --failed --tag"), "1000\t0\n2000\t0\n");
    let some = "coaster output --task 15,1-2 --task 5-2100:1001 coaster-runs/001";
    assert_eq!(sandbox.ok(some), "15\n1\n2\n5\n6\n7\n");
    assert_eq!(cells(&sandbox, "--task 3 1-2,3", &["id"]), json!([[3], [1], [2], [3]]));
    assert_eq!(cells(&sandbox, "--failed --task 1-1999", &["id"]), json!([[1000]]));
    for command in ["results", "output", "cancel", "resume"] {
        for ids in ["0", "1-4000000000", "2101,1"] {
            let ran = sandbox.sh(&format!("coaster {command} --task {ids}")).exits(2);
            assert_eq!(ran.says("its ids are 1 to 2100").stdout, "");
        }
    }
    assert_eq!(sandbox.sh("coaster resume -k --task 7-8,10").exits(1).stdout, "7\n8\n10\n");
}

#[test]
fn a_range_of_tasks_is_cancelled_and_output_says_which_never_ran() {
    let sandbox = Sandbox::new();
    let script = "coaster run -q -j1 --range 1-6 -- 'touch began; await \"[ -e go ]\"; echo {}' &
        await '[ -e began ]'; coaster cancel --task 2-3,5; touch go; wait; coaster output";
    let ran = sandbox.sh(script).exits(3).says("cancelled 3 tasks").says("task 2 has no output");
    assert_eq!(ran.says("of 2 more").stdout, "1\n4\n6\n");
    assert_eq!(cells(&sandbox, "--with-output --task 1-2", &["stdout"]), json!([["1\n"], [null]]));
}

#[test]
fn tags_begin_every_line_across_pages_and_unended_lines() {
    let sandbox = Sandbox::new();
    let tagged = "<(seq 400000 | sed 's/^/1\\t/'; printf '1\\tend\\n2\\t1\\n2\\tend\\n')";
    sandbox.ok(&format!(
        "coaster run -j1 -k --tag -- '[ {{}} = 1 ] && seq 400000 || seq 1; printf end' ::: 1 2 >out
        cmp out {tagged} && coaster output --tag | cmp - {tagged}"
    ));
    let ran = sandbox.sh("coaster results --with-output").exits(0).says("task 1 is cut at 1M");
    let rows = json_lines(&ran.stdout);
    assert!(rows[0]["stdout"].as_str().unwrap().ends_with("of --with-output]\n"));
    assert_eq!(rows[1]["stdout"], "1\nend");
    let ran = sandbox.sh(": >coaster-runs/001/output.log; coaster results --with-output").exits(3);
    assert!(
        json_lines(&ran.says("task 2 is lost").stdout).iter().all(|row| row["stdout"].is_null())
    );
}

#[test]
fn each_attempt_has_a_row_and_its_own_output() {
    let sandbox = Sandbox::new();
    sandbox.ok(
        "coaster run -j1 --retries 2 -- 'echo x >>{}; wc -l <{}; [ $(wc -l <{}) = {} ]' ::: 3 1",
    );
    assert_eq!(
        cells(
            &sandbox,
            "--attempts --with-output",
            &["id", "attempt", "state", "exit_code", "stdout"]
        ),
        json!([
            [1, 1, "failed", 1, "1\n"],
            [1, 2, "failed", 1, "2\n"],
            [1, 3, "done", 0, "3\n"],
            [2, 1, "done", 0, "1\n"]
        ])
    );
    for row in json_lines(&sandbox.ok("coaster results --attempts")) {
        let [started, ended, duration] =
            ["started", "ended", "duration"].map(|field| row[field].as_f64().unwrap());
        assert!(duration > 0.0 && (ended - started - duration).abs() < 1e-5, "{row}");
    }
    assert_eq!(sandbox.ok("coaster output --task 1 --attempt 2"), "2\n");
    sandbox.sh("coaster output --task 2 --attempt 2").exits(3).says("it has had 1 attempt");
}

#[test]
fn params_of_all_tasks_become_columns_that_clash_with_none_of_ours() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "t.jsonl",
        r#"{"command": "true"}
        {"command": "true", "params": {"x": -0.5, "state": "Ohio", "params.state": 1}}
        {"command": "true", "params": {"=y": [1], "x": null}}"#,
    );
    let script = "coaster serve -j1 --dir s --detach >/dev/null; coaster submit --dir s --wait t.jsonl
        coaster results s --format csv >live; coaster stop s; coaster results s --format csv | cmp - live
        cut -d, -f19- live";
    assert_eq!(
        sandbox.ok(&format!("set -e; {script}")),
        "params.state,params.params.state,x,'=y\n,,,\n1,Ohio,-0.5,\n,,,[1]\n"
    );
    assert_eq!(
        cells(&sandbox, "s --task 1 3", &["params"]),
        json!([[{}], [{"=y": "[1]", "x": ""}]])
    );
}

#[test]
fn the_table_for_people_is_aligned_and_cannot_drive_a_terminal() {
    let sandbox = Sandbox::new();
    sandbox.write("t.csv", "city,code\n東京,0\n\u{1b}[2JOslo,3\n");
    sandbox.sh("coaster run -q -j1 --table t.csv -- 'echo ok; exit {code}'").exits(1);
    let table = sandbox.ok("coaster results --format table --with-output");
    let from = table.find("city").unwrap();
    assert!(table.starts_with("ID  STATE   EXIT  DURATION  MEMORY  HOST"), "{table}");
    assert_eq!(
        Vec::from_iter(table.lines().map(|line| &line[from..])),
        [
            r"city           code  STDOUT  NOTE",
            r"東京           0     ok",
            r"\u{1b}[2JOslo  3     ok      exit code 3"
        ]
    );
}
