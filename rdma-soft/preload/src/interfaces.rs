//! `getifaddrs`. libfabric finds devices by binding each interface's address, and skips loopback.
//!
//! So where the host has no other interface, or there are several devices, each device's alias is
//! listed too, as `lo:NAME` and without the loopback flag. To the kernel, that label means `lo`.

use std::ffi::{CString, c_int, c_void};
use std::mem::{transmute, zeroed};
use std::net::Ipv4Addr;
use std::ptr::{NonNull, null_mut, with_exposed_provenance_mut};
use std::sync::LazyLock;

use libc::{AF_INET, IFF_LOOPBACK, IFF_RUNNING, IFF_UP, ifaddrs, sockaddr, sockaddr_in};
use rdma_soft::run::{self, NAMES};

use crate::hidden::Hidden;

type Function = unsafe extern "C-unwind" fn(*mut *mut ifaddrs) -> c_int;

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn getifaddrs(list: *mut *mut ifaddrs) -> c_int {
    static HIDDEN: Hidden = Hidden::new(c"getifaddrs");
    static ALIASES: LazyLock<usize> = LazyLock::new(|| aliases().expose_provenance());
    let Some(hidden) = HIDDEN.address() else { return -1 };
    // SAFETY: the function has that type and this contract. glibc's list is one allocation, so
    // `freeifaddrs` leaves what is hung on the end.
    unsafe {
        let status = transmute::<NonNull<c_void>, Function>(hidden)(list);
        if status != 0 {
            return status;
        }
        let (mut end, mut has_network) = (list, false);
        while let Some(entry) = (*end).as_mut() {
            has_network |= entry.ifa_flags as c_int & (IFF_UP | IFF_LOOPBACK) == IFF_UP
                && entry.ifa_addr.as_ref().is_some_and(|it| c_int::from(it.sa_family) == AF_INET);
            end = &raw mut entry.ifa_next;
        }
        if !has_network || run::device_count() > 1 {
            *end = with_exposed_provenance_mut(*ALIASES);
        }
    }
    0
}

fn aliases() -> *mut ifaddrs {
    (0..run::device_count()).rev().fold(null_mut(), |ifa_next, index| {
        Box::into_raw(Box::new(ifaddrs {
            ifa_next,
            ifa_name: CString::new(format!("lo:{}", NAMES[index])).unwrap_or_default().into_raw(),
            ifa_flags: (IFF_UP | IFF_RUNNING) as _,
            ifa_addr: leak(run::alias(index)),
            ifa_netmask: leak(Ipv4Addr::new(255, 0, 0, 0)),
            ifa_ifu: null_mut(),
            ifa_data: null_mut(),
        }))
    })
}

/// With room for any address, since callers copy more than the family says.
fn leak(address: Ipv4Addr) -> *mut sockaddr {
    let sin_addr = libc::in_addr { s_addr: u32::from_ne_bytes(address.octets()) };
    // SAFETY: zeros are a valid `sockaddr_storage`, which has room for a `sockaddr_in`.
    unsafe {
        let place =
            Box::into_raw(Box::new(zeroed::<libc::sockaddr_storage>())).cast::<sockaddr_in>();
        place.write(sockaddr_in { sin_family: AF_INET as _, sin_addr, ..zeroed() });
        place.cast()
    }
}
