//! Where the placeholders of shell text stand. This only chooses how a variable is spelled there,
//! so a mistake cannot make an item into syntax. Where the text is not understood, it says so.

use std::ops::Range;

use bstr::{BString, ByteSlice};

use super::placeholder::Placeholder;
use super::roles::{self, Role, Word};
use crate::input::shells::{is_name, is_one_of, is_script_name, reads_script, starts_script};

const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Quoting {
    Bare,
    Single,
    /// Also in a here-document and in arithmetic, where a value is not split either.
    Double,
    /// `$'…'`
    Escaped,
    /// After the operator of `${NAME…}`.
    Operand,
    Comment,
    Unknown,
}

#[derive(Clone, Debug)]
pub(super) struct Hole {
    pub(super) span: Range<usize>,
    pub(super) placeholder: Placeholder,
    pub(super) quoting: Quoting,
    pub(super) role: Role,
    /// How many command substitutions enclose it.
    pub(super) level: usize,
    /// `quoting` is that within a script in double quotes, which need our variable escaped.
    pub(super) is_escaped: bool,
}

pub(super) struct HereDocument {
    /// The word after `<<`.
    pub(super) opener: Range<usize>,
    pub(super) delimiter: BString,
    pub(super) body: Range<usize>,
    pub(super) closer: Range<usize>,
    pub(super) is_literal: bool,
    strips_tabs: bool,
}

#[derive(Default)]
pub(super) struct Scan {
    pub(super) holes: Vec<Hole>,
    pub(super) documents: Vec<HereDocument>,
    /// A child shell is to expand some of the variables.
    pub(super) is_inherited: bool,
}

pub(super) fn scan(text: &[u8], columns: &[String]) -> Scan {
    scan_within(text, columns, 0)
}

fn scan_within(text: &[u8], columns: &[String], depth: usize) -> Scan {
    let mut scanner = Scanner { text, columns, depth, ..Scanner::default() };
    scanner.commands(None);
    if scanner.is_lost || !scanner.awaited.is_empty() {
        scanner.found.documents.clear();
        scanner.mark_unknown(0);
    }
    scanner.found
}

#[derive(Default)]
struct Scanner<'a> {
    text: &'a [u8],
    columns: &'a [String],
    at: usize,
    depth: usize,
    level: usize,
    found: Scan,
    /// Here-documents whose bodies begin on the next line.
    awaited: Vec<HereDocument>,
    line_feeds_shell: bool,
    /// The command so far is redirected to a file such as `job.sh`.
    writes_script: bool,
    /// The holes in the current command's `<<<`.
    here_string: Range<usize>,
    is_lost: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Parentheses {
    Commands,
    Array,
}

