//! What to write for the options of GNU parallel that we lack.

use clap::error::{ContextKind, ErrorKind};
use coaster_engine::problem::Problem;

const INSTEAD: [(&str, &str); 20] = [
    (
        "--pipe --pipepart --pipe-part --block --block-size --recstart --recend --round-robin",
        "split the input first, as with `split -n l/100 big part.`, and write `--stdin {} -- COMMAND ::: part.*`",
    ),
    (
        "-X -m --xargs -n --max-args -N --max-replace-args -L --max-lines",
        "put several items on a line, as `xargs -n 10` does, and write `--colsep ' ' -- COMMAND {}`",
    ),
    ("--header --csv", "write `--table FILE -- COMMAND {column}`"),
    ("-a --arg-file", "write `:::: FILE` after the command"),
    ("--link --xapply", "write `:::+` or `::::+` for each list after the first"),
    ("--plus --rpl", "begin the command with `item={};`, and use the shell's own ${item%…}"),
    ("-I -i --replace", "write {} for the item"),
    ("-d --delimiter", "make each item a line, as with `tr , '\\n'`, or end it in NUL and add -0"),
    ("--tagstring --tag-string", "write --tag, or --name TEMPLATE for a name in the results"),
    (
        "--results --files",
        "output is always kept for `coaster output`; for files, write --stdout {#}.out",
    ),
    ("--resume", "write `coaster resume`"),
    ("--resume-failed --retry-failed", "write `coaster resume --failed`"),
    (
        "-S --sshlogin --sshloginfile --slf",
        "write --scheduler here within a job, or give a site with `ssh` in a site file",
    ),
    (
        "--transfer --transferfile --tf --return --trc --basefile",
        "write --input {} and --output {.}.out",
    ),
    (
        "--bar --eta --progress --will-cite --no-notice --group --env",
        "leave it out: that is the default here",
    ),
    (
        "-u --ungroup --line-buffer --linebuffer --lb",
        "output is printed when its task ends; `coaster output --task ID --follow` shows it as it comes",
    ),
    ("--wd --workdir", "begin the command with `cd DIR &&`, or give JSON tasks a `cwd`"),
    ("-P --max-procs", "write -j"),
    ("--shuf", "shuffle the items first, as with `shuf FILE | coaster run -- COMMAND {}`"),
    ("--memfree --load", "write --memory or --cores for what a task needs"),
];

/// For an error about such an option.
pub(super) fn explain(error: &clap::Error) -> Option<Problem> {
    let option = error.get(ContextKind::InvalidArg)?.to_string();
    let is_ours = |(options, _): &&(&str, &str)| options.split(' ').any(|it| it == option);
    let (_, instead) = INSTEAD.iter().find(is_ours)?;
    (error.kind() == ErrorKind::UnknownArgument).then(|| {
        Problem::new(format!("`{option}` is an option of GNU parallel that Coaster lacks"))
            .remedy(instead)
    })
}
