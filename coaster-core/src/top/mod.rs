//! `coaster top`. The run is read apart from the keys, so a core that is slow does not freeze it.

mod draw;
mod panes;
mod view;

use std::convert::Infallible;
use std::time::{Duration, Instant};

use coaster_engine::problem::Result;
use coaster_protocol::TaskId;
use coaster_service::api::{Glimpse, Run, RunDir};
use coaster_service::driver::Signals;
use draw::Focus;
use panes::Pane;
use ratatui::buffer::Buffer;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::Widget;
use ratatui::{DefaultTerminal, Frame};
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, sleep_until, timeout};
use unicode_width::UnicodeWidthStr;
use view::{View, Watcher};

use crate::phrases::{one_cell, roughly};

const INTERVAL: Duration = Duration::from_secs(1);
const STALE: Duration = Duration::from_secs(5);
/// Of each stream, in a task's own view.
const OUTPUT_BYTES: usize = 64 << 10;
const PAGE: isize = 10;

/// One picture as plain text.
pub(crate) async fn picture(run: Run) -> Result<String> {
    let mut watcher = Watcher::start(run).await?;
    watcher.examine().await;
    let size =
        |name, usual| std::env::var(name).ok().and_then(|it| it.parse().ok()).unwrap_or(usual);
    let area = Rect::new(0, 0, size("COLUMNS", 100).clamp(1, 1000), size("LINES", 40).min(1000));
    let mut buffer = Buffer::empty(area);
    draw::overview(&watcher.view, &panes::all(&watcher.view), None, area, &mut buffer);
    let lines = buffer.content.chunks(area.width.into()).map(|cells| {
        let (mut line, mut column) = (String::new(), 0);
        while let Some(cell) = cells.get(column) {
            line += cell.symbol();
            column += cell.symbol().width().max(1);
        }
        line.trim_end().to_owned() + "\n"
    });
    Ok(String::from_iter(lines).trim_end().to_owned() + "\n")
}

/// Until the user quits.
pub(crate) async fn watch(run: Run) -> Result<()> {
    let (dir, watcher) = (run.dir.clone(), Watcher::start(run).await?);
    let (views, seen) = watch::channel((watcher.view.clone(), Instant::now()));
    let ((opened, wanted), (glimpses, shown)) = (watch::channel(None), watch::channel(None));
    let (signals, mut terminal) = (Signals::catch()?, ratatui::try_init()?);
    let screen = Screen { views: seen, glimpses: shown, opened, focus: None, scrolled: 0 };
    let outcome = tokio::select! {
        quit = screen.run(&mut terminal) => quit,
        failed = keep_reading(watcher, views) => failed.map(drop),
        failed = follow_output(dir, wanted, glimpses) => failed.map(drop),
        () = signals.any() => Ok(()),
    };
    // Where the terminal has gone, dropping it would panic in saying so.
    let _ = terminal.show_cursor();
    std::mem::forget(terminal);
    let _ = ratatui::try_restore();
    outcome
}

async fn keep_reading(
    mut watcher: Watcher,
    views: watch::Sender<(View, Instant)>,
) -> Result<Infallible> {
    loop {
        let due = Instant::now() + INTERVAL;
        watcher.examine().await;
        views.send_replace((watcher.view.clone(), Instant::now()));
        sleep_until(due.into()).await;
        watcher.refresh().await?;
        views.send_replace((watcher.view.clone(), Instant::now()));
    }
}

async fn follow_output(
    dir: RunDir,
    mut wanted: watch::Receiver<Option<TaskId>>,
    glimpses: watch::Sender<Option<Glimpse>>,
) -> Result<Infallible> {
    let mut run = Run::open(dir).await?;
    loop {
        let task = *wanted.borrow_and_update();
        glimpses.send_replace(match task {
            Some(task) => run.glimpses(&[task], OUTPUT_BYTES).await?.pop(),
            None => None,
        });
        let _ = timeout(INTERVAL, wanted.changed()).await;
    }
}

