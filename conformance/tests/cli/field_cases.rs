//! What goes wrong on real sites, end to end. The parsers' own tests cover odd ids, states and rows.

use crate::support::{FAMILIES, Sandbox, at_once, fill, peaks};

/// A task that lasts until the scheduler has been polled, `count` times in all.
fn until_polled(command: &str, count: u32) -> String {
    format!("await \"[ \\$(grep -c {command} ../calls) -ge {count} ]\"")
}

mod submitting {
    use super::*;

    #[test]
    fn banners_around_the_id() {
        let banners = "--set 'faults.banner_before=INFO: 128 GB needs a larger node' \
            --set 'faults.banner_after=77 jobs are ahead of you' --set 'faults.banner_stderr=warning 5'";
        for (profile, submit) in FAMILIES {
            let sandbox = Sandbox::new();
            sandbox.run_on(&format!("{profile} {banners}"), "--range 1-99 -- true").exits(0);
            assert_eq!(sandbox.calls(submit).len(), 1, "{profile}");
        }
    }

    #[test]
    fn a_submission_that_fails_yet_exists_is_adopted() {
        at_once(FAMILIES, |(profile, submit)| {
            let sandbox = Sandbox::new();
            let cluster = format!(
                "{profile} --set faults.submit_fails_yet_exists=1 --set delays.queue_wait=3"
            );
            sandbox.run_on(&cluster, "--range 1-99 -- true").exits(0);
            assert_eq!(sandbox.calls(submit).len(), 1, "{profile}");
        });
    }

    #[test]
    fn a_submission_that_fails_in_an_outage_is_repeated() {
        let sandbox = Sandbox::new();
        let script = "lrm-mock outage on; (await 'grep sbatch ../calls'; await 'grep squeue ../calls'; lrm-mock outage off) &
            coaster run --scheduler slurm --set cores_per_node=8 -- true";
        sandbox.on("slurm", script).exits(0);
        assert_eq!(sandbox.calls("sbatch").len(), 2);
    }

    #[test]
    fn a_limit_on_jobs_is_no_failure() {
        for (profile, _) in FAMILIES {
            let sandbox = Sandbox::new();
            let options = format!(
                "--scheduler {profile} --set cores_per_node=1 --set arrays={}",
                profile != "sge"
            );
            sandbox
                .on(&format!("{profile} --set limits.max_jobs=5"), &fill(&options, 5, 50))
                .exits(0);
            assert_eq!(peaks(&sandbox.read("log")).iter().sum::<i32>(), 5, "{profile}");
        }
    }

    #[test]
    fn an_expired_project_stops_the_run_soon_and_leaves_no_pile() {
        let sandbox = Sandbox::new();
        let cluster = "slurm --set 'faults.refuse_all=project p1 has expired'";
        sandbox
            .on(cluster, "coaster run --scheduler slurm --range 1-999 -- true")
            .exits(3)
            .says("project p1 has expired");
        assert!(sandbox.calls("sbatch").len() <= 4);
        assert_eq!(sandbox.ok("ls coaster-runs/001/pilots"), "slurm.node.sh\nslurm.refused.sh\n");
    }

    #[test]
    fn a_directive_can_be_demanded_or_forbidden() {
        let cluster =
            r#"slurm --set 'faults.demand=["--mem"]' --set 'faults.forbid=["--no-requeue"]'"#;
        let run = |options| {
            Sandbox::new().on(cluster, &format!("coaster run --scheduler slurm {options} -- true"))
        };
        run("--set directives=--mem=1G").exits(3).says("--no-requeue is not allowed");
        run("--set directives=--mem=1G --set skip_directives=--no-requeue").exits(0);
    }

    #[test]
    fn a_least_node_count_and_arrays_that_stall() {
        let run =
            "coaster run --scheduler slurm --set max_nodes=2 --set node_granularity=2 -- true";
        Sandbox::new().on("slurm --set limits.min_nodes=2", run).exits(0);
        let options = "--scheduler slurm --set cores_per_node=1 --set arrays=false";
        Sandbox::new()
            .on("slurm --set faults.array_runs_first=10", &fill(options, 16, 20))
            .exits(0);
    }

