//! The habits of GNU parallel's users.

use crate::support::Sandbox;

#[test]
fn lists_are_paired_split_and_counted() {
    let sandbox = Sandbox::new();
    sandbox.write("letters", "a\nb\n").write("digits", "1\n2\n").write("pairs", "a b, c\nd,e\n");
    for (arguments, expected) in [
        ("-- echo ::: a b ::: x y :::+ 1 2", "a x 1|a y 2|b x 1|b y 2|"),
        ("-- echo {3}{1} ::: x y ::::+ letters digits", "1x|2y|"),
        ("-- echo :::: letters digits ::::+ - <digits", "a 1 1|a 2 2|b 1 1|b 2 2|"),
        ("-- echo :::: - ::::+ digits <letters", "a 1|b 2|"),
        ("--colsep , -- 'echo [{2}] [{1}]' <pairs", "[c] [a b]|[e] [d]|"),
        ("-C ' +' -- echo {3}{2} ::: 'a  b' ::: c", "cb|"),
        (r"--colsep '\t' -- echo {2} ::: $'a\tb'", "b|"),
        (r"-0 -- printf '[%s]\n' < <(printf ' a\r\nb\0\0c')", "[ a\r|b]|[]|[c]|"),
        ("--range 008-010 -- echo", "8|9|10|"),
        ("--range 0-10:5,1000 --pad 3 -- echo", "000|005|010|1000|"),
    ] {
        let ran = sandbox.sh(&format!("coaster run -j1 {arguments}")).exits(0);
        assert_eq!(ran.stdout.replace('\n', "|"), expected, "{arguments}");
        assert!(!ran.stderr.contains("warning"), "{ran:?}");
    }
    let ran = sandbox.sh("coaster run -j1 -- echo ::: a b c :::+ 1 2").exits(0);
    assert_eq!(ran.says("ends after 2 items").stdout, "a 1\nb 2\n");
}

