//! Intel's E810 in RoCE mode. The commands are those of Linux's `include/uapi/rdma/irdma-abi.h`, and
//! the rings those of the provider's `defs.h`: little-endian, in quanta of 32 bytes.
//!
//! The limits are from `ibv_devinfo -v` in deepseek-ai/3FS#192, but for the depth and the segments,
//! which are those of Linux 6.12's driver.

use std::io;
use std::rc::Rc;

use rdma_sys::*;

use super::{Driver, Fields, Link, PINNED_ACCESS, Profile};
use crate::adapter::work::*;
use crate::call::{Call, Result};
use crate::host::Device;
use crate::kernel::abi::{CreateCq, CreateQp, DeviceAttributes};
use crate::pages::{Mappings, Pages};
use crate::process::Ring;

const QUANTUM: usize = 32;
const MOST_QUANTA: u32 = 32768;
/// The quanta of a send ring that the provider keeps free.
const RESERVED: u32 = 258;
const INLINE: u32 = 101;
const VALID: (usize, u8) = (31, 0x80);

pub const PROFILE: Profile = Profile {
    name_prefix: "irdma",
    pci_vendor: 0x8086,
    pci_driver: "ice",
    abi_version: 0,
    link: Link::RoceV2,
    attributes: DeviceAttributes {
        max_mr_size: 0x2000_0000_0000,
        page_sizes: 0x4020_1000,
        vendor_id: 0x8086,
        vendor_part_id: 5522,
        hardware_version: 2,
        max_qp: 4092,
        max_qp_wr: (MOST_QUANTA - RESERVED) / 8,
        flags: 0x0122_1000,
        max_sge: 13,
        max_sge_rd: 13,
        max_cq: 8189,
        max_cqe: 1_048_574,
        max_mr: 4_194_301,
        max_pd: 262_141,
        max_qp_rd_atom: 8,
        max_qp_init_rd_atom: 8,
        max_mcast_grp: 4096,
        max_mcast_qp_attach: 8,
        max_total_mcast_qp_attach: 32768,
        max_ah: 131_072,
        ..DeviceAttributes::NONE
    },
    max_message: i32::MAX as u32,
    gid_table_length: 32,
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
        unused: [u32; 3], kernel_version: u32, features: u64, doorbells: u64, segments: u32,
        read_segments: u32, inline: u32, receive_quanta: u32, send_quanta: u32, min_completions: u32,
        max_completions: u32, send_chunk: u16, generation: u16, mask: u64,
    }
}

struct Irdma {
    /// Newer providers pass the depths that the program asked for, and older ones the rings' sizes.
    raw_depths: bool,
    doorbells: Rc<Pages>,
}

fn open(_: &Device, call: &Call, mappings: &mut Mappings) -> Result<Box<dyn Driver>> {
    const RTS_EVENTS_AND_CQ_RESIZE: u64 = 0b11;
    let ([_, mask], doorbells) = (call.vendor_request::<[u64; 2]>()?, mappings.add(1)?);
    call.vendor_respond(&ContextResponse {
        kernel_version: 5,
        features: RTS_EVENTS_AND_CQ_RESIZE,
        doorbells: doorbells.offset,
        segments: PROFILE.attributes.max_sge,
        read_segments: PROFILE.attributes.max_sge_rd,
        inline: INLINE,
        receive_quanta: MOST_QUANTA,
        send_quanta: MOST_QUANTA,
        min_completions: 1,
        max_completions: PROFILE.attributes.max_cqe + 1,
        send_chunk: 8,
        generation: 2,
        mask: mask & 1,
        ..ContextResponse::default()
    })?;
    Ok(Box::new(Irdma { raw_depths: mask & 1 == 1, doorbells }))
}

/// How many quanta each entry is given, as a power of two.
fn shift_for(segments: u32, inline: u32) -> u32 {
    match (segments, inline) {
        (..=1, ..=8) => 0,
        (..=3, ..=39) => 1,
        (..=7, _) => 2,
        _ => 3,
    }
}

impl Irdma {
    fn ring_quanta(&self, depth: u32, shift: u32, reserved: u32) -> Result<u32> {
        let mut quanta = u64::from(depth) << shift;
        if self.raw_depths {
            quanta = (quanta + u64::from(reserved)).next_power_of_two().max(8 << shift);
        }
        require!(
            (1..=MOST_QUANTA.into()).contains(&quanta),
            INVAL,
            "a ring cannot have {quanta} quanta"
        );
        Ok(quanta as u32)
    }
}

impl Driver for Irdma {
    fn allocate_domain(&mut self, call: &Call, number: u32) -> Result<()> {
        call.vendor_respond(&number)
    }

