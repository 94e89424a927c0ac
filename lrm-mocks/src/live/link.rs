//! A slow line in front of a command's stdin and stdout, such as an ssh's.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::{Duration, Instant};

const CHUNK: usize = 32 << 10;
/// About what OpenSSH keeps under way.
const CHUNKS_IN_FLIGHT: usize = 64;

#[derive(clap::Args)]
pub(super) struct Link {
    /// The round trip, in milliseconds
    #[arg(long, value_name = "MS", default_value_t = 0)]
    round_trip: u64,
    /// Bytes a second, each way
    #[arg(long, value_name = "N")]
    rate: Option<u64>,
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<std::ffi::OsString>,
}

impl Link {
    pub(super) fn run(&self) -> io::Result<i32> {
        let mut child = Command::new(&self.command[0])
            .args(&self.command[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (stdin, stdout) =
            child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        self.carry(io::stdin(), stdin);
        let _ = self.carry(stdout, File::from(io::stdout().as_fd().try_clone_to_owned()?)).join();
        Ok(child.wait()?.code().unwrap_or(255))
    }

    fn carry(
        &self,
        mut from: impl Read + Send + 'static,
        mut to: impl Write + Send + 'static,
    ) -> thread::JoinHandle<io::Result<()>> {
        let (delay, rate) = (Duration::from_millis(self.round_trip) / 2, self.rate);
        let (line, arrivals) = sync_channel(CHUNKS_IN_FLIGHT);
        thread::spawn(move || {
            let (mut buffer, mut free_at) = (vec![0; CHUNK], Instant::now());
            while let Ok(count @ 1..) = from.read(&mut buffer) {
                let sending = rate.map_or(Duration::ZERO, |rate| {
                    Duration::from_secs(count as u64) / rate.clamp(1, u32::MAX.into()) as u32
                });
                free_at = free_at.max(Instant::now()) + sending;
                if line.send((free_at + delay, buffer[..count].to_vec())).is_err() {
                    return;
                }
            }
        });
        thread::spawn(move || {
            arrivals.iter().try_for_each(|(due, bytes)| {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                to.write_all(&bytes)
            })
        })
    }
}
