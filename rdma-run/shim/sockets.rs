//! Ordinary sockets on the model's subnets, such as a benchmark's TCP connection.
//!
//! The host does not have those subnets, so the traffic goes over loopback: `192.0.2.1` becomes
//! `127.0.2.1` and back, and an IPv6 address becomes `::1`.

use std::ffi::{c_int, c_void};
use std::net::{IpAddr, Ipv6Addr};
use std::slice;

use crate::interfaces::interfaces;
use crate::sys::{AF_INET, AF_INET6};

type Address = *mut u8;

interpose! {
    fn bind(fd: c_int, address: Address, length: u32) -> c_int =
        |next| on_loopback(address, length, |address| next(fd, address, length));
    fn connect(fd: c_int, address: Address, length: u32) -> c_int =
        |next| on_loopback(address, length, |address| next(fd, address, length));
    fn sendto(fd: c_int, bytes: *const c_void, count: usize, flags: c_int, to: Address, length: u32) -> isize =
        |next| on_loopback(to, length, |to| next(fd, bytes, count, flags, to, length));

    // The model's switch floods, so a group needs no joining.
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const u8, length: u32) -> c_int = |next| {
        let is_membership = matches!((level, name, length), (0, 35 | 36, 8 | 12) | (41, 20 | 21, 20));
        if is_membership && names_our_interface(slice::from_raw_parts(value, length as usize)) {
            0
        } else {
            next(fd, level, name, value, length)
        }
    };

    fn getsockname(fd: c_int, address: Address, length: *mut u32) -> c_int =
        |next| off_loopback(address, length, || next(fd, address, length));
    fn getpeername(fd: c_int, address: Address, length: *mut u32) -> c_int =
        |next| off_loopback(address, length, || next(fd, address, length));
}

/// An `ip_mreq` ends with an interface's address. An `ip_mreqn` or `ipv6_mreq` ends with its index.
fn names_our_interface(request: &[u8]) -> bool {
    interfaces().iter().any(|interface| match interface.address {
        IpAddr::V4(own) if request.len() <= 12 && request[4..8] == own.octets() => true,
        _ => request.len() > 8 && request.ends_with(&interface.index.to_ne_bytes()),
    })
}

/// The bytes of the IP address in a `sockaddr`: four if it is IPv4, mapped into IPv6 or not.
fn ip_in(address: &mut [u8]) -> Option<&mut [u8]> {
    match u16::from_ne_bytes(*address.first_chunk()?) {
        AF_INET => address.get_mut(4..8),
        AF_INET6 => {
            let ip = address.get_mut(8..24)?;
            let is_mapped = Ipv6Addr::from(*ip.first_chunk()?).to_ipv4_mapped().is_some();
            Some(if is_mapped { &mut ip[12..] } else { ip })
        }
        _ => None,
    }
}

/// Calls `with` on the address, or on a copy for loopback if it is on one of the model's subnets.
///
/// # Safety
///
/// `address` must be null, or point to `length` bytes.
unsafe fn on_loopback<T>(address: Address, length: u32, with: impl FnOnce(Address) -> T) -> T {
    let mut storage = [0; 128];
    let Some(copy) = storage.get_mut(..length as usize).filter(|_| !address.is_null()) else {
        return with(address);
    };
    // SAFETY: the caller's promise.
    copy.copy_from_slice(unsafe { slice::from_raw_parts(address, copy.len()) });
    let Some(ip) = ip_in(copy) else { return with(address) };
    for interface in interfaces() {
        let prefix = ..interface.prefix as usize / 8;
        match interface.address {
            IpAddr::V4(own) if ip.len() == 4 && ip[prefix] == own.octets()[prefix] => ip[0] = 127,
            IpAddr::V6(own) if own.is_unicast_link_local() && *ip != own.octets() => {}
            IpAddr::V6(own) if ip.len() == 16 && ip[prefix] == own.octets()[prefix] => {
                ip.copy_from_slice(&Ipv6Addr::LOCALHOST.octets());
            }
            _ => {}
        }
    }
    with(copy.as_mut_ptr())
}

/// Makes a call that fills in an address, and gives that its name on the model's subnet.
///
/// # Safety
///
/// `length` must point to the size of the buffer at `address`.
unsafe fn off_loopback(address: Address, length: *mut u32, call: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: the caller's promise. The call fills the buffer up to the length that it gives.
    let filled = unsafe {
        let room = *length;
        if call() != 0 {
            return -1;
        }
        slice::from_raw_parts_mut(address, room.min(*length) as usize)
    };
    if let Some([first @ 127, rest @ ..]) = ip_in(filled) {
        for interface in interfaces() {
            if let IpAddr::V4(own) = interface.address
                && own.octets()[1..] == *rest
            {
                *first = own.octets()[0];
            }
        }
    }
    0
}
