//! Whole runs of `/bin/true` as a share of a bare `posix_spawn` loop, interleaved. The argument
//! `peers` adds other tools. See docs/performance.md.
#![allow(clippy::unwrap_used)]

mod measure;

use std::path::Path;
use std::process::Command;

use coaster_service::agent::is_on_path;
use measure::{coaster, seconds, spawn_rate, spread};

const TASKS: u32 = 10_000;
/// For the slow peers, whose start-up is left out or small.
const FEWER: u32 = 1000;
const ROUNDS: usize = 5;

/// A peer's tasks a second, at two slots.
fn peer(name: &str, directory: &Path) -> f64 {
    let shell = |count: u32, script: &str| {
        let script = script.replace("COUNT", &count.to_string());
        let mut command = Command::new("bash");
        command
            .args(["-ec", &script, concat!(env!("CARGO_MANIFEST_DIR"), "/../ci/peers.py")])
            .current_dir(directory);
        let whole = seconds(&mut command);
        let own = std::fs::read_to_string(directory.join("seconds"))
            .ok()
            .filter(|_| script.contains(">seconds"));
        f64::from(count) / own.map_or(whole, |text| text.lines().last().unwrap().parse().unwrap())
    };
    match name {
        "xargs -P" => shell(TASKS, "seq COUNT | xargs -n1 -P2 /bin/true"),
        "GNU parallel" => shell(FEWER, "seq COUNT | parallel -j2 /bin/true"),
        "Parsl" => shell(FEWER, "python $0 parsl COUNT 2 >seconds"),
        "hq" => shell(TASKS, "export HQ_SERVER_DIR=$PWD/hq; hq server start --host 127.0.0.1 &
            until hq server info; do sleep 0.05; done; hq worker start --cpus 2 & hq worker wait 1
            TIMEFORMAT=%R; { time hq submit --wait --array 1-COUNT --stdout none --stderr none /bin/true; } 2>seconds
            hq server stop; wait"),
        _ => shell(FEWER, "python $0 hyperqueue COUNT 2 >seconds"),
    }
}

fn main() {
    measure::leave_cargo();
    let scratch = tempfile::tempdir().unwrap();
    let directory = scratch.path();
    std::fs::write(directory.join("tasks"), "/bin/true\n".repeat(TASKS as usize)).unwrap();
    let hyperqueue =
        if is_on_path("hq") { "hq" } else { "HyperQueue's wheel, which is slower than hq" };
    let peers = ["xargs -P", "GNU parallel", "Parsl", hyperqueue];
    let peers = if std::env::args().any(|word| word == "peers") { &peers[..] } else { &[] };
    for slots in [2, 64] {
        let peers = if slots == 2 { peers } else { &[] };
        let rounds = [(); ROUNDS].map(|()| {
            let before = spawn_rate(TASKS / 2, slots);
            let ours = f64::from(TASKS)
                / seconds(&mut coaster(directory, &format!("run -j {slots} tasks")));
            let bare = before.midpoint(spawn_rate(TASKS / 2, slots));
            let rates = [ours].into_iter().chain(peers.iter().map(|name| peer(name, directory)));
            (bare, rates.map(|rate| rate / bare).collect::<Vec<_>>())
        });
        println!(
            "{slots} slots: the loop makes {} a second",
            spread(rounds.iter().map(|round| round.0), 0)
        );
        for (index, name) in ["Coaster"].iter().chain(peers).enumerate() {
            println!("  {name}: {}", spread(rounds.iter().map(|round| round.1[index]), 2));
        }
    }
}
