//! Which run a command means.

use std::path::{Path, PathBuf};

use coaster_engine::problem::{Problem, Result};
use coaster_service::api::{Run, RunDir, is_live};
use futures_util::future::join_all;

#[derive(Default, clap::Args)]
pub(super) struct Which {
    /// The run's directory [default: the newest under ./coaster-runs]
    pub(super) run: Option<PathBuf>,
    /// The same, as an option
    #[arg(long, value_name = "RUN", conflicts_with = "run")]
    pub(super) dir: Option<PathBuf>,
}

impl Which {
    pub(super) fn path(&self) -> Option<&Path> {
        self.run.as_deref().or(self.dir.as_deref())
    }

    pub(super) fn dir(&self) -> Result<RunDir> {
        RunDir::find(self.path())
    }

    pub(super) async fn open(&self) -> Result<Run> {
        Ok(Run::open(self.dir()?).await?)
    }

    /// For commands that change a run, where a guess could end the wrong one.
    pub(super) async fn only_live(&self) -> Result<RunDir> {
        let if_live = async |dir: RunDir| is_live(&dir).await.then_some(dir);
        let all = if self.path().is_none() { RunDir::all() } else { Vec::new() };
        let live =
            Vec::from_iter(join_all(all.into_iter().map(if_live)).await.into_iter().flatten());
        match &live[..] {
            [] => self.dir(),
            [only] => Ok(only.clone()),
            several => {
                let names: Vec<String> = several.iter().map(RunDir::to_string).collect();
                Err(Problem::new("several runs are live")
                    .remedy(format!("name one of {}", names.join(", "))))
            }
        }
    }

    pub(super) async fn open_only_live(&self) -> Result<Run> {
        Ok(Run::open(self.only_live().await?).await?)
    }
}
