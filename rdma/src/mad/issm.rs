//! [`IsSm`]: the open `/dev/infiniband/issm*` of a port. While it is open, the port has the IsSM
//! capability, by which subnet managers find one another.

use std::ffi::c_int;
use std::io;

use super::port::{LocalPortInfo, UmadPort, c_name};
use crate::{Error, ErrorKind, Result};

/// A bare descriptor, because ibsim intercepts `open` and `close`, and none of what `File` calls.
pub(super) struct IsSm(c_int);

impl IsSm {
    #[doc(alias = "umad_get_issm_path")]
    pub fn claim(port: &UmadPort) -> Result<Self> {
        let LocalPortInfo { device, number, .. } = &port.info;
        let (name, mut path) = (c_name(device)?, [0; 256]);
        let action = format!("run a subnet manager on port {number} of {device}");
        // SAFETY: the name ends in NUL, and `path` has the length given.
        let found = unsafe {
            let len = path.len() as c_int;
            (port.umad.umad_get_issm_path)(name.as_ptr(), (*number).into(), path.as_mut_ptr(), len)
        };
        if found < 0 {
            return Err(Error::os(&action, io::Error::from_raw_os_error(-found)));
        }
        // Without O_NONBLOCK, this would wait for the port's present manager to end.
        let flags = libc::O_RDWR | libc::O_NONBLOCK | libc::O_CLOEXEC;
        // SAFETY: the library has ended the path with a NUL.
        let fd = unsafe { libc::open(path.as_ptr(), flags) };
        if fd >= 0 {
            return Ok(Self(fd));
        }
        let cause = io::Error::last_os_error();
        if cause.kind() == io::ErrorKind::WouldBlock {
            let message = format!(
                "another subnet manager runs on port {number} of {device}; stop it, or choose \
                 another port"
            );
            return Err(Error::new(ErrorKind::AddressInUse, message));
        }
        Err(Error::os(&action, cause)
            .with_advice("this needs access to /dev/infiniband/issm*, usually as root"))
    }
}

impl Drop for IsSm {
    fn drop(&mut self) {
        // SAFETY: the descriptor is open, and is not used again.
        unsafe { libc::close(self.0) };
    }
}
