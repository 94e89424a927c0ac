//! `coaster slurm`: its service, and what Slurm has no answer to. The table has the rest.

use crate::support::{FAMILIES, Ran, Sandbox, at_once, sorted};
use crate::{EXAMPLES, table};

/// After a first job, `learn_ids` sets `$j`, so that `${j}02` is the job of task 2.
const HELPERS: &str = r#"learn_ids() { j=$(squeue -h -t all -o %A | head -c7); }
kill_core() {
    local pid=$(grep -ho '"pid":[0-9]*' $(ls -v r/access/owner.* | tail -1) | cut -d: -f2)
    kill -9 $pid; await "gone $pid"
}"#;

/// The text, with each job's id turned into its task's.
fn with_task_ids(text: &str) -> String {
    let id = regex_lite::Regex::new(r"\b[1-8][0-9]{6}(?:0([0-9])|([0-9]{2}))").unwrap();
    id.replace_all(text, "$1$2").into_owned()
}

fn in_task_ids(mut ran: Ran) -> Ran {
    (ran.stdout, ran.stderr) = (with_task_ids(&ran.stdout), with_task_ids(&ran.stderr));
    ran
}

/// Runs a script under `coaster slurm`, with the run `r`.
pub(crate) fn under(sandbox: &Sandbox, options: &str, script: &str) -> Ran {
    sandbox.write("../inner", format!("{HELPERS}\n{script}"));
    in_task_ids(sandbox.sh(&format!("coaster slurm --dir r {options} -- bash ../inner")))
}

fn on_mock(sandbox: &Sandbox, cluster: &str, options: &str, script: &str) -> Ran {
    sandbox.write("../inner", format!("{HELPERS}\n{script}"));
    in_task_ids(sandbox.on(cluster, &format!("coaster slurm --dir r {options} -- bash ../inner")))
}

#[test]
fn the_table_gives_what_real_slurm_gave() {
    let (sandbox, lines) = (Sandbox::new(), table::lines(|line| !line.ends_with("# slow")));
    sandbox.write("compare", table::COMPARE).write("lines", &lines);
    let ran =
        sandbox.on("slurm --set nodes.gpus=2", &format!("AT_ONCE=8 {}", table::THROUGH_PILOTS));
    table::assert_as_recorded(&lines, &ran.exits(0).stdout);
}

