use std::time::Duration;

use coaster_engine::text::quote;

use super::{Check, Finding, of_pool};
use crate::suite::{Halt, Subject, Suite, Trial};

pub(super) const CHECK: Check = of_pool("cleanup", "no job, process or file is left", judge);

/// Run on the login node, with a pattern for all that is ours.
const LEFTOVERS: &str = r#"grep -lsaE -e "$ours" /proc/[0-9]*/cmdline | while read -r file; do
    tr '\0' '\n' <"$file" | grep -qxE 'worker|relay|.*/pilots/.*' && echo "process $(tr '\0' ' ' <"$file")"; done 2>/dev/null
ls -d ~/* "$PWD"/* .coaster/* 2>/dev/null | sort -u | grep -E -e "$names" | sed 's/^/file /'; true"#;

fn judge(suite: &Suite, subject: &Subject) -> Trial<Finding> {
    // Whatever became of the other checks, there must have been something to clean up after.
    match suite.pool(subject) {
        Err(halt) if matches!(halt, Halt::Interrupted) || subject.prefixes.borrow().is_empty() => {
            return Err(halt);
        }
        _ => {}
    }
    let scratch = suite.scratch.path().file_name().unwrap_or_default().to_string_lossy();
    let script = format!(
        "names={}; ours=\"$names|\"{}; {LEFTOVERS}",
        quote(subject.prefixes.borrow().join("|")),
        quote(&scratch)
    );
    let (mut jobs, mut others) = (Vec::new(), Vec::new());
    suite.ask_until(Duration::from_secs(10), || {
        jobs = subject.our_jobs()?;
        others = subject.shell(&script)?.lines().map(String::from).collect();
        Ok(jobs.is_empty() && others.is_empty())
    })?;
    let files = others.iter().filter(|line| line.starts_with("file ")).count();
    let finding = Finding::new(
        format!("{} jobs, {} processes, {files} files", jobs.len(), others.len() - files),
        "none",
    )
    .because(jobs.iter().map(|job| job.record.clone()).chain(others.clone()));
    subject.cancel(&jobs)?;
    Ok(match () {
        () if !jobs.is_empty() => finding.fail("jobs outlive their run, and were cancelled again now; see `submit`"),
        () if files > 0 => finding.fail("each pilot leaves a file of the scheduler's; let `directives` and `skip_directives` leave its output option alone").drop_lines("skip_directives", &subject.site.skip_directives, |it| ["o", "output"].contains(&it.trim_matches('-'))),
        () if !others.is_empty() => finding.fail("processes outlive their run; see the evidence"),
        () => finding,
    })
}
