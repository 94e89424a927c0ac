//! Starting a command: directly where bash would do nothing but start it, since that halves the
//! cost of a short task, and through bash in every other case, failures included.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::LazyLock;

use bstr::ByteSlice;
use coaster_protocol::Command;
use coaster_protocol::files::as_path;
use rustix::fs::{Access, access};

use super::sys::{Failure, Plan, Spawner, Strings};
use crate::environment::Environment;

/// Bash's keywords and builtins, some of which have a namesake on disk that behaves otherwise.
const SHELL_WORDS: &str = ". : alias bg bind break builtin caller case cd command compgen \
    complete compopt continue coproc declare dirs disown do done elif else enable esac eval exec \
    exit export fc fg fi for function getopts hash help history if in jobs kill let local logout \
    mapfile popd printf pushd pwd read readarray readonly return select set shift shopt source \
    suspend test then time times trap type typeset ulimit umask unalias unset until wait while";

/// Found on the worker's own `PATH`, since a task's may lack it.
static BASH: LazyLock<CString> = LazyLock::new(|| {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let home = std::env::current_dir().unwrap_or_default();
    let found = find(b"bash", path.as_bytes(), &home).map(|it| home.join(as_path(it.to_bytes())));
    found.and_then(|it| CString::new(it.as_os_str().as_bytes()).ok()).unwrap_or(c"/bin/bash".into())
});

pub(super) fn start(
    spawner: &Spawner,
    command: &Command,
    env: &mut Environment,
    plan: &Plan,
) -> Result<(), Failure> {
    // Called by its name alone, bash would search `PATH` for itself. The last word is its `$0`.
    let bash = BASH.to_bytes();
    let (direct, through_bash): (_, Vec<&[u8]>) = match command {
        Command::Shell(line) => {
            let words = plain_words(line).filter(|words| !bash_has_a_say(words[0], env));
            (words, vec![bash, b"-c", b"--", line, b"bash"])
        }
        Command::Argv(argv) => {
            let words: Vec<&[u8]> = argv.iter().map(|word| word.as_slice()).collect();
            let through_bash = [&[bash, b"-c", b"\"$@\"", b"bash"], &words[..]].concat();
            (Some(words), through_bash)
        }
    };
    let direct = direct.and_then(|words| {
        let search_path = env.get(b"PATH").unwrap_or(b"/usr/bin:/bin");
        let path = find(words.first()?, search_path, as_path(plan.directory.to_bytes()))?;
        env.set(b"_", path.to_bytes());
        Some((path, c_strings(&words).ok()?))
    });
    let through_bash = c_strings(&through_bash)?;
    // Bash also gets what the kernel refuses: it runs a script with no `#!` line, and words errors.
    let direct = direct.as_ref().map(|(path, words)| (&**path, words));
    let programs = direct.into_iter().chain([(&**BASH, &through_bash)]);
    let programs: Vec<(&CStr, Strings)> =
        programs.map(|(path, words)| (path, Strings::new(words.iter().map(|it| &**it)))).collect();
    spawner.spawn(plan, &programs, &Strings::new(env.entries()))
}

fn c_strings(words: &[&[u8]]) -> Result<Vec<CString>, Failure> {
    let strings = words.iter().map(|word| CString::new(*word));
    strings.collect::<Result<_, _>>().map_err(|error| Failure::Other(error.into()))
}

/// The words of a line that holds no shell syntax. Never empty.
fn plain_words(line: &[u8]) -> Option<Vec<&[u8]>> {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b" \t_-+=.,:/@%".contains(byte);
    if !line.iter().all(is_plain) {
        return None;
    }
    let words: Vec<&[u8]> =
        line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect();
    let (&program, arguments) = words.split_first()?;
    let is_for_bash = match program {
        // The programs of these names know options that the builtins do not.
        b"echo" | b"true" | b"false" => arguments.first().is_some_and(|word| word[0] == b'-'),
        _ if program.contains(&b'=') || program[0] == b'%' => true,
        _ if program.contains(&b'/') => false,
        _ => SHELL_WORDS.split(' ').any(|word| word.as_bytes() == program),
    };
    (!is_for_bash).then_some(words)
}

/// Whether the environment holds a start-up file, options or a function that bash would apply.
fn bash_has_a_say(program: &[u8], env: &Environment) -> bool {
    let function = |suffix: &[u8]| [b"BASH_FUNC_", program, suffix].concat();
    [&b"BASH_ENV"[..], b"SHELLOPTS", &function(b"%%"), &function(b"()")]
        .iter()
        .any(|name| env.get(name).is_some())
}

/// The path may be relative to `directory`.
fn find(program: &[u8], search_path: &[u8], directory: &Path) -> Option<CString> {
    if program.contains(&b'/') {
        return CString::new(program).ok();
    }
    search_path
        .split_str(":")
        .map(|folder| [if folder.is_empty() { b"." } else { folder }, b"/", program].concat())
        .find(|path| access(directory.join(as_path(path)), Access::EXEC_OK).is_ok())
        .and_then(|path| CString::new(path).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_lines_split_at_blanks() {
        let words = plain_words(b" gzip\t-9  --suffix=.z data/a,b.txt ").unwrap();
        assert_eq!(words, [&b"gzip"[..], b"-9", b"--suffix=.z", b"data/a,b.txt"]);
        assert!(plain_words(b"echo hello -n").is_some());
    }

    #[test]
    fn anything_that_bash_would_treat_specially_goes_to_bash() {
        let lines = "a|b, a >b, A=1 b, a $B, a *, a ~, a 'b', a #b, a {b}, a;b, a\nb, a\\ b, cd a, \
                     time a, pwd, kill 1, echo -e a, echo --help, true --version, %1, ! a, ";
        for line in lines.split(", ") {
            assert_eq!(plain_words(line.as_bytes()), None, "{line:?}");
        }
    }

    #[test]
    fn every_builtin_and_keyword_of_the_installed_bash_is_known() {
        let listed = std::process::Command::new("bash").args(["-c", "compgen -bk"]).output();
        let listed = listed.unwrap().stdout;
        let direct: Vec<_> = listed.lines().filter(|word| plain_words(word).is_some()).collect();
        assert_eq!(direct, [&b"echo"[..], b"false", b"true"]);
    }
}
