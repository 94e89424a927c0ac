//! Workers that are started by hand, with `coaster invite`.

use crate::support::Sandbox;

const STARTED: &str = "await 'coaster invite >invitation'";

#[test]
fn a_machine_that_sees_the_run_works_in_its_directory() {
    let sandbox = Sandbox::new();
    sandbox.ok(&format!(
        "coaster run --scheduler manual --set 'setup=export FROM=setup' -- 'echo $FROM >result' & core=$!
        {STARTED}; (cd /; bash -s -- --node lab7) <invitation && wait $core"
    ));
    assert_eq!(
        (sandbox.read("result"), sandbox.column("host")),
        ("setup\n".into(), vec!["lab7".into()])
    );
}

#[test]
fn a_machine_that_does_not_gets_copies_and_keeps_no_key() {
    let sandbox = Sandbox::new();
    // The script is made to look for the run where there is none.
    let said = sandbox.ok(&format!(
        "echo text >in; mkdir far
        coaster run --scheduler manual --input in --output out -- 'rev in >out; pwd' >place & core=$!
        {STARTED}; sed s,coaster-runs,elsewhere,g invitation | (cd far; TMPDIR=$PWD bash) && wait $core && cat out && ls -A far"
    ));
    assert_eq!(said, "txet\n");
    assert!(sandbox.read("place").contains("/far/"));
}

#[test]
fn a_service_takes_invited_workers_too() {
    let script = format!(
        "coaster serve --dir coaster-runs/001 --detach --scheduler manual >/dev/null; {STARTED}; bash invitation &
        coaster submit --dir coaster-runs/001 -- echo served >/dev/null; coaster stop coaster-runs/001 >/dev/null; wait $!"
    );
    let sandbox = Sandbox::new();
    sandbox.ok(&script);
    assert_eq!(sandbox.column("state"), ["done"]);
}

#[test]
fn a_run_that_takes_no_such_workers_says_what_to_do() {
    let sandbox = Sandbox::new();
    let script = "coaster run -- 'touch up; await \"[ -e go ]\"' & await '[ -e up ]'
        coaster invite; code=$?; touch go; wait; exit $code";
    sandbox.sh(script).exits(2).says("--scheduler manual");
    sandbox.sh("coaster invite").exits(2).says("is not running");
}
