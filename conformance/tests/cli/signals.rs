//! Signals work at every stage of a run, whatever its reader does.

use crate::support::Sandbox;

/// Gives the exit code of the last job, or 137 if it does not end.
const OUTCOME: &str =
    "timeout 20 tail -s 0.05 --pid $! -f /dev/null || kill -9 $!; wait $!; echo $?";

/// Nothing reads `stalled`, except for one byte that shows that printing has begun.
const STALLED: &str = "set -m; mkfifo stalled; exec 9<>stalled";

#[test]
fn a_signal_ends_a_run_whose_reader_has_stalled() {
    for (signal, seconds, code) in [("TERM", 0, "3\n"), ("INT", 0, "130\n"), ("INT", 300, "130\n")]
    {
        let state = if seconds == 0 { "finished" } else { "running" };
        let script = format!(
            "{STALLED}; coaster run -j2 -- 'seq 99999 >&2; sleep {{}}' ::: 0 {seconds} &>stalled &
            read -N1 <&9; await 'coaster status | grep \": {state}\"'; kill -{signal} $!; {OUTCOME}"
        );
        assert_eq!(Sandbox::new().ok(&script), code, "{signal} {state}");
    }
}

#[test]
fn ctrl_c_ends_a_waiting_submitter_whose_reader_has_stalled() {
    let script = format!(
        "coaster serve --dir s -j2 --detach >/dev/null; {STALLED}
        coaster submit --dir s --wait -- 'seq 99999; sleep {{}}' ::: 0 300 &>stalled &
        read -N1 <&9; kill -INT $!; {OUTCOME}; timeout 20 coaster stop s; echo $?; coaster cancel s"
    );
    assert_eq!(Sandbox::new().ok(&script), "130\n0\n");
}

#[test]
fn a_run_that_is_ended_while_it_reads_leaves_its_directory_usable() {
    for (signal, left) in [("INT", ""), ("TERM", ""), ("KILL", "access output.log pilots run.db")] {
        let script = format!(
            "set -m; mkfifo in; exec 9<>in; coaster run -j1 --dir r in 9>&- & yes true | head -n 300000 >&9
            coaster run -j1 --dir r -- true; echo $?
            kill -{signal} $!; wait $!; ls r | xargs; coaster status r; coaster run -j1 --dir r -- echo again"
        );
        let ran = Sandbox::new().sh(&script).exits(0);
        assert_eq!(ran.stdout, format!("2\n{left}\nagain\n"), "{signal}");
        ran.says(if left.is_empty() { "r is not a run" } else { "nothing has run" });
    }
}
