//! Protection domains, regions and windows.

use std::cell::Cell;
use std::fs::File;
use std::rc::Rc;

use rdma_sys::*;
use rustix::param::page_size;

use super::Command;
use super::abi::{AllocateWindow, RegisterRegion};
use crate::adapter::{Backing, Domain, Key, Region, Role};
use crate::call::{Error, Result};

/// The flags that a kernel may ignore, such as relaxed ordering.
const OPTIONAL_ACCESS: u32 = 0x3ff << 20;
const REMOTE_CHANGES: u32 = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

pub fn allocate_domain(Command { adapter, context, call }: &mut Command) -> Result<()> {
    let number = adapter.domains.add(context, |number| {
        context
            .with_driver(|driver, _| driver.allocate_domain(call, number))
            .map(|()| Rc::new(Domain))
    })?;
    call.respond(&number)
}

pub fn free_domain(Command { adapter, context, call }: &mut Command) -> Result<()> {
    adapter.domains.remove_unused(context, call.request()?).map(drop)
}

pub fn register(command: &mut Command) -> Result<()> {
    let (context, call) = (command.context, command.call);
    let request @ RegisterRegion { start, length, iova, domain, access } = call.request()?;
    check_region(command, &request)?;
    let on_demand = access & IBV_ACCESS_ON_DEMAND != 0;
    let role = if context.with_driver(|driver, _| driver.is_ring(call))? {
        Role::Ring
    } else {
        let pinned = (!on_demand).then(|| call.process.pin(start, length)).transpose()?;
        let writable = access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND) != 0;
        match call.pinned {
            None if !on_demand => {
                let slack = start % page_size() as u64;
                return Err(Error::Unpinned {
                    address: start - slack,
                    length: length + slack,
                    writable,
                });
            }
            Some(false) => {
                return Err(refusal!(FAULT, "the pages of {request:x?} cannot be pinned"));
            }
            _ => {}
        }
        let (backing, resident) = (Backing::Memory(call.process.clone()), Cell::new(!on_demand));
        Role::Region(Region { backing, start, iova, length, access, resident, _pinned: pinned })
    };
    let key = add_key(command, domain, role)?;
    call.respond(&[key >> 8, key, key])
}

/// Any file that can be read and written stands in for a dmabuf.
pub fn register_dmabuf(command: &mut Command) -> Result<()> {
    let call = command.call;
    let [domain, start, length, iova, fd, access] = [1, 2, 3, 4, 5, 6].map(|id| call.number(id));
    let (domain, start, length, iova, access) =
        (domain? as u32, start?, length?, iova?, access? as u32);
    check_region(command, &RegisterRegion { start, length, iova, domain, access })?;
    let fd = fd? as i32;
    call.process.inode_of(fd)?;
    let file = File::options().read(true).write(true).open(call.process.path_of(fd));
    let holds_range =
        |file: &File| file.metadata().is_ok_and(|it| it.is_file() && start + length <= it.len());
    let file = file.ok().filter(holds_range);
    let file =
        file.ok_or_else(|| refusal!(INVAL, "descriptor {fd} is not a dmabuf with that range"))?;
    let (backing, resident) = (Backing::Dmabuf(Rc::new(file)), Cell::new(true));
    let region = Region { backing, start, iova, length, access, resident, _pinned: None };
    let key = add_key(command, domain, Role::Region(region))?;
    call.output_handle(0, key >> 8)?;
    call.output(7, &key)?;
    call.output(8, &key)
}

fn check_region(command: &Command, request: &RegisterRegion) -> Result<()> {
    let (&RegisterRegion { start, length, iova, .. }, profile) =
        (request, command.context.device.profile);
    let (access, page) = (request.access & !OPTIONAL_ACCESS, page_size() as u64);
    require!(
        start % page == iova % page,
        INVAL,
        "the iova has another offset in its page: {request:x?}"
    );
    require!(
        access & REMOTE_CHANGES == 0 || access & IBV_ACCESS_LOCAL_WRITE != 0,
        INVAL,
        "remote writes need IBV_ACCESS_LOCAL_WRITE: {request:x?}"
    );
    let unknown = access & !profile.region_access;
    require!(unknown == 0, OPNOTSUPP, "the device does not have access flags {unknown:#x}");
    let is_sized = (1..=profile.attributes.max_mr_size).contains(&length)
        && start.checked_add(length).is_some();
    require!(is_sized, INVAL, "a region cannot have {length} bytes");
    Ok(())
}

/// A prefetch, after which on-demand regions take no page fault.
pub fn advise(Command { adapter, context, call }: &mut Command) -> Result<()> {
    require!(context.device.profile.on_demand_paging, OPNOTSUPP, "there is no on-demand paging");
    let domain = adapter.domains.owned(context, call.number(0)? as u32)?;
    for segment in call.input(3)?.chunks_exact(size_of::<ibv_sge>()) {
        let region = adapter.keys.region(domain, crate::call::padded(&segment[12..]));
        let region = region.map_err(|why| refusal!(NOENT, "{why}"))?;
        require!(region.access & IBV_ACCESS_ON_DEMAND != 0, INVAL, "the region is not on demand");
        region.resident.set(true);
    }
    Ok(())
}

pub fn allocate_window(command: &mut Command) -> Result<()> {
    let AllocateWindow { domain, kind, .. } = command.call.request()?;
    let kind = u32::from(kind);
    require!(
        matches!(kind, IBV_MW_TYPE_1 | IBV_MW_TYPE_2),
        INVAL,
        "there is no window of type {kind}"
    );
    let key =
        add_key(command, domain, Role::Window { is_type_2: kind == IBV_MW_TYPE_2, bound: None })?;
    command.call.respond(&[key >> 8, key])
}

/// A region may go while a window is bound to it, as on mlx5. The window then admits nobody.
pub fn free_key(Command { adapter, context, call }: &mut Command) -> Result<()> {
    adapter.keys.remove(context, call.request()?).map(drop)
}

fn add_key(Command { adapter, context, .. }: &mut Command, domain: u32, role: Role) -> Result<u32> {
    // Any byte that is not the same for all keys will do.
    let tag_of = |number: u32| number.wrapping_mul(37) as u8;
    let domain = adapter.domains.owned(context, domain)?.clone();
    let number =
        adapter.keys.add(context, |number| Ok(Key { domain, tag: tag_of(number), role }))?;
    Ok(number << 8 | u32::from(tag_of(number)))
}
