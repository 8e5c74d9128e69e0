//! What Identify tells of a controller and of a namespace.

use uuid::Uuid;

use super::{Command, Fields, Nqn, PAGE, put_text, text};

const HAS_DATASET_MANAGEMENT: u16 = 1 << 2;
const HAS_WRITE_ZEROES: u16 = 1 << 3;
const SGL_BASIC: u32 = 1;
const SGL_KEYED: u32 = 1 << 2;
const SGL_MAY_BE_LONGER: u32 = 1 << 18;
const SGL_IN_CAPSULE: u32 = 1 << 20;
/// The largest power of two that a keyed SGL can describe, in pages.
const MAX_TRANSFER_SHIFT: u8 = 11;

macro_rules! getters {
    ($this:ident: $($(#[$doc:meta])* $name:ident: $type:ty = $value:expr;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self) -> $type {
            let $this = self;
            $value
        }
    )*};
}

/// A controller's identity and limits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ControllerInfo {
    pub(crate) id: u16,
    pub(crate) subsystem: Nqn,
    pub(crate) model: String,
    pub(crate) serial: String,
    pub(crate) firmware: String,
    pub(crate) version: u32,
    pub(crate) max_transfer: usize,
    pub(crate) max_in_capsule: usize,
    pub(crate) max_commands: u16,
    pub(crate) last_namespace: u32,
    pub(crate) write_zeroes: bool,
    pub(crate) deallocate: bool,
}

impl ControllerInfo {
    /// How many event requests a host may leave with our target.
    pub(crate) const EVENT_REQUESTS: u8 = 4;

    getters! { this:
        /// The number that the subsystem knows the controller by.
        id: u16 = this.id;
        /// The subsystem's name.
        subsystem: &Nqn = &this.subsystem;
        /// The model.
        model: &str = &this.model;
        /// The serial number.
        serial: &str = &this.serial;
        /// The firmware's revision.
        firmware: &str = &this.firmware;
        /// The major and minor version of NVMe.
        version: (u16, u8) = ((this.version >> 16) as u16, (this.version >> 8) as u8);
        /// The most bytes in one read or write.
        max_transfer: usize = this.max_transfer;
        /// The most bytes that a write can carry in its capsule.
        max_in_capsule: usize = this.max_in_capsule;
        /// Whether it has Write Zeroes.
        can_write_zeroes: bool = this.write_zeroes;
        /// Whether it has Deallocate.
        can_deallocate: bool = this.deallocate;
    }

    /// `asked_for` stands in for a name that is missing.
    pub(crate) fn parse(page: &[u8; PAGE], asked_for: &Nqn) -> Self {
        let shift = Some(page[77]).filter(|&shift| shift != 0).unwrap_or(MAX_TRANSFER_SHIFT);
        let in_capsule = page.u32_at(536) & SGL_IN_CAPSULE != 0 && page.u16_at(1800) == 0;
        let capsule_len = if in_capsule { page.u32_at(1792) as usize * 16 } else { 0 };
        Self {
            id: page.u16_at(78),
            subsystem: Nqn::read(page, 768).unwrap_or_else(|| asked_for.clone()),
            model: text(&page[24..64]),
            serial: text(&page[4..24]),
            firmware: text(&page[64..72]),
            version: page.u32_at(80),
            max_transfer: PAGE << shift.min(MAX_TRANSFER_SHIFT),
            max_in_capsule: capsule_len.saturating_sub(Command::LEN),
            max_commands: page.u16_at(514),
            last_namespace: page.u32_at(516),
            write_zeroes: page.u16_at(520) & HAS_WRITE_ZEROES != 0,
            deallocate: page.u16_at(520) & HAS_DATASET_MANAGEMENT != 0,
        }
    }

