//! The client's way from a list of addresses to the peer's answer.

use std::net::SocketAddr;
use std::sync::Arc;
use std::vec;

use rdma_sys::*;

use super::Connector;
use super::id::{Channel, Event, Id, Offer};
use crate::queue_pair::Core;
use crate::{Error, ErrorKind, Result};

/// For each of the two lookups, of the neighbour and of the path.
const RESOLVE_TIMEOUT_MS: i32 = 5000;

/// Tries each address in turn, as `TcpStream::connect` does.
pub(super) struct Dialer {
    pub(super) channel: Arc<Channel>,
    id: Option<Id>,
    peer: SocketAddr,
    untried: vec::IntoIter<SocketAddr>,
    space: rdma_port_space,
    offer: Offer,
    settings: Connector,
}

impl Dialer {
    pub(super) fn start(
        settings: &Connector,
        core: &Core,
        addresses: Vec<SocketAddr>,
        (space, offer): (rdma_port_space, Offer),
    ) -> Result<Self> {
        let mut settings = settings.clone();
        settings.type_of_service = settings.type_of_service.or(core.options.traffic_class);
        // On RoCE the source address is what picks the GID.
        let chosen = core
            .options
            .gid_index
            .and(core.local.gids.first())
            .filter(|entry| entry.kind() != crate::GidKind::InfiniBand);
        settings.source = settings.source.or(chosen.map(|entry| entry.gid().to_ip()));
        let channel = Channel::new(core.handle().domain.context())?;
        let (peer, untried) = (addresses[0], addresses.into_iter());
        let mut dialer = Self { channel, id: None, peer, untried, space, offer, settings };
        dialer.try_next(Error::invalid("the name has no address"))?;
        Ok(dialer)
    }

    /// Returns the last error if no address is left.
    fn try_next(&mut self, mut error: Error) -> Result<()> {
        self.id = None;
        while let Some(peer) = self.untried.next() {
            self.peer = peer;
            match self.begin() {
                Ok(id) => {
                    self.id = Some(id);
                    return Ok(());
                }
                Err(next) => error = next,
            }
        }
        Err(error)
    }

    fn begin(&self) -> Result<Id> {
        let id = Id::new(&self.channel, self.space)?;
        self.settings.type_of_service.map_or(Ok(()), |value| id.set_type_of_service(value))?;
        id.resolve_address(
            self.settings.source.map(|ip| (ip, 0).into()),
            self.peer,
            RESOLVE_TIMEOUT_MS,
        )?;
        Ok(id)
    }

    /// Gives the identifier and the event once a peer has said yes.
    pub(super) fn progress(&mut self) -> Result<Option<(Id, Event)>> {
        while let Some(id) = &self.id
            && let Some(event) = self.channel.next_event()?
        {
            let step = match event.kind {
                RDMA_CM_EVENT_ADDR_RESOLVED => id
                    .check_device(&self.channel.context)
                    .and_then(|()| id.resolve_route(RESOLVE_TIMEOUT_MS)),
                RDMA_CM_EVENT_ROUTE_RESOLVED => {
                    id.connect(self.offer, &self.settings.private_data, self.peer)
                }
                RDMA_CM_EVENT_CONNECT_RESPONSE | RDMA_CM_EVENT_ESTABLISHED => {
                    return Ok(self.id.take().map(|id| (id, event)));
                }
                RDMA_CM_EVENT_ADDR_CHANGE | RDMA_CM_EVENT_TIMEWAIT_EXIT => Ok(()),
                _ => Err(event.into_error(self.peer)),
            };
            match step {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::Rejected => return Err(error),
                Err(error) => self.try_next(error)?,
            }
        }
        Ok(None)
    }

    pub(super) fn peer(&self) -> SocketAddr {
        self.peer
    }
}
