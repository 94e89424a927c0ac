//! Declared inputs and outputs, copied or shared, with no ssh in between.

use serde_json::json;

use crate::support::Sandbox;

const COPY: &str = "coaster run -j 2 --set staging=copy";

#[test]
fn files_and_folders_go_to_a_private_directory_and_come_back_with_their_modes() {
    let sandbox = Sandbox::new();
    let task = json!({
        "command": "ls -A; test \"$PWD\" != ~/job; tools/make >out/deep/a; chmod 640 out/deep/a; mkdir -p tree/empty; cp 'a b' tree/; echo x >>'a b'; : >none",
        "cwd": "job", "inputs": ["tools", "./a b"], "outputs": ["out/deep/a", "tree", "none"],
    });
    let script = format!(
        "mkdir -p job/tools tmp; cd job; echo 'echo made' >tools/make; chmod +x tools/make; head -c 300000 /dev/urandom >'a b'; cp 'a b' undeclared; cd
        TMPDIR=~/tmp {COPY} t.jsonl; cd job; cmp 'a b' tree/'a b' && cmp 'a b' undeclared || exit; cat out/deep/a; stat -c %a out/deep/a; ls -A . tree ../tmp"
    );
    let listed = sandbox.write("t.jsonl", task.to_string()).ok(&script).replace('\n', ",");
    assert_eq!(
        listed,
        "a b,out,tools,made,640,.:,a b,none,out,tools,tree,undeclared,,../tmp:,,tree:,a b,empty,"
    );
}

#[test]
fn templates_declare_files_and_an_output_is_there_when_its_task_is_done() {
    let script = format!(
        "for n in $(seq 50); do echo $n >\"$n $'\\xff'.in\"; done; touch $'\\xff.in'
        {COPY} --input {{}} --output {{.}}.out -- 'cp {{}} {{.}}.out; echo {{.}}' ::: *.in | while read -r name; do cmp \"$name\".{{in,out}} && echo same; done | uniq -c"
    );
    assert_eq!(Sandbox::new().ok(&script).trim(), "51 same");
}

#[test]
fn a_small_input_is_a_copy_even_if_it_is_read_only() {
    let script = format!("echo x >in; chmod a-w in; {COPY} --input in -- stat -c '%h %a' in");
    assert_eq!(Sandbox::new().ok(&script), "1 444\n");
}

#[test]
fn a_missing_file_fails_its_task_and_a_failed_task_brings_nothing_back() {
    let tasks = [
        json!({"command": "true", "inputs": "absent"}),
        json!({"command": "true", "outputs": "forgotten"}),
        json!({"command": "touch half; false", "outputs": "half"}),
    ];
    for (staging, leaves_half) in [("copy", false), ("shared", true)] {
        let sandbox = Sandbox::new();
        sandbox.write("t.jsonl", tasks.iter().map(|task| format!("{task}\n")).collect::<String>());
        sandbox.sh(&format!("coaster run -j 2 --set staging={staging} t.jsonl")).exits(1);
        let missing = |file| format!("{file}: No such file or directory (os error 2)");
        assert_eq!(
            sandbox.column("error"),
            [missing("input absent"), missing("output forgotten"), "exit code 1".into()]
        );
        assert_eq!(sandbox.path("half").exists(), leaves_half);
    }
}

#[test]
fn a_path_that_leaves_the_directory_is_refused() {
    let sandbox = Sandbox::new();
    for path in ["../up", "/etc/passwd", "a/../../b", ".", ""] {
        sandbox.write("t.jsonl", json!({"command": "true", "outputs": [path]}).to_string());
        sandbox.sh(&format!("{COPY} t.jsonl")).exits(2).says("t.jsonl:1: the declared file");
    }
    sandbox.ok("mkdir job outside; touch outside/secret; ln -s ../outside job/door");
    for task in [
        "--input door/secret -- true",
        "--output leak -- ln -s ~/outside/secret leak",
        "--output door/new -- touch door/new",
    ] {
        sandbox
            .sh(&format!("cd job; {COPY} {task}"))
            .exits(1)
            .says("leads out of the task's directory");
    }
    assert_eq!(sandbox.ok("ls outside"), "secret\n");
}

