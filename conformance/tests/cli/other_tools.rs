//! Input that was written for a scheduler or another task runner.

use crate::support::{Ran, Sandbox};

#[track_caller]
fn assert_warns_once(ran: Ran, words: &str) {
    let ran = ran.exits(0).says(words);
    assert_eq!(ran.stderr.matches("warning: ").count(), 1, "{}", ran.stderr);
}

#[test]
fn directives_and_variables_of_other_runners_are_refused_with_what_to_write() {
    let sandbox = Sandbox::new();
    for (line, words) in [
        ("#DISBATCH PREFIX cd sub;", "on each line"),
        ("  #disbatch barrier", "split the file"),
        ("#SWARM -t 4", "--cores"),
        ("echo $LAUNCHER_JID", "$COASTER_TASK_ID"),
        ("echo \"${DISBATCH_STREAM_INDEX}\"", "$COASTER_TASK_ID"),
        ("echo $((PARALLEL_JOBSLOT - 1))", "$COASTER_SLOT"),
    ] {
        sandbox.write("list", format!("touch ran\n{line}\n"));
        sandbox.sh("coaster run -j1 list").exits(2).says("list:2: ").says(words);
    }
    sandbox.sh("coaster run -j1 -- 'touch ran$PARALLEL_SEQ' ::: a").exits(2).says("PARALLEL_SEQ");
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn a_variable_of_another_runner_is_fine_once_it_is_set() {
    let sandbox = Sandbox::new();
    sandbox.write("list", "# swarm - of bees\nLAUNCHER_JID=1; echo $LAUNCHER_JID $PARALLEL_SEQ\n");
    let ran = sandbox.sh("PARALLEL_SEQ=2 coaster run -j1 list").exits(0);
    assert!(ran.stdout == "1 2\n" && !ran.stderr.contains("warning"), "{ran:?}");
    for line in ["echo ${LAUNCHER_JID:-1}", "echo '$LAUNCHER_JID'", "echo $SGE_TASK_ID"] {
        assert_warns_once(sandbox.write("list", line).sh("coaster run -j1 list"), "is not set");
    }
    sandbox.write("task.sh", "echo $LAUNCHER_JID");
    assert_warns_once(sandbox.sh("coaster run -j1 -- sh task.sh"), "task.sh: $LAUNCHER_JID is not");
}

#[test]
fn a_job_script_is_refused_as_a_list_of_tasks() {
    let sandbox = Sandbox::new();
    for directive in
        ["#SBATCH -n 4", "#SBATCH\t--time=1", "#PBS -l nodes=1", "#$ -cwd", "#BSUB -n 1"]
    {
        sandbox.write("job.sh", format!("#!/bin/bash\r\n{directive}\r\ntouch ran\r\n"));
        let ran = sandbox.sh("coaster run -j1 job.sh").exits(2);
        ran.says("job.sh:2: ").says("coaster run -- bash job.sh");
        sandbox.sh("coaster run -j1 - <job.sh").exits(2).says("stdin:2: ");
    }
    assert!(!sandbox.path("ran").exists());
}

#[test]
fn a_script_or_a_table_as_a_list_of_tasks_gets_a_warning() {
    let sandbox = Sandbox::new();
    for (name, text, words) in [
        ("job.sh", "#!/bin/bash\ncd /\ntrue\n", "job.sh:1: `#!` begins a script"),
        ("steps", "true\ncd /\ntrue\n", "steps:2: this line sets up"),
        ("steps", "X=\"a b\"\ntrue\n", "steps:1: this line sets up"),
        ("steps", "X=$(date +%s)\ntrue\n", "steps:1: this line sets up"),
        ("steps", "X=$(true) true\nX=1;true\n", ""),
        ("params.CSV", "true\ntrue\n", "looks like a table"),
        ("params", "A=1,2 true\n#\n", ""),
        ("params", "alpha,beta\n1,2\n", "looks like a table"),
    ] {
        let ran = sandbox.write(name, text).sh(&format!("coaster run -j1 --dry-run {name}"));
        if words.is_empty() {
            assert_eq!(ran.exits(0).stderr, "");
        } else {
            assert_warns_once(ran, words);
        }
    }
}

#[test]
fn directives_of_a_script_that_tasks_run_get_one_warning() {
    let sandbox = Sandbox::new();
    sandbox.write("job.sh", "#!/bin/bash\n#SBATCH --mem=4G\n").write("b.sh", "#$ -l h_rt=1\n");
    sandbox.write("list", "true\nA=1 ./job.sh 1 >log\nbash b.sh\n");
    sandbox.ok("chmod +x job.sh; mkdir sub; cp job.sh sub/inner; cp job.sh ../bin/installed");
    for command in [
        "coaster run -j1 --quiet -- ./job.sh {} ::: 1 2",
        "coaster run -j1 --dry-run -- bash -e job.sh",
        "coaster run -j1 -- 'cd sub && timeout 9m sh inner'",
        "coaster run -j1 -- installed",
        "coaster run -j1 - <list",
        "coaster serve -j1 --dir s --detach 2>log; coaster submit --dir s list; coaster stop s",
    ] {
        assert_warns_once(sandbox.sh(command), "#SBATCH lines of");
    }
    assert!(!sandbox.sh("coaster run -j1 -- cat job.sh").exits(0).stderr.contains("warning"));
}

#[test]
fn a_task_that_only_submits_a_job_gets_one_warning() {
    let sandbox = Sandbox::new();
    sandbox.ok("for name in sbatch qsub bsub; do ln -s /bin/true ../bin/$name; done; touch j");
    let run = |task| sandbox.sh(&format!("coaster run -j1 --quiet -- {task} ::: 1 2"));
    for task in ["sbatch j", "'id=$(qsub j {})'", "'cd . && bsub <j'", "sh -c 'sbatch j'"] {
        assert_warns_once(run(task), "`done` will only mean submitted");
    }
    for task in ["sbatch --wait j", "qsub -sync y j", "qsub -W block=true j", "echo sbatch"] {
        assert_eq!(run(task).exits(0).stderr, "", "{task}");
    }
}

#[test]
fn an_array_script_is_told_of_its_index_as_well_as_of_its_directives() {
    let sandbox = Sandbox::new();
    sandbox.write("j.sh", "#SBATCH -a 1-3\necho x >result_$SLURM_ARRAY_TASK_ID");
    let ran = sandbox.sh("coaster run -j1 --range 1-2 -- bash j.sh").exits(0);
    ran.says("the #SBATCH lines of j.sh").says("write $COASTER_TASK_ID");
}
