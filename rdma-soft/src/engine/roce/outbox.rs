//! Packets that wait for a link to take them.

use rdma_wire::{Header, ICRC_LEN, MAX_HEADER_LEN, Mtu};

use crate::engine::{Denied, DomainId, Path, Segment};

/// The longest packet, from its BTH through its ICRC.
pub const MAX_PACKET_LEN: usize = MAX_HEADER_LEN + Mtu::MAX.bytes() + ICRC_LEN;

/// A burst is small enough to stay in the cache from being built to being sent.
const BURST_BYTES: usize = 32 * MAX_PACKET_LEN;
const BURST_PACKETS: usize = 128;

/// Packets of one length and path, side by side. The last may be shorter.
///
/// That is what segmentation offload takes in one go.
#[derive(Clone, Copy, Debug)]
pub struct Train {
    pub path: Path,
    pub packet_len: usize,
    pub packets: usize,
    pub len: usize,
    /// How many of its payloads are [`Gathered`].
    gathered: usize,
}

impl Train {
    const MAX_PACKETS: usize = 64;
    const MAX_LEN: usize = 65_507;

    #[inline]
    fn admits(&self, path: &Path, len: usize) -> bool {
        len <= self.packet_len
            && self.len == self.packets * self.packet_len
            && self.packets < Self::MAX_PACKETS
            && self.len + len <= Self::MAX_LEN
            && self.path == *path
    }
}

/// A payload that was left in private memory. Its room in the packet is not filled in.
#[derive(Clone, Copy, Debug)]
pub struct Gathered {
    /// Where that room starts in the train.
    pub offset: usize,
    pub source: (DomainId, Segment),
}

/// Packets in order, with room for an ICRC that the link fills in.
#[derive(Debug, Default)]
pub struct Outbox {
    bytes: Vec<u8>,
    len: usize,
    packets: usize,
    trains: Vec<Train>,
    gathered: Vec<Gathered>,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.packets == 0
    }

    /// How many more requests belong in this burst, if each has a payload of `size`.
    #[inline]
    pub(in crate::engine) fn room_for_requests(&self, size: usize) -> usize {
        let by_bytes = BURST_BYTES.saturating_sub(self.len) / (size + MAX_HEADER_LEN + ICRC_LEN);
        by_bytes.min(BURST_PACKETS.saturating_sub(self.packets))
    }

    /// Responses have a share of their own, so that requests cannot crowd them out.
    #[inline]
    pub(in crate::engine) fn has_room_for_response(&self) -> bool {
        self.len < 2 * BURST_BYTES && self.packets < 2 * BURST_PACKETS
    }

    /// Adds a packet, unless `fill` fails to provide its payload.
    #[inline]
    pub(in crate::engine) fn push_with(
        &mut self,
        path: &Path,
        header: &Header,
        payload_len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), Denied>,
    ) -> Result<(), Denied> {
        if self.packets == 0 {
            self.gathered.clear();
        }
        if self.bytes.len() < self.len + MAX_PACKET_LEN {
            self.bytes.resize(self.len + MAX_PACKET_LEN, 0);
        }
        let packet = &mut self.bytes[self.len..];
        let start = header.emit(payload_len, packet.first_chunk_mut().ok_or(Denied)?);
        let end = start + payload_len;
        packet[end..end + 4].fill(0);
        fill(&mut packet[start..end])?;

        let len = end.next_multiple_of(4) + ICRC_LEN;
        match self.trains.last_mut() {
            Some(train) if train.admits(path, len) => {
                train.packets += 1;
                train.len += len;
            }
            _ => {
                let path = *path;
                self.trains.push(Train { path, packet_len: len, packets: 1, len, gathered: 0 });
            }
        }
        self.len += len;
        self.packets += 1;
        Ok(())
    }

    #[inline]
    pub(in crate::engine) fn push(&mut self, path: &Path, header: &Header, payload: &[u8]) {
        // Only `fill` can fail, and this one does not.
        let _ = self.push_with(path, header, payload.len(), |bytes| {
            bytes.copy_from_slice(payload);
            Ok(())
        });
    }

    /// Adds a packet whose payload stays where it is. The outbox must be drained before any
    /// registration can end.
    #[inline]
    pub(in crate::engine) fn push_gathered(
        &mut self,
        path: &Path,
        header: &Header,
        source: (DomainId, Segment),
    ) {
        let len = source.1.len as usize;
        if self.push_with(path, header, len, |_| Ok(())).is_ok()
            && let Some(train) = self.trains.last_mut()
        {
            let offset = train.len - ICRC_LEN - len.next_multiple_of(4);
            self.gathered.push(Gathered { offset, source });
            train.gathered += 1;
        }
    }

    /// Empties the outbox, yielding each train with its bytes and the payloads that those lack.
    pub fn drain(&mut self) -> impl Iterator<Item = (Train, &mut [u8], &[Gathered])> {
        (self.len, self.packets) = (0, 0);
        let (mut bytes, mut gathered) = (&mut self.bytes[..], &self.gathered[..]);
        self.trains.drain(..).map_while(move |it| {
            Some((it, bytes.split_off_mut(..it.len)?, gathered.split_off(..it.gathered)?))
        })
    }
}
