//! Submitting pilots, or showing what would be submitted.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use coaster_engine::problem::{At, Problem, Result};
use coaster_engine::site::SchedulerKind;
use coaster_engine::text::{quote, quote_all};
use coaster_engine::{Order, Refusal, RefusalKind};
use tokio::fs::{self, File};

use super::Agent;
use super::process::{ask, run_with};
use crate::scheduler::{self, Paths, Reply, Request, Submission};

struct Job {
    /// The script's path and text.
    script: (String, String),
    submission: Submission,
}

impl Job {
    fn files(&self) -> impl Iterator<Item = &(String, String)> {
        [&self.script].into_iter().chain(&self.submission.files)
    }

    fn describe(&self) -> String {
        let Submission { argv, stdin, .. } = &self.submission;
        let stdin = stdin.as_ref().map(|path| format!(" < {}", quote(path))).unwrap_or_default();
        let files: String =
            self.files().map(|(path, text)| format!("--- {path}\n{text}")).collect();
        format!("\n$ {}{stdin}\n{files}", quote_all(argv))
    }

    async fn write(&self) -> Result<()> {
        for (path, text) in self.files() {
            fs::write(path, text).await.at(path)?;
            // Some schedulers run the file itself.
            fs::set_permissions(path, Permissions::from_mode(0o700)).await.at(path)?;
        }
        Ok(())
    }

    /// `folder` holds its files.
    async fn call(&self, folder: &str) -> Result<Reply> {
        let Submission { argv, stdin, runs_in_users_directory, .. } = &self.submission;
        let stdin = match stdin {
            Some(path) => File::open(path).await.at(path)?.into_std().await.into(),
            None => Stdio::null(),
        };
        Ok(run_with(argv, (!runs_in_users_directory).then_some(folder), stdin).await)
    }

    /// Moves its files, so that its script has this path.
    async fn rename(&self, script: &str) {
        for (path, _) in self.files() {
            let _ = fs::rename(path, path.replacen(&self.script.0, script, 1)).await;
        }
    }
}

fn cannot(problem: Problem) -> Refusal {
    Refusal { kind: RefusalKind::Permanent, problem }
}

impl Agent {
    pub fn describe(&self, orders: &[Order]) -> String {
        let jobs: String =
            orders.iter().filter_map(|order| Some(self.job(order)?.describe())).collect();
        // The user's variables may be secrets.
        let mut paths =
            Paths { env: <_>::default(), core_env: <_>::default(), ..self.paths.clone() };
        paths.unpack_access =
            "# Here the run's key and address are written into ./access.\n".into();
        let (path, script) =
            (paths.node_script(&self.site()), scheduler::node_script(&self.site(), &paths));
        if jobs.is_empty() { jobs } else { format!("{jobs}--- {path}\n{script}") }
    }

    /// Absent where pilots are not batch jobs.
    fn job(&self, order: &Order) -> Option<Job> {
        let site = self.site();
        let scheduler = scheduler::named(&site.scheduler)?;
        let request = Request {
            site: &site,
            order,
            cores: order.cores.or(self.cores.get())?,
            walltime: order.walltime?,
        };
        let path = format!("{}/{}.sh", self.paths.pilots, order.first);
        let submission = scheduler.submit(&request, &path);
        let script = scheduler::job_script(scheduler, &request, &self.paths);
        Some(Job { script: (path, script), submission })
    }

    pub async fn submit(&self, order: &Order) -> Result<String, Refusal> {
        let (site, folder) = (self.site(), &self.paths.pilots);
        let (Some(scheduler), Some(job)) = (scheduler::named(&site.scheduler), self.job(order))
        else {
            return self.start_local(order).await.map_err(cannot);
        };
        job.write().await.map_err(cannot)?;
        let submit = async || {
            scheduler::submitted(scheduler, &site, &job.call(folder).await.map_err(cannot)?)
        };
        // A limit on a user's jobs that refuses their first will never pass. It is tried twice,
        // since their last job may have ended in between.
        let refuses_the_first = async |answer: &Result<String, Refusal>| {
            matches!(answer, Err(Refusal { kind: RefusalKind::Limit, problem }) if problem.remedy.is_some())
                && order.count == 1
                && ask(|replies| scheduler.has_jobs(&site, replies)).await == Ok(false)
        };
        let mut answer = submit().await;
        if refuses_the_first(&answer).await {
            answer = submit().await;
            if refuses_the_first(&answer).await {
                answer = answer.map_err(|Refusal { problem, .. }| {
                    cannot(problem.at("a limit refuses even your first job"))
                });
            }
        }
        if answer.is_err() && !job.submission.runs_in_users_directory {
            // The last one is kept to look at; a site that refuses all must not leave a pile.
            job.rename(&format!("{folder}/{}.refused.sh", site.name)).await;
        }
        answer
    }

    async fn start_local(&self, order: &Order) -> Result<String> {
        let site = self.site();
        let is_here = site.scheduler == SchedulerKind::Here;
        let script = if is_here { self.here_script() } else { self.paths.node_script(&site) };
        let path = format!("{}/{}.log", self.paths.pilots, order.first);
        let log = File::options().append(true).create(true).open(&path).await.at(&path)?;
        let job = self.local.start(order.first, &script, log.into_std().await, is_here).await;
        job.at("cannot start a worker with bash")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_submission_has_its_stdin_and_its_files() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().to_str().unwrap();
        let (script, extra) = (format!("{folder}/7.sh"), format!("{folder}/7.sh.sub"));
        let submission = Submission {
            argv: ["cat", "-", "7.sh.sub"].map(str::to_owned).into(),
            stdin: Some(script.clone()),
            files: vec![(extra.clone(), "queue 1\n".to_owned())],
            ..Submission::default()
        };
        let job = Job { script: (script.clone(), "true\n".to_owned()), submission };
        assert_eq!(
            job.describe(),
            format!(
                "\n$ cat - 7.sh.sub < {}\n--- {script}\ntrue\n--- {extra}\nqueue 1\n",
                quote(&script)
            )
        );

        job.write().await.unwrap();
        for _ in ["the first call", "a second try"] {
            assert_eq!(job.call(folder).await.unwrap().stdout, "true\nqueue 1\n");
        }

        job.rename(&format!("{folder}/s.refused.sh")).await;
        let mut left = Vec::from_iter(
            scratch.path().read_dir().unwrap().map(|file| file.unwrap().file_name()),
        );
        left.sort();
        assert_eq!(left, ["s.refused.sh", "s.refused.sh.sub"]);
    }
}
