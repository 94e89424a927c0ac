//! How running tasks are doing, for somebody who watches. Nothing is measured unless they ask.

use std::rc::Rc;
use std::time::Duration;

use coaster_protocol::{TaskId, Vitals};
use tokio::time::{Instant, sleep};

use super::family::Family;
use super::{Launcher, tree};

/// The kernel counts processor time in hundredths of a second.
const SPAN: Duration = Duration::from_millis(400);

pub(crate) fn of(
    tasks: &[TaskId],
    launcher: &Launcher,
) -> impl Future<Output = Vec<Vitals>> + use<> {
    let mut running = launcher.families.borrow().running();
    running.retain(|family| tasks.contains(&family.task.get()));
    let sample =
        |family: Rc<Family>| (family.task.get(), tree::cpu_time(&family.members()), family);
    let (before, began) = (Vec::from_iter(running.into_iter().map(sample)), Instant::now());
    async move {
        sleep(SPAN).await;
        let still_running =
            before.into_iter().filter(|(task, _, it)| !it.is_over() && it.task.get() == *task);
        let vitals = still_running.map(|(task, cpu, family)| {
            let members = family.members();
            let used = tree::cpu_time(&members).saturating_sub(cpu);
            Vitals {
                task,
                cpu_percent: (100.0 * used.div_duration_f64(began.elapsed())).round() as u32,
                memory: tree::resident_bytes(&members),
                silence: family.last_output.get().map(|time| time.elapsed()),
            }
        });
        vitals.collect()
    }
}
