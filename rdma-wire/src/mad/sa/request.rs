//! The subnet administrator's side of the protocol: reading any datagram that a host sends, and
//! building the response. The statuses and selectors are those of rdma-core's `umad_sa.h`.

use super::{CLASS, CLASS_VERSION, COMPONENTS, DATA};
use super::{ClassPortInfo, MemberRecord, NodeRecord, PathRecord, Record};
use crate::mad::layout::{Field, Span, bytes};
use crate::mad::method::{self, DELETE, GET, GET_TABLE, SET};
use crate::mad::status::{BAD_VERSION, UNSUPPORTED_ATTRIBUTE, UNSUPPORTED_METHOD};
use crate::mad::{Attribute, BASE_VERSION, Header, Mad, SIZE};

/// The values of [`Header::status`] that are the subnet administrator's own.
pub mod status {
    /// It has no room for the record, or for the response.
    pub const NO_RESOURCES: u16 = 1 << 8;
    /// The request contradicts itself or the subnet.
    pub const INVALID: u16 = 2 << 8;
    /// No record matches a Get.
    pub const NO_RECORDS: u16 = 3 << 8;
    /// Several records match a Get.
    pub const TOO_MANY_RECORDS: u16 = 4 << 8;
    /// A GID is of the wrong kind.
    pub const INVALID_GID: u16 = 5 << 8;
    /// The request lacks a field that it needs.
    pub const INSUFFICIENT_COMPONENTS: u16 = 6 << 8;
    /// The sender may not do this.
    pub const DENIED: u16 = 7 << 8;
}

/// The version, type and flags of the header for transfers of several packets (RMPP).
const RMPP: Span = bytes(24, 3);
/// Version 1, data, active. With these the kernel splits the response into packets.
const RMPP_DATA: [u8; 3] = [1, 1, 1];
const KEY: Span = bytes(36, 8);
/// The length of each record, in units of 8 bytes.
const RECORD_LEN: Span = bytes(44, 2);

/// How a record's MTU, rate or packet lifetime must compare with the one in a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selector {
    /// It is greater.
    Above = 0,
    /// It is less.
    Below = 1,
    /// It is the same. A response always has this selector.
    Exactly = 2,
    /// It is the best that there is.
    Best = 3,
}

/// The component mask: a bit for each field of a request's record that counts.
#[derive(Clone, Copy, Debug)]
pub struct Components(pub u64);

impl Components {
    /// Whether all of these fields count.
    pub fn has(self, fields: u64) -> bool {
        self.0 & fields == fields
    }

    /// `value`, if its field counts.
    pub fn given<T>(self, field: u64, value: T) -> Option<T> {
        self.has(field).then_some(value)
    }

    /// The selector of the value in `field`, given its code. A value without one is meant exactly.
    pub fn selector(self, field: u64, code: u8) -> Selector {
        match (self.has(field), self.given(field >> 1, code)) {
            (true, Some(0)) => Selector::Above,
            (true, Some(1)) => Selector::Below,
            (true, Some(2) | None) => Selector::Exactly,
            _ => Selector::Best,
        }
    }
}

/// The record in a request.
#[derive(Clone, Debug)]
pub struct Query<R> {
    /// The values asked for.
    pub template: R,
    /// Which of them count.
    pub components: Components,
}

/// What a request asks for.
#[derive(Clone, Debug)]
pub enum Operation {
    /// What the administrator supports.
    ClassPortInfo,
    /// The matching node records.
    Nodes(Query<NodeRecord>),
    /// The matching paths.
    Paths(Query<PathRecord>),
    /// The matching multicast groups, or their members.
    Members(Query<MemberRecord>),
    /// To join a multicast group.
    Join(Query<MemberRecord>),
    /// To leave one.
    Leave(Query<MemberRecord>),
}

/// A request to the subnet administrator.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    header: Header,
    mad: &'a Mad,
}

impl<'a> Request<'a> {
    /// `None` if the datagram is of another class or is no request, and so gets no response.
    pub fn new(mad: &'a Mad) -> Option<Self> {
        let header = Header::of(mad);
        (header.class == CLASS && method::is_request(header.method)).then_some(Self { header, mad })
    }

    /// The SM_Key, by which the sender may prove that it is trusted.
    pub fn key(&self) -> u64 {
        u64::read(self.mad, KEY)
    }

    /// What the request asks for.
    ///
    /// # Errors
    ///
    /// The status for a version, method or attribute that is not supported.
    pub fn operation(&self) -> Result<Operation, u16> {
        if (self.header.base_version, self.header.class_version) != (BASE_VERSION, CLASS_VERSION) {
            return Err(BAD_VERSION);
        }
        match (self.header.method, self.header.attribute) {
            (GET, ClassPortInfo::ID) => Ok(Operation::ClassPortInfo),
            (GET | GET_TABLE, NodeRecord::ID) => Ok(Operation::Nodes(self.query())),
            (GET | GET_TABLE, PathRecord::ID) => Ok(Operation::Paths(self.query())),
            (GET | GET_TABLE, MemberRecord::ID) => Ok(Operation::Members(self.query())),
            (SET, MemberRecord::ID) => Ok(Operation::Join(self.query())),
            (DELETE, MemberRecord::ID) => Ok(Operation::Leave(self.query())),
            (GET | GET_TABLE | SET | DELETE, _) => Err(UNSUPPORTED_ATTRIBUTE),
            _ => Err(UNSUPPORTED_METHOD),
        }
    }

    fn query<R: Record>(&self) -> Query<R> {
        Query { template: R::of(self.mad), components: Components(u64::read(self.mad, COMPONENTS)) }
    }

    /// The response that holds these records. For a GetTable it is as long as they need. Any other
    /// request is refused unless there is exactly one.
    pub fn respond<R: Record>(&self, records: impl IntoIterator<Item = R>) -> Vec<u8> {
        let (mut mad, mut records) = (self.response(0), records.into_iter().fuse());
        (R::LEN as u16 / 8).write(&mut mad, RECORD_LEN);
        if self.header.method == GET_TABLE {
            RMPP_DATA.write(&mut mad, RMPP);
            return records.fold(mad[..DATA].to_vec(), |mut table, record| {
                record.put(&mut mad);
                table.extend(&mad[DATA..][..R::LEN]);
                table
            });
        }
        match (records.next(), records.next()) {
            (None, _) => self.refuse(status::NO_RECORDS),
            (Some(_), Some(_)) => self.refuse(status::TOO_MANY_RECORDS),
            (Some(record), None) => {
                record.put(&mut mad);
                mad.to_vec()
            }
        }
    }

    /// The response with an error status.
    pub fn refuse(&self, status: u16) -> Vec<u8> {
        let mut mad = self.response(status);
        mad[DATA..SIZE].copy_from_slice(&self.mad[DATA..]);
        mad.to_vec()
    }

    fn response(&self, status: u16) -> Mad {
        let method = method::response_to(self.header.method);
        let mut mad = Header { base_version: BASE_VERSION, method, status, ..self.header }.emit();
        u64::read(self.mad, COMPONENTS).write(&mut mad, COMPONENTS);
        mad
    }
}
