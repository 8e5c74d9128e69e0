//! What travels in several records: a medium message, one that fills a frame up, or the tail of a
//! long one.

use super::{Carrier, Machine};
use crate::Result;
use crate::transport::errors::violation;
use crate::transport::message::{Buf, Message};
use crate::transport::wire::{Content, EAGER_LIMIT, Purpose, Record};

pub struct Assembly {
    /// None for a tail.
    purpose: Option<Purpose>,
    buffer: Buf,
    filled: usize,
}

impl<R> Machine<R> {
    /// Queues bytes as several records, each of which goes into the lane or fills its frame.
    #[inline(never)]
    pub(super) fn queue_split(
        &mut self,
        purpose: Purpose,
        bytes: &[u8],
        carrier: &mut impl Carrier,
    ) {
        let begun =
            |first| Record::Data(purpose, Content::Begun { len: bytes.len() as u32, first });
        let mut rest = bytes;
        if !self.put_in_lane(begun(&[]), carrier) {
            let first;
            (first, rest) = rest.split_at(self.outbox.room_beside(begun(&[])).min(rest.len()));
            self.outbox.push(begun(first), carrier);
        }
        while !rest.is_empty() {
            let mut len = rest.len().min(EAGER_LIMIT);
            if !self.put_in_lane(Record::More(&rest[..len]), carrier) {
                len = len.min(self.outbox.room_beside(Record::More(&[])));
                self.outbox.push(Record::More(&rest[..len]), carrier);
            }
            rest = &rest[len..];
        }
    }

    #[inline(never)]
    pub(super) fn begin_assembly(
        &mut self,
        purpose: Option<Purpose>,
        (len, first): (u32, &[u8]),
        carrier: &mut impl Carrier,
    ) -> Result<()> {
        self.require_version_2()?;
        let buffer = Buf::new(len as usize, carrier);
        self.assembly = Some(Assembly { purpose, buffer, filled: 0 });
        self.take_more_bytes(first, carrier)
    }

    pub(super) fn take_more_bytes(
        &mut self,
        bytes: &[u8],
        carrier: &mut impl Carrier,
    ) -> Result<()> {
        let read = |into: &mut [u8]| {
            into.copy_from_slice(bytes);
            Ok(())
        };
        self.take_more(bytes.len(), read, carrier)
    }

    /// `read` provides the next `len` bytes.
    pub(super) fn take_more(
        &mut self,
        len: usize,
        read: impl FnOnce(&mut [u8]) -> Result<()>,
        carrier: &mut impl Carrier,
    ) -> Result<()> {
        let room = self.assembly.as_mut().and_then(|Assembly { buffer, filled, .. }| {
            *filled += len;
            buffer.get_mut(*filled - len..*filled)
        });
        read(room.ok_or_else(|| violation("sent more of a message than it had announced"))?)?;
        let whole = self.assembly.take_if(|it| it.filled == it.buffer.len());
        let Some(Assembly { purpose, buffer, .. }) = whole else { return Ok(()) };
        let Some(purpose) = purpose else { return self.rendezvous.take_tail(buffer) };
        self.totals.bytes_received += buffer.len() as u64;
        match purpose {
            Purpose::Message => self.inbox.push_assembled(buffer, carrier),
            _ => self.deliver_call(purpose, Message::in_buffer(buffer), carrier),
        }
        Ok(())
    }

    pub(super) fn require_version_2(&self) -> Result<()> {
        match self.version() {
            ..2 => Err(violation("sent a record of an unknown kind")),
            _ => Ok(()),
        }
    }
}
