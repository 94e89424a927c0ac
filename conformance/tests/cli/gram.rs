//! A GRAM gateway, on its mock.

use crate::support::Sandbox;

const GATEWAY: &str = "--set gateway=head/jobmanager-slurm";

#[test]
fn files_make_the_round_trip_from_a_folder_with_an_odd_name() {
    let script = format!(
        "mkdir 'a \"b\" $(c) 100%'; cd a*; echo text >in
        coaster run --scheduler gram {GATEWAY} --input in --output out -- 'rev in >out' && cat out"
    );
    assert_eq!(Sandbox::new().on("gram", &script).exits(0).stdout, "txet\n");
}

#[test]
fn what_a_gateway_refuses_comes_with_its_words_and_the_key() {
    let run =
        |cluster, options: &str| Sandbox::new().run_on(cluster, &format!("{options} -- true"));
    run("gram", "").exits(2).says("needs a `gateway`");
    run("gram", &format!("{GATEWAY} --set staging=shared")).exits(2).says("remove `staging`");
    run("gram", "--set gateway=head/nosuch").exits(2).says("requested service").says("`gateway`");
    run("gram", &format!("{GATEWAY} --queue nosuch"))
        .exits(3)
        .says("invalid partition")
        .says("`queue`");
    run("gram --set extra.proxy_lifetime=0", GATEWAY)
        .exits(2)
        .says("expired")
        .says("grid-proxy-init");
    run("gram --set extra.proxy_lifetime=9m", GATEWAY)
        .exits(3)
        .says("expired")
        .says("grid-proxy-init");
}

#[test]
fn a_limit_on_jobs_behind_the_gateway_stops_no_site() {
    let script = format!(
        "coaster run --scheduler gram {GATEWAY} --range 1-4 -- \"await '[ -e $PWD/go ]' # {{}}\" 2>said &
        await 'grep \"no more jobs for now\" said' && await 'grep QOSMaxSubmitJob said' && touch go && wait $!"
    );
    Sandbox::new().on("gram --set limits.max_jobs=2", &script).exits(0);
}

#[test]
fn a_gateway_that_is_down_is_told_of_and_ends_no_pilot() {
    let sandbox = Sandbox::new();
    let script = format!(
        "coaster run --scheduler gram {GATEWAY} --set poll_interval=1s -- \"touch $PWD/up; await '[ -e $PWD/go ]'\" 2>said &
        await '[ -e up ]'; lrm-mock outage on; await 'grep connection.to.the.server said'; lrm-mock outage off
        touch go; wait $!"
    );
    sandbox.on("gram", &script).exits(0);
    assert_eq!((sandbox.column("attempts"), sandbox.calls("globusrun").len()), (vec![1.into()], 1));
}
