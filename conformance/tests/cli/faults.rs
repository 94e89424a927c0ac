//! Bad nodes, bad tasks and strangers.

use std::io::Write;
use std::net::TcpStream;

use coaster_protocol::access::{Access, Owner};
use coaster_protocol::dial::dial;

use crate::support::{Sandbox, json_lines};

#[test]
fn a_task_that_kills_workers_is_stopped_and_takes_no_other_with_it() {
    let sandbox = Sandbox::new();
    let task = "if [ {} = 1 ]; then kill -9 $PPID; sleep 300; elif [ $COASTER_ATTEMPT -le 2 ]; then sleep 300; fi";
    sandbox
        .sh(&format!("coaster run -j3 --range 1-3 -- '{task}'"))
        .exits(1)
        .says("4 workers died while running it");
    assert_eq!(sandbox.column("state"), ["failed", "done", "done"]);
    assert_eq!(sandbox.column("attempts"), [4, 3, 3]);
}

#[test]
fn a_node_on_which_everything_fails_is_set_aside() {
    let sandbox = Sandbox::new();
    let task = "if [ $LRM_MOCK_NODE = node1 ]; then await \"[ -e good ]\"; sleep 0.2; exit 1; fi; : >good; sleep 0.05 # {}";
    let script =
        format!("coaster run --scheduler slurm --set max_pilots=2 --range 1-400 -- '{task}'");
    sandbox.on("slurm", &script).exits(1).says("node1 is set aside");
    let failed = sandbox.column("state").into_iter().filter(|state| state == "failed").count();
    assert!(failed < 60 && sandbox.calls("sbatch").len() == 1, "{failed} failed");
}

#[test]
fn tasks_that_fail_everywhere_set_no_node_aside_for_good() {
    let sandbox = Sandbox::new();
    let script =
        "coaster run --scheduler slurm --max-failures 999 --range 1-400 -- test {} -gt 300";
    sandbox.on("slurm", script).exits(1).says("100 of 400 tasks done, 300 failed");
    assert_eq!(sandbox.column("attempts"), [1; 400]);
}

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_a_frozen_worker_is_replaced_and_its_late_result_is_not_recorded() {
    let sandbox = Sandbox::new();
    sandbox.write("task", r#"if [ $COASTER_ATTEMPT = 1 ]; then echo $PPID >worker; kill -STOP $PPID
        else kill -CONT $(cat worker); await "gone $(cat worker)"; fi; echo attempt $COASTER_ATTEMPT"#);
    let script =
        "coaster run --scheduler manual --dir r -- bash task & core=$!; await 'coaster status r'
        for n in 1 2; do coaster worker --access r/access --cores 1 & done; wait $core";
    assert_eq!(sandbox.sh(script).exits(0).says("lost the worker").stdout, "attempt 2\n");
    assert_eq!(json_lines(&sandbox.ok("coaster results r")).len(), 1);
}

#[test]
fn workers_that_reach_their_walltime_spend_no_retry() {
    let sandbox = Sandbox::new();
    let script = "coaster run --scheduler slurm --set pilot_time=10s --set max_pilots=2 --range 1-96 -- 'sleep 2 # {}'";
    sandbox.on("slurm", script).exits(0);
    let last_pilot = sandbox.column("pilot").iter().filter_map(|pilot| pilot.as_u64()).max();
    assert!(last_pilot > Some(2));
}

#[test]
fn ctrl_c_cancels_hundreds_of_pilots_in_one_call() {
    let sandbox = Sandbox::new();
    let script = "set -m; coaster run --scheduler slurm --set arrays=false --set max_pilots=200 --range 1-9999 -- echo &
        await '[ $(lrm-mock jobs | wc -l) = 200 ]'
        await '[ $(ls coaster-runs/*/pilots | wc -l) -gt 200 ] && ! pgrep -P $!'; kill -INT $!; wait $!";
    sandbox.on("slurm --set delays.queue_wait=1h", script).exits(130);
    assert_eq!(sandbox.calls("scancel").len(), 1);
}

#[test]
fn strangers_get_nothing_and_keep_no_worker_out() {
    let sandbox = Sandbox::new();
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )
    .unwrap();
    sandbox.ok("ulimit -n 512; coaster run --detach --scheduler manual --dir r -- echo secret");
    let port = Access(sandbox.path("r/access")).owner().unwrap().1.port;
    let connect = || TcpStream::connect(("127.0.0.1", port)).unwrap();
    let huge_record = [&[0x16, 3, 1, 0xff, 0xff][..], &[1; 1 << 20]].concat();
    for garbage in [&b"GET / HTTP/1.0\r\n\r\n"[..], &[0xff; 1 << 20], &huge_record] {
        let (mut stranger, mut answer) = (connect(), Vec::new());
        let _ = stranger.write_all(garbage);
        let _ = std::io::Read::read_to_end(&mut stranger, &mut answer);
        assert!(answer.len() <= 7, "more than a TLS alert: {answer:?}");
    }
    let idle: Vec<TcpStream> = (0..1000).map(|_| connect()).collect();
    sandbox.ok("coaster worker --access r/access; coaster stop r");
    drop(idle);
    assert_eq!(sandbox.ok("coaster output r --task 1"), "secret\n");
}

/// Why a worker with this folder's key cannot call `owner`. A real one tries for 15 s before it says.
pub(crate) fn refusal(owner: &Owner, access: &Access) -> String {
    let call = async { Ok(dial(owner, &access.key()?).await.map(drop)) };
    coaster_service::driver::block_on(call).unwrap().unwrap_err().to_string()
}

#[test]
fn a_caller_and_a_core_with_different_keys_do_not_connect() {
    let sandbox = Sandbox::new();
    sandbox.ok(
        "coaster run -j1 --dir other -- true; coaster serve --detach --scheduler manual --dir r",
    );
    let (_, owner) = Access(sandbox.path("r/access")).owner().unwrap();
    let error = refusal(&owner, &Access(sandbox.path("other/access")));
    sandbox.ok("coaster cancel r");
    assert!(error.contains("certificate"), "{error}");
}

#[test]
fn a_name_cannot_drive_the_terminal() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "t.jsonl",
        r#"{"command": "false", "name": "\u001b[2J\u009b=", "cwd": "/dev/null/\u001b]0;x\u0007"}"#,
    );
    let ran = sandbox.sh("coaster run -j1 t.jsonl; coaster status").says(r"\u{1b}[2J");
    assert!(!(ran.stdout + &ran.stderr).contains(['\u{1b}', '\u{7}', '\u{9b}']));
}
