//! Broadcom's BCM57508, with entries of a fixed size. The commands are those of Linux's
//! `include/uapi/rdma/bnxt_re-abi.h`, and the rings those of the provider's header of that name:
//! little-endian. The limits are the ceilings in Linux 6.12's driver.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;

use rdma_sys::*;
use rustix::param::page_size;

use super::{Driver, Fields, Link, PINNED_ACCESS, Profile};
use crate::adapter::work::*;
use crate::call::{Call, Result};
use crate::host::Device;
use crate::kernel::abi::{CreateCq, CreateQp, CreateSrq, DeviceAttributes};
use crate::pages::{Mappings, Pages};
use crate::process::Ring;

const ENTRY: usize = 128;
const HEADER: usize = 32;
/// The send entries that the provider keeps free.
const RESERVED: u32 = 128;

pub const PROFILE: Profile = Profile {
    name_prefix: "bnxt_re",
    pci_vendor: 0x14e4,
    pci_driver: "bnxt_en",
    abi_version: 1,
    link: Link::Roce,
    attributes: DeviceAttributes {
        max_mr_size: 1 << 39,
        page_sizes: 0x7fff_f000,
        vendor_id: 0x14e4,
        vendor_part_id: 0x1750,
        max_qp: 65536,
        max_qp_wr: 65536 - RESERVED - 1,
        flags: 0x0122_5d81,
        max_sge: 6,
        max_sge_rd: 6,
        max_cq: 65536,
        max_cqe: 1_048_575,
        max_mr: 262_144,
        max_pd: 65536,
        max_qp_rd_atom: 126,
        max_qp_init_rd_atom: 126,
        atomic_cap: IBV_ATOMIC_GLOB,
        max_mw: 262_144,
        max_ah: 65536,
        max_srq: 65536,
        max_srq_wr: 65535,
        max_srq_sge: 6,
        ack_delay: 16,
        ..DeviceAttributes::NONE
    },
    max_message: 1 << 30,
    gid_table_length: 256,
    key_numbers: 1 << 24,
    transports: &[IBV_QPT_RC, IBV_QPT_UD],
    region_access: PINNED_ACCESS,
    query_mask: u32::MAX,
    on_demand_paging: false,
    timestamp_mask: 0,
    clock_khz: 0,
    open,
};

abi! {
    struct ContextResponse {
        device: u32, max_qp: u32, page_size: u32, completion_size: u32, max_completions: u32,
        reserved: u32, mask: u64, chip: [u32; 2],
    }
}

/// The kinds of doorbell.
const SEND: u64 = 0;
const RECEIVE: u64 = 1;
const SHARED: u64 = 2;
const CONSUMER: u64 = 4;
const ARM_SOLICITED: u64 = 5;
const ARM_ALL: u64 = 6;

/// All queues share one doorbell register, so it is trapped. This is the last index for each kind
/// and queue.
type Doorbells = Rc<RefCell<HashMap<(u64, u32), u32>>>;

struct Bnxt {
    /// Newer providers do not round their rings up to a power of two.
    exact_sizes: bool,
    /// Where the kernel leaves a new address handle's number.
    shared_page: Rc<Pages>,
    register: Rc<Pages>,
    doorbells: Doorbells,
}

fn open(device: &Device, call: &Call, mappings: &mut Mappings) -> Result<Box<dyn Driver>> {
    const HAS_CHIP_AND_MODE: u64 = 0b11;
    const EXACT_SIZES: u64 = 0x10;
    let (exact_sizes, limits) =
        (call.vendor_request::<u64>()? & 1 == 1, &device.profile.attributes);
    call.vendor_respond(&ContextResponse {
        max_qp: limits.max_qp,
        page_size: page_size() as u32,
        completion_size: 32,
        max_completions: limits.max_cqe,
        mask: HAS_CHIP_AND_MODE | if exact_sizes { EXACT_SIZES } else { 0 },
        chip: [limits.vendor_part_id, 0],
        ..ContextResponse::default()
    })?;
    let (shared_page, register) = (mappings.add_at(0)?, mappings.add_trapped()?);
    Ok(Box::new(Bnxt { exact_sizes, shared_page, register, doorbells: Doorbells::default() }))
}

