//! Doubts about the input. Each kind is told once, however many tasks raise it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use coaster_engine::problem::Problem;

#[derive(Clone, Copy)]
pub(super) enum Doubt {
    NoTasks,
    CarriageReturns,
    BlanksAroundItem,
    CommentAsItem,
    NotATaskList,
    ForeignVariable,
    ForeignPlaceholder,
    ItemsInComment,
    ItemReadAsCode,
    IdleDirectives,
    OnlySubmits,
    SharedOutput,
    OutputHoldsRun,
    DecimalComma,
    UnitsRow,
    TotalRow,
    ColumnAsVariable,
    ColumnWithoutTable,
    NumberInHeader,
    Thousands,
    UnevenLists,
    OperatorAsArgument,
}

#[derive(Clone)]
pub struct Warnings {
    tell: Arc<dyn Fn(Problem) + Send + Sync>,
    told: Arc<AtomicU32>,
}

impl Warnings {
    pub fn to(tell: impl Fn(Problem) + Send + Sync + 'static) -> Warnings {
        Warnings { tell: Arc::new(tell), told: Arc::default() }
    }

    pub(super) fn has_told(&self, doubt: Doubt) -> bool {
        self.told.load(Ordering::Relaxed) & 1 << doubt as u32 != 0
    }

    pub(super) fn once(&self, doubt: Doubt, problem: impl FnOnce() -> Problem) {
        if !self.has_told(doubt) {
            self.told.fetch_or(1 << doubt as u32, Ordering::Relaxed);
            (self.tell)(problem());
        }
    }
}
