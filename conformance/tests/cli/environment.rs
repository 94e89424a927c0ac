//! The one rule for a task's environment, on every scheduler.

use crate::support::{FAMILIES, Sandbox, at_once, fill, peaks, sorted};

/// The distinct lines that `task` prints, on both nodes of a mock and in pilots of this many nodes.
fn seen(cluster: &str, before: &str, nodes: u32, task: &str) -> Vec<String> {
    let sandbox = Sandbox::new();
    let scheduler = cluster.split(' ').next().unwrap();
    sandbox.write("task", format!("barrier() {{ mkdir -p in; : >in/$1; until [ $(ls in | wc -l) = 4 ]; do sleep 0.02; done; }}\nbarrier $1\n{task}"));
    let run = format!(
        "{before} coaster run --scheduler {scheduler} --set max_nodes={nodes} --cores 4 --range 1-4 -- bash task"
    );
    let stdout = sandbox.on(cluster, &run).exits(0).stdout;
    let mut lines: Vec<String> = sorted(&stdout).into_iter().map(str::to_owned).collect();
    lines.dedup();
    lines
}

#[test]
fn a_job_script_sees_its_own_share_and_the_users_directory() {
    let tasks = [
        "echo ${SLURM_SUBMIT_DIR#$HOME}. $SLURM_CPUS_PER_TASK $SLURM_CPUS_ON_NODE $SLURM_NNODES",
        "echo ${PBS_O_WORKDIR#$HOME}. $NCPUS $(wc -l <$PBS_NODEFILE) $(sort -u $PBS_NODEFILE | wc -l)",
        "echo ${PBS_O_WORKDIR#$HOME}. $PBS_NP $(wc -l <$PBS_NODEFILE) $PBS_NUM_NODES",
        "echo ${SGE_O_WORKDIR#$HOME}. $NSLOTS $(cut -d' ' -f2 $PE_HOSTFILE) $NHOSTS",
    ];
    for ((scheduler, _), task) in FAMILIES.into_iter().zip(tasks) {
        for nodes in [1, 2] {
            let task = format!("{task} $OMP_NUM_THREADS $(env | grep -E 'ARRAY|SGE_TASK')");
            assert_eq!(
                seen(scheduler, "HOME=$PWD", nodes, &task),
                [". 4 4 1 4"],
                "{scheduler} {nodes}"
            );
        }
    }
}

#[test]
fn tasks_get_the_users_umask_and_nothing_of_the_login_host() {
    let login = "umask 007; HOSTNAME=login1 HOST=login1 SSH_AUTH_SOCK=/tmp/agent DISPLAY=:7 XDG_RUNTIME_DIR=/run/user/1 MINE=kept";
    let task = "echo $(umask) $MINE $(env | grep -E '^(SSH_|DISPLAY|XDG_)|login1')";
    for (scheduler, _) in FAMILIES {
        assert_eq!(seen(scheduler, login, 2, task), ["0007 kept"], "{scheduler}");
    }
    assert_eq!(Sandbox::new().ok("DISPLAY=:7 coaster run -j1 -- 'echo $DISPLAY'"), ":7\n");
}

#[test]
fn parameters_with_a_sessions_names_arrive_and_setup_may_make_a_session() {
    let before = r#"echo "[site.s]
        setup = ['export DISPLAY=:99']" >sites.toml; DISPLAY=:7 WINDOW=500 HOST=db1"#;
    for scheduler in ["slurm", "pbspro"] {
        assert_eq!(seen(scheduler, before, 2, "echo $DISPLAY $WINDOW $HOST"), [":99 500 db1"]);
    }
}

#[test]
fn the_resuming_shells_variables_reach_neither_setup_nor_the_scheduler() {
    let script = r#"echo "[site.s]
        setup = ['export OUT=\$BASE/out']" >sites.toml
        task='[ -e go ] && echo $OUT $DATA_PATH ${NEW-none} $SLURM_JOB_ACCOUNT'
        BASE=/proj DATA_PATH=/first SBATCH_ACCOUNT=mine coaster run --scheduler slurm -- "$task"
        touch go; NEW=leak DATA_PATH=/other coaster resume --failed"#;
    let ran = Sandbox::new().on("slurm --set extra.accounting=true", script).exits(0);
    assert_eq!(ran.stdout, "/proj/out /first none mine\n");
}

#[test]
fn here_gives_every_node_what_the_job_script_set() {
    let submit = "FOO=old IN_PATH=/old qsub -V -l nodes=2:ppn=1";
    let script = "export FOO=new IN_PATH=/new; mkdir in; coaster run --scheduler here --range 1-2 -- \
        ': >in/{}; until [ -e in/1 -a -e in/2 ]; do sleep 0.02; done; echo $FOO $IN_PATH' 2>/dev/null";
    assert_eq!(in_a_job(&Sandbox::new(), "torque", submit, script), "new /new\n".repeat(2));
}

