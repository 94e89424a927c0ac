//! Starting a command: directly where bash would do nothing but start it, since that halves the
//! cost of a short task, and through bash in every other case, failures included.

use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;

use bstr::ByteSlice;
use coaster_protocol::Command;
use rustix::fs::{Access, Mode, OFlags, access, open};
use rustix::process::Pid;

use super::sys;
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
    find(b"bash", path.as_bytes()).unwrap_or_else(|| c"/bin/bash".into())
});

/// Starts `command` in the worker's current directory.
pub(super) fn start(
    command: &Command,
    env: &mut Environment,
    stdio: [BorrowedFd; 3],
) -> io::Result<Pid> {
    let (direct, through_bash): (_, Vec<&[u8]>) = match command {
        Command::Shell(line) => {
            let words = plain_words(line).filter(|words| !bash_has_a_say(words[0], env));
            (words, vec![b"bash", b"-c", b"--", line])
        }
        Command::Argv(argv) => {
            let words: Vec<&[u8]> = argv.iter().map(|word| word.as_slice()).collect();
            let bash = [&[&b"bash"[..], b"-c", b"\"$@\"", b"bash"], &words[..]].concat();
            (Some(words), bash)
        }
    };
    if let Some(words) = direct
        && let Some(program) = words.first()
        && let Some(path) = find(program, env.get(b"PATH").unwrap_or(b"/usr/bin:/bin"))
        && is_for_the_kernel(&path)
    {
        env.set(b"_", path.to_bytes());
        match spawn(&path, &words, env, stdio) {
            Err(error) if !is_shortage(&error) => {}
            started_or_short => return started_or_short,
        }
    }
    spawn(&BASH, &through_bash, env, stdio)
}

/// Whether a start failed for want of processes, files or memory, which may pass.
pub(super) fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EMFILE | libc::ENFILE | libc::ENOMEM))
}

fn spawn(
    path: &CString,
    words: &[&[u8]],
    env: &Environment,
    stdio: [BorrowedFd; 3],
) -> io::Result<Pid> {
    let argv = words.iter().map(|word| CString::new(*word)).collect::<Result<Vec<_>, _>>()?;
    sys::spawn(path, argv.iter().map(|word| &**word), env.entries(), stdio)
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

/// Bash runs a script with no `#!` line itself. A failed start would tell of one too, but glibc
/// before 2.24 reports that only as the child's exit code.
fn is_for_the_kernel(path: &CStr) -> bool {
    let mut start = [0; 4];
    let file = open(path, OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty());
    file.and_then(|file| rustix::io::read(file, &mut start)).is_ok()
        && matches!(&start, b"\x7fELF" | [b'#', b'!', ..])
}

fn find(program: &[u8], search_path: &[u8]) -> Option<CString> {
    if program.contains(&b'/') {
        return CString::new(program).ok().filter(|path| access(path, Access::EXEC_OK).is_ok());
    }
    search_path
        .split_str(":")
        .map(|folder| [if folder.is_empty() { b"." } else { folder }, b"/", program].concat())
        .find(|path| access(OsStr::from_bytes(path), Access::EXEC_OK).is_ok())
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
