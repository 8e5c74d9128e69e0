/// Declares structures of the kernel's ABI. A layout with hidden padding does not compile.
macro_rules! abi {
    ($($(#[$doc:meta])* struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[allow(dead_code)]
        pub struct $name {
            $(pub $field: $type),*
        }

        impl Default for $name {
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    )*};
}

/// The error with which the kernel turns a command down, and the reason that it keeps to itself.
macro_rules! refusal {
    ($errno:ident, $($reason:tt)+) => {
        $crate::call::Error::Refused(rustix::io::Errno::$errno, format!($($reason)+))
    };
}

/// Refuses the command unless the condition holds.
macro_rules! require {
    ($condition:expr, $errno:ident, $($reason:tt)+) => {
        if !$condition {
            return Err(refusal!($errno, $($reason)+));
        }
    };
}
