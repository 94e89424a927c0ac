use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use coaster_engine::text::command_line;
use fastrand::Rng;

use super::*;

fn fill(words: &[&str], items: &[impl AsRef<[u8]>]) -> Result<Command> {
    let words: Vec<BString> = words.iter().map(|&word| word.into()).collect();
    let mut template =
        Template::parse(&words, &Files::default(), &Labels::default(), &[], &Warnings::to(drop))?;
    template.expect_sources(items.len(), false)?;
    let items: Vec<&[u8]> = items.iter().map(AsRef::as_ref).collect();
    Ok(template.task(&items, 7)?.program.command)
}

/// Its stdout. It must leave no file, as every hostile item would.
#[track_caller]
fn run(command: &Command) -> BString {
    let words = match command {
        Command::Shell(line) => vec!["bash".into(), "-c".into(), line.clone()],
        Command::Argv(words) => words.clone(),
    };
    let folder = tempfile::tempdir().unwrap();
    let mut child = std::process::Command::new(OsStr::from_bytes(&words[0]));
    child.args(words[1..].iter().map(|word| OsStr::from_bytes(word))).current_dir(&folder);
    let output = child.env(SLOT_VARIABLE, "3").stdin(std::process::Stdio::null()).output().unwrap();
    assert!(!folder.path().join("x").exists(), "an item ran in {command:?}");
    output.stdout.into()
}

const HOSTILE: [&[u8]; 20] = [
    b"$(>x)",
    b"`>x`",
    b"a[$(>x)]",
    b"($(>x))",
    b"'; >x; '",
    b"\"; >x; \"",
    b"a\n>x\n#",
    b"a\nE\n>x\n#",
    b"E",
    b"}; >x; {",
    b")); >x; ((",
    b"a  b",
    b" *",
    b"\\",
    b"&/\\&",
    b"a/b",
    b"",
    b"\xff\x01\x7f\x1b",
    b"$_item1 {} ~",
    "é!".as_bytes(),
];

/// Each is a word that expands to just the item.
const WORDS: [&str; 13] = [
    "{}",
    "'{}'",
    "\"{}\"",
    "$'{}'",
    "$\"{}\"",
    "${U:-{}}",
    "\"${U:-{}}\"",
    "\"${U-\"{}\"}\"",
    "${U:-'{}'}",
    "\"${U:-${V:-{}}}\"",
    "\"${A/a/{}}\"",
    "\"${A:+{}}\"",
    "''\"\"{}$''",
];

/// Each prints the word at `@`, or runs the commands at `%%`.
const COMMANDS: [&str; 17] = [
    "printf %s @",
    "v=@; printf %s \"$v\"",
    "v=(case @); printf %s \"${v[@]}\" | tail -c+5",
    "for v in @; do printf %s \"$v\"; done",
    "# it's {}\nprintf %s @ # \" {}",
    "printf %s \"$( %%\n)\"",
    "case a in a) %%\n;; esac",
    "case a in (b|c) ;; (a) %%\n;; esac",
    "if [[ a < b && ( -n ')' ) ]]; then %%\nfi",
    "((:) ; %%\n)",
    ": $((1 << 2)) a#b $# ${#A} \\' <<<\\\"; %%",
    "cat <( %%\n)",
    "f() { %%\n}; f",
    ": <<'Q'\nit's ` $(\nQ\n%%",
    "head -c-1 <<E\n{}\nE",
    "tail -n+2 <<-'E' | head -c-1\n\t$(>x) \\\n\t{}\n\tE",
    "printf %s \"`printf %s @`\"",
];

fn random_command(random: &mut Rng, depth: u32) -> String {
    let choices = COMMANDS.iter().filter(|command| depth > 0 || !command.contains("%%"));
    let command = *random.choice(choices.collect::<Vec<_>>()).unwrap();
    if command.contains("%%") {
        return command.replace("%%", &random_command(random, depth - 1));
    }
    command.replacen('@', random.choice(WORDS).unwrap(), 1)
}

