//! Who has a run: cores on other hosts, directories that vanish, and runs that were abandoned.

use crate::support::{Sandbox, at_once, json_lines};

const RUNNING: &str =
    "coaster run -j1 --dir r -- 'echo {} >>log; await \"[ -e go ]\"' ::: 1 2 & core=$!
    await '[ -s log ]'";

/// Makes the owner seem to be on a host whose clock is an hour behind.
const ELSEWHERE: &str = r#"sed -i 's/"host":"[^"]*"/"host":"login2"/' r/access/owner.1; touch -d '1 hour ago' r/access/owner.1"#;

#[test]
fn a_core_on_another_host_is_dialled_whatever_its_clock_says() {
    let sandbox = Sandbox::new();
    let script = format!(
        "{RUNNING}; {ELSEWHERE}; coaster status r | head -n 1
        for command in resume 'serve --dir'; do timeout 20 coaster $command r; echo $?; done
        coaster cancel r --task 2; await 'coaster results r | grep cancelled'; touch go; wait $core; ls r/access"
    );
    let ran = sandbox.sh(&script).exits(0).says("is owned by process");
    assert_eq!(ran.stdout, "r: running\n2\n2\nkey\nowner.1\n");
    assert_eq!(sandbox.read("log"), "1\n");
}

#[test]
fn a_core_that_cannot_be_dialled_is_known_by_its_heartbeat() {
    let script = format!(
        r#"{RUNNING}; sed -i 's/"kernel":"[^"]*"/"kernel":"another"/' r/access/owner.1; {ELSEWHERE}
        for command in resume cancel; do timeout 20 coaster $command r; echo $?; done
        touch go; wait $core; ls r/access"#
    );
    let ran = Sandbox::new().sh(&script).exits(0).says("it lives; run this command on login2");
    assert_eq!(ran.stdout, "2\n2\nkey\nowner.1\n");
}

#[test]
fn a_reader_stops_trusting_the_files_when_a_frozen_core_wakes() {
    let script = format!(
        r#"coaster run -q --scheduler manual --dir r --range 1-2100 -- echo >/dev/null 2>&1 & core=$!
        await 'coaster status r | grep running$'; kill -STOP $core; {ELSEWHERE}; touch before
        coaster results r | {{ read -r _; kill -CONT $core; await '[ r/access/owner.1 -nt before ]'
            coaster cancel r --task 2100; tail -n 1; }}; coaster cancel r"#
    );
    assert_eq!(json_lines(&Sandbox::new().ok(&script))[0]["state"], "cancelled");
}

