//! The list of dialects, and all that is made from a profile and the dialect that it names.

use crate::cluster::{Cluster, Host};
use crate::dialect::Dialect;
use crate::model::Model;
use crate::profile::{DialectName, Profile};

pub(crate) const ALL: [DialectName; 8] = {
    use DialectName::*;
    [Slurm, Pbspro, Torque, Sge, Cobalt, Lsf, Condor, Gram]
};

pub(crate) fn of(name: DialectName) -> &'static dyn Dialect {
    match name {
        DialectName::Slurm => &crate::slurm::Slurm,
        DialectName::Pbspro | DialectName::Torque => &crate::pbs::Pbs,
        DialectName::Sge => &crate::sge::Sge,
        DialectName::Cobalt => &crate::cobalt::Cobalt,
        DialectName::Lsf => &crate::lsf::Lsf,
        DialectName::Condor => &crate::condor::Condor,
        DialectName::Gram => &crate::gram::Gram,
    }
}

impl Profile {
    /// A built-in profile or a `.toml` file, with `KEY=VALUE` overrides.
    pub fn load(name: &str, overrides: &[&str]) -> Result<Self, String> {
        Profile::read(name, overrides, |profile| {
            if let Some(name) = &profile.faults.lose_node
                && profile.model().node_named(name).is_none()
            {
                return Err(format!("faults.lose_node: there is no node `{name}`"));
            }
            of(profile.dialect).validate(profile)
        })
    }

    /// An idle cluster of this shape.
    pub fn model(&self) -> Model {
        let (mut nodes, mut queues, mut policy) = self.parts();
        of(self.dialect).configure(self, &mut nodes, &mut queues, &mut policy);
        Model::new(nodes, queues, policy)
    }
}

impl Cluster {
    pub fn new(profile: Profile, host: Host) -> Self {
        Cluster::speaking(of(profile.dialect), profile.model(), profile, host)
    }
}
