//! The same scripts on a real scheduler and on its mock, which must print the same.

use std::path::Path;

use crate::cluster::{Cluster, Kind};
use crate::support::{BINARY, Sandbox};

/// Runs before every script. Job ids, the user and the choice of node differ from run to run, so
/// `try` hides them, and `finish` waits for the queue to empty.
const PRELUDE: &str = r#"
exec 2>&1
export LC_ALL=C
cd "$(mktemp -d "$HOME/scenario.XXXXXX")" || exit
await() { until eval "$1" >/dev/null 2>&1; do sleep 0.1; done; }
finish() { await '[ -z "$(queue)" ]'; }
try() {
    echo "\$ $*" | hide
    "$@" >try.out 2>try.err
    echo "exit $?"; hide <try.out; hide <try.err | sed 's/^/stderr: /'
}
hide() {
    sed -E -e "s|$PWD|DIR|g; s/^(${USER:-alice}|$(id -un)|alice) /USER /; s/node[12]/NODE/g; s/ +$//" \
        -e 's/([Jj]ob|cluster|job-array|task|task of job) [0-9]{1,4}\b/\1 ID/; s/^[0-9]+(\.[0-9:-]+)?$/ID\1/'
}
printf '#!/bin/sh\nsleep 300\n' >long.sh
"#;

const SLURM_QUEUE: &str = "queue() { squeue -h -r -o '%T'; }";
const SLURM: &[(&str, &str)] = &[
    (
        "submit",
        r#"printf '%s\n' '#!/bin/bash' '#SBATCH -J pilot -o out' 'echo "$SLURM_JOB_NAME $FOO $* $PWD"; echo err >&2' >job.sh
        FOO=bar try sbatch job.sh a b
        try sbatch --parsable -o wrap.out -e wrap.err --wrap 'echo one; echo two >&2'
        try sbatch -J other -o stdin.out <job.sh
        finish; grep . out wrap.out wrap.err stdin.out | hide"#,
    ),
    (
        "array",
        r#"try sbatch -a 1-5:2 -o 'out.%a' --wrap 'env | grep ^SLURM_ARRAY_TASK | sort'
        finish; grep . out.*
        id=$(sbatch --parsable -H -a 1-4 long.sh)
        try scancel "${id}_2" | sed "s/$id/ID/"
        squeue -h -r -o '%K %T %r' | sort; scancel "$id"; finish"#,
    ),
    (
        "packing",
        r#"id=$(sbatch --parsable -a 1-18 long.sh)
        await '[ "$(queue | grep -c RUNNING)" = 16 ]'
        squeue -h -r -o '%T %C %N' | sort | uniq -c; sinfo -h -N -p batch -o '%N %c %C %T'
        scancel "$id"; finish"#,
    ),
    (
        "launch",
        r#"cat >job.sh <<'END'
#!/bin/sh
echo "$SLURM_JOB_NODELIST $SLURM_JOB_NUM_NODES $SLURM_JOB_CPUS_PER_NODE $SLURM_CPUS_ON_NODE"
scontrol show hostnames
srun -N2 -n2 --ntasks-per-node=1 sh -c 'echo $SLURMD_NODENAME $SLURM_PROCID $SLURM_NODEID $SLURM_CPUS_ON_NODE' | sort
printf 'node1\nnode2\nnode2\n' >hosts
env -u SLURM_NNODES -u SLURM_JOB_NUM_NODES -u SLURM_NTASKS_PER_NODE srun -n3 -m arbitrary -w ./hosts sh -c 'echo $SLURM_PROCID $SLURMD_NODENAME' | sort
srun -N1 -n1 sh -c 'exit 7' 2>/dev/null; echo "exit $?"
END
        try sbatch -N2 --exclusive -o out job.sh; finish; cat out"#,
    ),
    (
        "refusals",
        r#"echo true >bare.sh; try sbatch bare.sh; try sbatch missing.sh
        for options in '-p nosuch' '-t abc' '-N1 -c 9' '--mem 1000G' '--gres gpu:1' '-p drained' '-a 1-5000'; do
            try sbatch $options long.sh
        done; queue"#,
    ),
    (
        "never starting",
        r#"sbatch -J time -t 3:00:00 long.sh; sbatch -J nodes -p debug -N2 long.sh; sbatch -J closed -p closed long.sh
        await '! squeue -h -o %r | grep None'
        # Slurm's main and backfill passes give different reasons for the same job.
           squeue -h -o '%j %T %r' | sed -E 's/(Config|TimeLimit|NodeLimit)$/Limit/' | sort; scancel -u "$(id -un)"; finish"#,
    ),
    (
        "status",
        r#"try squeue; try squeue -h -j 99999
        id=$(sbatch --parsable -J 'odd name|x' -t 5 long.sh); await 'queue | grep RUNNING'
        try squeue -h -j "$id,99999" -o '%j;%t;%P;%l;%D' | sed 1d
        try squeue -h -t PD; scancel "$id"; finish"#,
    ),
    (
        "cancel",
        r#"printf '%s\n' '#!/bin/bash' 'trap "echo TERM; exit" TERM; touch up; while :; do sleep 1 & wait; done' >job.sh
        id=$(sbatch --parsable -o out job.sh); await '[ -e up ]'
        scancel "$id"; echo "exit $?"; finish; grep -x TERM out
        scancel "$id"; echo "exit $?"; try scancel 99999; try scancel abc"#,
    ),
];

