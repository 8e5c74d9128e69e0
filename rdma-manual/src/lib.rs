//! The Rust samples of the README and of every page in `docs`, as documentation tests.

#[cfg(doctest)]
include!(concat!(env!("OUT_DIR"), "/pages.rs"));