#[test]
fn a_core_whose_directory_is_deleted_fails_and_leaves_its_namesake_alone() {
    let script = "coaster run --scheduler slurm --max-output 1K --dir r -- 'touch up; await \"[ -e go ]\"; seq 9999' & core=$!
        await '[ -e up ]'; kill -STOP $core; rm -r r; coaster serve -j1 --dir r --detach >/dev/null
        coaster submit --dir r --wait -q -- echo new; look() { cat r/run.db r/run.db-wal r/output.log r/access/* | cksum; ls -R r; }
        before=$(look); kill -CONT $core; touch go; wait $core; echo $?
        [ \"$(look)\" = \"$before\" ] || echo changed; coaster stop r; coaster output r --task 1";
    let ran = Sandbox::new().on("slurm", script).exits(0).says("was deleted or moved while it ran");
    assert_eq!(ran.stdout, "3\nnew\n");
    assert!(!ran.stderr.contains("coaster resume"), "{}", ran.stderr);
}

#[test]
fn a_core_notices_the_loss_of_its_record_while_nothing_happens() {
    at_once(["mv r moved", "rm -r r/*"], |loss| {
        let script = format!(
            "{RUNNING}; {loss}; timeout 20 tail -s 0.05 --pid $core -f /dev/null || touch go; wait $core"
        );
        Sandbox::new().sh(&script).exits(3).says("was deleted or moved");
    });
}

#[test]
fn a_dead_runs_worker_does_not_join_a_new_run_of_the_same_name() {
    let script = "coaster run -j1 --dir r -- 'echo $PPID >worker; await \"[ -e go ]\"; echo old' & await '[ -s worker ]'
        kill -9 $!; wait; mv r old; coaster run --detach --scheduler manual --dir r -- echo new >/dev/null
        timeout 20 tail -s 0.05 --pid $(cat worker) -f /dev/null; echo $?; touch go; coaster cancel r; cat old/pilots/1.log >&2";
    let ran = Sandbox::new().sh(script).exits(0).says("is now another run's");
    assert_eq!(ran.stdout, "0\n");
}

#[test]
fn a_dead_run_that_holds_nodes_is_named_and_its_counts_are_stale() {
    let sandbox = Sandbox::new();
    let script = "coaster run --scheduler slurm -- 'touch up; sleep 300' & await '[ -e up ]'; kill -9 $!; wait
        coaster status >dead; coaster status --json >json; coaster run -j1 -- true; coaster status >new; coaster status --json >>json
        coaster cancel coaster-runs/001; coaster run -j1 -- true 2>later";
    let advice =
        "`coaster resume coaster-runs/001`, or remove them with `coaster cancel coaster-runs/001`";
    sandbox.on("slurm", script).exits(0).says(advice);
    assert!(sandbox.read("new").contains(advice) && sandbox.read("dead").contains("stale"));
    assert!(!sandbox.read("later").contains("001"));
    let json = json_lines(&sandbox.read("json"));
    assert_eq!((&json[0]["stale"], &json[1]["stale"]), (&true.into(), &false.into()));
    assert_eq!(json[1]["dead_runs"], serde_json::json!(["coaster-runs/001"]));
}

#[test]
fn pilots_get_paths_as_the_user_gave_them_also_after_resuming() {
    let sandbox = Sandbox::new();
    let script = "mkdir real; ln -s real home; cd home; ln -s $(which coaster) coaster
        ./coaster run --scheduler slurm -- false; cat coaster-runs/001/pilots/*.sh >../first; rm coaster-runs/001/pilots/*.sh
        cd ..; home/coaster resume --failed home/coaster-runs/001; cat home/coaster-runs/001/pilots/*.sh >second";
    sandbox.on("slurm", script).exits(0);
    for scripts in ["first", "second"].map(|name| sandbox.read(name)) {
        let has = |path| scripts.contains(path);
        assert!(
            has("/work/home/coaster-runs/001/access")
                && has("/work/home/coaster worker")
                && !has("/work/real"),
            "{scripts}"
        );
    }
}

#[test]
fn a_link_to_the_program_that_the_nodes_lack_is_followed() {
    let script =
        "ln -s $(which coaster) coaster; printf '[site.s]\nsetup = [\"rm -f coaster\"]' >sites.toml
        ./coaster run --scheduler slurm -- echo ran";
    assert_eq!(Sandbox::new().on("slurm", script).exits(0).stdout, "ran\n");
}

#[test]
fn a_cluster_with_ipv6_only_is_served() {
    let sandbox = Sandbox::new();
    let script = r#"ip link set lo up; ip addr del 127.0.0.1/8 dev lo; ip addr add fd00::1/64 dev lo nodad
        timeout 20 coaster run -j1 -- echo local
        coaster run --detach --scheduler manual --dir r -- echo far >/dev/null; cp -r r/access far
        sed -i 's/"host":"[^"]*"/"host":"login"/' far/owner.1
        coaster worker --access far --orphan-timeout 0; coaster cancel r; coaster output r --task 1"#;
    assert_eq!(sandbox.write("t", script).ok("unshare -rn bash t"), "local\nfar\n");
}

#[test]
fn a_waiting_submitter_is_not_given_the_results_of_a_new_service_of_the_same_name() {
    let script = "coaster serve --dir s --scheduler manual 2>/dev/null & core=$!; await 'coaster status s'
        coaster submit --dir s --wait -- echo mine & await 'coaster status s | grep \"1 queued\"'; coaster results s >/dev/null
        kill -STOP $!; kill -9 $core; mv s old; coaster serve --dir s -j1 --detach >/dev/null
        coaster submit --dir s --wait -q -- echo theirs; kill -CONT $!; wait $!; echo $?; coaster stop s";
    assert_eq!(Sandbox::new().sh(script).stdout, "3\n");
}
