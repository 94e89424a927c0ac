//! PBS Pro and Torque.

use lrm_mocks::model::{Exit, JobId};

use super::{Site, job_output, live};

const FIRST: JobId = JobId { number: 1, index: None };

#[test]
fn output_for_a_bare_null_device_keeps_the_job_exiting() {
    for (options, code, is_kept) in [
        ("-j oe -o /dev/null", 0, true),
        ("-o out -e /dev/null", 0, true),
        ("-j oe -o /dev/null -k oed", 0, true),
        ("-j oe -o /dev/null -R oe", 1, true),
        ("-j oe -o /dev/null -R oe", 0, false),
        ("-j oe -o localhost:/dev/null", 0, false),
        ("-j oe -o out -e /dev/null", 0, false),
    ] {
        let mut site = Site::new("pbspro", &["extra.stage_out=95s"]);
        site.expect(&format!("qsub -l select=2:ncpus=8 {options}"), 0, &[]);
        site.expect("qsub", 0, &[]);
        site.0.finish(FIRST, Exit::Code(code));
        if is_kept {
            site.pass(94);
            site.expect("qstat", 0, &[" E workq", " Q workq"]);
            site.expect("qdel 1", 168, &["qdel: Request invalid for state of job 1.head"]);
        }
        site.pass(1);
        site.expect("qstat 1 2", 153, &[" R workq"]);
    }
}

#[test]
fn a_running_job_shows_its_grant_and_its_start() {
    let mut site = Site::new("pbspro", &["queue.workq.extra.default_mem_mb=1024"]);
    site.expect("qstat -Qf workq", 0, &["default_chunk.mem = 1gb"]);
    site.expect("qsub -l select=1:ncpus=8+1:ncpus=2:mem=2gb", 0, &[]);
    let vnodes = "exec_vnode = (node1:ncpus=8:mem=1048576kb)+(node2:ncpus=2:mem=2097152kb)";
    site.expect(
        "qstat -f -w 1",
        0,
        &["exec_host = node1/0*8+node2/0*2", vnodes, "stime = Fri Dec 25"],
    );

    let mut site = Site::new("torque", &[]);
    site.expect("qsub -l walltime=600", 0, &[]);
    site.pass(2);
    site.expect("qstat -f 1", 0, &["start_time = Fri Dec 25", "Walltime.Remaining = 598"]);
    site.expect("pbsnodes -a", 0, &["physmem=16384000kb"]);
}

#[test]
fn a_user_has_only_so_many_cores() {
    let settings = ["queue.workq.extra.max_queued_ncpus=4", "queue.short.extra.max_run_ncpus=4"];
    let mut site = Site::new("pbspro", &settings);
    let limits =
        ["max_queued_res.ncpus = [u:PBS_GENERIC=4]", "max_run_res.ncpus = [u:PBS_GENERIC=4]"];
    site.expect("qstat -Qf", 0, &limits);
    site.expect("qsub -q short -l select=1:ncpus=3", 0, &[]);
    site.expect("qsub -q short -l select=1:ncpus=3", 0, &[]);
    site.expect(
        "qstat -f -w 2",
        0,
        &["Not Running: Queue short per-user limit reached on resource ncpus"],
    );
    site.0.finish(FIRST, Exit::Code(0));
    site.pass(0);
    site.expect("qstat 2", 0, &[" R short"]);
    site.expect("qsub -l select=1:ncpus=4", 0, &[]);
    site.expect("qsub", 39, &["would exceed per-user limit on resource ncpus in queue workq"]);
}

#[test]
fn a_routing_queue_finds_a_destination_or_loses_the_job() {
    let settings = ["queue.route.extra.route_destinations=closed,short"];
    let mut site = Site::new("pbspro", &settings);
    site.expect("qstat -Qf route", 0, &["queue_type = Route", "route_destinations = closed,short"]);
    site.expect("qsub -q route -l walltime=1:00:00", 0, &["1.head"]);
    site.expect("qsub -q route -l walltime=30:00", 0, &["2.head"]);
    site.expect("qstat 1 2", 153, &["Unknown Job Id 1.head", " R short"]);
    let rejected = "Job rejected by all possible destinations";
    Site::new("torque", &settings).expect("qsub -q route -l walltime=1:00:00", 193, &[rejected]);
}

