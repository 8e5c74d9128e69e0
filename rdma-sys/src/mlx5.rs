//! The entry of libmlx5 that makes a queue pair without scatter to CQE, as `mlx5dv.h` declares it.

use std::mem;
use std::ptr::null_mut;
use std::sync::OnceLock;

use libloading::Library;

use crate::{ibv_context, ibv_qp, ibv_qp_init_attr_ex, set_errno};

const MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS: u64 = 1;
const MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE: u32 = 1 << 3;

#[repr(C)]
#[derive(Default)]
struct Options {
    comp_mask: u64,
    create_flags: u32,
    /// The mask says that none of it is set.
    rest: [u64; 3],
}

type Create =
    unsafe extern "C" fn(*mut ibv_context, *mut ibv_qp_init_attr_ex, *mut Options) -> *mut ibv_qp;

pub(crate) unsafe fn create_qp_without_scatter(
    context: *mut ibv_context,
    attributes: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    static CREATE: OnceLock<Option<Create>> = OnceLock::new();
    // SAFETY: libibverbs has loaded the library already, and it stays loaded. The entry has the type
    // that its header declares.
    let create = CREATE.get_or_init(|| unsafe {
        let library = mem::ManuallyDrop::new(Library::new("libmlx5.so.1").ok()?);
        library.get(b"mlx5dv_create_qp").ok().map(|entry| *entry)
    });
    let Some(create) = create else {
        set_errno(libc::EOPNOTSUPP);
        return null_mut();
    };
    let mut options = Options {
        comp_mask: MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
        create_flags: MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
        ..Options::default()
    };
    // SAFETY: the entry's contract.
    unsafe { create(context, attributes, &mut options) }
}
