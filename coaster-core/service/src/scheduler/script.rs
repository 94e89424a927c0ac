//! A pilot's two scripts. The job script is submitted, and starts the node script once on each
//! node; that runs the site's `setup` and becomes the worker.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::time::Duration;

use bstr::BString;
use coaster_engine::site::{SchedulerKind, Site};
use coaster_engine::text::{quote, quote_all, typable};
use coaster_engine::{Trace, end_margin};
use coaster_protocol::variables::{BEFORE_SETUP, INHERITED, LAUNCHERS, Names, SESSION};
use coaster_protocol::{EXIT_MARKER, PilotId};

use super::common::launchers::{IN_PLACE, SSH, Shape};
use super::common::{CARRIED_PROGRAM, Directives, Request, Scheduler, node_script_name};
use super::launch::{launch, read_end};
use super::list::{current_job, named};

/// Follows the command that starts the worker. A signal ends a wait early.
pub(super) const PASS_SIGNALS_ON: &str = r#" &
pid=$!
trap 'kill "$pid"' HUP INT TERM USR1 USR2
while wait "$pid"; code=$?; kill -0 "$pid" 2>/dev/null; do :; done
exit "$code""#;

/// In the job's own shell, the worker ends the log. If it cannot be started, the shell must live to.
const TAKE_OVER: &str = r#"[ -z "${coaster_in_place-}" ] || { coaster_options+=(--pilot-age "$SECONDS"); export -n BASHOPTS; shopt -s execfail; }
"#;

/// Bash and the job have their own of these.
const NOT_RESTORED: Names = Names(
    "_ PWD OLDPWD SHLVL SHELLOPTS BASHOPTS BASH_VERSINFO UID EUID PPID IFS TMPDIR TMP LC_ALL HOSTNAME \
     OMP_NUM_THREADS COASTER_* coaster_*",
);

/// Where things are, as the site's nodes see them.
#[derive(Clone, Debug, Default)]
pub struct Paths {
    /// Starts a worker.
    pub worker: Vec<String>,
    /// Where its first word leads, if that is a link, which the nodes may lack.
    pub linked_program: Option<String>,
    /// Where `setup` runs.
    pub directory: String,
    pub access: String,
    /// Shell text that writes a copy of that into `./access`, for a node that does not see it.
    pub unpack_access: String,
    pub pilots: String,
    /// The submitter's variables, among which `setup` runs.
    pub env: BTreeMap<String, String>,
    /// This core's, which a pilot may inherit. They differ after a `resume` from another shell.
    pub core_env: BTreeMap<String, String>,
}

impl Paths {
    pub(crate) fn worker_command(&self, site: &Site) -> String {
        let (worker, access) = (quote_all(&self.worker), quote(&self.access));
        format!("{worker} --access {access} --orphan-timeout {}", site.orphan_timeout.0.as_secs())
    }

    pub(crate) fn node_script(&self, site: &Site) -> String {
        format!("{}/{}", self.pilots, node_script_name(site))
    }
}

pub fn job_script(scheduler: &dyn Scheduler, request: &Request, paths: &Paths) -> String {
    let Request { site, order, walltime, .. } = request;
    let dialect = scheduler.dialect();
    let mut script = "#!/bin/bash\n".to_owned();
    script.extend(scheduler.header(request).iter().map(|line| format!("{line}\n")));
    let pilot = match dialect.index_variable.filter(|_| order.count > 1) {
        Some(index) => format!("$(({} + {index}))", order.first.0 - 1),
        None => order.first.to_string(),
    };
    let deadline = format!("deadline=$((now + {}))", (*walltime - end_margin(*walltime)).as_secs());
    let mut launch =
        launch(site, scheduler, Some(Shape { nodes: order.nodes, cores: request.cores }));
    if dialect.signals_script_alone && launch != IN_PLACE {
        launch += PASS_SIGNALS_ON;
    }
    script + &body(site, paths, &pilot, &deadline, &launch)
}

/// Starts workers in the job of `scheduler` that Coaster runs in. Takes the pilot's id.
pub(crate) fn here_script(site: &Site, scheduler: &dyn Scheduler, paths: &Paths) -> String {
    let deadline = format!(
        "{}\ndeadline=$((end > 0 ? end - (end - now > 180 ? 30 : (end - now) / 6) : 0))\n\
         ((end == 0 || deadline > now + 1)) || {{ echo \"coaster: this job's time is up\"; exit 1; }}",
        read_end(scheduler)
    );
    "#!/bin/bash\n".to_owned() + &body(site, paths, "$1", &deadline, &launch(site, scheduler, None))
}

