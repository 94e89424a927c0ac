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
    assert!(places.is_sorted() && places.len() == sandbox.results()[0].as_object().unwrap().len());
    assert!(row.starts_with(r#"1,'=1+1,"echo ""a,b""",done,0,,,1,local,1,"#), "{row}");
}
