//! Which of a device's addresses carries an identifier's traffic.
//!
//! An address of the host has one UDP port 4791, and so one device. A device therefore takes it only
//! for other hosts' sake. Peers on this host meet on loopback, whatever address they name.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::link::Interface;
use crate::verbs::failure::{Failure, Outcome};
use crate::{Device, Error, Source};

pub(super) fn is_beyond_loopback(address: IpAddr) -> bool {
    !address.is_loopback() && !address.is_unspecified()
}

/// Whether an identifier that is bound there has no device yet. On Linux that holds for loopback too,
/// and libfabric looks no further if it does not. So it must hold here where there is more to find.
pub(super) fn names_no_device(device: &Device, address: IpAddr) -> bool {
    let is_localhost = address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST;
    address.is_unspecified() || is_localhost && (device.is_pooled || !device.rails().is_empty())
}

/// The address that serves for one of the host's, without listening anywhere new beyond loopback.
pub(super) fn stand_in(device: &Device, address: IpAddr) -> Outcome<Source> {
    let rail = device.rail(address);
    if rail.is_pooled || address.is_loopback() || rail.addresses().contains(&address) {
        return take_address(device, address);
    }
    if !is_local(address)? {
        return Err(Error::NotLocal(address).into());
    }
    Ok(rail.add_address(Ipv4Addr::LOCALHOST.into())?)
}

/// Listens on an address, if no device of this manager does yet.
pub(super) fn take_address(device: &Device, address: IpAddr) -> Outcome<Source> {
    let rail = device.rail(address);
    // libfabric uses the first address that it can bind, and that must be this process's.
    if rail.is_pooled && !address.is_loopback() && !rail.addresses().contains(&address) {
        let own = rail.addresses()[0];
        let message = format!("rdma-run --address gave this process {own}, not {address}");
        return Err(Failure::new(libc::EADDRNOTAVAIL, message));
    }
    Ok(rail.add_address(address)?)
}

/// Takes a listener's address, unless another device has it. The listener then serves only this host.
pub(super) fn open_to_other_hosts(device: &Device, at: SocketAddr) -> Outcome<Option<IpAddr>> {
    match take_address(device, at.ip()) {
        Err(failure) if failure.errno() == libc::EADDRINUSE => {
            let cause = "another device has UDP port 4791 of the address";
            trace!(WARN, "listening for this host only", local = at, cause = cause);
            Ok(None)
        }
        taken => Ok(Some(taken?.address)),
    }
}

/// Whether an address is one of this host's.
pub(super) fn is_local(address: IpAddr) -> Outcome<bool> {
    if address.is_loopback() {
        return Ok(true);
    }
    match Interface::of(address) {
        // Guessing "no" would send the request where nothing may ever answer.
        Err(error) if crate::error::lacks_descriptors(&error) => Err(error.into()),
        found => Ok(found.is_ok_and(|found| found.is_some())),
    }
}

pub(super) fn find_source(
    device: &Device,
    own: Option<Source>,
    to: IpAddr,
    local: bool,
) -> Outcome<Source> {
    let loopback = Ipv4Addr::LOCALHOST.into();
    match own {
        _ if local => Ok(device.add_address(loopback)?),
        Some(own) if own.address.is_loopback() && !to.is_multicast() => {
            Err(Failure::new(libc::ENETUNREACH, format!("loopback has no route to {to}")))
        }
        Some(own) => Ok(own),
        // A group alone must not open the device to the network.
        None if to.is_multicast() => {
            let addresses = device.addresses().into_iter();
            let mut usable = addresses.filter(|address| address.is_ipv4() == to.is_ipv4());
            Ok(device.add_address(usable.next().unwrap_or(loopback))?)
        }
        None => Ok(device.route(to)?),
    }
}
