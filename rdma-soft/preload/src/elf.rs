//! Finds symbols in the loaded objects' own tables, since this library hides both calls that would.
//!
//! It allocates nothing and takes no lock of its own: sanitizers and allocators call `dlsym` before
//! they are ready.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null_mut, with_exposed_provenance};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use libc::Elf64_Sym;

const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;

/// The public start of `struct link_map`.
#[repr(C)]
pub struct Object {
    base: usize,
    _name: *const c_char,
    /// Tags and their values, up to a tag of 0.
    dynamic: *const [usize; 2],
    next: *const Object,
}

impl Object {
    pub fn own() -> &'static Self {
        const RTLD_DL_LINKMAP: i32 = 2;
        static OWN: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
        let (mut own, mut info) = (OWN.load(Relaxed), MaybeUninit::uninit());
        // SAFETY: the address is in this library, whose entry lasts as long as its code.
        unsafe {
            if own.is_null() {
                let inside = OWN.as_ptr().cast();
                libc::dladdr1(inside, info.as_mut_ptr(), &mut own, RTLD_DL_LINKMAP);
                OWN.store(own, Relaxed);
            }
            &*own.cast()
        }
    }

    /// The first object after this one that defines a function of the C library.
    ///
    /// # Safety
    ///
    /// The C library must define it. The search then ends among objects that are never unloaded.
    pub unsafe fn next_with(&self, name: &CStr) -> Option<&Self> {
        // SAFETY: the caller's contract.
        let next = |object: &Self| unsafe { object.next.as_ref() };
        std::iter::successors(next(self), |object| next(object)).find(|it| it.find(name).is_some())
    }

    /// The address of a symbol that this object defines, in any version.
    pub fn find(&self, name: &CStr) -> Option<*const c_void> {
        let step = |hash: u32, &byte: &u8| hash.wrapping_mul(33).wrapping_add(byte.into());
        let hash = name.to_bytes().iter().fold(5381, step);
        let (names, symbols) = (self.table::<c_char>(DT_STRTAB)?, self.table(DT_SYMTAB)?);
        let header = self.table::<[u32; 4]>(DT_GNU_HASH)?;
        // SAFETY: the loader reads the same tables in the same way. After the header come a Bloom
        // filter of 64-bit words, the buckets, and a hash for each symbol from `first` on, whose
        // lowest bit ends a bucket.
        unsafe {
            let [bucket_count, first, filter_len, _] = *header;
            let buckets = header.add(1).cast::<u32>().add(2 * filter_len as usize);
            let hashes = buckets.add(bucket_count as usize);
            let start = *buckets.add(hash.checked_rem(bucket_count)? as usize);
            for at in start.checked_sub(first).filter(|_| start != 0)? as usize.. {
                let symbol = &*<*const Elf64_Sym>::add(symbols, first as usize + at);
                if *hashes.add(at) | 1 == hash | 1
                    && symbol.st_shndx != 0
                    && CStr::from_ptr(names.add(symbol.st_name as usize)) == name
                {
                    return Some(with_exposed_provenance(self.base + symbol.st_value as usize));
                }
                if *hashes.add(at) & 1 == 1 {
                    break;
                }
            }
        }
        None
    }

    fn table<T>(&self, wanted: usize) -> Option<*const T> {
        // SAFETY: the entries are read up to their end.
        let entries = (0..).map(|index| unsafe { *self.dynamic.add(index) });
        let [_, value] = entries.take_while(|entry| entry[0] != 0).find(|it| it[0] == wanted)?;
        // The loader has added the base, unless the section is read-only.
        Some(with_exposed_provenance(if value < self.base { self.base + value } else { value }))
    }
}
