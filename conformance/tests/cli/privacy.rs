//! What other users can see of a run.

use crate::support::Sandbox;

#[test]
fn a_run_keeps_the_setgid_bit_and_shuts_others_out() {
    let script = "umask 0; mkdir project; chmod 2777 project; cd project; mkdir given
        coaster run -q -j1 -- true; coaster run -q -j1 --dir given -- false; stat -c %a coaster-runs/001 given
        chmod go+rx given; coaster resume -q --failed given; stat -c %a given given/{pilots,run.db,output.log}";
    assert_eq!(Sandbox::new().ok(script), "2700\n2700\n2700\n2700\n600\n600\n");
}

#[test]
fn a_dry_run_and_a_submission_put_nothing_where_others_can_look() {
    let script = "mkdir tmp; coaster serve --dir s -j1 --detach >/dev/null; set -m
        for command in 'run --dry-run -j1' 'submit --dir s'; do
            mkfifo in; exec 9<>in; TMPDIR=$PWD/tmp coaster $command - <in >/dev/null 9>&- & yes true | head -n 50000 >&9
            ls -A tmp; kill -INT $!; exec 9>&-; wait $!; ls -A tmp; rm in
        done; coaster cancel s";
    assert_eq!(Sandbox::new().ok(script), "");
}

#[test]
fn a_relays_folders_are_private() {
    let remote = "--set ssh=head --set workdir=. --set remote_command=$(which coaster)";
    let script = format!(
        "mkdir -m 777 tmp .coaster; echo 'umask 0; export TMPDIR=$HOME/tmp' >.bash_profile
        coaster run {remote} -- 'stat -c %a ~/tmp/* ~/.coaster/*' | uniq"
    );
    assert_eq!(Sandbox::new().on("slurm", &script).exits(0).stdout, "700\n");
}

#[test]
fn the_key_is_in_no_script_argument_or_environment() {
    let task = r#"secret=$(grep -A1 'BEGIN PRIVATE' r/access/key | tail -n 1); echo ${#secret}
        grep -rlF -f <(echo "$secret") r /proc/{$$,$PPID}/{cmdline,environ}"#;
    let sandbox = Sandbox::new();
    let ran =
        sandbox.write("t", task).on("slurm", "coaster run --scheduler slurm --dir r -- bash t");
    assert_eq!(ran.exits(0).stdout, "64\nr/access/key\n");
}

#[test]
fn a_run_with_only_remote_sites_listens_on_loopback_only() {
    let task = r#"port=$(grep -Po '"port":\K\d+' r/access/owner.1)
        grep -hE ":$(printf %04X $port) 0+:0000 0A" /proc/net/tcp{,6} | grep -oP '^ *\d+: \K\w+'"#;
    let remote = "--set ssh=head --set workdir=. --set remote_command=$(which coaster)";
    let sandbox = Sandbox::new();
    let ran =
        sandbox.write("t", task).on("slurm", &format!("coaster run {remote} --dir r -- bash t"));
    assert_eq!(ran.exits(0).stdout, "0100007F\n");
}
