//! Tasks' output, printed and kept.

use crate::support::Sandbox;

#[test]
fn large_outputs_are_printed_whole_and_kept() {
    let sandbox = Sandbox::new();
    sandbox.ok("coaster run -j3 -- 'barrier 3; yes {} | head -n 3000000; echo {} >&2' ::: a b c >out 2>err");
    assert_eq!(sandbox.ok("uniq -c out | sort -k2 | xargs"), "3000000 a 3000000 b 3000000 c\n");
    assert_eq!(sandbox.ok("coaster output --task 2 | uniq -c | xargs"), "3000000 b\n");
    assert_eq!(sandbox.ok("coaster output --task 3 --stderr"), "c\n");
    sandbox.sh("coaster output --task 4").exits(2).says("its ids are 1 to 3");
}

#[test]
fn output_comes_as_tasks_end_unless_order_is_kept() {
    let sandbox = Sandbox::new();
    sandbox.write("t", "await 'coaster status | grep \"1 done\"'; echo first\necho second");
    assert_eq!(sandbox.ok("coaster run -j2 t"), "second\nfirst\n");
    assert_eq!(sandbox.ok("coaster run -j2 --keep-order t"), "first\nsecond\n");
}

#[test]
fn a_quiet_run_prints_nothing_and_keeps_it_all() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.ok("coaster run -j1 --quiet -- printf 'a\\0b' 2>&1"), "");
    assert_eq!(sandbox.ok("coaster output --task 1"), "a\0b");
}

#[test]
fn a_stalled_reader_holds_no_task_up() {
    let script = "coaster run -j2 --range 1-50 -- 'head -c 99999 /dev/zero # {}' |
        { await 'coaster status | grep \"50 done\"'; wc -c; }";
    assert_eq!(Sandbox::new().ok(script), "4999950\n");
}

#[test]
fn csv_has_the_fields_of_json_and_keeps_formulas_as_text() {
    let sandbox = Sandbox::new();
    sandbox
        .write("t.jsonl", r#"{"command": "echo \"a,b\"", "name": "=1+1"}"#)
        .ok("coaster run -j1 t.jsonl");
    let csv = sandbox.ok("coaster results --format csv");
    let (header, row) = csv.split_once('\n').unwrap();
    let json = sandbox.ok("coaster results");
    let places: Vec<_> =
        header.split(',').map(|field| json.find(&format!("\"{field}\":")).unwrap()).collect();
    // JSON has `params` too.
    assert!(
        places.is_sorted() && places.len() + 1 == sandbox.results()[0].as_object().unwrap().len()
    );
    assert!(row.starts_with(r#"1,'=1+1,"echo ""a,b""",done,0,,,1,local,1,"#), "{row}");
}

#[test]
fn output_that_is_lost_from_the_log_is_said_to_be_and_no_other_is_shown() {
    for loss in [": >r/output.log", "rm r/output.log"] {
        let sandbox = Sandbox::new();
        let script = format!(
            "coaster run -q -j1 --dir r -- '[ {{}} = 1 ] || await \"[ -e go ]\"; echo task {{}}' ::: 1 2 &
            await 'coaster results r | grep done'; {loss}; touch go; wait $!"
        );
        let ran = sandbox.sh(&script).exits(0);
        assert_eq!(
            sandbox.sh("coaster output r --task 1").exits(3).says("task 1 is lost").stdout,
            ""
        );
        assert_eq!(sandbox.ok("coaster output r --task 2"), "task 2\n");
        ran.says("output.log was cut short or removed");
        assert_eq!(sandbox.ok("coaster resume r --task 1"), "task 1\n");
    }
}

#[test]
fn a_run_fails_if_output_is_damaged_before_it_is_printed() {
    for (damage, words) in
        [("printf X 1<>r/output.log", "task 2 is lost"), (": >r/overflow/2.*", "task 2 is cut")]
    {
        let script = format!(
            "coaster run -k -j2 --dir r --max-output 1K -- '[ {{}} = 2 ] && seq 999 || await \"[ -e go ]\"' ::: 1 2 &
            await 'coaster results r | grep done'; {damage}; touch go; wait $!"
        );
        Sandbox::new().sh(&script).exits(3).says(words);
    }
}

#[test]
fn long_errors_do_not_break_the_results_of_a_live_run() {
    let sandbox = Sandbox::new();
    let task = format!("{{\"command\": \"true\", \"cwd\": \"{}\"}}\n", "x".repeat(5000));
    let script = "coaster serve --dir s -j2 --detach >/dev/null; coaster submit --dir s -q --wait t.jsonl 2>/dev/null
        coaster results s >rows; coaster stop s; wc -l <rows; [ $(wc -c <rows) -gt 9000000 ]";
    assert_eq!(sandbox.write("t.jsonl", task.repeat(2000)).ok(script), "2000\n");
}

#[test]
fn control_characters_stay_text_in_every_format() {
    let sandbox = Sandbox::new();
    let name = "\u{1b}[2J\u{7f}\u{9b}\u{2028}\u{202e}";
    let task = serde_json::json!({"command": "false", "name": name});
    sandbox.write("t.jsonl", task.to_string()).write("dir", format!("r{name}"));
    let shown = sandbox.ok(r#"r=$(cat dir); coaster run -j1 --dir "$r" t.jsonl 2>&1; coaster results "$r" | tee json
        coaster status "$r" --json; coaster status "$r"; coaster report "$r" 2>&1; cat report.html
        coaster results "$r" --format csv >csv; script -qc 'coaster results "$(cat dir)" --format csv' /dev/null"#);
    assert!(!shown.contains(['\u{1b}', '\u{7f}', '\u{9b}', '\u{2028}', '\u{202e}']), "{shown:?}");
    assert!(shown.contains(r"1,\u{1b}[2J") && sandbox.read("csv").contains(name));
    assert_eq!(crate::support::json_lines(&sandbox.read("json"))[0]["name"], name);
}
