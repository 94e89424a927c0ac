//! The threads that start tasks. Each sleeps while its child gets ready, which on a slow file system
//! takes long, so more are added when none gets on.
//!
//! None ever ends, since that would signal every child that asked to die with its parent.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::sys::Spawner;

/// A start that has waited so long, while no other began, gets a new thread.
pub(super) const STANDSTILL: Duration = Duration::from_millis(8);

/// One thread starts short tasks as fast as so many cores finish them.
const CORES_PER_THREAD: usize = 8;
const MOST_THREADS: usize = 64;
const STACK: usize = 256 << 10;

type Job = Box<dyn FnOnce(&Spawner) + Send>;

pub(super) struct Spawners {
    pool: Arc<Pool>,
    threads: Cell<usize>,
    /// Up to so many are added as soon as all are busy.
    usual_threads: usize,
}

struct Pool {
    queue: Mutex<Queue>,
    has_job: Condvar,
}

struct Queue {
    jobs: VecDeque<Job>,
    idle_threads: usize,
    last_moved: Instant,
}

impl Spawners {
    pub(super) fn new() -> Spawners {
        let cores = rustix::thread::sched_getaffinity(None).map_or(1, |mask| mask.count());
        let queue = Queue { jobs: VecDeque::new(), idle_threads: 0, last_moved: Instant::now() };
        Spawners {
            pool: Arc::new(Pool { queue: Mutex::new(queue), has_job: Condvar::new() }),
            threads: Cell::new(0),
            usual_threads: 2 + cores as usize / CORES_PER_THREAD,
        }
    }

    /// Fails only if there is no thread, and none to be had.
    pub(super) fn run(&self, job: impl FnOnce(&Spawner) + Send + 'static) -> io::Result<()> {
        let is_first = self.threads.get() == 0;
        if is_first {
            self.add_thread()?;
        }
        let (job, mut queue) = (Box::new(job), self.pool.queue());
        queue.jobs.push_back(job);
        let has_taker = queue.jobs.len() <= queue.idle_threads;
        drop(queue);
        if has_taker {
            self.pool.has_job.notify_one();
        } else if !is_first && self.threads.get() < self.usual_threads {
            let _ = self.add_thread();
        }
        Ok(())
    }

    /// To be called at each [`STANDSTILL`] of a start. Returns whether any still waits for a thread.
    pub(super) fn relieve(&self) -> bool {
        let mut queue = self.pool.queue();
        let is_any_waiting = !queue.jobs.is_empty();
        let is_stuck = queue.idle_threads == 0 && queue.last_moved.elapsed() >= STANDSTILL;
        if is_any_waiting && is_stuck && self.threads.get() < MOST_THREADS {
            queue.last_moved = Instant::now();
            drop(queue);
            let _ = self.add_thread();
        }
        is_any_waiting
    }

    fn add_thread(&self) -> io::Result<()> {
        let (pool, builder) = (self.pool.clone(), std::thread::Builder::new());
        builder.name("spawner".to_owned()).stack_size(STACK).spawn(move || pool.serve())?;
        self.threads.update(|count| count + 1);
        Ok(())
    }
}

impl Pool {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        let (spawner, mut queue) = (Spawner::new(), self.queue());
        loop {
            if let Some(job) = queue.jobs.pop_front() {
                queue.last_moved = Instant::now();
                drop(queue);
                job(&spawner);
                queue = self.queue();
            } else {
                queue.idle_threads += 1;
                queue = self.has_job.wait(queue).unwrap_or_else(PoisonError::into_inner);
                queue.idle_threads -= 1;
            }
        }
    }
}
