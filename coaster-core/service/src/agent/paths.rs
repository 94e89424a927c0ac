//! Where a run's pilots find things when they share its file system.

use std::path::Path;

use coaster_engine::problem::{Problem, Result};

use crate::place;
use crate::scheduler::{Paths, Surroundings};
use crate::store::RunDir;

pub(super) fn paths_for(dir: &RunDir, surroundings: &Surroundings) -> Result<Paths> {
    let text = |path: &Path| {
        let problem = || Problem::new("pilot scripts need a path in UTF-8").at(path.display());
        path.to_str().map(str::to_owned).ok_or_else(problem)
    };
    let variables = |surroundings: &Surroundings| {
        let texts =
            surroundings.for_scheduler().map(|(name, value)| name.to_str().zip(value.to_str()));
        texts.flatten().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    };
    let (named, real) = (place::program()?, std::env::current_exe()?);
    Ok(Paths {
        worker: vec![text(&named)?, "worker".to_owned()],
        linked_program: text(&real).ok().filter(|_| real != named),
        directory: text(&place::directory()?)?,
        access: text(&dir.access().0)?,
        unpack_access: String::new(),
        pilots: text(&dir.pilots())?,
        env: variables(surroundings),
        core_env: variables(&Surroundings::now()),
    })
}
