//! Writes the man pages and shell completions into a `share` folder, for `ci/archive`.

use std::fs::create_dir_all;
use std::io;
use std::path::PathBuf;

use clap::CommandFactory;
use clap_complete::Shell;

fn main() -> io::Result<()> {
    let share = PathBuf::from(std::env::args_os().nth(1).ok_or(io::Error::other("name a folder"))?);
    let folder = |name| create_dir_all(share.join(name)).map(|()| share.join(name));
    for mut command in [
        coaster_core::commands::command(),
        coaster_worker::Options::command(),
        conformance::command(),
    ] {
        let name = command.get_name().to_owned();
        clap_mangen::generate_to(command.clone(), folder("man/man1")?)?;
        for (shell, place) in [
            (Shell::Bash, "bash-completion/completions"),
            (Shell::Zsh, "zsh/site-functions"),
            (Shell::Fish, "fish/vendor_completions.d"),
        ] {
            clap_complete::generate_to(shell, &mut command, &name, folder(place)?)?;
        }
    }
    Ok(())
}
