//! Amounts of memory, nodes and GPUs, and signals.

use coaster_engine::text::brief;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use signal_hook::low_level::signal_name;

use super::options::Options;
use crate::slurm::failure::{Failure, Result};

pub(in crate::slurm) fn mebibytes(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let number = u64::from(number.parse::<u32>().ok()?);
    match unit {
        "K" | "KB" => Some(number.div_ceil(1024)),
        "" | "M" | "MB" => Some(number),
        "G" | "GB" => Some(number << 10),
        "T" | "TB" => Some(number << 20),
        _ => None,
    }
}

/// In the largest unit that keeps it whole.
pub(in crate::slurm) fn show_mebibytes(amount: u64) -> String {
    match amount {
        0 => "0".to_owned(),
        _ if amount.is_multiple_of(1 << 20) => format!("{}T", amount >> 20),
        _ if amount.is_multiple_of(1 << 10) => format!("{}G", amount >> 10),
        _ => format!("{amount}M"),
    }
}

/// The least and the most of `--nodes`.
pub(in crate::slurm) fn node_range(options: &Options) -> Result<Option<(u32, u32)>> {
    let Some(text) = options.get("nodes") else { return Ok(None) };
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    let range = least.trim().parse().ok().zip(most.trim().parse().ok());
    let wrong =
        || Failure::error(format_args!("\"{text}\" is not a valid node count")).with_code(255);
    range.filter(|&(least, most)| 1 <= least && least <= most).map(Some).ok_or_else(wrong)
}

/// What the options ask for, whatever the model.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(in crate::slurm) struct Gpus {
    pub(in crate::slurm) total: u32,
    pub(in crate::slurm) per_node: u32,
    pub(in crate::slurm) per_task: u32,
}

fn invalid_gres() -> Failure {
    Failure::error("Invalid generic resource (gres) specification")
}

impl Gpus {
    pub(in crate::slurm) fn of(options: &Options) -> Result<Gpus> {
        // Such as `2`, `a100:2` or `a100`.
        let count = |text: &str| {
            let last = text.rsplit(':').next().unwrap_or_default();
            let is_model = !text.contains(':') && last.contains(char::is_alphabetic);
            last.parse().ok().or(is_model.then_some(1)).ok_or_else(invalid_gres)
        };
        let sum = |name| {
            let mut items = options.get(name).into_iter().flat_map(|list| list.split(','));
            items.try_fold(0u32, |sum, item| count(item).map(|count| sum.saturating_add(count)))
        };
        let mut per_node = 0u32;
        for item in options.get("gres").into_iter().flat_map(|list| list.split(',')) {
            let item = item.trim_start_matches("gres/").trim_start_matches("gres:");
            match item.split(':').next().unwrap_or_default().to_ascii_lowercase().as_str() {
                "gpu" => {
                    per_node =
                        per_node.saturating_add(count(item.split_once(':').map_or("1", |it| it.1))?)
                }
                "none" | "" => {}
                _ => {
                    let what = Failure::unsupported(format_args!("--gres={}", brief(item, 40)));
                    return Err(what.then(invalid_gres()));
                }
            }
        }
        Ok(Gpus {
            total: sum("gpus")?,
            per_node: per_node.max(sum("gpus-per-node")?),
            per_task: sum("gpus-per-task")?,
        })
    }

    /// For one of so many nodes, which has so many tasks.
    pub(in crate::slurm) fn on_node(self, nodes: u32, tasks: u32) -> u32 {
        self.per_node.max(self.total.div_ceil(nodes)).max(self.per_task.saturating_mul(tasks))
    }
}

/// Such as `USR1`, `sigusr1` or `10`.
pub(in crate::slurm) fn signal_number(text: &str) -> Option<i32> {
    let name = format!("SIG{}", text.trim().to_ascii_uppercase().trim_start_matches("SIG"));
    let number = text.parse().ok().or_else(|| (1..32).find(|&it| signal_name(it) == Some(&name)));
    number.filter(|&number| Signal::from_named_raw(number).is_some())
}

/// A signal some seconds before a job's time limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::slurm) struct Warning {
    pub(in crate::slurm) signal: i32,
    pub(in crate::slurm) seconds: u16,
    /// For the script, and not for its steps.
    pub(in crate::slurm) is_for_script: bool,
}

impl Warning {
    pub(in crate::slurm) fn parse(text: &str) -> Option<Warning> {
        let (flags, rest) = text.split_once(':').unwrap_or(("", text));
        let (signal, seconds) = rest.split_once('@').unwrap_or((rest, "60"));
        flags.chars().all(|flag| "BbRr".contains(flag)).then_some(Warning {
            signal: signal_number(signal)?,
            seconds: seconds.parse().ok()?,
            is_for_script: flags.contains(['B', 'b']),
        })
    }
}
