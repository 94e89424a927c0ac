use coaster_engine::site::Staging;

use super::{Check, Finding, of_pool};
use crate::suite::files::{FILE_SIZE, FILE_TASKS, FileTrip, MOST_FILE_MILLIS};
use crate::suite::{Halt, Need, Subject, Suite, Trial};

pub(super) const CHECK: Check = Check {
    needs: &[Need::Pool, Need::Files],
    owns: &["cannot stage files"],
    is_timed: true,
    ..of_pool("staging", "files arrive intact, and the cost per file", judge)
};

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    let pool = match suite.pool(subject) {
        Err(Halt::Broken(words)) if words.contains(CHECK.owns[0]) => {
            let finding = Finding { advice: None, ..Finding::broken(&words, CHECK.shows) };
            let finding = finding.fail("copies go to $TMPDIR on the nodes, which cannot be used; export another in `setup`");
            return Ok(finding.add_to_setup(&subject.site, "export TMPDIR=/tmp".to_owned()));
        }
        pool => pool?,
    };
    let trip =
        pool.files.as_ref().ok_or(Halt::DoesNotApply("nothing is copied to this remote site"))?;
    let FileTrip { plain, staged, errors } = trip;
    let (millis, dominates) = (trip.millis(), trip.is_slow());
    let rate = f64::from(staged.done) * FILE_SIZE as f64 / staged.seconds / 1000.0;
    let finding = Finding::new(
        format!("{} of {FILE_TASKS} intact, {millis:.1} ms a file", staged.done),
        format!("all intact, under {MOST_FILE_MILLIS} ms a file"),
    )
    .because([format!(
        "tasks with {} KiB in and out took {:.1} s, and {:.1} s without: {rate:.0} kB/s each way",
        FILE_SIZE >> 10,
        staged.seconds,
        plain.seconds
    )])
    .because(errors.clone())
    .figure("file_milliseconds", millis);
    Ok(match subject.site.staging() {
        Staging::Shared if staged.done < FILE_TASKS && staged.is_whole => finding.fail("files do not pass through the shared directory in time").set("staging", "copy"),
        Staging::Copy if staged.done < FILE_TASKS && staged.is_whole => finding.fail("files are lost or damaged; check the space in $TMPDIR on the nodes"),
        Staging::Copy if dominates => finding.fail(format!("staging dominates, since the link carries only {rate:.0} kB/s: keep the data on the cluster, in `workdir`")).set("staging", "shared"),
        Staging::Shared if dominates => finding.warn("the shared file system is slow for small files"),
        _ => finding,
    })
}
