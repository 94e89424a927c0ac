//! The time until 256 one-core workers all run a task on the `orthros` mock, at 100 ms a `qsub`,
//! beside a bare array. Arguments replace the site's options. See docs/performance.md.
#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
mod measure;
#[allow(dead_code)]
#[path = "../tests/support/mod.rs"]
mod support;

use measure::limits::{hold, median, spread, verdict};
use support::Sandbox;

const SITE: &str = "--scheduler sge --set cores_per_node=1 --set max_pilots=320";
const TASK: &str = "echo >~/arrived; read <~/gate";
const ROUNDS: usize = 5;

/// Seconds until the 256th task has started, and the calls of `qsub`.
fn ramp_up(command: &str) -> (f64, usize) {
    let script = format!(
        "mkfifo arrived gate; exec 8<>arrived 9<>gate; start=$EPOCHREALTIME
        {command} >/dev/null &
        head -n 256 <&8 >/dev/null; echo $start $EPOCHREALTIME
        yes '' | head -n 256 >&9; wait $!; await '! qstat | grep .'"
    );
    let sandbox = Sandbox::new();
    let times = sandbox.on("orthros --set delays.submit=100ms", &script).exits(0).stdout;
    let (start, end) = times.trim().split_once(' ').unwrap();
    (end.parse::<f64>().unwrap() - start.parse::<f64>().unwrap(), sandbox.calls("qsub").len())
}

fn main() -> std::process::ExitCode {
    let site = measure::cases(SITE).join(" ");
    let coaster = |more| format!("coaster run {site} {more} --range 1-256 -- '{TASK} # {{}}'");
    let kinds = [
        ("a bare array", format!("echo '{TASK}' | qsub -S /bin/bash -j y -o /dev/null -t 1-256")),
        ("coaster", coaster("")),
        ("coaster, arrays = false", coaster("--set arrays=false")),
    ];
    let rounds = [(); ROUNDS].map(|()| kinds.each_ref().map(|(_, command)| ramp_up(command)));
    let times = |kind: usize| rounds.map(|round| round[kind].0);
    let name = |kind: usize| format!("{}, with {} qsub", kinds[kind].0, rounds[0][kind].1);
    println!("{}: {}", name(0), spread(times(0), 2));
    hold(&name(1), times(1), 2, ..=1.25 * median(times(0)) + 1.0);
    println!("{}: {}", name(2), spread(times(2), 2));
    verdict()
}
