//! Shell text for the inside of a Grid Engine job.

use crate::scheduler::common::launchers::{Launcher, Start};

/// The job's configuration was written as it started, but only the master knows its limit.
pub(super) const READ_END: &str = r#"started=$(stat -c %Y "$SGE_JOB_SPOOL_DIR/config" 2>/dev/null)
value=$(timeout 20 qstat -j "$JOB_ID" 2>/dev/null | sed -n 's/^hard.resource_list.*[ ,]h_rt=\([0-9:]*\).*/\1/p')
[ "$value" ] || value=$(timeout 20 qstat -F h_rt -q "$QUEUE@$HOSTNAME" 2>/dev/null | sed -n 's/.*:h_rt=//p')
left "$value" "$started""#;

/// A line for each host and queue, and no file at all without a parallel environment.
pub(super) const READ_SLOTS: &str = r#"if [ -z "$PE_HOSTFILE" ]; then grant "$HOSTNAME" "${NSLOTS:-1}"
else while read -r host slots _; do grant "$host" "$slots"; done <"$PE_HOSTFILE"; fi"#;

/// `h_vmem` for all slots of the first node is the limit that the job's processes have there.
pub(super) const READ_MEMORY: &str = r#"if grep -qs '^h_vmem=[0-9]' "$SGE_JOB_SPOOL_DIR/config" && value=$(ulimit -Hv) && [ "$value" != unlimited ]; then
    for host in "${hosts[@]}"; do memories[$host]=$((value * ${cores[$host]} / ${cores[${hosts[0]}]} >> 10)); done
fi"#;

pub(super) const QRSH: Launcher = Launcher {
    name: "qrsh",
    owner: Some("Grid Engine"),
    start: Start::OnHost(|| r#"qrsh -inherit -nostdin -noshell "$host" "$@""#.to_owned()),
};
