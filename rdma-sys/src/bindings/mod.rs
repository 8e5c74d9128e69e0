//! bindgen's output; `src/bin/regenerate.rs` rewrites the other files here.

#![allow(missing_docs, missing_debug_implementations, non_camel_case_types, non_snake_case)]
#![allow(non_upper_case_globals, unsafe_op_in_unsafe_fn)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

pub(crate) mod types {
    use libc::{sockaddr, sockaddr_in, sockaddr_in6, sockaddr_storage, timespec};

    #[cfg(target_arch = "x86_64")]
    include!("x86_64.rs");
    #[cfg(target_arch = "aarch64")]
    include!("aarch64.rs");
}

#[cfg(test)]
#[allow(dead_code)]
pub(crate) mod prototypes {
    use libc::sockaddr;

    use super::types::*;

    include!("prototypes.rs");
}
