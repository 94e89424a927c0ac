//! Sge

use crate::cluster::Cluster;
use crate::dialect::{Answer, Call, Dialect, Outage, Process, Reply, Role};
use crate::model::JobId;

pub(crate) struct Sge;

impl Dialect for Sge {
    fn commands(&self) -> &'static [(&'static str, Role)] { &[] }
    fn call(&self, _: &mut Cluster, _: &Call) -> Answer { Err(Reply::fail(1, "unwritten")) }
    fn unreachable(&self, _: &Cluster, _: &Call, _: Outage) -> Reply { Reply::fail(1, "unwritten") }
    fn script(&self, _: &mut Cluster, _: JobId) -> Process { Process::default() }
}
