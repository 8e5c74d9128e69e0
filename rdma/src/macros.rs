//! Shapes that recur across the crate.

/// An enum for a value that C reports, which keeps codes that it does not know.
macro_rules! coded_enum {
    (
        $(#[$meta:meta])*
        pub enum $name:ident { $($(#[$doc:meta])* $variant:ident = $code:pat => $text:literal,)* }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$doc])* $variant,)*
            /// A code that this version has no name for.
            Other(u32),
        }

        impl $name {
            pub(crate) fn from_code(code: u32) -> Self {
                match code {
                    $($code => Self::$variant,)*
                    other => Self::Other(other),
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self {
                    $(Self::$variant => f.pad($text),)*
                    Self::Other(code) => f.pad(&format!("unknown ({code})")),
                }
            }
        }
    };
}

/// Read-only accessors, each an expression over `$this`.
macro_rules! getters {
    ($this:ident: $($(#[$doc:meta])* $name:ident: $type:ty = $value:expr;)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name(&self) -> $type {
            let $this = self;
            $value
        }
    )*};
}

/// Builder methods that store their argument in the field of the same name.
macro_rules! setters {
    ($this:ident => $fields:expr; $($(#[$doc:meta])* $name:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub fn $name(self, $name: $type) -> Self {
            let mut $this = self;
            $fields.$name = $name.into();
            $this
        }
    )*};
}

/// `Debug` from a few expressions over `$this`, for types whose fields would tell a user nothing.
macro_rules! debug_as {
    ($name:ident $(<$($generic:tt),*>)?, $this:ident { $($field:ident: $value:expr),* }) => {
        impl$(<$($generic),*>)? std::fmt::Debug for $name$(<$($generic),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $this = self;
                f.debug_struct(stringify!($name))
                    $(.field(stringify!($field), &$value))*
                    .finish_non_exhaustive()
            }
        }
    };
}

/// Returns early with an [`ErrorKind::InvalidInput`](crate::ErrorKind) error unless the condition
/// holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::Error::invalid(format!($($message)*)).into());
        }
    };
}

/// A `tracing` event, as `traced!(debug, name = value, name = %shown, "message")`. Without the
/// feature it is nothing. It belongs on no path that a successful post or poll takes.
macro_rules! traced {
    ($level:ident, $($fields:tt)*) => {{
        #[cfg(feature = "tracing")]
        $crate::macros::contain_panic(|| ::tracing::$level!($($fields)*));
        #[cfg(not(feature = "tracing"))]
        if false {
            mention!($($fields)*);
        }
    }};
}

/// Keeps variables that only an event reads from counting as unused.
#[cfg(not(feature = "tracing"))]
macro_rules! mention {
    ($message:literal) => {};
    ($name:ident = % $value:expr, $($rest:tt)*) => { mention!($name = $value, $($rest)*) };
    ($name:ident = $value:expr, $($rest:tt)*) => {{
        let _ = &$value;
        mention!($($rest)*);
    }};
}

/// A subscriber is the caller's code. If its panic unwound out of a queue pair's teardown, the rings
/// would be freed while the adapter had them.
#[cfg(feature = "tracing")]
#[cold]
#[inline(never)]
pub(crate) fn contain_panic(event: impl FnOnce()) {
    let event = std::panic::AssertUnwindSafe(event);
    let _already_reported = std::panic::catch_unwind(event).map_err(std::mem::forget);
}