struct Screen {
    views: watch::Receiver<(View, Instant)>,
    glimpses: watch::Receiver<Option<Glimpse>>,
    /// The task whose output is shown.
    opened: watch::Sender<Option<TaskId>>,
    /// Until a key is pressed, it is on the failed tasks if there are any, and else on the slowest.
    focus: Option<Focus>,
    scrolled: usize,
}

impl Screen {
    async fn run(mut self, terminal: &mut DefaultTerminal) -> Result<()> {
        let (sender, mut events) = mpsc::channel(64);
        let read =
            move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {};
        std::thread::Builder::new().name("keys".to_owned()).spawn(read)?;
        loop {
            let (view, read) = self.views.borrow_and_update().clone();
            let panes = panes::all(&view);
            let mut focus = self
                .focus
                .unwrap_or(Focus { pane: if view.failed.is_empty() { 2 } else { 3 }, row: 0 });
            focus.row = focus.row.min(panes[focus.pane].entries.len().saturating_sub(1));
            terminal.draw(|frame| self.draw(frame, (&view, read), &panes, focus))?;
            tokio::select! {
                event = events.recv() => match event {
                    Some(Event::Key(key)) if !self.press(key, &panes, focus) => return Ok(()),
                    Some(_) => {}
                    None => return Ok(()),
                },
                _ = self.views.changed() => {}
                _ = self.glimpses.changed() => {}
                () = sleep(INTERVAL) => {}
            }
        }
    }

    fn draw(
        &self,
        frame: &mut Frame,
        (view, read): (&View, Instant),
        panes: &[Pane; 4],
        focus: Focus,
    ) {
        let [body, footer] = Layout::vertical([Fill(1), Length(1)]).areas(frame.area());
        let (buffer, opened) = (frame.buffer_mut(), *self.opened.borrow());
        let keys = match self.glimpses.borrow().as_ref().filter(|it| Some(it.row.id) == opened) {
            Some(glimpse) => {
                draw::output(glimpse, self.scrolled, body, buffer);
                format!(
                    "↑↓ scroll   Esc back   all of it: coaster output {} --task {}",
                    one_cell(&view.name),
                    glimpse.row.id
                )
            }
            None => {
                draw::overview(view, panes, Some(focus), body, buffer);
                "Tab next pane   ↑↓ choose   Enter show a task's output   q quit".to_owned()
            }
        };
        match read.elapsed() {
            age if age > STALE => Line::from(format!(
                "The run has not answered for {}.   q quit",
                roughly(age.as_secs_f64())
            ))
            .red(),
            _ => Line::from(keys).dim(),
        }
        .render(footer, buffer);
    }

    /// Returns whether to go on.
    fn press(
        &mut self,
        KeyEvent { code, modifiers, .. }: KeyEvent,
        panes: &[Pane; 4],
        mut focus: Focus,
    ) -> bool {
        let is_open = self.opened.borrow().is_some();
        let step = match code {
            KeyCode::Up | KeyCode::Char('k') => -1,
            KeyCode::Down | KeyCode::Char('j') => 1,
            KeyCode::PageUp => -PAGE,
            KeyCode::PageDown => PAGE,
            _ => 0,
        };
        match code {
            KeyCode::Char('c') if modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Esc | KeyCode::Enter | KeyCode::Char('q') if is_open => {
                self.opened.send_replace(None);
            }
            _ if is_open => self.scrolled = self.scrolled.saturating_add_signed(-step),
            KeyCode::Esc | KeyCode::Char('q') => return false,
            KeyCode::Tab | KeyCode::Right => focus = Focus { pane: (focus.pane + 1) % 4, row: 0 },
            KeyCode::BackTab | KeyCode::Left => {
                focus = Focus { pane: (focus.pane + 3) % 4, row: 0 }
            }
            KeyCode::Enter => {
                self.scrolled = 0;
                self.opened
                    .send_replace(panes[focus.pane].entries.get(focus.row).and_then(|it| it.task));
            }
            _ => focus.row = focus.row.saturating_add_signed(step),
        }
        self.focus = Some(focus);
        true
    }
}
