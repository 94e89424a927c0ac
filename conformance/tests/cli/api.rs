//! The JSON API, and interpreters in another language than Python.

use serde_json::{Value, json};

use crate::support::{Sandbox, json_lines};

/// Answers each call with its own process id, unless the call says otherwise.
const INTERPRETER: &str = r#"while read -r task attempt slot length; do
    read -rN "$length" call; echo "task $task"; eval "$call"
    printf '0 5000 1 %s\n%s' "${#BASHPID}" "$BASHPID" >&0
done"#;

fn call(key: u32, text: &str, mut task: Value) -> Value {
    task["command"] = json!(["bash", "-c", INTERPRETER]);
    json!({"request": "submit", "key": key, "task": task, "call": text})
}

/// The events that these requests lead to on one slot, with the exit code.
fn converse(sandbox: &Sandbox, requests: &[Value]) -> (Vec<Value>, i32) {
    sandbox.write("requests", String::from_iter(requests.iter().map(|it| format!("{it}\r\n\n"))));
    let ran = sandbox.sh("coaster api --serve -- -j1 <requests");
    (json_lines(&ran.stdout), ran.code)
}

fn of_key(events: &[Value], key: u32) -> &Value {
    events.iter().rfind(|event| event["key"] == key).unwrap()
}

#[test]
fn an_interpreter_stays_until_it_fails_and_each_call_has_its_own_output() {
    let calls = ["", "", "exit 0", "", "echo nonsense >&0", "kill -SEGV $$"];
    let requests = Vec::from_iter((1..).zip(calls).map(|(key, text)| call(key, text, json!({}))));
    let (events, code) = converse(&Sandbox::new(), &requests);
    let [first, second, exited, fresh, garbled, crashed] =
        [1, 2, 3, 4, 5, 6].map(|key| of_key(&events, key));
    assert_eq!((code, &first["value"]), (0, &second["value"]));
    assert!(fresh["value"] != first["value"] && fresh["result"]["state"] == "done");
    assert_eq!(
        (&second["result"]["stdout"], &second["result"]["cpu_seconds"]),
        (&json!("task 2\n"), &json!(0.005))
    );
    for (event, words) in
        [(exited, "gave no answer"), (garbled, "is not CODE"), (crashed, "SIGSEGV")]
    {
        assert!(event["result"]["error"].as_str().unwrap().contains(words), "{event}");
    }
    assert_eq!(events.last().unwrap(), &json!({"event": "closed", "error": null}));
}

#[test]
fn an_idle_interpreter_that_reserved_memory_is_ended_before_another_task_starts() {
    let check = json!({"command": "await \"gone $(cat pid)\""});
    let requests = [
        call(1, "echo $$ >pid", json!({"memory": "10M"})),
        json!({"request": "submit", "key": 2, "task": check, "after_keys": [1]}),
    ];
    assert_eq!(of_key(&converse(&Sandbox::new(), &requests).0, 2)["result"]["state"], "done");
}

#[test]
fn bad_tasks_are_refused_alone_and_a_bad_request_ends_the_session() {
    let sandbox = Sandbox::new();
    let submit = |key, task| json!({"request": "submit", "key": key, "task": task});
    let (events, _) = converse(
        &sandbox,
        &[
            submit(1, json!({"command": "true", "after": "nobody"})),
            submit(2, json!({"command": "true"})),
            submit(3, json!({"comand": "true"})),
            call(4, "", json!({"stdout": "file"})),
            call(5, &"x".repeat((2 << 20) + 1), json!({})),
        ],
    );
    assert_eq!(of_key(&events, 2)["result"]["state"], "done");
    for (key, words) in
        [(1, "unknown task name"), (3, "unknown key"), (4, "cannot have"), (5, "limit of 2 MiB")]
    {
        assert!(of_key(&events, key)["message"].as_str().unwrap().contains(words), "{events:?}");
    }
    let (events, code) = converse(&sandbox, &[json!({"request": "dance"})]);
    assert_eq!((code, &events[1]["error"]["kind"]), (3, &json!("bad_request")));
    sandbox.sh("coaster api --api-version 2").exits(2).says("1..=1");
    assert!(!sandbox.ok("coaster list").contains("running"));
}

#[test]
fn calls_outlive_their_core() {
    let sandbox = Sandbox::new();
    let requests = [
        call(1, "touch started; await '[ -e go ]'", json!({})),
        call(2, "touch second", json!({})),
    ];
    sandbox.write("requests", String::from_iter(requests.map(|it| format!("{it}\n"))));
    let script = r#"coaster serve s -j1 --detach >/dev/null; coaster api s <requests >events &
        await '[ -e started ]'; kill -9 "$(grep -Po '"pid":\K\d+' s/access/owner.1)"; wait $!
        touch go; coaster resume -q s && ls second"#;
    assert_eq!(sandbox.ok(script), "second\n");
    assert!(
        sandbox
            .read("events")
            .contains(r#""kind":"service_ended","message":"the service in s is dead"#)
    );
}
