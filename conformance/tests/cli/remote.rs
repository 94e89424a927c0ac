//! Remote sites, through the mocks' own ssh. The container tests use a real one.

use crate::support::{Sandbox, assert_hellos};

/// Counts logins, notes its process and what it sends, and refuses while `locked` exists.
const SSH: &str = r#"#!/bin/bash
echo "$*" | grep -o BatchMode=yes >>~/logins || echo attended >>~/logins
# As under `LogLevel QUIET`, which an option overrides.
if [ -e ~/quiet ] && [[ $* != *LogLevel=* ]]; then exec 2>/dev/null; fi
if [ -e ~/locked ]; then echo 'alice@head: Permission denied (publickey).' >&2; exit 255; fi
if [ -e ~/offline ]; then echo 'ssh: connect to host head port 22: Network is unreachable' >&2; exit 255; fi
echo $$ >~/ssh.pid; printf 'Welcome! 42 %s' "$(head -c 9000 /dev/zero | tr '\0' x)"
exec ssh "$@" < <(exec tee -a ~/sent)
"#;

const CUT: &str = "kill -9 $(cat ssh.pid)";

fn laptop(keys: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let site =
        format!("[site.far]\nssh = 'head'\nssh_command = 'my-ssh'\nworkdir = '~/far away'\n{keys}");
    sandbox
        .write("sites.toml", site)
        .write("../bin/my-ssh", SSH)
        .write(".bash_profile", "echo noise; export FROM_LOGIN=yes");
    sandbox.ok("chmod +x ../bin/my-ssh");
    sandbox
}

/// With the program installed there, so that no test but the first copies it.
fn installed(keys: &str) -> Sandbox {
    let sandbox = laptop(&format!("remote_command = '~/coaster'\n{keys}"));
    sandbox.ok("ln -s $(which coaster) coaster");
    sandbox
}

#[test]
fn one_login_copies_the_program_once_and_leaves_nothing_else() {
    let sandbox = laptop("");
    let run = "SECRET=mine coaster run --range 1-2 -- 'echo $PWD $FROM_LOGIN $SECRET # {}' | uniq; wc -c <sent; rm sent";
    let ran =
        sandbox.on("slurm", &format!("{run}; {run}; ls 'far away/.coaster' | cut -c1-4")).exits(0);
    let [place, first, _, second, left] = ran.stdout.lines().collect::<Vec<_>>()[..] else {
        panic!("{ran:?}")
    };
    assert_eq!((place, left), (&*format!("{} yes", sandbox.path("far away").display()), "bin-"));
    assert!(
        first.parse::<u64>().unwrap() > 1 << 20 && second.parse::<u64>().unwrap() < 20_000,
        "{ran:?}"
    );
    assert_eq!(sandbox.read("logins"), "attended\nattended\n");
}

#[test]
fn a_run_ends_only_after_its_relay_has_cleared_up() {
    // So many files take a while to remove, as a few do on a shared file system.
    let script = "mkdir tmp; echo 'export TMPDIR=~/tmp' >>.bash_profile
        coaster run -- 'for folder in .coaster/*/ ~/tmp/*/; do (cd $folder && seq 5000 | xargs touch) || exit; done' &&
        find far*/.coaster tmp -mindepth 1 -maxdepth 1";
    assert_eq!(installed("").on("slurm", script).exits(0).stdout, "");
}

#[test]
fn a_shared_input_crosses_the_link_once_and_reaches_each_node_once() {
    let sandbox = installed("");
    let script = "head -c 100M /dev/urandom >big; chmod a-w big
        coaster run --input big --range 1-1000 -- 'echo $LRM_MOCK_NODE $(stat -c \"%s %i\" big) # {}' | sort -u | cut -d' ' -f1,2; wc -c <sent";
    let ran = sandbox.on("slurm", script).exits(0);
    let (nodes, sent) = ran.stdout.trim().rsplit_once('\n').unwrap();
    assert_eq!(nodes, "node1 104857600\nnode2 104857600");
    assert!((100 << 20..101 << 20).contains(&sent.parse::<u64>().unwrap()), "{sent}");
}

#[test]
fn a_small_task_passes_a_large_input_on_a_slow_line() {
    let sandbox = installed("");
    let tasks = "{\"command\": \"true\", \"inputs\": \"big\"}\n{\"command\": \"cat small\", \"inputs\": \"small\"}";
    let script = "truncate -s 1G big; echo through >small
        coaster run --set 'ssh_command=lrm-mock link --rate 200000 -- my-ssh' t.jsonl >out & await 'grep through out'; coaster cancel; wait $!";
    sandbox.write("t.jsonl", tasks).on("slurm", script).exits(130);
}

