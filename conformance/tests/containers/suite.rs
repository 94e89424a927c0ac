//! The conformance suite on each cluster, and on the profiles that it records of the real ones. Its
//! reports are kept in `target/tmp/conformance`.

use std::fs;
use std::path::Path;

use crate::cluster::{Cluster, Kind};
use crate::support::{BINARY, CHECKS, Sandbox, assert_ready};

const NOT_APPLYING: [&str; 4] = ["multi-site", "gpus", "mpi", "scale"];
const GATEWAY: &str =
    "--set gateway=head/jobmanager-slurm --set cores_per_node=8 --set max_pilots=2";

#[test]
#[ignore = "needs Docker"]
fn every_cluster_is_ready() {
    let kept = &Path::new(env!("CARGO_TARGET_TMPDIR")).join("conformance");
    fs::create_dir_all(kept).unwrap();
    let check = |kind: Kind| {
        let (name, cluster) = (kind.name(), Cluster::start(kind, Path::new(BINARY)));
        let (options, more): (_, &[_]) = match kind {
            Kind::Condor => ("", &[]),
            Kind::Gram => (GATEWAY, &["emission", "submit-rate"]),
            _ => ("--record profile", &[]),
        };
        let ran = cluster.sh(&format!(
            "coaster-conformance --scheduler {name} --yes --json report.json --junit report.xml --html report.html {options}"
        ));
        println!("{}", ran.stdout);
        for format in ["json", "xml", "html"] {
            let report = cluster.sh(&format!("cat report.{format}")).stdout;
            fs::write(kept.join(format!("container-{name}.{format}")), report).unwrap();
        }
        assert_eq!(ran.code, 0, "{name}: {}", ran.stderr);
        assert_ready(
            &cluster.sh("cat report.json").stdout,
            CHECKS,
            &[&NOT_APPLYING, more].concat(),
        );
        assert_eq!(cluster.queue(), [""; 0]);
        let profile = cluster.sh("cat profile").stdout;
        assert!(["alice", "head", "node1"].iter().all(|name| !profile.contains(name)), "{profile}");
        if [Kind::Slurm, Kind::Sge].contains(&kind) {
            let replay = Sandbox::patient();
            replay
                .write("profile", profile)
                .ok("coaster-conformance --mock ./profile --yes --json report.json");
            assert_ready(&replay.read("report.json"), CHECKS, &NOT_APPLYING);
        }
    };
    // Side by side, since most of the time is spent waiting for the schedulers.
    std::thread::scope(|scope| {
        for kind in [Kind::Slurm, Kind::Sge, Kind::Condor, Kind::Gram, Kind::PbsPro, Kind::Torque] {
            scope.spawn(move || check(kind));
        }
    });
}
