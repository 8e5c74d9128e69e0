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

/// Hexadecimal text, and serde through it, for a type with `to_bytes` and `from_bytes`.
macro_rules! text_form {
    ($name:ident, $what:literal) => {
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.to_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                Self::from_bytes(&$crate::macros::parse_hex::<{ Self::LEN }>(text, $what)?)
            }
        }

        #[cfg(feature = "serde")]
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        #[cfg(feature = "serde")]
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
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

pub(crate) fn parse_hex<const N: usize>(text: &str, what: &str) -> crate::Result<[u8; N]> {
    let digits = text.trim().chars().map(|digit| digit.to_digit(16).map(|value| value as u8));
    let digits: Vec<u8> = digits.take(2 * N + 1).collect::<Option<_>>().unwrap_or_default();
    require!(digits.len() == 2 * N, "{what} is written as exactly {} hexadecimal digits", 2 * N);
    Ok(std::array::from_fn(|i| digits[2 * i] << 4 | digits[2 * i + 1]))
}
