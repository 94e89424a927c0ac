//! A scratch directory with Coaster's programs on `PATH`, driven by bash as a user would.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_coaster-conformance");

/// Defined for every script. `await CONDITION` waits for an event that only a file or a command
/// shows, and soon asks less often, to leave the cores to other tests. `barrier N` returns when N
/// tasks have reached it.
const HELPERS: &str = r#"
await() { local tries=0; until eval "$1" >/dev/null 2>&1; do sleep $((tries++ < 10 ? 2 : 8))e-2; done; }
barrier() { mkdir -p arrived; : >"arrived/$COASTER_TASK_ID"; await "[ \$(ls arrived | wc -l) -ge $1 ]"; }
gone() { ! grep -qs '^State:.[^Z]' "/proc/$1/status"; }
export -f await barrier gone
"#;

/// With the seconds after which a script is taken to hang.
pub(crate) struct Sandbox(TempDir, u64);

#[derive(Debug)]
pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Sandbox {
    pub(crate) fn new() -> Sandbox {
        let root = tempfile::tempdir().unwrap();
        for folder in ["bin", "work"] {
            fs::create_dir(root.path().join(folder)).unwrap();
        }
        // Another build, to see that a new test fails on the last release.
        let coaster = std::env::var("COASTER_UNDER_TEST").unwrap_or(BINARY.to_owned());
        for name in ["coaster", "coaster-worker", "coaster-conformance", "lrm-mock"] {
            let program = if name == "coaster" { &coaster } else { BINARY };
            std::os::unix::fs::symlink(program, root.path().join("bin").join(name)).unwrap();
        }
        Sandbox(root, 180)
    }

    pub(crate) fn patient() -> Sandbox {
        Sandbox(Sandbox::new().0, 900)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("work").join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::write(self.path(name), contents).unwrap();
        self
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn program(&self, name: &str) -> Command {
        let mut command = Command::new(name);
        command.current_dir(self.path("")).env_clear().env("HOME", self.path(""));
        command.env("PATH", format!("{}/bin:/usr/bin:/bin", self.0.path().display()));
        command
    }

    /// One program, with no shell. It must leave no process behind.
    pub(crate) fn command(&self, line: &str) -> assert_cmd::Command {
        let words = shlex::split(line).unwrap();
        let mut command = assert_cmd::Command::from_std(self.program(&words[0]));
        command.args(&words[1..]).timeout(Duration::from_secs(self.1));
        command
    }

    /// What such a program prints. It must succeed.
    #[track_caller]
    pub(crate) fn stdout(&self, line: &str) -> String {
        String::from_utf8(self.command(line).unwrap().stdout).unwrap()
    }

    /// A script that hangs ends with code 124.
    pub(crate) fn sh(&self, script: &str) -> Ran {
        // Files, since a process that outlives the script would keep a pipe open.
        let [stdout, stderr] = ["stdout", "stderr"].map(|name| self.0.path().join(name));
        let status = self
            .program("timeout")
            .args(["--kill-after=5", &self.1.to_string(), "bash", "-c"])
            .arg(format!("{HELPERS}{script}"))
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(fs::File::create(&stdout).unwrap())
            .stderr(fs::File::create(&stderr).unwrap())
            .status()
            .unwrap();
        let text = |path| String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
        Ran { code: status.code().unwrap_or(-1), stdout: text(stdout), stderr: text(stderr) }
    }

    /// Runs a script beside a mock cluster, whose calls are logged, and fails it with code 99 if it
    /// leaves a job there. `cluster` is a profile's name, and then options of `lrm-mock exec`.
    pub(crate) fn on(&self, cluster: &str, script: &str) -> Ran {
        let left =
            r#"lrm-mock jobs | grep -iE '"state":"(pending|booting|running)"' >&2 && exit 99"#;
        self.write("../script", format!("({script}\n); code=$?; {left}; exit $code"));
        self.sh(&format!(
            "rm -f ../calls; lrm-mock exec --log ../calls --profile {cluster} -- bash ../script"
        ))
    }

    /// `coaster run` there, on a cluster whose profile is named after its scheduler.
    pub(crate) fn run_on(&self, cluster: &str, arguments: &str) -> Ran {
        let scheduler = cluster.split(' ').next().unwrap();
        self.on(cluster, &format!("coaster run --scheduler {scheduler} {arguments}"))
    }

    /// The calls of one scheduler command during the last [`Sandbox::on`].
    pub(crate) fn calls(&self, command: &str) -> Vec<Value> {
        json_lines(&self.read("../calls"))
            .into_iter()
            .filter(|call| call["command"] == command)
            .collect()
    }

    /// The stdout of a script that must succeed.
    #[track_caller]
    pub(crate) fn ok(&self, script: &str) -> String {
        self.sh(script).exits(0).stdout
    }

    #[track_caller]
    pub(crate) fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.stdout(line)).unwrap()
    }

    /// The rows of the newest run.
    #[track_caller]
    pub(crate) fn results(&self) -> Vec<Value> {
        json_lines(&self.stdout("coaster results"))
    }

    /// One field of every row of the newest run.
    #[track_caller]
    pub(crate) fn column(&self, field: &str) -> Vec<Value> {
        self.results().iter().map(|row| row[field].clone()).collect()
    }
}

