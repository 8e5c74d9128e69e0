//! Amazon's Elastic Fabric Adapter, with UD and SRD. The commands are those of Linux's
//! `include/uapi/rdma/efa-abi.h`, and the rings those of rdma-core's `efa_io_defs.h`: little-endian,
//! and all in the device's memory.
//!
//! The device tells its driver its limits, so no source has them. These are believed to be typical.

use std::cell::Cell;
use std::collections::HashMap;
use std::io;
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering;

use rdma_sys::*;

use super::{Driver, Fields, Link, Profile};
use crate::adapter::MAX_RDMA;
use crate::adapter::work::*;
use crate::call::{Call, Result};
use crate::host::Device;
use crate::kernel::abi::{CreateCq, CreateQp, DeviceAttributes};
use crate::pages::{Mappings, Pages};

const MAX_SENDS: u32 = 4096;
const MAX_RECEIVES: u32 = 32768;
const MAX_RECEIVE_SEGMENTS: u16 = 3;
const INLINE: u16 = 32;
const SEND_SIZE: usize = 64;
const RECEIVE_SIZE: usize = 16;
const KEY_MASK: u32 = 0xff_ffff;

const SEND: u8 = 0;
const READ: u8 = 1;
const WRITE: u8 = 2;

pub const PROFILE: Profile = Profile {
    name_prefix: "efa_",
    pci_vendor: 0x1d0f,
    pci_driver: "efa",
    abi_version: 1,
    link: Link::Efa,
    attributes: DeviceAttributes {
        max_mr_size: 96 << 30,
        page_sizes: 0xffff_f000,
        vendor_id: 0x1d0f,
        vendor_part_id: 0xefa1,
        max_qp: 256,
        max_qp_wr: MAX_SENDS,
        max_sge: 2,
        max_sge_rd: 1,
        max_cq: 512,
        max_cqe: 32768,
        max_mr: 262_144,
        max_pd: 256,
        max_ah: 65535,
        ..DeviceAttributes::NONE
    },
    max_message: 8928,
    gid_table_length: 1,
    key_numbers: 1 << 16,
    transports: &[IBV_QPT_UD, IBV_QPT_DRIVER],
    region_access: IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
    query_mask: IBV_QP_STATE
        | IBV_QP_PKEY_INDEX
        | IBV_QP_PORT
        | IBV_QP_QKEY
        | IBV_QP_SQ_PSN
        | IBV_QP_CAP
        | IBV_QP_RNR_RETRY,
    on_demand_paging: false,
    timestamp_mask: 0,
    clock_khz: 0,
    open,
};

abi! {
    struct ContextResponse { mask: u32, vendor_data_in: u32, sub_queues: u16, inline: u16, max_send_ring: u32, max_batch: u16, min_sends: u16 }
    struct DeviceResponse { mask: u32, max_sends: u32, max_receives: u32, segments: [u16; 2], max_rdma: u32, flags: u32 }
    struct CqRequest { mask: u32, entry_size: u32, sub_queues: u16, flags: u16 }
    struct CqResponse { mask: u64, ring: u64, ring_size: u64, number: u32, doorbell_offset: u32, doorbell: u64 }
    struct QpRequest { mask: u32, receive_ring_size: u32, send_ring_size: u32, driver_type: u32, flags: u16, level: u16 }
    struct QpResponse {
        mask: u32, offsets: [u32; 3], receive_ring: u64, receive_ring_size: u64,
        receive_doorbell: u64, send_doorbell: u64, send_ring: u64,
    }
}

/// A completion queue's doorbell. Polling writes it too, without the bit that arms, so it is trapped.
struct Doorbell {
    _page: Rc<Pages>,
    arm: Cell<Option<u32>>,
}

struct Efa {
    notifies: bool,
    /// By mmap offset.
    doorbells: HashMap<u64, Weak<Doorbell>>,
}

