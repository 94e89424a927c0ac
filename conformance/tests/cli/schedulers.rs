//! Every kind of site and launcher, on the mocks.

use crate::support::{FAMILIES, Sandbox, at_once, fill, peaks};

#[track_caller]
fn fills(cluster: &str, options: &str, expected: &[i32]) -> Sandbox {
    let sandbox = Sandbox::new();
    let ran =
        sandbox.on(cluster, &fill(options, expected.iter().sum::<i32>() as u32, 100)).exits(0);
    assert!(!ran.stderr.contains("short grant"), "{}", ran.stderr);
    let mut found = peaks(&sandbox.read("log"));
    found.sort_unstable();
    assert_eq!(found, expected, "{cluster} {options}");
    sandbox
}

const ONE_PILOT: &str = "--set max_nodes=2 --set max_pilots=1";

#[test]
fn a_scheduler_needs_no_site_file_and_one_submission() {
    for (profile, scheduler, submit) in [
        ("slurm", "slurm", "sbatch"),
        ("pbspro", "pbs", "qsub"),
        ("torque", "PBS", "qsub"),
        ("sge", "sge", "qsub"),
        ("lsf", "lsf", "bsub"),
        ("condor --set extra.shares_files=true", "condor", "condor_submit"),
    ] {
        assert_eq!(
            fills(profile, &format!("--scheduler {scheduler}"), &[8, 8]).calls(submit).len(),
            1
        );
    }
}

#[test]
fn each_scheduler_is_detected_and_shows_a_dry_run_and_works_over_ssh() {
    let cases = [
        ("lsf", "lsf", "bsub", ""),
        ("condor", "condor", "condor_submit", ""),
        ("bgp --nodes 2 --set limits.node_multiple=2", "cobalt", "qsub", ""),
        ("gram", "gram", "globusrun", "--gateway head"),
    ];
    at_once(cases, |(cluster, scheduler, submit, options)| {
        let sandbox = Sandbox::new();
        let script =
            format!("coaster sites detect {options} >sites.toml && coaster run --dry-run -- true");
        let shown = sandbox.on(cluster, &script).exits(0).stdout;
        assert!(sandbox.read("sites.toml").contains(&format!("\nscheduler = \"{scheduler}\"\n")));
        assert!(
            shown.contains(&format!(" {submit} ")) && sandbox.calls(submit).is_empty(),
            "{shown}"
        );
        // Over ssh the scheduler needs no name, unless it is behind a gateway.
        let far = if options.is_empty() { "" } else { "scheduler = 'gram'\ngateway = 'head'" };
        sandbox.write(
            "sites.toml",
            format!("[site.far]\nssh = 'head'\nremote_command = '~/coaster'\n{far}"),
        );
        let script = "ln -s $(which coaster) coaster; echo text >in
            coaster run --input in --output out -- 'rev in >out' && cat out";
        assert_eq!(
            (&*sandbox.on(cluster, script).exits(0).stdout, sandbox.calls(submit).len()),
            ("txet\n", 1)
        );
    });
}

#[test]
fn each_launcher_starts_one_worker_on_each_node() {
    for (profile, options) in [
        ("slurm", "--scheduler slurm"),
        ("slurm", "--scheduler slurm --set launcher=ssh"),
        ("pbspro", "--scheduler pbspro"),
        ("pbspro", "--scheduler pbspro --set launcher=pbsdsh"),
        ("torque", "--scheduler torque"),
        ("torque", "--scheduler torque --set launcher=ssh"),
        ("cray --cores 8", "--scheduler torque --set request=size"),
        ("cray --cores 8", "--scheduler torque --set request=mpp"),
        ("sge", "--scheduler sge"),
        ("sge", "--scheduler sge --set pe=loose"),
        ("lsf", "--scheduler lsf"),
        ("lsf", "--scheduler lsf --set launcher=ssh"),
    ] {
        fills(profile, &format!("{options} {ONE_PILOT}"), &[8, 8]);
    }
}

#[test]
fn slots_follow_an_uneven_grant() {
    fills(
        "sge",
        &format!("--scheduler sge --set pe=fill --set cores_per_node=6 {ONE_PILOT}"),
        &[4, 8],
    );
    fills(
        "pads",
        &format!(
            "--scheduler torque --set request=cores-as-nodes --set cores_per_node=6 {ONE_PILOT}"
        ),
        &[4, 8],
    );
}

#[test]
fn exclusive_nodes_memory_and_gpus_are_granted() {
    for (scheduler, _) in FAMILIES {
        fills(
            scheduler,
            &format!("--scheduler {scheduler} --set exclusive=true --set cores_per_node=3"),
            &[3, 3],
        );
        fills(
            scheduler,
            &format!("--scheduler {scheduler} --set memory_per_node=4G --memory 2G"),
            &[2, 2],
        );
    }
    fills("slurm --set nodes.gpus=2", "--scheduler slurm --set gpus_per_node=2 --gpus 1", &[2, 2]);
}

