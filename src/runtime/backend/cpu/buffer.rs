//! The engine's memory. Every buffer is asked for here, so a dry run can record it in its place.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, anyhow};
use rayon::prelude::*;

use super::Cpu;
use crate::trace::ledger::{Element, Entry, Label, bytes_of};
use crate::util::units;

/// Empty in a dry run.
pub struct Buffer<T = f32> {
    values: Vec<T>,
    _entry: Option<Entry>,
}

/// One row of floats for each thread that can work at once.
pub struct Scratch {
    rows: Buffer,
    width: usize,
}

impl Cpu {
    /// Whether kernels return as soon as they have their buffers.
    pub(super) fn is_dry(&self) -> bool {
        self.ledger.is_some()
    }

    /// Zeroed memory for `shape` values of `element`, to be used as values of `T`.
    pub(super) fn allocate<T: bytemuck::Zeroable>(
        &self,
        label: Label,
        shape: &[usize],
        element: Element,
    ) -> Result<Buffer<T>> {
        if let Some(ledger) = &self.ledger {
            let entry = ledger.record(label, shape, element);
            return Ok(Buffer { values: Vec::new(), _entry: Some(entry) });
        }
        let bytes = bytes_of(shape, element);
        let len = usize::try_from(bytes / size_of::<T>() as u64).unwrap_or(usize::MAX);
        let values = bytemuck::try_zeroed_vec(len).map_err(|()| {
            let size = units::signed_size(bytes as f64);
            anyhow!(
                "cannot allocate {size} for the {}: `ssd-bench estimate --budget` gives the longest prompt that fits",
                label.name
            )
        })?;
        Ok(values.into())
    }

    pub(super) fn floats(&self, label: Label, shape: &[usize]) -> Result<Buffer> {
        self.allocate(label, shape, Element::F32)
    }

    /// For `tasks` tasks that each need [rows, cols] floats while they run.
    pub(super) fn scratch(
        &self,
        label: Label,
        tasks: usize,
        [rows, cols]: [usize; 2],
    ) -> Result<Scratch> {
        let workers = self.threads.min(tasks);
        Ok(Scratch { rows: self.floats(label, &[workers, rows, cols])?, width: rows * cols })
    }
}

impl Scratch {
    /// Runs the tasks on all threads, each with a row to itself.
    pub fn for_each<T>(
        &mut self,
        tasks: impl Iterator<Item = T> + Send,
        run: impl Fn(T, &mut [f32]) + Sync,
    ) {
        let tasks = Mutex::new(tasks);
        let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        self.rows.par_chunks_mut(self.width).with_max_len(1).for_each(|row| {
            while let Some(task) = next() {
                run(task, row);
            }
        });
    }
}

impl<T> From<Vec<T>> for Buffer<T> {
    fn from(values: Vec<T>) -> Self {
        Self { values, _entry: None }
    }
}

impl<T> Buffer<T> {
    pub fn into_vec(self) -> Vec<T> {
        self.values
    }
}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.values
    }
}

impl<T> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.values
    }
}