    fn is_ring(&mut self, call: &Call) -> Result<bool> {
        Ok(call.vendor_request::<u16>()? != 0)
    }

    fn create_cq(
        &mut self,
        call: &Call,
        _: &mut Mappings,
        number: u32,
        request: &mut CreateCq,
    ) -> Result<Box<dyn CompletionRing>> {
        let [ring, shadow] = call.vendor_request::<[u64; 2]>()?;
        let ring = Ring::new(&call.process, ring, QUANTUM, request.entries.max(4))?;
        call.vendor_respond(&[number, ring.count()])?;
        Ok(Box::new(Completions { ring, shadow, produced: 0, last_arm: 0 }))
    }

    fn create_qp(
        &mut self,
        call: &Call,
        _: &mut Mappings,
        number: u32,
        request: &mut CreateQp,
    ) -> Result<Box<dyn WorkQueues>> {
        const IMMEDIATE_DATA_AND_ROCE: u32 = 0b111;
        let ([rings, handle], asked) = (call.vendor_request::<[u64; 2]>()?, request.capacity);
        let fits = asked.inline <= INLINE
            && asked.send_sge.max(asked.receive_sge) <= PROFILE.attributes.max_sge;
        require!(fits, INVAL, "the device does not have {asked:?}");
        // Immediate data takes a segment's place.
        let (send_shift, receive_shift) =
            (shift_for(asked.send_sge + 1, asked.inline), shift_for(asked.receive_sge, 0));
        let send_quanta = self.ring_quanta(asked.send_wr, send_shift, RESERVED)?;
        let receive_count = self.ring_quanta(asked.receive_wr, receive_shift, 1)? >> receive_shift;
        let receives =
            rings.wrapping_add((send_quanta as usize * QUANTUM).next_multiple_of(4096) as u64);
        let queues = Queues {
            number,
            handle,
            is_datagram: u32::from(request.transport) == IBV_QPT_UD,
            sends: Queue::new(Ring::new(&call.process, rings, QUANTUM, send_quanta)?),
            receives: Queue::new(Ring::new(
                &call.process,
                receives,
                QUANTUM << receive_shift,
                receive_count,
            )?),
            receive_shift,
            is_used: false,
            is_spent: false,
        };
        call.vendor_respond(&[
            number,
            send_quanta >> send_shift,
            receive_count,
            0,
            0,
            IMMEDIATE_DATA_AND_ROCE,
        ])?;
        Ok(Box::new(queues))
    }

    fn create_handle(&mut self, call: &Call, number: u32) -> Result<()> {
        call.vendor_respond(&number)
    }

    /// One register takes a queue pair's number, and the other a completion queue's.
    fn take_doorbells(&mut self) -> bool {
        self.doorbells.take_doorbell(0) | self.doorbells.take_doorbell(64)
    }
}

/// An entry is posted when its valid bit matches the lap. The first lap's is 1.
struct Queue {
    ring: Ring,
    taken: u32,
    flush: Flush,
}

/// The adapter flushes a queue once, with one completion that the provider repeats for every entry.
/// What is posted after that waits until the provider asks for another.
#[derive(Clone, Copy, PartialEq)]
enum Flush {
    IfPosted,
    Requested,
    Done,
}

impl Queue {
    fn new(ring: Ring) -> Self {
        Self { ring, taken: 0, flush: Flush::IfPosted }
    }

    /// The next entry's header.
    fn peek(&self) -> io::Result<Option<u64>> {
        let header = self.ring.read(self.taken, 1)?.le64(24);
        Ok(((header >> 63 == 1) == (self.taken / self.ring.count()).is_multiple_of(2))
            .then_some(header))
    }

    /// Reads the entry again, since the rest of it is whole only once its header has been seen.
    fn take(&mut self, slots: usize) -> io::Result<(u32, Vec<u8>)> {
        let (index, entry) = (self.taken % self.ring.count(), self.ring.read(self.taken, slots)?);
        self.taken = self.taken.wrapping_add(slots as u32);
        Ok((index, entry))
    }
}

/// The fields of a header.
fn bits(header: u64, first: u32, count: u32) -> u32 {
    (header >> first & ((1 << count) - 1)) as u32
}

/// The first segment lies before the header, unless immediate data does. Empty ones are padding.
fn segments(entry: &[u8], has_immediate: bool) -> Vec<Segment> {
    let more = entry[QUANTUM..].chunks(16).take(bits(entry.le64(24), 38, 4) as usize);
    let all = (!has_immediate).then(|| &entry[..16]).into_iter().chain(more);
    let all = all.map(|it| Segment {
        address: it.le64(0),
        key: it.le32(8),
        length: it.le32(12) & !(1 << 31),
    });
    all.filter(|segment| segment.length > 0).collect()
}

