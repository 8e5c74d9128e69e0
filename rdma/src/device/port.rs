//! Ports: `ibv_query_port` as [`Port`], the enums for its coded fields, and the P_Key table. The
//! GID table is in `gid`.

use std::fmt;

use rdma_sys::*;

use crate::{Context, Error, ErrorKind, Result};

/// The library's own code for [`LinkLayer::Efa`]. No port reports it: EFA ports report an
/// unspecified link layer, as old InfiniBand drivers do.
const EFA: u32 = 0x100;
/// The bit of a P_Key that marks a full member.
const FULL_MEMBER: u16 = 0x8000;

coded_enum! {
    /// A port's link layer.
    pub enum LinkLayer {
        /// Native InfiniBand, addressed by LID.
        #[doc(alias = "IBV_LINK_LAYER_INFINIBAND")]
        InfiniBand = 0 | 1 => "InfiniBand",
        /// RoCE or iWARP.
        #[doc(alias = "IBV_LINK_LAYER_ETHERNET")]
        Ethernet = 2 => "Ethernet",
        /// The network of AWS's Elastic Fabric Adapter, addressed by GID.
        Efa = EFA => "EFA",
    }
}

coded_enum! {
    /// A port's logical state.
    #[doc(alias("ibv_port_state", "ibv_port_state_str"))]
    pub enum PortState {
        /// There is no link.
        #[doc(alias = "IBV_PORT_DOWN")]
        Down = IBV_PORT_DOWN => "down",
        /// The link is up, and waits for a subnet manager.
        #[doc(alias = "IBV_PORT_INIT")]
        Init = IBV_PORT_INIT => "init",
        /// Configured, but not yet activated.
        #[doc(alias = "IBV_PORT_ARMED")]
        Armed = IBV_PORT_ARMED => "armed",
        /// Ready for traffic.
        #[doc(alias = "IBV_PORT_ACTIVE")]
        Active = IBV_PORT_ACTIVE => "active",
        /// Active, and recovering from a link error.
        #[doc(alias = "IBV_PORT_ACTIVE_DEFER")]
        ActiveDefer = IBV_PORT_ACTIVE_DEFER => "active, deferred",
    }
}

coded_enum! {
    /// The state of a port's physical link.
    pub enum PhysicalState {
        /// Asleep until the far end starts polling.
        Sleep = 1 => "sleep",
        /// Looking for the far end.
        Polling = 2 => "polling",
        /// Switched off.
        Disabled = 3 => "disabled",
        /// Agreeing on width and speed.
        Training = 4 => "training",
        /// Up.
        LinkUp = 5 => "link up",
        /// Training again after errors.
        ErrorRecovery = 6 => "link error recovery",
        /// Under test.
        PhyTest = 7 => "PHY test",
    }
}

coded_enum! {
    /// How many physical lanes a link has.
    pub enum Width {
        /// One lane.
        X1 = 1 => "1x",
        /// Two lanes.
        X2 = 16 => "2x",
        /// Four lanes.
        X4 = 2 => "4x",
        /// Eight lanes.
        X8 = 4 => "8x",
        /// Twelve lanes.
        X12 = 8 => "12x",
    }
}

impl Width {
    /// The number of lanes, if known.
    pub fn lanes(self) -> Option<u8> {
        Some(match self {
            Self::X1 => 1,
            Self::X2 => 2,
            Self::X4 => 4,
            Self::X8 => 8,
            Self::X12 => 12,
            Self::Other(_) => return None,
        })
    }
}

coded_enum! {
    /// How fast each lane of a link is.
    pub enum Speed {
        /// 2.5 Gb/s of signal.
        Sdr = 1 => "SDR",
        /// 5 Gb/s of signal.
        Ddr = 2 => "DDR",
        /// 10 Gb/s of signal.
        Qdr = 4 => "QDR",
        /// 10 Gb/s of data.
        Fdr10 = 8 => "FDR10",
        /// 14 Gb/s of signal.
        Fdr = 16 => "FDR",
        /// 25 Gb/s of data.
        Edr = 32 => "EDR",
        /// 50 Gb/s of data.
        Hdr = 64 => "HDR",
        /// 100 Gb/s of data.
        Ndr = 128 => "NDR",
        /// 200 Gb/s of data.
        Xdr = 256 => "XDR",
    }
}

