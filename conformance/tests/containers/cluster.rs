//! A scheduler in three containers, private to one test.
//!
//! What differs between schedulers lives in their images, one folder of `docker/` each. An image
//! picks its role by host name and provides `cluster-ready` and `cluster-queue`.
//!
//! testcontainers owns the containers. The `docker` command does what that crate cannot: internal
//! networks, removing a named volume, and running a command as another user.

use std::path::Path;
use std::process::{self, Command};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use std::{env, thread};

use testcontainers::core::{AccessMode, Mount};
use testcontainers::runners::SyncRunner;
use testcontainers::{Container, GenericImage, ImageExt};

const HOSTS: [&str; 3] = ["head", "node1", "node2"];
/// The names that the binary under test answers to.
const PROGRAMS: [&str; 3] = ["coaster", "coaster-conformance", "lrm-mock"];
/// Marks everything made here, so that what a killed test leaves behind can be found.
const LABEL: &str = "coaster-test";
const READY_TIMEOUT: Duration = Duration::from_secs(90);
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(300);

/// Which scheduler a cluster runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Slurm 22.05.
    Slurm,
    /// Slurm 24.11.
    Slurm24,
    Sge,
    /// Its hosts share no files.
    Condor,
    /// A gatekeeper on `head`, before Slurm.
    Gram,
    /// The mock, unless `COASTER_PBSPRO_IMAGE` names another image.
    PbsPro,
    /// The mock, unless `COASTER_TORQUE_IMAGE` names another image.
    Torque,
}

impl Kind {
    /// What `ci/cluster` calls it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Slurm => "slurm",
            Self::Slurm24 => "slurm24",
            Self::Sge => "sge",
            Self::Condor => "condor",
            Self::Gram => "gram",
            Self::PbsPro => "pbspro",
            Self::Torque => "torque",
        }
    }

    /// What `--scheduler` calls it.
    pub(crate) fn scheduler(self) -> &'static str {
        if self == Self::Slurm24 { Self::Slurm.name() } else { self.name() }
    }

    fn is_pbs(self) -> bool {
        matches!(self, Self::PbsPro | Self::Torque)
    }

    fn image(self) -> String {
        if !self.is_pbs() {
            return format!("coaster-test-{}", self.name());
        }
        let own = env::var(format!("COASTER_{}_IMAGE", self.name().to_uppercase()));
        own.ok().filter(|image| !image.is_empty()).unwrap_or_else(|| "coaster-test-pbs".to_owned())
    }
}

/// How a command ended, and what it printed.
#[derive(Debug)]
pub(crate) struct Output {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

/// `head`, `node1` and `node2`, with a shared `/home` unless they are a pool's. Dropping it removes them.
pub(crate) struct Cluster {
    /// Names the network and the volume, and prefixes the containers' names.
    name: String,
    kind: Kind,
    containers: Vec<Container<GenericImage>>,
}

impl Cluster {
    /// Starts a cluster with `binary` on every host's `PATH`, and waits until its nodes are idle.
    pub(crate) fn start(kind: Kind, binary: &Path) -> Self {
        let (name, image) = (kind.name(), kind.image());
        // testcontainers would try to pull a missing image, and a stranger could own that name.
        let found = docker(&["image", "inspect", &image]);
        assert!(
            found.code == 0,
            "cannot find the image {image}; build it with `ci/cluster build {name}`\n{}",
            found.stderr
        );
        let binary = binary
            .canonicalize()
            .unwrap_or_else(|error| panic!("cannot mount {}: {error}", binary.display()));

        // Made first, so that a failure below still cleans up.
        let name = unique_name(&format!("{LABEL}-{name}"));
        let mut cluster = Self { name, kind, containers: Vec::new() };
        checked(docker(&["network", "create", "--internal", "--label", LABEL, &cluster.name]));
        checked(docker(&["volume", "create", "--label", LABEL, &cluster.name]));
        for host in HOSTS {
            let container = cluster.start_host(kind, host, &binary);
            cluster.containers.push(container);
        }
        cluster.wait_until_ready();
        cluster
    }

    /// Runs `script` in bash on `head`, as alice in her home.
    /// A script that hangs is ended after [`SCRIPT_TIMEOUT`], with code 124 or 137.
    pub(crate) fn sh(&self, script: &str) -> Output {
        shell(&self.container_name("head"), script)
    }

    /// A line for each job that the scheduler still holds, including those it is ending.
    pub(crate) fn queue(&self) -> Vec<String> {
        checked(self.sh("cluster-queue")).lines().map(str::to_owned).collect()
    }

    /// Runs a script that must succeed on `head`.
    pub(crate) fn as_root(&self, script: &str) -> String {
        self.as_root_on("head", script)
    }

    /// Runs a script that must succeed on a host.
    pub(crate) fn as_root_on(&self, host: &str, script: &str) -> String {
        let (container, limit) = (self.container_name(host), SCRIPT_TIMEOUT.as_secs().to_string());
        checked(docker(&["exec", &container, "timeout", &limit, "bash", "-c", script]))
    }

    /// Runs a `docker` command on a host's container.
    pub(crate) fn docker(&self, words: &[&str], host: &str) {
        checked(docker(&[words, &[&self.container_name(host)]].concat()));
    }

    /// Connects a host to the cluster's network, or cuts it off.
    pub(crate) fn plug(&self, host: &str, is_in: bool) {
        self.docker(&["network", if is_in { "connect" } else { "disconnect" }, &self.name], host);
    }