/// Eight bytes lie in the first quantum, and 31 in each of the others.
fn inline(entry: &[u8], length: usize) -> Vec<u8> {
    let rest = entry[QUANTUM..].chunks(QUANTUM).flat_map(|quantum| &quantum[..31]);
    entry[8..16].iter().chain(rest).take(length).copied().collect()
}

struct Queues {
    number: u32,
    /// The provider's pointer, which it takes from each completion.
    handle: u64,
    is_datagram: bool,
    sends: Queue,
    receives: Queue,
    receive_shift: u32,
    is_used: bool,
    /// The driver takes a reset for the error state, which nothing leaves.
    is_spent: bool,
}

impl ReceiveQueue for Queues {
    fn next_receive(&mut self) -> io::Result<Option<Receive>> {
        let entry = self.receives.peek()?.map(|_| self.receives.take(1)).transpose()?;
        Ok(entry.map(|(index, entry)| Receive {
            segments: segments(&entry, false),
            index: index << self.receive_shift,
        }))
    }
}

impl WorkQueues for Queues {
    fn next_send(&mut self) -> io::Result<Option<Request>> {
        let Some(header) = self.sends.peek()? else { return Ok(None) };
        let (opcode, has_immediate, key) =
            (bits(header, 32, 6) as u8, bits(header, 47, 1) == 1, header as u32);
        let inline_length = (bits(header, 57, 1) == 1).then(|| bits(header, 48, 8) as usize);
        let more = inline_length.map_or(bits(header, 38, 4).div_ceil(2) as usize, |it| {
            it.saturating_sub(8).div_ceil(31)
        });
        let (index, entry) = self.sends.take(1 + more)?;
        let remote = Remote { address: entry.le64(16), key };
        let operation = match opcode {
            0x00 | 0x0d => Operation::Write(remote),
            0x01 => Operation::Read(remote),
            0x03 | 0x05 => Operation::Send { invalidate: None },
            0x04 | 0x06 => Operation::Send { invalidate: Some(key) },
            0x08 => Operation::Bind(Bind {
                key: entry.le32(8),
                region_key: entry.le32(12),
                address: entry.le64(0),
                iova: entry.le64(0),
                length: entry.le64(16),
                access: (bits(header, 50, 1) * IBV_ACCESS_REMOTE_READ)
                    | (bits(header, 51, 1) * IBV_ACCESS_REMOTE_WRITE),
            }),
            0x0a => Operation::Invalidate { key: entry.le32(8), same_pair: false },
            0x0c => Operation::Nop,
            _ => Operation::Malformed(format!("there is no opcode {opcode:#x}")),
        };
        let payload = match inline_length {
            _ if matches!(operation, Operation::Bind(_)) => Payload::default(),
            Some(length) => Payload::Inline(inline(&entry, length)),
            None => Payload::Segments(segments(&entry, has_immediate)),
        };
        let (route, queue_pair) = (Route::Handle(bits(header, 0, 17)), entry.le32(20) & 0xff_ffff);
        Ok(Some(Request {
            operation,
            payload,
            immediate: has_immediate.then(|| entry.le32(0)),
            destination: self.is_datagram.then(|| Destination {
                route,
                queue_pair,
                queue_key: entry.le32(16),
            }),
            signalled: bits(header, 62, 1) == 1,
            solicited: matches!(opcode, 0x05 | 0x06 | 0x0d),
            index,
            opcode,
        }))
    }

    fn sent(&mut self, request: &Request, outcome: Outcome) -> Entry {
        self.entry(Side::Send, request.index, request.opcode, outcome)
    }

    fn received(&mut self, receive: &Receive, outcome: Outcome) -> Entry {
        // The packet's own opcode.
        const SEND_ONLY: u8 = 0x04;
        const WRITE_ONLY_WITH_IMMEDIATE: u8 = 0x0b;
        let is_write = outcome.is_ok_and(|done| done.is_write);
        self.entry(
            Side::Receive,
            receive.index,
            if is_write { WRITE_ONLY_WITH_IMMEDIATE } else { SEND_ONLY },
            outcome,
        )
    }

    fn flush(&mut self, side: Side) -> io::Result<Option<Entry>> {
        let queue = self.queue(side);
        let is_due = match std::mem::replace(&mut queue.flush, Flush::Done) {
            Flush::IfPosted => queue.peek()?.is_some(),
            state => state == Flush::Requested,
        };
        Ok(is_due.then(|| self.entry(side, 0, 0, Err(Status::Flushed))))
    }