impl Speed {
    /// One lane's data rate in Gb/s, after line encoding, if known.
    pub fn lane_gbps(self) -> Option<f64> {
        Some(match self {
            Self::Sdr => 2.0,
            Self::Ddr => 4.0,
            Self::Qdr => 8.0,
            Self::Fdr10 => 10.0,
            Self::Fdr => 14.0625 * 64.0 / 66.0,
            Self::Edr => 25.0,
            Self::Hdr => 50.0,
            Self::Ndr => 100.0,
            Self::Xdr => 200.0,
            Self::Other(_) => return None,
        })
    }
}

/// An RDMA MTU, the most payload in one packet: a power of two from 256 to 4096 bytes.
#[doc(alias("ibv_mtu", "IBV_MTU_256", "IBV_MTU_512", "IBV_MTU_1024"))]
#[doc(alias("IBV_MTU_2048", "IBV_MTU_4096"))]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mtu(u8);

impl Mtu {
    /// 256 bytes.
    pub const MIN: Self = Self(IBV_MTU_256 as u8);
    /// 4096 bytes.
    pub const MAX: Self = Self(IBV_MTU_4096 as u8);

    /// The MTU of this many bytes, or `None` unless `bytes` is 256, 512, 1024, 2048 or 4096.
    pub fn new(bytes: usize) -> Option<Self> {
        (Self::MIN.0..=Self::MAX.0).map(Self).find(|mtu| mtu.bytes() == bytes)
    }

    /// The size in bytes.
    pub fn bytes(self) -> usize {
        128 << self.0
    }

    /// Clamps an `ibv_mtu` code into range, since iWARP drivers report codes that InfiniBand does
    /// not have.
    pub(crate) fn nearest(code: ibv_mtu) -> Self {
        Self(code.clamp(IBV_MTU_256, IBV_MTU_4096) as u8)
    }

    pub(crate) fn code(self) -> ibv_mtu {
        self.0.into()
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

impl fmt::Debug for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mtu({self})")
    }
}

/// A snapshot of a port's attributes, taken by [`Context::port`].
///
/// ```
/// use rdma::{Context, LinkLayer, PortState};
///
/// let context = Context::open("soft")?;
/// let port = context.port(1)?;
/// assert_eq!((port.state(), port.link_layer()), (PortState::Active, LinkLayer::Ethernet));
/// assert!(port.active_mtu() <= port.max_mtu());
/// assert!(!context.gids(port.number())?.is_empty());
/// # Ok::<(), rdma::Error>(())
/// ```
#[doc(alias = "ibv_port_attr")]
#[derive(Clone, Debug)]
pub struct Port {
    number: u8,
    link_layer: LinkLayer,
    raw: PortAttributes,
}

impl Port {
    getters! { this:
        /// The port's number, from 1.
        number: u8 = this.number;
        /// The link layer: InfiniBand, Ethernet or EFA.
        link_layer: LinkLayer = this.link_layer;
        /// The logical state.
        state: PortState = PortState::from_code(this.raw.base.state);
        /// The state of the physical link.
        #[doc(alias = "phys_state")]
        physical_state: PhysicalState = PhysicalState::from_code(this.raw.base.phys_state.into());
        /// The width that the link trained to.
        #[doc(alias = "active_width")]
        width: Width = Width::from_code(this.raw.base.active_width.into());
        /// The speed that the link trained to.
        #[doc(alias("active_speed", "active_speed_ex"))]
        speed: Speed = Speed::from_code(match this.raw.active_speed_ex {
            0 => this.raw.base.active_speed.into(),
            extended => extended,
        });
        /// The link's data rate in Gb/s, after line encoding. Software devices make it up.
        data_rate_gbps: Option<f64> =
            this.speed().lane_gbps().zip(this.width().lanes()).map(|(rate, n)| rate * f64::from(n));
        /// The MTU in use.
        active_mtu: Mtu = Mtu::nearest(this.raw.base.active_mtu);
        /// The largest MTU that the port can use.
        max_mtu: Mtu = Mtu::nearest(this.raw.base.max_mtu).max(this.active_mtu());
        /// The size of the longest message, in bytes.
        #[doc(alias = "max_msg_sz")]
        max_message_len: usize = this.raw.base.max_msg_sz as usize;
        /// The local identifier that the subnet manager gave, or 0.
        lid: u16 = this.raw.base.lid;
        /// The subnet manager's LID, or 0.
        sm_lid: u16 = this.raw.base.sm_lid;
        /// Everything that the device reported, including the fields that have no accessor.
        #[doc(alias("gid_tbl_len", "pkey_tbl_len", "port_cap_flags", "bad_pkey_cntr"))]
        #[doc(alias("qkey_viol_cntr", "lmc", "max_vl_num", "sm_sl", "subnet_timeout"))]
        as_raw: &ibv_port_attr = &this.raw.base;
    }

