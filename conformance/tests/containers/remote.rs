//! A laptop that shares no file with the clusters, and reaches them through a real sshd.

use std::path::Path;

use crate::cluster::{Cluster, Kind, Laptop};
use crate::support::BINARY;

const INPUTS: &str =
    "mkdir in; for n in $(seq 1000); do head -c $((n * 7)) /dev/urandom >in/$n; done";
const REVERSE: &str =
    "--input in/{} --output out/{} --range 1-1000 -- 'echo {} >>~/ran; tac in/{} >out/{}'";
const COMPARE: &str = "for n in $(seq 1000); do tac in/$n | cmp - out/$n || exit; done";

#[test]
#[ignore = "needs Docker"]
fn files_make_the_round_trip_although_the_connection_is_cut() {
    let slurm = Cluster::start(Kind::Slurm, Path::new(BINARY));
    let laptop = Laptop::start(&[&slurm], Path::new(BINARY));
    let address = laptop.sh("hostname -i").stdout;
    // Its own port is open, so this fails only for want of a route.
    let knock = format!("timeout 3 bash -c ': </dev/tcp/{}/22'", address.trim());
    assert_eq!((slurm.sh(&knock).code, slurm.sh(&format!("srun {knock}")).code == 0), (0, false));
    let ran = laptop.sh(&format!(
        "{INPUTS}; printf '[site.far]\\nscheduler = \"slurm\"\\nssh = \"slurm\"' >sites.toml
        coaster run {REVERSE} & core=$!
        until [ -e out/100 ]; do sleep 0.02; done; pkill -9 -xP $core ssh && wait $core && {COMPARE}"
    ));
    assert!(
        ran.code == 0 && ran.stdout.is_empty() && ran.stderr.contains("connected again"),
        "{ran:?}"
    );
    assert_eq!(
        slurm.sh("wc -l <ran; sort -u ran | wc -l; pgrep -c coaster").stdout,
        "1000\n1000\n0\n"
    );
    assert_eq!(slurm.queue(), [""; 0]);
}

#[test]
#[ignore = "needs Docker"]
fn one_run_uses_slurm_and_grid_engine_together() {
    let clusters = [Kind::Slurm, Kind::Sge].map(|kind| Cluster::start(kind, Path::new(BINARY)));
    let laptop = Laptop::start(&clusters.each_ref(), Path::new(BINARY));
    // The first tasks hold their slots until both clusters are full.
    let ran = laptop.sh(
        r#"for kind in slurm sge; do printf '[site.%s]\nscheduler = "%s"\nssh = "%s"\n' $kind $kind $kind; done >sites.toml
        coaster run -q --range 1-200 -- 'until [ -e ~/go ]; do sleep 0.2; done # {}' & core=$!
        until coaster status 2>&1 | grep -q '32 running'; do sleep 0.2; done
        { ssh slurm touch go; ssh sge touch go; } >/dev/null; wait $core && coaster results --format csv | cut -d, -f9 | sort -u"#,
    );
    assert_eq!((ran.code, &*ran.stdout), (0, "sge\nsite\nslurm\n"), "{}", ran.stderr);
    assert!(clusters.iter().all(|cluster| cluster.queue().is_empty()));
}