    /// Fills a zeroed page, adding what is true of every controller of our target.
    pub(crate) fn write(&self, page: &mut [u8]) {
        let commands = (u16::from(self.write_zeroes) * HAS_WRITE_ZEROES)
            | (u16::from(self.deallocate) * HAS_DATASET_MANAGEMENT);
        let sgls = SGL_BASIC | SGL_KEYED | SGL_MAY_BE_LONGER | SGL_IN_CAPSULE;
        put_text(&mut page[4..24], &self.serial);
        put_text(&mut page[24..64], &self.model);
        put_text(&mut page[64..72], &self.firmware);
        page[76] = 0b10; // CMIC: the subsystem can have other controllers.
        page[77] = (self.max_transfer / PAGE).ilog2() as u8;
        page.put(78, self.id.to_le_bytes());
        page.put(80, self.version.to_le_bytes());
        page[96] = 1; // CTRATT: host identifiers have 128 bits.
        page[111] = if self.subsystem.is_discovery() { 2 } else { 1 };
        page[259] = Self::EVENT_REQUESTS - 1;
        page[260] = 0b11; // FRMW: one firmware slot, read-only.
        page[261] = 0b100; // LPA: a log page can be read from an offset.
        page.put(320, 10u16.to_le_bytes()); // KAS: the keep-alive timer counts in seconds.
        page.put(512, [0x66, 0x44]); // SQES and CQES.
        page.put(514, self.max_commands.to_le_bytes());
        page.put(516, self.last_namespace.to_le_bytes());
        page.put(520, commands.to_le_bytes());
        page[525] = 1; // VWC: writes are volatile until flushed.
        page.put(536, sgls.to_le_bytes());
        self.subsystem.write(page, 768);
        page.put(1792, ((Command::LEN + self.max_in_capsule) as u32 / 16).to_le_bytes());
        page[1796] = 1; // IORCSZ: a response has no data.
        page[1803] = 1; // MSDBD: a command has one SGL descriptor.
    }
}

/// A namespace: a range of blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamespaceInfo {
    pub(crate) id: u32,
    pub(crate) blocks: u64,
    pub(crate) block_shift: u8,
    pub(crate) read_only: bool,
    pub(crate) uuid: Option<Uuid>,
    /// The NGUID and the EUI-64, or zeros.
    pub(crate) other_ids: [u8; 24],
}

impl NamespaceInfo {
    const UUID_DESCRIPTOR: [u8; 2] = [3, 16];

    getters! { this:
        /// Its number in the subsystem, from 1.
        id: u32 = this.id;
        /// The number of blocks.
        blocks: u64 = this.blocks;
        /// The bytes in a block.
        block_size: usize = 1 << this.block_shift;
        /// The bytes in all blocks.
        size: u64 = this.blocks << this.block_shift;
        /// Whether writes are refused.
        is_read_only: bool = this.read_only;
        /// What tells it from every other namespace, if the target says.
        uuid: Option<Uuid> = this.uuid;
    }

    /// Gives nothing unless the namespace has plain blocks of 512 bytes to 64 KiB.
    pub(crate) fn parse(id: u32, page: &[u8; PAGE]) -> Option<Self> {
        let format = 128 + 4 * usize::from(page[26] & 0x0F | page[26] >> 1 & 0x30);
        let (blocks, metadata, block_shift) =
            (page.u64_at(0), page.u16_at(format), page[format + 2]);
        let usable = metadata == 0 && (9..=16).contains(&block_shift);
        (usable && (1..=u64::MAX >> block_shift).contains(&blocks)).then(|| Self {
            id,
            blocks,
            block_shift,
            read_only: page[99] & 1 != 0,
            uuid: None,
            other_ids: page.array_at(104),
        })
    }

    /// Finds the UUID in a list of descriptors: type, length, two reserved bytes, value.
    pub(crate) fn parse_uuid(mut list: &[u8]) -> Option<Uuid> {
        while let [kind @ 1..=u8::MAX, len, _, _, rest @ ..] = list {
            let (value, next) = rest.split_at_checked(usize::from(*len))?;
            if [*kind, *len] == Self::UUID_DESCRIPTOR {
                return Uuid::from_slice(value).ok();
            }
            list = next;
        }
        None
    }

    /// Fills a zeroed page.
    pub(crate) fn write(&self, page: &mut [u8]) {
        for size_capacity_and_use in [0, 8, 16] {
            page.put(size_capacity_and_use, self.blocks.to_le_bytes());
        }
        page[30] = 1; // NMIC: other controllers may share it.
        page[33] = 1 << 3; // DLFEAT: Write Zeroes can deallocate.
        page[99] = self.read_only.into();
        page.put(104, self.other_ids);
        page[130] = self.block_shift;
    }

    /// Fills a zeroed page.
    pub(crate) fn write_descriptors(&self, page: &mut [u8]) {
        if let Some(uuid) = self.uuid {
            page.put(0, Self::UUID_DESCRIPTOR);
            page.put(4, uuid);
        }
    }

    /// Whether a command meant for `earlier` is right for this one.
    pub(crate) fn continues(&self, earlier: &Self) -> bool {
        let identity = |this: &Self| (this.id, this.uuid, this.other_ids, this.block_shift);
        identity(self) == identity(earlier) && self.blocks >= earlier.blocks
    }
}
