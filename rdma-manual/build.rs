//! Makes each page the documentation of a module, so that rustdoc tests its samples.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

#[path = "src/pages.rs"]
mod pages;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut modules = String::new();
    for page in pages::pages() {
        let name = page.strip_prefix(pages::root())?.with_extension("");
        let name = name.to_string_lossy().to_lowercase().replace(['/', '-', '.'], "_");
        writeln!(modules, "#[doc = include_str!({page:?})] mod {name} {{}}")?;
    }
    println!("cargo::rerun-if-changed=../docs");
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("pages.rs"), modules)?)
}
