//! `coaster top`, as a picture and on a terminal.

use crate::support::Sandbox;

const TASKS: &str = r#"{"name": "busy", "time": "1h", "command": "printf 'a\\033[2Jb\\n'; until [ -e end ]; do sleep 0.1; done"}
    {"name": "bad\u001b]0;x\u0007", "command": "printf 'whole story\\nboom\\033[?1049l\\n' >&2; exit 3"}
    {"name": "wide", "cores": 8, "time": "1h", "command": "await '[ -e end ]'"}
    {"name": "wide", "cores": 8, "time": "1h", "command": "true"}"#;

#[test]
fn a_picture_has_the_pilots_nodes_and_tasks_at_any_width() {
    let sandbox = Sandbox::new();
    sandbox.write("t.jsonl", TASKS);
    let script = "coaster run --scheduler slurm --set max_pilots=3 --detach t.jsonl >/dev/null
        await 'coaster top >wide; grep 2Jb wide && grep Resources wide'; COLUMNS=80 LINES=24 coaster top >narrow
        for size in 1 20 150 200; do COLUMNS=$size LINES=$size coaster top >/dev/null || exit; done; touch end; coaster stop";
    sandbox.on("slurm", script).exits(0);
    let (wide, narrow) = (sandbox.read("wide"), sandbox.read("narrow"));
    for words in [r"a\u{1b}[2Jb", "8 cores, 1h", "waited", "exit code 3", "8/8", "% ", "h", " left"]
    {
        assert!(wide.contains(words), "no {words} in\n{wide}");
    }
    assert!(!wide.contains(['\x1b', '\x07']) && narrow.contains("Failed: 1"), "{narrow}");
    assert!(narrow.lines().all(|line| line.chars().count() <= 80));
}

#[test]
fn on_a_terminal_a_key_shows_the_output_which_cannot_drive_it() {
    let sandbox = Sandbox::new();
    sandbox.write("t.jsonl", TASKS);
    let script = r"touch end; coaster run -qj8 t.jsonl
        (await 'grep -a Failed screen'; printf '\r'; await 'grep -a whole screen'; printf qq; await 'grep -a ended.0 screen') |
            script -qfc 'stty rows 24 cols 80; coaster top; echo ended.$?' screen >/dev/null";
    sandbox.ok(script);
    let screen = sandbox.read("screen");
    assert!(
        screen.matches("\x1b[?1049l").count() == 1 && !screen.contains("\x1b]0;"),
        "{screen:?}"
    );
}
