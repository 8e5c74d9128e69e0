//! The C library's functions that take a path. One that names RDMA devices in `/sys` or `/dev` is
//! turned into its twin in this process's [`sysfs`] folder.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::transmute;
use std::os::unix::ffi::OsStringExt;
use std::ptr::{NonNull, without_provenance};

use crate::hidden::Hidden;
use crate::sysfs;

const PREFIXES: [&[u8]; 2] = [b"/sys/class/infiniband", b"/dev/infiniband"];

/// Any argument or result: on both architectures each of these takes one integer register, and a
/// callee ignores those that it has no parameter for.
type Word = *const c_void;
/// `pthread_cancel` unwinds out of `open`.
type Function = unsafe extern "C-unwind" fn(Word, Word, Word, Word, Word) -> Word;

/// Each group starts with the place of the path among the arguments.
macro_rules! redirect {
    ($($place:literal => { $($name:ident)* })*) => {
        pub fn replaces(name: &CStr) -> bool {
            [$($(stringify!($name).as_bytes(),)*)*].contains(&name.to_bytes())
        }
        $($(
            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name(a: Word, b: Word, c: Word, d: Word, e: Word) -> Word {
                const NAME: &[u8] = concat!(stringify!($name), "\0").as_bytes();
                // SAFETY: the name has one NUL, at its end.
                static HIDDEN: Hidden = Hidden::new(unsafe { CStr::from_bytes_with_nul_unchecked(NAME) });
                // SAFETY: the caller keeps the contract of the C library's function.
                unsafe { call(&HIDDEN, [a, b, c, d, e], $place) }
            }
        )*)*
    };
}

// conda-forge's libraries are built for a glibc before 2.33, and so call `__xstat`.
redirect! {
    0 => {
        access eaccess euidaccess chdir fopen fopen64 getxattr lgetxattr listxattr llistxattr glob
        glob64 lstat lstat64 stat stat64 open open64 __open_2 __open64_2 opendir scandir scandir64
        readlink __readlink_chk realpath __realpath_chk canonicalize_file_name
    }
    1 => {
        faccessat fstatat fstatat64 statx openat openat64 __openat_2 __openat64_2 readlinkat
        __xstat __xstat64 __lxstat __lxstat64
    }
    2 => {
        __fxstatat __fxstatat64
    }
}

/// # Safety
///
/// The arguments must suit the function, and the one at `place` be null or a C string.
unsafe fn call(hidden: &Hidden, mut arguments: [Word; 5], place: usize) -> Word {
    let Some(hidden) = hidden.address() else {
        // All that an old glibc lacks return an integer.
        rdma_sys::set_errno(libc::ENOSYS);
        return without_provenance(usize::MAX);
    };
    // SAFETY: the caller's contract. The twin outlives the call.
    unsafe {
        let twin = twin_of(arguments[place].cast());
        if let Some(twin) = &twin {
            arguments[place] = twin.as_ptr().cast();
        }
        let [a, b, c, d, e] = arguments;
        transmute::<NonNull<c_void>, Function>(hidden)(a, b, c, d, e)
    }
}

/// Any other path costs no allocation and no lock, as the call may come from a signal handler.
///
/// # Safety
///
/// `path` must be null or a C string.
unsafe fn twin_of(path: *const c_char) -> Option<CString> {
    // SAFETY: the caller's contract.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?.to_bytes();
    PREFIXES.iter().find(|prefix| path.starts_with(prefix))?;
    CString::new([&sysfs::refreshed()?.into_os_string().into_vec(), path].concat()).ok()
}
