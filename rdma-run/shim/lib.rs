//! The library that `rdma-run` preloads. It sends the system calls that a program makes on
//! `/dev/infiniband` to the model, and shows the program the model's network interfaces.
//!
//! It has no dependencies, because one call of `rustc` builds it.

/// Defines functions that take the place of the C library's. In a body, the name between the bars
/// calls the one that it hides.
macro_rules! interpose {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = |$next:ident| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            static NEXT: $crate::sys::Next = $crate::sys::Next::new(concat!(stringify!($name), "\0"));
            // SAFETY: the symbol is the C function of this name and type. The caller keeps its
            // contract, which is all that the body relies on.
            unsafe {
                let $next: unsafe extern "C" fn($($type),*) -> $result = NEXT.get();
                $body
            }
        }
    )*};
}

mod client;
mod doorbell;
mod files;
mod interfaces;
mod protocol;
mod sockets;
mod sys;