impl<'a> Scanner<'a> {
    fn rest(&self) -> &'a [u8] {
        &self.text[self.at..]
    }

    fn peek(&self) -> Option<u8> {
        self.rest().first().copied()
    }

    fn skip(&mut self, bytes: usize) {
        self.at = self.text.len().min(self.at + bytes);
    }

    fn eat(&mut self, start: &str) -> bool {
        let is_there = self.rest().starts_with_str(start);
        self.skip(if is_there { start.len() } else { 0 });
        is_there
    }

    fn close(&mut self, end: &str) {
        self.is_lost |= !self.eat(end);
    }

    fn mark_unknown(&mut self, first: usize) {
        for hole in &mut self.found.holes[first..] {
            hole.quoting = Quoting::Unknown;
        }
    }

    /// Takes a placeholder, if one is next. `${1}` belongs to the shell.
    fn hole(&mut self, quoting: Quoting) -> bool {
        let found = Placeholder::starting(self.rest(), self.columns);
        let Some((placeholder, length)) = found.filter(|_| !self.text[..self.at].ends_with(b"$"))
        else {
            return false;
        };
        let span = self.at..self.at + length;
        let (role, level) = (Role::Text, self.level);
        let hole = Hole { span, placeholder, quoting, role, level, is_escaped: false };
        self.found.holes.push(hole);
        self.skip(length);
        true
    }

    fn nested(&mut self, read: impl FnOnce(&mut Self)) {
        if self.depth == MAX_DEPTH {
            self.is_lost = true;
            while self.peek().is_some() {
                if !self.hole(Quoting::Unknown) {
                    self.skip(1);
                }
            }
            return;
        }
        self.depth += 1;
        read(self);
        self.depth -= 1;
    }

    fn with_role(&mut self, role: Role, read: impl FnOnce(&mut Self)) {
        let first = self.found.holes.len();
        self.nested(read);
        roles::assign(&mut self.found.holes[first..], role, self.level);
    }

    /// Text in which nothing is special, up to `end`.
    fn literal(&mut self, end: u8, quoting: Quoting) {
        while self.peek().is_some_and(|byte| byte != end) {
            if !self.hole(quoting) {
                let is_escape = quoting == Quoting::Escaped && self.peek() == Some(b'\\');
                self.skip(1 + usize::from(is_escape));
            }
        }
    }

    /// One byte, placeholder, expansion or, if `heeds_quotes`, quotation.
    fn unit(&mut self, quoting: Quoting, heeds_quotes: bool) {
        if self.hole(quoting) {
        } else if self.peek() == Some(b'\\') {
            self.skip(2);
        } else if self.eat("$$") {
        } else if self.rest().starts_with(b"$((") && is_arithmetic(&self.rest()[1..]) {
            self.skip(2);
            self.arithmetic("(", ")");
            self.close(")");
        } else if self.eat("$(") {
            self.substitution();
        } else if self.eat("$[") {
            self.at -= 1;
            self.arithmetic("[", "]");
        } else if self.eat("${") {
            self.nested(|this| this.parameter(quoting == Quoting::Bare));
        } else if self.eat("`") {
            self.nested(|this| this.backticks(quoting == Quoting::Double));
        } else if heeds_quotes && self.eat("$'") {
            self.literal(b'\'', Quoting::Escaped);
            self.close("'");
        } else if heeds_quotes && self.eat("'") {
            self.literal(b'\'', Quoting::Single);
            self.close("'");
        } else if heeds_quotes && self.eat("\"") {
            while self.peek().is_some_and(|byte| byte != b'"') {
                self.unit(Quoting::Double, false);
            }
            self.close("\"");
        } else {
            self.skip(1);
        }
    }

    fn substitution(&mut self) {
        let outer = std::mem::take(&mut self.awaited);
        self.level += 1;
        self.nested(|this| this.commands(Some(Parentheses::Commands)));
        self.level -= 1;
        self.is_lost |= !std::mem::replace(&mut self.awaited, outer).is_empty();
    }

    /// From an opening bracket to its match.
    fn arithmetic(&mut self, open: &str, close: &str) {
        self.with_role(if open == "[" { Role::Subscript } else { Role::Number }, |this| {
            this.close(open);
            while this.peek().is_some() && !this.rest().starts_with_str(close) {
                match this.peek() {
                    Some(b'(') if this.depth < MAX_DEPTH => this.arithmetic("(", ")"),
                    Some(b'[') if this.depth < MAX_DEPTH => this.arithmetic("[", "]"),
                    _ => this.unit(Quoting::Double, true),
                }
            }
            this.close(close);
        });
    }

    /// After `${`.
    fn parameter(&mut self, is_bare: bool) {
        let _ = self.eat("!") || self.eat("#");
        let start = self.at;
        while let Some(byte) = self.peek() {
            let is_special = self.at == start && b"@*?-$".contains(&byte);
            if is_name(&byte) || is_special {
                self.skip(1);
            } else if !self.hole(Quoting::Unknown) {
                break;
            }
        }
        if self.peek() == Some(b'[') {
            self.arithmetic("[", "]");
        }
        let is_offset = matches!(self.rest(), [b':', next, ..] if !b"-=?+".contains(next));
        let is_pattern = self.peek().is_some_and(|byte| b"#%/^,".contains(&byte));
        let first = self.found.holes.len();
        let mut is_unclear = self.peek() == Some(b'@');
        self.with_role(if is_offset { Role::Number } else { Role::Text }, |this| {
            while this.peek().is_some_and(|byte| byte != b'}') {
                // Within double quotes, shells differ on what this one does.
                is_unclear |= this.peek() == Some(b'\'') && !is_bare && !is_pattern;
                this.unit(if is_offset { Quoting::Double } else { Quoting::Operand }, true);
            }
        });
        self.close("}");
        if is_unclear {
            self.mark_unknown(first);
        }
    }

    /// After the first. The shell drops one layer of backslashes before it reads the commands.
    fn backticks(&mut self, is_quoted: bool) {
        let (mut inner, mut places) = (Vec::new(), Vec::new());
        while self.peek().is_some_and(|byte| byte != b'`') {
            if let [b'\\', next, ..] = self.rest()
                && (b"$`\\".contains(next) || (is_quoted && *next == b'"'))
            {
                self.skip(1);
            }
            inner.push(self.text[self.at]);
            places.push(self.at);
            self.skip(1);
        }
        self.close("`");
        let Scan { holes, documents, is_inherited } = scan_within(&inner, self.columns, self.depth);
        self.found.is_inherited |= is_inherited;
        let first = self.found.holes.len();
        self.found.holes.extend(holes.into_iter().map(|hole| {
            let start = places[hole.span.start];
            Hole {
                span: start..start + hole.span.len(),
                level: hole.level + self.level + 1,
                ..hole
            }
        }));
        if !documents.is_empty() || self.found.holes[first..].iter().any(|hole| hole.is_escaped) {
            self.mark_unknown(first);
        }
    }

    fn word(&mut self) -> Word<'a> {
        let (start, first) = (self.at, self.found.holes.len());
        while let Some(byte) = self.peek() {
            if self.eat("<(") || self.eat(">(") {
                self.substitution();
            } else if self.eat("=(") {
                self.nested(|this| this.commands(Some(Parentheses::Array)));
            } else if b" \t\n;&|()<>".contains(&byte) {
                break;
            } else {
                self.unit(Quoting::Bare, true);
            }
        }
        Word { text: &self.text[start..self.at], start, holes: first..self.found.holes.len() }
    }

    /// Up to the end of the text, or past the `)` that ends them.
    fn commands(&mut self, within: Option<Parentheses>) {
        let is_array = within == Some(Parentheses::Array);
        let (mut words, mut open_cases, mut is_in_test) = (Vec::<Word>::new(), 0_usize, false);
        while let Some(byte) = self.peek() {
            if self.eat(" ") || self.eat("\t") || self.eat("\\\n") {
            } else if byte == b'#' {
                self.literal(b'\n', Quoting::Comment);
            } else if is_in_test && b"\n&|()<>".contains(&byte) {
                self.skip(1);
            } else if self.rest().starts_with(b"((") && is_arithmetic(self.rest()) {
                self.arithmetic("(", ")");
                words.clear();
            } else if matches!(self.rest(), [b'<' | b'>', next, ..] if *next != b'(')
                || self.rest().starts_with(b"&>")
            {
                self.redirection();
            } else if b"\n;&|()<>".contains(&byte)
                && !matches!(self.rest(), [b'<' | b'>', b'(', ..])
            {
                self.end_command(&mut words, is_array);
                is_in_test = false;
                self.skip(1);
                match byte {
                    b'\n' => self.document_bodies(),
                    b'(' => self.nested(|this| this.commands(Some(Parentheses::Commands))),
                    b')' if open_cases > 0 => {}
                    b')' if within.is_some() => return,
                    b')' => self.is_lost = true,
                    _ => {}
                }
            } else {
                let word = self.word();
                let is_first = words.is_empty() && !is_array;
                let before = |back| words.len().checked_sub(back).map(|at: usize| words[at].text);
                match word.text {
                    b"case" if is_first => open_cases += 1,
                    b"esac" if is_first || (words.len() == 3 && before(3) == Some(b"case")) => {
                        open_cases = open_cases.saturating_sub(1);
                    }
                    b"[[" if is_first => is_in_test = true,
                    b"]]" => is_in_test = false,
                    b"{" if before(2) == Some(b"function") => {
                        words.clear();
                        continue;
                    }
                    _ if is_first && is_one_of(word.text, KEYWORDS) => continue,
                    _ => {}
                }
                words.push(word);
            }
        }
        self.end_command(&mut words, is_array);
        self.is_lost |= within.is_some() || open_cases > 0 || is_in_test;
    }

    fn end_command(&mut self, words: &mut Vec<Word>, is_array: bool) {
        let texts: Vec<&[u8]> = words.iter().map(|word| word.text).collect();
        let writes_script = std::mem::take(&mut self.writes_script);
        if !self.awaited.is_empty() {
            self.line_feeds_shell |= writes_script || reads_script(&texts);
        }
        let here_string = std::mem::take(&mut self.here_string);
        if !here_string.is_empty() && reads_script(&texts) {
            roles::assign(&mut self.found.holes[here_string], Role::Code, self.level);
        }
        roles::assign_in_command(words, is_array, &mut self.found.holes, self.level);
        if let Some(index) = roles::inner_script(&texts) {
            self.nested(|this| this.inner_script(&words[index]));
        }
        words.clear();
    }

    /// As in `sh -c 'echo {}'`, where it is for the inner shell to expand our variables.
    fn inner_script(&mut self, word: &Word) {
        let Some(script) = roles::unquoted(word.text) else { return };
        let Scan { holes, documents, is_inherited } =
            scan_within(&script, self.columns, self.depth);
        if holes.len() != word.holes.len() || !documents.is_empty() {
            return;
        }
        let is_escaped = word.text.starts_with(b"\"");
        for (hole, inner) in self.found.holes[word.holes.clone()].iter_mut().zip(holes) {
            if !roles::is_command(&script, &inner.span) {
                hole.quoting = if is_inherited { Quoting::Unknown } else { inner.quoting };
                hole.role = inner.role;
                hole.is_escaped = is_escaped;
                self.found.is_inherited = true;
            }
        }
    }

    fn redirection(&mut self) {
        let is_string = self.eat("<<<");
        let is_document = !is_string && self.eat("<<");
        let strips_tabs = is_document && self.eat("-");
        let is_duplication = self.eat(">&");
        let _ = is_document || ["&>>", "&>", ">>", ">|", "<&", "<>"].iter().any(|it| self.eat(it));
        if !is_document && matches!(self.rest(), [b'<' | b'>', next, ..] if *next != b'(') {
            self.skip(1);
        }
        while self.eat(" ") || self.eat("\t") {}
        let word = self.word();
        self.writes_script |= is_script_name(word.text);
        if is_string {
            self.here_string = word.holes;
        } else if is_duplication {
            // Bash expands this word twice.
            roles::assign(&mut self.found.holes[word.holes], Role::Evaluated, self.level);
        } else if is_document {
            let delimiter = shlex::bytes::split(word.text).and_then(|mut words| words.pop());
            self.is_lost |= delimiter.is_none() || !word.holes.is_empty();
            self.awaited.push(HereDocument {
                opener: word.start..self.at,
                delimiter: delimiter.unwrap_or_default().into(),
                body: 0..0,
                closer: 0..0,
                is_literal: word.text.find_byteset(b"'\"\\").is_some(),
                strips_tabs,
            });
        }
    }

    fn document_bodies(&mut self) {
        let feeds_shell = std::mem::take(&mut self.line_feeds_shell);
        for mut document in std::mem::take(&mut self.awaited) {
            let (whole, start, first) = (self.text, self.at, self.found.holes.len());
            let (mut end, mut is_continued) = (start, false);
            for line in self.rest().split_inclusive(|&byte| byte == b'\n') {
                let text = line.strip_suffix(b"\n").unwrap_or(line);
                let tabs = text.iter().take_while(|&&byte| document.strips_tabs && byte == b'\t');
                if text[tabs.count()..] == document.delimiter && !is_continued {
                    document.closer = end..end + text.len();
                    break;
                }
                let backslashes = text.iter().rev().take_while(|&&byte| byte == b'\\').count();
                is_continued = !document.is_literal && backslashes % 2 == 1;
                end += line.len();
            }
            self.is_lost |= end == whole.len();
            document.body = start..end;
            self.text = &whole[..end];
            while let Some(byte) = self.peek() {
                if !document.is_literal {
                    self.unit(Quoting::Double, false);
                } else if !self.hole(Quoting::Double) {
                    self.skip(if byte == b'\\' { 2 } else { 1 });
                }
            }
            self.text = whole;
            if feeds_shell || starts_script(&whole[start..end]) {
                self.nested(|this| this.script_body(start..end, first));
            }
            self.skip(document.closer.len() + 1);
            self.found.documents.push(document);
        }
    }

    /// A here-document that another shell will read.
    fn script_body(&mut self, body: Range<usize>, first: usize) {
        let inner = scan_within(&self.text[body.clone()], self.columns, self.depth).holes;
        for hole in self.found.holes[first..].iter_mut().filter(|hole| hole.level == self.level) {
            let at =
                inner.binary_search_by_key(&(hole.span.start - body.start), |it| it.span.start);
            match at.map(|at| inner[at].quoting) {
                Ok(Quoting::Bare) => hole.role = Role::InScript { is_bare: true },
                Ok(Quoting::Single | Quoting::Double | Quoting::Comment) => {
                    hole.role = Role::InScript { is_bare: false };
                }
                _ => hole.quoting = Quoting::Unknown,
            }
        }
    }
}

/// Those that a command may follow.
const KEYWORDS: &str = "if then elif else while until do ! { time coproc";

/// Whether `((` opens arithmetic, which closes with `))`, and not two subshells.
fn is_arithmetic(text: &[u8]) -> bool {
    let mut depth = 0;
    let end = text[1..].iter().position(|&byte| {
        depth += i32::from(byte == b'(') - i32::from(byte == b')');
        depth == 0
    });
    end.is_some_and(|end| text.get(end + 2) == Some(&b')'))
}
