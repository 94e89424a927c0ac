//! A story for each bug that the simulator has found. `ci/planted-bugs` takes each fix out again.

use coaster_engine::{Ending, Event};
use coaster_protocol::FromWorker;
use simulator::{Batch, Fault, Scenario, observe};

use crate::{HOUR, MINUTE, SECOND, declared, place, run, scenario, with_files};

/// Under `-j 1` the second pilot idles, and one of its nodes leaves before the other. When the last
/// task needs more time than is left, that pilot has run nothing and has half its cores.
#[test]
fn a_pilot_that_lost_a_node_is_not_taken_for_a_short_grant() {
    let settings = "allocation=static max_pilots=2 max_nodes=2 pilot_time=10m";
    let mut story = scenario("slurm nodes.count=4", settings, declared(3, 4 * MINUTE));
    story.max_running = Some(1);
    story.places[0].defects.node_clocks = vec![0, 0, 0, 300];
    assert_eq!(run(&story).tasks.done, 3);
}

/// Each pilot of the first site has 10 s left for it, and the other site is kept for tasks that
/// can run nowhere else.
#[test]
fn a_task_that_a_slow_setup_leaves_no_time_moves_to_a_site_with_longer_pilots() {
    let mut story =
        scenario("slurm", "allocation=static max_pilots=1 pilot_time=5m", Batch::new(1, MINUTE));
    story.places[0].defects.slow_setup = 260 * SECOND;
    story.places.push(place("gpu", "slurm nodes.gpus=1", "gpus_per_node=1 pilot_time=1h"));
    assert_eq!(run(&story).tasks.done, 1);
}

#[test]
fn a_site_with_gpus_takes_a_task_for_whose_inputs_the_plain_site_has_no_room() {
    let mut story = scenario("slurm", "ssh=login", with_files(1, MINUTE, SECOND));
    story.places[0].defects.full_disks = vec![0];
    story.places.push(place("gpu", "slurm nodes.gpus=1", "gpus_per_node=1"));
    assert_eq!(run(&story).tasks.done, 1);
}

#[test]
fn a_drain_takes_back_tasks_whose_inputs_are_still_on_their_way() {
    let mut story = scenario("slurm", "ssh=login", with_files(8, SECOND, HOUR / 4));
    story.faults.push((MINUTE / 2, Fault::Drain(MINUTE)));
    let outcome = run(&story);
    assert_eq!((outcome.tasks.done, outcome.sites[0].pilots.len()), (8, 2));
}

/// The pilot starts with no core in reach, and has a minute left when one comes.
#[test]
fn a_pilot_that_waited_for_its_core_does_not_prove_a_task_too_long() {
    for away in [Fault::Crash(4 * MINUTE), Fault::LinkDown(0, 4 * MINUTE)] {
        let batch = Batch::new(1, 2 * MINUTE);
        let mut story = scenario("slurm delays.queue_wait=30", "ssh=login pilot_time=5m", batch);
        story.faults.push((10 * SECOND, away));
        assert_eq!(run(&story).tasks.done, 1);
    }
}

/// The task ends, and its result is lost with its pilot.
#[test]
fn a_pilot_that_ended_out_of_reach_does_not_prove_a_task_too_long() {
    let mut story = scenario("slurm", "pilot_time=100s", Batch::new(1, MINUTE));
    story.faults.push((MINUTE / 2, Fault::Partition(HOUR)));
    assert_eq!(run(&story).tasks.done, 1);
}

/// By its clock the worker joined in the future, which would make the pilot new to its very end.
#[test]
fn a_successor_whose_clock_is_behind_starts_no_task_that_its_pilot_has_no_time_for() {
    let settings = "pilot_time=10m max_pilots=1 max_nodes=1 cores_per_node=1";
    let mut story = scenario("slurm", settings, declared(3, 4 * MINUTE));
    story.core_clocks = vec![0, -3600];
    story.faults.push((MINUTE, Fault::Crash(SECOND)));
    assert_eq!(run(&story).sites[0].tasks_started, 3);
}

/// The first node has turned every task away, and so is the first of the idle workers.
#[test]
fn a_node_with_a_full_disk_does_not_speak_for_the_other_idle_nodes() {
    let batch = Batch { duration: SECOND / 100..=SECOND, ..with_files(40, SECOND, SECOND / 500) };
    let mut story = scenario(
        "slurm nodes.count=4",
        "ssh=login cores_per_node=1 max_pilots=1 max_nodes=4",
        batch,
    );
    story.places[0].defects.full_disks = vec![0];
    story.places[0].defects.node_clocks = vec![0, 1, 1, 1];
    for seed in 0..10 {
        story.seed = seed;
        assert_eq!(run(&story).ending, Ending::Complete);
    }
}

/// One worker keeps a core for the wide task, while the other holds short ones ahead. Those that
/// come before the wide one should move to that core, and the later ones stay where they are.
#[test]
fn tasks_are_not_recalled_again_and_again_for_room_that_is_kept() {
    let settings = "cores_per_node=2 max_pilots=1 max_nodes=2";
    let mut story = scenario("slurm", settings, Batch::new(1, MINUTE));
    let short = Batch { duration: SECOND / 20..=SECOND / 5, ..Batch::new(50, SECOND) };
    story.batches.extend([short.clone(), Batch::new(1, SECOND), short]);
    story.batches[2].requirements.cores = Some(2);
    for seed in 0..10 {
        story.seed = seed;
        let recalls = recalls_in(&story);
        assert!(recalls < 10, "{recalls} recalls");
    }
}

/// The second site's node is too small for the wide task, so it holds later ones ahead. The last
/// may be recalled, since room is kept only while a later task waits for it.
#[test]
fn later_tasks_are_not_recalled_to_a_core_that_is_kept_for_a_wide_one() {
    let one_node = "allocation=static max_pilots=1 max_nodes=1";
    let mut story =
        scenario("slurm", &format!("{one_node} cores_per_node=2"), Batch::new(1, MINUTE));
    let settings = format!("{one_node} cores_per_node=1");
    story.places.push(place("small", "slurm delays.queue_wait=10", &settings));
    story.batches.extend([Batch::new(1, SECOND), Batch::new(50, SECOND / 10)]);
    story.batches[1].requirements.cores = Some(2);
    let recalls = recalls_in(&story);
    assert!(recalls < 10, "{recalls} recalls");
}

fn recalls_in(story: &Scenario) -> u32 {
    let mut recalls = 0;
    let mut count = |event: &Event| {
        recalls += u32::from(matches!(event, Event::Received(_, FromWorker::Returned(_))));
    };
    observe(story, &mut count).unwrap();
    recalls
}

/// A job that it forgot would take the next core beyond `max_pilots`, which the simulator checks.
#[test]
fn a_job_that_a_dead_cores_call_brings_late_is_found_by_a_core_that_is_closing() {
    let mut story = scenario(
        "slurm delays.submit=2s delays.queue_wait=1m",
        "max_pilots=1",
        Batch::new(1, MINUTE),
    );
    story.faults.push((SECOND / 5, Fault::Crash(SECOND / 100)));
    story.faults.push((SECOND / 2, Fault::Drain(SECOND)));
    run(&story);
}