fn open(device: &Device, call: &Call, _: &mut Mappings) -> Result<Box<dyn Driver>> {
    const QUERY_DEVICE_AND_CREATE_AH: u32 = 0b11;
    call.vendor_respond(&ContextResponse {
        vendor_data_in: QUERY_DEVICE_AND_CREATE_AH,
        sub_queues: 1,
        inline: INLINE,
        max_send_ring: MAX_SENDS * SEND_SIZE as u32,
        ..ContextResponse::default()
    })?;
    Ok(Box::new(Efa { notifies: device.cq_notifications, doorbells: HashMap::new() }))
}

impl Driver for Efa {
    fn query_device(&mut self, call: &Call) -> Result<()> {
        const RDMA_READ: u32 = 1 << 0;
        const RNR_RETRY: u32 = 1 << 1;
        const CQ_NOTIFICATIONS: u32 = 1 << 2;
        const CQ_WITH_SGID: u32 = 1 << 3;
        const RDMA_WRITE: u32 = 1 << 5;
        let notifications = if self.notifies { CQ_NOTIFICATIONS } else { 0 };
        call.vendor_respond(&DeviceResponse {
            max_sends: MAX_SENDS,
            max_receives: MAX_RECEIVES,
            segments: [2, MAX_RECEIVE_SEGMENTS],
            max_rdma: MAX_RDMA,
            flags: RDMA_READ | RDMA_WRITE | RNR_RETRY | CQ_WITH_SGID | notifications,
            ..DeviceResponse::default()
        })
    }

    fn allocate_domain(&mut self, call: &Call, number: u32) -> Result<()> {
        call.vendor_respond(&[0, number])
    }

    fn create_cq(
        &mut self,
        call: &Call,
        mappings: &mut Mappings,
        number: u32,
        request: &mut CreateCq,
    ) -> Result<Box<dyn CompletionRing>> {
        const WITH_SGID: u16 = 1 << 1;
        let CqRequest { entry_size, flags, .. } = call.vendor_request()?;
        require!(request.flags == 0, OPNOTSUPP, "a completion queue has no flags");
        require!(
            request.entries > 0 && matches!(entry_size, 16 | 32),
            INVAL,
            "there is no such ring"
        );
        let (stride, count) = (entry_size as usize, request.entries);
        let ring = mappings.add(stride * count as usize)?;
        let mut response = CqResponse {
            ring: ring.offset,
            ring_size: ring.length() as u64,
            number,
            ..CqResponse::default()
        };
        let mut doorbell = None;
        if request.channel >= 0 {
            let page = mappings.add_trapped()?;
            (response.mask, response.doorbell) = (1, page.offset);
            let new = doorbell.insert(Rc::new(Doorbell { _page: page, arm: Cell::new(None) }));
            self.doorbells.retain(|_, doorbell| doorbell.strong_count() > 0);
            self.doorbells.insert(response.doorbell, Rc::downgrade(new));
        }
        call.vendor_respond(&response)?;
        Ok(Box::new(Completions {
            ring,
            stride,
            count,
            tells_source: flags & WITH_SGID != 0 && stride == 32,
            produced: 0,
            doorbell,
            events: 0,
        }))
    }

    fn create_qp(
        &mut self,
        call: &Call,
        mappings: &mut Mappings,
        number: u32,
        request: &mut CreateQp,
    ) -> Result<Box<dyn WorkQueues>> {
        let (QpRequest { receive_ring_size, send_ring_size, driver_type, flags, .. }, asked) =
            (call.vendor_request()?, request.capacity);
        require!(driver_type == 0 && flags == 0, OPNOTSUPP, "the model has plain UD and SRD alone");
        let fits = asked.send_wr <= MAX_SENDS
            && asked.receive_wr <= MAX_RECEIVES
            && asked.send_sge <= 2
            && asked.receive_sge <= MAX_RECEIVE_SEGMENTS.into()
            && asked.inline <= INLINE.into();
        require!(fits, INVAL, "the device does not have {asked:?}");
        let sends = Queue::new(mappings, send_ring_size, SEND_SIZE)?;
        let receives = Queue::new(mappings, receive_ring_size, RECEIVE_SIZE)?;
        call.vendor_respond(&QpResponse {
            receive_ring: receives.ring.offset,
            receive_ring_size: receives.ring.length() as u64,
            receive_doorbell: receives.doorbell.offset,
            send_doorbell: sends.doorbell.offset,
            send_ring: sends.ring.offset,
            ..QpResponse::default()
        })?;
        Ok(Box::new(Queues { number: number as u16, sends, receives }))
    }

