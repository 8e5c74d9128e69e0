//! The device's own memory, which a provider maps: doorbells, clocks and EFA's rings.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{io, slice};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::param::page_size;

#[derive(Debug)]
pub struct Pages {
    file: OwnedFd,
    start: NonNull<AtomicU32>,
    length: usize,
    /// The offset that a provider gives to `mmap`.
    pub offset: u64,
    /// Whether the shim reports each store, instead of letting it reach the memory.
    pub trapped: bool,
}

impl Pages {
    pub fn length(&self) -> usize {
        self.length
    }

    /// The 32-bit word at a byte offset.
    pub fn word(&self, at: usize) -> &AtomicU32 {
        // SAFETY: the mapping lasts as long as `self`, and other processes' stores are what atomics
        // allow for.
        let words = unsafe { slice::from_raw_parts(self.start.as_ptr(), self.length / 4) };
        &words[at / 4]
    }

    /// Whether the register has been written since the last call. No doorbell's value is zero.
    pub fn take_doorbell(&self, at: usize) -> bool {
        self.word(at).load(Ordering::Relaxed) != 0 && self.word(at).swap(0, Ordering::AcqRel) != 0
    }

    pub fn read(&self, at: usize, length: usize) -> Vec<u8> {
        let word = |at| self.word(at).load(Ordering::Acquire).to_ne_bytes();
        (at..at + length).step_by(4).flat_map(word).collect()
    }

    /// Stores whole words, the first of them last.
    pub fn write(&self, at: usize, bytes: &[u8]) {
        for (index, word) in bytes.as_chunks().0.iter().enumerate().rev() {
            self.word(at + 4 * index).store(u32::from_ne_bytes(*word), Ordering::Release);
        }
    }
}

impl AsFd for Pages {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own, and no word of it is borrowed any more.
        _ = unsafe { munmap(self.start.as_ptr().cast(), self.length) };
    }
}

/// What one context may map, by offset. An entry lasts as long as its pages.
#[derive(Debug, Default)]
pub struct Mappings {
    pages: BTreeMap<u64, Weak<Pages>>,
    made: u64,
}

impl Mappings {
    /// Pages at a new offset.
    pub fn add(&mut self, length: usize) -> io::Result<Rc<Pages>> {
        let offset = self.new_offset();
        self.insert(offset, length, false)
    }

    /// One page, at an offset that the provider knows without being told.
    pub fn add_at(&mut self, offset: u64) -> io::Result<Rc<Pages>> {
        self.insert(offset, 1, false)
    }

    /// A doorbell page whose stores go to [`Driver::store`](crate::vendors::Driver::store).
    pub fn add_trapped(&mut self) -> io::Result<Rc<Pages>> {
        let offset = self.new_offset();
        self.insert(offset, 1, true)
    }

    pub fn get(&self, offset: u64) -> Option<Rc<Pages>> {
        self.pages.get(&offset)?.upgrade()
    }

    fn new_offset(&mut self) -> u64 {
        self.made += 1;
        if self.made.is_multiple_of(1024) {
            self.pages.retain(|_, pages| pages.strong_count() > 0);
        }
        self.made << 32
    }

    fn insert(&mut self, offset: u64, length: usize, trapped: bool) -> io::Result<Rc<Pages>> {
        let length = length.max(1).next_multiple_of(page_size());
        let file = memfd_create("rdma-run", MemfdFlags::CLOEXEC)?;
        ftruncate(&file, length as u64)?;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mmap(ptr::null_mut(), length, rights, MapFlags::SHARED, &file, 0) }?;
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        let pages = Rc::new(Pages { file, start, length, offset, trapped });
        self.pages.insert(offset, Rc::downgrade(&pages));
        Ok(pages)
    }
}
