//! Workers that reach the core through a relay on one of their nodes.

use crate::support::Sandbox;

/// `links` counts the connections of the core of run `r`, and `hosts` names the workers that have a
/// relay, of those whose tasks have noted them.
const HELPERS: &str = r#"
owner() { cat $(ls -v r/access/owner.* | tail -1) | grep -Po "\"$1\":\K\d+"; }
links() { grep -hE "^ *[0-9]+: \w+:$(printf %04X $(owner port)) \w+:\w+ 01" /proc/net/tcp* | wc -l; }
hosts() { for pid in $(ls on); do grep -qsx relay /proc/$pid/task/*/comm && echo $pid; done; }
mkdir on
"#;

const WAITING_TASK: &str = "'touch ~/on/$PPID; await \"[ -e ~/go ]\"; echo {}'";
const FOUR_NODES: &str =
    "--scheduler slurm --set max_nodes=4 --set max_pilots=1 --set cores_per_node=1";
const ALL_RUN: &str = "await '[ $(ls on | wc -l) = 4 ]'";

fn on_slurm(script: &str) -> (Sandbox, String) {
    let sandbox = Sandbox::new();
    let ran = sandbox.on("slurm --set nodes.count=4", &format!("{HELPERS}{script}")).exits(0);
    (sandbox, ran.stdout.replace('\n', " "))
}

#[test]
fn the_core_has_a_link_for_each_relay_and_a_shared_input_crosses_each_once() {
    for (size, links, relays) in [(4, 1, 1), (2, 2, 2), (0, 4, 0)] {
        let (sandbox, said) = on_slurm(&format!(
            "head -c 8M /dev/zero >big
            coaster run --detach --dir r {FOUR_NODES} --set workers_per_relay={size} --set staging=copy \
                --input big --range 1-4 -- {WAITING_TASK} >/dev/null
            {ALL_RUN}; await '[ $(links) = {links} ]'; hosts | wc -l
            echo $(($(grep -Po 'rchar: \\K\\d+' /proc/$(owner pid)/io) >> 23)); touch go; coaster stop r"
        ));
        assert_eq!(said, format!("{relays} {links} "));
        assert_eq!(sandbox.stdout("coaster output r"), "1\n2\n3\n4\n");
    }
}

#[test]
fn workers_bring_their_tasks_and_their_relay_to_the_next_core() {
    let (sandbox, said) = on_slurm(&format!(
        "coaster run --detach --dir r {FOUR_NODES} --set workers_per_relay=4 --range 1-4 -- {WAITING_TASK} >/dev/null
        {ALL_RUN}; core=$(owner pid); kill -9 $core; await \"gone $core\"
        coaster resume r --detach >/dev/null; await 'coaster status r | grep \"4 running\"'
        touch go; coaster stop r; ls on | wc -l"
    ));
    assert_eq!(
        (&*said, sandbox.stdout("coaster results r").matches(r#""attempts":1,"#).count()),
        ("4 ", 4)
    );
}

#[test]
fn a_relay_keeps_no_input_that_is_beyond_its_cache() {
    let run =
        "coaster run --set workers_per_relay=4 --set cache_size=1M --set staging=copy --input {}";
    let task = "'cmp {} ~/{} && stat -c %s ~/tmp/*/relay/*; :' ::: small large small large";
    let (_, said) = on_slurm(&format!(
        "mkdir tmp; head -c 1000 /dev/urandom >small; head -c 2M /dev/urandom >large
        TMPDIR=~/tmp {run} {FOUR_NODES} --set 'setup=export TMPDIR=~/tmp' -- {task} 2>/dev/null | sort -u"
    ));
    assert_eq!(said, "1000 ");
}

#[test]
fn a_relay_whose_disk_takes_nothing_passes_inputs_on_all_the_same() {
    let script = format!(
        "{HELPERS} mkdir tmp; head -c 300K /dev/urandom >big; export TMPDIR=~/tmp
        coaster serve --detach --dir r --scheduler manual --set workers_per_relay=2 --set staging=copy >/dev/null
        coaster worker --access r/access --cores 1 &
        await 'coaster status r | grep \"of 1 slot\"'; cache=$(echo tmp/*/relay); rmdir $cache || exit
        coaster submit --dir r --wait --input big -- cmp big ~/big; code=$?; coaster stop r; wait; exit $code"
    );
    Sandbox::new().ok(&script);
}

/// Returns the attempts of the tasks on the other three workers.
fn harm_the_host(signal: &str) -> Vec<serde_json::Value> {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!(
        "{HELPERS} coaster run --detach --dir r --scheduler manual --set workers_per_relay=4 --range 1-4 -- {WAITING_TASK}
        for n in 1 2 3 4; do coaster worker --access r/access --cores 1 --node $n & done
        {ALL_RUN}; host=$(hosts); rm on/$host; kill -{signal} $host
        await '[ \"$(hosts)\" ]'; touch go; await 'coaster status r | grep \"3 done\"'
        kill -9 $host; coaster cancel r; wait"
    ));
    let rows = crate::support::json_lines(&sandbox.stdout("coaster results r"));
    rows.iter().filter(|row| row["state"] == "done").map(|row| row["attempts"].clone()).collect()
}

#[test]
fn the_workers_of_a_relay_that_dies_find_another_and_keep_their_tasks() {
    assert_eq!(harm_the_host("KILL"), [1, 1, 1]);
}

#[test]
#[ignore = "a soak: it waits out a silence"]
fn soak_the_workers_of_a_relay_that_hangs_find_another_before_the_core_gives_them_up() {
    assert_eq!(harm_the_host("STOP"), [1, 1, 1]);
}
