//! The engine, the codec, the store and the scheduler parsers, each alone.
#![allow(clippy::unwrap_used)]

use std::hint::black_box;
use std::time::Duration;

use coaster_engine::task::{QueueKey, Turn};
use coaster_engine::{Poll, Record, State, TaskResult};
use coaster_protocol::link::{self, Reader};
use coaster_protocol::{AttemptId, Command, FromWorker, Outcome, Report, TaskId};
use coaster_service::config::Settings;
use coaster_service::driver::block_on;
use coaster_service::intake::{NewTask, Origin};
use coaster_service::scheduler::{self, Pending, Replies, Reply};
use coaster_service::store::{RunDir, RunRecord, Store};
use criterion::{Criterion, criterion_group, criterion_main};
use lrm_mocks::profile::Profile;
use simulator::{Batch, Place, Scenario, simulate};

const MANY: u32 = 10_000;

fn site(scheduler: &str) -> coaster_engine::site::Site {
    let mut settings = Settings::named("s");
    settings.set("scheduler", scheduler).unwrap();
    settings.site().unwrap()
}

fn engine(criterion: &mut Criterion) {
    let scenario = Scenario {
        places: vec![Place::new(site("slurm"), Profile::load("slurm", &[]).unwrap())],
        batches: vec![Batch::new(MANY, Duration::from_millis(1))],
        is_forecast: true,
        ..Scenario::default()
    };
    criterion.bench_function("engine: 10,000 tasks, with the simulator", |b| {
        b.iter(|| simulate(&scenario).unwrap())
    });
}

fn codec(criterion: &mut Criterion) {
    let report = FromWorker::Report(Report::Finished(
        AttemptId { task: TaskId(MANY), number: 1 },
        Outcome::default(),
    ));
    let encode = || {
        let mut frames = Vec::new();
        (0..MANY).for_each(|_| link::encode(black_box(&report), &mut frames));
        frames
    };
    criterion.bench_function("codec: encode 10,000 results", |b| b.iter(encode));
    let frames = encode();
    let decode = async || {
        let (mut reader, mut count) = (Reader::new(&frames[..]), 0);
        while count < MANY as usize {
            count += reader.receive_batch::<FromWorker>().await?.len();
        }
        Ok(count)
    };
    criterion
        .bench_function("codec: decode 10,000 results", |b| b.iter(|| block_on(decode()).unwrap()));
}

fn store(criterion: &mut Criterion) {
    let scratch = tempfile::tempdir().unwrap();
    let mut store =
        Store::create(&RunDir::at(scratch.path()).unwrap(), &RunRecord::default()).unwrap();
    store.start_journal().unwrap();
    let origin = Origin::default();
    let tasks =
        vec![NewTask::new(Command::Shell("simulate --seed 1".into()), 1).unwrap(); MANY as usize];
    criterion.bench_function("store: add, load, finish and commit 10,000 tasks", |b| {
        b.iter(|| {
            let before = Turn(store.tally().unwrap().total());
            store.add_tasks(&origin, tasks.clone()).unwrap();
            store.link("").unwrap().unwrap();
            for task in store.load(QueueKey(0), before, MANY as usize).unwrap() {
                let result = TaskResult {
                    task: task.id,
                    state: State::Done,
                    error: None,
                    attempts: 1,
                    last: None,
                };
                store.record(Record::Result(result)).unwrap();
            }
            store.commit().unwrap();
        });
    });
}

/// The replies come from a mock with 1,000 jobs in its queue.
fn parsers(criterion: &mut Criterion) {
    for (name, submit) in
        [("slurm", "sbatch"), ("pbspro", "qsub"), ("torque", "qsub"), ("sge", "qsub")]
    {
        let (site, mut replies) = (site(name), Replies::default());
        let poll = Poll { wants_names: true, ..Poll::default() };
        let parse = |replies: &Replies| {
            scheduler::named(&site.scheduler).unwrap().poll(&site, &poll, replies)
        };
        while let Err(Pending::Needs(argv)) = parse(&replies) {
            let script = format!(
                "for n in $(seq 1000); do printf '#!/bin/sh\\n:' | {submit} >/dev/null; done; \"$@\""
            );
            let mut mock = std::process::Command::new(env!("CARGO_BIN_EXE_coaster-conformance"));
            std::os::unix::process::CommandExt::arg0(&mut mock, "lrm-mock");
            mock.args([
                "exec",
                "--profile",
                name,
                "--set",
                "delays.queue_wait=1h",
                "--",
                "sh",
                "-c",
                &script,
                "sh",
            ]);
            let stdout = String::from_utf8(mock.args(&argv).output().unwrap().stdout).unwrap();
            replies.0.insert(argv, Reply { code: Some(0), stdout, stderr: String::new() });
        }
        assert_eq!(parse(&replies).unwrap().len(), 1000);
        criterion.bench_function(&format!("parser: 1,000 jobs of {name}"), |b| {
            b.iter(|| parse(&replies).unwrap())
        });
    }
}

criterion_group!(parts, engine, codec, store, parsers);
criterion_main!(parts);
