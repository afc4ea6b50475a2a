//! The system's allocator, counted: the `cpu` engine's own high-water mark.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static ACTIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

pub fn active() -> u64 {
    ACTIVE.load(Relaxed) as u64
}

pub fn peak() -> u64 {
    PEAK.load(Relaxed) as u64
}

pub fn reset_peak() {
    PEAK.store(ACTIVE.load(Relaxed), Relaxed);
}

fn counted(start: *mut u8, size: usize, replaced: usize) -> *mut u8 {
    if !start.is_null() {
        let growth = size.wrapping_sub(replaced);
        PEAK.fetch_max(ACTIVE.fetch_add(growth, Relaxed).wrapping_add(growth), Relaxed);
    }
    start
}

// SAFETY: every call goes to `System` with the caller's own arguments.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        counted(unsafe { System.alloc(layout) }, layout.size(), 0)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        let start = counted(unsafe { System.alloc_zeroed(layout) }, layout.size(), 0);
        super::os::prefer_large_pages(start, layout.size());
        start
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        counted(unsafe { System.realloc(start, layout, size) }, size, layout.size())
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        ACTIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(start, layout) }
    }
}
