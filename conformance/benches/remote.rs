//! A remote site on the `slurm` mock: what 100 ms of round trip adds to 1,000 staged tasks on two
//! slots, and the memory that a 2 GB output takes. See docs/performance.md.
#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "../tests/support/mod.rs"]
mod support;

use std::time::Instant;

use support::Sandbox;

const SITE: &str =
    "--scheduler slurm --set ssh=head --set workdir=far --set cores_per_node=2 --set max_pilots=1";

fn main() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir in; for n in $(seq 1000); do head -c 1000 /dev/urandom >in/$n; done");
    let seconds = |round_trip: u32| {
        let start = Instant::now();
        let link = format!("--set 'ssh_command=lrm-mock link --round-trip {round_trip} -- ssh'");
        sandbox.on("slurm", &format!("coaster run {SITE} {link} --input in/{{}} --output out/{{}} --range 1-1000 -- cp in/{{}} out/{{}}")).exits(0);
        let seconds = start.elapsed().as_secs_f64();
        sandbox.ok("diff -r in out && rm -r out");
        seconds
    };
    // The first run copies the program.
    seconds(0);
    let mut rounds =
        [(); 5].map(|()| (seconds(0), seconds(100))).map(|(near, far)| ((far - near) / 0.1, near));
    rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
    let [(low, _), _, (median, near), _, (high, _)] = rounds;
    println!("100 ms adds {median:.0} round trips ({low:.0} to {high:.0}) to {near:.1} s");

    let script = format!(
        r#"{{ echo '{{"command": "head -c 2G /dev/zero >big", "outputs": "big"}}'; await '[ -e big ]'
          for pid in $(grep -ls "^HOME=$HOME" -z /proc/*/environ | cut -d/ -f3); do
            grep -qszxE 'run|relay|worker' /proc/$pid/cmdline || continue
            echo $(tr '\0' '\n' </proc/$pid/cmdline | sed -n 2p) $(grep VmHWM /proc/$pid/status); done >peaks
        }} | coaster run {SITE} --jsonl -; stat -c '%s bytes' big; cat peaks"#
    );
    print!("{}", sandbox.on("slurm", &script).exits(0).stdout);
}
