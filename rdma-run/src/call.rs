//! One `ioctl` on a uverbs descriptor: its attributes, and how it can end.
//!
//! The format is that of Linux's `include/uapi/rdma/rdma_user_ioctl_cmds.h`.

use std::io;
use std::mem::offset_of;
use std::rc::Rc;

use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::process::Process;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub enum Error {
    /// Reported, with its reason.
    Refused(Errno, String),
    /// An ordinary answer, such as "no more entries".
    Plain(Errno),
    /// The shim must fault these pages in, and call again. Nothing has been changed.
    Unpinned { address: u64, length: u64, writable: bool },
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(errno) if errno != Errno::IO => {
                Self::Refused(errno, format!("the model: {error}"))
            }
            _ => refusal!(FAULT, "the command points to memory that is not mapped"),
        }
    }
}

abi! {
    struct Header { length: u16, object: u16, method: u16, count: u16, reserved: [u64; 2] }
    /// An input of at most 8 bytes lies in `data`. Otherwise that is a pointer, or a handle.
    struct Attribute { id: u16, length: u16, flags: u16, reserved: u16, data: u64 }
}

/// The request and response of an old-style command, and its number.
const CORE_IN: u16 = 0;
const CORE_OUT: u16 = 1;
const COMMAND: u16 = 2;
const EXTENDED: u64 = 1 << 31;
/// The vendor's request and response, in any method.
const VENDOR_IN: u16 = 0x1000;
const VENDOR_OUT: u16 = 0x1001;

pub struct Call {
    pub process: Rc<Process>,
    pub object: u16,
    pub method: u16,
    /// The outcome of [`Error::Unpinned`], if this is the second try.
    pub pinned: Option<bool>,
    attributes: Vec<(u64, Attribute)>,
}

impl Call {
    pub fn read(process: &Rc<Process>, address: u64, pinned: Option<bool>) -> Result<Self> {
        let Header { object, method, count, .. } = process.read(address)?;
        require!(count <= 64, INVAL, "an ioctl has {count} attributes");
        let (first, mut all) =
            (address + size_of::<Header>() as u64, vec![Attribute::default(); count.into()]);
        process.read_into(first, all.as_mut_bytes())?;
        let attributes = (first..).step_by(size_of::<Attribute>()).zip(all).collect();
        Ok(Self { process: process.clone(), object, method, pinned, attributes })
    }

    fn find(&self, id: u16) -> Option<(u64, Attribute)> {
        self.attributes.iter().copied().find(|(_, attribute)| attribute.id == id)
    }

    fn get(&self, id: u16) -> Result<(u64, Attribute)> {
        self.find(id).ok_or_else(|| refusal!(INVAL, "attribute {id:#x} is missing"))
    }

    /// An input that is a number or a handle.
    pub fn number(&self, id: u16) -> Result<u64> {
        let (_, Attribute { length, data, .. }) = self.get(id)?;
        Ok(if length == 4 { data & u64::from(u32::MAX) } else { data })
    }

    /// An input of any length, which is empty if it is absent.
    pub fn input(&self, id: u16) -> Result<Vec<u8>> {
        let (_, Attribute { length, data, .. }) = self.find(id).unwrap_or_default();
        let mut bytes = vec![0; length.into()];
        match data.as_bytes().get(..bytes.len()) {
            Some(inline) => bytes.copy_from_slice(inline),
            None => self.process.read_into(data, &mut bytes)?,
        }
        Ok(bytes)
    }

    /// The size of an output, which is 0 if it is absent.
    pub fn room(&self, id: u16) -> usize {
        self.find(id).map_or(0, |(_, attribute)| attribute.length.into())
    }

    /// Fills an output, if there is one. The value is cut or padded to fit, as the ABI grows at its ends.
    pub fn output(&self, id: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Result<()> {
        const VALID_OUTPUT: u16 = 2;
        let Some((address, attribute)) = self.find(id) else { return Ok(()) };
        let mut bytes = value.as_bytes().to_vec();
        bytes.resize(attribute.length.into(), 0);
        self.process.write(attribute.data, &bytes)?;
        let flags = attribute.flags | VALID_OUTPUT;
        Ok(self.process.write(address + offset_of!(Attribute, flags) as u64, flags.as_bytes())?)
    }

    /// Where a new handle or descriptor goes.
    pub fn data_address(&self, id: u16) -> Result<u64> {
        Ok(self.get(id)?.0 + offset_of!(Attribute, data) as u64)
    }

    pub fn output_handle(&self, id: u16, handle: u32) -> Result<()> {
        Ok(self.process.write(self.data_address(id)?, u64::from(handle).as_bytes())?)
    }

    /// The number of the old-style command that this call carries, plain or extended.
    pub fn command(&self) -> Result<u64> {
        Ok(self.number(COMMAND)? & !EXTENDED)
    }

    /// The old-style command's request. The plain form begins with a pointer to its response.
    pub fn request<T: FromBytes + IntoBytes>(&self) -> Result<T> {
        let has_pointer = self.number(COMMAND)? & EXTENDED == 0 && self.room(CORE_OUT) > 0;
        let input = self.input(CORE_IN)?;
        Ok(padded(input.get(if has_pointer { 8 } else { 0 }..).unwrap_or_default()))
    }

    pub fn response_room(&self) -> usize {
        self.room(CORE_OUT)
    }

    pub fn response_address(&self) -> Result<u64> {
        Ok(self.get(CORE_OUT)?.1.data)
    }

    /// Answers an old-style command. An extended response goes on with a mask and its own length.
    pub fn respond(&self, response: &(impl IntoBytes + Immutable)) -> Result<()> {
        let length = self.response_room() as u32;
        self.output(CORE_OUT, &[response.as_bytes(), [0, length].as_bytes()].concat()[..])
    }

    pub fn respond_exactly(&self, response: &(impl IntoBytes + Immutable)) -> Result<()> {
        self.output(CORE_OUT, response)
    }

    pub fn vendor_request<T: FromBytes + IntoBytes>(&self) -> Result<T> {
        Ok(padded(&self.input(VENDOR_IN)?))
    }

    pub fn vendor_room(&self) -> u32 {
        self.room(VENDOR_OUT) as u32
    }

    pub fn vendor_respond(&self, response: &(impl IntoBytes + Immutable)) -> Result<()> {
        self.output(VENDOR_OUT, response)
    }
}

/// Reads a structure from a caller who may know an older, shorter form of it, or a longer one.
pub fn padded<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let (mut value, length) = (T::new_zeroed(), bytes.len().min(size_of::<T>()));
    value.as_mut_bytes()[..length].copy_from_slice(&bytes[..length]);
    value
}