#[test]
fn setup_runs_among_the_users_variables_and_what_it_removes_stays_removed() {
    let setup = r#"echo 'for name in $LOADED; do unset $name; done; export COPY=$KEPT' >purge
        echo "[site.s]
        setup = ['unset PYTHONPATH', 'source ./purge']" >sites.toml
        PYTHONPATH=/old LOADED=MODULE_ROOT MODULE_ROOT=/opt KEPT=yes"#;
    for (scheduler, _) in FAMILIES {
        let task = "echo ${PYTHONPATH-gone} ${MODULE_ROOT-gone} $COPY";
        assert_eq!(seen(scheduler, setup, 2, task), ["gone gone yes"], "{scheduler}");
    }
    let service = "coaster serve --dir s -j1 --set 'setup=unset THEIRS' --detach >/dev/null
        THEIRS=1 coaster submit --dir s --wait -- 'echo ${THEIRS-gone}'; coaster stop s";
    assert_eq!(Sandbox::new().ok(service), "gone\n");
    let function = "f() { :; }; export -f f
        coaster run -j1 --set 'setup=unset -f f' -- 'type -t f || echo gone'";
    assert_eq!(Sandbox::new().ok(function), "gone\n");
}

#[test]
fn tasks_see_nothing_of_the_step_that_started_their_worker() {
    let task = "echo $SLURM_MPI_TYPE $(env | grep -E '^(PMIX?_|PALS_|ALPS_|SLURM_STEP)')";
    let pmix = "slurm --set extra.mpi_default=pmix";
    assert_eq!(seen(pmix, "SLURM_MPI_TYPE=users", 2, task), ["users"]);
    assert_eq!(
        seen(pmix, "echo \"site.s.setup = 'export SLURM_MPI_TYPE=setups'\" >sites.toml;", 2, task),
        ["setups"]
    );
    assert_eq!(seen("pbspro --set extra.pals=true", "", 2, task), [""]);
}

#[test]
fn a_tasks_own_srun_starts_one_copy() {
    for nodes in [1, 2] {
        let sandbox = Sandbox::new();
        let run = format!(
            "coaster run --scheduler slurm --set max_nodes={nodes} --timeout 60s --range 1-16 -- srun echo {{}}"
        );
        assert_eq!(sandbox.on("slurm", &run).exits(0).stdout.lines().count(), 16);
    }
}

#[test]
fn pilots_on_one_node_never_share_a_gpu() {
    let cluster = r#"sge --nodes 1 --set nodes.gpus=3 --set 'extra.consumables=["gpu"]'"#;
    let run = "coaster run --scheduler sge --set cores_per_node=1 --set gpus_per_node=1 --gpus 1 --range 1-3 -- \
        'barrier 3; echo $CUDA_VISIBLE_DEVICES # {}'";
    let named = Sandbox::new().on(&format!("{cluster} --set extra.rsmap=true"), run).exits(0);
    assert_eq!(sorted(&named.stdout), ["0", "1", "2"]);
    Sandbox::new()
        .on(cluster, run)
        .exits(3)
        .says("does not say which GPUs")
        .says("exclusive = true");
}

#[test]
fn gpus_are_named_as_the_grant_names_them() {
    for name in ["ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"] {
        let run = format!(
            "coaster run -j2 --set gpus_per_node=2 --set 'setup=export {name}=5,7' --gpus 1 --range 1-2 -- 'barrier 2; echo ${name} # {{}}'"
        );
        assert_eq!(sorted(&Sandbox::new().ok(&run)), ["5", "7"]);
    }
}

#[test]
fn sbatch_variables_are_defaults_beneath_the_sites_keys() {
    let charged = |options: &str| {
        let run = format!(
            "export SBATCH_ACCOUNT=mine SBATCH_PARTITION=debug SBATCH_TIMELIMIT=1 SLURM_CLUSTERS=test
            coaster run --scheduler slurm {options} -- 'echo $SLURM_JOB_ACCOUNT $SLURM_JOB_PARTITION $SBATCH_ACCOUNT'"
        );
        let sandbox = Sandbox::new();
        let ran = sandbox
            .on("slurm --set extra.accounting=true", &run)
            .exits(0)
            .says("without SBATCH_TIMELIMIT");
        for command in ["sinfo", "squeue", "scancel"] {
            assert!(
                sandbox.calls(command).iter().all(|call| call["args"][1] == "test"),
                "{command}"
            );
        }
        ran.stdout
    };
    assert_eq!(charged(""), "mine debug mine\n");
    assert_eq!(charged("--account ours --set 'directives=-p batch'"), "ours batch mine\n");
}

