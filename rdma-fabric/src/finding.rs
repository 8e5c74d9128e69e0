//! [`Finding`], the form in which every check of a fabric or a topology reports a fault.

use std::fmt;

use serde::Serialize;

use crate::End;

/// How bad a [`Finding`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Severity {
    /// Traffic flows, but slower or less safely than it should.
    Warning,
    /// Some traffic does not arrive.
    Critical,
}

/// What a [`Finding`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FindingKind {
    /// A node left a query unanswered, or refused it.
    Unanswered,
    /// Two nodes have one GUID.
    DuplicateGuid,
    /// A node of the snapshot is gone.
    MissingNode,
    /// A node is not in the snapshot.
    NewNode,
    /// A cable of the snapshot is gone.
    MissingCable,
    /// A cable is not in the snapshot.
    NewCable,
    /// A cable leads elsewhere than in the snapshot.
    MovedCable,
    /// A link has another width or speed than in the snapshot.
    ChangedRate,
    /// No subnet manager is master.
    NoMaster,
    /// More than one subnet manager is master.
    SeveralMasters,
    /// The master subnet manager has no standby.
    NoStandby,
    /// The forwarding tables lose packets.
    DeadEnd,
    /// The forwarding tables send packets in a loop.
    RoutingLoop,
    /// Links wait for one another's flow-control credits in a cycle, which can deadlock.
    CreditLoop,
    /// A service level maps to a virtual lane that carries no data.
    UnusableLane,
    /// A link runs at a smaller width than both ends support, such as 1x for 4x.
    NarrowLink,
    /// A link is slower than both ends support.
    SlowLink,
    /// A port that should have a link has none.
    PortDown,
    /// A port is still training, or recovering.
    PortTraining,
    /// A link is up, and the subnet manager has not activated it.
    PortInactive,
    /// Two ports have one LID.
    DuplicateLid,
    /// `SymbolErrorCounter`.
    SymbolErrors,
    /// `LinkErrorRecoveryCounter`.
    LinkRecoveries,
    /// `LinkDownedCounter`.
    LinkDowned,
    /// `PortRcvErrors`: bad CRCs and malformed packets.
    ReceiveErrors,
    /// `PortRcvRemotePhysicalErrors`.
    RemoteErrors,
    /// `PortXmitDiscards`.
    Discards,
    /// `LocalLinkIntegrityErrors`.
    IntegrityErrors,
    /// `ExcessiveBufferOverrunErrors`.
    BufferOverruns,
    /// A counter has saturated at its maximum, so its rate of increase cannot be measured.
    FullCounter,
    /// The port or link at the root of a congestion tree, which makes the ports upstream wait.
    Congestion,
    /// The subnet manager cannot configure the subnet, and has written nothing to it.
    Unmanageable,
    /// The subnet manager leaves a port out, for lack of a working link or a free LID.
    LeftOut,
    /// A node did not take a setting from the subnet manager.
    WriteFailed,
}

/// One thing that is wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// How bad it is.
    pub severity: Severity,
    /// What it is about.
    pub kind: FindingKind,
    /// What was seen, and where.
    pub message: String,
    /// What to check.
    pub advice: &'static str,
    /// The ports concerned. For a cable these are both ends, first the one that shows the fault.
    pub ports: Vec<End>,
    /// The value of the counter, or the number of paths or ports affected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
}

impl Finding {
    pub(crate) fn warning(kind: FindingKind, message: String, advice: &'static str) -> Self {
        Self { severity: Severity::Warning, kind, message, advice, ports: Vec::new(), count: None }
    }

    pub(crate) fn critical(kind: FindingKind, message: String, advice: &'static str) -> Self {
        Self { severity: Severity::Critical, ..Self::warning(kind, message, advice) }
    }

    /// Sets the ports that the finding concerns.
    pub(crate) fn at(self, ports: impl IntoIterator<Item = End>) -> Self {
        Self { ports: ports.into_iter().collect(), ..self }
    }

    /// Sets the finding's [`count`](Self::count).
    pub(crate) fn counting(self, count: u64) -> Self {
        Self { count: Some(count), ..self }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = match self.severity {
            Severity::Warning => "warning",
            Severity::Critical => "critical",
        };
        write!(f, "{severity}: {}\n    {}", self.message, self.advice)
    }
}
