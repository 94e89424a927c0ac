//! The core alone: how its speed and memory grow with tasks and workers, and how soon it starts.
//! Arguments such as `1000000x10` or `1000000x10-mixed` pick tasks and workers, `crowds` compares
//! many workers with ten, and `starts` and `chain` are the others. See docs/performance.md.
#![allow(clippy::unwrap_used)]

mod measure;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::Path;
use std::process::{ExitCode, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use coaster_protocol::access::Access;
use coaster_service::driver::block_on;
use conformance::fake_worker::{self, Links};
use measure::limits::{hold, median, spread, verdict};
use measure::{coaster, processor_seconds, seconds, spawn_rate};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const CASES: &str = "starts chain crowds 10000000x10 \
    3000000x9000-relays \
    1000000x10-mixed 1000000x1000-mixed \
    1000000x10-stages 1000000x10-triples";
const ROUNDS: usize = 3;

/// What ten times the workers may add to the cost of a task.
const FLAT: f64 = 1.25;

const LINKS: u32 = 1000;

fn write_tasks(path: &Path, count: u64, kind: &str) {
    let mut file = BufWriter::new(File::create(path).unwrap());
    for n in 0..count {
        let command = format!("simulate --seed {n} --input data/{n}.dat");
        let keys = match (kind, n * 3 / count, n % 3) {
            ("" | "relays" | "trunks", ..) => None,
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
            _ => panic!("the kinds are mixed, stages, triples, relays and trunks"),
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

#[derive(Clone, Copy, Default)]
struct Figures {
    /// Tasks a second, until the last is on disk.
    rate: f64,
    /// The core's processor seconds for each task.
    cost: f64,
    megabytes: f64,
    /// The seconds of a `status` while all slots are held, and of the slowest at full speed.
    status_at_rest: f64,
    slowest_status: f64,
}

/// Watches the core until it has gone, and returns its processor seconds.
fn watch(directory: &Path, pid: u32, figures: &Mutex<Figures>) -> f64 {
    let (mut used, path) = (0.0_f64, format!("/proc/{pid}/status"));
    for tick in 1.. {
        let Some(text) = fs::read_to_string(&path).ok().filter(|it| it.contains("VmHWM")) else {
            break;
        };
        used = used.max(processor_seconds(pid));
        let mut figures = figures.lock().unwrap();
        figures.megabytes = megabytes(&text, "VmHWM");
        if tick % 50 == 0 && figures.status_at_rest > 0.0 {
            let time = seconds(&mut coaster(directory, "status run"));
            figures.slowest_status = figures.slowest_status.max(time);
        }
        drop(figures);
        std::thread::sleep(Duration::from_millis(5));
    }
    used
}

fn dispatch(directory: &Path, file: &str, tasks: u64, workers: u32, kind: &str) -> Figures {
    let relays = if kind == "relays" { 256 } else { 0 };
    let site =
        format!("--scheduler manual --set address=127.0.0.1 --set workers_per_relay={relays}");
    let mut run = coaster(directory, &format!("run -q {site} --dir run {file}"));
    let mut core = run.stderr(Stdio::piped()).spawn().unwrap();
    // It asks for workers once it has read the tasks.
    let mut said = BufReader::new(core.stderr.take().unwrap());
    said.read_line(&mut String::new()).unwrap();
    let (pid, figures) = (core.id(), Arc::new(Mutex::new(Figures::default())));
    let (noted, place) = (figures.clone(), directory.to_owned());
    let on_arrival = move || {
        let rest = median([(); 5].map(|()| seconds(&mut coaster(&place, "status run"))));
        let mut noted = noted.lock().unwrap();
        *noted = Figures { status_at_rest: rest, cost: processor_seconds(pid), ..*noted };
    };
    let links = if kind == "trunks" { Links::TrunksAlone } else { Links::Real };
    let (time, used) = block_on(async {
        let (noted, place) = (figures.clone(), directory.to_owned());
        let watch = tokio::task::spawn_blocking(move || watch(&place, pid, &noted));
        let access = Access(directory.join("run/access"));
        let serving = fake_worker::serve(&access, (workers, links), tasks, on_arrival).await?;
        let (served, used) = (Instant::now(), watch.await?);
        Ok((serving + served.elapsed(), used))
    })
    .unwrap();
    assert!(core.wait().unwrap().success());
    fs::remove_dir_all(directory.join("run")).unwrap();
    let (figures, tasks) = (*figures.lock().unwrap(), tasks as f64);
    Figures { rate: tasks / time.as_secs_f64(), cost: (used - figures.cost) / tasks, ..figures }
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

fn main() -> ExitCode {
    let cases = measure::cases(CASES);
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let scratch = tempfile::tempdir().unwrap();
    for case in cases {
        match &*case {
            "starts" => starts(scratch.path()),
            "chain" => chain(scratch.path()),
            "crowds" => crowds(scratch.path()),
            _ => curve(scratch.path(), &case),
        }
    }
    verdict()
}

fn describe(case: &str, rounds: &[Figures]) {
    let all = |read: fn(&Figures) -> f64| rounds.iter().map(read);
    println!(
        "{case}: {} tasks a second, at {} µs; {:.0} MB; status in {:.0} ms, and {:.0} at full speed",
        spread(all(|it| it.rate), 0),
        spread(all(|it| it.cost * 1e6), 1),
        all(|it| it.megabytes).fold(0.0, f64::max),
        median(all(|it| it.status_at_rest * 1e3)),
        all(|it| it.slowest_status * 1e3).fold(0.0, f64::max),
    );
}

fn crowds(directory: &Path) {
    let in_turn = |crowds: [(u64, u32, &str); 2]| {
        let file = |tasks| format!("tasks-{tasks}");
        crowds.iter().for_each(|it| write_tasks(&directory.join(file(it.0)), it.0, ""));
        let run = |(tasks, workers, kind)| dispatch(directory, &file(tasks), tasks, workers, kind);
        let rounds = [(); ROUNDS].map(|()| crowds.map(run));
        for (index, (tasks, workers, kind)) in crowds.iter().enumerate() {
            describe(format!("{tasks}x{workers} {kind}").trim(), &rounds.map(|it| it[index]));
        }
        rounds
    };
    let rounds = in_turn([(3_000_000, 10, ""), (3_000_000, 10_000, "")]);
    hold(
        "  its share of the rate of ten",
        rounds.map(|[few, many]| many.rate / few.rate),
        2,
        0.6..,
    );
    hold("  its megabytes", rounds.map(|[_, many]| many.megabytes), 0, ..=200.0);
    let slowdowns = rounds.map(|[_, many]| many.slowest_status / many.status_at_rest);
    hold("  its slowest status, over that at rest", slowdowns, 1, ..=10.0);

    // As many tasks for each worker, since its going has a cost of its own.
    let rounds = in_turn([(1_000_000, 10_000, "trunks"), (10_000_000, 100_000, "trunks")]);
    let growth = rounds.map(|[few, many]| many.cost / few.cost);
    hold("  its cost a task, over that of 10,000", growth, 2, ..=FLAT);
}

fn curve(directory: &Path, case: &str) {
    let (size, kind) = case.split_once('-').unwrap_or((case, ""));
    let (tasks, workers) = size.split_once('x').unwrap();
    let (tasks, workers) = (tasks.parse().unwrap(), workers.parse().unwrap());
    let is_graph = ["stages", "triples"].contains(&kind);
    let file = if is_graph || kind == "mixed" { "tasks.jsonl" } else { "tasks" };
    write_tasks(&directory.join(file), tasks, kind);
    if is_graph {
        write_tasks(&directory.join("tasks"), tasks, "");
    }
    let rounds = [(); ROUNDS].map(|()| {
        let independent = is_graph.then(|| dispatch(directory, "tasks", tasks, workers, "").rate);
        (spawn_rate(1000, 2), dispatch(directory, file, tasks, workers, kind), independent)
    });
    describe(case, &rounds.map(|round| round.1));
    let (name, multiples) = ("  times the spawn loop", rounds.map(|round| round.1.rate / round.0));
    match kind {
        "mixed" => hold(name, multiples, 0, 100.0..),
        _ => println!("{name}: {}", spread(multiples, 0)),
    }
    if is_graph {
        let shares = rounds.map(|round| round.1.rate / round.2.unwrap());
        println!("  {} of the rate of independent tasks", spread(shares, 2));
    }
}
