//! All that the device's lock guards: the engine, the link, and where events go.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;

use rdma_sys::*;
use rustc_hash::FxHashMap;

use super::driver::Duty;
use super::links::Choice;
use super::notices::{Notices, Subject};
use crate::Faults;
use crate::engine::{Countdown, CqId, Engine, Event, MILLISECOND, NEVER, QpEvent, SrqId, Time};
use crate::impairment::nanoseconds;
use crate::link::UdpLink;

/// Management datagrams beyond this many are dropped; their senders repeat them.
const MAX_MADS: usize = 4096;
/// The most bursts that one call sends before it gives the lock up.
const MAX_BURSTS: usize = 8;
/// How long after a packet the polls go on reading the sockets, on a device that has rings.
const UDP_LINGER: Time = 10 * MILLISECOND;

/// An object of the engine's that can raise events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    Cq(CqId),
    Srq(SrqId),
    Qp(u32),
}

/// Where an object's events go.
#[derive(Debug)]
pub struct Listener {
    pub subject: Arc<Subject>,
    pub context: Arc<Notices>,
    pub channel: Option<Arc<Notices>>,
}

impl Listener {
    /// Withdraws the object's events, and waits until those already taken are acknowledged.
    pub fn dismiss(self) {
        self.channel.iter().chain([&self.context]).for_each(|it| it.withdraw(&self.subject));
        self.subject.wait_until_acknowledged();
    }
}

#[derive(Debug)]
pub struct Mad {
    pub from: IpAddr,
    pub to: IpAddr,
    pub bytes: Box<[u8; 256]>,
}

/// What the device's limits are checked against.
#[derive(Debug, Default)]
pub struct Usage {
    pub keys: u32,
    pub qps: u32,
    pub locked_memory: u64,
}

#[derive(Debug)]
pub struct State {
    pub engine: Engine,
    pub link: UdpLink,
    pub listeners: FxHashMap<Origin, Listener>,
    pub contexts: Vec<Arc<Notices>>,
    pub usage: Usage,
    /// Whether any completion queue shows the time, so that the clock must always be right.
    pub timestamps: bool,
    pub(super) choice: Choice,
    /// Until when UDP counts as busy.
    pub(super) udp_until: Time,
    /// Whether the latest packets by UDP completed a receive.
    sends_arrive: bool,
    pub(super) mads: VecDeque<Mad>,
    pub(super) duty: Duty,
    pub(super) now: Time,
    /// When injected faults take the port down, and bring it up again.
    outage: (Time, Time),
}

impl State {
    pub(super) fn new(engine: Engine, link: UdpLink, choice: Choice) -> Self {
        Self {
            engine,
            link,
            listeners: FxHashMap::default(),
            contexts: Vec::new(),
            usage: Usage::default(),
            timestamps: false,
            choice,
            udp_until: 0,
            sends_arrive: false,
            mads: VecDeque::new(),
            duty: Duty::default(),
            now: 0,
            outage: (NEVER, NEVER),
        }
    }

    #[inline]
    pub(super) fn set_time(&mut self, now: Time) {
        self.now = now;
        self.engine.set_time(now);
        let down = (self.outage.0..self.outage.1).contains(&now);
        if self.link.up == down {
            self.toggle_port();
        }
    }

    #[cold]
    fn toggle_port(&mut self) {
        let (down, local) = (self.link.up, self.link.addresses.unicast()[0].address.ip());
        self.link.up = !down;
        self.engine.common.counters.link_downed += u64::from(down);
        self.announce(if down { IBV_EVENT_PORT_ERR } else { IBV_EVENT_PORT_ACTIVE });
        if down {
            trace!(WARN, "port down", local = local, cause = "an injected fault");
        } else {
            trace!(INFO, "port up", local = local);
        }
    }

