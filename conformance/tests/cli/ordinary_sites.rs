//! The whole suite on sites that once made a run loop, wait or give up. Each is passed, or is told
//! its cure and passed with it.

use std::sync::Mutex;

use crate::support::{Sandbox, at_once, check_or_cure};

/// A name, the mock, the site's options, the words of a verdict other than a pass, and the options
/// that follow its advice where `--write-sites` cannot.
type Case = (&'static str, &'static str, &'static str, &'static str, &'static str);

const TWO_NODES: &str = "--set max_nodes=2";

#[rustfmt::skip]
const CASES: &[Case] = &[
    ("default memory", "slurm --set extra.def_mem_per_cpu_mb=256", "", "gets only 256M", ""),
    ("no default account", "slurm --set extra.max_submit_jobs=0", "", "set `account`", "--account physics"),
    ("partition down", "slurm", "--queue closed --wait 5s", "PartitionDown", "--queue batch"),
    ("one partition too short", "slurm --set queue.debug.max_time=30s", "--queue debug,batch", "", ""),
    ("a node rejects the job", "pbspro --set faults.execution_rejects=2", "", "", ""),
    ("reserved cores", "slurm --set extra.core_spec=2", "", "", ""),
    ("no threads", "slurm --set extra.threads_per_core=2", "--set directives=--hint=nomultithread", "", ""),
    ("few cores a user", "slurm --set extra.qos_max_cpus_per_user=4", "", "QOSMaxCpuPerUserLimit", ""),
    ("two nodes at least", "slurm --set extra.qos_min_nodes=2", "", "", ""),
    ("a wrapper's usage", "slurm --set faults.status_usage=3", "", "", ""),
    ("a harmless error", "slurm --set 'faults.status_stderr=error: no plugin'", "", "", ""),
    ("no --me", "slurm --set extra.has_me=false", "", "", ""),
    ("a name, and a timeout", "slurm --set faults.submit_fails_yet_exists=1", "--set directives=--job-name=mine", "", ""),
    ("short names", "torque --set limits.max_name=15", "", "", ""),
    ("a load value", "sge", "--set 'directives=-l mem_free=100M'", "", ""),
    ("projects", r#"sge --set 'extra.projects=["p1"]' --set extra.enforce_project=true"#, "", "set `account`", "--account p1"),
    ("a PE on one host", "sge --set 'queue.\"all.q\".extra.pe_list=NONE,[node1=smp]'", "--wait 20s", "set max_pilots = 1", "--set max_pilots=1"),
    ("PALS", "pbspro --set extra.pals=true", TWO_NODES, "", ""),
    ("throttled arrays", "pbspro --set faults.demand_throttle=true", "", "", ""),
    ("slow stage-out", "pbspro --set extra.stage_out=95s", "", "", ""),
    ("pbs_tmrsh", "pbspro", TWO_NODES, "", ""),
    ("pbsdsh", "torque", TWO_NODES, "", ""),
    ("few queued cores", "pbspro --set queue.workq.extra.max_queued_ncpus=4", "", "add `max_pilots = 1`", ""),
    ("few running cores", "pbspro --set queue.workq.extra.max_run_ncpus=4", "", "add `max_pilots = 1`", ""),
    ("few jobs", "pbspro", "--queue limited", "add `max_pilots = 2`", ""),
    ("a route on PBS Pro", "pbspro --set queue.workq.extra.route_destinations=short", "--queue workq", "", ""),
    ("a route on Torque", "torque --set queue.batch.extra.route_destinations=short", "--set pilot_time=1h", "the queue allows 30m", ""),
    ("a least time", "torque --set queue.batch.min_time=2h", "--max-node-hours 99", "", ""),
    ("least nodes", "pbspro --set queue.workq.min_nodes=2", "--set max_nodes=1", "raise max_nodes to 2", TWO_NODES),
    ("a default chunk", "pbspro --set queue.workq.extra.default_mem_mb=1024", "", "gets only 128M", ""),
];

/// Scripts around the suite, for what is no mock's key. `check` runs it.
#[rustfmt::skip]
const SURROUNDINGS: &[(&str, &str, &str, &str, &str)] = &[
    ("in a Slurm job", "slurm", "sbatch --wait -c 8 -o out --wrap 'bash check'; cat out", "--scheduler here", ""),
    ("in a Torque job", "torque", "echo \"PATH=$PATH bash check >out 2>&1\" | qsub -l nodes=1:ppn=8; await '[ -e code ]'; cat out", "--scheduler here", ""),
    ("in uneven chunks", "pbspro", "echo \"PATH=$PATH bash check >out 2>&1\" | qsub -l select=1:ncpus=8+1:ncpus=2; await '[ -e code ]'; cat out", "--scheduler here", ""),
    ("a linked folder", "slurm", "mkdir -p real; ln -sfn real link; (cd link; bash ~/check; mv code ~)", "--scheduler slurm", ""),
    ("an exported HOSTNAME", "pbspro", "HOSTNAME=head bash check", "--scheduler pbspro", ""),
    ("part of each node is free", "slurm", "sbatch -Q -N 2 --ntasks-per-node=5 -o /dev/null --wrap 'sleep 600'; bash check; scancel --me", "--scheduler slurm --wait 15s", "cores_per_node"),
];

fn try_site(mock: &str, around: &str, options: &str, words: &str, cure: &str) {
    let sandbox = Sandbox::patient();
    check_or_cure(options, words, cure, |command| {
        sandbox.write("check", format!("{command}; echo $? >code"));
        let script = format!(
            "rm -f code; {around}; await '! lrm-mock jobs | grep -E \"running|ending\"'; exit $(<code)"
        );
        let ran = sandbox.on(mock, &script);
        (ran.code, ran.stdout + &ran.stderr)
    });
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_each_ordinary_site_is_passed_or_cured() {
    let plain = CASES.iter().map(|&(name, mock, options, words, cure)| {
        let options = format!("--scheduler {} {options}", mock.split(' ').next().unwrap());
        (name, mock, "bash check", options, words, cure)
    });
    let surrounded = SURROUNDINGS.iter().map(|&(name, mock, around, options, words)| {
        let cure = if words.is_empty() { "" } else { "--set cores_per_node=3 --set max_pilots=2" };
        (name, mock, around, options.to_owned(), words, cure)
    });
    let selection = std::env::var("SITES").unwrap_or_default();
    let selection = regex_lite::Regex::new(&selection).unwrap();
    let cases = Mutex::new(plain.chain(surrounded).filter(|case| selection.is_match(case.0)));
    let failed = Mutex::new(Vec::new());
    // Most of their time is spent waiting.
    at_once(0..4, |_| {
        let next = || cases.lock().unwrap().next();
        while let Some((name, mock, around, options, words, cure)) = next() {
            let case = std::thread::Builder::new().name(name.to_owned());
            let tried =
                case.spawn(move || try_site(mock, around, &options, words, cure)).unwrap().join();
            println!("{name}: {}", if tried.is_ok() { "ok" } else { "FAILED" });
            failed.lock().unwrap().extend(tried.err().map(|_| name));
        }
    });
    assert_eq!(*failed.lock().unwrap(), [""; 0]);
}
