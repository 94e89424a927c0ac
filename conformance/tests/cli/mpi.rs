//! MPI tasks on the nodes, with no MPI: the mock's `srun`, templates, and stand-ins for `mpiexec`.
//! The container tests have the real ones.

use serde_json::json;

use crate::support::{FAMILIES, Sandbox, at_once, sorted};

const WHERE: &str = "sh -c 'echo $SLURM_PROCID $LRM_MOCK_NODE $COASTER_CORES $OMP_NUM_THREADS'";

/// Starts a copy for each line of the node file through the mock's ssh, and passes one variable on.
const BY_SSH: &str = r#"file=$1; shift
    for node in $(cat $file); do ssh -n $node "cd $PWD; COASTER_WORLD=$COASTER_WORLD setsid $*" & done; wait"#;

/// Installs a stand-in that gives this version, and otherwise prints its arguments.
fn stand_in(sandbox: &Sandbox, name: &str, version: &str) {
    let script = format!(
        "#!/bin/bash\n[ \"$1\" != --version ] || exec echo '{version}'\necho {name} \"$@\""
    );
    sandbox.write(&format!("../bin/{name}"), script).ok(&format!("chmod +x ../bin/{name}"));
}

#[test]
fn srun_starts_the_ranks_where_the_node_file_says() {
    let sandbox = Sandbox::new();
    let command = format!("sort $COASTER_NODEFILE; $COASTER_MPIRUN {WHERE} | sort");
    for (ranks, on_first) in [(4, 2), (3, 2)] {
        let task = json!({"command": command, "ranks": ranks, "cores": 4});
        let ran =
            sandbox.write("t.jsonl", task.to_string()).run_on("slurm", "--set mpi=srun t.jsonl");
        let stdout = ran.exits(0).stdout;
        let lines = Vec::from_iter(stdout.lines().map(|line| Vec::from_iter(line.split(' '))));
        let (file, seen) = lines.split_at(ranks);
        assert!(seen.len() == ranks && seen.iter().all(|rank| rank[2..] == ["4", "4"]), "{stdout}");
        assert_eq!(seen.iter().filter(|rank| rank[1] == seen[0][1]).count(), on_first, "{stdout}");
        let mut nodes = Vec::from_iter(seen.iter().map(|rank| rank[1]));
        nodes.sort_unstable();
        assert_eq!(nodes, file.concat());
    }
}

#[test]
fn the_schedulers_variables_describe_the_whole_world() {
    at_once(FAMILIES, |(scheduler, _)| {
        let (names, expected) = match scheduler {
            "slurm" => (
                "$SLURM_NTASKS $SLURM_NNODES $SLURM_CPUS_PER_TASK $SLURM_TASKS_PER_NODE \
                 $(scontrol show hostnames | sort)",
                "5 2 2 3,2 node1 node2",
            ),
            "pbspro" => ("$(cmp $PBS_NODEFILE $COASTER_NODEFILE && wc -l <$PBS_NODEFILE)", "5"),
            "torque" => ("$PBS_NP $PBS_NUM_NODES $(wc -l <$PBS_NODEFILE)", "5 2 5"),
            _ => ("$NSLOTS $NHOSTS $(cut -d' ' -f2 $PE_HOSTFILE)", "5 2 3 2"),
        };
        let task = json!({"command": format!("echo $COASTER_RANKS {names}"), "nodes": 2, "ranks": 5, "cores": 2});
        let sandbox = Sandbox::new();
        let mut ran = sandbox.write("t.jsonl", task.to_string()).run_on(scheduler, "t.jsonl");
        if scheduler == "sge" {
            ran.exits(2).says("t.jsonl:1: the task asks for 2 nodes").says("set max_nodes");
            ran = sandbox.run_on(scheduler, "--set max_nodes=2 t.jsonl");
        }
        assert_eq!(ran.exits(0).stdout, format!("5 {expected}\n"));
    });
}

#[test]
fn a_template_gets_its_placeholders_and_the_users_words_stay_text() {
    let sandbox = Sandbox::new();
    let command = r#"$COASTER_MPIRUN 'a  $(b)' '*'; "$COASTER_MPIRUN" "$hosts""#;
    let tasks = [
        json!({"command": command, "ranks": 3, "cores": 2, "env": {"hosts": "mine"}}),
        json!({"command": "$COASTER_MPIRUN x", "ranks": 1, "env": {"COASTER_MPI": "echo own {ranks}"}}),
    ];
    let template = r#"printf "[%s]" {ranks} {nodes} {ranks_per_node} {cores} $(wc -l <{nodefile}) $(echo {hosts} | wc -w) ${hosts}"#;
    let script = format!(
        "mkdir 'a tmp'; TMPDIR=$PWD/'a tmp' coaster run -j6 --keep-order --set 'mpi={template}' t.jsonl; ls 'a tmp'"
    );
    let stdout = sandbox.write("t.jsonl", format!("{}\n{}", tasks[0], tasks[1])).ok(&script);
    let filled = "[3][1][3][2][3][1][mine]";
    assert_eq!(stdout, format!("{filled}[a  $(b)][*]{filled}[mine]own 1 x\n"));
}

