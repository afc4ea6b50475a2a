//! The work that the device has not finished, as the buffers that it keeps alive.
//!
//! The replay assumes that the device is slower than the host, which gives the highest peak.

use std::collections::VecDeque;
use std::rc::Rc;

use super::Buffer;
use crate::trace::Device;
use crate::trace::machine::Chip;

/// `MAX_ACTIVE_TASKS` in `transforms.cpp`. With more in flight, the host waits for the oldest.
const MOST_IN_FLIGHT: usize = 10;
/// `DISPATCHES_PER_TASK` in `backend/cpu/encoder.h`. Each operation, even a view, dispatches once
/// more to release its inputs (`backend/cpu/eval.cpp`).
const CPU_TASK: usize = 10;

pub struct Queue {
    device: Device,
    chip: Chip,
    in_flight: VecDeque<Vec<Rc<Buffer>>>,
    open: CommandBuffer,
}

#[derive(Default)]
struct CommandBuffer {
    held: Vec<Rc<Buffer>>,
    operations: usize,
    dispatches: usize,
    /// The numbers of the buffers that its kernels read or write.
    bound: Vec<usize>,
    elements: usize,
}

impl Queue {
    pub fn new(device: Device, chip: Chip) -> Self {
        Self { device, chip, in_flight: VecDeque::new(), open: CommandBuffer::default() }
    }

    pub fn hold(&mut self, buffer: Rc<Buffer>) {
        self.open.held.push(buffer);
    }

    /// A buffer counts once, donated or not, as the elements that its first array spans
    /// (`set_input_array` in `backend/metal/device.cpp`).
    pub fn bind(&mut self, buffer: &Buffer, elements: usize) {
        if !self.open.bound.contains(&buffer.number) {
            self.open.bound.push(buffer.number);
            self.open.elements = self.open.elements.saturating_add(elements);
        }
    }

    pub fn dispatch(&mut self, kernels: usize) {
        self.open.dispatches += kernels;
    }

    /// Commits the open command buffer if it is full (`needs_commit` in `backend/metal/device.cpp`).
    pub fn end_operation(&mut self) {
        self.open.operations += 1;
        let is_full = if self.device == Device::Metal {
            let (dispatches, mebi_elements) = self.chip.command_buffer_limits();
            self.open.dispatches > dispatches || self.open.elements >> 20 > mebi_elements
        } else {
            self.open.operations + self.open.dispatches >= CPU_TASK
        };
        if is_full {
            self.in_flight.push_back(std::mem::take(&mut self.open).held);
            if self.in_flight.len() > MOST_IN_FLIGHT {
                self.in_flight.pop_front();
            }
        }
    }
}
