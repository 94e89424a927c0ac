//! What scripts rely on: each command's flags, its exit codes, and the fields that machines read.

use insta::assert_snapshot;
use serde_json::Value;

use crate::support::Sandbox;

/// The `--help` of a command, and then of each subcommand that it lists.
fn help(sandbox: &Sandbox, command: &str) -> String {
    let mut text = sandbox.stdout(&format!("{command} --help"));
    let listed = text.lines().skip_while(|line| *line != "Commands:").skip(1);
    let rows = listed.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    let names = rows.filter_map(|row| row.split_whitespace().next()).filter(|name| *name != "help");
    for subcommand in Vec::from_iter(names.map(|name| format!("{command} {name}"))) {
        text += &format!("\n======== {subcommand}\n{}", help(sandbox, &subcommand));
    }
    text
}

/// A line for each field, with its kind. A list is known by its first item.
fn fields(path: &str, value: &Value) -> String {
    let kind = match value {
        Value::Object(all) if !all.is_empty() => {
            return all.iter().map(|(key, item)| fields(&format!("{path}.{key}"), item)).collect();
        }
        Value::Array(all) if !all.is_empty() => return fields(&format!("{path}[]"), &all[0]),
        Value::String(_) => "text".to_owned(),
        Value::Number(_) => "number".to_owned(),
        Value::Bool(_) => "boolean".to_owned(),
        empty => empty.to_string(),
    };
    format!("{path}: {kind}\n")
}

#[test]
fn every_commands_flags() {
    for program in ["coaster", "coaster-conformance"] {
        assert_snapshot!(program, help(&Sandbox::new(), program));
    }
}

#[test]
fn exit_codes() {
    let sandbox = Sandbox::new();
    for (command, code) in [
        ("coaster --version", 0),
        ("coaster run -j1 -- true", 0),
        ("coaster run -j1 -- false", 1),
        ("coaster run --no-such-flag", 2),
        ("coaster status no-such-run", 2),
        ("coaster run -j1 --max-failures 1 --range 1-9 -- false", 3),
        ("coaster-conformance list", 0),
        ("coaster-conformance --only no-such-check", 2),
    ] {
        sandbox.command(command).assert().append_context("line", command).code(code);
    }
}

#[test]
fn the_fields_of_a_run() {
    let sandbox = Sandbox::new();
    sandbox.write("t.jsonl", r#"{"command": "exit 4", "name": "four"}"#);
    sandbox.command("coaster run -j1 t.jsonl").assert().code(1);
    let status = fields("", &sandbox.json("coaster status --json"));
    assert_snapshot!("status", status);
    let results = fields("", &sandbox.json("coaster results"));
    assert_snapshot!("results", results);
    let csv = sandbox.stdout("coaster results --format csv");
    assert_snapshot!(csv.lines().next().unwrap(), @"id,name,command,state,exit_code,signal,error,attempts,site,pilot,host,started,ended,cpu_seconds,max_rss_bytes,warning,duration,job_id");
}

#[test]
fn the_keys_of_a_site_and_their_defaults() {
    assert_snapshot!("site", Sandbox::new().stdout("coaster sites show --json --scheduler local"));
}

#[test]
fn the_checks_and_the_fields_of_their_report() {
    let sandbox = Sandbox::new();
    sandbox.stdout("coaster-conformance --yes --mock slurm --only submit --json report.json");
    let report = fields("", &sandbox.json("cat report.json"));
    assert_snapshot!("conformance", sandbox.stdout("coaster-conformance list") + &report);
}
