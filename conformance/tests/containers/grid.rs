//! HTCondor and GRAM, whose nodes do not see the user's files.

use std::path::Path;

use crate::cluster::{Cluster, Kind};
use crate::remote::{COMPARE, INPUTS};
use crate::support::{BINARY, at_once, json_lines};

#[track_caller]
fn refuses(cluster: &Cluster, command: &str, code: i32, words: [&str; 2]) {
    let ran = cluster.sh(&format!("cd $(mktemp -d); {command} -- true"));
    assert!(ran.code == code && words.iter().all(|it| ran.stderr.contains(it)), "{ran:?}");
}

#[test]
#[ignore = "needs Docker"]
fn htcondor_records_each_of_a_thousand_tasks_once_through_two_evictions() {
    let pool = Cluster::start(Kind::Condor, Path::new(BINARY));
    let on_nodes = |script| ["node1", "node2"].map(|node| pool.as_root_on(node, script));
    // Tasks past a gate hold their slots until it opens, so each eviction meets a full pilot.
    pool.sh(&format!(
        "{INPUTS}; (coaster run --scheduler condor --input in/{{}} --output out/{{}} --range 1-1000 -- \
            'until [ -e /tmp/gate$(({{}} / 334)) ]; do sleep 0.2; done; tac in/{{}} >out/{{}}; echo {{}}'
        echo $? >code) >printed 2>said &"
    ));
    for (gate, done) in [("touch /tmp/gate0", 333), ("touch /tmp/gate1", 667)] {
        on_nodes(gate);
        let evicted = pool.sh(&format!(
            r#"until [ $(wc -l <printed) = {done} ] && coaster status | grep '16 running'; do [ -e code ] && exit 1; sleep 0.2; done
            job=$(condor_q -af:j JobStatus | awk '$2 == 2 {{ print $1; exit }}'); condor_vacate_job $job
            while [ "$(condor_q $job -af JobStatus)" ]; do sleep 0.2; done"#
        ));
        assert_eq!(evicted.code, 0, "{evicted:?} {:?}", pool.sh("cat said"));
    }
    on_nodes("touch /tmp/gate2");
    let ran = pool.sh(&format!(
        "until [ -s code ]; do sleep 0.2; done; cat said >&2; cat code; {COMPARE}; sort -n printed | cmp - <(seq 1000)"
    ));
    println!("{}", ran.stderr);
    assert_eq!((ran.code, &*ran.stdout), (0, "0\n"), "{}", ran.stderr);
    assert_eq!(ran.stderr.matches("evicted or stopped").count(), 2, "{}", ran.stderr);
    let rows = json_lines(&pool.sh("coaster results").stdout);
    assert!(rows.len() == 1000 && rows.iter().all(|row| row["state"] == "done"));
    assert!(rows.iter().filter(|row| row["attempts"] != 1).count() >= 8, "no task was cut short");
    assert_eq!(pool.queue(), [""; 0]);

    at_once(
        [
            (
                "'directives=requirements = HasSingularity'",
                ["none has HasSingularity", "`directives`"],
            ),
            ("gpus_per_node=1", ["No machines matched", "`gpus_per_node`"]),
            ("'directives=transfer_input_files = /nosuch'", ["from file /nosuch", "`directives`"]),
        ],
        |(key, words)| {
            refuses(&pool, &format!("coaster run --scheduler condor --set {key}"), 3, words)
        },
    );
    assert_eq!(pool.queue(), [""; 0]);
}

#[test]
#[ignore = "needs Docker"]
fn a_gateway_carries_files_and_says_what_it_refuses() {
    let site = Cluster::start(Kind::Gram, Path::new(BINARY));
    let run =
        "coaster run --scheduler gram --set gateway=head/jobmanager-slurm --set cores_per_node=8";
    let ran = site.sh(&format!(
        "{INPUTS}; {run} --set max_pilots=2 --input in/{{}} --output out/{{}} --range 1-1000 -- 'tac in/{{}} >out/{{}}' || exit
        {COMPARE}; grid-proxy-init -q -valid 0:1 -out short
        openssl req -new -newkey rsa:2048 -nodes -subj /O=Test/CN=alice -keyout key -out request
        openssl x509 -req -in request -signkey key -days -1 >old; cat key >>old; chmod 600 old"
    ));
    assert_eq!(ran.code, 0, "{ran:?}");
    for (proxy, code) in [("short", 3), ("old", 2)] {
        let command = format!("X509_USER_PROXY=~/{proxy} {run}");
        refuses(&site, &command, code, ["expired", "grid-proxy-init"]);
    }
    refuses(&site, &format!("{run} --queue nosuch"), 3, ["invalid partition", "`queue`"]);
    refuses(
        &site,
        &format!("{run} --set gateway=head/nosuch"),
        2,
        ["requested service", "`gateway`"],
    );
    assert_eq!(site.queue(), [""; 0]);
}
