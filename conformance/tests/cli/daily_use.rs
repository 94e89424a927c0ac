//! Coming back to a run: what it says of itself, why a task waits, changing it, and clearing up.

use serde_json::json;

use crate::support::{Sandbox, at_once};

#[test]
fn results_have_the_job_id_that_the_task_itself_saw() {
    let cases = [
        ("slurm", "$SLURM_JOB_ID"),
        ("pbspro", "$PBS_JOBID"),
        ("torque", "$PBS_JOBID"),
        ("sge", "$JOB_ID"),
        ("lsf", "$LSB_JOBID"),
    ];
    at_once(cases, |(scheduler, variable)| {
        let sandbox = Sandbox::new();
        let seen = sandbox.run_on(scheduler, &format!("-- 'echo {variable}'")).exits(0).stdout;
        assert_eq!(sandbox.column("job_id"), [seen.trim()], "{scheduler}");
    });
    at_once(
        [("slurm", "1_2"), ("pbspro", "1[2].head"), ("sge", "1.2"), ("lsf", "1[2]")],
        |(scheduler, end)| {
            let sandbox = Sandbox::new();
            sandbox.run_on(scheduler, "--cores 8 --range 1-2 -- 'barrier 2 # {}'").exits(0);
            let ids = sandbox.column("job_id");
            assert!(ids.iter().any(|id| id.as_str().unwrap().ends_with(&end[1..])), "{ids:?}");
        },
    );
}

#[test]
fn a_run_says_how_it_was_started_and_what_its_pilots_cost() {
    let sandbox = Sandbox::new();
    sandbox.run_on("slurm", "--cores 8 -- sleep 1").exits(0).says(" core-hours on slurm");
    let status = sandbox.json("coaster status --json");
    assert_eq!(status["command"], "coaster run --scheduler slurm --cores 8 -- sleep 1");
    let seconds = status["ended"].as_f64().unwrap() - status["started"].as_f64().unwrap();
    let core_seconds = 3600.0 * status["core_hours"].as_f64().unwrap();
    assert!((8.0..=8.0 * seconds).contains(&core_seconds), "{status}");
    assert_eq!(status["sites"][0]["scheduler"], "slurm");

    sandbox.ok("coaster run -j1 --dir mine -- true; coaster run -j1 -- true; echo spoilt >coaster-runs/002/run.db");
    let list = sandbox.json("coaster list --json");
    let states = list.as_array().unwrap().iter().map(|run| json!([run["run"], run["state"]]));
    let expected = json!([
        ["coaster-runs/002", "unreadable"],
        ["coaster-runs/001", "finished"],
        ["mine", "finished"]
    ]);
    assert_eq!(serde_json::Value::from_iter(states), expected);
    assert_eq!(list[1]["core_hours"], status["core_hours"]);
}

#[test]
fn the_new_commands_read_every_format() {
    for format in 1..=5 {
        let script = format!(
            "set -e; cp -r {}/tests/fixtures/format-{format} old; cd old; [ -e run.db ] || cd \"$(dirname \"$(find . -name run.db | head -1)\")\"
            before=$(cksum run.db); coaster status . --json | grep -q core_hours; coaster top . | grep -q Slowest
            coaster explain . --task 1 | grep -q 'asks for'; coaster resume . --failed --dry-run -j1 >/dev/null; [ \"$before\" = \"$(cksum run.db)\" ]",
            env!("CARGO_MANIFEST_DIR")
        );
        Sandbox::new().on("slurm", &script).exits(0);
    }
}

#[test]
fn every_command_takes_its_run_by_position_or_by_dir() {
    let script = "set -e; coaster serve a -j1 --detach; coaster serve --dir b -j1 --detach
        for run in a '--dir b'; do
            echo true >t; coaster submit $run t; coaster submit $run --range 1-2 -- true
            for command in wait status results output top report api; do coaster $command $run; done
            coaster explain $run --task 1; coaster resume $run --task 1; coaster slurm $run -- squeue
            coaster cancel $run --task 1; coaster stop $run; coaster clean $run
        done >/dev/null; ls";
    assert!(Sandbox::new().ok(script).ends_with("\nreport.html\nt\n"));
}

#[test]
fn the_summary_groups_failures_and_its_hints_work_as_printed() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "t",
        "[ -e go ] || { echo first >&2; echo last >&2; exit 4; }\n".repeat(3)
            + "[ -e go ] || exit 5\n",
    );
    let said = sandbox.sh("coaster run -j1 --dir 'my run' t").exits(1).stderr;
    let groups = "3 tasks, such as task 1 ([ -e go ] || { echo first >&2; echo last >&2; exit 4; }): exit code 4\n    \
        stderr: last\n  task 4 ([ -e go ] || exit 5): exit code 5\n";
    assert!(
        said.contains(groups) && said.ends_with("coaster resume 'my run' --failed\n"),
        "{said}"
    );
    let hints =
        Vec::from_iter(said.lines().filter_map(|line| Some(&line[line.find(" coaster ")?..])));
    assert_eq!(hints.len(), 3);
    sandbox.ok(&format!("set -e; touch go\n{}", hints.join("\n")));
    sandbox.sh("coaster run -j1 --timeout 1s -- sleep 99").exits(1).says("--failed --timeout 2s\n");
}

