//! Rewrites `src/bindings` from the installed rdma-core headers:
//! `cargo run -p rdma-core-sys --features regenerate --bin regenerate`.

use std::error::Error;
use std::path::Path;

use bindgen::{Builder, CodegenConfig};

const HEADERS: &str = "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n";

fn builder(architecture: &str) -> Builder {
    let target = format!("{architecture}-linux-gnu");
    Builder::default()
        .header_contents("headers.h", HEADERS)
        .clang_arg(format!("--target={target}"))
        // Debian keeps another architecture's C library here; rdma-core's headers serve all.
        .clang_args(["-isystem", &format!("/usr/{target}/include"), "-idirafter", "/usr/include"])
        .allowlist_file(".*/(infiniband/verbs(_api)?|rdma/rdma_cma)\\.h")
        .allowlist_type("ib_uverbs_(access_flags|query_port_flags)")
        .blocklist_type("sockaddr.*|in6?_addr.*|timespec")
        .anon_fields_prefix("anon")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .merge_extern_blocks(true)
        .use_core()
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/bindings");
    for architecture in ["x86_64", "aarch64"] {
        builder(architecture)
            .blocklist_type("pthread_.*|__pthread.*|__atomic_wide_counter.*")
            .with_codegen_config(CodegenConfig::TYPES | CodegenConfig::VARS)
            .generate()?
            .write_to_file(folder.join(format!("{architecture}.rs")))?;
    }
    builder("x86_64")
        .with_codegen_config(CodegenConfig::FUNCTIONS)
        .generate()?
        .write_to_file(folder.join("prototypes.rs"))?;
    Ok(())
}