#[test]
fn queues_have_least_values_and_no_default() {
    let settings = [
        "queue.q.min_time=1h",
        "queue.q.min_nodes=2",
        "queue.q.max_cores=4",
        "extra.no_default_queue=true",
    ];
    let mut site = Site::new("pbspro", &settings);
    site.expect("qsub", 189, &["No default queue specified"]);
    assert!(!site.expect("qstat -Bf", 0, &[]).contains("default_queue"));
    site.expect(
        "qsub -q q -l select=1",
        188,
        &["Job violates queue and/or server resource limits"],
    );
    site.expect("qsub -q q -l select=2", 0, &[]);
    let mut site = Site::new("torque", &settings);
    site.expect(
        "qstat -Qf q",
        0,
        &["resources_max.procct = 4", "resources_min.walltime = 01:00:00"],
    );
    site.expect(
        "qsub -q q -l nodes=2,walltime=60",
        190,
        &["Cannot satisfy queue min walltime requirement"],
    );
    site.expect("qsub -q q -l nodes=2:ppn=4", 190, &["max procct"]);
}

#[test]
fn a_job_that_its_node_rejects_runs_later() {
    let mut site = Site::new("pbspro", &["faults.execution_rejects=2"]);
    site.expect("qsub", 0, &[]);
    site.pass(1);
    site.expect("qstat -f -w 1", 0, &["Not Running: PBS Error: Execution server rejected request"]);
    site.pass(1);
    site.expect("qstat 1", 0, &[" R workq"]);
}

#[test]
fn old_servers_take_short_names() {
    let mut site = Site::new("pbspro", &["limits.max_name=15"]);
    site.expect("qsub -N abcdefghijklmnop", 2, &["illegal -N value"]);
    site.expect("qsub -N abcdefghijklmno", 0, &[]);
}

#[test]
fn jobs_get_a_private_umask_and_their_chunks_threads() {
    let job = "echo $(umask) $(printenv HOSTNAME) $NCPUS $(cat $PBS_NODEFILE)";
    assert_eq!(job_output("torque", &[], "qsub -W umask=022", job), "0077 node1 node1\n");
    let submit = "qsub -W umask=022 -l select=1:ncpus=8:ompthreads=2+1:ncpus=3:mpiprocs=2";
    let job = format!("{job}; pbs_tmrsh node2 printenv NCPUS");
    assert_eq!(job_output("pbspro", &[], submit, &job), "0022 2 node1 node2 node2\n3\n");
}

#[test]
fn what_pbs_tmrsh_starts_gets_no_term_and_outlives_the_script() {
    // The task of pbs_tmrsh answers only after the other has got its TERM.
    let job = r#"exec >$PIPE; mkfifo $PIPE.up $PIPE.term
        pbs_tmrsh node2 sh -c "echo >$PIPE.up; read _ <$PIPE.term; echo alive; sleep 99" &
        read _ <$PIPE.up
        pbsdsh -n 0 -- sh -c "trap 'echo TERM; echo >$PIPE.term' TERM; echo up; sleep 99 & wait""#;
    let driver = "qsub -l nodes=2 job.sh >/dev/null; { read _; qdel 1; cat; } <$PIPE";
    assert_eq!(live("pbspro", &["scheduler.grace=3s"], job, driver), "TERM\nalive\n");
}

#[test]
fn pals_has_its_own_options() {
    let job =
        "mpiexec -n 2 -ppn 1 -d 8 --cpu-bind none sh -c 'echo $PALS_RANKID $LRM_MOCK_NODE' | sort
        aprun -n 1 -N 1 -d 8 --cc none printenv ALPS_APP_DEPTH; aprun -cc none true";
    assert_eq!(
        job_output("pbspro", &["extra.pals=true"], "qsub -l select=2:ncpus=8", job),
        "0 node1\n1 node2\n8\naprun: invalid option -- 'c'\n"
    );
}
