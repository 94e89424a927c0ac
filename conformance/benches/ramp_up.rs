//! The time until 256 one-core workers all run a task on the `orthros` mock, at 100 ms a `qsub`,
//! beside a bare array. Arguments replace the site's options. See docs/performance.md.
#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "../tests/support/mod.rs"]
mod support;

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

fn main() {
    let given: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let site = if given.is_empty() { SITE.to_owned() } else { given.join(" ") };
    let coaster = |more| format!("coaster run {site} {more} --range 1-256 -- '{TASK} # {{}}'");
    let kinds = [
        ("a bare array", format!("echo '{TASK}' | qsub -S /bin/bash -j y -o /dev/null -t 1-256")),
        ("coaster", coaster("")),
        ("coaster, arrays = false", coaster("--set arrays=false")),
    ];
    let rounds = [(); ROUNDS].map(|()| kinds.each_ref().map(|(_, command)| ramp_up(command)));
    for (index, (name, _)) in kinds.iter().enumerate() {
        let mut times = rounds.map(|round| round[index].0);
        times.sort_by(f64::total_cmp);
        let [low, _, median, _, high] = times;
        println!("{name}: {median:.2} s ({low:.2} to {high:.2}), {} qsub", rounds[0][index].1);
    }
}
