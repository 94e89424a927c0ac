//! The operator's policy file.

use crate::support::Sandbox;

const POLICY: &str = "[defaults]\nscheduler = 'slurm'\nqueue = 'debug'\n\n[limits]\nmax_pilots = 1\npoll_interval = '2m'\n";

#[test]
fn defaults_fill_in_and_caps_are_announced_and_kept() {
    let sandbox = Sandbox::new();
    sandbox.write("policy.toml", POLICY);
    let script = "export COASTER_POLICY=policy.toml; task='echo ${SLURM_JOB_PARTITION:-here} # {}'
        coaster run --set max_pilots=9 --range 1-40 -- \"$task\" | uniq
        coaster run --queue batch -- \"$task\" ::: 1; coaster run -j1 -- \"$task\" ::: 1
        coaster serve --detach >/dev/null; coaster set max_pilots=7; coaster submit --range 1-40 -- true >/dev/null; coaster stop";
    let ran = sandbox
        .on("slurm", script)
        .exits(0)
        .says("max_pilots is 1, not 9; poll_interval is 2m, not 1m");
    assert_eq!(ran.says("max_pilots is 1, not 7").stdout, "debug\nbatch\nhere\n");
    assert_eq!(sandbox.ok("ls coaster-runs/*/pilots/*.log | grep -vc /003/"), "3\n");
}

#[test]
fn a_remote_site_obeys_the_policy_of_its_own_host() {
    let sandbox = Sandbox::new();
    sandbox
        .write("policy.toml", POLICY)
        .write(".bash_profile", "export COASTER_POLICY=~/policy.toml");
    let script = "coaster run --set ssh=head --set remote_command=$(which coaster) --range 1-40 -- 'echo $SLURM_JOB_PARTITION # {}' | uniq";
    assert_eq!(
        sandbox.on("slurm", script).exits(0).says("max_pilots is 1, not 20").stdout,
        "debug\n"
    );
    let mut jobs = sandbox.column("job_id");
    jobs.dedup();
    assert!(jobs.len() == 1 && jobs[0].is_string(), "{jobs:?}");
}

#[test]
fn a_policy_that_cannot_be_read_stops_the_run() {
    let sandbox = Sandbox::new();
    let run = "COASTER_POLICY=p coaster run -j1 -- touch ran";
    sandbox.sh(run).exits(2).says("the policy file p: No such file");
    for (text, words) in [
        ("[limits]\nmax_pilots = many", "p:2"),
        ("[limit]\n", "did you mean `limits`"),
        ("max_pilots = 1", "outside any table"),
        ("[limits]\n\nqueue = 'a'", "p:3: `queue` cannot be limited"),
        ("[defaults]\nmax_pilot = 1", "did you mean `max_pilots`"),
    ] {
        sandbox.write("p", text).sh(run).exits(2).says(words);
    }
    assert_eq!(sandbox.ok("ls"), "p\n");
}

#[test]
fn a_draft_is_a_policy_even_as_windows_would_save_it() {
    let script = r"coaster sites detect --policy | sed '1s/^/\xef\xbb\xbf/; s/$/\r/; s/\[limits/[LIMITS/' >p
        COASTER_POLICY=p coaster sites show --set max_pilots=99 | grep -E '^(scheduler|queue|max_pilots) '";
    let shown = Sandbox::new().on("slurm", script).exits(0).stdout;
    assert_eq!(shown, "max_pilots = 20\nqueue = \"batch\"\nscheduler = \"slurm\"\n");
}
