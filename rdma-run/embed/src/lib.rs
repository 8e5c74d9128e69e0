//! Puts `librdma_preload.so` inside `rdma-run`, since `cargo install` installs no libraries.
//!
//! Cargo builds that library as a dependency, for the right target and profile, but on a stable
//! compiler it does not say where. It does name the rlib to rustc, and the two lie side by side.

#![forbid(unsafe_code)]

use proc_macro::TokenStream;

/// The library's bytes. They are empty where nothing is linked, as in `cargo check`.
#[proc_macro]
pub fn preload_library(_: TokenStream) -> TokenStream {
    let code = std::env::args_os().find_map(|argument| {
        let stem = argument.to_str()?.strip_prefix("rdma_preload=")?.strip_suffix(".rlib")?;
        Some(format!("include_bytes!({:?})", format!("{stem}.so")))
    });
    code.as_deref().unwrap_or("&[]").parse().expect("both are expressions")
}