impl Bnxt {
    /// `entries` is one more than the ring holds.
    fn queue(
        &self,
        call: &Call,
        (kind, number): (u64, u32),
        address: u64,
        stride: usize,
        entries: u32,
    ) -> Result<Queue> {
        let count =
            if self.exact_sizes || entries == 0 { entries } else { entries.next_power_of_two() };
        let ring = Ring::new(&call.process, address, stride, count)?;
        let mut queue =
            Queue { ring, doorbells: self.doorbells.clone(), name: (kind, number), position: 0 };
        queue.reset();
        Ok(queue)
    }
}

impl Driver for Bnxt {
    fn allocate_domain(&mut self, call: &Call, number: u32) -> Result<()> {
        call.vendor_respond(&[number.into(), self.register.offset])
    }

    fn create_cq(
        &mut self,
        call: &Call,
        _: &mut Mappings,
        number: u32,
        request: &mut CreateCq,
    ) -> Result<Box<dyn CompletionRing>> {
        const FIRST_PHASE: u32 = 1;
        require!(request.flags == 0, OPNOTSUPP, "a completion queue has no flags");
        require!(request.entries > 0, INVAL, "a completion queue needs entries");
        let queue =
            self.queue(call, (CONSUMER, number), call.vendor_request()?, 32, request.entries + 1)?;
        request.entries = queue.ring.count();
        call.vendor_respond(&[number, 0, FIRST_PHASE])?;
        let mut ring = Completions { queue, phase: true };
        ring.take_arm()?;
        Ok(Box::new(ring))
    }

    fn create_srq(
        &mut self,
        call: &Call,
        number: u32,
        request: &CreateSrq,
    ) -> Result<Box<dyn ReceiveQueue>> {
        let queue =
            self.queue(call, (SHARED, number), call.vendor_request()?, ENTRY, request.max_wr + 1)?;
        call.vendor_respond(&number)?;
        Ok(Box::new(queue))
    }

    fn create_qp(
        &mut self,
        call: &Call,
        _: &mut Mappings,
        number: u32,
        request: &mut CreateQp,
    ) -> Result<Box<dyn WorkQueues>> {
        let ([sends, receives, handle], asked) =
            (call.vendor_request::<[u64; 3]>()?, &mut request.capacity);
        let (limits, most_inline) = (&PROFILE.attributes, (ENTRY - HEADER) as u32);
        let fits = asked.send_wr.max(asked.receive_wr) <= limits.max_qp_wr
            && asked.send_sge.max(asked.receive_sge) <= limits.max_sge
            && asked.inline <= most_inline;
        require!(fits, INVAL, "the device does not have {asked:?}");
        if asked.inline > 0 {
            asked.inline = most_inline;
        }
        let has_shared_queue = request.has_shared_queue != 0;
        let receive_count = if has_shared_queue { 0 } else { asked.receive_wr + 1 };
        let queues = Queues {
            handle,
            is_datagram: u32::from(request.transport) == IBV_QPT_UD,
            has_shared_queue,
            sends: self.queue(call, (SEND, number), sends, ENTRY, asked.send_wr + RESERVED + 1)?,
            receives: self.queue(call, (RECEIVE, number), receives, ENTRY, receive_count)?,
            terminated: [false; 2],
        };
        call.vendor_respond(&number)?;
        Ok(Box::new(queues))
    }

    fn create_handle(&mut self, _: &Call, number: u32) -> Result<()> {
        self.shared_page.write(0x10, &number.to_ne_bytes());
        Ok(())
    }

    fn store(&mut self, _: u64, value: u64) {
        let (kind, number, index) =
            (value >> 60, (value >> 32) as u32 & 0xf_ffff, value as u32 & 0xff_ffff);
        let mut doorbells = self.doorbells.borrow_mut();
        doorbells.insert((kind, number), index);
        if matches!(kind, ARM_SOLICITED | ARM_ALL) {
            doorbells.insert((CONSUMER, number), index);
        }
    }
}

