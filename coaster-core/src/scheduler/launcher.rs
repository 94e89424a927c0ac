//! Starting the node script exactly once on each node of a job, with that node's grant.
//!
//! The shell text here expects `$node_script`, `$pilot` and `$deadline`.

use crate::site::{Launcher, SchedulerKind, Site};

const NODE: &str = r#"/bin/bash "$node_script" "$pilot" "$deadline""#;

/// Shell text that prints a line for each node of the current job: its name and its cores.
pub fn grant_listing(kind: SchedulerKind) -> &'static str {
    match kind {
        // Such as `8(x2),3`.
        SchedulerKind::Slurm => {
            r#"paste <(scontrol show hostnames) <(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | awk -F'[(x)]+' '{ do print $1; while (--$2 > 0) }')"#
        }
        // A line for each rank. On PBS Pro, one rank may stand for $NCPUS cores.
        SchedulerKind::PbsPro | SchedulerKind::Torque | SchedulerKind::Pbs => {
            r#"awk -v least="${NCPUS:-1}" '!n[$1]++ { host[++hosts] = $1 } END { for (i = 1; i <= hosts; i++) print host[i], (n[host[i]] > least ? n[host[i]] : least) }' "$PBS_NODEFILE""#
        }
        // A line for each host and queue, and no file at all without a parallel environment.
        SchedulerKind::Sge => {
            r#"if [ -n "$PE_HOSTFILE" ]; then awk '!($1 in n) { host[++hosts] = $1 } { n[$1] += $2 } END { for (i = 1; i <= hosts; i++) print host[i], n[host[i]] }' "$PE_HOSTFILE"; else echo "$HOSTNAME ${NSLOTS:-1}"; fi"#
        }
        _ => {
            r#"awk '!seen[$1]++ { print $1 }' "${COASTER_NODEFILE:-${COBALT_NODEFILE:-${LSB_DJOB_HOSTFILE:-${OAR_NODEFILE:-$PBS_NODEFILE}}}}""#
        }
    }
}

/// `kind` is the scheduler of the job. `shape` is the nodes and cores that a pilot asked for, and
/// is absent in a job that is not a pilot.
pub(super) fn launch(site: &Site, kind: SchedulerKind, shape: Option<(u32, u32)>) -> String {
    let is_one_node = shape.is_some_and(|(nodes, _)| nodes == 1);
    let is_pbs = matches!(kind, SchedulerKind::PbsPro | SchedulerKind::Torque | SchedulerKind::Pbs);
    let launcher = match (&site.launcher, kind) {
        (Some(launcher), _) => launcher.clone(),
        (None, SchedulerKind::Slurm | SchedulerKind::Custom) if is_one_node => {
            return NODE.to_owned();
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
        r#"grant=$({listing})
[ -n "$grant" ] || {{ echo 'coaster: the job has no list of its nodes' >&2; exit 1; }}
total=$(awk '$2 {{ sum += $2 }} END {{ print sum }}' <<<"$grant")
first={first}
while read -r host cores; do
    set -- {NODE} "$host" "${{cores:--}}" "${{total:--}}"
    if [ "$host" = "$first" ]; then "$@" & else {reach} & fi </dev/null
    started+=("$!")
done <<<"$grant"
# A signal ends a wait early.
for pid in "${{started[@]}}"; do
    while wait "$pid"; code=$?; kill -0 "$pid" 2>/dev/null; do :; done
    [ "$code" = 0 ] || failed=$code
done
(exit "${{failed:-0}}")"#,
        listing = grant_listing(kind),
        first = if is_on_first_node { "${grant%%[[:space:]]*}" } else { "" },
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
            format!("aprun -n {nodes} -N 1 -d {cores} -cc none {NODE} - {cores}")
        }
        None => format!(r#"aprun -n "$(sort -u "$PBS_NODEFILE" | wc -l)" -N 1 -cc none {NODE}"#),
    }
}
