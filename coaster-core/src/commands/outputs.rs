//! Reading the kept output of many tasks in few queries, and in flat memory.

use std::collections::{BTreeSet, VecDeque};

use bstr::{BString, ByteSlice};
use coaster_engine::problem::Result;
use coaster_protocol::{Stream, TaskId};
use coaster_service::api::{Cursor, Piece, Run, Wanted};

use super::say;
use super::summary::tell_of_gaps;

/// Of one of a task's streams in its row.
const MAX_TEXT: usize = 1 << 20;

pub(super) struct Outputs {
    wanted: Vec<Wanted>,
    stream: Stream,
    pieces: VecDeque<Piece>,
    /// Absent once all is read.
    next: Option<Cursor>,
    /// The user has been told of these.
    pub(super) lost: BTreeSet<TaskId>,
}

impl Outputs {
    pub(super) fn of(wanted: Vec<Wanted>, stream: Stream) -> Outputs {
        let next = (!wanted.is_empty()).then(Cursor::default);
        Outputs { wanted, stream, pieces: VecDeque::new(), next, lost: BTreeSet::new() }
    }

    /// Each of the wanted must be read to its end, in their order.
    pub(super) async fn next_piece(
        &mut self,
        run: &mut Run,
        of: Wanted,
    ) -> Result<Option<BString>> {
        while let (true, Some(from)) = (self.pieces.is_empty(), self.next) {
            let page = run.outputs(self.wanted.clone(), self.stream, from).await?;
            tell_of_gaps(&run.dir, &page, "warning");
            self.next = page.is_full.then_some(page.next);
            self.lost.extend(page.lost);
            self.pieces = page.pieces.into();
        }
        let is_ours = |Piece { attempt, .. }: &mut Piece| {
            attempt.task == of.task && of.attempt.is_none_or(|number| number == attempt.number)
        };
        Ok(self.pieces.pop_front_if(is_ours).map(|piece| piece.bytes))
    }

    /// All of one, as text. Absent if it is lost.
    pub(super) async fn text(&mut self, run: &mut Run, of: Wanted) -> Result<Option<String>> {
        let limit = if self.stream == Stream::Value { usize::MAX } else { MAX_TEXT };
        let mut bytes = Vec::new();
        while let Some(piece) = self.next_piece(run, of).await? {
            if bytes.len() <= limit {
                bytes.extend_from_slice(&piece);
            }
        }
        if bytes.len() > limit {
            bytes.truncate(limit);
            bytes.extend(b"\n[coaster: cut here, at the 1M of --with-output]\n");
            let (task, dir) = (of.task, run.dir.word());
            let (name, option) = if self.stream == Stream::Stderr {
                ("stderr", " --stderr")
            } else {
                ("stdout", "")
            };
            say(format_args!(
                "warning: the {name} of task {task} is cut at 1M; `coaster output {dir} --task {task}{option}` has it all"
            ));
        }
        Ok((!self.lost.contains(&of.task)).then(|| bytes.to_str_lossy().into_owned()))
    }
}
