//! Stories of which pilots are ordered, and of when a site stops.

use coaster_engine::Ending;
use simulator::Batch;

use crate::{HOUR, MINUTE, SECOND, declared, place, run, scenario};

#[test]
#[ignore = "a soak: ci/soak runs it"]
fn soak_a_whole_blue_gene_stays_busy() {
    let settings = "allocation=static max_pilots=40 max_nodes=1024 node_granularity=64";
    let outcome = run(&scenario("bgp nodes.count=40960", settings, Batch::new(1_000_000, MINUTE)));
    println!("163,840 cores were {:.2}% busy", 100.0 * outcome.fill);
    assert_eq!((outcome.tasks.done, outcome.sites[0].submissions.len()), (1_000_000, 1));
    assert!(outcome.fill >= 0.99);
}

#[test]
fn hour_long_tasks_fill_day_long_pilots() {
    let ranger = "ranger queue.development.max_time=24h delays.queue_wait=600";
    let outcome = run(&scenario(ranger, "pilot_time=24h max_pilots=2", Batch::new(1600, HOUR)));
    println!("{:.2}% busy", 100.0 * outcome.fill);
    assert_eq!((outcome.tasks.done, outcome.sites[0].tasks_started), (1600, 1600));
    assert!(outcome.fill >= 0.99);
}

#[test]
fn a_task_longer_than_any_pilot_fails_with_the_cure() {
    let outcome = run(&scenario("ranger", "pilot_time=1h", Batch::new(1, 2 * HOUR)));
    let errors: Vec<_> = outcome.errors.keys().collect();
    assert!(matches!(&errors[..], [only] if only.contains("raise pilot_time")), "{errors:?}");
    assert_eq!(outcome.sites[0].pilots.len(), 1);
}

#[test]
fn neither_a_broken_site_nor_a_slow_one_holds_a_task_back() {
    let mut three = scenario("slurm", "", Batch::new(100, SECOND));
    three.places[0].defects.refuses_all = true;
    three
        .places
        .extend([place("slow", "slurm delays.queue_wait=10h", ""), place("good", "slurm", "")]);
    let outcome = run(&three);
    assert!(outcome.sites.iter().all(|site| site.submissions[0] < SECOND / 10));
    assert_eq!((outcome.sites[2].tasks_started, outcome.duration < 8 * SECOND), (100, true));
}

#[test]
fn the_whole_demand_is_ordered_at_once_in_whole_steps() {
    let outcome = run(&scenario(
        "slurm nodes.count=64",
        "max_nodes=8 node_granularity=4",
        Batch::new(8 * 19, HOUR / 2),
    ));
    let nodes: Vec<u32> = outcome.sites[0].pilots.iter().map(|pilot| pilot.0).collect();
    assert_eq!((nodes, outcome.sites[0].submissions.last() < Some(&SECOND)), (vec![8, 8, 4], true));
}

#[test]
fn workers_that_are_just_joining_cause_no_further_order() {
    let outcome =
        run(&scenario("orthros", "cores_per_node=1 max_pilots=320", Batch::new(256, MINUTE)));
    assert_eq!((outcome.sites[0].submissions.len(), outcome.sites[0].pilots.len()), (1, 256));
}

#[test]
fn declared_times_shorten_the_request() {
    let outcome = run(&scenario("slurm", "pilot_time=2h", declared(16, 4 * MINUTE)));
    assert_eq!(outcome.sites[0].pilots, [(1, 7 * MINUTE); 2]);
}

#[test]
fn a_successor_is_ordered_before_a_pilot_expires() {
    let outcome =
        run(&scenario("slurm delays.queue_wait=20m", "max_tasks=8", declared(8 * 170, MINUTE)));
    assert!(outcome.duration < (20 + 170 + 5) * MINUTE, "{outcome:?}");
}

#[test]
fn a_small_queue_gets_the_pilots_that_it_can_hold_and_one_more() {
    for (settings, pilots) in [("", 3), ("cores_per_node=2", 9), ("max_pilots=20", 20)] {
        let outcome = run(&scenario("slurm nodes.count=2", settings, Batch::new(500, SECOND)));
        assert_eq!(outcome.sites[0].pilots.len(), pilots, "{settings}");
    }
}

#[test]
fn a_queue_that_is_larger_than_its_listing_is_filled() {
    let mut story = scenario("slurm nodes.count=20", "", Batch::new(8 * 20, 10 * MINUTE));
    story.places[0].defects.unlisted_nodes = 18;
    let outcome = run(&story);
    assert!(outcome.sites[0].pilots_started == 20 && outcome.duration < 11 * MINUTE, "{outcome:?}");
}

