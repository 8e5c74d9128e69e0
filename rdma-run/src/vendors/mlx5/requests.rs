//! mlx5's send and receive rings, as in rdma-core's `mlx5dv.h`. All is big-endian.

use std::io;
use std::rc::Rc;

use rdma_sys::*;

use super::{Clock, ECE_OPTIONS, Mlx5, QpRequest, completions};
use crate::adapter::work::*;
use crate::call::{Call, Result};
use crate::host::{Grh, Path};
use crate::kernel::abi::CreateQp;
use crate::process::{Process, Ring};
use crate::vendors::{Fields, Link};

const BLOCK: usize = 64;
const SEGMENT: usize = 16;
const END_OF_LIST: u32 = 0x100;

pub struct Queues {
    pub number: u32,
    pub user_index: u32,
    pub link: Link,
    pub clock: Rc<Clock>,
    is_datagram: bool,
    sends: Ring,
    receives: Ring,
    /// Two words: the receives posted, and the send blocks posted.
    record: u64,
    next_block: u16,
    next_receive: u16,
    scatters_receives: bool,
    scatters_reads: bool,
}

impl Queues {
    pub fn new(
        process: &Rc<Process>,
        number: u32,
        request: &CreateQp,
        vendor: &QpRequest,
        driver: &Mlx5,
    ) -> Result<Self> {
        const SCATTER_TO_CQE: u32 = 1 << 1;
        const ALLOW_SCATTER_TO_CQE: u32 = 1 << 8;
        let (transport, stride) = (u32::from(request.transport), 1 << vendor.receive_shift);
        let sends = vendor.ring.wrapping_add(u64::from(vendor.receives) << vendor.receive_shift);
        let scatters = vendor.flags & SCATTER_TO_CQE != 0 && transport != IBV_QPT_UD;
        Ok(Self {
            number,
            user_index: vendor.user_index,
            link: driver.link,
            clock: driver.clock.clone(),
            is_datagram: transport == IBV_QPT_UD,
            sends: Ring::new(process, sends, BLOCK, vendor.send_blocks)?,
            receives: Ring::new(process, vendor.ring, stride, vendor.receives)?,
            record: vendor.record,
            next_block: 0,
            next_receive: 0,
            scatters_receives: scatters,
            // As the kernel's `configure_requester_scat_cqe`.
            scatters_reads: scatters
                && (request.signal_all != 0 || vendor.flags & ALLOW_SCATTER_TO_CQE != 0),
        })
    }

    fn decode(&self, entry: &[u8]) -> std::result::Result<Request, String> {
        let (opcode, word, mut rest) = (entry[3], entry.be32(12), &entry[SEGMENT..]);
        if (entry.be16(1), entry.be32(4) >> 8) != (self.next_block, self.number) {
            return Err(format!(
                "its control segment is another entry's: {:02x?}",
                &entry[..SEGMENT]
            ));
        }
        let mut take = |length| rest.split_off(..length).ok_or("it is too short for its opcode");
        let destination = (self.is_datagram && opcode != 0).then(|| take(48)).transpose()?;
        let mut remote = || {
            take(SEGMENT).map(|segment| Remote { address: segment.be64(0), key: segment.be32(8) })
        };
        let operation = match opcode {
            0x00 => Operation::Nop,
            0x01 => Operation::Send { invalidate: Some(word) },
            0x0a | 0x0b => Operation::Send { invalidate: None },
            0x08 | 0x09 => Operation::Write(remote()?),
            0x10 => Operation::Read(remote()?),
            0x11 => {
                let (remote, operands) = (remote()?, take(SEGMENT)?);
                Operation::CompareSwap { remote, compare: operands.be64(8), swap: operands.be64(0) }
            }
            0x12 => Operation::FetchAdd(remote()?, take(SEGMENT)?.be64(0)),
            0x25 => key_change(word, std::mem::take(&mut rest)),
            _ => return Err(format!("the model has no opcode {opcode:#x}")),
        };
        Ok(Request {
            operation,
            payload: payload(rest)?,
            immediate: matches!(opcode, 0x09 | 0x0b).then_some(word),
            destination: destination.map(|vector| self.destination(vector)),
            ..Request::default()
        })
    }

    fn destination(&self, vector: &[u8]) -> Destination {
        let (word, is_roce) = (vector.be32(28), self.link.is_roce());
        let grh = (is_roce || word >> 30 == 1).then(|| Grh {
            dgid: vector.field(32).into(),
            sgid_index: (word >> 20) as u8,
            hop_limit: vector[27],
            traffic_class: vector[26],
            flow_label: word & 0xf_ffff,
        });
        let path = Path {
            dlid: vector.be16(14),
            service_level: (vector[12] & 0xf) >> u8::from(is_roce),
            grh,
        };
        Destination {
            route: Route::Inline(path),
            queue_pair: vector.be32(8) & 0xff_ffff,
            queue_key: vector.be32(0),
        }
    }
}