/// Runs `script` as a job that `submit` makes, and returns what it printed.
fn in_a_job(sandbox: &Sandbox, cluster: &str, submit: &str, script: &str) -> String {
    let job = format!(
        "#!/bin/bash\ncd {}\nPATH={}:$PATH\n{}({script}\n) >out 2>&1; echo $? >code\n",
        sandbox.path("").display(),
        sandbox.path("../bin").display(),
        "await() { until eval \"$1\" >/dev/null 2>&1; do sleep 0.02; done; }\n"
    );
    sandbox.write("job", job);
    let over = r#"await '[ -s code ]'; await '! lrm-mock jobs | grep -i "\"running\""'; cat out"#;
    sandbox.on(cluster, &format!("{submit} job >/dev/null; {over}")).exits(0).stdout
}

#[test]
fn here_runs_as_many_tasks_as_the_job_was_granted_cores() {
    let pbs = |select: &str| format!("qsub -l select={select}");
    for (cluster, submit, expected) in [
        ("slurm", "sbatch --cpus-per-task=8".to_owned(), vec![8]),
        ("pbspro", pbs("1:ncpus=8+1:ncpus=2"), vec![8, 2]),
        ("pbspro", pbs("1:ncpus=2:mpiprocs=8"), vec![2]),
        ("pbspro", pbs("2:ncpus=4"), vec![8]),
        ("pbspro", pbs("1:ncpus=8:ompthreads=2"), vec![8]),
    ] {
        let (sandbox, cores) = (Sandbox::new(), expected.iter().sum::<i32>());
        let script = format!(
            "coaster run --scheduler here --range 1-40 -- 'echo $OMP_NUM_THREADS >>threads; await \"[ -e go ]\" # {{}}' 2>/dev/null &
            await 'coaster status | grep -E \"[1-9][0-9]* slots?\" && [ -s threads ]'; touch go; wait
            sort -u threads; {}",
            fill("--scheduler here", cores as u32, 40)
        );
        let script = format!("export -f await; {script}");
        let printed = in_a_job(&sandbox, cluster, &submit, &script);
        assert!(printed.starts_with("1\n"), "{submit}: {printed}");
        assert_eq!(peaks(&sandbox.read("log")), expected, "{submit}");
    }
}

#[test]
fn here_keeps_tasks_within_the_memory_that_pbs_granted() {
    for (cluster, request, expected) in [
        ("pbspro", "select=1:ncpus=8:mem=3gb+1:ncpus=8:mem=1gb", &[1, 3][..]),
        ("torque", "nodes=2:ppn=8,mem=4gb", &[2, 2]),
        ("torque", "nodes=1:ppn=8,pmem=512mb", &[4]),
    ] {
        let script = format!("export -f await; {}", fill("--scheduler here --memory 1G", 4, 20));
        let sandbox = Sandbox::new();
        in_a_job(&sandbox, cluster, &format!("qsub -l {request}"), &script);
        let mut at_once = peaks(&sandbox.read("log"));
        at_once.sort_unstable();
        assert_eq!(at_once, expected, "{request}");
    }
}

#[test]
fn memory_that_a_directive_asks_for_is_all_that_tasks_share() {
    for (scheduler, options) in [
        ("slurm", "--set directives=--mem=2G"),
        ("pbspro", "--set 'directives=-l mem=2gb' --set request=ppn"),
        ("torque", "--set 'directives=-l mem=2gb'"),
    ] {
        let sandbox = Sandbox::new();
        let options = format!("--scheduler {scheduler} {options} --set max_pilots=1 --memory 1G");
        sandbox.on(scheduler, &fill(&options, 2, 20)).exits(0);
        assert_eq!(peaks(&sandbox.read("log")), [2], "{scheduler}");
    }
}

#[test]
fn here_starts_no_task_that_the_job_has_no_time_for() {
    let cases = [
        ("slurm", "sbatch --time=10"),
        ("pbspro", "qsub -l walltime=600"),
        ("torque", "qsub -l walltime=600"),
    ];
    at_once(cases, |(cluster, submit)| {
        let script = "unset SLURM_JOB_END_TIME; printf '{\"command\": \"echo %s\", \"time\": \"%s\"}\\n' 5m 5m 1h 1h >t.jsonl
            coaster run --scheduler here t.jsonl";
        let sandbox = Sandbox::new();
        let printed = in_a_job(&sandbox, cluster, submit, script);
        assert!(printed.contains("task 2 would not end in the 9m"), "{cluster}: {printed}");
        assert_eq!(sandbox.column("state"), ["done", "queued"]);
    });
}