fn body(site: &Site, paths: &Paths, pilot: &str, deadline: &str, launch: &str) -> String {
    let (log, node_script) = if site.customs.shares_files {
        let logs = on_one_line(&paths.pilots);
        (format!(">>{logs}/\"$pilot\".log "), on_one_line(&paths.node_script(site)))
    } else {
        (String::new(), format!("$PWD/{}", node_script_name(site)))
    };
    // A script that has a worker below it outlasts signals, to log its end. One that is to become the
    // worker dies of them, even within `setup`, and bash then tells it no code.
    let last_words = |code| format!("echo \"{EXIT_MARKER}{code} after $SECONDS s\"");
    let traps = match launch {
        IN_PLACE => format!(
            "trap 'code=$?; [[ $code != 0 || $BASH_COMMAND = exit* ]] || code=143; {}' EXIT",
            last_words("$code")
        ),
        _ => format!("trap '{}' EXIT\ntrap : INT TERM USR1 USR2", last_words("$?")),
    };
    format!(
        "# If the user exported one of these names, tasks must not get our value.\n\
         unset pilot now deadline node_script cores hosts host slots counts count times run total i started failed pid code \
         job value end names memories chunks chunk binding\n\
         pilot={pilot}\n\
         exec {log}2>&1\n\
         {traps}\n\
         printf -v now '%(%s)T' -1\n\
         {deadline}\n\
         node_script={node_script}\n\
         {launch}\n"
    )
}

/// A scheduler may obey a directive on any line of a script, even within quotes.
fn on_one_line(path: &str) -> String {
    if path.contains('\n') {
        BString::from(typable(path.as_bytes())).to_string()
    } else {
        quote(path)
    }
}

/// Takes the pilot's id and deadline, the node's name and cores, all nodes' cores, and the node's
/// memory. Some launchers drop an empty argument, so 0 stands for one that is unknown.
pub(crate) fn node_script(site: &Site, paths: &Paths) -> String {
    let mut script = "#!/bin/bash\n".to_owned();
    script += "coaster_options=(--pilot \"$1\")\n";
    script += "coaster_pass() { [ \"${2:-0}\" = 0 ] || coaster_options+=(\"$1\" \"$2\"); }\n";
    script += "coaster_pass --deadline \"$2\"\n";
    let is_here = site.scheduler == SchedulerKind::Here;
    let scheduler = if is_here { current_job() } else { named(&site.scheduler) };
    let own = scheduler.and_then(|scheduler| scheduler.dialect().node_variables.as_ref());
    let (node, cores) = match own {
        Some(own) => (format!("${{3:-{}}}", own.name), format!("${{4:-{}}}", own.cores)),
        None => ("$3".to_owned(), "$4".to_owned()),
    };
    let _ = writeln!(script, "coaster_pass --node \"{node}\"");
    // On a whole node, the scheduler may count only the cores that were named.
    if !site.exclusive && !Directives::of(site).shun_threads() {
        let _ =
            writeln!(script, "coaster_pass --cores \"{cores}\"\ncoaster_pass --pilot-cores \"$5\"");
    }
    if site.launcher.as_deref() == Some(SSH.name) {
        script += "coaster_options+=(--by-ssh)\n";
    }
    script += "coaster_memory=$6\n";
    if let Some(own) = own {
        let _ = writeln!(script, "((coaster_memory)) || coaster_memory={}", own.mebibytes);
    }
    script += "((coaster_memory <= 1)) || coaster_pass --memory \"$coaster_memory\"\n";
    let is_apart = !site.customs.shares_files;
    let _ = if is_apart {
        let unpack = &paths.unpack_access;
        writeln!(
            script,
            "set --\ncoaster_home=$PWD\nchmod u+x {CARRIED_PROGRAM}\n{unpack}export PATH"
        )
    } else {
        writeln!(script, "set --\ncd {}", quote(&paths.directory))
    };
    if site.scheduler != SchedulerKind::Local {
        script += "# These were meant for the scheduler's commands, or for the job as a whole.\n\
                   unset LC_ALL OMP_NUM_THREADS\n";
        script.extend(scheduler.and_then(|it| it.dialect().variables.unset_thread_counts()));
        if site.setup.iter().any(|line| line.contains("module ")) {
            script += "type module >/dev/null 2>&1 || . /etc/profile\n";
        }
    }
    script += &undo_changes(paths);
    if site.scheduler != SchedulerKind::Local {
        script += &restore(&paths.env, site.ssh.is_some());
    }
    if is_apart {
        // Only caches move, since a result in a stand-in for the home would vanish with the job.
        script += "[ -w \"$HOME\" ] || export XDG_CACHE_HOME=$coaster_home/.cache\n";
    }
    if !site.setup.is_empty() {
        let left_behind = LAUNCHERS.iter().chain([&SESSION]);
        for names in left_behind.filter(|_| site.scheduler != SchedulerKind::Local) {
            let _ = writeln!(script, "{}", names.unset());
        }
        let _ = writeln!(script, "{}", note_names(site));
    }
    script += &setup_lines(site);
    script += TAKE_OVER;
    if is_apart {
        let (program, patience) = (CARRIED_PROGRAM, site.orphan_timeout.0.as_secs());
        return format!(
            "{script}exec \"$coaster_home\"/{program} worker --apart --access \"$coaster_home\"/access \
             --orphan-timeout {patience} \"${{coaster_options[@]}}\"\n"
        );
    }
    let detach = if site.scheduler == SchedulerKind::Local { " --detach" } else { "" };
    let exec = |paths: &Paths| {
        format!("exec {}{detach} \"${{coaster_options[@]}}\"\n", paths.worker_command(site))
    };
    if let Some(program) = &paths.linked_program {
        let mut resolved = paths.clone();
        resolved.worker[0].clone_from(program);
        let _ = write!(script, "[ -x {} ] || {}", quote(&paths.worker[0]), exec(&resolved));
    }
    script + &exec(paths)
}

