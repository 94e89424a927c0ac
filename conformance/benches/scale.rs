//! The core alone: how its speed and memory grow with tasks and workers, and how soon it starts.
//! Arguments such as `1000000x10` or `1000000x10-mixed` pick tasks and workers, and `starts` and
//! `chain` the others. See docs/performance.md.
#![allow(clippy::unwrap_used)]

mod measure;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use coaster_protocol::access::Access;
use coaster_service::driver::block_on;
use measure::{coaster, seconds, spawn_rate, spread};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const CURVE: &str = "10000x10 100000x10 1000000x10 10000000x10 \
    3000000x10 3000000x100 3000000x1000 3000000x10000 \
    100000x10-mixed 1000000x10-mixed 1000000x1000-mixed \
    1000000x10-stages 1000000x10-triples";
const ROUNDS: usize = 3;

const LINKS: u32 = 1000;

fn write_tasks(path: &Path, count: u64, kind: &str) {
    let mut file = BufWriter::new(File::create(path).unwrap());
    for n in 0..count {
        let command = format!("simulate --seed {n} --input data/{n}.dat");
        let keys = match (kind, n * 3 / count, n % 3) {
            ("", ..) => None,
            ("mixed", ..) => {
                // 24 shapes, in no order.
                let (cores, memory, minutes) =
                    (1 << (n * 7 % 3), 1 << (n * 5 % 4), 1 + n / 4 % 2 * 9);
                Some(format!(r#","cores":{cores},"memory":"{memory}G","time":"{minutes}m""#))
            }
            ("stages", 0, _) => Some(r#","name":"stage 0""#.to_owned()),
            ("stages", stage, _) => {
                Some(format!(r#","name":"stage {stage}","after":["stage {}"]"#, stage - 1))
            }
            ("triples", _, 0) => Some(String::new()),
            ("triples", ..) => Some(format!(r#","after":[{n}]"#)),
            _ => panic!("the kinds are mixed, stages and triples"),
        };
        match keys {
            Some(keys) => writeln!(file, r#"{{"command":"{command}"{keys}}}"#),
            None => writeln!(file, "{command}"),
        }
        .unwrap();
    }
    file.into_inner().unwrap().sync_all().unwrap();
}

/// Real tasks, of which each waits for the one before, against one bare spawn after another.
fn chain(directory: &Path) {
    let link = |n| format!("{{\"command\":\"/bin/true\",\"after\":[{n}]}}\n");
    let links = String::from_iter((1..LINKS).map(link));
    fs::write(directory.join("chain.jsonl"), "{\"command\":\"/bin/true\"}\n".to_owned() + &links)
        .unwrap();
    let in_spawns = [(); 5].map(|()| {
        let before = spawn_rate(LINKS, 1);
        let time = seconds(&mut coaster(directory, "run -q -j2 chain.jsonl"));
        time / f64::from(LINKS) * before.midpoint(spawn_rate(LINKS, 1))
    });
    println!("a chain of {LINKS}, in spawns a link: {}", spread(in_spawns, 1));
}

fn megabytes(status: &str, field: &str) -> f64 {
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<f64>().unwrap() / 1024.0
}

/// Tasks a second until the last is on disk, the core's peak megabytes, and the seconds of a
/// `status` at full speed and while all slots are held.
fn dispatch(directory: &Path, file: &str, tasks: u64, workers: u32) -> [f64; 4] {
    let mut run = coaster(
        directory,
        &format!("run -q --scheduler manual --set address=127.0.0.1 --dir run {file}"),
    );
    let mut core = run.stderr(Stdio::piped()).spawn().unwrap();
    // It asks for workers once it has read the tasks.
    let mut said = BufReader::new(core.stderr.take().unwrap());
    said.read_line(&mut String::new()).unwrap();
    let (pid, mut status) = (core.id(), coaster(directory, "status run"));
    let (at_rest, place) = (std::rc::Rc::new(std::cell::Cell::new(0.0)), directory.to_owned());
    let noted = at_rest.clone();
    let ask = move || noted.set(seconds(&mut coaster(&place, "status run")));
    let (serving, ending, (peak, asking)) = block_on(async {
        let watch = tokio::task::spawn_blocking(move || {
            let (mut peak, mut asking, mut ticks) = (0.0, 0.0, 0);
            while let Some(text) = fs::read_to_string(format!("/proc/{pid}/status"))
                .ok()
                .filter(|text| text.contains("VmHWM"))
            {
                (peak, ticks) = (megabytes(&text, "VmHWM"), ticks + 1);
                if ticks % 400 == 0 {
                    asking = seconds(&mut status).max(asking);
                }
                std::thread::sleep(Duration::from_millis(5));
            }
            (peak, asking)
        });
        let serving = conformance::fake_worker::serve(
            &Access(directory.join("run/access")),
            workers,
            tasks,
            ask,
        )
        .await?;
        let (served, watched) = (Instant::now(), watch.await?);
        Ok((serving, served.elapsed(), watched))
    })
    .unwrap();
    assert!(core.wait().unwrap().success());
    fs::remove_dir_all(directory.join("run")).unwrap();
    [tasks as f64 / (serving + ending).as_secs_f64(), peak, asking, at_rest.get()]
}

fn starts(directory: &Path) {
    let in_spawns =
        |seconds: &dyn Fn() -> f64| spread([(); 5].map(|()| seconds() * spawn_rate(1000, 2)), 0);
    println!(
        "`coaster run -- true`, in spawns: {}",
        in_spawns(&|| seconds(&mut coaster(directory, "run -j2 -- true")))
    );

    write_tasks(&directory.join("rest"), 999_999, "");
    let first = "echo >started; exec sleep 60\n";
    fs::write(
        directory.join("tasks"),
        [first.as_bytes(), &fs::read(directory.join("rest")).unwrap()].concat(),
    )
    .unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, directory.join("started"), rustix::fs::Mode::RWXU)
        .unwrap();
    let first_task = || {
        let start = Instant::now();
        let mut core = coaster(directory, "run -j1 tasks").stderr(Stdio::null()).spawn().unwrap();
        fs::read(directory.join("started")).unwrap();
        let time = start.elapsed().as_secs_f64();
        seconds(&mut coaster(directory, "cancel"));
        core.wait().map(|_| time).unwrap()
    };
    println!("to the first of a million tasks, in spawns: {}", in_spawns(&first_task));

    let task = r"cat /proc/$PPID/smaps_rollup /proc/$(ps -o ppid= $PPID | xargs)/smaps_rollup";
    let both =
        String::from_utf8(coaster(directory, "run -j1 --").arg(task).output().unwrap().stdout)
            .unwrap();
    let (worker, guardian) = both.split_at(both.rfind("Rss:").unwrap());
    println!(
        "an idle worker: {:.1} MB, and its guardian {:.1} MB of its own",
        megabytes(worker, "Rss:"),
        megabytes(guardian, "Private_Dirty:")
    );
}

fn main() {
    measure::leave_cargo();
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let scratch = tempfile::tempdir().unwrap();
    let mut cases: Vec<String> =
        std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if cases.is_empty() {
        cases.extend(["starts", "chain"].into_iter().chain(CURVE.split(' ')).map(String::from));
    }
    for case in cases {
        match &*case {
            "starts" => starts(scratch.path()),
            "chain" => chain(scratch.path()),
            _ => curve(scratch.path(), &case),
        }
    }
}

fn curve(directory: &Path, case: &str) {
    let (size, kind) = case.split_once('-').unwrap_or((case, ""));
    let (tasks, workers) = size.split_once('x').unwrap();
    let (tasks, workers) = (tasks.parse().unwrap(), workers.parse().unwrap());
    let (file, is_graph) = (
        if kind.is_empty() { "tasks" } else { "tasks.jsonl" },
        ["stages", "triples"].contains(&kind),
    );
    write_tasks(&directory.join(file), tasks, kind);
    if is_graph {
        write_tasks(&directory.join("tasks"), tasks, "");
    }
    let rounds = [(); ROUNDS].map(|()| {
        let independent = is_graph.then(|| dispatch(directory, "tasks", tasks, workers)[0]);
        (spawn_rate(1000, 2), dispatch(directory, file, tasks, workers), independent)
    });
    let most = |index: usize| rounds.iter().map(|round| round.1[index]).fold(0.0, f64::max);
    println!(
        "{case}: {} tasks a second, {} times the spawn loop; {:.0} MB; status in {:.0} ms{}",
        spread(rounds.map(|round| round.1[0]), 0),
        spread(rounds.map(|round| round.1[0] / round.0), 0),
        most(1),
        1000.0 * most(3),
        if most(2) > 0.0 {
            format!(", and {:.0} ms at full speed", 1000.0 * most(2))
        } else {
            String::new()
        },
    );
    if is_graph {
        let shares = rounds.map(|round| round.1[0] / round.2.unwrap());
        println!("  {} of the rate of independent tasks", spread(shares, 2));
    }
}