    fn container_name(&self, host: &str) -> String {
        format!("{}-{host}", self.name)
    }

    fn start_host(&self, kind: Kind, host: &str, binary: &Path) -> Container<GenericImage> {
        let image = kind.image();
        // A colon before a slash belongs to a registry's port.
        let tagged = image.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let (image, tag) = tagged.unwrap_or((&image, "latest"));
        let mut request = GenericImage::new(image, tag)
            .with_container_name(self.container_name(host))
            .with_hostname(host)
            .with_label(LABEL, &self.name)
            .with_network(&self.name);
        if kind != Kind::Condor {
            request = request.with_mount(Mount::volume_mount(&self.name, "/home"));
        }
        if kind.is_pbs() {
            request = request.with_env_var("PBS_PROFILE", kind.name());
        }
        // A mount for each name: through a symbolic link, `current_exe` would give another.
        for program in PROGRAMS {
            let mount =
                Mount::bind_mount(binary.to_string_lossy(), format!("/usr/local/bin/{program}"));
            request = request.with_mount(mount.with_access_mode(AccessMode::ReadOnly));
        }
        request.start().unwrap_or_else(|error| panic!("cannot start {host}: {error}"))
    }

    fn wait_until_ready(&self) {
        let deadline = Instant::now() + READY_TIMEOUT;
        loop {
            let ready = self.sh("cluster-ready");
            if ready.code == 0 {
                return;
            }
            if Instant::now() > deadline {
                for host in HOSTS {
                    let log = docker(&["logs", "--tail=30", &self.container_name(host)]);
                    eprintln!("--- {host}\n{}{}", log.stdout, log.stderr);
                }
                panic!("the cluster is not ready after {READY_TIMEOUT:?}: {ready:?}");
            }
            thread::sleep(Duration::from_millis(200));
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Docker keeps a network or a volume while a container uses it.
        self.containers.clear();
        for object in ["network", "volume"] {
            let removed = docker(&[object, "rm", &self.name]);
            if removed.code != 0 {
                eprintln!("cannot remove the {object} {}: {}", self.name, removed.stderr);
            }
        }
    }
}

/// A container with its own home, on a network that only the clusters' heads are on. It reaches
/// each by ssh, under the name of its kind.
pub(crate) struct Laptop {
    name: String,
    heads: Vec<String>,
}

impl Laptop {
    pub(crate) fn start(clusters: &[&Cluster], binary: &Path) -> Self {
        let laptop = Self {
            name: unique_name(&format!("{LABEL}-laptop")),
            heads: clusters.iter().map(|cluster| cluster.container_name("head")).collect(),
        };
        let (name, mount) =
            (&*laptop.name, format!("{}:/usr/local/bin/coaster:ro", binary.display()));
        checked(docker(&["network", "create", "--internal", "--label", LABEL, name]));
        let place = [
            "run",
            "--detach",
            "--init",
            "--name",
            name,
            "--network",
            name,
            "--label",
            LABEL,
            "--volume",
            &mount,
        ];
        checked(docker(
            &[
                &place[..],
                &[
                    "--entrypoint",
                    "sh",
                    &Kind::Slurm.image(),
                    "-c",
                    "service ssh start; sleep infinity",
                ],
            ]
            .concat(),
        ));
        let key = checked(laptop.sh("ssh-keygen -qN '' -f ~/.ssh/id_ed25519 -t ed25519; echo StrictHostKeyChecking accept-new >.ssh/config; cat .ssh/*.pub"));
        for (cluster, head) in clusters.iter().zip(&laptop.heads) {
            checked(docker(&["network", "connect", "--alias", cluster.kind.name(), name, head]));
            checked(cluster.sh(&format!("mkdir -m 700 .ssh; echo '{key}' >.ssh/authorized_keys; sed -i '1i echo Welcome' .bashrc")));
        }
        laptop
    }

    pub(crate) fn sh(&self, script: &str) -> Output {
        shell(&self.name, script)
    }
}

impl Drop for Laptop {
    fn drop(&mut self) {
        docker(&["rm", "--force", &self.name]);
        self.heads
            .iter()
            .for_each(|head| drop(docker(&["network", "disconnect", &self.name, head])));
        docker(&["network", "rm", &self.name]);
    }
}

fn shell(container: &str, script: &str) -> Output {
    let limit = SCRIPT_TIMEOUT.as_secs().to_string();
    let user = ["exec", "--user=alice", "--env=USER=alice", "--workdir=/home/alice", container];
    docker(
        &[&user[..], &["timeout", "--verbose", "--kill-after=10", &limit, "bash", "-c", script]]
            .concat(),
    )
}

/// Differs between threads, between processes, and from what an earlier run left behind.
fn unique_name(prefix: &str) -> String {
    static CLUSTERS: AtomicU32 = AtomicU32::new(0);
    let seconds = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let number = CLUSTERS.fetch_add(1, Ordering::Relaxed);
    format!("{prefix}-{seconds:x}-{:x}-{number}", process::id())
}

fn docker(args: &[&str]) -> Output {
    let output = Command::new("docker")
        .args(args)
        .output()
        .unwrap_or_else(|error| panic!("the container tests need the docker command: {error}"));
    Output {
        code: output.status.code().unwrap_or(-1),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}

/// The standard output of a command that must succeed.
#[track_caller]
fn checked(output: Output) -> String {
    assert!(output.code == 0, "{output:?}");
    output.stdout
}