#[test]
fn no_pilot_is_ordered_that_would_find_the_work_done() {
    let outcome = run(&scenario(
        "slurm nodes.count=9 delays.queue_wait=10m",
        "max_queued_pilots=1",
        declared(400, SECOND),
    ));
    assert_eq!(outcome.sites[0].pilots.len(), 1);
}

#[test]
fn an_idle_pilot_leaves_and_a_static_one_stays() {
    for (allocation, node_minutes) in [("dynamic", 31..33), ("static", 59..61)] {
        let mut uneven = scenario(
            "slurm",
            &format!("max_pilots=2 allocation={allocation}"),
            Batch::new(1, 30 * MINUTE),
        );
        uneven.batches.push(Batch::new(15, SECOND));
        let site = &run(&uneven).sites[0];
        assert!(
            site.pilots.len() == 2 && node_minutes.contains(&(site.node_seconds as u32 / 60)),
            "{site:?}"
        );
    }
}

#[test]
fn the_budget_of_node_hours_stops_the_run() {
    let outcome = run(&scenario("slurm", "max_node_hours=1.5", Batch::new(10_000, MINUTE)));
    assert!(matches!(&outcome.ending, Ending::Stopped(why) if why.what.contains("max_node_hours")));
    assert!(
        outcome.sites[0].node_seconds > 1.4 * 3600.0 && outcome.tasks.failed == 0,
        "{outcome:?}"
    );
}

#[test]
fn the_budget_of_pilots_stops_the_run() {
    let outcome = run(&scenario("slurm", "max_total_pilots=3", Batch::new(10_000, MINUTE)));
    assert!(
        matches!(&outcome.ending, Ending::Stopped(why) if why.what.contains("max_total_pilots"))
    );
    assert_eq!((outcome.sites[0].pilots.len(), outcome.tasks.failed), (3, 0), "{outcome:?}");
    assert!(outcome.tasks.done > 3 * 8 * 55, "{outcome:?}");
}

#[test]
fn another_site_goes_on_where_one_has_used_up_its_pilots() {
    let mut two = scenario("slurm", "max_total_pilots=1 pilot_time=5m", Batch::new(400, MINUTE));
    two.places.push(place("b", "slurm", ""));
    let outcome = run(&two);
    assert_eq!((outcome.sites[0].pilots.len(), outcome.tasks.done), (1, 400), "{outcome:?}");
}

#[test]
fn a_site_with_gpus_orders_only_for_tasks_that_want_one() {
    let mut two = scenario("slurm", "", Batch::new(99, MINUTE));
    two.places.push(place("gpu", "slurm nodes.gpus=2", "gpus_per_node=2"));
    assert_eq!(run(&two).sites[1].pilots, []);
    two.batches.push(Batch::new(2, MINUTE));
    two.batches[1].requirements.gpus = Some(coaster_engine::units::Gpus::Whole(1));
    assert_eq!(run(&two).sites[1].pilots.len(), 1);
}

#[test]
fn pilots_ask_for_the_memory_that_tasks_need() {
    let mut stingy = scenario("slurm", "", Batch::new(16, MINUTE));
    stingy.places[0].default_memory = Some(256 << 20);
    stingy.batches[0].requirements.memory = Some(1 << 30);
    assert!(run(&stingy).duration < 2 * MINUTE);
}

#[test]
fn pilots_that_run_no_task_stop_their_site_with_the_reason() {
    let mut capped = scenario("slurm", "", Batch::new(6, MINUTE));
    capped.places[0].defects.memory_cap = Some(1 << 30);
    capped.batches[0].requirements.memory = Some(4 << 30);
    let outcome = run(&capped);
    let said = "needs 4G of memory, and node";
    assert!(
        matches!(&outcome.ending, Ending::Stopped(why) if why.what.contains(said)),
        "{outcome:?}"
    );
    assert_eq!(outcome.sites[0].submissions.len(), 3);
}

#[test]
fn node_hours_count_pilots_that_never_connect() {
    let mut hung = scenario("slurm", "pilot_time=10m max_node_hours=0.2", Batch::new(1, MINUTE));
    hung.places[0].defects.slow_setup = HOUR;
    let outcome = run(&hung);
    assert!(
        matches!(&outcome.ending, Ending::Stopped(why) if why.what.contains("max_node_hours")),
        "{outcome:?}"
    );
}