#[test]
fn a_mistake_in_the_sites_mpi_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.sh("coaster run --set mpi=opempi -- true").exits(2).says("srun, openmpi, mpich");
    let ran = sandbox.sh("coaster run --set 'mpi=mpiexec -n {np}' -- true");
    ran.exits(2).says("unknown placeholder {np}").says("{ranks}");
}

#[test]
fn the_launcher_is_that_of_the_programs_library_or_else_the_tasks_choice() {
    let sandbox = Sandbox::new();
    stand_in(&sandbox, "mpiexec", "mpiexec (Open MPI) 5.0.7");
    stand_in(&sandbox, "mpirun", "HYDRA build details:");
    sandbox
        .ok("echo 'int main() { return 0; }' >empty.c; cc -shared -fPIC -o libmpich.so.12 empty.c
        cc -o model empty.c -Wl,--no-as-needed,-rpath,$PWD -L. -l:libmpich.so.12");
    let run = |command: &str, choice: &str| {
        let task = json!({"command": command, "ranks": 2, "env": {"COASTER_MPI": choice}});
        sandbox.write("t.jsonl", task.to_string()).sh("coaster run -j2 t.jsonl")
    };
    for (command, choice, launcher) in [
        ("$COASTER_MPIRUN env A=1 ./model", "", "mpirun"),
        ("$COASTER_MPIRUN sh script", "", "mpiexec"),
        ("$COASTER_MPIRUN sh script", "MPICH", "mpirun"),
    ] {
        let said = run(command, choice).exits(0).stdout;
        assert!(said.starts_with(launcher) && said.contains(" localhost:2 "), "{said}");
    }
    run("$COASTER_MPIRUN ./model", "openmpi").exits(1).says("./model was built with mpich");
    run("$COASTER_MPIRUN ./model", "srun").exits(1).says("this is no Slurm job");
    run("$COASTER_MPIRUN ./model", "lam").exits(1).says("give srun, openmpi, mpich or a template");
}

#[test]
fn a_launcher_reaches_other_nodes_through_the_scheduler() {
    let ways = [
        ("pbspro", "", "pbs_tmrsh"),
        ("torque", "", "pbsdsh"),
        ("sge", "--set max_nodes=2", "qrsh"),
    ];
    at_once(
        ways.into_iter().chain([("pbspro", "--set launcher=ssh", "ssh")]),
        |(mock, options, way)| {
            let sandbox = Sandbox::new();
            // As Hydra does: its rsh gets a host, and words for a shell.
            let hydra = r#"#!/bin/bash
            [ "$1" != --version ] || exec echo HYDRA
            for host in ${6//,/ }; do "$4" "${host%:*}" echo '"from  $LRM_MOCK_NODE"' || exit; done"#;
            sandbox.write("../bin/mpiexec", hydra).ok("chmod +x ../bin/mpiexec");
            sandbox.write("t.jsonl", r#"{"command": "$COASTER_MPIRUN true", "nodes": 2}"#);
            let ran = sandbox.run_on(mock, &format!("{options} t.jsonl")).exits(0);
            assert_eq!(sorted(&ran.stdout), ["from  node1", "from  node2"]);
            let is_ours = |call: &&serde_json::Value| call["args"].to_string().contains("from");
            assert_eq!(sandbox.calls(way).iter().filter(is_ours).count(), 2, "{mock} {options}");
        },
    );
}

#[test]
fn ranks_that_their_launcher_leaves_behind_are_ended() {
    let endings = ["coaster cancel r --task 1", "kill -9 $(cat launcher)", "kill -9 $(cat worker)"];
    at_once(endings, |ending| {
        let sandbox = Sandbox::new();
        let command = "[ $COASTER_ATTEMPT = 1 ] || exit 0; echo $PPID >worker; echo $$ >launcher; exec $COASTER_MPIRUN bash rank";
        let task = json!({"command": command, "nodes": 2, "ranks": 2});
        // The second task then keeps the pilot, whose end would take the ranks with it.
        let tasks =
            format!("{task}\n{}", json!({"command": "until [ -e go ]; do sleep 0.1; done"}));
        sandbox
            .write("t.jsonl", tasks)
            .write("by-ssh", BY_SSH)
            .write("rank", "echo $$ >>pids; exec sleep 300");
        let script = format!(
            "coaster run --dir r --scheduler slurm --set max_pilots=1 --set allocation=static --set max_nodes=2 \
                --set 'mpi=exec bash by-ssh {{nodefile}}' t.jsonl &
            await '[ $(wc -l <pids) = 2 ]'; {ending}
            for pid in $(cat pids); do await \"gone $pid\"; done
            lrm-mock jobs | grep -qi running; code=$?; coaster cancel r; wait; exit $code"
        );
        sandbox.on("slurm", &script).exits(0);
    });
}