    /// Refuses a port that cannot carry traffic, and says what to check.
    pub(crate) fn require_active(&self, context: &Context) -> Result<()> {
        let advice = match (self.state(), self.physical_state()) {
            (PortState::Active | PortState::ActiveDefer, _) => return Ok(()),
            (PortState::Init | PortState::Armed, _) => {
                "it waits for a subnet manager: start `rdma-fabric manage` or opensm"
            }
            (_, PhysicalState::Disabled) => {
                "bring it up with `ip link set INTERFACE up` or `ibportstate`"
            }
            _ => "check the cable, the switch port and `ip link`",
        };
        let message = format!(
            "port {} of {} is {} ({}); {advice}",
            self.number,
            context.device().name(),
            self.state(),
            self.physical_state()
        );
        Err(Error::new(ErrorKind::NoPath, message))
    }
}

impl Context {
    /// Queries a port's current attributes. Ports count from 1.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if there is no such port. If `ibv_query_port` fails,
    /// [the kind for its `errno`](crate::Error::os).
    #[doc(alias = "ibv_query_port")]
    pub fn port(&self, number: u8) -> Result<Port> {
        self.check_port_number(number)?;
        let mut raw = PortAttributes::default();
        // SAFETY: the context is open.
        let result = unsafe { self.provider().query_port(self.as_raw(), number, &mut raw) };
        self.provider().check(result, format_args!("query port {number}"))?;
        let code = if self.quirks().datagrams_only { EFA } else { raw.base.link_layer.into() };
        Ok(Port { number, link_layer: LinkLayer::from_code(code), raw })
    }

    /// Queries the current attributes of every port.
    ///
    /// # Errors
    ///
    /// If `ibv_query_port` fails, [the kind for its `errno`](crate::Error::os).
    pub fn ports(&self) -> Result<Vec<Port>> {
        (1..=self.attributes().port_count()).map(|number| self.port(number)).collect()
    }

    /// A port's P_Key table, by index and in host byte order.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if there is no such port. If `ibv_query_pkey` fails,
    /// [the kind for its `errno`](crate::Error::os).
    #[doc(alias("ibv_query_pkey", "ibv_get_pkey_index", "pkey"))]
    pub fn partition_keys(&self, port: u8) -> Result<Vec<u16>> {
        let indexes = 0..self.port(port)?.raw.base.pkey_tbl_len;
        indexes.map(|index| self.partition_key(port, index)).collect()
    }

    fn partition_key(&self, port: u8, index: u16) -> Result<u16> {
        let (query, mut key) = (self.provider().ibv_query_pkey, 0);
        // SAFETY: the context is open.
        let result = unsafe { query(self.as_raw(), port, index.into(), &mut key) };
        self.provider().check(result, "read the P_Key table").map(|()| u16::from_be(key))
    }

    /// The P_Key index of the first partition of which the port is a full member, or else 0. Two
    /// limited members cannot talk to each other, and a subnet manager often makes every host a
    /// limited member of the partition at index 0.
    pub(crate) fn default_partition(&self, port: &Port) -> Result<u16> {
        if port.link_layer() == LinkLayer::InfiniBand {
            for index in 0..port.raw.base.pkey_tbl_len {
                // A P_Key with only the membership bit set is an empty entry.
                if self.partition_key(port.number, index)? > FULL_MEMBER {
                    return Ok(index);
                }
            }
        }
        Ok(0)
    }

    pub(super) fn check_port_number(&self, number: u8) -> Result<()> {
        let (name, count) = (self.device().name(), self.attributes().port_count());
        require!((1..=count).contains(&number), "{name} has no port {number}; it has 1 to {count}");
        Ok(())
    }
}
