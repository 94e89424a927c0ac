//! Other runs whose cores have gone, and whose pilots may hold the nodes that this one waits for.

use coaster_engine::problem::Result;
use coaster_engine::text::{count, quote};
use coaster_service::api::{RunDir, abandoned_pilots};
use coaster_service::driver::{Handle, block_on};
use futures_util::future::join_all;

/// Absent unless `dir` is such a run.
pub(super) async fn warning(dir: &RunDir) -> Option<String> {
    let left = abandoned_pilots(dir).await.filter(|&left| left > 0)?;
    let dir = quote(dir.to_string());
    Some(format!(
        "the core of {dir} is dead, and the {} that it left may still hold nodes; go on with \
         `coaster resume {dir}`, or remove them with `coaster cancel {dir}`",
        count(left, "pilot")
    ))
}

/// On a thread of its own, since it reads their files while the core runs.
pub(super) fn warn_of(neighbours: Vec<RunDir>, core: Handle) -> Result<()> {
    if neighbours.is_empty() {
        return Ok(());
    }
    std::thread::Builder::new().name("neighbours".to_owned()).spawn(move || {
        let warn = async |dir| {
            if let Some(warning) = warning(dir).await {
                core.warn(warning).await;
            }
        };
        block_on(async { Ok(join_all(neighbours.iter().map(warn)).await) })
    })?;
    Ok(())
}
