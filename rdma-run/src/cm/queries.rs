//! What an id knows: its addresses, its path, and the attributes for its queue pair.

use rdma_sys::*;

use super::abi::{Address, AddressResponse, PathResponse, QpResponse, Query};
use super::addresses::QUEUE_KEY;
use super::{End, Id, Manager, Request, State};
use crate::call::Result;
use crate::kernel::abi::HandlePath;

/// The default on RoCE. With the adapter's own delay it gives the acknowledgement time-out.
const PACKET_LIFE: u8 = 16;
/// In a path record, the selector that means "exactly".
const EXACTLY: u8 = 2 << 6;

impl End {
    fn gid(&self) -> [u8; 16] {
        self.device.gid(self.gid_index).map_or([0; 16], |entry| entry.gid.octets())
    }

    /// IPoIB's interface is in the first partition that the port is a full member of.
    fn pkey_index(&self) -> u16 {
        self.device.pkeys.iter().position(|pkey| pkey & 0x8000 != 0).unwrap_or(0) as u16
    }

    pub(super) fn path_to(&self, far: &Self, traffic_class: u8) -> HandlePath {
        let local = HandlePath { dlid: far.device.lid, port: 1, ..HandlePath::default() };
        if !self.device.needs_grh && !far.device.needs_grh {
            return local;
        }
        HandlePath {
            dgid: far.gid(),
            sgid_index: self.gid_index,
            hop_limit: 64,
            traffic_class,
            is_global: 1,
            ..local
        }
    }
}

impl Id {
    pub(super) fn path(&self) -> HandlePath {
        let ends = self.near.as_ref().zip(self.far.as_ref());
        ends.map_or_else(HandlePath::default, |(near, far)| near.path_to(far, self.type_of_service))
    }
}

impl Manager {
    pub(super) fn query(&mut self, request: &Request) -> Result<()> {
        const ADDRESSES: u32 = 0;
        const PATH: u32 = 1;
        const GIDS: u32 = 2;
        let Query { response, id, option } = request.parse();
        let id = &*self.owned(request, id)?;
        let [sgid, dgid] = [&id.near, &id.far].map(|end| end.as_ref().map_or([0; 16], End::gid));
        let pkey =
            id.near.as_ref().map_or(0, |near| near.device.pkey(near.pkey_index())).to_be_bytes();
        let [source, destination] = match option {
            ADDRESSES => [id.source, id.destination].map(Address::of),
            GIDS => [sgid, dgid].map(Address::of_gid),
            PATH => {
                return request
                    .respond(response, &PathResponse { sgid, dgid, pkey, ..path_record(id) });
            }
            _ => return Err(refusal!(NOSYS, "there is no query {option}")),
        };
        let answer = AddressResponse {
            node_guid: id.near.as_ref().map_or(0, |near| near.device.guid).to_be_bytes(),
            port: id.near.is_some().into(),
            pkey,
            lengths: [source.1, destination.1],
            source: source.0,
            destination: destination.0,
            // Without netlink librdmacm knows devices only by their GUIDs.
            device_index: u32::MAX,
            ..AddressResponse::default()
        };
        request.respond(response, &answer)
    }

    /// As `rdma_init_qp_attr` and `ib_cm_init_qp_attr`.
    pub(super) fn queue_pair_attributes(&mut self, request: &Request) -> Result<()> {
        let Query { response, id, option: state } = request.parse();
        let id = &*self.owned(request, id)?;
        let near = id.near.as_ref().ok_or_else(|| refusal!(INVAL, "the id is on no device"))?;
        let (own, peers) = (&id.offer.parameters, &id.peers_offer.parameters);
        let knows_peer = matches!(
            id.state,
            State::RequestReceived | State::ReplySent | State::ReplyReceived | State::Established
        );
        let base =
            QpResponse { state, pkey_index: near.pkey_index(), port: 1, ..QpResponse::default() };
        let initial = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        let answer = match state {
            _ if id.is_datagram => {
                QpResponse { mask: initial | IBV_QP_QKEY, queue_key: QUEUE_KEY, ..base }
            }
            IBV_QPS_INIT => {
                let access =
                    match (knows_peer || id.state == State::RequestSent, own.responder_resources) {
                        (false, _) => 0,
                        (true, 0) => IBV_ACCESS_REMOTE_WRITE,
                        (true, _) => {
                            IBV_ACCESS_REMOTE_WRITE
                                | IBV_ACCESS_REMOTE_READ
                                | IBV_ACCESS_REMOTE_ATOMIC
                        }
                    };
                QpResponse { mask: initial | IBV_QP_ACCESS_FLAGS, access, ..base }
            }
            IBV_QPS_RTR if knows_peer => QpResponse {
                mask: IBV_QP_STATE
                    | IBV_QP_AV
                    | IBV_QP_PATH_MTU
                    | IBV_QP_DEST_QPN
                    | IBV_QP_RQ_PSN
                    | IBV_QP_MAX_DEST_RD_ATOMIC
                    | IBV_QP_MIN_RNR_TIMER,
                path: id.path(),
                path_mtu: IBV_MTU_4096,
                dest_qp_num: peers.queue_pair,
                rq_psn: id.psns[0],
                max_dest_rd_atomic: own.responder_resources,
                ..base
            },
            IBV_QPS_RTS if knows_peer => QpResponse {
                mask: IBV_QP_STATE
                    | IBV_QP_SQ_PSN
                    | IBV_QP_TIMEOUT
                    | IBV_QP_RETRY_CNT
                    | IBV_QP_RNR_RETRY
                    | IBV_QP_MAX_QP_RD_ATOMIC,
                sq_psn: id.psns[1],
                timeout: id.ack_timeout.unwrap_or(PACKET_LIFE + 2),
                retry_count: id.retry_count,
                rnr_retry: peers.rnr_retry.min(7),
                max_rd_atomic: own.initiator_depth,
                ..base
            },
            _ => {
                return Err(refusal!(
                    INVAL,
                    "an id that is {:?} knows nothing of state {state}",
                    id.state
                ));
            }
        };
        request.respond(response, &answer)
    }
}

fn path_record(id: &Id) -> PathResponse {
    const PRIMARY_AND_BOTH_WAYS: u32 = 0b10_1011;
    let (path, has_route) =
        (id.path(), !matches!(id.state, State::Idle | State::Bound | State::AddressResolved));
    PathResponse {
        count: has_route.into(),
        flags: PRIMARY_AND_BOTH_WAYS,
        dlid: path.dlid.to_be_bytes(),
        slid: id.near.as_ref().map_or(0, |near| near.device.lid).to_be_bytes(),
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        reversible: 0x81,
        mtu: EXACTLY | IBV_MTU_4096 as u8,
        rate: EXACTLY | IBV_RATE_100_GBPS as u8,
        packet_life: EXACTLY | PACKET_LIFE,
        ..PathResponse::default()
    }
}
