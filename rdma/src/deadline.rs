use std::time::{Duration, Instant};

/// When a wait gives up.
///
/// Every wait takes `impl Into<Deadline>`: a [`Duration`] from now, an [`Instant`], or
/// [`Deadline::NEVER`]. A wait whose deadline has passed still looks once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    /// Waits for ever.
    pub const NEVER: Self = Self(None);

    /// The moment itself, unless it is never.
    pub fn instant(self) -> Option<Instant> {
        self.0
    }

    /// The time left, unless the deadline is never.
    pub fn remaining(self) -> Option<Duration> {
        self.0.map(|at| at.saturating_duration_since(Instant::now()))
    }

    /// Whether no time is left.
    pub fn has_passed(self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }

    /// Whichever of the two comes first.
    #[must_use]
    pub fn earliest(self, other: impl Into<Self>) -> Self {
        Self(self.0.into_iter().chain(other.into().0).min())
    }
}

impl From<Instant> for Deadline {
    fn from(at: Instant) -> Self {
        Self(Some(at))
    }
}

impl From<Duration> for Deadline {
    fn from(from_now: Duration) -> Self {
        Self(Instant::now().checked_add(from_now))
    }
}

impl<T: Into<Deadline>> From<Option<T>> for Deadline {
    fn from(deadline: Option<T>) -> Self {
        deadline.map_or(Self::NEVER, T::into)
    }
}
