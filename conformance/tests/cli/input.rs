//! The ways of giving tasks, and what is refused.

use serde_json::json;

use crate::support::{Sandbox, assert_hellos};

#[test]
fn a_thousand_hello_worlds() {
    let sandbox = Sandbox::new();
    let ran = sandbox.sh("coaster run -j4 --range 1-1000 -- echo hello {}");
    assert_hellos(&ran.exits(0).says("1000 of 1000 tasks done").stdout, 1000);
    assert_eq!(sandbox.column("attempts"), vec![json!(1); 1000]);
}

#[test]
fn files_templates_and_stdin_give_the_same_tasks() {
    let sandbox = Sandbox::new();
    sandbox
        .write("tasks.txt", "\u{feff}# note\r\necho 'a b'\r\n\r\necho c\r\n")
        .write("items", "a b\r\nc\r\n");
    sandbox.write("T.JSONL", "{\"Command\": [\"echo\", \"a b\"]}\n{\"command\": \"echo c\"}");
    for script in [
        "coaster run -kj2 tasks.txt",
        "iconv -f UTF-8 -t UTF-16 tasks.txt | coaster run -kj2 -",
        "coaster run -kj2 T.JSONL",
        "coaster run -kj2 --jsonl - <T.JSONL",
        "coaster run -kj2 -- echo ::: 'a b' c",
        "coaster run -kj2 -- 'echo {} | cat' :::: items",
        "coaster run -kj2 -- echo {} <items",
    ] {
        assert_eq!(sandbox.ok(script), "a b\nc\n", "{script}");
    }
}

#[test]
fn a_file_name_that_is_not_utf8_reaches_the_task() {
    let script = r"echo found >$'caf\xe9.dat'; coaster run -j1 -- 'cat {} | cat' ::: *.dat";
    assert_eq!(Sandbox::new().ok(script), "found\n");
}

#[test]
fn tasks_from_stdin_start_before_it_ends() {
    let script =
        "{ echo 'touch first'; await '[ -e first ]'; echo 'echo second'; } | coaster run -j1 -";
    assert_eq!(Sandbox::new().ok(script), "second\n");
}

#[test]
fn a_bad_line_on_stdin_ends_the_input_and_loses_no_task_before_it() {
    let ran = Sandbox::new().sh(r"printf 'echo a\necho b\nx \\\necho c\n' | coaster run -kj1 -");
    assert_eq!(ran.exits(2).says("stdin:3:").stdout, "a\nb\n");
}

#[test]
fn bad_input_is_refused_before_anything_runs_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    let first = "{\"command\": \"touch ran\"}\n";
    sandbox.write("broken.jsonl", format!("{first}{{\"command\": "));
    sandbox.write("key.jsonl", format!("{first}{{\"command\": \"a\", \"retrys\": 1}}"));
    sandbox.write("wide.jsonl", format!("{first}{{\"command\": \"a\", \"cores\": 99999}}"));
    for (arguments, words) in [
        ("missing.txt", "missing.txt: No such file"),
        (".", "Is a directory"),
        ("broken.jsonl", "broken.jsonl:2: broken JSON"),
        ("key.jsonl", "did you mean `retries`?"),
        ("wide.jsonl", "wide.jsonl:2: the task asks for 99999 cores"),
        ("--timeout 01:00 -- touch ran", "ambiguous"),
        ("--range 5-1 -- touch ran", "smaller number first"),
        ("--range 1-999999999999 -- touch ran", "100 million"),
        ("--set max_pilot=2 -- touch ran", "did you mean `max_pilots`?"),
        ("--dir . -- touch ran", "already in use"),
        ("touch ran", "put `--` before a command"),
        ("", "no tasks"),
    ] {
        sandbox.sh(&format!("coaster run -j1 {arguments}")).exits(2).says(words);
        assert_eq!(sandbox.ok("ls"), "broken.jsonl\nkey.jsonl\nwide.jsonl\n", "{arguments}");
    }
}

#[test]
fn a_login_node_needs_a_site_or_a_slot_count() {
    let sandbox = Sandbox::new();
    sandbox.ok("ln -s /bin/false ../bin/sbatch");
    sandbox.sh("coaster run -- true").exits(2).says("--scheduler slurm");
    sandbox.ok("coaster run -j1 -- true && SLURM_JOB_ID=7 coaster run -- true");
}