#[test]
fn an_array_leaves_the_same_files_both_ways() {
    let sandbox = Sandbox::new();
    let script = format!(
        "mkdir logs; sbatch --array=1-20 {EXAMPLES}/slurm/array.sh; await '! squeue -h | grep .'; cat $(ls -v logs/*) >real; rm logs/*
        coaster slurm --scheduler slurm -- sbatch --array=1-20 {EXAMPLES}/slurm/array.sh && cat $(ls -v logs/*) | cmp - real"
    );
    sandbox.on("slurm", &script).exits(0);
    assert!(sandbox.read("real").ends_with("361\n400\n") && sandbox.calls("sbatch").len() <= 5);
}

#[test]
fn it_exits_as_its_command_does_once_the_jobs_and_theirs_have_ended() {
    let sandbox = Sandbox::new();
    let script = r#"sbatch -Q -J parent --wrap 'sleep 0.5; sbatch -Q --wrap "sleep 0.5; touch child"; exit 4'
        sbatch -Q -d afterany:$(sbatch --parsable -H --wrap 'touch held') --wrap 'touch held'; exit 7"#;
    let ran = under(&sandbox, "-j2", script).exits(7);
    ran.says("task 1 (parent): exit code 4").says("nothing is left but 2 held jobs");
    assert_eq!(
        sandbox.ok("ls child held 2>/dev/null; coaster status r | grep -o 'tasks: 2 queued'"),
        "child\ntasks: 2 queued\n"
    );
    sandbox.sh("coaster slurm -j1 --dir r -- no-such-program").exits(2).says("no-such-program");
    sandbox.sh("coaster slurm --scheduler slurn -- true").exits(2).says("did you mean `slurm`?");
}

#[test]
fn ctrl_c_cancels_the_jobs_and_sigterm_leaves_them_to_end() {
    at_once(
        [("INT", 130, "CANCELLED"), ("TERM", 143, "COMPLETED\nCOMPLETED")],
        |(signal, code, state)| {
            let script = format!(
                r#"set -m; coaster slurm -j1 --dir r -- sbatch -Q --wait --wrap 'touch up; until [ -e go ]; do sleep 0.1; done; sbatch --wrap true' &
            await '[ -e up ]'; kill -{signal} $!; wait $!; echo $?; touch go
            await '! coaster status r | grep "r: running"'; r/coaster-slurm-bin/sacct -nXP -o State | cut -d' ' -f1"#
            );
            assert_eq!(Sandbox::new().ok(&script), format!("{code}\n{state}\n"));
        },
    );
}

#[test]
fn a_site_that_refuses_its_pilots_is_not_waited_for() {
    let sandbox = Sandbox::new();
    let cluster = "slurm --set faults.refuse_all='no more money'";
    on_mock(&sandbox, cluster, "--scheduler slurm", "sbatch --wrap true")
        .exits(3)
        .says("no more money");
}

#[test]
fn jobs_outlive_their_core_and_are_never_unknown() {
    let sandbox = Sandbox::new();
    sandbox.ok("coaster serve -j2 --dir r --detach");
    let script = r#"set -e; trap 'touch go; coaster cancel r' EXIT
        sbatch -Q --wait --wrap 'exit 3' || learn_ids
        sbatch -Q --wrap 'echo x >>starts; until [ -e go ]; do sleep 0.1; done; exit 5'
        sbatch -Q -d afternotok:${j}02 --wrap 'touch after'
        sbatch -Q --wait -d afterany:${j}03 --wrap 'exit 6' & waiter=$!
        await '[ -e starts ] && squeue -j ${j}04'; kill_core
        sacct -nXP -o JobID,State,ExitCode -j ${j}01
        squeue -h -j ${j}02 >said 2>&1 && exit 1
        squeue -h -o '%i %T' -j ${j}02 & asker=$!
        sbatch --parsable -H --wrap true >id &
        coaster serve --dir r --detach >/dev/null; wait $asker $!; cat id
        touch go; wait $waiter || echo $?
        sacct -nXP -o JobID,State,ExitCode -j ${j}02,${j}03; cat starts"#;
    let ran = under(&sandbox, "", script).exits(0);
    assert_eq!(ran.stdout, "1|FAILED|3:0\n2 RUNNING\n5\n6\n2|FAILED|5:0\n3|COMPLETED|0:0\nx\n");
    assert!(
        sandbox.read("said").ends_with("squeue: error: Socket timed out on send/recv operation\n")
    );
}

#[test]
fn its_own_core_is_started_again_and_no_job_is_lost_or_doubled() {
    let sandbox = Sandbox::new();
    let script = r#"for loop in a b c; do
            for i in $(seq 15); do sbatch --parsable -o /dev/null --wrap "echo $loop$i >>ran" || exit; done >>ids &
        done
        for count in 5 20; do await "[ \$(wc -l <ids) -ge $count ] && scontrol ping"; kill_core; done; wait"#;
    under(&sandbox, "-j2", script).exits(0).says("has died, and is started again");
    assert_eq!(sandbox.ok("sort -nu ids | wc -l; sort -u ran | wc -l; wc -l <ran"), "45\n45\n45\n");
}

#[test]
fn a_core_that_is_started_among_the_look_alikes_finds_the_real_commands() {
    let sandbox = Sandbox::new();
    let script =
        "coaster run --scheduler slurm -- 'echo $LRM_MOCK_NODE' | cut -c1-4; sacct -n | wc -l";
    assert_eq!(on_mock(&sandbox, "slurm", "-j1", script).exits(0).stdout, "node\n0\n");
}

#[test]
fn a_job_has_steps_on_its_nodes_and_nothing_of_its_pilot() {
    at_once(FAMILIES, |(scheduler, _)| {
        let sandbox = Sandbox::new();
        sandbox.write(
            "job.sh",
            r#"#!/bin/bash
            env | grep -E '^(PBS_|SGE_[^RC]|NSLOTS|NCPUS|JOB_ID|SLURM_(ARRAY|STEP)|PMI|COASTER_MPIRUN)'
            echo "$JOB_NAME" "$FROM_SETUP" $SLURM_JOB_ID
            srun sh -c 'echo $SLURM_PROCID $(squeue -h -o %i) $(echo $SLURMD_NODENAME | cut -c1-4)' | sort
            srun -n2 -N2 sh -c 'echo $SLURMD_NODENAME' | sort -u | wc -l
            scancel $SLURM_JOB_ID; sleep 200"#,
        );
        let options = format!(
            "--scheduler {scheduler} --set max_nodes=2 --set 'setup=export FROM_SETUP=yes'"
        );
        let script = "JOB_NAME=mine sbatch -Q --wait -o out -e err -N2 -n3 job.sh; sbatch -Q --wait --wrap true";
        on_mock(&sandbox, scheduler, &options, script).exits(0);
        assert_eq!(
            with_task_ids(&sandbox.read("out")),
            "mine yes 1\n0 1 node\n1 1 node\n2 1 node\n2\n",
            "{}",
            sandbox.read("err")
        );
        assert_eq!(sandbox.ok("coaster results r | grep -c '\"attempts\":1'"), "2\n");
    });
}

#[test]
fn a_time_keeps_no_job_out_of_a_pilot_unless_it_is_trusted() {
    let sandbox = Sandbox::new();
    let script = "sbatch -Q --wait -t 3-0 --wrap true; echo $?; sbatch -t 3-0 --time-min=2-0 --wrap true; echo $?";
    assert_eq!(on_mock(&sandbox, "slurm", "--scheduler slurm", script).exits(0).stdout, "0\n1\n");
    let ran = on_mock(
        &sandbox,
        "slurm",
        "--trust-time",
        "sbatch -Q --wait -t 30 --wrap true && sbatch -t 3-0 --wrap true",
    );
    ran.exits(1).says("sbatch: error: the job asks for 72h").says("raise pilot_time");
}

#[test]
fn a_warning_comes_before_the_limit() {
    let script =
        r#"sbatch -Q --wait -t 1 --signal=B:USR1@57 --wrap 'trap "exit 9" USR1; sleep 200 & wait'"#;
    under(&Sandbox::new(), "-j1", script).exits(9);
}

#[test]
fn a_job_whose_pilot_ends_is_requeued_unless_it_may_not_be() {
    let sandbox = Sandbox::new();
    let script = r#"job='echo $SLURM_JOB_ID ${SLURM_RESTART_COUNT:-0} >>starts; [ $SLURM_RESTART_COUNT ] || sleep 200'
        sbatch -Q --wrap "$job"; sbatch -Q --no-requeue --wrap "$job"
        await '[ $(wc -l <starts) = 2 ]'; PATH=${PATH#*:} scancel --me
        await '! squeue -h | grep .'; sacct -nXP -o State"#;
    let ran = on_mock(&sandbox, "slurm", "--scheduler slurm", script).exits(0);
    assert_eq!(ran.stdout, "COMPLETED\nNODE_FAIL\n");
    assert_eq!(sorted(&with_task_ids(&sandbox.read("starts"))), ["1 0", "1 1", "2 0"]);
}

#[test]
fn a_step_that_loses_a_node_never_passes_for_complete() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "job.sh",
        r#"#!/bin/bash
        srun sh -c 'echo $LRM_MOCK_NODE >rank$SLURM_PROCID; [ $SLURM_PROCID = 0 ] || sleep 200' && touch passed"#,
    );
    let script = r#"sbatch -Q --wait --no-requeue -N2 job.sh & await '[ -s rank0 ] && [ -s rank1 ]'
        lrm-mock lose-node $(cat rank1); wait $! || echo failed; sacct -nXP -o State; ls passed"#;
    let ran = on_mock(&sandbox, "slurm", "--scheduler slurm --set max_nodes=2", script).exits(2);
    assert_eq!(ran.stdout, "failed\nNODE_FAIL\n", "{}", ran.stderr);
}

#[test]
fn a_job_is_requeued_from_outside_while_it_runs_and_after_its_end() {
    let sandbox = Sandbox::new();
    let script = r#"sbatch -Q --wrap 'echo ${SLURM_RESTART_COUNT:-0} >>starts; [ $SLURM_RESTART_COUNT ] || sleep 200'
        learn_ids; sbatch -Q -d afterok:${j}01 --wrap 'echo after >>starts'
        await '[ -e starts ]'; scontrol requeue ${j}01; await '! squeue -h | grep .'; scontrol requeue ${j}01"#;
    under(&sandbox, "-j2", script).exits(0);
    assert_eq!(sandbox.read("starts"), "0\n1\nafter\n2\n");
}

#[test]
fn an_arrays_limit_holds_through_a_slow_element_cancellations_and_a_rerun() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "job.sh",
        r#"#!/bin/bash
        echo node 1 >>log; [ $SLURM_ARRAY_TASK_ID != 1 ] || await '[ -e done.9 ]'
        sleep 0.2; touch done.$SLURM_ARRAY_TASK_ID; echo node -1 >>log; [ -e mended ]"#,
    );
    let script =
        "id=$(sbatch --parsable -H --array=1-9%2 job.sh); scancel ${id}_[3-5]; scontrol release $id
        sbatch -Q -d afterok:${id}_9 --wrap 'touch after'";
    under(&sandbox, "-j8", script).exits(0).says("held back by job 9_9, which is FAILED");
    sandbox.sh("touch mended; coaster resume r --failed").exits(1);
    assert_eq!(crate::support::peaks(&sandbox.read("log")), [2]);
    assert_eq!(sandbox.ok("grep -c ' 1' log; ls after"), "12\nafter\n");
}

#[test]
fn scripts_names_and_arguments_stay_text() {
    let sandbox = Sandbox::new();
    let script = r#"name=$'$(touch bad) `touch bad`; "é"\n%j'
        printf '#!/bin/bash\nprintf "%%s|" "$SLURM_JOB_NAME" "$V" "$@" # \xff\n' >'a $job.sh'
        sbatch -Q --wait -J "$name" --export=ALL,V='$HOME *' -o '$(touch bad).out' 'a $job.sh' '*' '' $'\xff'
        cmp '$(touch bad).out' <(printf '%s|' "$name" '$HOME *' '*' '' $'\xff') && [ ! -e bad ] &&
        squeue -h -t all -n "$name" -o %j"#;
    assert_eq!(
        under(&sandbox, "-j1", script).exits(0).stdout,
        "$(touch bad) `touch bad`; \"é\"\\n%j\n"
    );
}

#[test]
fn what_would_change_the_result_is_refused_by_name_and_the_rest_is_logged_once() {
    let sandbox = Sandbox::new();
    let script = r#"for option in -wn1 --licenses=x --gres=shard:1; do sbatch $option --wrap true && exit 1; done
        printf '#!/bin/sh\n\n#SBATCH --deadline=noon\n' | sbatch; printf '#!/bin/sh\n#PBS -l nodes=2\n' | sbatch
        printf '\xef\xbb\xbf#!/bin/sh\n' | sbatch; SBATCH_OVERCOMMIT=1 sbatch --wrap true
        printf '#!/bin/sh\r#SBATCH -c2\r' | sbatch
        (echo '#!/bin/sh'; yes | head -c 5M) | sbatch; sbatch -a 0-100000 --wrap true; srun true; sstat 1; scontrol hold 1
        for i in 1 2; do sbatch -Q --mail-type=END -C fast --wrap true; done
        sbatch -Q --wait -D /nowhere --wrap 'touch /tmp/ran'; sacct -nX | wc -l"#;
    let mut ran = under(&sandbox, "-j1", script).exits(0);
    assert_eq!(ran.stdout, "3\n");
    for words in [
        "sbatch: error: --nodelist is not supported",
        "--licenses is not",
        "--gres=shard:1 is not",
        "--deadline is not supported by coaster slurm\nsbatch: error: that is in line 3",
        "a #PBS directive",
        "byte order mark",
        "old Mac line breaks",
        "it comes from SBATCH_OVERCOMMIT",
        "longer than 4 MiB",
        "Invalid job array specification",
        "srun outside a job",
        "sstat is not",
        "`scontrol hold` is not",
        "--chdir /nowhere: No such file",
    ] {
        ran = ran.says(words);
    }
    assert_eq!(
        sandbox.ok("grep -o 'sbatch --.* only' r/coaster.log"),
        "sbatch --mail-type only\nsbatch --constraint only\n"
    );
}

#[test]
fn the_reference_treats_each_option_of_sbatch_as_the_program_does() {
    let help = under(&Sandbox::new(), "-j1", "sbatch --help").exits(0).stdout;
    let lists = Vec::from_iter(help.split("\n\n").skip(1));
    let page = include_str!("../../../docs/slurm-options.md").split("## ").nth(1).unwrap();
    let mut count = 0;
    for row in page.lines().filter(|line| line.starts_with('|')) {
        for (cell, list) in row.split('|').skip(2).zip(&lists) {
            for option in
                cell.split('`').filter(|word| word.starts_with("--") && !word.ends_with('-'))
            {
                let option = option.split('=').next().unwrap();
                let is_shown = ["--partition", "--gres"].contains(&option);
                assert!(
                    is_shown || list.split_whitespace().any(|it| it == option),
                    "{option} is not in {list}"
                );
                count += 1;
            }
        }
    }
    assert!(count > 60);
}

#[test]
fn on_a_remote_site_a_job_runs_in_the_workdir_and_can_requeue_itself() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "sites.toml",
        "[site.far]\nssh = 'head'\nworkdir = '~/far'\nremote_command = '~/coaster'",
    );
    sandbox.ok("ln -s $(which coaster) coaster");
    let script = r#"SECRET=mine sbatch -Q --wait --open-mode=append -N2 --export=ALL,GIVEN=yes -o out -e err --wrap '
            echo $(basename $PWD) $SECRET $GIVEN; srun echo step
            [ $SLURM_RESTART_COUNT ] || { scontrol requeue $SLURM_JOB_ID; sleep 200; }
            squeue 2>&1 | head -1'"#;
    on_mock(&sandbox, "slurm", "", script).exits(0);
    let once = "far yes\nstep\nstep\n";
    let last = "squeue: error: Unable to contact slurm controller (connect failure)\n";
    assert_eq!(sandbox.read("far/out"), format!("{once}{once}{last}"));
}

#[test]
fn two_runs_in_one_folder_keep_their_outputs_apart() {
    let script = "for i in 1 2; do coaster slurm -j1 -- sbatch -Q --wrap \"echo $i\"; done; sort slurm-*.out";
    assert_eq!(Sandbox::new().ok(script), "1\n2\n");
}

#[test]
fn an_empty_filter_chooses_no_job() {
    let script = r#"id=$(sbatch --parsable -H --wrap true)
        for option in -n -u -t -p -A; do scancel $option ''; done; scancel ''; scontrol release ''; scontrol requeue
        squeue -h -o '%T %r'; scancel $id"#;
    assert_eq!(under(&Sandbox::new(), "-j1", script).exits(0).stdout, "PENDING JobHeldUser\n");
}

#[test]
fn a_requeued_job_brings_back_no_job_that_was_cancelled_behind_it() {
    let script = r#"id=$(sbatch --parsable -H --wrap '[ $SLURM_RESTART_COUNT ]'); sbatch -Q -d afterok:$id --wrap true
        scontrol release $id; await '! squeue -h | grep .'
        scontrol requeue $id; await '! squeue -h | grep .'; sacct -nXP -o State | cut -d' ' -f1"#;
    assert_eq!(under(&Sandbox::new(), "-j1", script).exits(0).stdout, "COMPLETED\nCANCELLED\n");
}

#[test]
fn a_login_shell_has_the_look_alikes_and_the_submitters_limits() {
    let sandbox = Sandbox::new();
    let script = r#"printf '#!/bin/bash -l\nsqueue -h -o %%T; ulimit -Ss\n' >job.sh
        ulimit -Ss 20000; sbatch -Q --wait -o out job.sh; tail -2 out"#;
    assert_eq!(under(&sandbox, "-j1", script).exits(0).stdout, "RUNNING\n20000\n");
}

#[test]
fn a_step_takes_a_large_input_and_ends_what_its_tasks_leave_behind() {
    let script = r#"sbatch -Q --wait -n2 -o out --wrap 'head -c 8M /dev/zero | srun wc -c; srun -n1 sh -c "sleep 200 & echo left"'
        cat out"#;
    assert_eq!(under(&Sandbox::new(), "-j2", script).exits(0).stdout, "8388608\n8388608\nleft\n");
}

#[test]
fn a_job_may_submit_when_its_run_is_resumed() {
    let sandbox = Sandbox::new();
    let script = r#"sbatch -Q --wrap '[ -e mended ] && sbatch -Q --wrap "touch child"'"#;
    under(&sandbox, "-j1", script).exits(0);
    sandbox.ok("touch mended; coaster resume r --failed; ls child");
}
