//! Starting the node script exactly once on each node of a job, with that node's grant.

use coaster_engine::site::Site;

use super::common::launchers::{Launcher, NODE, Shape, Start};
use super::common::{Directives, Scheduler};
use super::list::launchers;

/// Shell text that reads when the current job ends into `end`, in Unix seconds, or else zero.
pub(super) fn read_end(scheduler: &dyn Scheduler) -> String {
    let read = scheduler.read_end();
    // `left` takes seconds or `[[D-]H:]M:S`, and the time from which that counts.
    format!(
        r#"end=0
left() {{
    [[ $1 =~ ^(([0-9]+)-)?([0-9:]+)$ && $2 ]] || return
    for count in ${{BASH_REMATCH[3]//:/ }}; do end=$((end * 60 + 10#$count)); done
    end=$((end + ${{BASH_REMATCH[2]:-0}} * 86400 + $2))
}}
{read}"#
    )
}

/// Shell text that reads the current job's nodes into `hosts`, their cores into `cores`, and any
/// memory into `memories`. The job `is_as_we_ask` if its request is one that we wrote.
pub(crate) fn read_grant(scheduler: &dyn Scheduler, is_as_we_ask: bool) -> String {
    let read = scheduler.read_grant(is_as_we_ask);
    format!(
        r#"declare -A cores memories
grant() {{ [ "${{cores[$1]}}" ] || hosts+=("$1"); cores[$1]=$((${{cores[$1]:-0}} + $2)); total=$((total + $2)); }}
hosts=() counts=() total=0
{read}"#
    )
}

/// `scheduler` is that of the job.
pub(super) fn launch(site: &Site, scheduler: &dyn Scheduler, shape: Option<Shape>) -> String {
    let by = |launcher: &Launcher| match launcher.start {
        Start::Everywhere(text) => text(shape),
        Start::OnHost(reach) => host_by_host(site, scheduler, shape.is_some(), &reach()),
    };
    let Some(wanted) = &site.launcher else { return scheduler.launch(shape, &by) };
    // Two schedulers may each have a launcher of that name.
    let mut known = scheduler.dialect().launchers.iter().chain(launchers());
    if let Some(launcher) = known.find(|launcher| launcher.name == wanted) {
        return by(launcher);
    }
    let Shape { nodes, cores } = shape.unwrap_or(Shape { nodes: 1, cores: 1 });
    let prefix =
        wanted.replace("{nodes}", &nodes.to_string()).replace("{cores}", &cores.to_string());
    format!("{prefix} {NODE}")
}

fn host_by_host(site: &Site, scheduler: &dyn Scheduler, is_pilot: bool, reach: &str) -> String {
    let read_grant = read_grant(scheduler, is_pilot && !Directives::of(site).change_the_grant());
    let first = if scheduler.starts_on_first_node(is_pilot) { "${hosts[0]}" } else { "" };
    format!(
        r#"{read_grant}
[ "${{hosts[0]}}" ] || {{ echo 'coaster: the job has no list of its nodes' >&2; exit 1; }}
started=() failed=0
for host in "${{hosts[@]}}"; do
    set -- {NODE} "$host" "${{cores[$host]}}" "$total" "${{memories[$host]:-0}}"
    if [ "$host" = "{first}" ]; then . "${{@:2}}" & else {reach} & fi </dev/null
    started+=("$!")
done
# A signal ends a wait early.
for pid in "${{started[@]}}"; do
    while wait "$pid"; code=$?; kill -0 "$pid" 2>/dev/null; do :; done
    [ "$code" = 0 ] || failed=$code
done
exit "$failed""#
    )
}