#[test]
fn what_is_not_done_here_is_refused_with_what_to_write() {
    let sandbox = Sandbox::new();
    for (arguments, words) in [
        ("-- touch ran '{= s/a/b/ =}' ::: a", "${item%…}"),
        ("-- touch ran {=1 '$_++' =}", "Perl"),
        ("--pipe -- touch ran", "split -n"),
        ("-N2 -- touch ran ::: a b", "--colsep ' '"),
        ("--header : -- touch ran", "--table FILE"),
        ("--resume -- touch ran", "coaster resume"),
        ("--colsep '|' -- touch ran ::: a", "a backslash before |"),
        ("--colsep , -- touch ran {2} ::: a,b c", "task 2: `c` has 1 column"),
        ("--range 1-100%4 -- touch ran", "-j N"),
        ("--halt now -- touch ran", "now,fail=1"),
        ("--joblog no/log -- touch ran", "a folder that exists"),
        (r"-- touch ran {} < <(printf 'a\0b\0')", "add -0"),
    ] {
        sandbox.sh(&format!("coaster run -j1 {arguments}")).exits(2).says(words);
    }
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn a_lone_operator_stays_an_argument_and_gets_a_warning() {
    let sandbox = Sandbox::new();
    for operator in [">", "|"] {
        let ran = sandbox.sh(&format!("coaster run -j1 -q -- echo {{}} '{operator}' x ::: a b"));
        assert_eq!(ran.exits(0).says("as one word").stderr.matches("warning").count(), 1);
        assert_eq!(sandbox.ok("coaster output --task 1"), format!("a {operator} x\n"));
    }
    assert_eq!(sandbox.sh("coaster run -j1 --dry-run -- ssh host ls '|' wc").exits(0).stderr, "");
}

#[test]
fn a_tag_is_the_items_or_else_the_name_or_the_command() {
    let sandbox = Sandbox::new();
    let ran = sandbox.sh("coaster run -j1 --tag -- 'seq 2; echo e{1} >&2' ::: a ::: b").exits(0);
    assert_eq!(ran.says("a b\tea\n").stdout, "a b\t1\na b\t2\n");
    sandbox.write(
        "t.jsonl",
        "{\"command\": \"echo 1\", \"name\": \"a\\nb\"}\n{\"command\": \"echo 2\"}",
    );
    let script = "coaster serve -j1 --dir s --detach >/dev/null
        coaster submit --dir s --wait -k --tag t.jsonl; coaster stop s";
    assert_eq!(sandbox.ok(script), "a\\nb\t1\necho 2\t2\n");
}

#[test]
fn halting_soon_lets_running_tasks_finish() {
    let sandbox = Sandbox::new();
    sandbox.sh("coaster run -j1 --halt soon,fail=2 -- 'exit {}' ::: 1 0 1 0").exits(3);
    assert_eq!(sandbox.column("state"), ["failed", "done", "failed", "queued"]);
    // Tasks that start before the halt is noticed wait for it too.
    let task =
        "'[ {} = 1 ] && barrier 2 && exit $code; barrier 2; await \"grep no.more.tasks log\"'";
    for (halt, code, exit) in [("success=1", 0, 0), ("done=1", 0, 3), ("fail=10%", 1, 3)] {
        sandbox.ok("rm -rf arrived");
        let run =
            format!("seq 10 | code={code} coaster run -j2 --halt soon,{halt} -- {task} 2>log");
        sandbox.sh(&run).exits(exit);
        let (states, log) = (sandbox.column("state"), sandbox.read("log"));
        assert!(states[1] == "done" && states[3..].iter().all(|it| it == "queued"), "{states:?}");
        assert!(log.contains("--halt") && log.contains("error") == (exit != 0), "{log}");
    }
}

#[test]
fn halting_now_stops_running_tasks() {
    let task = "'barrier 2; [ {} = 1 ] && exit $code; sleep 1000'";
    for (halt, code, exit, state) in
        [("now,fail=1", 1, 3, "failed"), ("now,success=1", 0, 0, "done")]
    {
        let sandbox = Sandbox::new();
        let run = format!("code={code} coaster run -j2 --range 1-4 --halt {halt} -- {task}");
        sandbox.sh(&run).exits(exit);
        assert_eq!(sandbox.column("state"), [state, "queued", "queued", "queued"]);
    }
    let sandbox = Sandbox::new();
    sandbox.sh("coaster run -j2 --range 1-101 --halt now,success=1 -- test {} = 101").exits(0);
    sandbox.sh("coaster run -j2 --range 1-3 --halt now,success=1 -- false").exits(1);
}

#[test]
fn the_joblog_gets_each_task_once_as_it_ends() {
    let sandbox = Sandbox::new();
    let first = "await 'grep ^2100 log'";
    let rest = ["printf 'a\tb'; exit 3", "kill -9 $$"].join("\n") + &"\ntrue".repeat(2097);
    sandbox.write("list", format!("{first}\n{rest}\n"));
    sandbox.sh("coaster run -q -j3 --joblog log list").exits(1);
    let log = sandbox.read("log");
    let (header, rows) = log.split_once('\n').unwrap();
    assert_eq!(header, "Seq\tHost\tStarttime\tJobRuntime\tSend\tReceive\tExitval\tSignal\tCommand");
    let mut rows = Vec::from_iter(rows.lines().map(|row| Vec::from_iter(row.split('\t'))));
    assert_ne!(rows[0][0], "1");
    rows.sort_by_key(|row| row[0].parse::<u32>().unwrap());
    assert!(rows.iter().map(|row| row[0].to_owned()).eq((1..=2100).map(|id| id.to_string())));
    assert_eq!(rows[1][5..], ["3", "3", "0", r"printf 'a\tb'; exit 3"]);
    assert_eq!(rows[2][5..8], ["0", "0", "9"]);
    sandbox.sh("coaster run -q -j1 --joblog +log --output missing -- true").exits(1);
    let added = sandbox.read("log").strip_prefix(&log).unwrap().to_owned();
    assert!(added.starts_with("1\t") && added.ends_with("\t-1\t0\ttrue\n"), "{added}");
    sandbox.sh("coaster run -q -j1 --joblog /dev/full -- true").exits(2).says("--joblog /dev/full");
}

#[test]
fn a_delay_keeps_starts_apart() {
    let sandbox = Sandbox::new();
    // The second could only start within the hour if the delay were ignored.
    let script = "coaster run -j2 --delay 1h --range 1-2 -- touch {} &
        await 'coaster status | grep \"1 done\"'; coaster stop --drain; wait";
    sandbox.ok(script);
    assert_eq!(sandbox.column("state"), ["done", "queued"]);
    sandbox.ok("coaster resume --delay 0.01 && test -e 2");
}

#[test]
fn a_range_that_may_group_thousands_gets_a_warning_and_seds_braces_are_no_perl() {
    let sandbox = Sandbox::new();
    sandbox.sh("coaster run -j1 --range 1-2,500 -- true").exits(0).says("if you mean 2500");
    let script = "echo a >f; coaster run -j1 -- sed -n '/a/{=};/b/{=}' ::: f";
    assert_eq!(sandbox.ok(script), "1\n");
}

#[test]
fn a_command_that_is_nested_too_deeply_to_read_is_not_read_for_ever() {
    let command = format!("{}((1)); echo {{}}{}", "( ".repeat(200), " )".repeat(200));
    let ran = Sandbox::new().sh(&format!("coaster run -j1 -- '{command}' ::: x"));
    assert_eq!(ran.exits(0).stdout, "x\n");
}
