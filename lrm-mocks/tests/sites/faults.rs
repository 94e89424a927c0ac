//! Faults that any scheduler can have.

use super::Site;

#[test]
fn a_status_call_prints_its_usage_or_a_harmless_error() {
    let mut site =
        Site::new("slurm", &["faults.status_usage=1", "faults.status_stderr=error: no bank"]);
    site.expect("sbatch", 0, &[]);
    site.expect("squeue -h -o %i", 0, &["Usage: squeue"]);
    site.expect("squeue -h -o %i", 0, &["error: no bank\n1\n"]);
}

#[test]
fn an_array_must_have_a_throttle() {
    let mut site = Site::new("pbspro", &["faults.demand_throttle=true"]);
    site.expect("qsub -J 1-4", 1, &["%N"]);
    site.expect("qsub -J 1-4%4", 0, &[]);
    site.expect("qsub", 0, &[]);
}

#[test]
fn a_queue_is_stopped_and_started() {
    let mut site = Site::new("slurm", &[]);
    site.0.set_queue_stopped("batch", true);
    site.expect("sbatch", 0, &[]);
    site.expect("sbatch -H", 0, &[]);
    site.expect("squeue -h -o %r", 0, &["PartitionDown\nJobHeldUser"]);
    site.expect("sinfo -h -p batch -o %a", 0, &["down"]);
    site.0.set_queue_stopped("batch", false);
    site.pass(0);
    site.expect("squeue -h -o %i%T", 0, &["1RUNNING", "2PENDING"]);
}
