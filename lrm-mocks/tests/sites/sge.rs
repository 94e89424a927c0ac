//! Grid Engine, beyond what its recordings show.

use super::{Site, job_output, live};

#[test]
fn a_job_is_told_its_gpus() {
    let settings = ["nodes.gpus=4", "extra.consumables=['gpu']", "extra.rsmap=true"];
    assert_eq!(
        job_output("sge", &settings, "qsub -pe smp 2 -l gpu=1", "echo $SGE_HGR_gpu"),
        "0 1\n"
    );
}

#[test]
fn a_job_runs_only_where_its_parallel_environment_is() {
    let mut site = Site::new("sge", &["queue.'all.q'.extra.pe_list=NONE,[node2=smp]"]);
    site.expect("qsub -q all.q -pe smp 8", 0, &[]);
    site.expect("qsub -q all.q -pe smp 8", 0, &[]);
    site.expect("qstat", 0, &["all.q@node2", " qw "]);
}

#[test]
fn a_verification_is_logged_as_no_submission() {
    let log = live("sge", &[], "", "qsub -w p job.sh >/dev/null; cat log");
    assert!(log.contains(r#""command":"qsub -w v""#), "{log}");
}
