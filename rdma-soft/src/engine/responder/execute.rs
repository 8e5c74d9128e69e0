//! Carries out requests: the only place where a peer's packets reach memory that it chose.

use rdma_wire::{
    Atomic, BTH_LEN, Envelope, Extra, GRH_LEN, Header, ICRC_LEN, Nak, Operation, Reth,
};

use super::Answer;
use crate::Status;
use crate::engine::payload::{Payload, Undelivered};
use crate::engine::work::total_len;
use crate::engine::{
    Access, Claimed, Common, Completion, Event, Kind, MAX_MESSAGE_LEN, Place, Qp, Segment, Sender,
};

/// The message whose later packets are still to come.
#[derive(Clone, Copy, Debug)]
pub enum Incoming {
    Nothing,
    Send { received: u32 },
    Write { target: Reth, received: u32 },
}

#[derive(Clone, Copy, Debug)]
pub enum Rejection {
    NotReady,
    Invalid,
    Access,
    /// The receive was at fault, and has completed with an error.
    Receive(Nak),
    /// The payload could not be fetched, so the request must come again.
    Lost,
}

fn require(condition: bool) -> Result<(), Rejection> {
    if condition { Ok(()) } else { Err(Rejection::Invalid) }
}

impl Qp {
    #[inline]
    pub(super) fn execute(
        &mut self,
        common: &mut Common,
        header: &Header,
        payload: &(impl Payload + ?Sized),
    ) -> Result<Option<Answer>, Rejection> {
        let mtu = self.attributes.mtu;
        let (fits, empty) = (|last| payload.fits(mtu, last), payload.len() == 0);
        match (header.operation, self.responder.incoming) {
            (Operation::Send { first: true, last, extra }, Incoming::Nothing) if fits(last) => {
                self.receive_send(common, 0, payload, last.then_some((extra, header.solicited)))?;
            }
            (Operation::Send { first: false, last, extra }, Incoming::Send { received })
                if fits(last) =>
            {
                let ending = last.then_some((extra, header.solicited));
                self.receive_send(common, received, payload, ending)?;
            }
            (Operation::Write { target, last, immediate }, incoming) if fits(last) => {
                let (target, received) = match (target, incoming) {
                    (Some(target), Incoming::Nothing) => (target, 0),
                    (None, Incoming::Write { target, received }) => (target, received),
                    _ => return Err(Rejection::Invalid),
                };
                let notice = immediate.map(|data| (Extra::Immediate(data), header.solicited));
                self.receive_write(common, target, received, payload, last, notice)?;
            }
            (Operation::Read(rest), Incoming::Nothing) if empty => {
                self.check_read(common, rest)?;
                common.counters.served_requests += 1;
                return Ok(Some(Answer::Read { rest, first: true }));
            }
            (Operation::Atomic { address, key, atomic }, Incoming::Nothing) if empty => {
                let original = self.update(common, Segment { address, len: 8, key }, atomic)?;
                common.counters.served_requests += 1;
                return Ok(Some(Answer::Atomic { original }));
            }
            (Operation::AtomicWrite(target), Incoming::Nothing) if target.len == 8 => {
                require(target.address.is_multiple_of(8))?;
                self.receive_write(common, target, 0, payload, true, None)?;
                return Ok(Some(Answer::EMPTY));
            }
            _ => return Err(Rejection::Invalid),
        }
        Ok(None)
    }

