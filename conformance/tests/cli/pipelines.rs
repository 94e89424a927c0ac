//! Tasks that wait for others, priorities, and the pilots that they get.

use crate::EXAMPLES;
use crate::support::{Sandbox, json_lines, sorted};

/// The second simulation fails until it is `mended`.
const STAGES: &str = r#"{"name": "sum", "after": ["sim"], "command": "echo sum >>log"}
{"name": "prepare", "command": "echo prepare >>log"}
{"name": "sim", "after": "prepare", "command": "echo a >>log"}
{"name": "sim", "after": [2], "command": "[ -e mended ] && echo b >>log"}
{"name": "plot", "after": ["sum"], "command": "echo plot >>log"}
{"name": "tidy", "after_any": ["plot", "sim"], "command": "echo tidy >>log"}
"#;

#[test]
fn the_examples_run_in_their_order() {
    let sandbox = Sandbox::new();
    assert_eq!(
        sandbox.ok(&format!("coaster run -j4 '{EXAMPLES}/pipeline.jsonl'; ls")),
        "5050\ncoaster-runs\nsum\n"
    );
    let printed = sandbox.ok(&format!("coaster run -j1 '{EXAMPLES}/priorities.jsonl'"));
    assert_eq!(printed, "at once\nin turn\nwhen there is time\n");
}

#[test]
fn a_failure_holds_back_what_comes_after_it_until_it_is_run_again() {
    let sandbox = Sandbox::new();
    sandbox.write("t.jsonl", STAGES).sh("coaster run -j4 t.jsonl").exits(1);
    assert_eq!(
        sandbox.column("state"),
        ["cancelled", "done", "done", "failed", "cancelled", "done"]
    );
    assert_eq!(sandbox.column("error")[4], "held back by task 4 (sim), which failed");
    sandbox.sh("coaster resume --failed").exits(1);
    sandbox.ok("touch mended; coaster resume --failed");
    assert_eq!(sandbox.read("log"), "prepare\na\ntidy\nb\nsum\nplot\n");
}

