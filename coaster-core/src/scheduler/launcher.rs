//! Starting the node script exactly once on each node of a job, with that node's grant.
//!
//! The shell text here expects `$node_script`, `$pilot` and `$deadline`.

use crate::site::{Launcher, SchedulerKind, Site};

const NODE: &str = r#"/bin/bash "$node_script" "$pilot" "$deadline""#;

/// The same on this node. Hundreds of pilots may start at once, so they start few processes.
const THIS_NODE: &str = r#". "$node_script" "$pilot" "$deadline""#;

/// Shell text that reads the current job's nodes into `hosts`, and their cores into `cores`.
pub(crate) fn read_grant(kind: SchedulerKind) -> String {
    let read = match kind {
        // The counts are written like `8(x2),3`.
        SchedulerKind::Slurm => {
            r#"for run in ${SLURM_JOB_CPUS_PER_NODE//,/ }; do
    IFS='(x)' read -r count _ times _ <<<"$run"
    for ((i = 0; i < ${times:-1}; i++)); do counts+=("$count"); done
done
for host in $(scontrol show hostnames); do grant "$host" "${counts[${#hosts[@]}]}"; done"#
        }
        // A line for each rank. On PBS Pro, one rank may stand for $NCPUS cores.
        SchedulerKind::PbsPro | SchedulerKind::Torque | SchedulerKind::Pbs => {
            r#"while read -r host _; do grant "$host" 1; done <"$PBS_NODEFILE"
for host in "${hosts[@]}"; do ((${cores[$host]} >= NCPUS)) || grant "$host" $((NCPUS - ${cores[$host]})); done"#
        }
        // A line for each host and queue, and no file at all without a parallel environment.
        SchedulerKind::Sge => {
            r#"if [ -z "$PE_HOSTFILE" ]; then grant "$HOSTNAME" "${NSLOTS:-1}"
else while read -r host slots _; do grant "$host" "$slots"; done <"$PE_HOSTFILE"; fi"#
        }
        _ => {
            r#"while read -r host _; do grant "$host" 0; done \
    <"${COASTER_NODEFILE:-${COBALT_NODEFILE:-${LSB_DJOB_HOSTFILE:-${OAR_NODEFILE:-$PBS_NODEFILE}}}}""#
        }
    };
    format!(
        r#"declare -A cores
grant() {{ [ "${{cores[$1]}}" ] || hosts+=("$1"); cores[$1]=$((${{cores[$1]:-0}} + $2)); total=$((total + $2)); }}
hosts=() counts=() total=0
{read}"#
    )
}

/// `kind` is the scheduler of the job. `shape` is the nodes and cores that a pilot asked for, and
/// is absent in a job that is not a pilot.
pub(super) fn launch(site: &Site, kind: SchedulerKind, shape: Option<(u32, u32)>) -> String {
    let is_one_node = shape.is_some_and(|(nodes, _)| nodes == 1);
    let is_pbs = matches!(kind, SchedulerKind::PbsPro | SchedulerKind::Torque | SchedulerKind::Pbs);
    let launcher = match (&site.launcher, kind) {
        (Some(launcher), _) => launcher.clone(),
        (None, SchedulerKind::Slurm | SchedulerKind::Custom) if is_one_node => {
            return format!("({THIS_NODE})");
        }
        (None, SchedulerKind::Slurm) => Launcher::Srun,
        (None, SchedulerKind::PbsPro) => Launcher::PbsTmrsh,
        (None, SchedulerKind::Torque) => Launcher::Pbsdsh,
        (None, SchedulerKind::Sge) => Launcher::Qrsh,
        (None, _) => Launcher::Ssh,
    };
    let reach = match launcher {
        Launcher::Srun => return srun(shape.is_none()),
        Launcher::Aprun => return aprun(shape),
        Launcher::Command(prefix) => {
            let (nodes, cores) = shape.unwrap_or((1, 1));
            return format!(
                "{} {NODE}",
                prefix
                    .replace("{nodes}", &nodes.to_string())
                    .replace("{cores}", &cores.to_string())
            );
        }
        // Only Torque's knows hosts by name; both count the node file's lines from 0.
        Launcher::Pbsdsh if kind == SchedulerKind::Torque => r#"pbsdsh -h "$host" "$@""#,
        Launcher::Pbsdsh => {
            r#"pbsdsh -n "$(awk -v host="$host" '$1 == host { print NR - 1; exit }' "$PBS_NODEFILE")" -- "$@""#
        }
        Launcher::PbsTmrsh => r#"pbs_tmrsh "$host" "$@""#,
        Launcher::Qrsh => r#"qrsh -inherit -nostdin -noshell "$host" "$@""#,
        Launcher::Ssh => r#"ssh -n -o BatchMode=yes "$host" "$(printf '%q ' "$@")""#,
    };
    // Elsewhere the script runs on the job's first node, which needs no launcher.
    let is_on_first_node =
        kind != SchedulerKind::Custom && !(kind == SchedulerKind::Slurm && shape.is_none());
    let each = format!(
        r#"{read_grant}
[ "${{hosts[0]}}" ] || {{ echo 'coaster: the job has no list of its nodes' >&2; exit 1; }}
started=() failed=0
for host in "${{hosts[@]}}"; do
    set -- {NODE} "$host" "${{cores[$host]}}" "$total"
    if [ "$host" = "{first}" ]; then . "${{@:2}}" & else {reach} & fi </dev/null
    started+=("$!")
done
# A signal ends a wait early.
for pid in "${{started[@]}}"; do
    while wait "$pid"; code=$?; kill -0 "$pid" 2>/dev/null; do :; done
    [ "$code" = 0 ] || failed=$code
done
exit "$failed""#,
        read_grant = read_grant(kind),
        first = if is_on_first_node { "${hosts[0]}" } else { "" },
    );
    match shape {
        // On a Cray the script runs on a service node, whatever the node file says.
        Some(_) if is_pbs && site.launcher.is_none() => {
            format!("if command -v aprun >/dev/null; then\n{}\nelse\n{each}\nfi", aprun(shape))
        }
        _ => each,
    }
}

/// With less than this, srun starts a copy for each core or pins the worker to one.
fn srun(shares_the_job: bool) -> String {
    let overlap = if shares_the_job { "SLURM_OVERLAP=1 " } else { "" };
    format!(
        r#"{overlap}srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
    --cpu-bind=none --kill-on-bad-exit=0 --wait=0 {NODE}"#
    )
}

/// aprun refuses more cores than were reserved, so what it starts has been granted.
fn aprun(shape: Option<(u32, u32)>) -> String {
    match shape {
        Some((nodes, cores)) => {
            format!("aprun -n {nodes} -N 1 -d {cores} -cc none {NODE} 0 {cores}")
        }
        None => format!(r#"aprun -n "$(sort -u "$PBS_NODEFILE" | wc -l)" -N 1 -cc none {NODE}"#),
    }
}
