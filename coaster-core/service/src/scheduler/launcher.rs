//! Starting the node script exactly once on each node of a job, with that node's grant.
//!
//! The shell text here expects `$node_script`, `$pilot` and `$deadline`.

use coaster_engine::site::{Launcher, SchedulerKind, Site};
use coaster_engine::text::quote_all;

const NODE: &str = r#"/bin/bash "$node_script" "$pilot" "$deadline""#;

/// The same on this node. Hundreds of pilots may start at once, so they start few processes.
const THIS_NODE: &str = r#". "$node_script" "$pilot" "$deadline""#;

/// What a configuration that was written for interactive logins must not do to ours. The first
/// lets an older ssh pass over those that it does not know.
pub(crate) const SSH_OVERRIDES: [&str; 8] = [
    "IgnoreUnknown=*",
    "ConnectTimeout=20",
    "RemoteCommand=none",
    "RequestTTY=no",
    "SessionType=default",
    "StdinNull=no",
    "ForkAfterAuthentication=no",
    "ExitOnForwardFailure=no",
];

/// Defines `field NAME`, which puts one of the current PBS job's attributes into `value`.
const PBS_JOB: &str = r#"job=$(timeout 20 qstat -f "$PBS_JOBID" 2>/dev/null); job=${job//$'\n\t'/}
field() { value=; [[ $job == *"    $1 = "* ]] && value=${job#*"    $1 = "} && value=${value%%$'\n'*}; }"#;

/// Defines `mebibytes COUNT UNIT`, which puts an amount of PBS's, as in `4 g`, into `value`.
const MEBIBYTES: &str =
    r"mebibytes() { value=kmgt; value=${value%$2*}; value=$(($1 << 10 * ${#value} >> 10)); }";

/// Shell text that reads when the current job ends into `end`, in Unix seconds, or else zero.
pub(super) fn read_job(kind: SchedulerKind) -> String {
    let read = match kind {
        SchedulerKind::Slurm => r#"end=${SLURM_JOB_END_TIME:-0}
((end)) || left "$(timeout 20 squeue -h -j "$SLURM_JOB_ID" -o %L 2>/dev/null | tail -n 1)" "$now""#
            .to_owned(),
        SchedulerKind::PbsPro | SchedulerKind::Torque | SchedulerKind::Pbs => format!(
            r#"{PBS_JOB}
if field Walltime.Remaining; then left "$value" "$now"
elif field stime || field start_time; then
    started=$(date -d "$value" +%s) && field Resource_List.walltime && left "$value" "$started"
else left "$PBS_WALLTIME" "$(stat -c %Y "$PBS_NODEFILE")"; fi"#
        ),
        // The job's configuration was written as it started, but only the master knows its limit.
        SchedulerKind::Sge => r#"started=$(stat -c %Y "$SGE_JOB_SPOOL_DIR/config" 2>/dev/null)
value=$(timeout 20 qstat -j "$JOB_ID" 2>/dev/null | sed -n 's/^hard.resource_list.*[ ,]h_rt=\([0-9:]*\).*/\1/p')
[ "$value" ] || value=$(timeout 20 qstat -F h_rt -q "$QUEUE@$HOSTNAME" 2>/dev/null | sed -n 's/.*:h_rt=//p')
left "$value" "$started""#
            .to_owned(),
        _ => String::new(),
    };
    // `left` takes seconds or `[[D-]H:]M:S`, and the time from which that counts.
    format!(
        r#"end=0
left() {{
    [[ $1 =~ ^(([0-9]+)-)?([0-9:]+)$ && $2 ]] || return
    for count in ${{BASH_REMATCH[3]//:/ }}; do end=$((end * 60 + 10#$count)); done
    end=$((end + ${{BASH_REMATCH[2]:-0}} * 86400 + $2))
}}
{read}"#
    )
}

/// Shell text that reads the current job's nodes into `hosts`, their cores into `cores`, and any
/// memory into `memories`. The job `is_as_we_ask` if its request is one that we wrote.
pub fn read_grant(kind: SchedulerKind, is_as_we_ask: bool) -> String {
    let by_ranks = r#"while read -r host _; do grant "$host" 1; done <"$PBS_NODEFILE"
for host in "${hosts[@]}"; do ((${cores[$host]} >= NCPUS)) || grant "$host" $((NCPUS - ${cores[$host]})); done"#;
    // A line for each host and queue, and no file at all without a parallel environment.
    let by_slots = r#"if [ -z "$PE_HOSTFILE" ]; then grant "$HOSTNAME" "${NSLOTS:-1}"
else while read -r host slots _; do grant "$host" "$slots"; done <"$PE_HOSTFILE"; fi"#;
    let read = match kind {
        // The counts are written like `8(x2),3`.
        SchedulerKind::Slurm => {
            r#"for run in ${SLURM_JOB_CPUS_PER_NODE//,/ }; do
    IFS='(x)' read -r count _ times _ <<<"$run"
    for ((i = 0; i < ${times:-1}; i++)); do counts+=("$count"); done
done
for host in $(scontrol show hostnames); do grant "$host" "${counts[${#hosts[@]}]}"; done"#
        }
        // The node file counts ranks and not cores. The grant is `node1/0*8+node2/0*2`, and beside it
        // `(node1:ncpus=8:mem=1048576kb)+(node2:ncpus=2)`.
        SchedulerKind::PbsPro if !is_as_we_ask => &format!(
            r#"{PBS_JOB}
{MEBIBYTES}
declare -A names
while read -r host _; do names[${{host%%.*}}]=$host; done <"$PBS_NODEFILE"
field exec_vnode; IFS=')' read -ra chunks <<<"$value"
if field exec_host; then
    IFS=+ read -ra counts <<<"$value"
    for i in "${{!counts[@]}}"; do
        host=${{counts[i]%%/*}} count=1 chunk=${{chunks[i]}}
        host=${{names[${{host%%.*}}]:-$host}}
        [[ ${{counts[i]}} != *\** ]] || count=${{counts[i]##*\*}}
        ((count == 0)) || grant "$host" "$count"
        while [[ $chunk =~ :mem=([0-9]+)([kmgt])b(.*) ]]; do
            chunk=${{BASH_REMATCH[3]}}; mebibytes "${{BASH_REMATCH[@]:1:2}}"
            memories[$host]=$((${{memories[$host]:-0}} + value))
        done
    done
else
    echo "qstat does not show this job's grant, so its cores are guessed from its node file" >&2
{by_ranks}
fi"#
        ),
        // `mem` is for the whole job, and `pmem` for each core.
        SchedulerKind::Torque | SchedulerKind::Pbs if !is_as_we_ask => &format!(
            r#"{PBS_JOB}
{MEBIBYTES}
{by_ranks}
amount() {{ field "Resource_List.$1" && [[ $value =~ ^([0-9]+)([kmgt])b ]] && mebibytes "${{BASH_REMATCH[@]:1:2}}"; }}
for host in "${{hosts[@]}}"; do
    if amount mem; then memories[$host]=$((value * ${{cores[$host]}} / total))
    elif amount pmem; then memories[$host]=$((value * ${{cores[$host]}})); fi
done"#
        ),
        // We ask for a rank on each core, and Torque always lists cores.
        SchedulerKind::PbsPro | SchedulerKind::Torque | SchedulerKind::Pbs => by_ranks,
        // `h_vmem` for all slots of the first node is the limit that the job's processes have there.
        SchedulerKind::Sge if !is_as_we_ask => &format!(
            r#"{by_slots}
if grep -qs '^h_vmem=[0-9]' "$SGE_JOB_SPOOL_DIR/config" && value=$(ulimit -Hv) && [ "$value" != unlimited ]; then
    for host in "${{hosts[@]}}"; do memories[$host]=$((value * ${{cores[$host]}} / ${{cores[${{hosts[0]}}]}} >> 10)); done
fi"#
        ),
        SchedulerKind::Sge => by_slots,
        _ => {
            r#"while read -r host _; do grant "$host" 0; done \
    <"${COASTER_NODEFILE:-${COBALT_NODEFILE:-${LSB_DJOB_HOSTFILE:-${OAR_NODEFILE:-$PBS_NODEFILE}}}}""#
        }
    };
    format!(
        r#"declare -A cores memories
grant() {{ [ "${{cores[$1]}}" ] || hosts+=("$1"); cores[$1]=$((${{cores[$1]:-0}} + $2)); total=$((total + $2)); }}
hosts=() counts=() total=0
{read}"#
    )
}

/// `kind` is the scheduler of the job. `shape` is the nodes and cores that a pilot asked for, and
/// is absent in a job that is not a pilot.
pub(super) fn launch(site: &Site, kind: SchedulerKind, shape: Option<(u32, u32)>) -> String {
    let is_one_node = shape.is_some_and(|(nodes, _)| nodes == 1);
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
        Launcher::Srun => return srun(),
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
        Launcher::Ssh => &format!(
            r#"ssh -n -o BatchMode=yes {} "$host" "$(printf '%q ' "$@")""#,
            quote_all(SSH_OVERRIDES.map(|option| ["-o", option]).as_flattened())
        ),
    };
    // Elsewhere the script runs on the job's first node, which needs no launcher.
    let is_on_first_node =
        kind != SchedulerKind::Custom && !(kind == SchedulerKind::Slurm && shape.is_none());
    let has_own_request =
        site.directives_name_memory() || site.directives.iter().any(|line| line.contains("ncpus="));
    let each = format!(
        r#"{read_grant}
[ "${{hosts[0]}}" ] || {{ echo 'coaster: the job has no list of its nodes' >&2; exit 1; }}
started=() failed=0
for host in "${{hosts[@]}}"; do
    set -- {NODE} "$host" "${{cores[$host]}}" "$total" "${{memories[$host]:-0}}"
    if [ "$host" = "{first}" ]; then . "${{@:2}}" & else {reach} & fi </dev/null
    started+=("$!")
done
# A signal ends a wait early.
for pid in "${{started[@]}}"; do
    while wait "$pid"; code=$?; kill -0 "$pid" 2>/dev/null; do :; done
    [ "$code" = 0 ] || failed=$code
done
exit "$failed""#,
        read_grant = read_grant(kind, shape.is_some() && !has_own_request),
        first = if is_on_first_node { "${hosts[0]}" } else { "" },
    );
    match shape {
        // On a Cray the script runs on a service node, whatever the node file says.
        Some(_) if kind.is_pbs() && site.launcher.is_none() => {
            format!("if command -v aprun >/dev/null; then\n{}\nelse\n{each}\nfi", aprun(shape))
        }
        _ => each,
    }
}

/// With less than this, srun starts a copy for each core, pins the worker to one, makes its tasks
/// one MPI world, leaves their own steps no room, or ends all workers when one node dies.
fn srun() -> String {
    format!(
        r#"unset SLURM_CPUS_PER_TASK SRUN_CPUS_PER_TASK SLURM_TRES_PER_TASK SLURM_GPUS_PER_TASK SLURM_EXACT \
    SLURM_HINT SLURM_EXPORT_ENV SRUN_EXPORT_ENV ${{!SLURM_NTASKS_PER_*}} ${{!SLURM_CPU_BIND*}}
SLURM_OVERLAP=1 srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
    --cpu-bind=none --mpi=none --kill-on-bad-exit=0 --no-kill --wait=0 {NODE}"#
    )
}

/// aprun refuses more cores than were reserved, so what it starts has been granted. That of ALPS
/// and that of PALS spell one option differently.
fn aprun(shape: Option<(u32, u32)>) -> String {
    let start = match shape {
        Some((nodes, cores)) => {
            format!(r#"aprun -n {nodes} -N 1 -d {cores} "$binding" none {NODE} 0 {cores}"#)
        }
        None => {
            format!(r#"aprun -n "$(sort -u "$PBS_NODEFILE" | wc -l)" -N 1 "$binding" none {NODE}"#)
        }
    };
    format!("binding=-cc; aprun -n 1 -cc none /bin/true >/dev/null 2>&1 || binding=--cc\n{start}")
}