const SGE_QUEUE: &str = "queue() { qstat -g d | awk 'NR > 2 { print $5 }'; }";
const SGE: &[(&str, &str)] = &[
    (
        "submit",
        r#"printf '%s\n' '#!/bin/bash' 'echo "$JOB_NAME $FOO $* $PWD ${BASH_VERSION:+bash} $SGE_TASK_ID"; echo err >&2' '#$ -N pilot -cwd' >job.sh
        FOO=bar try qsub -S /bin/bash -o out -e err job.sh a b
        FOO=bar try qsub -terse -S /bin/bash -V -N other -j y -o all.out <job.sh
        try qsub -cwd -b y -o binary.out echo 'a  b'
        finish; grep . out err all.out binary.out | hide"#,
    ),
    (
        "array",
        r#"echo 'env | grep ^SGE_TASK | sort' >job.sh
        try qsub -cwd -t 1-5:2 -o 'out.$TASK_ID' job.sh; finish; grep . out.*
        id=$(qsub -terse -h -t 1-9 long.sh); id=${id%.*}
        qdel "$id.4" | hide; qstat | awk 'NR > 2 { print $5, $NF }'; qdel "$id" | hide; finish"#,
    ),
    (
        "packing",
        r#"id=$(qsub -terse -cwd -q all.q -t 1-18 long.sh); await '[ "$(queue | grep -cx r)" = 16 ]'
        qstat -xml -g d | grep -E '<(state|queue_name|slots)>' | sort | uniq -c
        qstat -g c | awk 'NR > 2 { print $1, $3, $5, $6 }'; qdel "$id" >/dev/null; finish"#,
    ),
    (
        "launch",
        r#"cat >job.sh <<'END'
export FOO=bar
echo "$PE $NSLOTS $NHOSTS $QUEUE"; cat "$PE_HOSTFILE"
for host in $(cut -d' ' -f1 "$PE_HOSTFILE"); do
    qrsh -inherit -nostdin -V -noshell -cwd "$host" /bin/sh -c 'echo "$HOSTNAME $NSLOTS $FOO $PWD $0"; exit 7' 'a  b'
    echo "exit $?"
done
qrsh -inherit -nostdin "$host" echo 'a  b' '"[$FOO]"'
END
        for pe in 'fill 11' 'rr 3' 'loose 8'; do qsub -cwd -j y -o "out.${pe% *}" -pe $pe job.sh | hide; finish; done
        cat out.* | hide"#,
    ),
    (
        "refusals",
        r#"for options in '-q nosuch' '-pe nosuch 2' '-P nosuch' '-l nosuch=1' '-l h_rt=1:30' -nosuch '-N 1a' '-N a/b' \
            '-t 0-3' '-w e -pe mpi8 12' '-w e -l h_rt=3:00:00' '-w v -pe mpi8 24' '-w v -pe mpi8 16'; do
            try qsub -terse $options long.sh
        done; try qsub missing.sh; try qsub </dev/null; queue"#,
    ),
    (
        "never starting",
        r#"id=$(qsub -terse -l h_rt=3:00:00 long.sh); qsub -pe smp 9 long.sh | hide
        bad=$(qsub -terse -o /nosuch/out long.sh); await 'queue | grep Eqw'
        queue | sort; qalter -w v "$id" | hide; qstat -j "$bad" | grep -o "error: can't.*"
        qdel '*' | hide; finish"#,
    ),
    (
        "status",
        r#"try qstat; try qstat -xml; try qstat -j 99999; try qstat -xml -j 99999
        qsub -cwd -q all.q -N a-rather-long-name long.sh | hide; qsub -h long.sh | hide; await 'queue | grep -x r'
        qstat -xml -g d | sed -E 's/(number|prio|owner|time)>[^<]+</\1></' | hide
        qconf -sql; qconf -spl; qconf -sq short.q; qconf -sp mpi8; qdel '*' >/dev/null; finish"#,
    ),
    (
        "cancel",
        r#"echo 'trap "echo TERM" TERM; touch up; sleep 300' >job.sh
        id=$(qsub -terse -cwd -o out job.sh); held=$(qsub -terse -h long.sh); await '[ -e up ] && queue | grep -x r'
        try qdel "$id" 99999 "$held" | sed 1d; finish; cat out; try qdel 99999"#,
    ),
];

