//! LSF and Cobalt, on their mocks.

use crate::support::{Sandbox, fill, json_lines, peaks};

#[test]
fn lsf_gives_a_pilot_the_same_memory_whatever_the_sites_unit() {
    for site in ["unit_for_limits=KB", "unit_for_limits=GB", "reserve_per_task=true"] {
        let script = "coaster run --scheduler lsf --set memory_per_node=4G --set cores_per_node=8 -- true && lrm-mock jobs";
        let jobs = Sandbox::new().on(&format!("lsf --set extra.{site}"), script).exits(0).stdout;
        assert_eq!(json_lines(&jobs)[0]["nodes"][0]["memory_mb"], 4096, "{site}");
    }
}

#[test]
fn only_a_reservation_of_memory_replaces_ours() {
    for (theirs, is_ours_kept) in [
        ("rusage[ngpus_physical=1:gmem=9]", true),
        ("rusage[tmp=9:mem=9]", false),
        ("select[avx] rusage[mem=9]", false),
    ] {
        let options = format!(
            "--dry-run --set memory_per_node=4G --set 'directives=-R \"{theirs}\"' -- true"
        );
        let shown = Sandbox::new().run_on("lsf", &options).exits(0).stdout;
        assert!(shown.contains(theirs), "{shown}");
        assert_eq!(shown.contains("rusage[mem=4096MB]"), is_ours_kept, "{shown}");
    }
}

#[test]
fn a_bsub_that_would_block_at_a_limit_holds_nothing_up() {
    let sandbox = Sandbox::new();
    let run = fill("--scheduler lsf", 8, 50);
    sandbox.on("lsf --set limits.max_jobs=1", &run).exits(0).says("Pending job threshold reached");
    assert_eq!(peaks(&sandbox.read("log")), [8]);
}

#[test]
fn neither_of_lsfs_first_signals_is_blamed_on_a_task() {
    let task = "-- 'mkdir first && sleep 300; true'";
    let killed =
        format!("coaster run --scheduler lsf {task} & await '[ -e first ]'; bkill 1; wait $!");
    let cut = format!("coaster run --scheduler lsf {task}");
    for (cluster, script) in [("lsf", killed), ("lsf --set limits.cut_walltime=4s", cut)] {
        let sandbox = Sandbox::new();
        sandbox.on(cluster, &script).exits(0);
        assert_eq!(sandbox.column("attempts"), [2], "{cluster}");
    }
}

#[test]
fn what_lsf_refuses_or_never_starts_comes_with_the_key() {
    let run = |options| Sandbox::new().run_on("lsf", &format!("{options} --range 1-99 -- true"));
    run("--queue nosuch").exits(2).says("unknown queue `nosuch`").says("normal");
    run("--queue closed").exits(3).says("Queue has been closed").says("`queue`");
    run("--set cores_per_node=9").exits(2).says("cores_per_node = 8");
    run("--set directives=-nosuch").exits(3).says("illegal option").says("`directives`");
    let waits = "coaster run --scheduler lsf --set gpus_per_node=1 -- true 2>said & core=$!
        await 'grep ngpus_physical.*gpus_per_node said'; coaster cancel; wait $core; true";
    Sandbox::new().on("lsf", waits).exits(0);
}

const SMALL_BLUE_GENE: &str = "bgp --nodes 8 --set limits.node_multiple=2 --set delays.boot=0";

#[test]
fn cobalts_pilots_have_the_size_of_a_partition() {
    for (most, nodes) in [(2, 2), (7, 4), (64, 8)] {
        let (sandbox, slots) = (Sandbox::new(), nodes * 4);
        let site = format!(
            "--scheduler cobalt --set cores_per_node=4 --set max_pilots=1 --set max_nodes={most}"
        );
        let ran = sandbox.on(SMALL_BLUE_GENE, &fill(&site, slots, 100)).exits(0);
        assert_eq!(peaks(&sandbox.read("log")), vec![4; nodes as usize], "{ran:?}");
    }
}

#[test]
fn cobalt_on_a_plain_cluster_starts_workers_by_ssh() {
    let sandbox = Sandbox::new();
    let plain = "description = 'plain'\ndialect = 'cobalt'\n[nodes]\n[[queue]]\nname = 'default'";
    let site = "--scheduler cobalt --set cores_per_node=8 --set max_pilots=1 --set max_nodes=2";
    sandbox.write("plain.toml", plain).on("plain.toml", &fill(site, 16, 50)).exits(0);
    assert_eq!((peaks(&sandbox.read("log")), sandbox.calls("ssh").len()), (vec![8, 8], 2));
}
