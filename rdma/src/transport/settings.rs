use std::time::Duration;

use super::errors::invalid;
use super::machine::PROBES_PER_TIMEOUT;
use super::wire::{MAX_LEN, MIN_WINDOW};
use crate::{ProtectionDomain, QueuePairBuilder, Result, WaitMode};

/// How connections are made. It is plain data, and can make any number of them.
///
/// ```no_run
/// # use rdma::transport::Settings;
/// # fn demo(context: rdma::Context) -> rdma::Result<()> {
/// let settings = Settings::new().traffic_class(104).max_message(1 << 20);
/// let connection = settings.connect(&context, "server:7471", std::time::Duration::from_secs(5))?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Settings {
    pub(super) max_message: usize,
    pub(super) window: usize,
    pub(super) max_calls: u16,
    pub(super) pool_len: usize,
    pub(super) queue_depth: Option<u32>,
    pub(super) keep_alive: Option<Duration>,
    linger: Option<Duration>,
    pub(super) wait_mode: WaitMode,
    pub(super) domain: Option<ProtectionDomain>,
    pub(super) pairs: QueuePairBuilder,
}

/// The shallowest queue that has room for frames, payloads and transfers together.
pub(super) const MIN_DEPTH: u32 = 16;
const MAX_DEPTH: u32 = 4096;
const PEER_TIMEOUT: Duration = Duration::from_secs(15);
const LINGER: Duration = Duration::from_secs(5);
/// How long a close goes on after its connection was dropped, as TCP keeps an orphaned socket.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(120);
/// The unit of `ack_timeout`, and how often every device will send a packet: once, and six retries.
const ACK_TIMEOUT_UNIT: Duration = Duration::from_nanos(4096);
const MOST_TRIES: u32 = 7;

impl Settings {
    /// The defaults.
    pub fn new() -> Self {
        let settings = Self {
            max_message: 64 << 20,
            window: 4 << 20,
            max_calls: 256,
            pool_len: 16 << 20,
            queue_depth: None,
            keep_alive: None,
            linger: None,
            wait_mode: WaitMode::default(),
            domain: None,
            // RNR is retried for ever, as by default. Credits see to it that a receive is posted, but
            // an adapter also answers with RNR while it fetches a page of an on-demand region.
            pairs: QueuePairBuilder::new(),
        };
        settings.peer_timeout(PEER_TIMEOUT)
    }

    /// The longest message, request or reply that this end takes, up to 1 GiB. Default: 64 MiB.
    #[must_use]
    pub fn max_message(self, max_message: usize) -> Self {
        Self { max_message, ..self }
    }

    /// How many bytes of messages may wait unread, and of requests unanswered, before the sender is
    /// held back: from 32 KiB to 1 GiB. The smaller of the two ends' counts. Default: 4 MiB.
    #[must_use]
    pub fn window(self, window: usize) -> Self {
        Self { window, ..self }
    }

    /// How many calls may be open in each direction. The smaller of the two ends' counts.
    /// Default: 256.
    #[must_use]
    pub fn max_calls(self, max_calls: u16) -> Self {
        Self { max_calls, ..self }
    }

    /// How many bytes of receives an endpoint lends to its busy connections, beyond the 32 KiB that
    /// each always has. Default: 16 MiB.
    #[must_use]
    pub fn pool_len(self, pool_len: usize) -> Self {
        Self { pool_len, ..self }
    }

    /// The depth of each send and receive queue, from 16 to 4096. It is lowered as far as the
    /// device needs. Default: 128, or 64 on an endpoint for more than 64 connections.
    #[must_use]
    pub fn queue_depth(self, queue_depth: u32) -> Self {
        Self { queue_depth: Some(queue_depth), ..self }
    }