#[test]
fn the_summary_shows_other_last_words_behind_the_same_exit_code() {
    let command = "coaster run -qj1 -- 'echo {} >&2; exit 1' ::: 'no row 1' 'no row 22' empty";
    let words = "stderr: no row 1\n    stderr of task 3: empty\n  all failures";
    Sandbox::new().sh(command).exits(1).says(words);
}

#[test]
fn a_command_that_finds_no_run_names_one_beside_it() {
    let script = "coaster run -qj1 --dir camp -- true; coaster results";
    Sandbox::new().sh(script).exits(2).says("such as camp");
}

#[test]
fn explain_says_why_a_task_waits() {
    let sandbox = Sandbox::new();
    let tasks = r#"{"name": "sim", "command": "true"}
        {"name": "sim", "command": "true"}
        {"name": "sum", "after": "sim", "command": "true"}"#;
    sandbox.write("t.jsonl", tasks);
    let script = "sbatch -N2 -n16 --wrap 'sleep 999'; coaster run --scheduler slurm --detach t.jsonl >/dev/null
        await 'coaster explain --task 1 | grep \"cores.*in the queue\"'; coaster explain --task 3
        coaster stop --drain; coaster explain --task 1; scancel 1";
    let text = sandbox.on("slurm", script).exits(0).stdout;
    assert!(text.contains("  task 1 (sim), which is queued\n"), "{text}");
    assert!(text.contains("Nothing runs, since the run is stopped"), "{text}");
}

#[test]
fn a_live_run_moves_to_another_queue_and_keeps_that_when_resumed() {
    let sandbox = Sandbox::new();
    let script = r#"set -e; blocker=$(sbatch --parsable -N2 -n16 --wrap 'sleep 999')
        coaster run --scheduler slurm --queue project --set max_pilots=1 --detach --cores 8 --time 20m \
            --range 1-2 -- 'barrier 2; echo $SLURM_JOB_PARTITION # {}' >/dev/null
        await 'squeue | grep project'
        for key in queue=nope queue=debug pin=true; do coaster set $key || echo refused; done
        coaster set queue=batch; await '! squeue | grep project'; scancel $blocker
        await 'coaster status | grep "1 running"'; coaster set coaster-runs/001 max_pilots=2
        coaster wait; coaster output; coaster resume --task 1
        coaster resume --task 1 --queue project; coaster resume --task 1"#;
    let ran = sandbox.on("slurm", script).exits(0).says("asks for 20m").says("cannot change while");
    assert_eq!(ran.stdout, "refused\n".repeat(3) + &"batch\n".repeat(3) + &"project\n".repeat(2));
}

#[test]
fn stop_says_what_it_waits_for() {
    let script = "coaster run -j1 --detach --range 1-3 -- 'await \"grep -q waiting said\" # {}'
        await 'coaster status | grep \"1 running\"'; coaster stop 2>said; cat said >&2";
    Sandbox::new().sh(script).exits(0).says("waiting for 1 running task and 2 queued");
}

#[test]
fn a_dry_resume_shows_what_is_left_and_changes_nothing() {
    let sandbox = Sandbox::new();
    let script = "coaster run -q --scheduler slurm --range 1-3 -- test {} = 2; sum() { find coaster-runs -type f | sort | xargs cksum; }
        sum >before; coaster resume --failed --dry-run --cores 8; sum | diff before -";
    let text = sandbox.on("slurm", script).exits(0).stdout;
    assert!(
        text.starts_with(
            "2 tasks. Nothing was submitted.\n  test 1 '=' 2  # task 1\n  test 3 '=' 2  # task 3\n"
        ),
        "{text}"
    );
    assert!(text.contains("2 pilots at first") && sandbox.calls("sbatch").len() == 1, "{text}");
}

#[test]
fn clean_spares_what_is_new_or_live_or_has_pilots_and_the_users_files() {
    let sandbox = Sandbox::new();
    let script = r#"set -e; coaster run -qj1 -- true; coaster run -qj1 -- touch coaster-runs/002/run.db.mine
        for _ in 3 4; do coaster run --scheduler slurm --detach -- 'touch started; sleep 999' >/dev/null; await 'rm started'; done
        kill -9 "$(grep -Po '"pid":\K\d+' coaster-runs/004/access/owner.1)"; await 'coaster status | grep dead'
        coaster clean; coaster clean --older-than 0s --dry-run >/dev/null; coaster clean --older-than 0s
        coaster clean coaster-runs/00[34] || echo $?; ls -A coaster-runs coaster-runs/002
        coaster cancel coaster-runs/003; coaster cancel coaster-runs/004"#;
    let ran =
        sandbox.on("slurm", script).exits(0).says("003 is live").says("004 may still have pilots");
    let left = "coaster-runs:\n.gitignore\n002\n003\n004\n\ncoaster-runs/002:\nrun.db.mine\n";
    assert_eq!(ran.stdout, format!("coaster-runs/001\ncoaster-runs/002\n2\n{left}"));
    assert!(sandbox.read("coaster-runs/.gitignore").ends_with("\n*\n"));
}
