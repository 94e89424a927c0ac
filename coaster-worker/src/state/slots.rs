//! The tasks that run, and the room, slot numbers and GPUs that they leave free.

use std::collections::BTreeSet;

use coaster_protocol::{AttemptId, Size};

use super::{Start, Ticket};

#[derive(Default)]
pub(super) struct Slots {
    capacity: Size,
    used: Size,
    /// Slot 1 comes first.
    slots: Vec<Option<Running>>,
    free_slots: BTreeSet<usize>,
    /// The one that has been free the longest comes first.
    free_gpus: Vec<usize>,
}

pub(super) struct Running {
    pub(super) attempt: AttemptId,
    pub(super) ticket: Option<Ticket>,
    size: Size,
    gpus: Vec<usize>,
}

impl Slots {
    pub(super) fn resize(&mut self, capacity: Size) {
        let is_free = |gpu: &usize| !self.running().any(|(_, task)| task.gpus.contains(gpu));
        self.free_gpus = (0..capacity.gpus as usize).filter(is_free).collect();
        self.capacity = capacity;
    }

    pub(super) fn room(&self) -> Size {
        self.capacity.minus(self.used)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.free_slots.len() == self.slots.len()
    }

    pub(super) fn running(&self) -> impl Iterator<Item = (usize, &Running)> {
        (1..).zip(&self.slots).filter_map(|(slot, task)| Some((slot, task.as_ref()?)))
    }

    /// The slot and the GPUs that a task would get if it started now.
    pub(super) fn offer(&self, size: Size) -> (usize, Vec<usize>) {
        let slot = self.free_slots.first().copied().unwrap_or(self.slots.len() + 1);
        (slot, self.free_gpus.iter().copied().take(size.gpus as usize).collect())
    }

    pub(super) fn occupy(&mut self, Start { assignment, slot, gpus, ticket, .. }: Start) {
        if !self.free_slots.remove(&slot) {
            self.slots.push(None);
        }
        self.free_gpus.drain(..gpus.len());
        self.used = self.used.plus(assignment.size);
        self.slots[slot - 1] =
            Some(Running { attempt: assignment.attempt, ticket, size: assignment.size, gpus });
    }

    pub(super) fn vacate(&mut self, slot: usize) -> Option<Running> {
        let running = self.slots[slot - 1].take()?;
        self.used = self.used.minus(running.size);
        self.free_slots.insert(slot);
        self.free_gpus.extend(&running.gpus);
        Some(running)
    }
}
