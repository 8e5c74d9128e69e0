//! Packets that wait for a link to take them.

use rdma_wire::{Header, ICRC_LEN, MAX_HEADER_LEN, Mtu};

use super::{Denied, Path};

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

/// Whole packets in order, with room for an ICRC that the link fills in.
#[derive(Debug, Default)]
pub struct Outbox {
    bytes: Vec<u8>,
    len: usize,
    packets: usize,
    trains: Vec<Train>,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.packets == 0
    }

    /// How many more requests belong in this burst, if each has a payload of `size`.
    #[inline]
    pub(super) fn room_for_requests(&self, size: usize) -> usize {
        let by_bytes = BURST_BYTES.saturating_sub(self.len) / (size + MAX_HEADER_LEN + ICRC_LEN);
        by_bytes.min(BURST_PACKETS.saturating_sub(self.packets))
    }

    /// Responses have a share of their own, so that requests cannot crowd them out.
    #[inline]
    pub(super) fn has_room_for_response(&self) -> bool {
        self.len < 2 * BURST_BYTES && self.packets < 2 * BURST_PACKETS
    }

    /// Adds a packet, unless `fill` fails to provide its payload.
    #[inline]
    pub(super) fn push_with(
        &mut self,
        path: &Path,
        header: &Header,
        payload_len: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), Denied>,
    ) -> Result<(), Denied> {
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
            _ => self.trains.push(Train { path: *path, packet_len: len, packets: 1, len }),
        }
        self.len += len;
        self.packets += 1;
        Ok(())
    }

    #[inline]
    pub(super) fn push(&mut self, path: &Path, header: &Header, payload: &[u8]) {
        // Only `fill` can fail, and this one does not.
        let _ = self.push_with(path, header, payload.len(), |bytes| {
            bytes.copy_from_slice(payload);
            Ok(())
        });
    }

    /// Empties the outbox, yielding each train with its bytes.
    pub fn drain(&mut self) -> impl Iterator<Item = (Train, &mut [u8])> {
        (self.len, self.packets) = (0, 0);
        let mut rest = &mut self.bytes[..];
        self.trains.drain(..).map_while(move |it| Some((it, rest.split_off_mut(..it.len)?)))
    }
}