    /// How long a peer may be silent before its connection is lost: short for failover, long for
    /// patience. Default: 15 seconds; at least 6 ms.
    ///
    /// Busy or idle, a connection is lost between this time and a third more after the peer's
    /// adapter stops answering. A peer that is only slow, or whose program is busy, is not silent.
    /// It sets the queue pairs' `ack_timeout` and `retry_count` to match, so a longer time also makes
    /// an adapter slower to resend a lost packet that has none behind it.
    #[must_use]
    pub fn peer_timeout(self, timeout: Duration) -> Self {
        let wait = |code: u8| ACK_TIMEOUT_UNIT * (1 << code);
        let code = (1..31).find(|&code| wait(code) * MOST_TRIES >= timeout).unwrap_or(31);
        let retries = (1..MOST_TRIES).take_while(|&tries| wait(code) * tries < timeout).count();
        Self { keep_alive: Some(timeout / PROBES_PER_TIMEOUT), ..self }
            .queue_pairs(|pairs| pairs.ack_timeout(code).retry_count(retries as u8))
    }

    /// After how much silence the peer's adapter is probed, or `None` for never. The connection is
    /// lost if the probe fails, or has no answer for six such times. Prefer
    /// [`peer_timeout`](Self::peer_timeout), which sets this to a sixth and the adapter's retries too.
    #[must_use]
    pub fn keep_alive(self, keep_alive: Option<Duration>) -> Self {
        Self { keep_alive, ..self }
    }

    /// How long a connection that is dropped may take to close in good order.
    ///
    /// By default a blocking drop waits for 5 seconds, and those that one thread makes in a row share
    /// one wait. Where nothing waits, as in tokio or after [`Endpoint::remove`](super::Endpoint::remove),
    /// a close goes on for up to 2 minutes while the peer lives. Setting this limits both.
    #[must_use]
    pub fn linger(self, linger: Duration) -> Self {
        Self { linger: Some(linger), ..self }
    }

    /// How long a drop waits for a close, and how long the close may take in all.
    pub(super) fn close_times(&self) -> (Duration, Duration) {
        self.linger.map_or((LINGER, ORPHAN_TIMEOUT), |linger| (linger, linger))
    }

    /// How blocking calls pass the time. In tokio it is how long a busy endpoint goes on polling,
    /// between other tasks, before it sleeps; there, 200 µs at most.
    #[must_use]
    pub fn wait_mode(self, wait_mode: WaitMode) -> Self {
        Self { wait_mode, ..self }
    }

    /// Puts the connections in this domain, where they share buffers, and where each peer reaches
    /// whatever is exported to any. By default every connection or endpoint has one of its own,
    /// and so do the clients that come to a listener on another device than this domain's.
    #[must_use]
    pub fn domain(self, domain: &ProtectionDomain) -> Self {
        Self { domain: Some(domain.clone()), ..self }
    }

    /// The traffic class; on RoCE v2, the IP header's DSCP and ECN byte.
    #[must_use]
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        self.queue_pairs(|pairs| pairs.traffic_class(traffic_class))
    }

    /// The service level, up to 15.
    #[must_use]
    pub fn service_level(self, service_level: u8) -> Self {
        self.queue_pairs(|pairs| pairs.service_level(service_level))
    }

    /// The GID to send from.
    #[must_use]
    pub fn gid_index(self, gid_index: u8) -> Self {
        self.queue_pairs(|pairs| pairs.gid_index(gid_index))
    }

    /// Sets any other attribute of the queue pairs but their depths and label.
    #[must_use]
    pub fn queue_pairs(self, change: impl FnOnce(QueuePairBuilder) -> QueuePairBuilder) -> Self {
        Self { pairs: change(self.pairs), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let ranges = [
            ("max_message", self.max_message, 1, MAX_LEN),
            ("window", self.window, MIN_WINDOW, MAX_LEN),
            ("max_calls", self.max_calls.into(), 1, u16::MAX.into()),
            (
                "queue_depth",
                self.queue_depth.unwrap_or(MIN_DEPTH) as usize,
                MIN_DEPTH as usize,
                MAX_DEPTH as usize,
            ),
        ];
        for (name, value, least, most) in ranges {
            if !(least..=most).contains(&value) {
                return Err(invalid(format!(
                    "`{name}` must be from {least} to {most}, not {value}"
                )));
            }
        }
        if self.keep_alive.is_some_and(|time| time < Duration::from_millis(1)) {
            return Err(invalid(
                "`peer_timeout` must be at least 6 ms, and `keep_alive` 1 ms or `None` for never",
            ));
        }
        Ok(())
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::new()
    }
}
