//! Laying `top` out: four panes stacked in a narrow terminal, and two by two in a wide one.

use coaster_service::api::Glimpse;
use ratatui::buffer::Buffer;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{
    Block, Borders, LineGauge, Paragraph, Row, StatefulWidget, Table, TableState, Widget, Wrap,
};
use unicode_width::UnicodeWidthStr;

use super::panes::Pane;
use super::view::View;
use crate::phrases::{self, age, counts, date, hours, label, lines, one_cell, roughly};

const WIDE: u16 = 150;
const HEADER: u16 = 3;

/// Which pane has the keys, and which of its rows.
#[derive(Clone, Copy)]
pub(super) struct Focus {
    pub(super) pane: usize,
    pub(super) row: usize,
}

pub(super) fn overview(
    view: &View,
    panes: &[Pane; 4],
    focus: Option<Focus>,
    area: Rect,
    to: &mut Buffer,
) {
    let [top, body] = Layout::vertical([Length(HEADER), Fill(1)]).areas(area);
    header(view, top, to);
    let focused = focus.map(|it| it.pane);
    let areas = if area.width >= WIDE {
        let [left, right] = Layout::horizontal([Fill(1), Fill(1)]).spacing(2).areas(body);
        let need = |first: usize| {
            panes[first..][..2].iter().map(|it| height(it, left.width)).max().unwrap_or(0)
        };
        let heights = share(&[need(0), need(2)], body.height, focused.map(|it| it / 2));
        let [left, right] = [left, right]
            .map(|side| Layout::vertical(heights.iter().copied().map(Length)).split(side));
        vec![left[0], right[0], left[1], right[1]]
    } else {
        let heights =
            share(&panes.each_ref().map(|it| height(it, body.width)), body.height, focused);
        Layout::vertical(heights.into_iter().map(Length)).split(body).to_vec()
    };
    for (index, (pane, area)) in panes.iter().zip(areas).enumerate() {
        table(pane, focus.filter(|it| it.pane == index).map(|it| it.row), area, to);
    }
}

fn header(view: &View, area: Rect, to: &mut Buffer) {
    let [title, bar, tally] = Layout::vertical([Length(1); 3]).areas(area);
    let (account, tasks) = (&view.account, view.status.status.tasks);
    let time = account.ended.map_or(age(account.created), |end| roughly(end - account.created));
    let reason = view.status.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
    let facts = format!(
        "  {}{reason}, started {}, {time}, {} core-hours",
        phrases::state(view.status.state),
        date(account.created),
        hours(account.core_hours()),
    );
    Line::from(vec![one_cell(&view.name).bold(), one_cell(&facts).into()]).render(title, to);
    let pace = String::from_iter(view.pace.iter().flatten().map(|part| format!(", {part}")));
    LineGauge::default()
        .ratio(tasks.finished() as f64 / tasks.total().max(1) as f64)
        .label(format!("{}/{}{pace}", tasks.finished(), tasks.total()))
        .filled_symbol("█")
        .unfilled_symbol("░")
        .filled_style(Style::new().green())
        .render(bar, to);
    Line::from(counts(tasks)).render(tally, to);
}

/// Words wrap a little before a line is full.
fn note_lines(pane: &Pane, width: u16) -> u16 {
    let lines = |note: &String| {
        if note.width() <= width.into() {
            1
        } else {
            (note.width() + 10).div_ceil(width.max(1).into())
        }
    };
    pane.notes.iter().map(lines).sum::<usize>().min(200) as u16
}

fn height(pane: &Pane, width: u16) -> u16 {
    1 + note_lines(pane, width) + u16::from(!pane.entries.is_empty()) + pane.entries.len() as u16
}

/// Deals `room` out in turns, so that each gets what it needs or a fair part. One gets two a turn.
fn share(needs: &[u16], mut room: u16, favourite: Option<usize>) -> Vec<u16> {
    let mut shares = vec![0; needs.len()];
    let turns = room;
    for _ in 0..turns {
        for index in (0..needs.len()).chain(favourite) {
            if room > 0 && shares[index] < needs[index] {
                shares[index] += 1;
                room -= 1;
            }
        }
    }
    shares
}

