//! EFA's scalable reliable datagrams, after `SRD.txt` of Amazon's driver and the status codes in
//! rdma-core's `efa_io_defs.h`.
//!
//! The requests of one turn take their receives in one order, move their data in another, and complete
//! in a third.

use std::net::Ipv6Addr;
use std::rc::Rc;
use std::{io, mem};

use rdma_sys::*;

use super::Adapter;
use super::keys::Spans;
use super::requester::{BURST, Local, Stalled, Stop};
use super::work::{Done, Header, Operation, Receive, Request, Source, Status};

/// The longest READ or WRITE.
pub const MAX_RDMA: u32 = 1 << 30;
/// 0.64 ms. The real adapter's timer cannot be set, and is not published.
const RNR_TIMER: u8 = 12;

/// A request that its peer has let in.
struct Admitted {
    to: u32,
    local: Spans,
    /// Those of a SEND or WRITE.
    bytes: Vec<u8>,
    remote: Spans,
    receive: Option<Receive>,
    source: Source,
}

impl Adapter {
    /// True if any request has ended.
    pub(super) fn send_unordered(&mut self, from: u32) -> io::Result<bool> {
        let counts_down = self.pair(from).context.device.index == 0;
        let most = self.requests_left.filter(|_| counts_down).unwrap_or(u64::MAX).min(BURST.into());
        let pair = self.pair(from);
        let mut requests = mem::take(&mut pair.stalled);
        for _ in 0..most {
            let Some(request) = pair.rings.next_send()? else { break };
            requests.push(Stalled::new(request));
        }
        if requests.is_empty() {
            self.busy.remove(&from);
        }

        self.random.shuffle(&mut requests);
        let mut admitted =
            Vec::from_iter(requests.into_iter().map(|it| (self.let_in(from, &it.request), it)));
        self.random.shuffle(&mut admitted);
        let mut ended = Vec::from_iter(admitted.into_iter().map(|(admitted, it)| {
            (admitted.and_then(|admitted| self.move_data(from, &it.request, admitted)), it)
        }));
        self.random.shuffle(&mut ended);

        let (pair, mut count, mut has_failed) = (self.pair(from), 0, false);
        for (outcome, mut it) in ended {
            match outcome.map_err(|stop| it.give_up(pair, stop)) {
                Ok(()) => pair.complete_send(&it.request, Ok(&Done::default())),
                Err(Some(status)) => {
                    pair.complete_send(&it.request, Err(status));
                    has_failed |= status.is_local();
                }
                Err(None) => {
                    pair.stalled.push(it);
                    continue;
                }
            }
            count += 1;
        }
        // It may also have failed as its own peer.
        if has_failed || pair.state == IBV_QPS_ERR {
            pair.fail();
        }
        if let Some(left) = self.requests_left.as_mut().filter(|_| counts_down) {
            *left = left.saturating_sub(count);
        }
        Ok(count > 0)
    }

    fn let_in(&mut self, from: u32, request: &Request) -> Result<Admitted, Stop> {
        let failed = |status, why: &str| Stop::Failed(status, why.into());
        let pair = self.pair(from);
        let (device, domain) = (pair.context.device.clone(), pair.domain.clone());
        let (length, mtu) = (request.payload.length(), device.profile.max_message);
        let (remote, most, access) = match request.operation {
            Operation::Send { .. } => (None, mtu, 0),
            Operation::Write(remote) => (Some((remote, IBV_ACCESS_REMOTE_WRITE)), MAX_RDMA, 0),
            Operation::Read(remote) => {
                (Some((remote, IBV_ACCESS_REMOTE_READ)), MAX_RDMA, IBV_ACCESS_LOCAL_WRITE)
            }
            Operation::Malformed(ref why) => {
                return Err(Stop::Misread(Status::LocalOperation, why.clone()));
            }
            _ => unreachable!("EFA's entries have no other operation"),
        };
        if length > most.into() {
            return Err(Stop::Failed(Status::LocalLength, format!("the limit is {most} bytes")));
        }
        let local = self.local_memory(&domain, &request.payload, access)?;
        let bytes = if access == 0 { local.read()? } else { Vec::new() };
        let local = if let Local::Spans(spans) = local { spans } else { Spans::default() };

        let (path, destination) = self.destination(from, request)?;
        let target = self.host.route(&device, &path);
        let target = target.map_err(|why| Stop::Failed(Status::RetryExceeded, why))?;
        let peer = self.queue_pairs.get(destination.queue_pair).filter(|peer| {
            Rc::ptr_eq(&peer.context.device, target)
                && peer.transport == IBV_QPT_DRIVER
                && peer.can_receive()
                && peer.attributes.queue_key == destination.queue_key
        });
        let peer = peer.ok_or_else(|| {
            failed(Status::RemoteDestination, "no such SRD queue pair is ready, with that Q_Key")
        })?;
        let (to, gid) = (peer.number, device.gid(0).map_or(Ipv6Addr::UNSPECIFIED, |it| it.gid));
        let handle = self.handle_to(to, gid);
        let remote = match remote {
            None => Spans::default(),
            Some(_) if handle.is_none() => {
                return Err(failed(Status::UnknownPeer, "the peer has no address handle for us"));
            }
            Some((remote, access)) => {
                let spans = self.keys.remote((&peer.domain, to), remote, length, access);
                spans.map_err(|why| Stop::Failed(Status::RemoteAccess, why))?.unwrap_or_default()
            }
        };
        let is_send = matches!(request.operation, Operation::Send { .. });
        let receive = (is_send || request.immediate.is_some()).then(|| self.take_receive(to));
        let receive = receive.transpose().map_err(|stop| match stop {
            Stop::NotReady(_, why) => Stop::NotReady(RNR_TIMER, why),
            other => other,
        })?;
        let header = Header::Nothing;
        let source = Source { queue_pair: from, lid: 0, gid, service_level: 0, header, handle };
        Ok(Admitted { to, local, bytes, remote, receive, source })
    }

    fn move_data(&mut self, from: u32, request: &Request, admitted: Admitted) -> Result<(), Stop> {
        let Admitted { to, local, bytes, remote, receive, source } = admitted;
        let (length, peer) = (request.payload.length(), self.pair(to));
        if !peer.can_receive() {
            receive.inspect(|receive| peer.complete_receive(receive, Err(Status::Flushed)));
            return Err(Stop::Failed(Status::RemoteDestination, "the peer has failed".into()));
        }
        let (immediate, source) = (request.immediate, Some(source));
        let arrival = Done { length: length as u32, immediate, source, ..Done::default() };
        let unreachable = |error: io::Error| Stop::unreachable(Status::RemoteOperation, &error);
        let (mut sender, mut receiver) = (from, to);
        match (&request.operation, receive) {
            (Operation::Send { .. }, Some(receive)) => {
                self.deliver(to, &receive, bytes, arrival)?
            }
            (Operation::Write(_), receive) => {
                remote.write(&bytes).map_err(unreachable)?;
                let notice = Done { is_write: true, ..arrival };
                receive.inspect(|receive| peer.complete_receive(receive, Ok(&notice)));
            }
            _ => {
                remote.read().and_then(|bytes| local.write(&bytes)).map_err(unreachable)?;
                (sender, receiver) = (to, from);
            }
        }
        self.pair(sender).context.device.sent.update(|count| count.plus(1, length));
        self.pair(receiver).context.device.received.update(|count| count.plus(1, length));
        Ok(())
    }
}
