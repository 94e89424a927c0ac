//! Slurm, beyond what its recordings are replayed for.

use super::{Site, job_output, live};

#[test]
fn a_test_tells_when_the_job_would_start_and_uses_up_no_fault() {
    let mut site = Site::new("slurm", &["faults.vanish=1"]);
    site.expect("sbatch --test-only", 0, &["to start at 2026-12-25T15:46:19 using 1 processors"]);
    site.expect("sbatch", 0, &[]);
    site.expect("sbatch -N2 -c5 -t 20", 0, &[]);
    site.expect("sbatch --test-only -c3", 0, &["15:46:19"]);
    site.expect("sbatch --test-only -c8", 0, &["16:06:19"]);
    assert_eq!(site.expect("squeue -h -o %i", 0, &[]), "3\n");
}

#[test]
fn a_qos_keeps_jobs_waiting() {
    let mut site = Site::new("slurm", &["extra.qos_max_cpus_per_user=4", "extra.qos_min_nodes=2"]);
    for options in ["-N1", "-N2 --exclusive", "-N2 -c2", "-N2"] {
        site.expect(&format!("sbatch {options}"), 0, &[]);
    }
    let listed = "1 QOSMinNode\n2 QOSMaxCpuPerUserLimit\n3 None\n4 QOSMaxCpuPerUserLimit\n";
    site.expect("squeue -h -S i -o %i_%r", 0, &[&listed.replace(' ', "_")]);
}

#[test]
fn a_job_runs_in_any_of_its_partitions() {
    let mut site = Site::new("slurm", &[]);
    site.expect("sbatch -p debug,batch -t 60 -N2 --exclusive", 0, &[]);
    site.expect("sbatch -p batch,debug -t 60", 0, &[]);
    site.expect("squeue -h -o %P:%r", 0, &["batch:None", "batch,debug:PartitionTimeLimit"]);

    let mut site = Site::new("slurm", &[]);
    site.expect("sbatch -p debug,closed -t 60", 0, &[]);
    site.0.set_queue_stopped("closed", false);
    site.pass(0);
    site.expect("squeue -h -o %P:%T", 0, &["closed:RUNNING"]);
}

#[test]
fn a_job_names_its_cluster_and_an_old_squeue_lacks_me() {
    let mut site = Site::new("slurm", &["extra.has_me=false", "extra.accounts=['a']"]);
    site.expect("sbatch -M test --parsable", 0, &["1;test\n"]);
    site.expect("sbatch -A b", 1, &["Invalid account"]);
    site.expect("squeue --me", 1, &["unrecognized option '--me'"]);
    site.expect("squeue -M test -u alice -o %a", 0, &["CLUSTER: test\nACCOUNT\na\n"]);
    site.expect(
        "sacctmgr -nP show assoc user=alice format=account,maxsubmit,qos",
        0,
        &["a||normal\n"],
    );
}

#[test]
fn steps_inherit_the_jobs_variables() {
    let job = r#"echo $SLURM_MEM_PER_CPU $SLURM_TRES_PER_TASK
        srun sh -c 'echo $PMIX_RANK $SLURM_CPUS_ON_NODE' | sort
        env -u SLURM_CPUS_PER_TASK srun -n1 --mpi=none sh -c 'echo $PMIX_RANK $SLURM_CPUS_ON_NODE'
        SLURM_CPUS_PER_TASK=1 srun true 2>&1 | cut -c-26"#;
    let settings = ["extra.def_mem_per_cpu_mb=256", "extra.mpi_default=pmix"];
    assert_eq!(
        job_output("slurm", &settings, "sbatch -n2 -c2", job),
        "256 cpu=2\n0 4\n1 4\n2\nsrun: fatal: cpus-per-task\n"
    );
}

#[test]
fn a_step_waits_for_cpus_unless_it_overlaps() {
    let job = "srun sh -c '(srun echo last &); SLURM_OVERLAP=1 srun echo first; echo second' | cat";
    assert_eq!(job_output("slurm", &[], "sbatch", job), "first\nsecond\nlast\n");
}

#[test]
fn memory_for_each_cpu_is_shared_only_by_an_outer_step_that_overlaps() {
    let job = "srun --overlap srun echo shared; srun srun --overlap true 2>&1 | head -1";
    assert_eq!(
        job_output("slurm", &["extra.def_mem_per_cpu_mb=256"], "sbatch", job),
        "shared\nsrun: error: Unable to create step for job 1: Memory required by task is not available\n"
    );
}

#[test]
fn a_job_and_its_step_can_outlive_a_node() {
    let job = r#"exec >$PIPE; mkfifo $PIPE.lost
        srun $1 sh -c 'echo up; read _ <$PIPE.lost; echo $SLURMD_NODENAME'; echo end"#;
    let driver = |option, release| {
        format!(
            "sbatch -Q -N2 --no-kill job.sh {option}
            {{ read _; read _; lrm-mock lose-node node2; {release} cat; }} <$PIPE"
        )
    };
    assert_eq!(live("slurm", &[], job, &driver("", "")), "end\n");
    let job = job.replace("read _ <", "[ $SLURM_NODEID = 0 ] || exec sleep 99; read _ <");
    assert_eq!(live("slurm", &[], &job, &driver("-k", "echo >$PIPE.lost;")), "node1\nend\n");
}