    fn create_handle(&mut self, call: &Call, number: u32) -> Result<()> {
        call.vendor_respond(&[0, number])
    }

    /// Each queue has a doorbell of its own, which costs nothing to look at.
    fn take_doorbells(&mut self) -> bool {
        true
    }

    fn store(&mut self, offset: u64, value: u64) {
        if value >> 31 == 1
            && let Some(doorbell) = self.doorbells.get(&offset).and_then(Weak::upgrade)
        {
            doorbell.arm.set(Some(value as u32));
        }
    }
}

struct Queue {
    ring: Rc<Pages>,
    /// Holds the count of descriptors posted.
    doorbell: Rc<Pages>,
    stride: usize,
    count: usize,
    taken: u16,
}

impl Queue {
    fn new(mappings: &mut Mappings, size: u32, stride: usize) -> io::Result<Self> {
        let (ring, doorbell) = (mappings.add(size as usize)?, mappings.add(1)?);
        Ok(Self { ring, doorbell, stride, count: (size as usize / stride).max(1), taken: 0 })
    }

    fn next(&mut self) -> Option<Vec<u8>> {
        let slot = usize::from(self.taken) % self.count;
        (self.doorbell.word(0).load(Ordering::Acquire) as u16 != self.taken).then(|| {
            self.taken = self.taken.wrapping_add(1);
            self.ring.read(slot * self.stride, self.stride)
        })
    }

    fn reset(&mut self) {
        self.doorbell.write(0, &[0; 4]);
        self.taken = 0;
    }
}

struct Queues {
    number: u16,
    sends: Queue,
    receives: Queue,
}

impl ReceiveQueue for Queues {
    /// A receive is a row of descriptors, of which the first has its id.
    fn next_receive(&mut self) -> io::Result<Option<Receive>> {
        let mut receive = None;
        while let Some(entry) = self.receives.next() {
            let Receive { segments, .. } = receive
                .get_or_insert(Receive { segments: Vec::new(), index: entry.le16(8).into() });
            segments.push(Segment {
                address: entry.le64(0),
                length: entry.le16(10).into(),
                key: entry.le32(12) & KEY_MASK,
            });
            if entry.le32(12) >> 31 == 1 {
                break;
            }
        }
        Ok(receive)
    }
}

impl WorkQueues for Queues {
    fn next_send(&mut self) -> io::Result<Option<Request>> {
        let Some(entry) = self.sends.next() else { return Ok(None) };
        let (control, length, data) = (entry[2], usize::from(entry.le16(6)), &entry[32..]);
        let segment = |it: &[u8]| Segment {
            length: it.le32(0),
            key: it.le32(4) & KEY_MASK,
            address: it.le64(8),
        };
        let list = |bytes: &[u8]| Payload::Segments(bytes.chunks(16).map(segment).collect());
        // A READ or WRITE has the peer's range first, in the form of a segment but with a whole key.
        let remote = Remote { key: data.le32(4), address: data.le64(8) };
        let is_one_range = length == 1 && data.le32(0) == data.le32(16);
        let (operation, payload) = match (control & 0xf, control & 1 << 5 != 0) {
            (SEND, false) if length <= 2 => {
                (Operation::Send { invalidate: None }, list(&data[..16 * length]))
            }
            (SEND, true) if length <= data.len() => {
                (Operation::Send { invalidate: None }, Payload::Inline(data[..length].to_vec()))
            }
            (READ, false) if is_one_range => (Operation::Read(remote), list(&data[16..])),
            (WRITE, false) if is_one_range => (Operation::Write(remote), list(&data[16..])),
            _ => {
                let why = format!("the device has no such request: {:02x?}", &entry[..8]);
                (Operation::Malformed(why), Payload::default())
            }
        };
        let route = Route::Handle(entry.le16(12).into());
        Ok(Some(Request {
            operation,
            payload,
            immediate: (control & 1 << 4 != 0).then(|| entry.le32(8)),
            destination: Some(Destination {
                route,
                queue_pair: entry.le16(4).into(),
                queue_key: entry.le32(16),
            }),
            signalled: entry[3] & 1 << 4 != 0,
            index: entry.le16(0).into(),
            opcode: control & 0xf,
            ..Request::default()
        }))
    }

