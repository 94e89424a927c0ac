//! `coaster slurm` beside real Slurm, and in real pilots.

use std::path::Path;
use std::thread;

use crate::cluster::{Cluster, Kind};
use crate::support::BINARY;
use crate::table::{COMPARE, THROUGH_PILOTS, assert_as_recorded, lines};

fn compare(kind: Kind, settings: &str, lines: &str, command: &str) -> (Cluster, String) {
    let cluster = Cluster::start(kind, Path::new(BINARY));
    cluster.as_root(&format!("cluster-set {settings}"));
    let ran = cluster.sh(&format!(
        "cat >compare <<'EOF'\n{COMPARE}EOF\ncat >lines <<'EOF'\n{lines}EOF\n{command}"
    ));
    assert_eq!(ran.code, 0, "{ran:?}");
    (cluster, ran.stdout)
}

/// With `RECORD` set, it first writes down what real Slurm gives.
#[test]
#[ignore = "needs Docker"]
fn the_table_gives_the_same_on_real_slurm_and_on_the_look_alikes() {
    let [old, new] = [true, false].map(|is_old| lines(|line| line.ends_with("# 22.05") == is_old));
    let all = lines(|_| true);
    assert!(all.lines().count() >= 60);
    let real =
        |kind, lines| compare(kind, "accounting gpus high-ids", lines, "bash compare <lines").1;
    // They mostly wait.
    let (real, ours) = thread::scope(|scope| {
        let ours = scope.spawn(|| {
            let (cluster, ours) = compare(Kind::Slurm24, "gpus", &all, THROUGH_PILOTS);
            assert_eq!(cluster.queue(), [""; 0]);
            mpi_programs_are_one_world(&cluster);
            ours
        });
        let old = scope.spawn(|| real(Kind::Slurm, &old));
        (real(Kind::Slurm24, &new) + &old.join().unwrap(), ours.join().unwrap())
    });
    if std::env::var_os("RECORD").is_some() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/look_alikes/recorded.txt");
        return std::fs::write(path, real).unwrap();
    }
    assert_as_recorded(&all, &real);
    assert_as_recorded(&all, &ours);
}

/// `world.X N` fails unless its world has N ranks.
fn mpi_programs_are_one_world(cluster: &Cluster) {
    let hidden = "python3 -c 'from mpi4py import MPI; assert MPI.COMM_WORLD.size == 4'";
    let script = format!(
        r#"#!/bin/bash -ex
        for mpi in openmpi mpich; do
            srun world.$mpi 4
            srun -N1 -n2 -r1 world.$mpi 2
            srun -N1 -n1 world.$mpi 1
            mpiexec.$mpi -n 4 world.$mpi 4
            srun sh -c "world.$mpi 1" && exit 1
            srun --mpi=none -N1 -n2 sh -c "world.$mpi 1"
            srun world.$mpi 5 && exit 1
        done
        srun --mpi=pmix {hidden}
        srun sh -c 'echo $(hostname) $(squeue -h -j $SLURM_JOB_ID -o %T)' | sort -u >seen"#
    );
    let ran = cluster.sh(&format!(
        "cat >mpi.sh <<'EOF'\n{script}\nEOF
        coaster slurm --scheduler slurm -- sbatch -Q --wait -o mpi.out -N2 --ntasks-per-node=2 mpi.sh || cat mpi.out; cat seen"
    ));
    assert_eq!(ran.stdout, "node1 RUNNING\nnode2 RUNNING\n", "{}", ran.stderr);
}

#[test]
#[ignore = "needs Docker"]
fn a_job_has_steps_on_two_nodes_of_grid_engine() {
    let ran = Cluster::start(Kind::Sge, Path::new(BINARY)).sh(
        r#"cat >job.sh <<'EOF'
#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2 -o out
echo input | srun sh -c 'echo $(hostname) $(cat) $NSLOTS $JOB_ID; exit $SLURM_PROCID' 2>/dev/null | sort
exit "${PIPESTATUS[1]}"
EOF
        coaster slurm --scheduler sge --set max_nodes=2 -- sbatch -Q --wait job.sh; echo $?; cat out"#,
    );
    assert_eq!(
        ran.stdout, "3\nnode1 input\nnode1 input\nnode2 input\nnode2 input\n",
        "{}",
        ran.stderr
    );
}
