//! mlx5's completions, as `struct mlx5_cqe64` and `struct mlx5_err_cqe` in rdma-core's `mlx5dv.h`.

use std::io;

use super::requests::Queues;
use crate::adapter::work::*;
use crate::process::Ring;
use crate::vendors::Fields;

const INDEX_MASK: u32 = 0xff_ffff;

pub struct Completions {
    ring: Ring,
    /// Two words: the consumer's index, and the last request to arm.
    record: u64,
    produced: u32,
    last_arm: u32,
    /// The sequence number of the arm that the last event answered.
    answered: Option<u32>,
}

impl Completions {
    pub fn new(ring: Ring, record: u64) -> io::Result<Self> {
        // The first arm writes zero, and must show as a change.
        ring.process().write(record + 4, &[0xff; 4])?;
        Ok(Self { ring, record, produced: 0, last_arm: u32::MAX, answered: None })
    }

    fn word(&self, offset: u64) -> io::Result<u32> {
        self.ring.process().read(self.record + offset).map(u32::from_be)
    }

    fn unread(&self, consumer: u32) -> u32 {
        self.produced.wrapping_sub(consumer) & INDEX_MASK
    }
}

impl CompletionRing for Completions {
    fn push(&mut self, mut entry: Entry) -> io::Result<bool> {
        if self.unread(self.word(0)?) >= self.ring.count() {
            return Ok(false);
        }
        // The owner bit is the parity of the lap.
        self.ring.publish(
            self.produced,
            &mut entry,
            (63, 1),
            self.produced & self.ring.count() != 0,
        )?;
        self.produced = self.produced.wrapping_add(1);
        Ok(true)
    }

    fn take_arm(&mut self) -> io::Result<Option<Arm>> {
        let arm = self.word(4)?;
        let is_new =
            std::mem::replace(&mut self.last_arm, arm) != arm && self.answered != Some(arm >> 28);
        Ok(is_new.then(|| Arm { solicited_only: arm >> 24 & 1 == 1, unread: self.unread(arm) }))
    }

    fn event_raised(&mut self) {
        self.answered = Some(self.last_arm >> 28);
    }
}

/// libmlx5 finds the queue pair by its user index, and the request by `index`.
pub fn encode(queues: &Queues, side: Side, index: u32, opcode: u8, outcome: Outcome) -> Entry {
    const SCATTERED: u8 = 4;
    let mut entry = vec![0; 64];
    entry.put(32, queues.user_index.to_be_bytes());
    entry.put(56, (u32::from(opcode) << 24 | queues.number).to_be_bytes());
    entry.put(60, (index as u16).to_be_bytes());
    let done = match outcome {
        Ok(done) => done,
        Err(status) => {
            (entry[55], entry[63]) =
                (syndrome(status), if side == Side::Send { 13 } else { 14 } << 4);
            return entry;
        }
    };
    let kind = match (side, done.immediate, done.invalidated) {
        (Side::Send, ..) => 0,
        _ if done.is_write => 1,
        (_, None, None) => 2,
        (_, Some(_), _) => 3,
        (_, _, Some(_)) => 4,
    };
    entry[63] = kind << 4;
    entry.put(36, done.immediate.or(done.invalidated).unwrap_or(0).to_be_bytes());
    entry.put(44, done.length.to_be_bytes());
    entry.put(48, queues.clock.now().to_be_bytes());
    if let Some(source) = done.source {
        // On RoCE the service level's place tells the kind of packet.
        let (has_grh, level) = match source.header {
            _ if !queues.link.is_roce() => (source.header == Header::Grh, source.service_level),
            Header::Ipv4 => (true, 2),
            Header::Ipv6 => (true, 1),
            _ => (true, 0),
        };
        entry.put(22, source.lid.to_be_bytes());
        entry.put(
            24,
            (u32::from(has_grh) << 28 | u32::from(level) << 24 | source.queue_pair).to_be_bytes(),
        );
    }
    if let Some(bytes) = &done.scattered {
        // The data takes the place of the source's fields. The junk catches code that trusts them.
        entry[..32].fill(0xa5);
        entry[..bytes.len()].copy_from_slice(bytes);
        entry[63] |= SCATTERED;
    }
    entry
}

fn syndrome(status: Status) -> u8 {
    match status {
        Status::LocalLength => 0x01,
        Status::LocalOperation => 0x02,
        Status::LocalProtection => 0x04,
        Status::Flushed => 0x05,
        Status::Bind => 0x06,
        Status::RemoteInvalidRequest => 0x12,
        Status::RemoteAccess => 0x13,
        Status::RemoteOperation | Status::RemoteDestination | Status::UnknownPeer => 0x14,
        Status::RetryExceeded => 0x15,
        Status::RnrRetryExceeded => 0x16,
    }
}
