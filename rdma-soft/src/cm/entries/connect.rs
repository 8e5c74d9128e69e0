//! Connecting, accepting and disconnecting.

use std::sync::Arc;

use rdma_sys::*;

use super::bytes;
use super::id::Id;
use crate::cm::machine::{self, ConnectionId, Machine, Offer};
use crate::verbs::failure::{Failure, Outcome};

/// Asks for as many READs and atomics as the device and the peer allow.
const MOST: u8 = RDMA_MAX_RESP_RES as u8;

/// # Safety
///
/// `parameters` must be null, or valid along with its private data.
pub(super) unsafe fn offer_of(parameters: *const rdma_conn_param) -> Option<Offer> {
    // SAFETY: the caller's promise.
    let given = unsafe { parameters.as_ref() }?;
    Some(Offer {
        qp_number: given.qp_num,
        responder_resources: given.responder_resources,
        initiator_depth: given.initiator_depth,
        flow_control: given.flow_control != 0,
        retry_count: given.retry_count,
        rnr_retry_count: given.rnr_retry_count,
        srq: given.srq != 0,
        // SAFETY: the caller's promise.
        private_data: unsafe { bytes(given.private_data, given.private_data_len.into()) }.to_vec(),
    })
}

impl Id {
    pub(super) fn connect(self, offer: Option<Offer>) -> Outcome {
        let offer = self.complete_offer(offer, MOST, MOST)?;
        self.begin(|state, device, key| state.connect(device, key, offer))
    }

    pub(super) fn accept(self, offer: Option<Offer>) -> Outcome {
        let (asked, _) = self.agreement()?;
        let offer = self.complete_offer(offer, asked.responder_resources, asked.initiator_depth)?;
        if self.qp_type() == IBV_QPT_UD {
            return self.step(|machine, connection| machine.accept(connection, &offer));
        }
        self.start_qp(Some(&offer))?;
        self.begin(|state, _, key| {
            let (machine, connection) = state.protocol(key)?;
            Ok(machine.accept(connection, &offer).inspect_err(|_| self.stop_qp())?)
        })
    }

    pub(super) fn reject(self, private_data: &[u8]) -> Outcome {
        self.step(|machine, connection| machine.reject(connection, private_data))
    }

    pub(super) fn establish(self) -> Outcome {
        if !self.qp().is_null() {
            return Err(Failure::invalid("an identifier with its own QP is established for you"));
        }
        self.step(Machine::establish)
    }

    /// Answers the peer's reply for an identifier that has its own queue pair.
    pub(super) fn complete_connection(self) -> Outcome {
        self.start_qp(None).and_then(|()| self.step(Machine::establish)).inspect_err(|_| {
            self.stop_qp();
            self.with(|state, _, key| state.end(key));
        })
    }

    pub(super) fn notify(self, event: ibv_event_type) -> Outcome {
        if event != IBV_EVENT_COMM_EST {
            return Err(Failure::invalid("only the arrival of data can be reported"));
        }
        self.agreement()?;
        let too_late = |_| Failure::new(libc::EISCONN, "no confirmation is awaited");
        self.step(Machine::data_arrived).map_err(too_late)
    }

    pub(super) fn disconnect(self) -> Outcome {
        self.stop_qp();
        if self.qp_type() == IBV_QPT_UD && self.is_synchronous() {
            // No event would ever come.
            return Ok(());
        }
        self.begin(|state, _, key| state.disconnect(key))
    }

    fn step(
        self,
        step: impl FnOnce(&mut Machine, ConnectionId) -> Result<(), machine::Error>,
    ) -> Outcome {
        // Once an event is out, another thread may destroy the identifier.
        let (host, key) = (Arc::clone(self.host()), self.key());
        host.with(|state, _| {
            let (machine, connection) = state.protocol(key)?;
            Ok(step(machine, connection)?)
        })
    }

    /// Fills in what the program left open: the depths, from what the peer asked, and the QP.
    fn complete_offer(self, given: Option<Offer>, resources: u8, depth: u8) -> Outcome<Offer> {
        let mut offer = match given {
            Some(offer) => offer,
            None if self.qp().is_null() && self.space() == RDMA_PS_TCP => {
                return Err(Failure::invalid("without a QP of its own, the call needs parameters"));
            }
            None => Offer {
                responder_resources: MOST,
                initiator_depth: MOST,
                retry_count: 7,
                rnr_retry_count: 7,
                ..Offer::default()
            },
        };
        let choose = |name, given, asked: u8, limit| match given {
            MOST => Ok(asked.min(limit)),
            _ if given <= limit || self.qp_type() != IBV_QPT_RC => Ok(given.min(limit)),
            _ => Err(Failure::invalid(format!("{name} is {given}; the device's limit is {limit}"))),
        };
        let (host, wanted) = (self.host(), offer.responder_resources);
        offer.responder_resources =
            choose("responder_resources", wanted, resources, host.max_responder_resources)?;
        offer.initiator_depth =
            choose("initiator_depth", offer.initiator_depth, depth, host.max_initiator_depth)?;
        let qp = self.qp();
        if !qp.is_null() {
            // SAFETY: an `Id`'s queue pair is live, and these fields never change.
            (offer.qp_number, offer.srq) = unsafe { ((*qp).qp_num, !(*qp).srq.is_null()) };
        }
        Ok(offer)
    }
}
