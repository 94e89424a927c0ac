//! The tasks that run, and the room, slot numbers and GPUs that they leave free.

use std::collections::{BTreeMap, BTreeSet};

use coaster_protocol::{Assignment, GpuLabel, Layout, Size};

use super::Start;

#[derive(Default)]
pub(super) struct Slots {
    capacity: Size,
    used: Size,
    /// Slot 1 comes first.
    slots: Vec<Option<Start>>,
    free_slots: BTreeSet<usize>,
    /// The one that has been free the longest comes first.
    free_gpus: Vec<usize>,
    /// Each shared GPU's place, and how many tasks are on it.
    shared_gpus: BTreeMap<GpuLabel, (usize, u32)>,
}

impl Slots {
    pub(super) fn resize(&mut self, capacity: Size) {
        let is_free = |gpu: &usize| !self.running().any(|(_, task)| task.gpus.contains(gpu));
        self.free_gpus = (0..capacity.gpus as usize).filter(is_free).collect();
        self.capacity = capacity;
    }

    pub(super) fn room(&self) -> Size {
        self.capacity
            .minus(self.used)
            .minus(Size { gpus: self.shared_gpus.len() as u32, ..Size::default() })
    }

    /// What the task would take of the room. The first on a shared GPU takes that GPU.
    pub(super) fn size_of(&self, Assignment { size, layout, .. }: &Assignment) -> Size {
        match layout.as_ref().and_then(Layout::shared_gpu) {
            Some(label) if !self.shared_gpus.contains_key(&label) => Size { gpus: 1, ..*size },
            _ => *size,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.free_slots.len() == self.slots.len()
    }

    pub(super) fn running(&self) -> impl Iterator<Item = (usize, &Start)> {
        (1..).zip(&self.slots).filter_map(|(slot, task)| Some((slot, task.as_ref()?)))
    }

    /// The slot and the GPUs that a task would get if it started now.
    pub(super) fn offer(&self, assignment: &Assignment) -> (usize, Vec<usize>) {
        let slot = self.free_slots.first().copied().unwrap_or(self.slots.len() + 1);
        let label = assignment.layout.as_ref().and_then(Layout::shared_gpu);
        let shared = label.and_then(|label| Some(self.shared_gpus.get(&label)?.0));
        let new = self.free_gpus.iter().copied().take(self.size_of(assignment).gpus as usize);
        (slot, new.chain(shared).collect())
    }

    pub(super) fn occupy(&mut self, start: Start) {
        let Start { assignment, slot, gpus, .. } = &start;
        if !self.free_slots.remove(slot) {
            self.slots.push(None);
        }
        self.free_gpus.retain(|gpu| !gpus.contains(gpu));
        if let Some(label) = assignment.layout.as_ref().and_then(Layout::shared_gpu) {
            self.shared_gpus.entry(label).or_insert((gpus[0], 0)).1 += 1;
        }
        self.used = self.used.plus(assignment.size);
        let place = slot - 1;
        self.slots[place] = Some(start);
    }

    pub(super) fn vacate(&mut self, slot: usize) -> Option<Start> {
        let running = self.slots[slot - 1].take()?;
        self.used = self.used.minus(running.assignment.size);
        self.free_slots.insert(slot);
        if let Some(label) = running.assignment.layout.as_ref().and_then(Layout::shared_gpu) {
            self.shared_gpus.entry(label).and_modify(|(_, tasks)| *tasks -= 1);
            self.shared_gpus.retain(|_, (_, tasks)| *tasks > 0);
            if self.shared_gpus.contains_key(&label) {
                return Some(running);
            }
        }
        self.free_gpus.extend(&running.gpus);
        Some(running)
    }
}
