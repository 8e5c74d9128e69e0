//! A stream's bytes, cut into messages that fill their frames.

use super::{Carrier, Machine};
use crate::Result;
use crate::transport::wire::{Content, Purpose, Record};

impl<R> Machine<R> {
    /// The start of a stream's bytes that makes a message which fills its frame.
    fn first_chunk<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        let room = self.outbox.room_beside(Record::Data(Purpose::Message, Content::Here(&[])));
        &bytes[..bytes.len().min(room).min(self.max_message())]
    }

    /// Sends or queues as much of a stream's bytes as there is room for, with one doorbell.
    #[cfg(any(test, feature = "tokio"))]
    pub fn write(
        &mut self,
        bytes: &[u8],
        carrier: &mut impl Carrier<Regions = R>,
    ) -> Result<usize> {
        let mut written = 0;
        while written < bytes.len() && self.can_send()? {
            let chunk = self.first_chunk(&bytes[written..]);
            written += chunk.len();
            if written == bytes.len() {
                return Ok(self.send(chunk.into(), carrier).map(|()| written)?);
            }
            self.queue_message(chunk, carrier);
        }
        carrier.report(super::Event::Deferred);
        self.transmit(carrier);
        self.can_send().map(|_| written)
    }

    /// Posts as much of a stream's bytes as the adapter can take now, and queues none. They arrive
    /// even if the program never makes progress again.
    pub fn write_through(
        &mut self,
        bytes: &[u8],
        carrier: &mut impl Carrier<Regions = R>,
    ) -> Result<usize> {
        self.can_send()?;
        self.end_burst();
        let (mut written, mut staged) = (0, Ok(()));
        // With a lane, a clear queue pair is what can wake the peer.
        while written < bytes.len()
            && staged.is_ok()
            && self.can_send().unwrap_or(false)
            && self.is_clear(carrier)
        {
            let chunk = self.first_chunk(&bytes[written..]);
            let record = Record::Data(Purpose::Message, Content::Here(chunk));
            if self.lanes.outgoing.is_none() {
                let Some(room) = self.room_for(Some(record), carrier) else { break };
                staged = self.stage_record(room, Some(record), false, carrier);
            } else if !self.put_in_lane(record, carrier) {
                break;
            }
            self.note_sent(Content::Here(chunk).cost(), carrier);
            written += chunk.len();
        }
        if written < bytes.len() && !self.credit.can_send() && !self.has_failed() {
            self.stall_for_credit("the peer has no receive posted", carrier);
        }
        self.totals.bytes_sent += written as u64;
        self.check_post(staged.and_then(|()| carrier.submit()), carrier);
        if self.lanes.is_unannounced() {
            self.transmit(carrier);
        }
        Ok(if self.has_failed() { 0 } else { written })
    }
}