const CONDOR_QUEUE: &str = r#"queue() { condor_q -af JobStatus; }
describe() { printf '%s\n' 'should_transfer_files = YES' 'transfer_output_files = ""' 'job_max_vacate_time = 2' "$@" >job.sub; }
submit() { describe "$@"; id=$(condor_submit job.sub | sed -n 's/.*cluster \(.*\)\./\1/p'); }
on() { "$1" "$id$2"; }
running() { await "[ \$(queue | grep -c 2) = $1 ]"; }
clear() { condor_rm -all; finish; }
chmod +x long.sh"#;
const CONDOR: &[(&str, &str)] = &[
    (
        "submit",
        r#"cat >job.sh <<'END'
#!/bin/sh
echo "$* [$FOO] $(cat input) $OMP_NUM_THREADS $GOMAXPROCS"; echo err >&2; touch lost
[ "$PWD $TMPDIR" = "$_CONDOR_SCRATCH_DIR $PWD" ] && echo in scratch
grep -E '^(Cpus|Memory) =' "$_CONDOR_MACHINE_AD" | sort
END
        chmod +x job.sh; echo text >input
        describe 'executable = job.sh' 'arguments = a $(Process)' 'transfer_input_files = input' 'request_cpus = 2' \
            'request_memory = 1000' 'pilot = 7 + $(Process)' 'output = $INT(pilot).out' 'error = $(Process).err' 'queue 2'
        FOO=bar try condor_submit job.sub; finish; grep . *.out [01].err | grep -v ^try; ls"#,
    ),
    (
        "packing",
        r#"submit 'executable = long.sh' 'request_cpus = 3' 'batch_name = odd name|x' 'queue 5'; running 4
        await '[ "$(condor_status -constraint "SlotType =!= \"Dynamic\"" -af Cpus | xargs)" = "2 2" ]'
        condor_q -af:t JobStatus TotalSubmitProcs JobBatchName HoldReason | sort
        condor_status -constraint 'SlotType =!= "Dynamic"' -af:t TotalSlotCpus TotalSlotMemory State FileSystemDomain | sort; clear"#,
    ),
    (
        "refusals",
        r#"for line in 'requirements = a b' 'nonsense here' 'accounting_group = a b' 'request_cpus = 2 3'; do
            describe 'executable = long.sh' "$line" queue; try condor_submit job.sub | grep -E '^exit|ERROR'
        done; try condor_submit missing.sub; queue"#,
    ),
    (
        "never starting",
        r#"for line in 'request_cpus = 9' 'request_memory = 1000G' 'request_gpus = 1' 'requirements = HasSingularity == true'; do
            submit 'executable = long.sh' "$line" queue
            condor_q -better-analyze "$id.0" | sed -nE 's/^\[[0-9]+\] +0 +//p; /rejected by|advised|matched/p'
        done; queue; clear"#,
    ),
    (
        "holds",
        r#"submit 'executable = long.sh' 'transfer_input_files = nosuch' queue; await 'queue | grep 5'
        condor_q -af HoldReason | sed -E 's/slot[0-9_]+@//' | hide; clear
        submit 'executable = long.sh' 'queue 2'; running 2; try on condor_hold .1; await 'queue | grep 5'
        condor_q -af JobStatus HoldReason | sed 's/user .*/user/'; try on condor_release .1; running 2; clear"#,
    ),
    (
        "eviction",
        r#"submit 'executable = long.sh' queue; running 1
        # The mock has no activities, and starts a job at once.
        await 'condor_status -af Activity | grep -E "Busy|undefined"'
        try on condor_vacate_job .0; await '[ "$(condor_q -af NumJobStarts)" -ge 1 ]'; running 1; queue; clear"#,
    ),
    (
        "cancel",
        r#"submit 'executable = long.sh' 'hold = true' 'queue 3'
        try on condor_rm .1; await '[ "$(queue | wc -l)" = 2 ]'; try on condor_rm .1
        try condor_rm 9999; try condor_hold 9999.0; try condor_vacate_job 9999.0; try condor_q 9999 -af Cmd
        try on condor_rm; finish"#,
    ),
];

fn assert_agree(kind: Kind, queue: &str, scenarios: &[(&str, &str)]) {
    let cluster = Cluster::start(kind, Path::new(BINARY));
    let mut differences = String::new();
    for (name, script) in scenarios {
        let script = format!(
            "{PRELUDE}{queue}\n{{ {script}\n}} | sed -E 's/job [0-9]+$/job ID/'\necho done"
        );
        let real = cluster.sh(&script);
        assert!(real.stdout.ends_with("\ndone\n"), "{name} did not finish: {real:?}");
        let diff =
            Sandbox::new().write("scenario", script).write("real", real.stdout).sh(&format!(
                "lrm-mock exec --profile {} -- bash scenario >mock; diff -u real mock",
                kind.name()
            ));
        if diff.code != 0 {
            differences += &format!("== {name}\n{}{}", diff.stdout, diff.stderr);
        }
    }
    assert!(differences.is_empty(), "the mock differs:\n{differences}");
}

#[test]
#[ignore = "needs Docker"]
fn slurm_and_its_mock_agree() {
    assert_agree(Kind::Slurm, SLURM_QUEUE, SLURM);
}

#[test]
#[ignore = "needs Docker"]
fn sge_and_its_mock_agree() {
    assert_agree(Kind::Sge, SGE_QUEUE, SGE);
}

#[test]
#[ignore = "needs Docker"]
fn htcondor_and_its_mock_agree() {
    assert_agree(Kind::Condor, CONDOR_QUEUE, CONDOR);
}
