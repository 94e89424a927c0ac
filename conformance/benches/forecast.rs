//! `forecast` beside a real run, on three mock clusters. See docs/performance.md.
#![allow(clippy::unwrap_used)]

#[allow(dead_code)]
#[path = "../tests/support/mod.rs"]
mod support;

use std::time::Instant;

use support::Sandbox;

/// The mock, the site's keys, the tasks, and the seconds of each.
const SCENARIOS: [(&str, &str, u32, u32); 3] = [
    ("slurm", "scheduler = 'slurm'", 160, 2),
    ("ranger", "scheduler = 'sge'\npe = '16way'\nmax_tasks = 6", 60, 2),
    ("mercury", "scheduler = 'torque'\narrays = false\nmax_submit_rate = 0.5", 200, 2),
];

fn main() {
    for (mock, site, tasks, seconds) in SCENARIOS {
        let sandbox = Sandbox::new();
        sandbox.write("sites.toml", format!("[site.{mock}]\n{site}"));
        let forecast = sandbox.ok(&format!(
            "coaster-conformance forecast --mock {mock} --sites sites.toml --tasks {tasks} --time {seconds}s"
        ));
        let expected: f64 = forecast.split(['(', ' ']).nth(3).unwrap().parse().unwrap();
        let start = Instant::now();
        let run =
            format!("coaster run --time {seconds}s --range 1-{tasks} -- 'sleep {seconds} # {{}}'");
        sandbox.on(mock, &run).exits(0);
        let real = start.elapsed().as_secs_f64();
        println!(
            "{mock}: forecast {expected:.1} s, real {real:.1} s: {:+.1}%",
            100.0 * (expected / real - 1.0)
        );
    }
}
