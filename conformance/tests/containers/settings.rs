//! The conformance suite on each configuration of the zoo. It passes, or names a cure with which it
//! does. This takes a quarter of an hour, so `ci/container-tests soak` runs it and CI does not.

use std::path::Path;
use std::{env, thread};

use regex_lite::Regex;

use crate::cluster::{Cluster, Kind};
use crate::support::{BINARY, check_or_cure};

/// The arguments of `cluster-set`, and then those of [`check_or_cure`].
type Case = (&'static str, &'static str, &'static str, &'static str);

#[rustfmt::skip]
const SLURM: &[Case] = &[
    ("accounting", "--account chemistry --queue whole --set directives=--qos=high", "", ""),
    ("no-default-account", "", "set `account`", "--account chemistry"),
    ("accounting account-filter", "", "check `queue` and `account`", "--account chemistry"),
    ("qos-cpus", "", "add `max_pilots = 1`", ""),
    ("qos-cpus deny-on-limit", "", "add `max_pilots = 1`", ""),
    ("qos-min-nodes", "", "", ""),
    ("qos-min-nodes deny-on-limit", "", "", ""),
    ("assoc-wall assoc-jobs assoc-cpus", "--set pilot_time=1h", "the queue allows 20m", ""),
    ("assoc-wall assoc-jobs assoc-cpus deny-on-limit", "", "add `max_pilots = 3`", ""),
    ("accounting def-mem", "", "gets only 256M", ""),
    ("core-spec", "", "", ""),
    ("threads", "", "", ""),
    ("threads", "--set directives=--hint=nomultithread", "", ""),
    ("whole-node", "", "", ""),
    ("shared", "", "OverSubscribe=FORCE", "--queue whole"),
    ("down", "--wait 20s", "PartitionDown", "--queue whole"),
    ("banner", "", "", ""),
    ("gpus", "--set gpus_per_node=1 --set cores_per_node=2 --set max_pilots=4", "", ""),
    ("pmix", "--set max_nodes=2", "", ""),
];

#[rustfmt::skip]
const SGE: &[Case] = &[
    ("projects", "", "set `account`", "--account p1"),
    ("verify", "", "", ""),
    ("verify", "--set 'directives=-l mem_free=100M'", "", ""),
    ("h-vmem", "", "", ""),
    ("h-vmem", "--set memory_per_node=12G", "", ""),
    ("h-vmem", "--set 'directives=-l h_vmem=512M'", "", ""),
    ("submit-nodes", "--set max_nodes=2", "", ""),
    ("gpus", "--set gpus_per_node=2 --set cores_per_node=2 --set exclusive=true", "", ""),
    ("gpus", "--set gpus_per_node=1 --set cores_per_node=1", "add `exclusive = true`", ""),
    ("host-pes", "--wait 30s", "set max_pilots = 1", "--set max_pilots=1"),
];

/// Gives the names of the cases that failed.
fn visit(kind: Kind, cases: &[Case]) -> Vec<String> {
    let selection = Regex::new(&env::var("ZOO").unwrap_or_default()).unwrap();
    let (mut cluster, mut failed) = (None, Vec::new());
    for &(settings, options, words, cure) in cases {
        let name = format!("{}/{settings} {options}", kind.name());
        if !selection.is_match(&name) {
            continue;
        }
        let cluster = &*cluster.get_or_insert_with(|| Cluster::start(kind, Path::new(BINARY)));
        let check = || {
            cluster.as_root(&format!("pkill -KILL -u alice; cluster-set {settings}"));
            check_or_cure(
                &format!("--scheduler {} {options}", kind.scheduler()),
                words,
                cure,
                |command| {
                    let ran = cluster.sh(command);
                    (ran.code, ran.stdout + &ran.stderr)
                },
            );
            assert_eq!(cluster.queue(), [""; 0]);
        };
        let case = thread::Builder::new().name(name.clone());
        let passed = thread::scope(|scope| case.spawn_scoped(scope, check).unwrap().join().is_ok());
        println!("{name}: {}", if passed { "ok" } else { "FAILED" });
        failed.extend((!passed).then_some(name));
    }
    failed
}

#[test]
#[ignore = "needs Docker"]
fn soak_the_suite_passes_or_cures_each_configuration() {
    let halves = SLURM.split_at(SLURM.len() / 2);
    let lots =
        [Kind::Slurm, Kind::Slurm24].into_iter().flat_map(|it| [(it, halves.0), (it, halves.1)]);
    let failed: Vec<String> = thread::scope(|scope| {
        let visitors = lots
            .chain([(Kind::Sge, SGE)])
            .map(|(kind, cases)| scope.spawn(move || visit(kind, cases)));
        Vec::from_iter(visitors).into_iter().flat_map(|visitor| visitor.join().unwrap()).collect()
    });
    assert_eq!(failed, [""; 0]);
}