#[test]
fn a_pipe_is_read_to_its_end_once_a_task_may_wait_for_later_ones() {
    for first in ["", r#"{"command": "true"}"#] {
        let sandbox = Sandbox::new();
        let stages = STAGES.replace("[2]", r#"["prepare"]"#);
        sandbox.write("t", format!("{first}\n{stages}")).write("mended", "");
        sandbox.sh("cat t | coaster run -j1 --jsonl -").exits(0).says("until stdin ends");
        assert_eq!(sandbox.read("log"), "prepare\na\nb\nsum\nplot\ntidy\n");
    }
}

#[test]
fn a_graph_outlives_its_core() {
    let sandbox = Sandbox::new();
    sandbox.write("t.jsonl", STAGES.replace("[ -e mended ]", "await '[ -e go ]'"));
    let script = "coaster run -j2 t.jsonl & await 'coaster status | grep \"2 done\" | grep \"1 running\"'; kill -9 $!; wait
        touch go; await 'grep b log'; coaster resume";
    sandbox.ok(script);
    assert_eq!(sandbox.read("log"), "prepare\na\nb\nsum\nplot\ntidy\n");
}

#[test]
fn a_cycle_or_an_unknown_name_is_refused_before_anything_is_submitted() {
    let refusal = |(old, new): (&str, &str)| {
        let sandbox = Sandbox::new();
        sandbox.write("t.jsonl", STAGES.replace(old, new));
        let said = sandbox.run_on("slurm", "t.jsonl").exits(2).stderr;
        assert!(sandbox.calls("sbatch").is_empty() && !sandbox.path("coaster-runs/001").exists());
        said
    };
    let mistakes = [
        (r#""after": [2]"#, r#""after": [5]"#),
        (r#""after": [2]"#, r#""after_any": "sim""#),
        (r#"["sum"]"#, r#"["summ"]"#),
        ("[2]", "[7]"),
        ("[2]", "[0]"),
        (r#""after": [2]"#, r#""nodes": 99"#),
        (r#""after": [2]"#, r#""ranks": 9999"#),
        (r#""after": [2]"#, r#""ranks": 40, "nodes": 2"#),
        (r#""after": [2]"#, r#""gpus": 1.5"#),
    ];
    insta::assert_snapshot!(mistakes.map(refusal).concat());
}

#[test]
fn a_service_chains_submissions_and_runs_failures_again() {
    let sandbox = Sandbox::new();
    sandbox.write("t.jsonl", STAGES);
    sandbox.write("cycle.jsonl", r#"{"name": "x", "after": ["x"], "command": "true"}"#);
    sandbox.write("more.jsonl", r#"{"after": ["plot"], "command": "echo more >>log"}"#);
    let script = "coaster serve --dir s -j2 --detach >/dev/null; trap 'coaster cancel s' EXIT
        coaster submit --dir s cycle.jsonl; echo $?
        coaster submit --dir s --wait t.jsonl; echo $?
        coaster submit --dir s --wait more.jsonl; echo $?
        coaster resume s --failed --retries 1; echo $?
        touch mended; coaster resume s --failed && coaster stop s; coaster status s --json >status";
    let ran =
        sandbox.sh(script).exits(0).says("cycle.jsonl:1: a cycle").says("queued 4 tasks again");
    assert_eq!(ran.stdout, "2\n1\n1\n2\n");
    assert_eq!(sandbox.read("log"), "prepare\na\ntidy\nb\nsum\nplot\nmore\n");
    let tasks = &json_lines(&sandbox.read("status"))[0]["tasks"];
    assert_eq!([&tasks["done"], &tasks["failed"], &tasks["cancelled"]], [7, 0, 0]);
}

#[test]
fn a_task_can_be_cancelled_while_it_waits_and_be_brought_back() {
    let sandbox = Sandbox::new();
    sandbox.write("t.jsonl", STAGES.replace("[ -e mended ]", "await '[ -e go ]'"));
    let script = "coaster run -j2 t.jsonl & await 'grep -x a log'; coaster cancel --task 1; touch go; wait $!";
    sandbox.sh(script).exits(1).says("cancelled 1 task");
    assert_eq!(sandbox.column("error")[4], "held back by task 1 (sum), which was cancelled");
    sandbox.ok("coaster resume --task 1");
    assert_eq!(sandbox.read("log"), "prepare\na\nb\ntidy\nsum\nplot\n");
}

#[test]
fn a_few_small_tasks_order_part_of_a_node_unless_more_follow() {
    let sandbox = Sandbox::new();
    sandbox.write("t.jsonl", STAGES);
    let asked = |options: &str| {
        let script = sandbox.run_on("slurm", &format!("--dry-run {options}")).exits(0).stdout;
        script
            .split("#SBATCH --ntasks-per-node=")
            .nth(1)
            .unwrap()
            .lines()
            .next()
            .unwrap()
            .to_owned()
    };
    let few = "--range 1-3 -- echo";
    let options = [few, "--range 1-5 -- echo", "t.jsonl", &format!("--set cores_per_node=8 {few}")];
    assert_eq!(options.map(asked), ["3", "8", "8", "8"]);
    let ran = sandbox.run_on("slurm", "--range 1-3 -- 'barrier 3; echo {}'").exits(0);
    assert!(sorted(&ran.stdout) == ["1", "2", "3"] && !ran.stderr.contains("warning"), "{ran:?}");
}

#[test]
fn tasks_with_fractions_share_a_gpu_also_after_a_crash() {
    let sandbox = Sandbox::new();
    let task = r#"'echo $CUDA_VISIBLE_DEVICES 1 >>log; await "[ -e go{} -o -e go ]"; echo $CUDA_VISIBLE_DEVICES -1 >>log'"#;
    let script = format!(
        "coaster run -j8 --set gpus_per_node=2 --gpus 0.5 --range 1-7 -- {task} &
        await '[ $(wc -l <log) = 4 ]'; kill -9 $!; wait; coaster resume & touch go3
        await '[ $(wc -l <log) = 6 ]'; touch go; wait $!"
    );
    sandbox.ok(&script);
    assert_eq!(crate::support::peaks(&sandbox.read("log")), [2, 2]);
}

#[test]
fn a_task_waits_for_the_writer_of_its_stdin_and_for_one_from_another_folder() {
    let sandbox = Sandbox::new();
    let tasks = r#"{"command": "seq 5", "stdout": "a", "priority": -1}
{"command": "wc -l", "stdin": "a"}"#;
    assert_eq!(sandbox.write("t.jsonl", tasks).ok("coaster run -j1 t.jsonl"), "5\n");
    let script =
        "coaster serve --dir s -j1 --detach >/dev/null; trap 'coaster cancel s' EXIT; mkdir sub
        (cd sub; coaster submit --dir ../s --wait --output a -- false)
        coaster submit --dir s --wait --input sub -- true";
    sandbox.sh(script).exits(1).says("held back by task 1");
}

#[test]
fn a_service_does_not_repeat_a_task_under_one_that_comes_after_it() {
    let script = "coaster serve --dir s -j1 --detach; trap 'coaster cancel s' EXIT
        coaster submit --dir s --wait -- true; coaster submit --dir s --after 1 -- sleep 100
        coaster resume s --task 1";
    Sandbox::new().sh(script).exits(2).says("task 2 comes after task 1, and may have started");
}
