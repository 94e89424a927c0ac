//! Pilots are fitted to what a site allows, with no site file.

use serde_json::Value;

use crate::support::{Sandbox, fill, peaks};

/// The most tasks at once on each node, which must come to `slots` in all.
fn filled(cluster: &str, options: &str, slots: u32) -> (Sandbox, Vec<i32>) {
    let (sandbox, scheduler) = (Sandbox::new(), cluster.split(' ').next().unwrap());
    sandbox.on(cluster, &fill(&format!("--scheduler {scheduler} {options}"), slots, 32)).exits(0);
    let peaks = peaks(&sandbox.read("log"));
    (sandbox, peaks)
}

#[test]
fn pilots_ask_for_the_memory_that_tasks_need() {
    for cluster in [
        "slurm --set extra.def_mem_per_cpu_mb=256",
        "pbspro --set queue.workq.extra.default_mem_mb=1024",
    ] {
        assert_eq!(filled(cluster, "--memory 5G", 6).1, [3, 3], "{cluster}");
        assert_eq!(filled(cluster, "--memory 1G", 16).1, [8, 8], "{cluster}");
    }
}

#[test]
fn a_task_larger_than_torques_nodes_is_refused() {
    let ran = Sandbox::new()
        .on("torque", "timeout 20 coaster run --scheduler torque --memory 640G -- true");
    ran.exits(2).says("640G of memory");
}

#[test]
fn pilots_that_run_no_task_stop_their_site() {
    let sandbox = Sandbox::new();
    let run =
        "timeout 60 coaster run --scheduler slurm --set directives=--mem=1G --memory 4G -- true";
    sandbox
        .on("slurm", run)
        .exits(3)
        .says("needs 4G of memory, and node")
        .says("`memory_per_node`");
    assert_eq!(sandbox.calls("sbatch").len(), 3);
}

#[test]
fn slurms_hidden_limits_on_cores_and_nodes() {
    assert_eq!(filled("slurm --set extra.core_spec=2", "", 12).1, [6, 6]);
    let no_threads = "--set directives=--hint=nomultithread --set max_pilots=1";
    assert_eq!(filled("slurm --set extra.threads_per_core=2", no_threads, 4).1, [4]);
    for deny in [false, true] {
        let qos = |limit| format!("slurm --set extra.deny_on_limit={deny} --set extra.qos_{limit}");
        assert_eq!(filled(&qos("max_cpus_per_user=4"), "", 4).1, [4]);
        assert_eq!(filled(&qos("min_nodes=2"), "", 16).1, [8, 8]);
    }
}

#[test]
fn a_job_that_alone_is_above_the_users_limit_stops_the_run() {
    let run = "timeout 60 coaster run --scheduler slurm --queue whole -- true";
    let ran = Sandbox::new().on("slurm --set extra.qos_max_cpus_per_user=4", run);
    ran.exits(3).says("QOSMaxCpuPerUserLimit").says("`queue`");
}

#[test]
fn a_limit_that_refuses_the_first_job_names_the_account() {
    let run = |options| {
        let run =
            format!("timeout 30 coaster run --scheduler slurm {options} --range 1-99 -- true");
        Sandbox::new().on("slurm --set extra.max_submit_jobs=0", &run)
    };
    run("").exits(3).says("AssocMaxSubmitJobLimit").says("`account`");
    run("--account paid").exits(0);
    let run = "timeout 30 coaster run --scheduler pbspro -- true";
    Sandbox::new().on("pbspro --set queue.workq.max_jobs=0", run).exits(3).says("your first job");
}

#[test]
fn pbs_limits_on_a_users_cores() {
    for key in ["max_queued_ncpus", "max_run_ncpus"] {
        let cluster = format!("pbspro --set queue.workq.extra.{key}=4");
        assert_eq!(filled(&cluster, "", 4).1, [4], "{key}");
    }
    assert_eq!(filled("torque --set queue.batch.max_cores=4", "--set max_pilots=1", 4).1, [4]);
}

#[test]
fn pbs_routes_and_least_sizes() {
    for (scheduler, queue) in [("pbspro", "workq"), ("torque", "batch")] {
        for change in
            ["extra.route_destinations=closed,short", "min_time=2h", "min_nodes=2", "min_cores=16"]
        {
            let run = "--time 1m -- true";
            Sandbox::new()
                .run_on(&format!("{scheduler} --set queue.{queue}.{change}"), run)
                .exits(0);
        }
        let run = "--set pilot_time=30m -- true";
        let cluster = format!("{scheduler} --set queue.{queue}.min_time=2h");
        Sandbox::new().run_on(&cluster, run).exits(2).says("raise pilot_time to 2h");
    }
}

#[test]
fn detect_shows_least_limits_and_needs_no_default_queue() {
    let cluster = "pbspro --set extra.no_default_queue=true --set queue.workq.min_nodes=2 --set queue.workq.min_time=2h";
    let sandbox = Sandbox::new();
    sandbox
        .on(cluster, "coaster run --scheduler pbspro -- true")
        .exits(2)
        .says("one of: workq, short");
    sandbox.on(cluster, "coaster sites detect >sites.toml && coaster run -- true").exits(0);
    assert!(sandbox.read("sites.toml").contains(
        "workq: 8 cores a node, at least 2 nodes a job, up to 2 nodes a job, at least 2h"
    ));
}

#[test]
fn pbs_takes_our_names_and_our_arrays() {
    let (sandbox, _) =
        filled("pbspro --set limits.max_name=15 --set faults.demand_throttle=true", "", 16);
    assert_eq!(sandbox.calls("qsub").len(), 1);
    filled("torque --set limits.max_name=15", "", 16);
}

#[test]
fn openpbs_has_no_output_to_copy() {
    let run = "coaster run -q --scheduler pbspro --range 1-99 -- true";
    assert_eq!(Sandbox::new().on("pbspro --set extra.stage_out=95s", run).exits(0).stderr, "");
    let run = "coaster run -q --scheduler pbspro --set 'directives=-o /dev/null' -- true";
    assert_eq!(Sandbox::new().on("pbspro --set extra.stage_out=95s", run).exits(0).stderr, "");
}

#[test]
fn grid_engine_with_projects_load_values_and_lists_for_hosts() {
    let projects = r#"sge --set 'extra.projects=["p1"]' --set extra.enforce_project=true"#;
    Sandbox::new()
        .on(projects, "coaster run --scheduler sge -- true")
        .exits(3)
        .says("set `account`");
    let ran =
        Sandbox::new().on(projects, "coaster run --scheduler sge --account p1 -- lrm-mock jobs");
    let job: Value = serde_json::from_str(ran.exits(0).stdout.lines().next().unwrap()).unwrap();
    assert_eq!(job["project"], "p1");
    filled("sge", "--set 'directives=-l mem_free=1G'", 16);
    let lists = ["all.q", "short.q"]
        .map(|name| format!("--set \"queue.'{name}'.extra.pe_list=NONE,[node1=smp]\""));
    let run = "coaster run --scheduler sge --cores 8 -- true";
    Sandbox::new().on(&format!("sge {}", lists.join(" ")), run).exits(0);
}
