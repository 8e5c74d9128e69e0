//! What all attributes share: how one is asked for, and how it is taken from the response.

use super::{BASE_VERSION, Error, Header, Mad, method, sa, smp};

/// What a Get asks for, and its response carries.
pub trait Attribute: Sized {
    /// The identifier in the [`Header`].
    const ID: u16;

    /// Reads the attribute from a response.
    ///
    /// # Errors
    ///
    /// If the datagram is no response, is about something else, or bears an error status.
    fn parse(response: &Mad) -> Result<Self, Error>;

    /// Reads the attribute from its place in a datagram, whatever the header says.
    fn of(mad: &Mad) -> Self;

    /// Writes the attribute to its place in a datagram, and zeroes the rest of the data.
    fn put(&self, mad: &mut Mad);
}

/// Implements [`Attribute`] for records of one class, whose data is the `len` bytes at `offset`.
macro_rules! attributes {
    (class $class:expr, offset $offset:expr, len $len:expr; $($name:ident = $id:literal,)*) => {$(
        impl $crate::mad::Attribute for $name {
            const ID: u16 = $id;

            fn parse(response: &Mad) -> Result<Self, $crate::mad::Error> {
                $crate::mad::attribute::check(response, $class, $id)?;
                Ok(Self::of(response))
            }

            fn of(mad: &Mad) -> Self {
                Self::read(mad, bytes($offset, $len))
            }

            fn put(&self, mad: &mut Mad) {
                mad[$offset..][..$len].fill(0);
                self.write(mad, bytes($offset, $len));
            }
        }
    )*};
}

pub(super) fn get(class: u8, class_version: u8, attribute: u16) -> Header {
    let (base_version, method) = (BASE_VERSION, method::GET);
    Header { base_version, class, class_version, method, attribute, ..Header::default() }
}

pub(super) fn check(response: &Mad, class: u8, attribute: u16) -> Result<(), Error> {
    let header = Header::parse(response)?;
    // On a directed route, the top bit tells the direction.
    let status = if class == smp::CLASS { header.status & 0x7fff } else { header.status };
    if header.class != class {
        Err(Error::Class(header.class))
    } else if header.method != method::response_to(method::GET)
        && (class, header.method) != (sa::CLASS, method::response_to(method::DELETE))
    {
        Err(Error::Method(header.method))
    } else if status != 0 {
        Err(Error::Status(status))
    } else if header.attribute != attribute {
        Err(Error::Attribute(header.attribute))
    } else {
        Ok(())
    }
}
