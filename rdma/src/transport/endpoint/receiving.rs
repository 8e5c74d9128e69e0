//! A blocking connection's wait for a message, which is most of what a round trip costs.

use super::{Endpoint, Pacer, PeerId};
use crate::transport::Message;
use crate::transport::message::Buf;
use crate::{Deadline, Result, WaitMode};

/// While the peer keeps answering at once, the timers are looked at after so many polls.
const GLANCES: u8 = 32;
/// About a microsecond's worth of looks at a lane, after which the device gets a poll.
const LANE_LOOKS: u32 = 1024;

impl Endpoint {
    /// Takes the next message, and polls once if it has to. `busy` is set if that finds anything.
    #[inline(never)]
    pub(in crate::transport) fn receive_or_poll(
        &mut self,
        id: PeerId,
        busy: &mut bool,
    ) -> Result<Option<Message>> {
        if !self.common.deferred.is_empty() {
            self.catch_up_on_receive(id);
        }
        let (channel, common) = self.channel_mut(id);
        if channel.machine.may_hold_messages() {
            let (machine, verbs) = &mut channel.parts(common);
            if verbs.common.settings.wait_mode != WaitMode::Sleep {
                machine.watch_lane(LANE_LOOKS, verbs);
            }
            if let Some(message) = machine.next_message(verbs) {
                return Ok(Some(message));
            }
        }
        self.glances = self.glances.wrapping_add(1);
        if self.glances.is_multiple_of(GLANCES) || self.tick.is_none() {
            *busy = self.progress()?;
            return Ok(None);
        }
        let Self { channels, completions, common, .. } = self;
        let (Some(Some(channel)), [queue]) = (channels.get_mut(id.index), &mut completions[..])
        else {
            *busy = self.poll()?;
            return Ok(None);
        };
        let (mut completions, mut lone) = (queue.poll()?, None);
        // The endpoint has no other connection. What follows a message is left for the next poll.
        while let Some(completion) = completions.next() {
            *busy = true;
            let Some(frame) = channel.complete(completion, common) else {
                channel.skip_inline_frames(&mut completions);
                continue;
            };
            let (machine, verbs) = &mut channel.parts(common);
            if machine.take_lone_message(&frame, verbs) {
                lone = Some(frame);
                break;
            }
            machine.on_other_frame(Buf::Registered(frame), verbs);
        }
        if common.lanes.len() | common.urgent.len() | common.failed.len() != 0 {
            self.finish_receive_poll(busy);
        }
        let Some(frame) = lone else { return Ok(None) };
        Ok(Some(Message::in_frame(frame, |frame| self.common.adapters[0].buffers.recycle(frame))))
    }

    /// A program that has more messages to take need not stop for what can wait.
    #[inline(never)]
    fn catch_up_on_receive(&mut self, id: PeerId) {
        if !self.channel(id).machine.has_next_message() {
            self.catch_up();
        }
    }

    #[inline(never)]
    fn finish_receive_poll(&mut self, busy: &mut bool) {
        // A message must not be lost to the device's failure, which the next poll meets again.
        *busy = self.finish_poll(*busy).unwrap_or(true);
    }

    /// Passes the time after [`receive_or_poll`](Self::receive_or_poll) has given nothing. Fails at
    /// the deadline, and at the end of the messages.
    #[inline(never)]
    pub(in crate::transport) fn await_message(
        &mut self,
        id: PeerId,
        busy: bool,
        pacer: &mut Pacer<impl Into<Deadline>>,
    ) -> Result<()> {
        let machine = &self.channel(id).machine;
        if machine.has_next_message() {
            return Ok(());
        }
        machine.end_of_messages().map_or(Ok(()), Err)?;
        if pacer.should_sleep(busy, "a message")? {
            self.sleep(pacer.deadline)?;
        }
        Ok(())
    }
}
