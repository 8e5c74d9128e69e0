//! Judges the bindings against the installed rdma-core. `CC` names the C compiler.

use std::ffi::CStr;
use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use rdma_sys::*;

/// Later versions add to these: to the first at its front, and to the others at their ends.
const GROWING: [&str; 3] = ["verbs_context", "ibv_port_attr", "ibv_qp_ex"];

fn size_fact(name: &str, size: usize) -> (String, usize) {
    if GROWING.contains(&name) {
        (format!("(sizeof(struct {name}) >= {size})"), 1)
    } else {
        (format!("sizeof(struct {name})"), size)
    }
}

fn offset_fact(name: &str, size: usize, field: &str, offset: usize) -> (String, usize) {
    if name == GROWING[0] {
        (format!("sizeof(struct {name}) - offsetof(struct {name}, {field})"), size - offset)
    } else {
        (format!("offsetof(struct {name}, {field})"), offset)
    }
}

macro_rules! layouts {
    ($($name:ident: $($field:ident)*;)*) => {
        /// C expressions, with the value that each has in Rust.
        fn layouts() -> Vec<(String, usize)> {
            let mut facts = Vec::new();
            $(
                let name = stringify!($name);
                facts.push(size_fact(name, size_of::<$name>()));
                facts.push((format!("_Alignof(struct {name})"), align_of::<$name>()));
                $(
                    // bindgen adds an underscore to Rust's keywords.
                    let field = stringify!($field).trim_end_matches('_');
                    facts.push(offset_fact(name, size_of::<$name>(), field, offset_of!($name, $field)));
                )*
            )*
            facts
        }
    };
}

include!("../src/bindings/fields.rs");

/// Has the C compiler check the facts, and returns its complaints.
fn check_in_c(facts: &[(String, usize)]) -> Result<(), String> {
    let mut compiler = Command::new(std::env::var("CC").unwrap_or("cc".into()))
        .args(["-fsyntax-only", "-fmax-errors=20", "-idirafter", "/usr/include", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("a C compiler");
    let mut source = ["infiniband/verbs", "rdma/rdma_cma", "infiniband/umad"]
        .map(|name| format!("#include <{name}.h>\n"))
        .concat();
    for (expression, value) in facts {
        source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
    }
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

#[test]
fn sizes_and_offsets_match_the_headers() {
    let mut facts = layouts();
    assert!(facts.len() > 900, "only {} facts", facts.len());
    facts.push(("IBV_ACCESS_OPTIONAL_RANGE".into(), IBV_ACCESS_OPTIONAL_RANGE as usize));
    facts.push(("offsetof(struct ibv_send_wr, imm_data)".into(), offset_of!(ibv_send_wr, anon1)));
    facts.push(("offsetof(struct ibv_send_wr, bind_mw)".into(), offset_of!(ibv_send_wr, anon2)));
    check_in_c(&facts).unwrap_or_else(|complaints| panic!("{complaints}"));
}

#[test]
fn a_wrong_size_is_caught() {
    let complaints = check_in_c(&[("sizeof(struct ibv_sge)".into(), 17)]).unwrap_err();
    assert!(complaints.contains("ibv_sge"), "{complaints}");
}

#[test]
fn the_loader_takes_the_current_symbol_versions() {
    let table = system().unwrap();
    let versioned = |file: &CStr, name: &CStr, version: &CStr| {
        // SAFETY: the strings end in NUL, and the library is already loaded.
        unsafe {
            let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
            libc::dlvsym(library, name.as_ptr(), version.as_ptr()).addr()
        }
    };
    let create_qp = |version| versioned(c"libibverbs.so.1", c"ibv_create_qp", version);
    assert_eq!(table.ibv_create_qp as usize, create_qp(c"IBVERBS_1.1"));
    assert_ne!(table.ibv_create_qp as usize, create_qp(c"IBVERBS_1.0"));
    let establish = versioned(c"librdmacm.so.1", c"rdma_establish", c"RDMACM_1.2");
    assert_eq!(table.rdma_establish as usize, establish);
}

#[test]
fn libibumad_loads_and_its_header_fits_ours() {
    // SAFETY: the call has no preconditions.
    let header = unsafe { (umad().unwrap().umad_size)() };
    // It leaves out the P_Key index until a port has been opened.
    assert_eq!(header, size_of::<ib_user_mad>() - 8);
}