#[test]
fn no_tasks_is_a_success() {
    Sandbox::new().sh("coaster run -j1 - </dev/null").exits(0).says("0 of 0 tasks");
}

#[test]
fn half_a_line_from_a_writer_that_a_signal_killed_is_not_run() {
    for signal in ["INT", "HUP"] {
        let script = format!(
            "set -m; {{ printf 'touch first\\ntouch ha'; exec sleep 300; }} | coaster run -j1 - &
            await '[ -e first ]'; kill -{signal} %1; wait; coaster resume; coaster results | wc -l"
        );
        assert_eq!(Sandbox::new().ok(&script), "1\n", "{signal}");
    }
}

#[test]
fn input_without_tasks_gets_a_warning_that_names_it() {
    let sandbox = Sandbox::new();
    sandbox.write("empty", "").write("notes.jsonl", "# a note\n\n");
    for (arguments, words) in [
        ("empty", "empty is empty"),
        ("notes.jsonl", "only comments"),
        ("- <empty", "stdin is empty"),
        ("-- echo ::: a :::: empty", "a list of items is empty"),
    ] {
        sandbox.sh(&format!("coaster run -j1 --quiet {arguments}")).exits(0).says(words);
    }
}

#[test]
fn lines_may_end_in_carriage_returns_alone() {
    let sandbox = Sandbox::new();
    sandbox.write("items", "a\rb\r").write("tasks", "# note\recho a\r\recho b\n");
    sandbox
        .write("t.jsonl", "# note\r{\"command\": \"echo a\"}\r// note\r{\"command\": \"echo b\"}");
    for arguments in ["-- echo :::: items", "-- echo {} <items", "tasks", "t.jsonl"] {
        assert_eq!(sandbox.ok(&format!("coaster run -kj1 {arguments}")), "a\nb\n");
    }
}

#[test]
fn spaces_around_an_item_are_kept_with_a_warning() {
    let ran = Sandbox::new().sh(r"printf 'a\nb \nc\t\n' | coaster run -kj1 -- echo {}.").exits(0);
    assert_eq!(ran.stderr.matches("warning").count(), 1);
    assert_eq!(ran.says("stdin:2: the item begins or ends in spaces").stdout, "a.\nb .\nc\t.\n");
}

#[test]
fn too_many_combinations_and_endless_pipes_are_refused() {
    let sandbox = Sandbox::new();
    sandbox.ok("seq 1000 >n; coaster serve -j1 --dir s --detach; coaster stop s");
    for (command, words) in [
        ("coaster run -j1 -- true ::: $(<n) ::: $(<n) ::: $(<n)", "100 million"),
        ("coaster run -j1 -- true :::: n n <(cat n)", "100 million"),
        ("coaster run -j1 -- true ::: a :::: <(yes)", "from a pipe"),
        ("coaster submit --dir s <(yes)", "from a pipe"),
        ("yes '' | coaster run -j1 --dry-run -", "from a pipe"),
        ("coaster run -j1 /dev/zero", "longer than the limit"),
    ] {
        sandbox.sh(&format!("ulimit -f 30000 -t 5; {command}")).exits(2).says(words);
    }
}

#[test]
fn large_tasks_are_read_in_small_batches() {
    let sandbox = Sandbox::new();
    let task = json!({"command": "true", "env": {"A": "a".repeat(400_000)}});
    sandbox.write("t.jsonl", format!("{task}\n").repeat(400));
    // The last line ends the run once all the others have been read.
    let ran = sandbox.sh("echo broken >>t.jsonl; ulimit -d 100000; coaster run -j1 t.jsonl");
    ran.exits(2).says("t.jsonl:401: ");
}

#[test]
fn waiting_tasks_with_many_files_take_little_memory() {
    let sandbox = Sandbox::new();
    let inputs = Vec::from_iter((0..1000).map(|number| format!("{number:0100}")));
    let task = json!({"command": "true", "inputs": inputs});
    sandbox.write("t.jsonl", format!("{task}\n").repeat(1000));
    // With no worker they all wait. Their names alone are 100 MB.
    let script = "coaster run --scheduler manual t.jsonl 2>/dev/null &
        await 'coaster status | grep \"no task can start\\|worker\"'
        awk '/^RssAnon/ { print $2 }' /proc/$!/status; coaster cancel 2>/dev/null; wait";
    let kilobytes: u32 = sandbox.ok(script).trim().parse().unwrap();
    assert!(kilobytes < 60_000, "{kilobytes}");
}