    #[test]
    fn an_outer_job_reaches_neither_the_scheduler_nor_the_tasks() {
        let sandbox = Sandbox::new();
        let outer = "SLURM_JOB_ID=999 SLURM_CPUS_PER_TASK=64 SBATCH_PARTITION=nosuch SQUEUE_PARTITION=closed PBS_JOBID=9.x pilot=yes";
        let task = format!(
            "'{}; echo $((SLURM_JOB_ID < 999)) $SLURM_CPUS_PER_TASK $PBS_JOBID $pilot'",
            until_polled("squeue", 1)
        );
        let ran = sandbox.on("slurm", &format!("{outer} coaster run --scheduler slurm -- {task}"));
        assert_eq!(ran.exits(0).stdout, "1 1 yes\n");
    }
}

mod polling {
    use super::*;

    #[test]
    fn a_status_call_that_lies_does_not_lose_a_queued_pilot() {
        at_once(FAMILIES, |(profile, submit)| {
            let sandbox = Sandbox::new();
            let cluster = format!("{profile} --set delays.queue_wait=2 --set faults.status_lies=8");
            let options = "--set poll_interval=100ms --set cores_per_node=1";
            sandbox.run_on(&cluster, &format!("{options} -- true")).exits(0);
            assert_eq!(sandbox.calls(submit).len(), 1, "{profile}");
        });
    }

    /// The first `squeue` hangs until `ending` has ended it.
    fn dispatch_goes_on_while_a_client_hangs(ending: &str) {
        let cluster = r#"slurm --set 'faults.hang=["squeue"]' --set faults.hang_calls=1"#;
        let task = format!("'{} # {{}}'", until_polled("squeue", 1));
        let script = format!(
            "coaster run --scheduler slurm --range 1-99 -- {task} &
            await 'coaster status | grep \"99 done\"'; grep -c squeue ../calls; {ending}; wait $!"
        );
        assert_eq!(Sandbox::new().on(cluster, &script).exits(0).stdout, "1\n");
    }

    #[test]
    fn a_client_that_hangs_holds_no_task_up() {
        dispatch_goes_on_while_a_client_hangs("kill $(pgrep -P $! squeue) || exit");
    }

    #[test]
    #[ignore = "a soak: ci/soak runs it"]
    fn soak_a_client_that_hangs_is_ended_by_our_timeout() {
        dispatch_goes_on_while_a_client_hangs(":");
    }

    #[test]
    fn nothing_depends_on_accounting_and_polls_are_few() {
        let sandbox = Sandbox::new();
        let task = format!("'{}; grep -c squeue ../calls # {{}}'", until_polled("squeue", 1));
        let script = format!("printf '#!/bin/sh\\ntouch ~/asked' >../bin/sacct; chmod +x ../bin/sacct
            coaster run -k --scheduler slurm --set arrays=false --set cores_per_node=1 --range 1-16 -- {task} | head -1
            coaster sites show --json | grep poll_interval");
        assert_eq!(sandbox.on("slurm", &script).exits(0).stdout, "1\n    \"poll_interval\": 60,\n");
        assert!(!sandbox.path("asked").exists());
    }

    #[test]
    fn the_c_locale_is_for_scheduler_commands_only() {
        for locale in ["", "C.UTF-8"] {
            let sandbox = Sandbox::new();
            let set = if locale.is_empty() { String::new() } else { format!("LC_ALL={locale}") };
            let ran = sandbox
                .on("slurm", &format!("{set} coaster run --scheduler slurm -- 'echo $LC_ALL'"));
            assert_eq!(ran.exits(0).stdout.trim(), locale);
            assert_eq!(sandbox.calls("squeue")[0]["LC_ALL"], "C");
        }
    }

    #[test]
    fn a_job_that_is_accepted_and_never_starts_is_cancelled_and_explained() {
        for (profile, options, words, setting) in [
            ("slurm", "--set directives=--time=9:00:00", "PartitionTimeLimit", "`pilot_time`"),
            ("pbspro", "--set memory_per_node=900G", "Can Never Run", "`memory_per_node`"),
            (
                "torque",
                "--set 'directives=-l procs=8' --set skip_directives=nodes",
                "PBS Error",
                "`request`",
            ),
            ("sge", "--set 'directives=-o /nosuch/out'", "Eqw", "`directives`"),
        ] {
            let run = format!("{options} --set poll_interval=1s --range 1-20 -- true");
            Sandbox::new().run_on(profile, &run).exits(3).says(words).says(setting);
        }
    }

    #[test]
    fn a_job_that_vanishes_is_reported_and_replaced() {
        let ran = Sandbox::new().run_on("pbspro --set faults.vanish=1", "-- true");
        ran.exits(0).says("left the queue before a worker connected").says("check that the queue");
    }
}

mod starting_workers {
    use coaster_protocol::access::{Access, Owner};