    fn sent(&mut self, request: &Request, outcome: Outcome) -> Entry {
        let mut entry = self.entry(1, request.index, outcome);
        entry[3] |= request.opcode << 4;
        entry
    }

    fn received(&mut self, receive: &Receive, outcome: Outcome) -> Entry {
        const UNKNOWN_HANDLE: u32 = 0xffff;
        let mut entry = self.entry(2, receive.index, outcome);
        if let Ok(&Done { length, immediate, is_write, source: Some(source), .. }) = outcome {
            entry[3] |= u8::from(immediate.is_some()) << 3;
            for (at, field) in
                [(6, length), (8, source.handle.unwrap_or(UNKNOWN_HANDLE)), (10, source.queue_pair)]
            {
                entry.put(at, (field as u16).to_le_bytes());
            }
            entry.put(12, immediate.unwrap_or(0).to_le_bytes());
            if is_write {
                entry[3] |= WRITE << 4;
                entry.extend((length >> 16).to_le_bytes());
            } else if source.handle.is_none() {
                entry.extend(source.gid.octets());
            }
        }
        entry
    }

    fn modify(&mut self, _: &Call, state: u32, _: u32) -> Result<()> {
        if state == IBV_QPS_RESET {
            self.sends.reset();
            self.receives.reset();
        }
        Ok(())
    }
}

impl Queues {
    fn entry(&self, queue: u8, id: u32, outcome: Outcome) -> Entry {
        let status = match outcome {
            Ok(_) => 0,
            Err(Status::Flushed) => 1,
            Err(Status::LocalProtection) => 5,
            Err(Status::LocalLength) => 6,
            Err(Status::RemoteAccess) => 7,
            Err(Status::RemoteDestination) => 9,
            Err(Status::RnrRetryExceeded) => 10,
            Err(Status::RemoteInvalidRequest) => 11,
            Err(Status::RemoteOperation) => 12,
            Err(Status::RetryExceeded) => 13,
            Err(Status::UnknownPeer) => 14,
            Err(Status::LocalOperation | Status::Bind) => 3,
        };
        let mut entry = vec![0; 16];
        entry.put(0, (id as u16).to_le_bytes());
        entry.put(2, [status, queue << 1]);
        entry.put(4, self.number.to_le_bytes());
        entry
    }
}

struct Completions {
    ring: Rc<Pages>,
    stride: usize,
    count: u32,
    tells_source: bool,
    produced: u32,
    /// Only a queue with a channel has one.
    doorbell: Option<Rc<Doorbell>>,
    events: u32,
}

impl Completions {
    fn unread(&self, consumer: u16) -> u32 {
        (self.produced as u16).wrapping_sub(consumer).into()
    }
}

impl CompletionRing for Completions {
    /// An overrun cannot be told: the provider does not say how far it has read when a poll ends at an
    /// empty queue.
    fn push(&mut self, mut entry: Entry) -> io::Result<bool> {
        let is_write = entry[3] >> 4 == WRITE;
        entry.truncate(if self.tells_source || is_write { self.stride } else { 16 });
        entry[3] |= u8::from((self.produced / self.count).is_multiple_of(2));
        self.ring.write((self.produced % self.count) as usize * self.stride, &entry);
        self.produced = self.produced.wrapping_add(1);
        Ok(true)
    }

    /// An arm bears the number of events that the program has read. With one unread it does nothing.
    fn take_arm(&mut self) -> io::Result<Option<Arm>> {
        let arm = self.doorbell.as_ref().and_then(|doorbell| doorbell.arm.take());
        let arm = arm.filter(|arm| arm >> 29 & 3 == self.events & 3);
        Ok(arm.map(|arm| Arm { solicited_only: false, unread: self.unread(arm as u16) }))
    }

    fn event_raised(&mut self) {
        self.events = self.events.wrapping_add(1);
    }
}