/// A UMR, which binds a window or frees it: a control segment, a key's context, and its one range.
fn key_change(key: u32, entry: &[u8]) -> Operation {
    const CHECK_QPN: u8 = 1 << 3;
    const FREE: u8 = 1 << 6;
    let [control, free, rights, tag] = [0, 48, 50, 55].map(|at| entry.field::<1>(at)[0]);
    if free & FREE != 0 {
        return Operation::Invalidate { key, same_pair: control & CHECK_QPN != 0 };
    }
    let bits =
        [(4, IBV_ACCESS_REMOTE_READ), (5, IBV_ACCESS_REMOTE_WRITE), (6, IBV_ACCESS_REMOTE_ATOMIC)];
    Operation::Bind(Bind {
        key: key & !0xff | u32::from(tag),
        region_key: entry.be32(116),
        address: entry.be64(120),
        iova: entry.be64(64),
        length: entry.be64(72),
        access: bits
            .iter()
            .map(|(bit, right)| if rights >> bit & 1 == 1 { *right } else { 0 })
            .sum(),
    })
}

fn payload(bytes: &[u8]) -> std::result::Result<Payload, String> {
    const INLINE: u32 = 1 << 31;
    if bytes.be32(0) & INLINE != 0 {
        let data = bytes[4..].get(..(bytes.be32(0) & !INLINE) as usize);
        return Ok(Payload::Inline(data.ok_or("its inline data is longer than it is")?.to_vec()));
    }
    let segments = segments(bytes);
    if segments.iter().any(|segment| segment.length == 0) {
        return Err("a segment of length 0 means 2 GiB to this adapter".into());
    }
    Ok(Payload::Segments(segments))
}

fn segments(bytes: &[u8]) -> Vec<Segment> {
    let all = bytes.chunks(SEGMENT).map(|it| Segment {
        length: it.be32(0),
        key: it.be32(4),
        address: it.be64(8),
    });
    all.take_while(|segment| segment.key != END_OF_LIST).collect()
}

/// A count from a doorbell record.
fn posted(ring: &Ring, record: u64) -> io::Result<u16> {
    Ok(u32::from_be(ring.process().read(record)?) as u16)
}

impl ReceiveQueue for Queues {
    fn next_receive(&mut self) -> io::Result<Option<Receive>> {
        if posted(&self.receives, self.record)? == self.next_receive {
            return Ok(None);
        }
        let index = u32::from(self.next_receive);
        self.next_receive = self.next_receive.wrapping_add(1);
        Ok(Some(Receive { segments: segments(&self.receives.read(index, 1)?), index }))
    }
}

impl WorkQueues for Queues {
    fn next_send(&mut self) -> io::Result<Option<Request>> {
        if posted(&self.sends, self.record + 4)? == self.next_block {
            return Ok(None);
        }
        let index = u32::from(self.next_block);
        let mut entry = self.sends.read(index, 1)?;
        let length = SEGMENT * usize::from(entry[7] & 0x3f).max(1);
        let blocks = length.div_ceil(BLOCK);
        entry.extend(self.sends.read(index + 1, blocks - 1)?);
        let malformed =
            |why| Request { operation: Operation::Malformed(why), ..Request::default() };
        let request = self.decode(&entry[..length]).unwrap_or_else(malformed);
        self.next_block = self.next_block.wrapping_add(blocks as u16);
        let (signalled, solicited) = (entry[11] & 8 != 0, entry[11] & 2 != 0);
        Ok(Some(Request { signalled, solicited, index, opcode: entry[3], ..request }))
    }

    fn sent(&mut self, request: &Request, outcome: Outcome) -> Entry {
        completions::encode(self, Side::Send, request.index, request.opcode, outcome)
    }

    fn received(&mut self, receive: &Receive, outcome: Outcome) -> Entry {
        completions::encode(self, Side::Receive, receive.index, 0, outcome)
    }

    fn scatter_limit(&self, side: Side) -> usize {
        let scatters =
            if side == Side::Send { self.scatters_reads } else { self.scatters_receives };
        if scatters { 32 } else { 0 }
    }

    fn modify(&mut self, call: &Call, state: u32, _: u32) -> Result<()> {
        if state == IBV_QPS_RESET {
            (self.next_block, self.next_receive) = (0, 0);
        }
        let [.., options] = call.vendor_request::<[u32; 4]>()?;
        call.vendor_respond(&[call.vendor_room(), 0, options & ECE_OPTIONS])
    }
}

/// A linked list: each entry begins with the index of the next.
pub struct SharedQueue {
    ring: Ring,
    record: u64,
    head: u16,
    taken: u16,
}

impl SharedQueue {
    pub fn new(ring: Ring, record: u64) -> Self {
        Self { ring, record, head: 0, taken: 0 }
    }
}

impl ReceiveQueue for SharedQueue {
    fn next_receive(&mut self) -> io::Result<Option<Receive>> {
        if self.posted()? == 0 {
            return Ok(None);
        }
        let index = u32::from(self.head);
        let entry = self.ring.read(index, 1)?;
        (self.head, self.taken) = (entry.be16(2), self.taken.wrapping_add(1));
        Ok(Some(Receive { segments: segments(&entry[SEGMENT..]), index }))
    }

    fn posted(&self) -> io::Result<u32> {
        Ok(posted(&self.ring, self.record)?.wrapping_sub(self.taken).into())
    }
}
