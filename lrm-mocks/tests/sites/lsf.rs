//! The habits of LSF that its manual and its clients tell of.

use super::{job_output, live};

#[test]
fn directives_count_only_on_stdin() {
    let driver =
        r##"sed -i '1a #BSUB -q short' job.sh; chmod +x job.sh; bsub <job.sh; bsub ./job.sh"##;
    assert_eq!(
        live("lsf", &[], "", driver),
        "Job <1> is submitted to queue <short>.\nJob <2> is submitted to default queue <normal>.\n"
    );
}

#[test]
fn bsub_blocks_at_a_limit_unless_it_is_told_to_try_once() {
    let driver = r#"bsub <job.sh >/dev/null; LSB_NTRIES=1 bsub <job.sh 2>/dev/null; echo $?
        bsub <job.sh 2>said & until grep -q Retrying said; do sleep 0.02; done; bkill 1 >/dev/null; wait $!"#;
    assert_eq!(
        live("lsf", &["limits.max_jobs=1", "extra.try_interval=50ms"], "sleep 300", driver),
        "255\nJob <2> is submitted to default queue <normal>.\n"
    );
}

#[test]
fn blaunch_starts_a_task_for_each_slot_unless_it_is_given_a_host() {
    let job = "echo $LSB_MCPU_HOSTS; blaunch printenv LRM_MOCK_NODE | sort | xargs; blaunch node2 printenv LRM_MOCK_NODE";
    assert_eq!(
        job_output("lsf", &[], "bsub -n 4 -R 'span[ptile=2]' <", job),
        "node1 2 node2 2\nnode1 node1 node2 node2\nnode2\n"
    );
}

#[test]
fn bkill_sends_an_interrupt_first_and_the_run_limit_usr2() {
    let job = "exec >$PIPE; trap 'echo INT; exit' INT; trap 'echo USR2; exit' USR2; echo up; while :; do sleep 1 & wait; done";
    let start = "bsub <job.sh >/dev/null; exec <$PIPE; read";
    assert_eq!(live("lsf", &[], job, &format!("{start}; bkill 1 >/dev/null; cat")), "INT\n");
    assert_eq!(live("lsf", &["limits.cut_walltime=3s"], job, &format!("{start}; cat")), "USR2\n");
}
