//! Coaster beside other tools, on two slots. `true` is their share of a bare `posix_spawn` loop, and
//! `lengths` their efficiency on tasks of each length, as CSV. See docs/performance.md.
#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
mod measure;

use std::path::Path;
use std::process::Command;

use coaster_service::agent::is_on_path;
use measure::limits::spread;
use measure::{seconds, spawn_rate};

const LENGTHS: [f64; 9] = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0];

/// Each with how many tasks of no length it gets, and a script that runs `$2` so many times, `$1`. A
/// script that leaves its tool's start-up out writes its own time into `seconds`.
const TOOLS: [(&str, u32, &str); 6] = [
    ("Coaster", 10_000, "yes \"$2\" | head -n $1 >tasks; exec -a coaster \"$COASTER\" run -j2 tasks"),
    ("xargs -P", 10_000, "seq $1 | xargs -I{} -P2 $2"),
    ("GNU parallel", 1000, "seq $1 | parallel -N0 -j2 $2"),
    ("Parsl", 1000, "python $0 parsl $1 2 $2 >seconds"),
    ("HyperQueue's wheel", 1000, "python $0 hyperqueue $1 2 $2 >seconds"),
    (
        "hq",
        10_000,
        "export HQ_SERVER_DIR=$PWD/hq; hq server start --host 127.0.0.1 &
        until hq server info; do sleep 0.05; done; hq worker start --cpus 2 & hq worker wait 1
        TIMEFORMAT=%R; { time hq submit --wait --array 1-$1 --stdout none --stderr none $2; } 2>seconds
        hq server stop; wait",
    ),
];

fn time(script: &str, count: u32, task: &str, directory: &Path) -> f64 {
    let python = concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/peers.py");
    let mut bash = Command::new("bash");
    bash.args(["-ec", script, python, &count.to_string(), task]).current_dir(directory);
    let whole = seconds(bash.env("COASTER", env!("CARGO_BIN_EXE_coaster-conformance")));
    if !script.contains(">seconds") {
        return whole;
    }
    let own = std::fs::read_to_string(directory.join("seconds")).unwrap();
    own.lines().last().unwrap().parse().unwrap()
}

fn main() {
    let cases = measure::cases("true lengths");
    let scratch = tempfile::tempdir().unwrap();
    let tools = || TOOLS.into_iter().filter(|tool| tool.0 != "hq" || is_on_path("hq"));
    for (name, most, script) in tools().filter(|_| cases.iter().any(|case| case == "true")) {
        let shares = [(); 3].map(|()| {
            let before = spawn_rate(2500, 2);
            let rate = f64::from(most) / time(script, most, "/bin/true", scratch.path());
            rate / before.midpoint(spawn_rate(2500, 2))
        });
        println!("{name}: {}", spread(shares, 2));
    }
    for (name, most, script) in tools().filter(|_| cases.iter().any(|case| case == "lengths")) {
        for length in LENGTHS {
            let turns = ((2.0 / length).ceil() as u32).min(most / 2);
            let taken = time(script, 2 * turns, &format!("/bin/sleep {length}"), scratch.path());
            println!("{name},{length},{:.3}", f64::from(turns) * length / taken);
        }
    }
}