#[test]
fn a_cut_link_is_mended_and_no_task_runs_twice() {
    let sandbox = installed("");
    let script = format!(
        "coaster run --output out/{{}} --range 1-300 -- 'echo {{}} >>~/ran; seq {{}}000 >out/{{}}; echo hello {{}}' & core=$!
        await '[ $(wc -l <ran) -gt 50 ]'; touch offline; {CUT}; await 'coaster status | grep unreachable'; rm offline
        await '[ $(wc -l <ran) -gt 200 ]'
        # The next login lands on another login node than the relay's.
        sed -i 's/\"host\":\"[^\"]*\"/\"host\":\"login2\"/; s/\"addresses\":[^]]*]/\"addresses\":[\"127.0.0.2\"]/' far*/.coaster/*/access/owner.1; {CUT}
        wait $core && sort ran | uniq -d && for n in $(seq 300); do seq ${{n}}000 | cmp - out/$n || exit; done"
    );
    assert_hellos(&sandbox.on("slurm", &script).exits(0).says("connected again").stdout, 300);
    assert_eq!(sandbox.column("attempts"), [1; 300]);
}

#[test]
fn a_refused_login_is_not_repeated_until_the_user_logs_in() {
    let sandbox = installed("");
    let script = format!(
        "coaster run -- 'touch ~/up; until [ -e ~/go ]; do sleep 0.02; done; echo once' & core=$!
        await '[ -e up ]'; touch locked quiet; {CUT}; await 'coaster status | grep \"coaster login coaster-runs/001 --site far\"'
        rm quiet; touch go; coaster login --site far && exit 7; rm locked; coaster login --site far; wait $core"
    );
    assert_eq!(
        sandbox
            .on("slurm", &script)
            .exits(0)
            .says("the login failed: alice@head: Permission denied")
            .stdout,
        "once\n"
    );
    assert_eq!(sandbox.read("logins"), "attended\nBatchMode=yes\nattended\nattended\n");
}

#[test]
fn an_abandoned_relay_cancels_its_pilots_and_exits() {
    let script = "coaster run --range 1-99 -- 'touch ~/up; sleep 300 # {}' & await '[ -e up ]'; kill -9 $!
        relay=$(grep -oP '\"pid\":\\K\\d+' far*/.coaster/*/access/owner.1); await \"gone $relay\"; squeue -h";
    assert_eq!(installed("orphan_timeout = '1s'").on("slurm", script).exits(0).stdout, "");
}

#[test]
fn ctrl_c_reaches_the_remote_queue() {
    let script = "set -m; coaster run --range 1-99 -- 'touch ~/up; sleep 300 # {}' & await '[ -e up ]'; kill -INT -$!; wait $!";
    installed("").on("slurm", script).exits(130);
}

#[test]
fn each_failure_names_its_cause_and_other_sites_carry_on() {
    for (before, options, words) in [
        ("", "--set ssh=nowhere", "cannot log in to nowhere: ssh: Could not resolve hostname"),
        ("touch locked", "", "Permission denied"),
        ("", "--set ssh_command=no-such-ssh", "no-such-ssh: not found"),
        ("", "--set remote_command=coaster-absent", "coaster does not run on head"),
        ("", "--set workdir=/dev/null/x", "cannot copy coaster to head: mkdir"),
        (
            "ln -s $(which coaster) there",
            "--set remote_command=./there --scheduler torque",
            "`qsub` is not on PATH",
        ),
    ] {
        laptop("")
            .on("slurm", &format!("{before}\ncoaster run {options} -- true"))
            .exits(2)
            .says(words);
    }
    // A limit on the size of files stands in for a full disk.
    let full = laptop("");
    full.write(
        "../bin/small-ssh",
        "#!/bin/bash\nulimit -f 100; trap '' XFSZ; exec bash -c \"${@: -1}\"",
    )
    .ok("chmod +x ../bin/small-ssh");
    full.sh("coaster run --set ssh_command=small-ssh -- true")
        .exits(2)
        .says("File too large")
        .says("quota");
    assert_eq!(full.ok("find far* -type f"), "");
    laptop("[site.near]\nscheduler = 'local'")
        .on("slurm", "touch locked; coaster run -- true")
        .exits(0)
        .says("Permission denied");
}

#[test]
fn a_dry_run_shows_the_remote_scripts() {
    let sandbox = installed("");
    let ran = sandbox
        .on("slurm", "coaster run --dry-run --cores 8 -- true; ls -A far*/.coaster")
        .exits(0);
    assert!(
        ran.stdout.contains("#SBATCH --ntasks-per-node=8")
            && ran.stdout.ends_with("\"${coaster_options[@]}\"\n"),
        "{}",
        ran.stdout
    );
    assert!(sandbox.calls("sbatch").is_empty());
}

#[test]
fn a_host_with_no_scheduler_says_so_and_takes_no_queue() {
    let sandbox = installed("");
    sandbox.write("../bin/my-ssh", "#!/bin/bash\nexec bash -c \"${@: -1}\"");
    sandbox.sh("coaster run -- true").exits(0).says("no scheduler was found there");
    sandbox.sh("coaster run --queue long -- true").exits(2).says("`queue` means nothing");
}

#[test]
fn a_configuration_for_interactive_logins_is_overridden() {
    let sandbox = installed("");
    let config = "RemoteCommand tmux attach\nRequestTTY force\nSessionType none\nStdinNull yes\nForkAfterAuthentication yes";
    // The real ssh only says what it would do, and connects to nothing.
    let ssh = "#!/bin/bash\n/usr/bin/ssh -G -F ~/config \"$@\" >~/settings && exec ssh \"$@\"";
    sandbox.write("config", config).write("../bin/my-ssh", ssh);
    assert_eq!(sandbox.on("slurm", "coaster run -- echo ran").exits(0).stdout, "ran\n");
    let settings = sandbox.read("settings");
    for line in
        ["requesttty false", "sessiontype default", "stdinnull no", "forkafterauthentication no"]
    {
        assert!(settings.contains(line), "{settings}");
    }
}

#[test]
fn a_login_that_hangs_on_a_terminal_delays_no_other_site() {
    for hang in ["exec sleep 300", "read </dev/tty"] {
        let sandbox = installed("[site.near]\nscheduler = 'local'");
        sandbox.write("../bin/my-ssh", format!("#!/bin/bash\n{hang}"));
        let script = "mkfifo keys; script -qec 'timeout --foreground 30 coaster run -- touch ran' /dev/null <>keys; [ -e ran ]";
        sandbox.sh(script).exits(0);
    }
}

#[test]
fn logins_prompt_in_turn_and_one_that_hangs_is_passed_over() {
    let site = |name| {
        format!(
            "[site.{name}]\nssh = '{name}'\nssh_command = 'my-ssh'\nremote_command = 'coaster'\nscheduler = 'local'\n"
        )
    };
    let ssh = r#"#!/bin/bash
        host=${@: -2:1}; [ $host = hung ] && exec sleep 300
        { echo asks >>~/turns; read; echo answered >>~/turns; } </dev/tty; exec bash -c "${@: -1}""#;
    let sandbox = laptop("");
    sandbox
        .write("sites.toml", ["hung", "one", "two"].map(site).concat())
        .write("../bin/my-ssh", ssh);
    sandbox.write(
        "t.jsonl",
        ["one", "two"]
            .map(|name| format!("{{\"command\": \"true\", \"sites\": [\"{name}\"]}}\n"))
            .concat(),
    );
    sandbox.ok("mkfifo keys; exec 9<>keys; (for n in 1 3; do await \"[ \\$(wc -l <turns) -ge $n ]\"; echo >&9; done) &
        script -qec 'timeout --foreground 40 coaster run t.jsonl' /dev/null <&9; code=$?; kill $! 2>/dev/null; exit $code");
    assert_eq!(sandbox.read("turns"), "asks\nanswered\nasks\nanswered\n");
}

#[test]
fn a_relay_on_another_login_node_is_kept_whatever_its_clock_says() {
    let script = format!(
        r#"coaster run -- 'touch ~/up; until [ -e ~/go ]; do sleep 0.02; done' 2>said & await '[ -e up ]'; cd far*/.coaster/*/access
        sed -i 's/"host":"[^"]*"/"host":"login2"/; s/"addresses":[^]]*]/"addresses":["127.0.0.2"]/' owner.1; touch -d '1 hour ago' owner.1
        cd; {CUT}; await 'grep "connected again" said'; ls far*/.coaster/*/access; touch go; wait $!"#
    );
    assert_eq!(installed("").on("slurm", &script).exits(0).stdout, "key\nowner.1\n");
}

#[test]
fn stop_outwaits_a_core_that_is_slow_to_close() {
    let script =
        "coaster serve --dir s --detach --set 'ssh_command=lrm-mock link --round-trip 800 -- ssh'
        coaster stop s";
    installed("").on("slurm", script).exits(0).says("stopped s");
}

#[test]
fn a_relay_on_a_node_fetches_through_the_one_on_the_login_node() {
    let sandbox =
        installed("max_nodes = 3\nmax_pilots = 1\ncores_per_node = 1\nworkers_per_relay = 3");
    let task = "touch ~/at.{}; until [ $(ls ~/at.* | wc -l) = 3 ]; do sleep 0.05; done
        wc -c <big; grep -shx relay /proc/$PPID/task/*/comm | uniq";
    let script = format!(
        "head -c 1M /dev/urandom >big; coaster run --input big --range 1-3 -- '{task}' | sort; echo $(($(wc -c <sent) >> 20))"
    );
    assert_eq!(
        sandbox.on("slurm --set nodes.count=3", &script).exits(0).stdout,
        "1048576\n1048576\n1048576\nrelay\n1\n"
    );
}
