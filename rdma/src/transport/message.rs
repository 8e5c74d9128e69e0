use std::fmt;
use std::ops::Deref;

use super::buffers::Buffers;
use crate::{Buffer, Memory, OpaqueSlice, Result, SharedBuffer};

/// The longest message that is held by value.
pub(super) const SHORT_LEN: usize = 48;

/// Bytes from the peer. It derefs to `[u8]`, and can go to any thread.
///
/// All but the shortest lie in a registered buffer of at least 8 KiB, which returns to its pool when
/// the message is dropped. Copy out what you mean to keep for long.
pub struct Message {
    storage: Storage,
    /// Apart from the rest, and whole vectors long. Otherwise a move is made of overlapping stores,
    /// on which the next move stalls.
    short: [u8; SHORT_LEN],
}

enum Storage {
    Short { len: usize },
    Registered(Buffer),
}

impl Message {
    #[inline(always)]
    pub(super) fn copy_of(source: &[u8], buffers: &mut Buffers) -> Result<Self> {
        if source.len() > SHORT_LEN {
            return buffers.copy_of(source).map(Self::in_buffer);
        }
        let mut short = [0; SHORT_LEN];
        short[..source.len()].copy_from_slice(source);
        Ok(Self { storage: Storage::Short { len: source.len() }, short })
    }

    /// Copies the first `len` bytes. A short message takes what follows along, as one fixed copy.
    #[inline(always)]
    pub(super) fn copy_from_front(
        source: &[u8],
        len: usize,
        buffers: &mut Buffers,
    ) -> Result<Self> {
        match source.first_chunk() {
            Some(&short) if len <= SHORT_LEN => Ok(Self { storage: Storage::Short { len }, short }),
            _ => Self::copy_of(&source[..len], buffers),
        }
    }

    #[inline]
    pub(super) fn in_buffer(buffer: Buffer) -> Self {
        Self { storage: Storage::Registered(buffer), short: [0; SHORT_LEN] }
    }

    /// The registered buffer that holds the message, with the message as its view.
    ///
    /// # Errors
    ///
    /// Gives back a message so short that it has none.
    pub fn into_buffer(self) -> Result<Buffer, Self> {
        match self.storage {
            Storage::Registered(buffer) => Ok(buffer),
            Storage::Short { .. } => Err(self),
        }
    }
}

impl Default for Message {
    /// An empty message.
    #[inline]
    fn default() -> Self {
        Self { storage: Storage::Short { len: 0 }, short: [0; SHORT_LEN] }
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.storage {
            Storage::Short { len } => &self.short[..*len],
            Storage::Registered(buffer) => buffer,
        }
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[cfg(feature = "bytes")]
impl From<Message> for bytes::Bytes {
    /// Makes no copy.
    fn from(message: Message) -> Self {
        Self::from_owner(message)
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// What a message, request or reply is made from.
///
/// - A reference to anything that is bytes, such as `&[u8]`, `&str` or `&Vec<u8>`, is copied.
/// - A [`Buffer`], [`SharedBuffer`], [`OpaqueSlice`] or [`Message`] of more than 8 KiB is sent from
///   where it lies, so it must be registered in the connection's domain. It is dropped once the
///   adapter is done with it, which sends a pool's buffer home. Bytes in the domain of another of
///   the endpoint's devices are copied.
#[derive(Debug)]
pub struct Body<'a>(pub(super) Source<'a>);

#[derive(Debug)]
pub(super) enum Source<'a> {
    Borrowed(&'a [u8]),
    Owned(Owned),
}

#[derive(Debug)]
pub(super) enum Owned {
    Message(Message),
    Shared(SharedBuffer),
    Opaque(OpaqueSlice),
}

impl Owned {
    /// Its bytes, unless they are opaque.
    pub(super) fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Message(message) => Some(message),
            Self::Shared(buffer) => Some(buffer),
            Self::Opaque(slice) => slice.is_empty().then_some(&[]),
        }
    }

    pub(super) fn into_memory(self) -> Memory {
        match self {
            Self::Message(message) => message.into_buffer().map(Memory::from).unwrap_or_default(),
            Self::Shared(buffer) => buffer.into(),
            Self::Opaque(slice) => slice.into(),
        }
    }
}

impl Body<'_> {
    pub(super) fn into_memory(self) -> Memory {
        match self.0 {
            Source::Borrowed(_) => Memory::default(),
            Source::Owned(owned) => owned.into_memory(),
        }
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Body<'a> {
    #[inline]
    fn from(bytes: &'a T) -> Self {
        Self(Source::Borrowed(bytes.as_ref()))
    }
}

impl From<Message> for Body<'_> {
    fn from(message: Message) -> Self {
        Self(Source::Owned(Owned::Message(message)))
    }
}

impl From<Buffer> for Body<'_> {
    fn from(buffer: Buffer) -> Self {
        Message::in_buffer(buffer).into()
    }
}

impl From<SharedBuffer> for Body<'_> {
    fn from(buffer: SharedBuffer) -> Self {
        Self(Source::Owned(Owned::Shared(buffer)))
    }
}

impl From<OpaqueSlice> for Body<'_> {
    fn from(slice: OpaqueSlice) -> Self {
        Self(Source::Owned(Owned::Opaque(slice)))
    }
}