fn table(pane: &Pane, selected: Option<usize>, area: Rect, to: &mut Buffer) {
    let style = if selected.is_some() { Style::new().cyan().bold() } else { Style::new() };
    let block = Block::new()
        .borders(Borders::TOP)
        .border_style(style)
        .title(format!("{} ", pane.title).bold());
    let inner = block.inner(area);
    block.render(area, to);
    let note_lines = note_lines(pane, area.width).min(inner.height.saturating_sub(2).max(1));
    let [notes, rows] = Layout::vertical([Length(note_lines), Fill(1)]).areas(inner);
    Paragraph::new(pane.notes.join("\n")).wrap(Wrap { trim: true }).render(notes, to);

    // A column with nothing in it is left out, and the widest are the first to be cut.
    let widest =
        |column: usize| pane.entries.iter().map(|it| it.cells[column].width()).max().unwrap_or(0);
    let columns = Vec::from_iter((0..pane.heading.len()).filter(|&column| widest(column) > 0));
    let needs = Vec::from_iter(
        columns.iter().map(|&it| widest(it).max(pane.heading[it].len()).min(1000) as u16),
    );
    let gap = if area.width >= 90 { 2 } else { 1 };
    let widths = share(
        &needs,
        area.width.saturating_sub(gap * columns.len().saturating_sub(1) as u16),
        None,
    );
    let entries = pane.entries.iter().map(|entry| {
        let style = if entry.needs_a_look { Style::new().yellow() } else { Style::new() };
        Row::new(columns.iter().map(|&column| &*entry.cells[column])).style(style)
    });
    let table = Table::new(entries, widths.into_iter().map(Length))
        .header(Row::new(columns.iter().map(|&column| pane.heading[column])).dim())
        .column_spacing(gap)
        .row_highlight_style(Style::new().reversed());
    StatefulWidget::render(table, rows, to, &mut TableState::default().with_selected(selected));
}

/// The ends of a task's streams, but for their last `scrolled` lines.
pub(super) fn output(
    Glimpse { row, stdout, stderr }: &Glimpse,
    scrolled: usize,
    area: Rect,
    to: &mut Buffer,
) {
    let [top, body] = Layout::vertical([Length(2), Fill(1)]).areas(area);
    let error = row.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    let host = row.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
    let title = one_cell(&format!(
        "task {}, attempt {}{host}: {}{error}",
        row.id,
        row.attempts,
        row.state.name()
    ));
    Paragraph::new(vec![Line::from(title).bold(), Line::from(label(row, 1000))]).render(top, to);
    let streams = [("stdout ", stdout), ("stderr ", stderr)].map(|(name, bytes)| {
        let all = lines(bytes.trim_ascii_end()).flat_map(|line| cut_up(&line, area.width.into()));
        (name, Vec::from_iter(all))
    });
    let heights = share(
        &streams.each_ref().map(|(_, lines)| 1 + lines.len().min(10_000) as u16),
        body.height,
        None,
    );
    let areas = Layout::vertical(heights.into_iter().map(Length)).split(body);
    for ((name, lines), &area) in streams.into_iter().zip(areas.iter()) {
        let first =
            lines.len().saturating_sub(usize::from(area.height.saturating_sub(1)) + scrolled);
        let shown = Vec::from_iter(lines.into_iter().skip(first).map(Line::from));
        Paragraph::new(shown)
            .block(Block::new().borders(Borders::TOP).title(name))
            .render(area, to);
    }
}

fn cut_up(line: &str, width: usize) -> Vec<String> {
    let (mut parts, mut used) = (vec![String::new()], 0);
    for character in line.chars() {
        let own = unicode_width::UnicodeWidthChar::width(character).unwrap_or(0);
        used += own;
        match parts.last_mut().filter(|_| used <= width) {
            Some(part) => part.push(character),
            None => {
                used = own;
                parts.push(character.into());
            }
        }
    }
    parts
}