/// A ring, with the model's index in it. The program's is the last that its doorbell gave.
struct Queue {
    ring: Ring,
    doorbells: Doorbells,
    name: (u64, u32),
    position: u32,
}

impl Queue {
    fn rung(&self) -> u32 {
        self.doorbells.borrow().get(&self.name).copied().unwrap_or(0)
    }

    fn distance(&self, from: u32, to: u32) -> u32 {
        (i64::from(to) - i64::from(from)).rem_euclid(self.ring.count().max(1).into()) as u32
    }

    fn advance(&mut self) {
        self.position = (self.position + 1) % self.ring.count();
    }

    /// The next entry, cut to the size that its header gives, unless that is impossible.
    fn next(&mut self) -> io::Result<Option<Vec<u8>>> {
        if self.distance(self.position, self.rung()) == 0 {
            return Ok(None);
        }
        let mut entry = self.ring.read(self.position, 1)?;
        entry.truncate((16 * usize::from(entry[2])).max(HEADER));
        self.advance();
        Ok(Some(entry))
    }

    fn reset(&mut self) {
        self.doorbells.borrow_mut().remove(&self.name);
        self.position = 0;
    }
}

fn segments(entry: &[u8]) -> Vec<Segment> {
    entry[HEADER..]
        .chunks(16)
        .map(|it| Segment { address: it.le64(0), key: it.le32(8), length: it.le32(12) })
        .collect()
}

impl ReceiveQueue for Queue {
    fn next_receive(&mut self) -> io::Result<Option<Receive>> {
        Ok(self.next()?.map(|entry| Receive { segments: segments(&entry), index: entry.le32(8) }))
    }

    fn posted(&self) -> io::Result<u32> {
        Ok(self.distance(self.position, self.rung()))
    }
}

struct Queues {
    /// The provider's pointer, which it takes from each completion.
    handle: u64,
    is_datagram: bool,
    has_shared_queue: bool,
    sends: Queue,
    receives: Queue,
    terminated: [bool; 2],
}

impl ReceiveQueue for Queues {
    fn next_receive(&mut self) -> io::Result<Option<Receive>> {
        self.receives.next_receive()
    }
}

impl WorkQueues for Queues {
    fn next_send(&mut self) -> io::Result<Option<Request>> {
        let index = self.sends.position;
        let Some(entry) = self.sends.next()? else { return Ok(None) };
        let (opcode, flags, word, length) = (entry[0], entry[1], entry.le32(4), entry.le32(8));
        let (remote, word_at) = (
            Remote { address: entry.le64(16), key: entry.le32(24) },
            Remote { address: entry.le64(8), key: word },
        );
        let payload = match entry[HEADER..].get(..length as usize) {
            Some(bytes) if flags & 0x10 != 0 => Payload::Inline(bytes.to_vec()),
            _ => Payload::Segments(segments(&entry)),
        };
        let operation = match opcode {
            _ if !(2..=8).contains(&entry[2]) => {
                Operation::Malformed(format!("its header is not filled in: {:02x?}", &entry[..16]))
            }
            0x08 => Operation::CompareSwap {
                remote: word_at,
                compare: entry.le64(24),
                swap: entry.le64(16),
            },
            0x0b => Operation::FetchAdd(word_at, entry.le64(16)),
            _ if payload.length() != length.into() => {
                Operation::Malformed(format!("its header says {length} bytes"))
            }
            0x00 | 0x01 => Operation::Send { invalidate: None },
            0x04 | 0x05 => Operation::Write(remote),
            0x06 => Operation::Read(remote),
            _ => Operation::Malformed(format!("there is no opcode {opcode:#x}")),
        };
        let route = Route::Handle(entry.le32(20));
        Ok(Some(Request {
            operation,
            payload,
            immediate: matches!(opcode, 0x01 | 0x05).then_some(word),
            destination: self.is_datagram.then(|| Destination {
                route,
                queue_pair: entry.le32(16),
                queue_key: entry.le32(12),
            }),
            signalled: flags & 0x01 != 0,
            solicited: flags & 0x08 != 0,
            index,
            opcode,
        }))
    }

