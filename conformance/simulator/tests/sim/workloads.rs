//! Stories of stages, priorities, wide tasks, MPI and shared GPUs.

use std::time::Duration;

use coaster_engine::units::Gpus;
use simulator::{After, Batch, Fault, Outcome, Scenario};

use crate::{HOUR, MINUTE, SECOND, declared, run, scenario};

const ONE_NODE: (&str, &str) = ("slurm nodes.cores=16", "max_pilots=1 pilot_time=2h");

fn of((cluster, settings): (&str, &str), batches: impl IntoIterator<Item = Batch>) -> Scenario {
    Scenario {
        batches: batches.into_iter().collect(),
        ..scenario(cluster, settings, declared(0, SECOND))
    }
}

fn with_cores(cores: u32, mut batch: Batch) -> Batch {
    batch.requirements.cores = Some(cores);
    batch
}

fn on_nodes(nodes: u32, mut batch: Batch) -> Batch {
    batch.requirements.nodes = Some(nodes);
    batch
}

fn after(earlier: usize, batch: Batch) -> Batch {
    Batch { after: Some(After { batch: earlier, is_paired: false, must_succeed: true }), ..batch }
}

/// When the batch's first task started, from the first of all.
fn first_start(outcome: &Outcome, batch: usize) -> Duration {
    let firsts =
        Vec::from_iter(outcome.starts.iter().map(|times| *times.as_ref().unwrap().start()));
    firsts[batch] - *firsts.iter().min().unwrap()
}

#[test]
fn a_mix_of_wide_and_narrow_tasks_that_declare_their_times_keeps_the_cores_busy() {
    for (seed, place) in
        [ONE_NODE, ("slurm nodes.cores=16", "max_pilots=1 max_nodes=4 pilot_time=2h")]
            .into_iter()
            .cycle()
            .take(6)
            .enumerate()
    {
        // As users do, they declare more than most take.
        let kinds =
            [(16, 12, 60), (12, 20, 24), (8, 20, 40), (4, 60, 30), (1, 1500, 10), (1, 3000, 2)];
        let batches = kinds.map(|(cores, count, seconds)| Batch {
            duration: seconds * SECOND * 3 / 4..=seconds * SECOND,
            ..with_cores(cores, declared(count, seconds * SECOND))
        });
        let outcome = run(&Scenario { seed: seed as u64, is_shuffled: true, ..of(place, batches) });
        println!("{}: {:.1}% busy", place.1, 100.0 * outcome.fill);
        assert!(outcome.fill >= 0.9, "{outcome:?}");
    }
}

#[test]
fn cores_that_are_held_for_a_wide_task_are_lent_only_to_those_that_end_first() {
    let behind = |narrow: Batch| {
        let wide = [with_cores(4, declared(1, 24 * SECOND)), with_cores(16, declared(1, SECOND))];
        let outcome = run(&of(ONE_NODE, wide.into_iter().chain([narrow])));
        (first_start(&outcome, 1).as_secs(), first_start(&outcome, 2).as_secs())
    };
    assert_eq!(behind(declared(400, SECOND)), (24, 0));
    assert_eq!(behind(declared(200, 30 * SECOND)), (24, 25));
    assert_eq!(behind(Batch::new(200, SECOND)), (24, 25));
}

#[test]
fn cores_that_a_waiting_wide_task_will_not_need_are_not_held() {
    let outcome =
        run(&of(ONE_NODE, [with_cores(12, Batch::new(3, MINUTE)), Batch::new(200, 7 * SECOND)]));
    let wide = outcome.starts[0].clone().unwrap();
    assert_eq!(
        ((*wide.end() - *wide.start()).as_secs(), first_start(&outcome, 1).as_secs()),
        (120, 0)
    );
}

#[test]
fn small_tasks_that_outrun_their_time_do_not_starve_a_wide_one() {
    let liars = Batch { duration: SECOND..=20 * SECOND, ..declared(3000, SECOND) };
    for wide in [with_cores(16, declared(1, SECOND)), on_nodes(1, declared(1, SECOND))] {
        let outcome = run(&of(ONE_NODE, [Batch::new(1, MINUTE), wide, liars.clone()]));
        assert!(first_start(&outcome, 1) < MINUTE + 21 * SECOND, "{outcome:?}");
    }
}

#[test]
fn a_higher_priority_goes_first_however_late_it_comes() {
    let mut urgent = Batch::new(5000, SECOND / 100);
    urgent.requirements.priority = Some(1);
    let outcome = run(&of(ONE_NODE, [Batch::new(100, SECOND), urgent]));
    let [plain, urgent] = [0, 1].map(|batch| outcome.starts[batch].clone().unwrap());
    assert!(*plain.start() + SECOND / 50 >= *urgent.end(), "{outcome:?}");
}