    #[inline]
    fn place<'a>(
        &self,
        common: &'a Common,
        access: Access,
        at: Segment,
    ) -> Result<Place<'a>, Rejection> {
        common.keys.remote(self.config.domain, self.number, access, at).or(Err(Rejection::Access))
    }

    pub(super) fn check_read(&self, common: &Common, reth: Reth) -> Result<(), Rejection> {
        let Reth { address, key, len } = reth;
        require(self.attributes.access.contains(Access::REMOTE_READ))?;
        require(self.attributes.responder_depth > 0 && len <= MAX_MESSAGE_LEN)?;
        if len > 0 {
            self.place(common, Access::REMOTE_READ, Segment { address, len, key })?;
        }
        Ok(())
    }

    fn update(&self, common: &Common, word: Segment, atomic: Atomic) -> Result<u64, Rejection> {
        require(self.attributes.access.contains(Access::REMOTE_ATOMIC))?;
        require(self.attributes.responder_depth > 0 && word.address.is_multiple_of(8))?;
        let place = self.place(common, Access::REMOTE_ATOMIC, word)?;
        place.memory.update(place.offset, atomic).or(Err(Rejection::Access))
    }

    /// `notice` is what a receive should report, if the WRITE takes one.
    #[inline]
    fn receive_write(
        &mut self,
        common: &mut Common,
        target: Reth,
        received: u32,
        payload: &(impl Payload + ?Sized),
        last: bool,
        notice: Option<(Extra, bool)>,
    ) -> Result<(), Rejection> {
        let (len, rest) = (payload.len() as u32, target.len - received);
        require(self.attributes.access.contains(Access::REMOTE_WRITE))?;
        require(target.len <= MAX_MESSAGE_LEN && if last { len == rest } else { len < rest })?;
        if notice.is_some() {
            self.claim_receive(common)?;
        }
        if rest > 0 {
            // All that is still to come is checked, so a WRITE that overruns changes nothing.
            let address = target.address.wrapping_add(received.into());
            let at = Segment { address, len: rest, key: target.key };
            let place = self.place(common, Access::REMOTE_WRITE, at)?;
            payload.write(common, place).map_err(|cause| match cause {
                Undelivered::Denied => Rejection::Access,
                Undelivered::Lost => Rejection::Lost,
            })?;
        }
        common.counters.served_requests += u64::from(last);
        self.responder.incoming = match last {
            true => Incoming::Nothing,
            false => Incoming::Write { target, received: received + len },
        };
        match notice {
            Some(notice) => self.complete_receive(common, Kind::Written, target.len, notice, None),
            None => Ok(()),
        }
    }

    /// `ending` comes with the last packet: what the receive should report.
    #[inline]
    fn receive_send(
        &mut self,
        common: &mut Common,
        offset: u32,
        payload: &(impl Payload + ?Sized),
        ending: Option<(Extra, bool)>,
    ) -> Result<(), Rejection> {
        let received = offset + payload.len() as u32;
        if self.claim_receive(common)?.min(MAX_MESSAGE_LEN.into()) < received.into() {
            return Err(self.fail_claimed(common, Status::LocalLength, Nak::InvalidRequest));
        }
        self.store(common, offset, payload)?;
        let Some(ending) = ending else {
            self.responder.incoming = Incoming::Send { received };
            return Ok(());
        };
        if let Extra::Invalidate(key) = ending.0
            && common.keys.invalidate(self.config.domain, Some(self.number), key).is_err()
        {
            let status = Status::RemoteInvalidRequest;
            return Err(self.fail_claimed(common, status, Nak::InvalidRequest));
        }
        self.responder.incoming = Incoming::Nothing;
        self.complete_receive(common, Kind::Receive, received, ending, None)
    }

    /// Takes a datagram, and tells whether it was meant for this queue pair.
    pub(in crate::engine) fn receive_datagram(
        &mut self,
        common: &mut Common,
        envelope: &Envelope,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        let Operation::Datagram { qkey, source_qp, immediate } = header.operation else {
            return false;
        };
        if qkey != self.attributes.qkey || payload.len() > rdma_wire::Mtu::MAX.bytes() {
            return false;
        }
        // Anyone can send a datagram, so one that is too long must not fail the queue pair.
        let len = GRH_LEN + payload.len();
        if !self.claim_receive(common).is_ok_and(|capacity| capacity >= len as u64) {
            self.return_claimed_receive(common);
            common.counters.out_of_buffer += 1;
            return true;
        }
        let headers = BTH_LEN + if immediate.is_some() { 12 } else { 8 };
        let grh = envelope.grh(headers + payload.len().next_multiple_of(4) + ICRC_LEN);
        let ending = (immediate.map_or(Extra::None, Extra::Immediate), header.solicited);
        let sender = Sender { qp: source_qp, is_ipv4: envelope.source.is_ipv4() };
        let delivered = self
            .store(common, 0, &grh[..])
            .and_then(|()| self.store(common, GRH_LEN as u32, payload))
            .and_then(|()| {
                self.complete_receive(common, Kind::Receive, len as u32, ending, Some(sender))
            });
        if delivered.is_err() {
            self.fail(common);
        }
        true
    }

    /// Makes sure that a receive is claimed, and returns how much it holds.
    #[inline]
    fn claim_receive(&mut self, common: &mut Common) -> Result<u64, Rejection> {
        if let Some(claimed) = &self.responder.claimed {
            return Ok(total_len(&claimed.request.segments));
        }
        let queue = self.config.srq.map_or(&mut self.receives, |srq| &mut common.srqs[srq]);
        let request = queue.requests.pop_front().ok_or(Rejection::NotReady)?;
        if let Some(srq) = self.config.srq.filter(|_| queue.requests.len() < queue.limit) {
            queue.limit = 0;
            common.events.push_back(Event::SrqLimit(srq));
        }
        let capacity = total_len(&request.segments);
        self.responder.claimed = Some(Claimed { request, domain: queue.domain });
        Ok(capacity)
    }

    /// Puts a receive that was claimed but not completed back where it came from.
    pub(in crate::engine) fn return_claimed_receive(&mut self, common: &mut Common) {
        if let Some(claimed) = self.responder.claimed.take() {
            let queue = self.config.srq.map_or(&mut self.receives, |srq| &mut common.srqs[srq]);
            queue.requests.push_front(claimed.request);
        }
    }

    #[inline]
    fn store(
        &mut self,
        common: &mut Common,
        offset: u32,
        bytes: &(impl Payload + ?Sized),
    ) -> Result<(), Rejection> {
        let Claimed { request, domain } =
            self.responder.claimed.as_ref().ok_or(Rejection::Invalid)?;
        bytes.scatter(common, *domain, &request.segments, offset).map_err(|cause| match cause {
            Undelivered::Denied => {
                self.fail_claimed(common, Status::LocalProtection, Nak::Operation)
            }
            Undelivered::Lost => Rejection::Lost,
        })
    }

    fn fail_claimed(&mut self, common: &mut Common, status: Status, nak: Nak) -> Rejection {
        if let Some(claimed) = self.responder.claimed.take() {
            self.trace_failure(status, "a receive failed");
            common.counters.failed_requests += 1;
            self.fail_receive(common, claimed.request.id, status);
        }
        Rejection::Receive(nak)
    }

    #[inline]
    fn complete_receive(
        &mut self,
        common: &mut Common,
        kind: Kind,
        len: u32,
        (extra, solicited): (Extra, bool),
        sender: Option<Sender>,
    ) -> Result<(), Rejection> {
        if let Some(status) = common.failing_receive.next() {
            return Err(self.fail_claimed(common, status, Nak::Operation));
        }
        let claimed = self.responder.claimed.take().ok_or(Rejection::Invalid)?;
        let completion = Completion::new(claimed.request.id, self.number, kind, Ok(()));
        common.counters.rdma_recvs += 1;
        let completion = Completion { len, extra, solicited, sender, ..completion };
        common.complete(self.config.receive_cq, completion);
        Ok(())
    }
}