impl Ran {
    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> Ran {
        assert_eq!(self.code, code, "\nstdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub(crate) fn says(self, words: &str) -> Ran {
        assert!(self.stderr.contains(words), "no {words:?} in:\n{}", self.stderr);
        self
    }
}

/// Each mock's family, and its submit command.
pub(crate) const FAMILIES: [(&str, &str); 4] =
    [("slurm", "sbatch"), ("pbspro", "qsub"), ("torque", "qsub"), ("sge", "qsub")];

/// Runs cases that mostly wait side by side.
pub(crate) fn at_once<T: Send>(cases: impl IntoIterator<Item = T>, test: impl Fn(T) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| test(case));
        }
    });
}

pub(crate) fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub(crate) fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// The most tasks at once on each node, from a log in which each wrote `NODE 1` and `NODE -1`.
pub(crate) fn peaks(log: &str) -> Vec<i32> {
    let mut nodes = BTreeMap::<&str, (i32, i32)>::new();
    for (node, step) in log.lines().map(|line| line.split_once([' ', ':']).unwrap()) {
        let (now, most) = nodes.entry(node).or_default();
        *now += step.parse::<i32>().unwrap();
        *most = (*most).max(*now);
    }
    nodes.into_values().map(|(_, most)| most).collect()
}

/// `coaster run` with tasks that log for [`peaks`], and wait until `slots` of them have started.
pub(crate) fn fill(options: &str, slots: u32, tasks: u32) -> String {
    format!(
        "rm -f log; mkfifo gate; exec 9<>gate
        (await '[ $(wc -l <log) -ge {slots} ]'; yes '' | head -n {tasks} >&9) &
        coaster run {options} --range 1-{tasks} -- \
            'echo $LRM_MOCK_NODE 1 >>log; read <gate; echo $LRM_MOCK_NODE -1 >>log # {{}}'
        code=$?; kill $! 2>/dev/null; rm gate; exit $code"
    )
}

#[track_caller]
pub(crate) fn assert_hellos(stdout: &str, count: u32) {
    let expected: String = (1..=count).map(|number| format!("hello {number}\n")).collect();
    assert!(sorted(stdout) == sorted(&expected), "expected {count} hellos, each once:\n{stdout}");
}

/// Checks whose warnings are about speed, which on a loaded machine is no fault of the site's.
const TIMED: [&str; 7] =
    ["fill", "ramp-up", "submit-rate", "throughput", "staging", "filesystem", "scale"];

/// How many the suite has.
pub(crate) const CHECKS: usize = 23;

/// Holds a JSON report of so many checks to this: those named do not apply, and all others pass.
#[track_caller]
pub(crate) fn assert_ready(report: &str, checks: usize, not_applying: &[&str]) {
    let report: Value = serde_json::from_str(report).unwrap();
    let rows = report["checks"].as_array().unwrap();
    assert!(!rows.is_empty() && rows.len().is_multiple_of(checks), "{report:#}");
    for row in rows {
        let (name, verdict) = (row["name"].as_str().unwrap(), row["verdict"].as_str().unwrap());
        let is_right = match not_applying.contains(&name) {
            true => verdict == "skip" && row["applies"] == false,
            false => verdict == "pass" || (verdict == "warn" && TIMED.contains(&name)),
        };
        assert!(is_right, "{row:#}");
    }
}

/// All but `walltime`, which waits out a pilot and is the same on every site of a scheduler.
const MOST_CHECKS: &str = "submit callback environment emission packing fill ramp-up submit-rate \
    throughput static-pool staging memory binding gpus isolation accounting filesystem recovery cleanup";

/// The suite passes a site, unless `words` are given. Then it must say them and pass once it is
/// cured, by its first option with `cure`, or else by the file that it wrote. `run` gives a command's code and output.
#[track_caller]
pub(crate) fn check_or_cure(
    options: &str,
    words: &str,
    cure: &str,
    run: impl Fn(&str) -> (i32, String),
) {
    let suite = |options: &str| {
        let (code, text) =
            run(&format!("coaster-conformance --yes --only {MOST_CHECKS} {options}"));
        let warns = |line: &str| {
            let words = Vec::from_iter(line.split_whitespace());
            words.get(2) == Some(&"warn") && !TIMED.contains(&words[0])
        };
        (code == 0 && !text.lines().any(warns), text.rsplit("\nCHECK").next().unwrap().to_owned())
    };
    let (has_passed, text) = suite(&format!("{options} --write-sites cured.toml"));
    assert!(has_passed == words.is_empty() && text.contains(words), "wanted {words:?}:\n{text}");
    if !words.is_empty() {
        let cured = if cure.is_empty() {
            "--sites cured.toml".to_owned()
        } else {
            format!("{} {cure}", options.split(" --").next().unwrap())
        };
        let (has_passed, text) = suite(&cured);
        assert!(has_passed, "with {cured}:\n{text}");
    }
}
