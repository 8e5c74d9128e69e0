//! [`ManagerAgent`]: an [`Agent`] that also receives the requests and traps for a subnet manager
//! and its administrator. It serves `rdma-fabric`, and is not a stable interface.

#![forbid(unsafe_code)]

use rdma_wire::mad::method::{self, DELETE, GET, GET_MULTI, GET_TABLE, GET_TRACE_TABLE, SET, TRAP};
use rdma_wire::mad::{Header, Mad, sa, smp};

use super::issm::IsSm;
use super::port::Sender;
use super::{Agent, Answer};
use crate::{Deadline, Result};

/// The class, class version and methods of the requests to receive.
const SERVICES: [(u8, u8, &[u8]); 3] = [
    (smp::CLASS, smp::CLASS_VERSION, &[GET, SET]),
    (smp::LID_ROUTED_CLASS, smp::CLASS_VERSION, &[GET, SET, TRAP]),
    (sa::CLASS, sa::CLASS_VERSION, &[GET, SET, GET_TABLE, GET_TRACE_TABLE, GET_MULTI, DELETE]),
];

/// A request or trap from some port.
pub struct Request {
    datagram: Mad,
    sender: Sender,
}

debug_as!(Request, this { lid: this.lid(), header: Header::of(&this.datagram) });

impl Request {
    getters! { this:
        /// The request as it arrived.
        datagram: &Mad = &this.datagram;
        /// The sender's LID.
        lid: u16 = this.sender.lid();
    }
}

/// What a [`ManagerAgent`] receives.
#[derive(Debug)]
pub enum Incoming {
    /// The outcome of one of its own requests.
    Answer(Answer),
    /// A request to it.
    Request(Request),
}

/// The port of a subnet manager. Other managers can see it until it is dropped.
pub struct ManagerAgent {
    /// Dropped first, so that the port never claims a manager that cannot answer.
    claim: Option<IsSm>,
    agent: Agent,
}

debug_as!(ManagerAgent, this { agent: this.agent });

impl ManagerAgent {
    /// Takes over an agent that has sent nothing yet.
    ///
    /// # Errors
    ///
    /// - [`AddressInUse`](crate::ErrorKind::AddressInUse) if another subnet manager runs on the port.
    /// - If the port may not have one, [the kind for the `errno`](crate::Error::os).
    pub fn new(mut agent: Agent) -> Result<Self> {
        // The claim says best why a second manager fails, but draws requests at once. So it comes
        // last, and its error comes first.
        let registered = SERVICES.into_iter().try_for_each(|(class, version, methods)| {
            agent.ports.carrying(class).register(class, version, methods).map(drop)
        });
        match (IsSm::claim(agent.ports.carrying(smp::CLASS)), registered) {
            (Ok(claim), Ok(())) => Ok(Self { claim: Some(claim), agent }),
            (Err(error), _) if error.kind() == crate::ErrorKind::AddressInUse => Err(error),
            (_, Err(error)) | (Err(error), _) => Err(error),
        }
    }

    /// Gives up the port's IsSM capability, and sets it again.
    ///
    /// # Errors
    ///
    /// [`AddressInUse`](crate::ErrorKind::AddressInUse) if another manager has taken the port.
    pub fn claim_anew(&mut self) -> Result<()> {
        self.claim = None;
        self.claim = Some(IsSm::claim(self.agent.ports.carrying(smp::CLASS))?);
        Ok(())
    }

    /// The agent, to [submit](Agent::submit) requests with.
    pub fn agent(&mut self) -> &mut Agent {
        &mut self.agent
    }

    /// The port's GUID.
    pub fn guid(&self) -> u64 {
        u64::from_be(self.agent.ports.named().info.guid)
    }

    /// Waits for one thing to happen. It may return `None` before the deadline.
    ///
    /// # Errors
    ///
    /// If `umad_recv` fails, [the kind for its `errno`](crate::Error::os).
    pub fn receive(&mut self, deadline: Deadline) -> Result<Option<Incoming>> {
        Ok(match self.agent.wait(deadline)? {
            Some(mad) if !mad.timed_out && method::is_request(Header::of(&mad.datagram).method) => {
                Some(Incoming::Request(Request { datagram: mad.datagram, sender: mad.sender }))
            }
            other => self.agent.settle(other).map(Incoming::Answer),
        })
    }

    /// Sends the response to a request. That of the administrator may be longer than a packet.
    ///
    /// # Errors
    ///
    /// If `umad_send` fails, as it does while the same response is still being sent,
    /// [the kind for its `errno`](crate::Error::os).
    pub fn respond(&mut self, request: &Request, response: &[u8]) -> Result<()> {
        let class = Header::of(&request.datagram).class;
        self.agent.ports.carrying(class).respond(&request.sender, response)
    }
}