#[test]
fn bash_reads_an_item_back_unchanged_wherever_it_stands() {
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(500, |rounds| rounds.parse().unwrap());
    for seed in 0..rounds {
        let mut random = Rng::with_seed(seed);
        let template = format!("A=a; {}", random_command(&mut random, 3));
        let item = random.choice(HOSTILE).unwrap();
        // Bash itself misreads a few of these, whatever the item.
        let is_sound = || run(&Command::Shell(template.replace("{}", "p").into())) == "p";
        match fill(&[&template], &[item]) {
            Ok(command) => assert!(run(&command) == item || !is_sound(), "{command:?}"),
            Err(problem) => assert!(roles::runs_if_evaluated(item), "{template}\n{problem}"),
        }
    }
}

#[test]
fn no_item_runs_in_any_jumble_of_syntax() {
    let parts: Vec<&str> = "{}¦{}¦{}¦ {} ¦ ¦\n¦;¦'¦\"¦`¦\\¦$(¦(¦)¦$((¦))¦((¦$[¦[¦]¦${A:-¦${A:¦${A[¦${A/¦}¦#¦$'¦\
        <<E\n¦<<'E'\n¦\nE\n¦echo ¦let ¦A=¦A¦[[ ¦ -gt 1 ]]¦case a in ¦a) ¦;; esac¦declare -a A=¦>&¦]=1"
        .split('¦')
        .collect();
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(500, |rounds| rounds.parse().unwrap());
    let mut ran = 0;
    for seed in 0..rounds {
        let mut random = Rng::with_seed(seed);
        let template: String =
            (0..random.u8(2..9)).map(|_| *random.choice(&parts).unwrap()).collect();
        if let Ok(command) = fill(&[&format!("echo {template}")], &[HOSTILE[random.usize(..11)]]) {
            run(&command);
            ran += 1;
        }
    }
    assert!(ran > rounds / 10);
}

#[test]
fn arithmetic_takes_numbers_and_runs_nothing() {
    for template in [
        "echo $(( {} * 2 ))",
        "echo \"$[ {} * 2 ]\"",
        "(( n = {} * 2 )); echo $n",
        "for ((n = {} * 2; n < 5; n++)); do echo $n; done",
        "let n={}*2; echo $n",
        "declare -i n={}*2; echo $n",
        "[[ -n a && {} -gt 1 ]] && echo 4",
        "[[ 1 -lt '{}' ]] && echo 4",
        "a=(0 2 4); echo ${a[{}]}",
        "a[{}]=4; echo ${a[2]}",
        "a=([{}]=4); echo ${a[2]}",
        "a=(4 4 5); unset 'a[{}]'; echo ${a[-1]}",
        "printf -v a[{}] 4; echo ${a[2]}",
        "a=024; echo ${a:{}}",
        "cat <<E\n$(({} * 2))\nE",
        "bash -c 'echo $(({} * 2))'",
    ] {
        assert_eq!(run(&fill(&[template], &["2"]).unwrap()), "4\n", "{template}");
        for item in HOSTILE.into_iter().filter(|&item| item != b" *") {
            assert!(fill(&[template], &[item]).is_err(), "{template} {}", item.as_bstr());
        }
    }
}

#[test]
fn an_item_that_reaches_an_evaluation_indirectly_does_not_run() {
    for template in [
        "n={}; echo $((n + 1))",
        "n={}; [[ $n -eq 1 ]]",
        "n={}; echo ${HOME:n} ",
        "n={}; echo ${!n}",
        "echo $(( $(echo {}) ))",
        "echo ${a[$(echo {})]}",
        "declare -A m; m[{}]=1; unset m[{}]",
        "declare -a v={}",
        "RANDOM={}",
        "test -v {}",
        "read {}",
        "echo >&{}",
        "bash <<'E'\necho {}\nE",
        "cat <<E | sh\necho \"{}\"\nE",
    ] {
        let commands = HOSTILE.iter().filter_map(|item| fill(&[template], &[item]).ok());
        let outputs: Vec<BString> = commands.map(|command| run(&command)).collect();
        assert!(!outputs.is_empty(), "{template}");
    }
}

