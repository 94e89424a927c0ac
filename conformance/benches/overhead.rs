//! What a real task costs, beside a bare `posix_spawn` loop in the same run. Arguments pick among
//! `true`, `shell`, `serial`, `blocked` and `submit`. See docs/performance.md.
#![allow(clippy::unwrap_used)]

mod measure;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use measure::limits::{hold, spread, verdict};
use measure::{coaster, processor_seconds, rate_of, seconds, spawn_rate};

const ROUNDS: usize = 9;
const TASKS: u32 = 10_000;
const SHELL_LINE: &str = "/bin/true >/dev/null";

/// Holds a lease on `bin/slow`, so that whoever runs it next waits in the kernel for 200 ms.
const SLOW_FILE_SYSTEM: &str = "open my $file, '<', 'bin/slow' or die; $| = 1;
    $SIG{IO} = sub { select undef, undef, undef, 0.2; exit }; fcntl $file, 1024, 1 or die $!;
    print qq(ready\\n); sleep 60; die";

fn write_tasks(directory: &Path, lines: &[(&str, u32)]) {
    let lines = lines.iter().map(|(line, count)| format!("{line}\n").repeat(*count as usize));
    fs::write(directory.join("tasks"), String::from_iter(lines)).unwrap();
}

fn share_of_the_loop(directory: &Path, line: &str, count: u32, bare: &mut Command, limit: f64) {
    write_tasks(directory, &[(line, count)]);
    for slots in [2, 64] {
        let mut before = rate_of(bare, count / 2, slots);
        let rounds = [(); ROUNDS].map(|()| {
            let time = seconds(&mut coaster(directory, &format!("run -j {slots} tasks")));
            let after = rate_of(bare, count / 2, slots);
            let rate = std::mem::replace(&mut before, after).midpoint(after);
            (rate, f64::from(count) / time / rate)
        });
        let rates = spread(rounds.map(|round| round.0), 0);
        let name = format!("`{line}` at {slots} slots, as a share of {rates} a second");
        hold(&name, rounds.map(|round| round.1), 2, limit..);
    }
}

/// The time of the one thread that every task must pass through. On eight slots, a task lasts 3 ms.
fn serial_time(directory: &Path) {
    write_tasks(directory, &[("/bin/true", TASKS), ("cat /proc/$PPID/task/$PPID/schedstat", 1)]);
    let rounds = [(); 5].map(|()| {
        let before = processor_seconds("self");
        spawn_rate(TASKS / 2, 8);
        let bare = (processor_seconds("self") - before) / f64::from(TASKS / 2);
        let said = coaster(directory, "run -j 8 tasks").output().unwrap().stdout;
        let nanoseconds: f64 =
            String::from_utf8(said).unwrap().split(' ').next().unwrap().parse().unwrap();
        (nanoseconds / 1e9 / f64::from(TASKS), bare)
    });
    let time = spread(rounds.map(|(serial, _)| serial * 1e6), 1);
    let name = format!("a bare spawn's processor time, over the worker's serial {time} µs");
    hold(&name, rounds.map(|(serial, bare)| bare / serial), 0, 30.0..);
}

fn blocked_start(directory: &Path) {
    // It is on the tasks' `PATH` alone, or the core would be the first to read it.
    fs::create_dir(directory.join("bin")).unwrap();
    fs::copy("/bin/true", directory.join("bin/slow")).unwrap();
    write_tasks(directory, &[("/bin/true", 500), ("slow", 1), ("/bin/true", 2500)]);
    let pauses = [(); 5].map(|()| {
        let mut perl = Command::new("perl");
        perl.args(["-e", SLOW_FILE_SYSTEM]).current_dir(directory).stdout(Stdio::piped());
        let mut perl = perl.spawn().unwrap();
        BufReader::new(perl.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        seconds(&mut coaster(directory, "run -j 4 --set env.PATH=bin --dir blocked tasks"));
        assert!(perl.wait().unwrap().success());
        let rows = coaster(directory, "results blocked").output().unwrap().stdout;
        fs::remove_dir_all(directory.join("blocked")).unwrap();
        let rows = serde_json::Deserializer::from_slice(&rows).into_iter::<serde_json::Value>();
        let rows = Vec::from_iter(rows.map(Result::unwrap));
        let time = |row: &serde_json::Value, key: &str| row[key].as_f64().unwrap();
        assert!(time(&rows[500], "ended") - time(&rows[500], "started") >= 0.2, "it never blocked");
        let mut starts = Vec::from_iter(rows.iter().map(|row| time(row, "started")));
        starts.sort_by(f64::total_cmp);
        starts.windows(2).map(|pair| (pair[1] - pair[0]) / 0.2).fold(0.0, f64::max)
    });
    hold("the longest pause in starts, as a share of one that blocks", pauses, 2, ..=0.1);
}

fn submissions(directory: &Path) {
    let in_spawns = [(); 5].map(|()| {
        let before = spawn_rate(2000, 2);
        seconds(&mut coaster(directory, "serve -j2 --detach --dir service"));
        let start = Instant::now();
        let submit = || seconds(&mut coaster(directory, "submit --dir service -- /bin/true"));
        std::thread::scope(|scope| {
            (0..50).for_each(|_| drop(scope.spawn(|| [(); 20].map(|()| submit()))));
        });
        let each = start.elapsed().as_secs_f64() / 1000.0;
        seconds(&mut coaster(directory, "stop service"));
        fs::remove_dir_all(directory.join("service")).unwrap();
        each * before.midpoint(spawn_rate(2000, 2))
    });
    hold("one of 1,000 `submit` calls, 50 at a time, in spawns", in_spawns, 1, ..=10.0);
}

fn main() -> ExitCode {
    let cases = measure::cases("true shell serial blocked submit");
    let scratch = tempfile::tempdir().unwrap();
    let directory = scratch.path();
    for case in cases {
        match &*case {
            "true" => {
                let bare = &mut Command::new("/bin/true");
                share_of_the_loop(directory, "/bin/true", TASKS, bare, 0.93);
            }
            "shell" => {
                let mut bare = Command::new("/bin/bash");
                bare.args(["-c", SHELL_LINE]);
                share_of_the_loop(directory, SHELL_LINE, TASKS / 4, &mut bare, 0.95);
            }
            "serial" => serial_time(directory),
            "blocked" => blocked_start(directory),
            "submit" => submissions(directory),
            _ => panic!("there is no case {case}"),
        }
    }
    verdict()
}
