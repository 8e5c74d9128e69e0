//! libibumad, which sends and receives management datagrams.

use core::ffi::{c_char, c_int, c_long, c_void};
use std::mem;
use std::sync::OnceLock;

use libloading::Library;

use crate::{LoadError, umad_ca_t, umad_port_t};

macro_rules! entries {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {
        /// The entry points of libibumad, each under its C name and with its C contract.
        #[derive(Clone, Copy, Debug)]
        #[non_exhaustive]
        pub struct Umad {$(
            #[doc = concat!("See `", stringify!($name), "(3)`.")]
            pub $name: unsafe extern "C" fn($($argument: $type),*) -> $output,
        )*}

        impl Umad {
            /// Entries that all fail, for a test to put its own in. Not a stable interface.
            #[doc(hidden)]
            pub const UNSUPPORTED: Self = Self {$(
                $name: {
                    extern "C" fn unsupported($(_: $type),*) -> $output {
                        -libc::EOPNOTSUPP as $output
                    }
                    unsupported
                },
            )*};
        }

        fn load() -> Result<Umad, libloading::Error> {
            // SAFETY: the library's initializers have no preconditions.
            let library = unsafe { Library::new("libibumad.so.3") }?;
            let entries = Umad {$(
                // SAFETY: the entry has the type that the header declares, and stays loaded.
                $name: *unsafe { library.get(stringify!($name).as_bytes()) }?,
            )*};
            mem::forget(library);
            Ok(entries)
        }

        // Type-checks each entry against bindgen's prototype. Nothing is linked.
        #[cfg(test)]
        const _: fn() -> Umad = || Umad { $($name: crate::bindings::prototypes::$name,)* };
    };
}

entries! {
    fn umad_init() -> c_int;
    fn umad_get_cas_names(cas: *mut [c_char; 20], max: c_int) -> c_int;
    fn umad_get_ca(ca_name: *const c_char, ca: *mut umad_ca_t) -> c_int;
    fn umad_release_ca(ca: *mut umad_ca_t) -> c_int;
    fn umad_get_port(ca_name: *const c_char, portnum: c_int, port: *mut umad_port_t) -> c_int;
    fn umad_release_port(port: *mut umad_port_t) -> c_int;
    fn umad_get_issm_path(
        ca_name: *const c_char, portnum: c_int, path: *mut c_char, max: c_int
    ) -> c_int;
    fn umad_open_port(ca_name: *const c_char, portnum: c_int) -> c_int;
    fn umad_close_port(portid: c_int) -> c_int;
    fn umad_get_fd(portid: c_int) -> c_int;
    fn umad_register(
        portid: c_int, mgmt_class: c_int, mgmt_version: c_int,
        rmpp_version: u8, method_mask: *mut c_long
    ) -> c_int;
    fn umad_unregister(portid: c_int, agentid: c_int) -> c_int;
    fn umad_size() -> usize;
    fn umad_set_pkey(umad: *mut c_void, pkey_index: c_int) -> c_int;
    fn umad_send(
        portid: c_int, agentid: c_int, umad: *mut c_void,
        length: c_int, timeout_ms: c_int, retries: c_int
    ) -> c_int;
    fn umad_recv(portid: c_int, umad: *mut c_void, length: *mut c_int, timeout_ms: c_int) -> c_int;
}

/// The installed libibumad, loaded on first use. Nothing else here needs it.
///
/// # Errors
///
/// Fails if libibumad is not installed.
pub fn umad() -> Result<&'static Umad, LoadError> {
    static ENTRIES: OnceLock<Result<Umad, LoadError>> = OnceLock::new();
    let loaded = ENTRIES
        .get_or_init(|| load().map_err(|cause| LoadError::new("libibumad", "libibumad3", &cause)));
    loaded.as_ref().map_err(LoadError::clone)
}
