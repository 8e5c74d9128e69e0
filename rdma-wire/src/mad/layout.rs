//! Records whose fields sit at fixed bit positions, described once for both directions.

/// Where a field sits, in bits from the most significant one of the record's first byte.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    start: usize,
    width: usize,
}

/// `count` whole bytes at `offset`.
pub(crate) const fn bytes(offset: usize, count: usize) -> Span {
    Span { start: offset * 8, width: count * 8 }
}

/// `width` bits that start `skip` bits into the byte at `offset`.
pub(crate) const fn bits(offset: usize, skip: usize, width: usize) -> Span {
    Span { start: offset * 8 + skip, width }
}

impl Span {
    /// The bytes that hold the field.
    pub(crate) fn range(self) -> std::ops::Range<usize> {
        self.start / 8..(self.start + self.width).div_ceil(8)
    }

    /// The bits of the last byte that follow the field.
    fn shift(self) -> usize {
        self.range().end * 8 - self.start - self.width
    }

    fn mask(self) -> u128 {
        u128::MAX >> (128 - self.width)
    }
}

/// A value with a wire form. Callers have checked that the record covers the span.
pub(crate) trait Field {
    fn read(record: &[u8], span: Span) -> Self;
    /// Writes into a zeroed field. Bits that do not fit are dropped.
    fn write(&self, record: &mut [u8], span: Span);
}

impl Field for u128 {
    fn read(record: &[u8], span: Span) -> Self {
        let word = record[span.range()].iter().fold(0, |word, &byte| word << 8 | Self::from(byte));
        word >> span.shift() & span.mask()
    }

    fn write(&self, record: &mut [u8], span: Span) {
        let word = (self & span.mask()) << span.shift();
        for (byte, bits) in record[span.range()].iter_mut().rev().zip(word.to_le_bytes()) {
            *byte |= bits;
        }
    }
}

macro_rules! integer_fields {
    ($($type:ty),*) => {$(
        impl Field for $type {
            fn read(record: &[u8], span: Span) -> Self {
                u128::read(record, span) as Self
            }

            fn write(&self, record: &mut [u8], span: Span) {
                u128::from(*self).write(record, span);
            }
        }
    )*};
}
integer_fields!(u8, u16, u32, u64);

impl Field for bool {
    fn read(record: &[u8], span: Span) -> Self {
        u8::read(record, span) != 0
    }

    fn write(&self, record: &mut [u8], span: Span) {
        u8::from(*self).write(record, span);
    }
}

impl<const N: usize> Field for [u8; N] {
    fn read(record: &[u8], span: Span) -> Self {
        let mut array = [0; N];
        array.copy_from_slice(&record[span.range()]);
        array
    }

    fn write(&self, record: &mut [u8], span: Span) {
        record[span.range()].copy_from_slice(self);
    }
}

impl<const N: usize> Field for [u16; N] {
    fn read(record: &[u8], span: Span) -> Self {
        std::array::from_fn(|index| u16::read(&record[span.range()], bytes(2 * index, 2)))
    }

    fn write(&self, record: &mut [u8], span: Span) {
        for (index, value) in self.iter().enumerate() {
            value.write(&mut record[span.range()], bytes(2 * index, 2));
        }
    }
}

/// Declares a struct, and its wire form from the span after each field. The default is all zeros.
macro_rules! record {
    ($(#[$doc:meta])* pub struct $name:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ty = $span:expr,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
        }

        impl $crate::mad::layout::Field for $name {
            fn read(outer: &[u8], span: $crate::mad::layout::Span) -> Self {
                let record = &outer[span.range()];
                Self { $($field: <$type>::read(record, $span),)* }
            }

            fn write(&self, outer: &mut [u8], span: $crate::mad::layout::Span) {
                let record = &mut outer[span.range()];
                $(self.$field.write(record, $span);)*
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::read(&[0; $crate::mad::SIZE], bytes(0, $crate::mad::SIZE))
            }
        }
    };
}
pub(crate) use record;
