//! Starts that go on side by side, and starts that hang.

use serde_json::json;

use crate::support::Sandbox;

/// Whoever runs `slow` waits in the kernel, as on a file system that hangs, until `go` exists or
/// the script ends. `blocked` is made once somebody does. Only `$far` puts it on tasks' `PATH`, since
/// the core reads the programs that it can find.
const HANGING_FILE: &str = r#"mkdir far; cp /bin/true far/slow; far="--set env.PATH=far:$PATH"
perl -e 'open my $file, "<", "far/slow" or die; $SIG{IO} = sub { open my $sign, ">", "blocked" };
    fcntl $file, 1024, 1 or die $!; open my $sign, ">", "ready";
    select undef, undef, undef, 0.02 until -e "go"' &
trap 'touch go; wait' EXIT; await '[ -e ready ]'
"#;

#[test]
fn starts_that_hang_hold_up_no_other() {
    let sandbox = Sandbox::new();
    // More of them than a worker has threads at first.
    sandbox.write("tasks", "slow\n".repeat(40) + "await 'coaster status | grep \"41 running\"'; await '[ -e blocked ]'; echo on; touch go\n");
    assert_eq!(
        sandbox.ok(&format!("{HANGING_FILE} coaster run $far -j 41 --timeout 30s tasks")),
        "on\n"
    );
}

#[test]
fn a_start_that_hangs_can_be_cancelled_and_times_out() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "t.jsonl",
        "{\"command\": \"slow\"}\n{\"command\": \"slow\", \"timeout\": \"1s\"}\n",
    );
    sandbox.ok(&format!(
        "{HANGING_FILE} coaster run $far --detach -j 2 t.jsonl; await '[ -e blocked ]'
        coaster cancel --task 1; coaster stop; :"
    ));
    assert_eq!(sandbox.column("state"), ["cancelled", "failed"]);
    assert_eq!(sandbox.column("error")[1], "timed out after 1s");
}

#[test]
fn tasks_that_start_side_by_side_each_get_their_own_directory_and_umask() {
    let sandbox = Sandbox::new();
    let task = |n| json!({"command": "echo ${PWD##*/} $(cat name) $(umask)", "cwd": format!("{}", n % 10), "stderr": format!("{n}.err")});
    for (file, first) in [("a.jsonl", 0), ("b.jsonl", 200)] {
        sandbox
            .write(file, String::from_iter((first..first + 200).map(|n| format!("{}\n", task(n)))));
    }
    let said = sandbox.ok(
        "for n in $(seq 0 9); do mkdir $n; echo $n >$n/name; done; coaster serve --dir r --detach -j 16 >/dev/null
        (umask 077; coaster submit --dir r --wait a.jsonl | awk '$1 == $2 { print $3 }' | uniq -c >a) &
        (umask 002; coaster submit --dir r --wait b.jsonl | awk '$1 == $2 { print $3 }' | uniq -c >b); wait
        coaster stop r; cat a b; stat -c %a 9/199.err 9/399.err",
    );
    assert_eq!(
        Vec::from_iter(said.split_whitespace()),
        ["200", "0077", "200", "0002", "600", "664"]
    );
}

#[test]
fn a_program_that_was_just_copied_runs_while_others_start() {
    let run = "cp /bin/true tool; coaster run -j 32 --set staging=copy --input tool --range 1-500 -- ./tool";
    Sandbox::new().ok(run);
}

#[test]
fn a_pilot_of_one_node_becomes_its_worker_and_still_logs_its_end() {
    let task = "'guardian=$(ps -o ppid= $PPID); ps -o args= $(ps -o ppid= $guardian) | cut -c1-8'";
    let script = format!(
        "coaster run --scheduler slurm --dir r -- {task}; await 'grep exited r/pilots/1.log'"
    );
    assert_eq!(Sandbox::new().on("slurm", &script).exits(0).stdout, "lrm-mock\n");

    let broken = "cp -L $(which coaster) .; ./coaster run --scheduler slurm --set 'setup=chmod a-x coaster' -- true";
    Sandbox::new()
        .on("slurm", broken)
        .exits(3)
        .says("exited with code 126 before a worker connected");
}
