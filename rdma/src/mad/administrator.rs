//! Queries to the subnet administrator (SA): the retry loop that they share, and joining and
//! leaving multicast groups. `path` has the query for path records. The requests are built by
//! `rdma_wire::mad::sa`.

#![forbid(unsafe_code)]

use std::thread;
use std::time::Duration;

use rdma_wire::mad::status::BUSY;
use rdma_wire::mad::{self, Attribute, Mad, sa};

use super::Agent;
use crate::{Deadline, Error, ErrorKind, Gid, Result};

/// The longest wait for one response.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(1);
/// The pause before asking again.
const RETRY_DELAY: Duration = Duration::from_millis(50);

impl Agent {
    /// Makes the port with the GID `port` a full member of a multicast group, which is created if
    /// need be, and returns the group's LID for
    /// [`QueuePair::join_multicast`](crate::QueuePair::join_multicast).
    ///
    /// The membership outlasts the process unless it [leaves](Self::leave_multicast). For an IP
    /// group, [`cm::join_multicast`](crate::cm::join_multicast) does all this, and needs no root.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::NoPath`] if the port has no subnet manager.
    /// - [`ErrorKind::Rejected`] if the group has another Q_Key or P_Key, or the port may not join.
    /// - [`ErrorKind::Protocol`] if the response is malformed.
    /// - [`ErrorKind::TimedOut`] at the deadline.
    pub fn join_multicast(
        &mut self,
        group: Gid,
        port: Gid,
        queue_key: u32,
        partition_key: u16,
        deadline: impl Into<Deadline>,
    ) -> Result<u16> {
        let request = sa::join(group.octets(), port.octets(), queue_key, partition_key);
        match self.ask_administrator::<sa::MemberRecord>(&request, deadline.into())? {
            Ok(record) => Ok(record.lid),
            Err(status) => Err(refusal("join", group, status)),
        }
    }

    /// Takes the port with the GID `port` out of a multicast group. That affects every program on
    /// the port.
    ///
    /// # Errors
    ///
    /// - [`ErrorKind::NoPath`] if the port has no subnet manager.
    /// - [`ErrorKind::Rejected`] if the port is not a member.
    /// - [`ErrorKind::Protocol`] if the response is malformed.
    /// - [`ErrorKind::TimedOut`] at the deadline.
    pub fn leave_multicast(
        &mut self,
        group: Gid,
        port: Gid,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        let request = sa::leave(group.octets(), port.octets());
        let answer = self.ask_administrator::<sa::MemberRecord>(&request, deadline.into())?;
        answer.map(drop).map_err(|status| refusal("leave", group, status))
    }

    /// Sends a request to the SA, again after each timeout or busy status, until the deadline. The
    /// subnet manager's LID is read anew each time, in case a standby manager has taken over. The
    /// inner `Err` is the MAD status with which the SA refused.
    pub(super) fn ask_administrator<T: Attribute>(
        &mut self,
        request: &Mad,
        deadline: Deadline,
    ) -> Result<Result<T, u16>> {
        let at_most = |time: Duration| deadline.remaining().map_or(time, |left| left.min(time));
        loop {
            self.ports.gsi.refresh()?;
            let lid = self.ports.gsi.info.manager_lid;
            if lid == 0 {
                let message = "no subnet manager has set up this port; start one, such as \
                               `rdma-fabric manage` or opensm";
                return Err(Error::new(ErrorKind::NoPath, message));
            }
            let query = self.submit(Some(lid), request, at_most(RESPONSE_TIMEOUT))?;
            match self.response_to(query)?.as_ref().map(T::parse) {
                Some(Ok(record)) => return Ok(Ok(record)),
                None | Some(Err(mad::Error::Status(BUSY))) => thread::sleep(at_most(RETRY_DELAY)),
                Some(Err(mad::Error::Status(status))) => return Ok(Err(status)),
                Some(Err(cause)) => {
                    let message = format!("the subnet administrator's answer is wrong: {cause}");
                    return Err(Error::new(ErrorKind::Protocol, message));
                }
            }
            if deadline.has_passed() {
                return Err(Error::timed_out(&format!("the subnet administrator at LID {lid}")));
            }
        }
    }
}

fn refusal(action: &str, group: Gid, status: u16) -> Error {
    let message = format!(
        "the subnet administrator does not let this port {action} the group {group} (status \
         {status:#06x}); its log says why"
    );
    Error::new(ErrorKind::Rejected, message)
}