#[test]
fn the_cache_keeps_to_its_size() {
    let script = format!(
        "mkdir tmp; for n in $(seq 40); do head -c 1M /dev/zero >$n; done
        TMPDIR=~/tmp {COPY} --set cache_size=4M --input {{}} --range 1-40 -- 'ls .. | grep -vc task; wc -c <{{}} >&2' | sort -n | tail -1"
    );
    let ran = Sandbox::new().sh(&script).exits(0);
    assert!(
        ran.stdout.trim().parse::<u32>().unwrap() <= 8
            && ran.stderr.matches("1048576").count() == 40,
        "{ran:?}"
    );
}

#[test]
fn a_task_whose_outputs_cannot_all_be_put_in_place_changes_none() {
    for obstacle in ["mkdir -p z/full", "mkdir z"] {
        let sandbox = Sandbox::new();
        let task = "--output a kept new/deep/b z -- 'echo new | tee a kept/c new/deep/b z'";
        let task = task.replace("'echo", "'mkdir kept; echo");
        let script = format!("echo old >a; mkdir kept; {obstacle}; {COPY} {task}");
        sandbox.sh(&script).exits(1).says("z: ");
        assert_eq!(
            sandbox.ok("cat a; ls -A . kept"),
            "old\n.:\na\ncoaster-runs\nkept\nz\n\nkept:\n"
        );
    }
}

#[test]
fn tasks_that_declare_one_output_get_one_warning() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir d; ln -s d link");
    let warnings = |outputs| {
        let ran = sandbox
            .sh(&format!("coaster run -j1 --dry-run --output {{}} {{}} -- true ::: {outputs}"));
        ran.exits(0).stderr.matches("overlaps an earlier task's").count()
    };
    assert_eq!(["a b a a", "d/a ./link//a", "d d/a", "d/a d"].map(warnings), [1; 4]);
    assert_eq!(warnings("d/a d/b a"), 0);
}

#[test]
fn an_output_cannot_name_the_record_of_a_run() {
    let sandbox = Sandbox::new();
    sandbox.ok("ln -s r link; ln -s r/run.db db; mkdir sub");
    sandbox.write(
        "t.jsonl",
        json!({"command": "true", "cwd": "sub/../r", "outputs": "run.db"}).to_string(),
    );
    for arguments in [
        "--dir r --output r/run.db -- true",
        "--dir ~/r --output ./link//output.log -- true",
        "--dir link/ --output r/access/key -- true",
        "--dir r --output db -- true",
        "--dir r --output r -- true",
        "--dir r t.jsonl",
        "--output coaster-runs/001/run.db-wal -- true",
        "--output coaster-runs -- true",
    ] {
        sandbox.ok("rm -rf r; mkdir r");
        sandbox.sh(&format!("{COPY} {arguments}")).exits(2).says("keeps a run's record");
    }
    let within_folder = "--dir out/r --output out -- 'mkdir -p out/r; echo x >out/r/output.log'";
    sandbox.sh(&format!("{COPY} {within_folder}")).exits(1).says("out/r/output.log: ");
    sandbox.ok(&format!("{COPY} --dir beside --output beside/result -- touch beside/result"));
}

#[test]
fn a_folder_of_exactly_ten_thousand_files_is_within_the_limit() {
    let sandbox = Sandbox::new();
    sandbox.ok("mkdir -p in/sub; seq -f in/%g 10000 | xargs touch");
    let run = || sandbox.sh(&format!("{COPY} --input in in/1 -- 'find in -type f | wc -l'"));
    assert_eq!(run().exits(0).stdout, "10000\n");
    sandbox.ok("touch in/sub/more");
    run().exits(1).says("limit of 10000 files");
}
