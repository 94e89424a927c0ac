//! Command templates, with GNU parallel's placeholders. An item never becomes shell syntax.

use bstr::{BString, ByteSlice};
use coaster_worker::protocol::{Command, Files};

use super::NewTask;

use crate::problem::{Problem, Result};
use crate::text::quote_bytes;

pub(super) struct Template {
    /// Those of `--input`, and those of `--output`.
    files: [Vec<Template>; 2],
    words: Vec<Vec<Piece>>,
    /// One word is shell text, and several are an argv.
    is_shell: bool,
}

enum Piece {
    Text(BString),
    /// `source` counts from 1; without it, the items of all sources are meant.
    Item {
        source: Option<usize>,
        part: Part,
        quoting: Quoting,
    },
    Number,
}

#[derive(Clone, Copy)]
enum Part {
    Whole,
    NoExtension,
    Base,
    Folder,
    BareBase,
}

/// What surrounds a placeholder in shell text.
#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    Bare,
    Single,
    Double,
}

impl Template {
    pub(super) fn parse(words: &[BString], files: &Files) -> Template {
        let is_shell = words.len() == 1;
        let path = |text: &BString| Template {
            words: vec![pieces(text, false)],
            is_shell: false,
            files: Default::default(),
        };
        let files = [&files.inputs, &files.outputs].map(|paths| paths.iter().map(path).collect());
        Template {
            files,
            words: words.iter().map(|word| pieces(word, is_shell)).collect(),
            is_shell,
        }
    }

    pub(super) fn has_placeholder(&self) -> bool {
        self.all_pieces().any(|piece| matches!(piece, Piece::Item { .. }))
    }

    fn all_pieces(&self) -> impl Iterator<Item = &Piece> {
        self.files
            .iter()
            .flatten()
            .chain([self])
            .flat_map(|template| template.words.iter().flatten())
    }

    /// Readies the template for so many sources. With no placeholder, items go at the end.
    pub(super) fn expect_sources(&mut self, sources: usize) -> Result<()> {
        for piece in self.all_pieces() {
            if let Piece::Item { source: Some(source), .. } = piece
                && *source > sources
            {
                return Err(Problem::new(format!(
                    "{{{source}}} has no source: there are {sources}"
                ))
                .remedy("add a `:::` list, or put the command into a script if you mean braces"));
            }
        }
        if self.words.iter().flatten().all(|piece| matches!(piece, Piece::Text(_))) {
            let all = Piece::Item { source: None, part: Part::Whole, quoting: Quoting::Bare };
            match &mut self.words[..] {
                [line] => line.extend([Piece::Text(" ".into()), all]),
                _ => self.words.push(vec![all]),
            }
        }
        Ok(())
    }

    pub(super) fn task(&self, items: &[&[u8]], number: u64) -> Result<NewTask> {
        let [inputs, outputs] = self
            .files
            .each_ref()
            .map(|paths| paths.iter().flat_map(|path| path.words(items, number)).collect());
        NewTask::new(self.fill(items, number), number)?.with_files(Files { inputs, outputs })
    }

    fn fill(&self, items: &[&[u8]], number: u64) -> Command {
        let mut words = self.words(items, number);
        if self.is_shell { Command::Shell(words.remove(0)) } else { Command::Argv(words) }
    }

    fn words(&self, items: &[&[u8]], number: u64) -> Vec<BString> {
        let mut words = Vec::with_capacity(self.words.len());
        for pieces in &self.words {
            let mut word = BString::default();
            for piece in pieces {
                match *piece {
                    Piece::Text(ref text) => word.extend_from_slice(text),
                    Piece::Number => word.extend(number.to_string().bytes()),
                    Piece::Item { source, part, quoting } => {
                        let chosen = source.map_or(items, |source| &items[source - 1..source]);
                        for (index, item) in chosen.iter().enumerate() {
                            match index {
                                0 => {}
                                _ if self.is_shell => word.push(b' '),
                                _ => words.push(std::mem::take(&mut word)),
                            }
                            self.insert(part.of(item), quoting, &mut word);
                        }
                    }
                }
            }
            words.push(word);
        }
        words
    }

    fn insert(&self, item: &[u8], quoting: Quoting, word: &mut BString) {
        if !self.is_shell {
            return word.extend(item);
        }
        let quoted = quote_bytes(item);
        // Inside the user's quotes, step out of them around ours.
        let fence = match quoting {
            Quoting::Single if quoted != item => "'",
            Quoting::Double if quoted != item => "\"",
            _ => "",
        };
        word.extend([fence.as_bytes(), &quoted, fence.as_bytes()].concat());
    }
}

fn pieces(word: &[u8], is_shell: bool) -> Vec<Piece> {
    let mut pieces = Vec::new();
    let mut text = BString::default();
    let mut shell = ShellState::default();
    let mut rest = word;
    while let [byte, after @ ..] = rest {
        // `${1}` and `\{}` belong to the shell.
        let is_taken = is_shell && (text.ends_with(b"$") || shell.is_escaped);
        if *byte == b'{'
            && !is_taken
            && let Some((inside, after)) = after.split_once_str("}")
            && let Some(piece) = placeholder(inside, shell.quoting())
        {
            pieces.extend([Piece::Text(std::mem::take(&mut text)), piece]);
            rest = after;
        } else {
            shell.pass(*byte, text.last().copied());
            text.push(*byte);
            rest = after;
        }
    }
    pieces.push(Piece::Text(text));
    pieces
}