/// The site's `setup`, which ends the script at the first line that fails.
pub(super) fn setup_lines(site: &Site) -> String {
    let mut script = String::new();
    for (number, line) in (1..).zip(&site.setup).filter(|(_, line)| !line.trim().is_empty()) {
        let _ = writeln!(
            script,
            "{line}\n[ $? = 0 ] || {{ echo 'coaster: line {number} of `setup` failed' >&2; exit 1; }}"
        );
    }
    script
}

fn is_carried(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        && !NOT_RESTORED.has(name.as_bytes())
        && !SESSION.has(name.as_bytes())
}

/// What a job has inherited from a resuming shell gives way to what the run started with.
fn undo_changes(Paths { env, core_env, .. }: &Paths) -> String {
    let names: BTreeSet<&String> = env.keys().chain(core_env.keys()).collect();
    let changed =
        names.into_iter().filter(|&name| is_carried(name) && env.get(name) != core_env.get(name));
    let undo = |name: &String| {
        let cores = quote(core_env.get(name).map_or("", String::as_str));
        let ours = env.get(name).map(|value| format!("export {name}={}", quote(value)));
        format!("[ \"${name}\" != {cores} ] || {}\n", ours.unwrap_or(format!("unset {name}")))
    };
    changed.map(undo).collect()
}

/// Gives a job the user's variables. Their search paths go before the node's own. Those of a login
/// shell on the site `only_fill` gaps, since the node's own are as good.
fn restore(env: &BTreeMap<String, String>, only_fill: bool) -> String {
    let (mut plain, mut search_paths) = (String::new(), String::new());
    for (name, value) in env.iter().filter(|(name, _)| is_carried(name)) {
        let is_one_place =
            name.ends_with("_PATH") && !name.ends_with("LIBRARY_PATH") && !value.contains(':');
        let is_search_path = name.ends_with("PATH") && !value.is_empty() && !is_one_place;
        let value = quote(value);
        let _ = match is_search_path {
            true => writeln!(
                search_paths,
                "[[ ${name} == *{value}* ]] || export {name}={value}${{{name}:+:${name}}}"
            ),
            // The node knows its own name best.
            false if only_fill || name.ends_with("_NODE") => {
                writeln!(plain, "[ \"${{{name}+set}}\" ] || export {name}={value}")
            }
            false => writeln!(plain, "export {name}={value}"),
        };
    }
    format!("[ \"${INHERITED}\" ] || {{ :\n{plain}}}\n{search_paths}")
}

/// The line before `setup`. A service's submitter may have a variable that `setup` unsets in vain.
pub(crate) fn note_names(site: &Site) -> String {
    let commands = site.setup.iter().flat_map(|line| line.split([';', '&', '|', '\n']));
    let unset = commands.filter_map(|command| command.trim().strip_prefix("unset "));
    let mut names = String::new();
    for words in unset {
        let names_functions = words.trim_start().starts_with("-f");
        for name in words.split_whitespace().take_while(|word| !word.starts_with('#')) {
            names +=
                &if names_functions { format!(" BASH_FUNC_{name}%%") } else { format!(" {name}") };
        }
    }
    format!("export {BEFORE_SETUP}=\"$(compgen -e)\"{}", quote(names))
}

/// What a pilot's log says of its end, if it has ended, and the lines before that.
pub fn parse_log(pilot: PilotId, log: &str) -> Trace {
    let (said, end) = log.rsplit_once(EXIT_MARKER).unwrap_or((log, ""));
    let mut words = end.split_whitespace();
    let lines: Vec<&str> = said.lines().collect();
    Trace {
        pilot,
        exit_code: words.next().and_then(|code| code.parse().ok()),
        ran: words.nth(1).and_then(|seconds| seconds.parse().ok()).map(Duration::from_secs),
        log: lines[lines.len().saturating_sub(12)..].join("\n"),
    }
}
