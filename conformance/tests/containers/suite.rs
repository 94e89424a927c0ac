//! The conformance suite on each cluster. Its reports are kept in `target/tmp/conformance`.

use std::fs;
use std::path::Path;

use crate::cluster::{Cluster, Kind};
use crate::support::{BINARY, assert_ready};

#[test]
#[ignore = "needs Docker"]
fn every_cluster_is_ready() {
    let kept = &Path::new(env!("CARGO_TARGET_TMPDIR")).join("conformance");
    fs::create_dir_all(kept).unwrap();
    let check = |kind: Kind| {
        let (name, cluster) = (kind.name(), Cluster::start(kind, Path::new(BINARY)));
        let ran = cluster.sh(&format!(
            "coaster-conformance --scheduler {name} --yes --json report.json --junit report.xml --html report.html"
        ));
        println!("{}", ran.stdout);
        for format in ["json", "xml", "html"] {
            let report = cluster.sh(&format!("cat report.{format}")).stdout;
            fs::write(kept.join(format!("container-{name}.{format}")), report).unwrap();
        }
        assert_eq!(ran.code, 0, "{name}: {}", ran.stderr);
        assert_ready(&cluster.sh("cat report.json").stdout, 14, &["multi-site"]);
        assert_eq!(cluster.queue(), [""; 0]);
    };
    // Side by side, since most of the time is spent waiting for the schedulers.
    std::thread::scope(|scope| {
        for kind in [Kind::Slurm, Kind::Sge, Kind::PbsPro, Kind::Torque] {
            scope.spawn(move || check(kind));
        }
    });
}
