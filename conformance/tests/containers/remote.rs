//! A laptop that shares no file with the clusters, and reaches them through a real sshd.

use std::path::Path;

use crate::cluster::{Cluster, Kind, Laptop};
use crate::support::BINARY;

pub(crate) const INPUTS: &str =
    "mkdir in; for n in $(seq 1000); do head -c $((n * 7)) /dev/urandom >in/$n; done";
const REVERSE: &str =
    "--input in/{} --output out/{} --range 1-1000 -- 'echo {} >>~/ran; tac in/{} >out/{}'";
pub(crate) const COMPARE: &str = "for n in $(seq 1000); do tac in/$n | cmp - out/$n || exit; done";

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
fn one_run_uses_slurm_grid_engine_and_htcondor_together() {
    let clusters =
        [Kind::Slurm, Kind::Sge, Kind::Condor].map(|kind| Cluster::start(kind, Path::new(BINARY)));
    let laptop = Laptop::start(&clusters.each_ref(), Path::new(BINARY));
    // The first tasks hold their slots until all three clusters are full.
    let full = laptop.sh(
        r#"for kind in slurm sge condor; do printf '[site.%s]\nscheduler = "%s"\nssh = "%s"\n' $kind $kind $kind; done >sites.toml
        (coaster run -q --range 1-200 -- 'until [ -e /tmp/go ]; do sleep 0.2; done # {}'; echo $? >code) >said 2>&1 &
        until [ -e code ] || coaster status 2>&1 | grep -q '48 running'; do sleep 0.2; done"#,
    );
    assert_eq!(full.code, 0, "{:?}", laptop.sh("cat said; coaster status"));
    for (cluster, node) in clusters.iter().flat_map(|it| [(it, "node1"), (it, "node2")]) {
        cluster.as_root_on(node, "touch /tmp/go");
    }
    let ran = laptop.sh("until [ -s code ]; do sleep 0.2; done; cat said >&2; cat code
        coaster results --format csv | sed -n 2,49p | cut -d, -f9 | sort | uniq -c | xargs");
    assert_eq!(ran.stdout, "0\n16 condor 16 sge 16 slurm\n", "{}", ran.stderr);
    assert!(clusters.iter().all(|cluster| cluster.queue().is_empty()));
}

#[test]
#[ignore = "needs Docker"]
fn a_machine_that_shares_no_files_is_invited_through_ssh() {
    let slurm = Cluster::start(Kind::Slurm, Path::new(BINARY));
    let laptop = Laptop::start(&[&slurm], Path::new(BINARY));
    let ran = laptop.sh(&format!(
        "{INPUTS}; coaster run --scheduler manual {REVERSE} & core=$!
        until coaster invite >/dev/null 2>&1; do sleep 0.05; done
        coaster invite | ssh slurm bash && wait $core && {COMPARE}"
    ));
    assert_eq!(ran.code, 0, "{ran:?}");
    assert_eq!(slurm.sh("wc -l <ran; ls; pgrep -c coaster").stdout, "1000\nran\n0\n");
}
