//! The GPUs that a node was granted, as its job names them.

use coaster_protocol::variables::DEVICES;

use super::Environment;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const GRID_ENGINE: &str = "SGE_HGR_gpu";

/// Each variable that lists the devices, with its name for each of them.
pub(crate) struct Gpus(Vec<(String, Vec<String>)>);

impl Gpus {
    pub(crate) fn granted(node: &str) -> Gpus {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let mut lists: Vec<(String, Vec<String>)> = variables
            .filter(|(name, _)| DEVICES.has(name.as_bytes()) || name == GRID_ENGINE)
            .map(|(name, list)| {
                let devices = list.split([',', ' ']).filter(|device| !device.is_empty());
                (name, devices.filter(|&one| one != "NoDevFiles").map(str::to_owned).collect())
            })
            .collect();
        lists.retain(|(_, devices)| !devices.is_empty());
        if lists.iter().all(|(name, _)| name == GRID_ENGINE) {
            let devices = lists.first().map_or_else(|| torques(node), |(_, list)| list.clone());
            let indexes: Vec<String> = devices.iter().map(|device| index(device)).collect();
            lists.extend((!indexes.is_empty()).then(|| (CUDA.to_owned(), indexes)));
        }
        Gpus(lists)
    }

    /// Absent if the job does not say which are its own.
    pub(crate) fn count(&self) -> Option<u32> {
        self.0.iter().map(|(_, devices)| devices.len() as u32).min()
    }

    /// The machine's name for the device at each place. Slurm may number a job's own from 0.
    pub(super) fn on_the_machine(&self, count: u32) -> Vec<String> {
        let slurms = ["SLURM_STEP_GPUS", "SLURM_JOB_GPUS"].into_iter().flat_map(std::env::var);
        let slurms = slurms.map(|list| list.split(',').map(str::to_owned).collect());
        let mut lists = slurms.chain(self.0.iter().map(|(_, devices)| devices.clone()));
        let named: Option<Vec<String>> = lists.find(|list: &Vec<_>| list.len() >= count as usize);
        let name = |place: usize| named.as_ref().map_or(place.to_string(), |it| index(&it[place]));
        (0..count as usize).map(name).collect()
    }

    /// Shows a task only the devices at these places of the grant.
    pub(super) fn show<'a>(&'a self, places: &[usize], env: &mut Environment<'a>) {
        if self.count().is_none_or(|count| places.iter().any(|&place| place >= count as usize)) {
            let indexes: Vec<String> = places.iter().map(usize::to_string).collect();
            return env.set(CUDA.as_bytes(), indexes.join(","));
        }
        // On an AMD node, the other lists count within what this one lets through.
        let is_nested = self.0.iter().any(|(name, _)| name == ROCR)
            && std::path::Path::new("/dev/kfd").exists();
        for (name, devices) in &self.0 {
            let device = |(within, &place): (usize, &usize)| match is_nested && name != ROCR {
                true => within.to_string(),
                false => devices[place].clone(),
            };
            let chosen: Vec<String> = places.iter().enumerate().map(device).collect();
            env.set(name.as_bytes(), chosen.join(if name == GRID_ENGINE { " " } else { "," }));
        }
    }
}

/// Torque writes a line such as `node1-gpu0` for each.
fn torques(node: &str) -> Vec<String> {
    let file = std::env::var_os("PBS_GPUFILE").and_then(|path| std::fs::read_to_string(path).ok());
    let lines = file.iter().flat_map(|text| text.lines());
    lines.filter_map(|line| Some(line.strip_prefix(node)?.strip_prefix('-')?.to_owned())).collect()
}

/// `1` for `gpu1` or `cuda1`. Any other name, such as a UUID, stays as it is.
fn index(device: &str) -> String {
    let number = device.trim_start_matches(|c: char| !c.is_ascii_digit());
    if number.parse::<u16>().is_ok() { number } else { device }.to_owned()
}
