//! What differs between adapters: their limits, their part of each command, and their rings.

mod bnxt;
mod efa;
mod irdma;
mod mlx5;

use rdma_sys::*;
use rustix::io::Errno;

use crate::adapter::work::{CompletionRing, ReceiveQueue, WorkQueues};
use crate::call::{Call, Error, Result, padded};
use crate::host::Device;
use crate::kernel::abi::{CreateCq, CreateQp, CreateSrq, DeviceAttributes};
use crate::options::Model;
use crate::pages::Mappings;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    InfiniBand,
    /// Both versions.
    Roce,
    RoceV2,
    Efa,
}

impl Link {
    pub fn is_roce(self) -> bool {
        matches!(self, Self::Roce | Self::RoceV2)
    }
}

#[derive(Debug)]
pub struct Profile {
    /// The devices' names, less their numbers.
    pub name_prefix: &'static str,
    pub pci_vendor: u32,
    pub pci_driver: &'static str,
    pub abi_version: u32,
    pub link: Link,
    pub attributes: DeviceAttributes,
    pub max_message: u32,
    pub gid_table_length: u32,
    /// How many numbers fit above a key's low byte.
    pub key_numbers: u32,
    pub transports: &'static [u32],
    /// The flags that a region may have, and the attributes that a queue pair may be asked for.
    pub region_access: u32,
    pub query_mask: u32,
    pub on_demand_paging: bool,
    pub timestamp_mask: u64,
    pub clock_khz: u64,
    /// The vendor's part of opening a device.
    pub open: Open,
}

type Open = fn(&Device, &Call, &mut Mappings) -> Result<Box<dyn Driver>>;

impl Profile {
    pub fn pkey_table_length(&self) -> u16 {
        if self.link == Link::InfiniBand { 128 } else { 1 }
    }
}

/// Every access flag that needs nothing special of a device.
const PINNED_ACCESS: u32 = IBV_ACCESS_LOCAL_WRITE
    | IBV_ACCESS_REMOTE_WRITE
    | IBV_ACCESS_REMOTE_READ
    | IBV_ACCESS_REMOTE_ATOMIC
    | IBV_ACCESS_MW_BIND
    | IBV_ACCESS_HUGETLB;

pub fn profile(model: Model) -> &'static Profile {
    match model {
        Model::Mlx5Ib => &mlx5::INFINIBAND,
        Model::Mlx5Roce => &mlx5::ROCE,
        Model::Efa => &efa::PROFILE,
        Model::Bnxt => &bnxt::PROFILE,
        Model::Irdma => &irdma::PROFILE,
    }
}

/// One context's vendor driver. Each command gets the core's request, which it may correct, and
/// reads and answers the vendor's part itself.
pub trait Driver {
    fn query_device(&mut self, _: &Call) -> Result<()> {
        Ok(())
    }

    fn allocate_domain(&mut self, call: &Call, number: u32) -> Result<()>;

    /// Whether a registration is of one of the provider's own rings.
    fn is_ring(&mut self, _: &Call) -> Result<bool> {
        Ok(false)
    }

    fn create_cq(
        &mut self,
        call: &Call,
        mappings: &mut Mappings,
        number: u32,
        request: &mut CreateCq,
    ) -> Result<Box<dyn CompletionRing>>;

    fn create_srq(
        &mut self,
        _: &Call,
        _number: u32,
        _: &CreateSrq,
    ) -> Result<Box<dyn ReceiveQueue>> {
        Err(refusal!(OPNOTSUPP, "the device has no shared receive queues"))
    }

    fn create_qp(
        &mut self,
        call: &Call,
        mappings: &mut Mappings,
        number: u32,
        request: &mut CreateQp,
    ) -> Result<Box<dyn WorkQueues>>;

    fn create_handle(&mut self, call: &Call, number: u32) -> Result<()>;

    /// A method that the core does not have.
    fn method(&mut self, _: &Call, _: &mut Mappings) -> Result<()> {
        Err(Error::Plain(Errno::PROTONOSUPPORT))
    }

    /// Whether a doorbell in ordinary memory may have rung since the last call.
    fn take_doorbells(&mut self) -> bool {
        false
    }

    /// A store to a trapped page, at its mmap offset.
    fn store(&mut self, _offset: u64, _value: u64) {}
}

/// The fields of a ring's entry, by their offsets.
trait Fields {
    /// Zeros beyond the entry's end.
    fn field<const N: usize>(&self, at: usize) -> [u8; N];
    fn put<const N: usize>(&mut self, at: usize, bytes: [u8; N]);

    fn le16(&self, at: usize) -> u16 {
        u16::from_le_bytes(self.field(at))
    }
    fn le32(&self, at: usize) -> u32 {
        u32::from_le_bytes(self.field(at))
    }
    fn le64(&self, at: usize) -> u64 {
        u64::from_le_bytes(self.field(at))
    }
    fn be16(&self, at: usize) -> u16 {
        u16::from_be_bytes(self.field(at))
    }
    fn be32(&self, at: usize) -> u32 {
        u32::from_be_bytes(self.field(at))
    }
    fn be64(&self, at: usize) -> u64 {
        u64::from_be_bytes(self.field(at))
    }
}

impl Fields for [u8] {
    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        padded(self.get(at..).unwrap_or_default())
    }

    fn put<const N: usize>(&mut self, at: usize, bytes: [u8; N]) {
        self[at..at + N].copy_from_slice(&bytes);
    }
}