/// The simulator checks the order of each start.
#[test]
fn a_low_priority_does_not_slip_in_while_a_higher_one_is_read_from_the_store() {
    let brief = |count| Batch { duration: SECOND / 1000..=SECOND / 200, ..declared(count, SECOND) };
    let causes = Batch { duration: SECOND / 20..=SECOND, ..declared(20, 2 * SECOND) };
    let each = After { batch: 0, is_paired: true, must_succeed: true };
    let mut urgent = Batch { after: Some(each), ..brief(20) };
    urgent.requirements.priority = Some(1);
    let outcome = run(&of(
        ("slurm nodes.count=4", "max_pilots=1 max_nodes=4"),
        [causes, urgent, brief(10_000)],
    ));
    let [urgent, plain] = [1, 2].map(|batch| outcome.starts[batch].clone().unwrap());
    assert!(plain.contains(urgent.start()) && plain.contains(urgent.end()), "{outcome:?}");
}

#[test]
fn pilots_stay_for_a_wide_stage_that_is_near_and_leave_if_it_is_far_off() {
    let around = |middle: Duration| {
        let stages =
            [declared(32, MINUTE), after(0, declared(1, middle)), after(1, declared(32, MINUTE))];
        let site = run(&of(("slurm nodes.count=4", "max_pilots=4"), stages)).sites.remove(0);
        (site.pilots.len(), site.node_seconds as u32 / 60)
    };
    assert_eq!(around(100 * SECOND), (4, 14));
    assert_eq!(around(30 * MINUTE), (7, 41));
}

#[test]
fn pilots_grow_for_an_mpi_task_which_small_ones_do_not_starve() {
    let mut ranks = declared(1, MINUTE);
    ranks.requirements.ranks = Some(20);
    let narrow = || Batch { duration: SECOND..=MINUTE, ..Batch::new(600, SECOND) };
    for mpi in [on_nodes(3, declared(1, MINUTE)), ranks] {
        let outcome = run(&of(
            ("slurm nodes.count=8", "max_pilots=1"),
            [Batch { count: 30, ..narrow() }, mpi, narrow()],
        ));
        assert_eq!((&outcome.sites[0].pilots[..], outcome.tasks.done), (&[(3, HOUR)][..], 631));
        assert!(first_start(&outcome, 1) < 2 * MINUTE, "{outcome:?}");
    }
}

#[test]
fn an_mpi_task_outlives_its_core_and_runs_again_if_it_loses_a_node() {
    for seed in 0..8 {
        let mut crash = Scenario {
            seed,
            ..of(
                ("slurm nodes.count=4", "max_pilots=1"),
                [on_nodes(2, Batch::new(1, 10 * MINUTE)), Batch::new(9, SECOND)],
            )
        };
        let mut loss = crash.clone();
        crash.faults.push((MINUTE, Fault::Crash(SECOND)));
        let outcome = run(&crash);
        assert_eq!(
            (outcome.sites[0].tasks_started, first_start(&outcome, 1) >= 10 * MINUTE),
            (10, true),
            "{seed} {outcome:?}"
        );
        loss.places[0].profile.nodes.count = 3;
        loss.places[0].defects.node_losses.push(MINUTE);
        let outcome = run(&loss);
        assert!(outcome.tasks.done == 10 && outcome.duration < 13 * MINUTE, "{outcome:?}");
    }
}

#[test]
fn fractions_fill_each_gpu_and_a_whole_one_gets_its_turn() {
    let wanting = |gpus, mut batch: Batch| {
        batch.requirements.gpus = Some(gpus);
        batch
    };
    let (place, third) =
        (("slurm nodes.gpus=2", "gpus_per_node=2 max_pilots=1"), Gpus::Part { thousandths: 333 });
    assert_eq!(
        run(&of(place, [wanting(third, Batch::new(12, MINUTE))])).duration.as_secs() / 60,
        2
    );
    let uneven =
        |count| wanting(third, Batch { duration: SECOND..=MINUTE, ..Batch::new(count, SECOND) });
    let outcome =
        run(&of(place, [uneven(6), wanting(Gpus::Whole(1), Batch::new(1, SECOND)), uneven(200)]));
    assert!(first_start(&outcome, 1) <= MINUTE, "{outcome:?}");
}

fn brief_tasks_of_three_widths() -> [Batch; 3] {
    [1, 2, 4].map(|cores| with_cores(cores, Batch::new(4000, SECOND / 1000)))
}

#[test]
fn brief_tasks_of_mixed_widths_do_not_each_wait_for_a_round_trip() {
    let mut scenario =
        Scenario { is_shuffled: true, ..of(ONE_NODE, brief_tasks_of_three_widths()) };
    scenario.places[0].latency = SECOND / 100;
    let outcome = run(&scenario);
    let starts = outcome.starts[0].clone().unwrap();
    // They are 1.75 s of work, and 37 s with a round trip after each.
    assert!(*starts.end() - *starts.start() < 3 * SECOND, "{outcome:?}");
}

#[test]
fn long_tasks_among_brief_ones_of_mixed_widths_leave_no_other_node_idle() {
    let [narrow, ..] = brief_tasks_of_three_widths();
    let long = Batch::new(3, 4 * SECOND);
    let batches = [narrow, with_cores(16, Batch::new(400, SECOND / 1000)), long];
    let places = ("slurm nodes.cores=16", "max_pilots=3 pilot_time=2h");
    for seed in 0..10 {
        let outcome = run(&Scenario { seed, is_shuffled: true, ..of(places, batches.clone()) });
        assert_eq!(outcome.tasks.done, 4403);
    }
}
