//! What a site prints stays text in the conformance suite's reports.

use crate::support::Sandbox;

#[test]
fn a_pilots_stderr_stays_text_in_every_report() {
    let sandbox = Sandbox::new();
    sandbox.write("noise", "noise \u{fffe} \u{ffff} \u{9b} \u{1b}[2J ]]> <b>\n");
    let noise = sandbox.path("noise");
    let site =
        format!("[site.s]\nscheduler = 'slurm'\nsetup = ['cat {} >&2; exit 1']", noise.display());
    let script = "coaster-conformance --yes --mock slurm --sites s.toml --only callback \
        --junit r.xml --html r.html --json r.json >r.txt";
    sandbox.write("s.toml", site).sh(script).exits(1);
    for name in ["r.xml", "r.html", "r.json", "r.txt"] {
        let report = sandbox.read(name);
        assert!(report.contains("noise "), "{report}");
        assert!(!report.contains(['\u{fffe}', '\u{ffff}', '\u{9b}', '\u{1b}']), "{name}");
    }
    assert!(!sandbox.read("r.xml").contains("<b>") && !sandbox.read("r.html").contains("<b>"));
}
