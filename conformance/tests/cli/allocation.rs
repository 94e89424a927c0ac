//! How pilots are ordered and filled, on the mocks. The simulator covers long runs and faults.

use crate::support::{Sandbox, fill, json_lines, peaks, sorted};

#[test]
fn on_ranger_two_pilots_run_thirty_two_tasks_at_once() {
    let sandbox = Sandbox::new();
    sandbox
        .on("ranger", &fill("--scheduler sge --queue development --set max_pilots=2", 32, 32))
        .exits(0);
    assert_eq!(peaks(&sandbox.read("log")), [16, 16]);
}

#[test]
fn a_task_that_outlasts_the_longest_pilot_fails_with_the_cure() {
    let sandbox = Sandbox::new();
    sandbox
        .on("ranger", "coaster run --scheduler sge --set pilot_time=6s -- sleep 60")
        .exits(1)
        .says("raise pilot_time");
    assert_eq!(sandbox.calls("qsub").len(), 1);
}

#[test]
fn every_site_is_tried_at_once_and_the_good_one_does_the_work() {
    // Three clusters, one within another; each site's commands reach its own.
    let site = |name, cluster| {
        format!(
            "[site.{name}]\nscheduler = 'custom'\ncores_per_node = 8\nmax_pilots = 1\njob_id = 'job (\\d+)'
            submit = '${cluster}/sbatch -c 8'\nstatus = '${cluster}/squeue -h -o %i'\ncancel = '${cluster}/scancel'\n"
        )
    };
    let sandbox = Sandbox::new();
    sandbox.write("template", [site("broken", "A"), site("slow", "B"), site("good", "C")].concat());
    let inner = r#"sed "s|\$A|$A|g; s|\$B|$B|g; s|\$C|$LRM_MOCK_BIN|g" template >sites.toml
        coaster run --range 1-99 -- true; echo $? >code; $B/squeue -h >left"#;
    let middle = "B=$LRM_MOCK_BIN lrm-mock exec --profile slurm --log good.log -- bash inner";
    let outer = "A=$LRM_MOCK_BIN lrm-mock exec --profile slurm --set delays.queue_wait=1h --log slow.log -- bash middle";
    sandbox
        .write("inner", inner)
        .write("middle", middle)
        .on("slurm --set faults.refuse_all=expired", outer)
        .exits(0);
    assert_eq!((sandbox.read("code"), sandbox.read("left")), ("0\n".into(), String::new()));
    assert_eq!(sandbox.column("site"), ["good"; 99]);
    for log in ["../calls", "slow.log", "good.log"] {
        assert!(sandbox.read(log).lines().next().unwrap().contains("sbatch"), "{log}");
    }
}

#[test]
fn on_bgp_a_static_pool_is_submitted_once_and_keeps_its_size() {
    let sandbox = Sandbox::new();
    let site = "[site.bgp]\nscheduler = 'cobalt'
        cores_per_node = 4\nallocation = 'static'\nmax_pilots = 1\nmax_nodes = 64\nnode_granularity = 64\nidle_timeout = '1s'";
    // Far too little work, then far too much, then little again.
    let feed = r#"whole() { coaster status | grep 'of 256 slots'; }
        { echo true; await whole; seq 600 | sed 's/.*/true/'; await 'coaster status | grep "601 done"'
          echo 'sleep 2'; await 'coaster status | grep "602 done"'; whole >still; } | coaster run -"#;
    sandbox.write("sites.toml", site).on("bgp", feed).exits(0);
    assert_eq!((sandbox.calls("qsub").len(), sandbox.read("still").lines().count()), (1, 1));
}

#[test]
fn each_task_has_gpus_of_its_own() {
    let run = "coaster run --scheduler slurm --set gpus_per_node=4 --set max_pilots=1 --gpus 2 --range 1-2 -- 'barrier 2; echo $CUDA_VISIBLE_DEVICES # {}'";
    assert_eq!(
        sorted(&Sandbox::new().on("slurm --set nodes.gpus=4", run).exits(0).stdout),
        ["0,1", "2,3"]
    );
}

#[test]
fn a_task_runs_only_on_the_sites_that_it_names() {
    let sandbox = Sandbox::new();
    let tasks = ["far", "near"]
        .map(|site| format!("{{\"command\": \"true\", \"sites\": [\"{site}\"]}}\n"))
        .concat()
        .repeat(9);
    sandbox
        .write("sites.toml", "[site.near]\nscheduler = 'local'\n[site.far]\nscheduler = 'slurm'")
        .write("t.jsonl", tasks);
    sandbox.on("slurm", "coaster run t.jsonl").exits(0);
    assert_eq!(sandbox.column("site"), ["far", "near"].repeat(9));
}

#[test]
fn a_task_that_fits_no_site_is_refused_before_any_pilot() {
    for (option, words) in [
        ("--cores 9", "9 cores, and the largest site, slurm, has 8"),
        ("--gpus 1", "1 GPU"),
        ("--memory 1T", "of memory"),
        ("--time 3h", "pilots of 1h"),
    ] {
        let sandbox = Sandbox::new();
        sandbox
            .on("slurm", &format!("coaster run --scheduler slurm {option} -- true"))
            .exits(2)
            .says(words);
        assert!(sandbox.calls("sbatch").is_empty());
    }
}

#[test]
fn status_says_why_a_site_waits_and_orders_no_more() {
    let script = "coaster run --scheduler slurm --set max_pilots=2 --range 1-99 -- true 2>/dev/null &
        await 'coaster status | grep Priority'; coaster status --json; coaster cancel 2>/dev/null; wait";
    let ran = Sandbox::new().on("slurm --set faults.pend_for_ever=9", script).exits(0);
    assert_eq!(
        json_lines(&ran.stdout)[0]["sites"][0]["waiting"],
        "2 pilots in the queue; the scheduler says: Priority; at max_pilots"
    );
}

#[test]
fn a_crowd_of_workers_answers_every_task_once() {
    let sandbox = Sandbox::new();
    sandbox.ok("coaster run --detach --scheduler manual --dir r --range 1-20000 -- never-started");
    let access = coaster_protocol::access::Access(sandbox.path("r/access"));
    let serve = async {
        conformance::fake_worker::serve(
            &access,
            (200, conformance::fake_worker::Links::Real),
            20_000,
            || (),
        )
        .await?;
        Ok(tokio::task::spawn_blocking(move || sandbox.ok("coaster stop r; coaster results r"))
            .await?)
    };
    let rows = coaster_service::driver::block_on(serve).unwrap();
    assert_eq!(rows.matches(r#""state":"done""#).count(), 20_000);
    assert_eq!(rows.matches(r#""attempts":1,"#).count(), 20_000);
}
