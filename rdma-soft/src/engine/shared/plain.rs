//! Requests as the short ways take them: still in the program's list, with their data in place.

use smallvec::SmallVec;

use crate::engine::{Access, Data, Denied, DomainId, Keys, Segment, Segments};
use crate::shm::Span;

/// A SEND or a WRITE from one range, with no immediate data.
#[derive(Clone, Copy, Debug)]
pub struct Plain<'a, T> {
    pub id: u64,
    pub signalled: bool,
    pub solicited: bool,
    pub source: Source<'a>,
    /// Where a WRITE goes.
    pub address: u64,
    pub key: u32,
    /// Where the list goes on.
    pub rest: T,
}

#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    Inline(Span<'a>),
    Registered(Segment),
}

impl Source<'_> {
    #[inline]
    pub(super) fn len(self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Registered(at) => at.len.into(),
        }
    }

    #[inline(always)]
    pub(super) fn copy_to(self, keys: &Keys, domain: DomainId, to: Span<'_>) -> Result<(), Denied> {
        match self {
            Self::Inline(bytes) => to.copy_from(bytes),
            Self::Registered(at) => keys.local(domain, Access::empty(), at)?.copy_to(to),
        }
    }
}

impl From<Source<'_>> for Data {
    #[inline(always)]
    fn from(source: Source<'_>) -> Self {
        match source {
            Source::Inline(inline) => {
                let mut bytes = match inline.len() {
                    len @ ..=Self::SHORT => SmallVec::from_buf_and_len([0; Self::SHORT], len),
                    len => vec![0; len].into(),
                };
                let _same_length = Span::of_mut(&mut bytes).copy_from(inline);
                Self::Inline(bytes)
            }
            Source::Registered(at) => Self::Registered(Segments::from_buf_and_len([at; 2], 1)),
        }
    }
}