    /// As the kernel's `irdma_modify_qp_roce`.
    fn modify(&mut self, call: &Call, state: u32, _: u32) -> Result<()> {
        match state {
            IBV_QPS_RESET | IBV_QPS_ERR => self.is_spent |= self.is_used,
            _ => {
                require!(!self.is_spent, INVAL, "irdma cannot use a queue pair again after a reset")
            }
        }
        self.is_used |= state != IBV_QPS_RESET;
        for (side, asked) in
            [Side::Send, Side::Receive].into_iter().zip(call.vendor_request::<[u8; 2]>()?)
        {
            if asked != 0 {
                self.queue(side).flush = Flush::Requested;
            }
        }
        Ok(())
    }
}

impl Queues {
    fn queue(&mut self, side: Side) -> &mut Queue {
        if side == Side::Send { &mut self.sends } else { &mut self.receives }
    }

    /// Immediate data needs a second quantum.
    fn entry(&mut self, side: Side, index: u32, opcode: u8, outcome: Outcome) -> Entry {
        let mut entry = vec![0; QUANTUM];
        let mut last =
            u64::from(side == Side::Send) << 62 | u64::from(opcode) << 56 | u64::from(index) << 32;
        entry.put(8, self.handle.to_le_bytes());
        entry.put(20, self.number.to_le_bytes());
        match outcome {
            Ok(done) => {
                let source = done.source.map(|source| source.queue_pair);
                entry.put(0, done.length.to_le_bytes());
                entry.put(16, done.invalidated.or(source).unwrap_or(0).to_le_bytes());
                last |= u64::from(done.invalidated.is_some()) << 53;
                if let Some(immediate) = done.immediate {
                    last |= 1 << 50;
                    entry.resize(2 * QUANTUM, 0);
                    entry.put(QUANTUM, immediate.to_le_bytes());
                    entry.put(QUANTUM + 24, (1u64 << 62).to_le_bytes());
                }
            }
            Err(status) => {
                self.queue(side).flush = Flush::Done;
                last |= 1 << 55 | 1 << 16 | flush_code(status);
            }
        }
        entry.put(24, last.to_le_bytes());
        entry
    }
}

/// As the kernel's `irdma_set_flush_fields`, which has no code for exhausted RNR retries.
fn flush_code(status: Status) -> u64 {
    match status {
        Status::Flushed | Status::RnrRetryExceeded => 1,
        Status::LocalProtection => 2,
        Status::RemoteAccess => 3,
        Status::LocalOperation => 4,
        Status::RemoteOperation | Status::RemoteDestination | Status::UnknownPeer => 5,
        Status::LocalLength => 6,
        Status::RetryExceeded => 8,
        Status::Bind => 9,
        Status::RemoteInvalidRequest => 10,
    }
}

struct Completions {
    ring: Ring,
    /// The consumer's index, and 32 bytes on the last request to arm.
    shadow: u64,
    produced: u64,
    last_arm: u32,
}

impl Completions {
    fn unread(&self) -> io::Result<u32> {
        let (consumer, count) =
            (self.ring.process().read::<u32>(self.shadow)?, u64::from(self.ring.count()));
        Ok(((self.produced + count - u64::from(consumer) % count) % count) as u32)
    }
}

impl CompletionRing for Completions {
    fn push(&mut self, mut entry: Entry) -> io::Result<bool> {
        let (count, quanta) = (u64::from(self.ring.count()), (entry.len() / QUANTUM) as u64);
        if u64::from(self.unread()?) + quanta >= count {
            return Ok(false);
        }
        for (ahead, quantum) in entry.chunks_mut(QUANTUM).enumerate().rev() {
            let position = self.produced + ahead as u64;
            self.ring.publish(
                (position % count) as u32,
                quantum,
                VALID,
                (position / count).is_multiple_of(2),
            )?;
        }
        self.produced += quanta;
        Ok(true)
    }

    /// An arm sets flags and counts in two bits. Four of them would look like none, so the model
    /// clears the flags.
    fn take_arm(&mut self) -> io::Result<Option<Arm>> {
        let (process, address) = (self.ring.process(), self.shadow + 32);
        let arm = process.read::<u32>(address)?;
        let (flags, sequence) = (arm >> 14 & 3, arm >> 16 & 3);
        if std::mem::replace(&mut self.last_arm, sequence) == sequence && flags == 0 {
            return Ok(None);
        }
        process.write(address + 1, &[0])?;
        Ok(Some(Arm { solicited_only: flags == 2, unread: self.unread()? }))
    }
}
