//! All that a machine asks of the world.

use std::time::Instant;

use crate::transport::Block;
use crate::transport::message::Buf;
use crate::{Error, Lane, Memory, Refused, Result};

/// What a machine tells whoever drives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Something has changed that the program may be waiting for.
    Ready,
    /// Call `transmit` once this batch of completions is handled.
    Urgent,
    /// Call `catch_up` once the program has had its turn.
    Deferred,
    /// Call `poll_lanes` with every poll, until `park_lanes` says yes.
    Lane,
    /// Call `on_timeout` at this time, or earlier. It asks again for what is not yet due.
    Timer(Instant),
    /// Disconnect, hand in the last completions, and call `end`.
    Failed,
}

/// What a receive is posted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Receive {
    Frame,
    Payload,
}

/// Why a probe is sent: a request that the peer's adapter answers once it has all that went before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    KeepAlive,
    Close,
    /// For the transfer with this index.
    Transfer(u32),
}

/// The bytes of a rendezvous.
pub enum Payload {
    /// The program's own registered memory.
    Lent(Memory),
    Copied(Buf),
}

impl Payload {
    /// If memory is short for now, the copy waits on the heap.
    #[inline(never)]
    pub fn copy_of(bytes: &[u8], carrier: &mut impl Carrier) -> Result<Self> {
        match carrier.allocate(bytes.len()) {
            Ok(mut buffer) => {
                buffer.copy_from_slice(bytes);
                Ok(Self::Copied(buffer))
            }
            Err(Shortage { may_pass: true, .. }) => Ok(Self::Copied(Buf::heap(bytes.to_vec()))),
            Err(Shortage { cause, .. }) => Err(cause),
        }
    }

    /// Shows `take` the last `len` bytes, and leaves them out. It does neither if they are opaque.
    pub fn cut_tail(&mut self, len: usize, take: impl FnOnce(&[u8])) {
        let kept = self.len() - len;
        match self {
            Self::Copied(buffer) => {
                take(&buffer[kept..]);
                buffer.truncate(kept);
            }
            Self::Lent(memory) => {
                if let Some(mut buffer) = memory.pop_buffer() {
                    take(&buffer[kept..]);
                    buffer.truncate(kept);
                    *memory = buffer.into();
                } else if let Some(shared) = memory.pop_shared() {
                    take(&shared[kept..]);
                    *memory = shared.slice(..kept).expect("it is within the bytes").into();
                }
            }
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Self::Lent(memory) => memory.len(),
            Self::Copied(buffer) => buffer.len(),
        }
    }
}

/// READs or WRITEs of one leg of a transfer, which complete as one.
#[derive(Clone, Copy, Debug)]
pub struct Pieces<'a> {
    /// The index of the transfer.
    pub transfer: u32,
    /// At least one.
    pub blocks: &'a [Block],
    pub is_write: bool,
}

/// Memory could not be registered.
#[derive(Debug)]
pub struct Shortage {
    pub cause: Error,
    /// Whether enough is in use for its return to make room.
    pub may_pass: bool,
}

/// A reliable connection with the verbs' rules. What is staged is posted by the next `submit`.
///
/// Each request that succeeds is reported to the machine's `on_*` method for it, except frames that
/// are not signalled. One that fails is reported to `fail`.
pub trait Carrier {
    /// The memory at both ends of one leg of a transfer.
    type Regions;

    fn now(&self) -> Instant;
    fn report(&mut self, event: Event);
    /// Improves on the reason for a failure, if the carrier knows better.
    fn explain(&mut self, error: Error) -> Error;

    /// A buffer that can be posted, with `len` bytes in view.
    fn allocate(&mut self, len: usize) -> Result<Buf, Shortage>;
    /// Like `allocate`, for a frame's worth with any view.
    fn allocate_frame(&mut self) -> Result<Buf, Shortage>;
    /// Takes back a frame's buffer.
    fn recycle(&mut self, frame: Buf);
    /// Makes sure that a buffer can be posted, by moving its bytes if need be.
    fn register(&mut self, buffer: &mut Buf) -> Result<(), Shortage>;
    /// Makes a payload of the program's memory, unless it cannot be posted here.
    fn adopt(&mut self, memory: Memory) -> Result<Payload, Refused<Memory>>;
    /// Takes up to `most` receives from the share that all busy connections draw on.
    fn borrow_credits(&mut self, most: u16) -> u16;
    fn return_credits(&mut self, count: u16);

    fn offer_lane(&mut self) -> Option<Lane>;
    fn take_lane(&mut self) -> Option<Lane>;

    /// These three are 0 unless the connection is established.
    fn send_room(&self) -> usize;
    fn receive_room(&self) -> usize;
    fn max_inline(&self) -> usize;

    fn post_receive(&mut self, buffer: Buf, purpose: Receive) -> Result<()>;
    /// Posts up to `count` receives for frames, with one doorbell, and says what kept it from more.
    fn post_credits(&mut self, count: u16) -> Result<(u16, Option<Shortage>)>;
    /// Stages and submits in one.
    fn post_inline(&mut self, frame: &[u8], signalled: bool) -> Result<()>;
    fn stage_inline(&mut self, frame: &[u8], signalled: bool) -> Result<()>;
    fn stage_frame(&mut self, frame: Buf, signalled: bool) -> Result<()>;
    fn stage_payload(&mut self, payload: Payload) -> Result<()>;
    /// `target` is from the peer's hello.
    fn stage_probe(&mut self, probe: Probe, target: (u64, u32)) -> Result<()>;
    /// Stages and submits in one.
    fn post_pieces(&mut self, regions: &Self::Regions, pieces: Pieces<'_>) -> Result<()>;
    fn submit(&mut self) -> Result<()>;
}
