//! Requests on the shared-memory link, where one slot stands for a run of packets.

use rdma_wire::{Header, Operation, Reth};

use super::TURN_BYTES;
use crate::Status;
use crate::engine::requester::{Entry, Requester};
use crate::engine::{Action, Common, Qp};
use crate::shm::{Carrier, Outgoing, PeerId, Slot, Span, Unsent};

/// With the longest READ on top, this is less than half of the PSN space.
const MAX_IN_FLIGHT: u64 = 1 << 21;

impl Qp {
    /// Sends what the ring and one turn allow.
    #[inline]
    pub(in crate::engine) fn take_turn(&mut self, common: &mut Common) {
        self.sharing.effort = 0;
        self.transmit_requests(common, MAX_IN_FLIGHT);
    }

    /// Whether its latest request still lies in the ring, and so cannot have been lost.
    pub(in crate::engine) fn is_unread(&self, common: &mut Common) -> bool {
        let ring = self.sharing.peer.and_then(|peer| common.peers.outgoing(peer));
        ring.is_some_and(|ring| !ring.is_consumed(self.sharing.position))
    }

    /// Takes one step with the entry at the cursor. Returns false if the turn is over.
    #[inline]
    pub(in crate::engine) fn transmit_slot(&mut self, common: &mut Common, peer: PeerId) -> bool {
        if self.sharing.effort >= TURN_BYTES {
            self.wait_for_turn(common, peer);
            return false;
        }
        if self.sharing.permit.is_some() && self.transmit_directly(common, peer) {
            return true;
        }
        if self.sharing.waiting {
            return false;
        }
        let Requester { cursor, acked, next, .. } = self.requester;
        let Entry { end, len, ref request, .. } = self.requester.queue[cursor];
        let (fetches, reads) =
            (request.action.fetches(), matches!(request.action, Action::Read { .. }));
        let depth = self.attributes.initiator_depth.max(1).into();
        let too_deep = fetches && self.requester.fetches.len() >= depth;
        // The data of a large READ is fetched late, so a request that follows could change it.
        let overtakes = !reads && (acked + 1..=next).contains(&self.sharing.bulk_read_end);
        if too_deep || overtakes || next - acked >= MAX_IN_FLIGHT && self.is_reliable() {
            self.requester.stalled = true;
            return true;
        }
        if reads && len as usize >= Outgoing::MIN_PULL {
            self.sharing.bulk_read_end = end;
        }
        let Some(reached) = self.emit_slot(common, peer, cursor, next..end) else { return false };
        let reliable = self.is_reliable();
        let requester = &mut self.requester;
        requester.next = reached;
        requester.cursor += usize::from(reached == end);
        if fetches {
            requester.fetches.push_back(reached);
        }
        if reached > requester.sent {
            requester.sent = reached;
            if reliable {
                requester.recovery.on_send(common.now, None, &self.attributes);
            }
        } else {
            common.counters.retransmissions += 1;
        }
        true
    }

    /// Sends as many of these packets of an entry as one slot takes, and returns where they end. If
    /// it cannot, the queue pair waits for the ring, or the entry is marked as denied.
    #[inline]
    pub(in crate::engine) fn emit_slot(
        &mut self,
        common: &mut Common,
        peer: PeerId,
        index: usize,
        packets: std::ops::Range<u64>,
    ) -> Option<u64> {
        let (entry, mtu) = (&self.requester.queue[index], self.attributes.mtu);
        let offset_of = |at: u64| ((at - entry.start) * mtu.bytes() as u64).min(entry.len.into());
        let offset = offset_of(packets.start) as u32;
        let wanted = offset_of(packets.end) as u32 - offset;
        let (ring, domain) = (common.peers.outgoing(peer)?, self.config.domain);
        let (action, data) = (&entry.request.action, &entry.request.data);

        // Only an ACK can tell a sender that its buffer has been pulled.
        let large = wanted as usize >= Outgoing::MIN_PULL && !action.fetches();
        let placed = large && !entry.begun && self.sharing.copied == entry.len;
        let pull_len = wanted.min(Outgoing::MAX_PULL as u32);
        let mut pull = None;
        if large && !placed && self.is_reliable() && !common.polled && ring.peer_pulls() {
            let pieces = common.keys.pieces(domain, data, (offset, pull_len as usize), &ring.board);
            pull = pieces.zip(self.sharing.ticket(ring));
        }
        let len = match pull {
            _ if placed || action.fetches() => wanted,
            Some(_) => pull_len,
            None => wanted.min(Outgoing::MAX_COPY as u32),
        };
        let reached = packets.start + u64::from(mtu.packets(len));
        let header = self.slot_header(entry, packets.start, (offset, len))?;
        let is_request_only = matches!(action, Action::Read { .. } | Action::Atomic { .. });
        let carried = if is_request_only { 0 } else { len };
        let mut slot = Slot::new(&header, mtu, carried);
        let ack = self.responder.ack_to_carry().filter(|_| self.sharing.owes_ack);
        if let Some(psn) = ack {
            slot.acknowledge(psn);
        }

        let sent = if placed {
            slot.attach(Carrier::Placed, 0);
            ring.send(&slot)
        } else if let Some((pieces, ticket)) = pull {
            common.counters.shm_pulls += 1;
            ring.send_pull(slot, &pieces, ticket)
        } else {
            self.sharing.effort += carried as usize;
            ring.send_with(slot, |bytes| match action {
                Action::AtomicWrite { word, .. } => bytes.copy_from(Span::of(word)),
                _ => common.keys.gather_span(domain, data, offset, bytes),
            })
        };
        self.sharing.position = ring.position();
        match sent {
            Ok(()) => {
                self.requester.queue[index].begun = true;
                self.sharing.owes_ack &= ack.is_none();
                self.sharing.copied = 0;
                common.counters.sent_pkts += u64::from(mtu.packets(carried));
                common.counters.sent_bytes += u64::from(carried);
            }
            Err(Unsent::Denied) => {
                self.requester.queue[index].fault = Some(Status::LocalProtection)
            }
            Err(Unsent::Full) => self.wait_for_turn(common, peer),
        }
        sent.is_ok().then_some(reached)
    }

    /// The header for `len` bytes of an entry, from `offset`.
    #[inline(always)]
    fn slot_header(
        &self,
        entry: &Entry,
        sequence: u64,
        (offset, len): (u32, u32),
    ) -> Option<Header> {
        let (first, last) = (offset == 0, offset + len == entry.len);
        let (operation, consumes_receive) = match entry.request.action {
            Action::Send(extra) if last => (Operation::Send { first, last, extra }, true),
            Action::Send(_) => (Operation::Send { first, last, extra: Default::default() }, true),
            Action::Write { address, key, immediate } => {
                let target = first.then_some(Reth { address, key, len: entry.len });
                (Operation::Write { target, last, immediate }, immediate.is_some())
            }
            Action::Read { address, key } => {
                let address = address.wrapping_add(offset.into());
                (Operation::Read(Reth { address, key, len }), false)
            }
            Action::Atomic { address, key, atomic } => {
                (Operation::Atomic { address, key, atomic }, false)
            }
            Action::AtomicWrite { address, key, .. } => {
                (Operation::AtomicWrite(Reth { address, key, len }), false)
            }
            Action::Datagram { .. } | Action::Bind(_) | Action::Invalidate(_) => return None,
        };
        let solicited = last && consumes_receive && entry.request.solicited;
        Some(Header { solicited, ..self.header(operation, sequence) })
    }
}