#[test]
fn everyday_templates_give_what_they_should() {
    for (template, item, printed) in [
        ("awk 'BEGIN {print \"{}\"}'", "a b", "a b"),
        ("echo $# $1{}", "a  b", "0 a  b"),
        ("{} hi", "echo", "hi"),
        ("eval {}", "echo a; echo b", "a\nb"),
        ("echo hi # note", "a\n>x", "hi"),
        ("echo $(( 16#{} ))", "ff", "255"),
        ("n=3; echo $(( {} + 1 ))", "n", "4"),
        ("echo $(( $(echo {} | wc -c) ))", "$(>x)", "6"),
        ("declare -A m=([{}]=1); echo ${m[{}]} ${!m[@]}", "a b", "1 a b"),
        ("echo {1..{}} a[{}]", "2", "1 2 a[2]"),
        ("echo {}>f; cat f", "2", "2"),
        ("v=xa/by; echo ${v/{}/-}", "a/b", "x-y"),
        ("echo `echo \\`echo {}\\``", "$(>x)", "$(>x)"),
        ("f() { echo {}; }; export -f f; bash -c f", "a  b", "a  b"),
        ("bash <<'E'\necho {} \"{}\"\nE", "a  b", "a  b a  b"),
        ("sh -c 'echo {}'", "$(>x)", "$(>x)"),
        ("A=1 timeout 99 sh -c \"echo $# {} '{}' \\\"{}\\\"\"", "'$(>x)", "0 '$(>x) '$(>x) '$(>x)"),
        ("cat >j.sh <<E\necho {}\nE\nsh j.sh", "a  b", "a  b"),
        ("cat >j <<E\n#!/bin/sh\necho {}\nE\nsh j", "a  b", "a  b"),
        (": bash; cat <<E; : sh\n{}\nE", "a  b", "a  b"),
        ("read v <<<{}; echo \"$v\"", "[1] $5", "[1] $5"),
        ("bash -c '{}'", "echo a", "a"),
        ("trap 'echo {}' EXIT", "$(>x)", "$(>x)"),
        ("echo {%} '{%}' $(({%} - 1)); cat <<'E'\n$a{%}\nE\n: {}", "a", "3 3 2\n$a3"),
    ] {
        assert_eq!(run(&fill(&[template], &[item]).unwrap()), format!("{printed}\n"), "{template}");
    }
}

#[test]
fn the_script_of_a_shell_in_an_argv_is_shell_text() {
    for shell in [&["sh", "-c"][..], &["env", "A=1", "/bin/bash", "-eo", "pipefail", "-c", "--"]] {
        for item in HOSTILE {
            let words = [shell, &["printf %s {} \"{}\" \"$1\"", "name", "{}"]].concat();
            assert_eq!(run(&fill(&words, &[item]).unwrap()), item.repeat(3));
        }
        let words = [shell, &["cd . && {}"]].concat();
        assert_eq!(run(&fill(&words, &["echo a | cat"]).unwrap()), "a\n");
    }
}

#[test]
fn placeholders_mean_what_they_do_in_gnu_parallel() {
    let line = |template, items: &[&str]| command_line(&fill(&[template], items).unwrap());
    let all = "{} {.} {/} {//} {/.} {#}";
    assert_eq!(line(all, &["a.b/c.tar.gz"]), "a.b/c.tar.gz a.b/c.tar c.tar.gz a.b c.tar 7");
    assert_eq!(line(all, &["a.b/c"]), "a.b/c a.b/c c a.b c 7");
    assert_eq!(line("{//} {2//}", &["c", "/d"]), ". / /");
    assert_eq!(line("x {2.} {1}", &["a", "b.c"]), "x b a");
    assert_eq!(line("gzip", &["a b"]), "_item1='a b'; gzip \"$_item1\"");
    assert_eq!(line("awk '{print}' ${1} {a,b} {}", &["f"]), "awk '{print}' ${1} {a,b} f");
}

#[test]
fn in_an_argv_each_item_is_one_word() {
    let argv = |words: &[&str]| Ok(Command::Argv(words.iter().map(|&w| w.into()).collect()));
    assert_eq!(fill(&["cp", "{}"], &["a b", "c"]), argv(&["cp", "a b", "c"]));
    assert_eq!(fill(&["gzip", "-9"], &["$x"]), argv(&["gzip", "-9", "$x"]));
    let with_slot = fill(&["printf", "%s,", "gpu{%}", "", "{}"], &["'$(>x)"]).unwrap();
    assert_eq!(run(&with_slot), "gpu3,,'$(>x),");
}
