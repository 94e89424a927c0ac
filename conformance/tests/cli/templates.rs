//! An item is text, wherever its placeholder stands.

use crate::support::{Sandbox, sorted};

const NAME: &str = "$(touch x)`touch x`' \"\ntouch x #";

#[test]
fn a_name_is_text_wherever_its_placeholder_stands() {
    for template in [
        "cat <<E\n{}\nE",
        "cat <<'E'\n{}\nE",
        "echo \"`echo \"{}\"`\"",
        "echo \"${U:-{}}\"",
        "v=a; echo \"${v/a/{}}\"",
        "echo $'{}'",
        "echo \"$(case a in a) echo {};; esac)\"",
        "# it's {}\necho {} # {}",
        "timeout 99 sh -c \"echo '{}'\"",
        "bash -c 'echo \"{}\"'",
    ] {
        let sandbox = Sandbox::new();
        sandbox.write("template", template).write("name", NAME);
        let printed = sandbox.ok(r#"coaster run -j1 -- "$(<template)" ::: "$(<name)""#);
        assert_eq!(printed, format!("{NAME}\n"), "{template}");
        sandbox.write("pasted", sandbox.column("command")[0].as_str().unwrap());
        assert_eq!(sandbox.ok("bash pasted"), printed, "{template}");
        assert!(!sandbox.path("x").exists(), "{template}");
    }
}

#[test]
fn arithmetic_refuses_an_item_that_is_not_a_number() {
    let sandbox = Sandbox::new();
    for template in ["echo $(({} * 2))", "[[ {} -gt 1 ]] && echo 4", "n={}; echo $((n * 2))"] {
        let run = |item| sandbox.sh(&format!("coaster run -j1 -- '{template}' ::: '{item}'"));
        assert_eq!(run("2").exits(0).stdout, "4\n");
        run("a[$(touch x)]").exits(2).says("task 1: the item `a[$(touch x)]`");
    }
    sandbox.sh("coaster run -j1 -- 'echo $(({} + 1))' ::: 1 header").exits(2).says("not a number");
    assert!(!sandbox.path("x").exists());
}

#[test]
fn an_item_does_not_lengthen_a_variables_name() {
    let run =
        |template| Sandbox::new().ok(&format!("coaster run -kj1 -- '{template}' ::: 1 'a b'"));
    assert_eq!(run(r#"p=out_; echo $p{} "$p{}""#), "out_1 out_1\nout_a b out_a b\n");
    assert_eq!(run("p1=chosen; echo $p{}"), "chosen\na b\n");
}

#[test]
fn a_here_document_is_a_script_however_its_shell_is_started() {
    let sandbox = Sandbox::new();
    let run = |reader: &str, item: &str| {
        sandbox.write("template", format!("{reader} <<E\nprintf [%s] {{}}\nE"));
        sandbox.sh(&format!(r#"SHELL=/bin/bash coaster run -j1 -- "$(<template)" ::: '{item}'"#))
    };
    for shell in [
        "bash -euo pipefail",
        "/usr/bin/env bash",
        "A=1 nice -n 1 bash",
        "exec bash 2>&1",
        "bash /dev/stdin",
        "bash -s one two",
        "\"$SHELL\"",
    ] {
        assert_eq!(run(shell, "a b").exits(0).stdout.trim(), "[a b]", "{shell}");
        run(shell, "a$(touch x)").exits(2).says("would be code");
    }
    assert_eq!(run("bash -c cat", "$(touch x)").exits(0).stdout, "printf [%s] $(touch x)\n");
    assert!(!sandbox.path("x").exists());
}

#[test]
fn a_comment_swallows_appended_items_with_a_warning() {
    let sandbox = Sandbox::new();
    let ran = sandbox.sh(r"coaster run -j1 -- 'echo hi # note' ::: $'a\ntouch x\n'");
    assert_eq!(ran.exits(0).says("ends in a comment").stdout, "hi\n");
    assert!(!sandbox.path("x").exists());
}

#[test]
fn a_name_is_text_in_the_script_of_sh_c() {
    let sandbox = Sandbox::new();
    for shell in ["sh -c", "env A=1 bash -ec"] {
        let script = format!("coaster run -j1 -- {shell} 'echo {{}}' ::: '$(touch x)'");
        assert_eq!(sandbox.ok(&script), "$(touch x)\n");
    }
    assert_eq!(sandbox.ok("coaster run -j1 -- sh -c {} ::: 'echo a | cat'"), "a\n");
    assert!(!sandbox.path("x").exists());
}

#[test]
fn an_item_that_is_handed_to_another_shell_gets_a_warning() {
    let ran = Sandbox::new().sh("coaster run -kj1 -- 'eval echo {}' ::: a 'b; echo c'").exits(0);
    assert_eq!(ran.says("will read the item `b; echo c` as code").stdout, "a\nb\nc\n");
    for template in
        [r#"bash <<<"echo {}""#, r#"flock l -c "echo {}""#, r#": sbatch --wrap="echo {}""#]
    {
        let ran = Sandbox::new().sh(&format!("coaster run -j1 -- '{template}' ::: 'a b'"));
        ran.exits(0).says("will read the item `a b` as code");
    }
}

#[test]
fn the_slot_placeholder_is_the_lowest_free_number() {
    let sandbox = Sandbox::new();
    sandbox.write("show", "barrier 2; echo $1");
    for template in
        ["'barrier 2; echo gpu{%}'", "bash show gpu{%}", "bash -c 'barrier 2; echo gpu{%}'"]
    {
        let printed =
            sandbox.ok(&format!("rm -rf arrived; coaster run -j2 --range 1-6 -- {template}"));
        let mut slots = sorted(&printed);
        slots.dedup();
        assert_eq!(slots, ["gpu1", "gpu2"], "{template}");
    }
    sandbox.sh("coaster run -j1 --output {%}.out -- true").exits(2).says("write {#}");
}
