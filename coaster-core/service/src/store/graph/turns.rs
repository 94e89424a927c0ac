//! Tasks of one priority start in the order in which they became ready.

use std::collections::BTreeMap;

use coaster_engine::problem::Result;
use coaster_engine::task::QueueKey;
use rusqlite::params;

use super::PAGE;
use crate::store::Store;

impl Store {
    /// `shapes` counts the span's unfinished tasks.
    pub(super) fn give_turn(
        &mut self,
        first: u32,
        last: u32,
        shapes: BTreeMap<QueueKey, u64>,
    ) -> Result<()> {
        self.write(
            "UPDATE spans SET turn = ? WHERE first = ?",
            params![self.graph.turns as i64 + 1, first],
        )?;
        self.graph.turns += u64::from(last - first + 1);
        for (shape, count) in shapes {
            self.graph.held -= count;
            *self.graph.news.ready.entry(shape).or_default() += count;
        }
        Ok(())
    }

    fn release_span(&mut self, first: u32, last: u32) -> Result<()> {
        let mut shapes = BTreeMap::new();
        let mut select = self.db.prepare_cached(
            "SELECT shape FROM tasks WHERE id BETWEEN ? AND ? AND NOT EXISTS (SELECT 1 FROM results WHERE task = id)",
        )?;
        for shape in select.query_map([first, last], |row| row.get(0))? {
            *shapes.entry(QueueKey(shape?)).or_default() += 1;
        }
        drop(select);
        self.give_turn(first, last, shapes)
    }

    /// For a gate that has opened.
    pub(super) fn release(&mut self, first: u32, last: u32) -> Result<()> {
        // The plus keeps SQLite from searching all spans that have no turn.
        let select = "SELECT first, last FROM spans WHERE first BETWEEN ? AND ? AND +turn ISNULL ORDER BY first";
        self.list(select, [first, last])?
            .into_iter()
            .try_for_each(|(first, last)| self.release_span(first, last))
    }

    /// For every span from one on that waits for nothing.
    pub(super) fn release_all_from(&mut self, mut next: u32) -> Result<()> {
        let select =
            "SELECT first, last FROM spans s WHERE turn ISNULL AND first >= ? AND NOT ifnull((
                SELECT unmet > 0 AND g.last >= s.first FROM gates g WHERE g.first <= s.first
                ORDER BY g.first DESC LIMIT 1
            ), false) AND NOT EXISTS (SELECT 1 FROM holds WHERE task = s.first) ORDER BY first LIMIT ?";
        while let page @ [.., (_, end)] = &self.list::<(u32, u32)>(select, [next, PAGE])?[..] {
            page.iter().try_for_each(|&(first, last)| self.release_span(first, last))?;
            next = end + 1;
        }
        Ok(())
    }

    /// Takes these tasks' turns away, and leaves their neighbours theirs.
    pub(super) fn withhold(&mut self, first: u32, last: u32) -> Result<()> {
        for cut in [first, last + 1] {
            self.write(
                "INSERT INTO spans (first, last, turn) SELECT ?1, last, turn + ?1 - first FROM spans
                 WHERE first = (SELECT max(first) FROM spans WHERE first < ?1) AND last >= ?1",
                [cut],
            )?;
            self.write(
                "UPDATE spans SET last = ?1 - 1 WHERE first = (SELECT max(first) FROM spans WHERE first < ?1)",
                [cut],
            )?;
        }
        self.write("UPDATE spans SET turn = NULL WHERE first BETWEEN ? AND ?", [first, last])
    }
}
