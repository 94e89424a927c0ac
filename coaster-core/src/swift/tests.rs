use super::*;

fn xml(text: &str, file: &str) -> Result<Vec<Settings>> {
    super::xml(text, file, &Settings::default())
}

fn conf(text: &str, file: &str) -> Result<Vec<Settings>> {
    super::conf(text, file, &Settings::default())
}

fn shown(sites: Result<Vec<Settings>>) -> String {
    let show = |site: &Settings| format!("[{}]\n{}{:#?}\n", site.name, site.keys, site.import);
    sites.map_or_else(|problem| problem.to_string(), |sites| sites.iter().map(show).collect())
}

#[test]
fn xml_as_people_write_it() {
    insta::assert_snapshot!(shown(xml(
        r#"<set name="root" value="/data"/> <set name="work"><sys:getenv name="NO_SUCH_VARIABLE"/></set>
        <pool handle="cray"> <execution provider="coaster" jobManager="ssh-cl:PBS" url="login:2222"/>
          <profile namespace="globus" key="WORKERSPERNODE">4</profile> -->
          <profile key="providerAttributes"> pbs.aprun;pbs.mpp
             depth=24;pbs.resource_list=advres=a&amp;b;fang=1</profile>
          <!-- <profile key="slots">9</profile> -->
          <profile key="jobThrottle">.29</profile> <profile key="initialScore">10000</profile>
          <profile key="maxtime">3600</profile> <profile key="maxWalltime">00:05</profile>
          <profile namespace="env" key="DATA">{root}/in</profile> <workdirectory>{root}/w</workdirectory>
        </pool>
        <pool handle="template"> <execution provider="coaster" jobmanager="local:slurm"/>
          <profile key="queue">_QUEUE_</profile> <profile key="slots">{work}</profile>
          <profile key="maxWalltime">3600</profile> <profile key="slurm.mail-type">ALL</profile>
        </pool>
        <pool handle="lost"><execution provider="coaster" jobmanager="gt2:gt2:pbs"/></pool>
        <pool handle="grid"><jobmanager url="host:2119/jobmanager-lsf"/></pool>
        <pool handle="here"><execution provider="local" jobmanager="local:pbs"/><profile key="queue">q</profile></pool>"#,
        "f"
    )));
}

#[test]
fn conf_as_people_write_it() {
    insta::assert_snapshot!(shown(conf(
        r#"sites: [ a ] # the one to use
        base = "/data"
        site.a {
          execution { type: "coaster", URL: "http://x", jobManager = "local:sge"
            options { tasksPerNode : 2, maxJobTime: "00:60:00", jobOptions { pe: smp }, tasksPerNode: 8 } }
          maxParallelTasks: 101 // a comment
          app.one { maxWallTime: "00:10:00", env.IN = ${base}"/in" }
          app.two.maxWallTime: 5
        }
        site { "b" { execution.type: condor } }
        TCPPortRange: "50000,51000"
        executionRetries: 2"#,
        "f"
    )));
}

#[test]
fn broken_files_get_their_line() {
    let deep = "a {".repeat(99);
    let errors = [
        xml("<config>\n<pool handle='a'>\n</config>", "f"),
        xml("<config>\n<pool handle='a'>", "f"),
        conf("site.a {\n x: \"open\n}", "f"),
        conf("site.a {\n x: 1", "f"),
        conf("\n\n}", "f"),
        conf("sites: [a", "f"),
        conf("sites: b\nsite.a.x: 1", "f"),
        conf(&deep, "f"),
    ];
    insta::assert_snapshot!(errors.map(shown).join("\n"));
}