fn placeholder(inside: &[u8], quoting: Quoting) -> Option<Piece> {
    let (digits, modifier) =
        inside.split_at(inside.iter().take_while(|b| b.is_ascii_digit()).count());
    let part = match modifier {
        b"#" if digits.is_empty() => return Some(Piece::Number),
        b"" => Part::Whole,
        b"." => Part::NoExtension,
        b"/" => Part::Base,
        b"//" => Part::Folder,
        b"/." => Part::BareBase,
        _ => return None,
    };
    let source = match digits {
        [] => None,
        _ => Some(digits.to_str().ok()?.parse().ok().filter(|&source| source > 0)?),
    };
    Some(Piece::Item { source, part, quoting })
}

/// Enough of the shell's grammar to know which quotes are open.
#[derive(Default)]
struct ShellState {
    /// The bytes that opened the enclosing quotes and substitutions.
    open: Vec<u8>,
    is_escaped: bool,
}

impl ShellState {
    fn quoting(&self) -> Quoting {
        match self.open.last() {
            Some(b'\'') => Quoting::Single,
            Some(b'"') => Quoting::Double,
            _ => Quoting::Bare,
        }
    }

    fn pass(&mut self, byte: u8, previous: Option<u8>) {
        match (self.open.last(), byte) {
            _ if std::mem::take(&mut self.is_escaped) => {}
            (Some(b'\''), b'\'') | (Some(b'"'), b'"') | (Some(b'`'), b'`') | (Some(b'('), b')') => {
                self.open.pop();
            }
            (Some(b'\''), _) | (Some(b'"'), b'\'') => {}
            (Some(b'"'), b'(') if previous != Some(b'$') => {}
            (_, b'\\') => self.is_escaped = true,
            (_, b'\'' | b'"' | b'`' | b'(') => self.open.push(byte),
            _ => {}
        }
    }
}

impl Part {
    fn of(self, item: &[u8]) -> &[u8] {
        let (folder, base) = item.rsplit_once_str("/").unwrap_or((b".", item));
        let extension = base.rfind_byte(b'.').map_or(0, |dot| base.len() - dot);
        match self {
            Part::Whole => item,
            Part::NoExtension => &item[..item.len() - extension],
            Part::Base => base,
            Part::Folder if folder.is_empty() => b"/",
            Part::Folder => folder,
            Part::BareBase => &base[..base.len() - extension],
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;
    use crate::text::command_line;

    fn fill(words: &[&str], items: &[&str]) -> Command {
        let mut template = Template::parse(
            &words.iter().map(|&w| w.into()).collect::<Vec<_>>(),
            &Files::default(),
        );
        template.expect_sources(items.len()).unwrap();
        template.fill(&items.iter().map(|item| item.as_bytes()).collect::<Vec<_>>(), 7)
    }

    #[test]
    fn placeholders_mean_what_they_do_in_gnu_parallel() {
        let line = |template, items| command_line(&fill(&[template], items));
        let all = "{} {.} {/} {//} {/.} {#}";
        assert_eq!(line(all, &["a.b/c.tar.gz"]), "a.b/c.tar.gz a.b/c.tar c.tar.gz a.b c.tar 7");
        assert_eq!(line(all, &["a.b/c"]), "a.b/c a.b/c c a.b c 7");
        assert_eq!(line("{//} {2//}", &["c", "/d"]), ". / /");
        assert_eq!(line("x {2.} {1}", &["a", "b.c"]), "x b a");
        assert_eq!(line("gzip", &["a b"]), "gzip 'a b'");
        assert_eq!(line("awk '{print}' ${1} {a,b} {}", &["f"]), "awk '{print}' ${1} {a,b} f");
    }

    #[test]
    fn in_an_argv_each_item_is_one_word() {
        let argv = |words: &[&str]| Command::Argv(words.iter().map(|&w| w.into()).collect());
        assert_eq!(fill(&["cp", "{}"], &["a b", "c"]), argv(&["cp", "a b", "c"]));
        assert_eq!(fill(&["gzip", "-9"], &["$x"]), argv(&["gzip", "-9", "$x"]));
    }

    #[test]
    fn bash_reads_an_item_back_unchanged_inside_any_quotes() {
        let templates = ["{}", "'{}'", "\"{}\"", "\"$(printf %s {})\"", "\"$(printf %s \"{}\")\""];
        for item in ["a b", "it's", "\"q\"", "$(exit 1); `x` \\ *", "", "é!"] {
            for template in templates {
                let Command::Shell(line) = fill(&[&format!("printf %s {template}")], &[item])
                else {
                    panic!("one word is shell text");
                };
                let mut bash = std::process::Command::new("bash");
                let output = bash.arg("-c").arg(std::ffi::OsStr::from_bytes(&line)).output();
                assert_eq!(output.unwrap().stdout.as_bstr(), item, "{line}");
            }
        }
    }
}