    use super::*;
    use crate::faults::refusal;

    /// A manual run, and a copy of its access folder as a worker on another host would see it.
    fn from_afar(addresses: &str, worker: &str) -> String {
        format!(
            r#"coaster run --scheduler manual -- echo ran 2>/dev/null & core=$!
            await 'coaster status'; cp -r coaster-runs/001/access far
            sed -i 's/"host":"[^"]*"/"host":"login"/; s/"addresses":[^]]*]/"addresses":{addresses}/' far/owner.1
            {worker}"#
        )
    }

    #[test]
    fn all_addresses_are_tried_and_each_failure_is_named() {
        let worker = "coaster worker --access far; wait $core";
        assert_eq!(Sandbox::new().ok(&from_afar(r#"["::1","127.0.0.1"]"#, worker)), "ran\n");
        let sandbox = Sandbox::new();
        sandbox.ok(&from_afar(r#"["127.0.0.2","127.0.0.3"]"#, "coaster cancel"));
        let access = Access(sandbox.path("far"));
        let owner = Owner { port: 0, ..access.owner().unwrap().1 };
        let error = refusal(&owner, &access);
        assert!(
            error.contains("127.0.0.2 port 0: ") && error.contains("127.0.0.3 port 0: "),
            "{error}"
        );
    }

    #[test]
    fn a_pilot_that_dies_shows_its_stderr_and_fails_no_task() {
        at_once(FAMILIES, |(profile, _)| {
            let sandbox = Sandbox::new();
            let run = "--set 'setup=no-module load gcc' --range 1-20 -- true";
            sandbox
                .run_on(profile, run)
                .exits(3)
                .says("no-module: command not found")
                .says("`setup` failed");
            assert_eq!(sandbox.column("state"), ["queued"; 20]);
        });
    }

    #[test]
    fn part_of_a_node_and_a_launcher_that_starts_two_copies() {
        let sandbox = Sandbox::new();
        let site = "--scheduler slurm --set cores_per_node=3 --set max_pilots=1 --set 'launcher=env twice'";
        sandbox
            .write("../bin/twice", "#!/bin/bash\n\"$@\" & \"$@\"; wait")
            .ok("chmod +x ../bin/twice");
        sandbox.on("slurm", &fill(site, 3, 200)).exits(0);
        assert_eq!(peaks(&sandbox.read("log")), [3]);
    }

    #[test]
    fn a_worker_pinned_to_one_core_is_reported() {
        assert!(
            std::thread::available_parallelism().unwrap().get() > 1,
            "this test needs two cores"
        );
        let run = r#"cpu=$(taskset -cp $$ | grep -o '[0-9]*$'); coaster run --scheduler slurm --set "setup=taskset -cp $cpu \$BASHPID" --cores 2 -- true"#;
        Sandbox::new().on("slurm", run).exits(0).says("is pinned to 1 CPU");
    }

    #[test]
    fn a_worker_waits_for_its_access_folder_to_show() {
        let worker = "coaster worker --access late & worker=$!
            await 'grep -q . /proc/$worker/task/$worker/children'; mv far late; wait $core";
        assert_eq!(Sandbox::new().ok(&from_afar(r#"["127.0.0.1"]"#, worker)), "ran\n");
    }

    #[test]
    fn a_path_with_a_space_a_comma_and_quotes() {
        for (profile, _) in FAMILIES {
            let script = format!(
                r#"odd="a b,c'd\"e\$f%j"; mkdir "$odd"; cd "$odd"
                coaster run --scheduler {profile} --set max_nodes=2 --range 1-16 -- 'mkdir -p in; : >in/{{}}
                    until [ $(ls in | wc -l) = 16 ]; do sleep 0.05; done'"#
            );
            Sandbox::new().on(profile, &script).exits(0);
        }
    }

    #[test]
    fn a_line_of_a_path_is_no_directive() {
        for (profile, _) in FAMILIES {
            let dir = r"$'a\n#$ -q x\n#PBS -q x\n#SBATCH -p x\nb'";
            let run = format!("--dir {dir} -- true");
            Sandbox::new().run_on(profile, &run).exits(0);
        }
    }
}
