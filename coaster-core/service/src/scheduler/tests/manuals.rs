//! The parsers for LSF and Cobalt, on replies in the form that their manuals give.

use super::*;

#[test]
fn lsf_listings() {
    let bjobs = "7|1|RUN|-|a[1]\n7|2|PEND|New job is waiting for scheduling;|a[2]\n8|0|UNKWN|-|odd|name\n\
                 9|0|ZOMBI|-|c\n10|0|PROV|-|d\n11|0|EXIT|-|e\n0|0|RUN|-|all\n";
    assert_eq!(
        poll("lsf", &[], |_| reply(0, bjobs, "")).unwrap(),
        [
            "7/1 a running",
            "7/2 a waiting",
            "8 odd|name running",
            "9 c ending",
            "10 d waiting",
            "11 e ended"
        ]
    );
    for code in [0, 255] {
        let empty = |_: &str| reply(code, "", "No unfinished job found\n");
        assert_eq!(poll("lsf", &["7"], empty), Ok(Vec::new()));
    }
}

#[test]
fn lsf_refusals() {
    for (words, kind) in [
        ("Pending job threshold reached. Retrying in 60 seconds...", RefusalKind::Limit),
        ("LSF is down. Please wait ...", RefusalKind::Outage),
        ("short: Queue has been closed. Job not submitted.", RefusalKind::Closed),
        (
            "RUNLIMIT: Cannot exceed queue's hard limit(s). Job not submitted.",
            RefusalKind::Permanent,
        ),
    ] {
        assert_eq!(submission("lsf", &reply(255, "", words)), Err(kind), "{words}");
    }
}

#[test]
fn an_lsf_queues_default_limits_are_not_its_most() {
    let bqueues = "\nQUEUE: normal\n  -- For all.  This is the default queue.\n\n 30  20  Open:Active  -\n\n\
                   DEFAULT LIMITS:\n RUNLIMIT\n 30.0 min\n\n MEMLIMIT\n 1 G\n\n\
                   MAXIMUM LIMITS:\n RUNLIMIT\n 720.0 min of hostA\n\n TASKLIMIT\n 2 4 64\n\n\
                   FILELIMIT MEMLIMIT\n 20000 K 8 G\n\nHOSTS:  all\n";
    let answer =
        |command: &str| reply(0, if command.contains("bqueues") { bqueues } else { "" }, "");
    let site = site("scheduler=lsf");
    let queues = answered(|replies| named(&site.scheduler).unwrap().queues(&site, replies), answer);
    let [Queue { is_default: true, is_open: true, facts, .. }] = &queues.unwrap()[..] else {
        panic!()
    };
    assert_eq!(facts.limits.time.most, Some(Duration::from_hours(12)));
    assert_eq!((facts.limits.cores.least, facts.limits.cores.most), (Some(2), Some(64)));
    assert_eq!(facts.limits.memory_per_node, Some(8 << 30));
}

#[test]
fn cobalt_listings() {
    let qstat = "JobID  State     JobName\n========================\n\
                 7      running   a\n8      starting  b\n9      killing   c\n10     dep_fail  d\n";
    let rows = poll("cobalt", &[], |_| reply(0, qstat, "")).unwrap();
    assert_eq!(rows[..3], ["7 a running", "8 b waiting", "9 c ending"]);
    assert!(rows[3].starts_with("10 d stuck"), "{rows:?}");
}