    pub(super) fn set_faults(&mut self, faults: &Faults) {
        let after = |start: Time, wait: Option<_>| {
            wait.map_or(NEVER, |wait| start.saturating_add(nanoseconds(wait)))
        };
        let down = after(self.now, faults.port_down);
        self.outage = (down, after(down, faults.port_up));
        self.choose_links_under(faults);
        self.link.set_faults(faults);
        self.engine.common.failing_send = Countdown(faults.send_error);
        self.engine.common.failing_receive = Countdown(faults.receive_error);
        self.set_time(self.now);
    }

    /// Tells every context of a change in the port.
    pub(super) fn announce(&self, event: ibv_event_type) {
        self.contexts.iter().for_each(|context| context.push(event, None));
    }

    /// Takes in what has arrived and runs the timers. Returns whether anything had arrived.
    ///
    /// After a `lull` it takes one packet. A second is seldom there yet, and looking delays the first.
    /// But a WRITE may be right behind an ACK, and a program that awaits it does not poll again.
    #[inline]
    pub(super) fn receive(&mut self, lull: bool) -> bool {
        let receives = self.engine.common.counters.rdma_recvs;
        let any = self.link.receive(&mut self.engine, self.now, lull && self.sends_arrive);
        if any {
            self.sends_arrive = self.engine.common.counters.rdma_recvs != receives;
            self.udp_until = self.now + UDP_LINGER;
        }
        let any = any | self.engine.receive_rings(lull);
        self.engine.expire();
        any
    }

    /// Sends what the engine has ready. Returns whether there was anything.
    #[inline]
    pub(super) fn flush(&mut self) -> bool {
        self.engine.pay_acks();
        let mut bursts = 0;
        while bursts < MAX_BURSTS && self.engine.has_work() {
            // UC and UD have no window, and the bursts may be filling our own socket.
            if bursts > 0 {
                self.link.receive(&mut self.engine, self.now, false);
            }
            self.engine.transmit();
            if !self.engine.common.outbox.is_empty() {
                self.udp_until = self.now + UDP_LINGER;
            }
            self.link.send(&mut self.engine.common, self.now);
            bursts += 1;
        }
        bursts > 0
    }

    pub(super) fn deadline(&self) -> Time {
        let port_change = [self.outage.0, self.outage.1].into_iter().find(|&time| time > self.now);
        self.engine.deadline().min(self.link.deadline()).min(port_change.unwrap_or(NEVER))
    }

    /// Passes the engine's events on.
    pub(super) fn dispatch(&mut self) {
        while let Some(event) = self.engine.common.events.pop_front() {
            let (origin, kind) = match event {
                Event::Management { from, to, mad } => {
                    if self.mads.len() < MAX_MADS {
                        self.mads.push_back(Mad { from, to, bytes: mad });
                    }
                    continue;
                }
                Event::Completion(cq) => {
                    if let Some(Listener { subject, channel: Some(channel), .. }) =
                        self.listeners.get(&Origin::Cq(cq))
                    {
                        channel.push(ibv_event_type::default(), Some(subject));
                    }
                    continue;
                }
                Event::Overrun(cq) => {
                    trace!(
                        WARN,
                        "completion queue overrun",
                        cq = cq,
                        cause = "it got more completions than it holds"
                    );
                    (Origin::Cq(cq), IBV_EVENT_CQ_ERR)
                }
                Event::SrqLimit(srq) => (Origin::Srq(srq), IBV_EVENT_SRQ_LIMIT_REACHED),
                Event::Qp(qp, event) => {
                    let kind = match event {
                        QpEvent::Established => IBV_EVENT_COMM_EST,
                        QpEvent::InvalidRequest => IBV_EVENT_QP_REQ_ERR,
                        QpEvent::AccessViolation => IBV_EVENT_QP_ACCESS_ERR,
                        QpEvent::Drained => IBV_EVENT_SQ_DRAINED,
                        QpEvent::LastReceive => IBV_EVENT_QP_LAST_WQE_REACHED,
                    };
                    (Origin::Qp(qp), kind)
                }
            };
            if let Some(listener) = self.listeners.get(&origin) {
                listener.context.push(kind, Some(&listener.subject));
            }
        }
    }
}