#[test]
fn here_uses_the_nodes_of_the_current_job_and_submits_nothing() {
    for (profile, submit, request, expected) in [
        ("slurm", "sbatch", "-N2 -n11", [3, 8]),
        ("pbspro", "qsub", "-l select=2:ncpus=4 -l place=scatter", [4, 4]),
        ("torque", "qsub", "-l nodes=2:ppn=3", [3, 3]),
        ("sge", "qsub", "-S /bin/bash -pe fill 11", [3, 8]),
        ("lsf", "bsub", "-n 11 -R 'span[ptile=8]' <", [3, 8]),
    ] {
        let sandbox = Sandbox::new();
        let run = fill("--scheduler here", expected.iter().sum::<i32>() as u32, 50);
        let script = format!(
            "{{ echo '#!/bin/bash'; declare -f await; echo \"cd '$PWD'; PATH='$PATH'\"; echo '. ./run'; }} >job
            {submit} {request} job; await '[ -s code ] && ! lrm-mock jobs | grep -i running'; cat said >&2; exit $(cat code)"
        );
        sandbox
            .write("run", format!("({run}) 2>said; echo $? >code"))
            .on(profile, &script)
            .exits(0);
        let mut found = peaks(&sandbox.read("log"));
        found.sort_unstable();
        assert_eq!((found, sandbox.calls(submit).len()), (expected.to_vec(), 1), "{profile}");
    }
    Sandbox::new().sh("coaster run --scheduler here -- true").exits(2).says("not inside one");
}

#[test]
fn manual_takes_whoever_brings_the_key() {
    let script = "coaster run --scheduler manual --range 1-9 -- 'barrier 3 # {}' 2>said & core=$!
        await 'grep -e --access said'
        eval \"$(grep -e --access said) --cores 1 --node a\" &
        cp -r coaster-runs/001/access copy; coaster-worker --access copy --cores 2 --node b
        wait $core";
    let sandbox = Sandbox::new();
    sandbox.ok(script);
    let hosts = sandbox.column("host");
    assert!(hosts.contains(&"a".into()) && hosts.contains(&"b".into()), "{hosts:?}");
}

#[test]
fn custom_drives_any_scheduler_by_templates() {
    let sandbox = Sandbox::new();
    let site = "[site.c]\nscheduler = 'custom'\nsubmit = 'sbatch -N {nodes} --ntasks-per-node {cores} -t {minutes}'
        job_id = 'batch job (\\d+)'\nstatus = 'squeue -h -o %i'\ncancel = 'scancel'\ncores_per_node = 8
        max_nodes = 2\nmax_pilots = 2\nlauncher = 'srun -N {nodes} -n {nodes} --ntasks-per-node=1'";
    sandbox.write("sites.toml", site).on("slurm", &fill("", 16, 50)).exits(0);
    assert_eq!(peaks(&sandbox.read("log")), [8, 8]);
}

#[test]
fn a_site_that_refuses_arrays_or_overlapping_calls_is_filled_all_the_same() {
    at_once(["slurm", "pbspro", "torque", "sge"], |profile| {
        fills(
            &format!("{profile} --set faults.refuse_arrays=true"),
            &format!("--scheduler {profile} --set max_pilots=2"),
            &[8, 8],
        );
    });
    fills(
        "ranger --nodes 3 --set delays.submit=200ms",
        "--scheduler sge --set arrays=false --set max_pilots=3",
        &[16; 3],
    );
}

#[test]
fn a_request_that_can_never_start_ends_with_the_setting_to_change() {
    let ends = |scheduler: &str, options: &str, code| {
        let run = format!("{options} --range 1-99 -- true");
        Sandbox::new().run_on(scheduler, &run).exits(code)
    };
    let unsurveyed = "--queue nosuch --set cores_per_node=1";
    ends("slurm", "--queue nosuch", 2).says("unknown queue `nosuch`").says("batch");
    ends("slurm", unsurveyed, 3).says("Invalid partition").says("`queue`");
    ends("pbspro", unsurveyed, 3).says("Unknown queue").says("`queue`");
    for scheduler in ["slurm", "pbspro"] {
        ends(scheduler, "--set cores_per_node=9", 2).says("more than 8").says("cores_per_node = 8");
    }
    let too_large = ends("slurm", "--set memory_per_node=1T", 3);
    too_large.says("Memory specification").says("`memory_per_node`");
    ends("torque", "--queue closed", 3).says("not enabled").says("`queue`");
    ends("sge", "--set pe=mpi", 2).says("no queue has it").says("mpi8");
    ends("sge", "--set pe=nosuch --set cores_per_node=1", 3).says("does not exist").says("`pe`");
    let too_wide = "--set pe=smp --set cores_per_node=8 --set max_nodes=2 --set node_granularity=2";
    ends("sge", too_wide, 3).says("no suitable queues").says("`max_nodes`");
}

#[test]
fn pilots_are_cut_to_the_limits_of_the_queue() {
    for (profile, queue) in [
        ("slurm", "debug"),
        ("pbspro", "short"),
        ("torque", "short"),
        ("sge", "short.q"),
        ("lsf", "short"),
    ] {
        let run = format!("--queue {queue} --set pilot_time=9h -- true");
        Sandbox::new().run_on(profile, &run).exits(0).says("the queue's limit");
    }
}

#[test]
fn a_missing_submit_command_is_named() {
    Sandbox::new()
        .sh("coaster run --scheduler slurm -- true")
        .exits(2)
        .says("`sbatch` is not on PATH");
    Sandbox::new().sh("coaster run --scheduler pbs -- true").exits(2).says("`qsub` is not on PATH");
}