    fn sent(&mut self, request: &Request, outcome: Outcome) -> Entry {
        let mut entry = completion(0, outcome.map_or_else(requester_status, |_| 0), 0);
        entry.put(0, self.handle.to_le_bytes());
        entry.put(8, ((request.index + 1) % self.sends.ring.count()).to_le_bytes());
        entry
    }

    fn received(&mut self, receive: &Receive, outcome: Outcome) -> Entry {
        let (failed, status) = (Done::default(), outcome.map_or_else(responder_status, |_| 0));
        let done = outcome.unwrap_or(&failed);
        let version = match done.source.map(|source| source.header) {
            Some(Header::Ipv4) => 2,
            Some(Header::Ipv6) => 3,
            _ => 0,
        };
        let flags = u8::from(self.has_shared_queue)
            | u8::from(done.immediate.is_some()) << 1
            | u8::from(done.is_write) << 3
            | version << 4;
        let mut entry = completion(1 + u8::from(self.is_datagram), status, flags);
        entry.put(0, done.length.to_le_bytes());
        entry.put(4, done.immediate.unwrap_or(0).to_le_bytes());
        entry.put(8, self.handle.to_le_bytes());
        entry.put(22, done.source.map_or(0, |source| source.queue_pair as u16).to_le_bytes());
        entry.put(28, receive.index.to_le_bytes());
        entry
    }

    /// The adapter writes one terminal completion, and the provider makes up the rest.
    fn flush(&mut self, side: Side) -> io::Result<Option<Entry>> {
        let mut entry = completion(0xe, 0, 0);
        entry.put(0, self.handle.to_le_bytes());
        Ok((!std::mem::replace(&mut self.terminated[side as usize], true)).then_some(entry))
    }

    fn modify(&mut self, _: &Call, state: u32, _: u32) -> Result<()> {
        if state == IBV_QPS_RESET {
            self.sends.reset();
            self.receives.reset();
            self.terminated = [false; 2];
        }
        Ok(())
    }
}

fn completion(kind: u8, status: u8, flags: u8) -> Entry {
    let mut entry = vec![0; 32];
    entry.put(24, [kind << 1, status, flags]);
    entry
}

fn requester_status(status: Status) -> u8 {
    match status {
        Status::LocalLength => 2,
        Status::LocalOperation => 3,
        Status::LocalProtection => 4,
        Status::Bind => 5,
        Status::RemoteInvalidRequest => 6,
        Status::RemoteAccess => 7,
        Status::RemoteOperation | Status::RemoteDestination | Status::UnknownPeer => 8,
        Status::RnrRetryExceeded => 9,
        Status::RetryExceeded => 10,
        Status::Flushed => 11,
    }
}

fn responder_status(status: Status) -> u8 {
    match status {
        Status::LocalLength => 2,
        Status::LocalProtection => 3,
        _ => 6,
    }
}

struct Completions {
    queue: Queue,
    phase: bool,
}

impl CompletionRing for Completions {
    fn push(&mut self, mut entry: Entry) -> io::Result<bool> {
        let queue = &mut self.queue;
        if queue.distance(queue.position, queue.rung()) == 1 {
            return Ok(false);
        }
        queue.ring.publish(queue.position, &mut entry, (24, 1), self.phase)?;
        queue.advance();
        self.phase ^= queue.position == 0;
        Ok(true)
    }

    fn take_arm(&mut self) -> io::Result<Option<Arm>> {
        let queue = &self.queue;
        let [all, solicited] = [ARM_ALL, ARM_SOLICITED]
            .map(|kind| queue.doorbells.borrow_mut().remove(&(kind, queue.name.1)));
        let unread = queue.distance(queue.rung(), queue.position);
        Ok(all.or(solicited).map(|_| Arm { solicited_only: all.is_none(), unread }))
    }
}
