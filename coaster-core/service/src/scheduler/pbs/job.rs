//! Shell text for the inside of a PBS job.

use crate::scheduler::common::launchers::{Launcher, NODE, Shape, Start};

/// Defines `field NAME`, which puts one of the current PBS job's attributes into `value`.
const PBS_JOB: &str = r#"job=$(timeout 20 qstat -f "$PBS_JOBID" 2>/dev/null); job=${job//$'\n\t'/}
field() { value=; [[ $job == *"    $1 = "* ]] && value=${job#*"    $1 = "} && value=${value%%$'\n'*}; }"#;

/// Defines `mebibytes COUNT UNIT`, which puts an amount of PBS's, as in `4 g`, into `value`.
const MEBIBYTES: &str =
    r"mebibytes() { value=kmgt; value=${value%$2*}; value=$(($1 << 10 * ${#value} >> 10)); }";

/// We ask for a rank on each core, and Torque always lists cores.
pub(super) const READ_RANKS: &str = r#"while read -r host _; do grant "$host" 1; done <"$PBS_NODEFILE"
for host in "${hosts[@]}"; do ((${cores[$host]} >= NCPUS)) || grant "$host" $((NCPUS - ${cores[$host]})); done"#;

pub(super) fn read_end() -> String {
    format!(
        r#"{PBS_JOB}
if field Walltime.Remaining; then left "$value" "$now"
elif field stime || field start_time; then
    started=$(date -d "$value" +%s) && field Resource_List.walltime && left "$value" "$started"
else left "$PBS_WALLTIME" "$(stat -c %Y "$PBS_NODEFILE")"; fi"#
    )
}

/// The node file counts ranks and not cores. The grant is `node1/0*8+node2/0*2`, and beside it
/// `(node1:ncpus=8:mem=1048576kb)+(node2:ncpus=2)`.
pub(super) fn read_pro_grant() -> String {
    format!(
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
{READ_RANKS}
fi"#
    )
}

/// `mem` is for the whole job, and `pmem` for each core.
pub(super) fn read_torque_grant() -> String {
    format!(
        r#"{PBS_JOB}
{MEBIBYTES}
{READ_RANKS}
amount() {{ field "Resource_List.$1" && [[ $value =~ ^([0-9]+)([kmgt])b ]] && mebibytes "${{BASH_REMATCH[@]:1:2}}"; }}
for host in "${{hosts[@]}}"; do
    if amount mem; then memories[$host]=$((value * ${{cores[$host]}} / total))
    elif amount pmem; then memories[$host]=$((value * ${{cores[$host]}})); fi
done"#
    )
}

const fn on_host(name: &'static str, reach: fn() -> String) -> Launcher {
    Launcher { name, owner: Some("PBS"), start: Start::OnHost(reach) }
}

/// Both count the node file's lines from 0.
pub(super) const PBSDSH: Launcher = on_host("pbsdsh", || {
    r#"pbsdsh -n "$(awk -v host="$host" '$1 == host { print NR - 1; exit }' "$PBS_NODEFILE")" -- "$@""#.to_owned()
});

/// Only Torque's knows hosts by name.
pub(super) const PBSDSH_BY_NAME: Launcher =
    on_host("pbsdsh", || r#"pbsdsh -h "$host" "$@""#.to_owned());

pub(super) const TMRSH: Launcher = on_host("pbs_tmrsh", || r#"pbs_tmrsh "$host" "$@""#.to_owned());

pub(crate) const APRUN: Launcher =
    Launcher { name: "aprun", owner: None, start: Start::Everywhere(aprun) };

/// aprun refuses more cores than were reserved, so what it starts has been granted. That of ALPS
/// and that of PALS spell one option differently.
fn aprun(shape: Option<Shape>) -> String {
    let start = match shape {
        Some(Shape { nodes, cores }) => {
            format!(r#"aprun -n {nodes} -N 1 -d {cores} "$binding" none {NODE} 0 {cores}"#)
        }
        None => {
            format!(r#"aprun -n "$(sort -u "$PBS_NODEFILE" | wc -l)" -N 1 "$binding" none {NODE}"#)
        }
    };
    format!("binding=-cc; aprun -n 1 -cc none /bin/true >/dev/null 2>&1 || binding=--cc\n{start}")
}
