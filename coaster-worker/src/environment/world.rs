//! The variables in which an MPI task differs from another: they describe all its ranks.

use coaster_protocol::variables::Share;
use coaster_protocol::{Member, World};

use super::Environment;
use crate::mpi::WorldFiles;

pub(super) fn describe<'a>(
    world: &World,
    files: &WorldFiles,
    shares: impl Iterator<Item = &'a (&'static str, Share)>,
    env: &mut Environment<'a>,
) {
    let members = &world.members;
    let ranks = members.iter().map(|member| member.ranks).sum::<u32>().to_string();
    let each = |of: fn(&Member) -> String| Vec::from_iter(members.iter().map(of));
    for &(name, share) in shares {
        let value = match share {
            Share::Nodes => each(|member| member.node.clone()).join(","),
            Share::NodeCount => members.len().to_string(),
            Share::Ranks | Share::Slots => ranks.clone(),
            Share::RankCores => world.cores_per_rank.to_string(),
            Share::SlotsOnNode => members[0].ranks.to_string(),
            Share::SlotsByNode => each(|member| member.ranks.to_string()).join(","),
            Share::CoresByNode => each(|member| member.size.cores.to_string()).join(","),
            Share::NodeFile => files.node_file(),
            Share::HostFile => files.host_file(),
            // As for any task on the first node.
            Share::Fixed(_)
            | Share::Cores
            | Share::SubmitDirectory
            | Share::StepMemory
            | Share::StepGpus => continue,
        };
        env.set(name.as_bytes(), value);
    }
    env.set(b"COASTER_RANKS", ranks);
    env.set(b"COASTER_NODEFILE", files.node_file());
    env.set(b"COASTER_MPIRUN", files.prefix());
}
