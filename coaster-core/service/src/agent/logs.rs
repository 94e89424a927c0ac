//! Reading what became of pilots from their logs.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use coaster_engine::Trace;
use coaster_protocol::PilotId;

use super::Agent;
use crate::scheduler;

const LOG_TAIL: i64 = 4096;

impl Agent {
    pub async fn inspect(&self, pilots: Vec<PilotId>) -> Vec<Trace> {
        let codes: Vec<_> = pilots.iter().map(|&pilot| self.local.exit_code(pilot)).collect();
        let folder = self.paths.pilots.clone();
        let read = move || {
            // One listing, since most pilots asked about are still queued and have no log.
            let files: HashSet<_> =
                fs::read_dir(&folder).into_iter().flatten().flatten().map(|f| f.path()).collect();
            let traces = pilots.into_iter().zip(codes).map(|(pilot, local_code)| {
                let path = files.get(&Path::new(&folder).join(format!("{pilot}.log")));
                let log = path.and_then(|path| tail(path).ok()).unwrap_or_default();
                let trace = scheduler::parse_log(pilot, &log);
                Trace { exit_code: trace.exit_code.or(local_code), ..trace }
            });
            traces.collect()
        };
        tokio::task::spawn_blocking(read).await.unwrap_or_default()
    }
}

fn tail(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    // This fails on a shorter file, which is then read whole.
    let _ = file.seek(SeekFrom::End(-LOG_TAIL));
    let mut bytes = Vec::new();
    file.take(2 * LOG_TAIL as u64).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
