//! The bytes on the wire, as docs/transport-wire.md describes them. This needs only `std`.

/// The longest message that travels inside a frame.
pub const EAGER_LIMIT: usize = 8192;
/// The longest that travels in several.
pub const SPLIT_LIMIT: usize = 64 << 10;
/// How far a frame is filled. It is a whole number of packets at every MTU.
pub const PACKED_LEN: usize = 8192;
pub const HEADER_LEN: usize = 8;
/// The longest frame: a header, and a request of the longest eager length.
pub const FRAME_LEN: usize = HEADER_LEN + 2 * WORD + EAGER_LIMIT;
pub const WORD: usize = 4;

/// The upper bound of a message limit and of a window.
pub const MAX_LEN: usize = 1 << 30;
pub const MIN_WINDOW: usize = 1 << 15;

const MAGIC: [u8; 3] = *b"RDT";
/// That of a hello's and a refusal's layout, which the first release compares with its own.
const VERSION: u8 = 1;
/// The latest version of the frames. A connection uses the earlier of its ends' latest.
pub const LATEST: u8 = 2;

/// What the peer did wrong, to follow the words "the peer".
pub type Malformed = &'static str;

/// Takes fields off the front of some bytes.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (field, rest) = self.0.split_first_chunk().ok_or("sent something that is cut short")?;
        self.0 = rest;
        Ok(*field)
    }

    #[inline]
    fn word(&mut self) -> Result<u32, Malformed> {
        self.take().map(u32::from_le_bytes)
    }

    fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    fn long(&mut self) -> Result<u64, Malformed> {
        self.take().map(u64::from_le_bytes)
    }
}

/// The start of every frame. Both counts run from the start of the connection, and wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// How many receives the sender has posted for frames.
    pub credits: u16,
    /// Whether the frame was sent only to use up a credit.
    pub filler: bool,
    /// The cost of the messages that the sender's program has taken.
    pub consumed: u32,
}

impl Header {
    #[inline]
    pub fn to_bytes(self) -> [u8; HEADER_LEN] {
        let Self { credits, filler, consumed } = self;
        (u64::from(credits) | u64::from(filler) << 16 | u64::from(consumed) << 32).to_le_bytes()
    }

    /// What [`parse`](Self::parse) gives for a header with no flag set, in fewer instructions.
    #[inline(always)]
    pub fn plain(bytes: &[u8; HEADER_LEN]) -> Option<Self> {
        let word = u64::from_le_bytes(*bytes);
        let header = Self { credits: word as u16, filler: false, consumed: (word >> 32) as u32 };
        (bytes[2..4] == [0; 2]).then_some(header)
    }

    /// The header, and the records behind it.
    #[inline]
    pub fn parse(frame: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let mut fields = Fields(frame);
        let (first, consumed) = (fields.word()?, fields.word()?);
        if first >> 17 != 0 {
            return Err("set an unknown flag in a frame");
        }
        Ok((Self { credits: first as u16, filler: first >> 16 != 0, consumed }, fields.0))
    }
}

/// The bytes of a message, request or reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content<'a> {
    Here(&'a [u8]),
    /// A request to send: so many bytes follow as a SEND of their own, once that is cleared.
    Rendezvous(u32),
    /// The first of `len` bytes. The rest follow as [`Record::More`].
    Begun {
        len: u32,
        first: &'a [u8],
    },
}

impl Content<'_> {
    #[inline]
    pub fn len(self) -> usize {
        match self {
            Self::Here(bytes) => bytes.len(),
            Self::Rendezvous(len) | Self::Begun { len, .. } => len as usize,
        }
    }

    /// What it takes of a window.
    #[inline]
    pub fn cost(self) -> u32 {
        match self {
            Self::Here(bytes) => (WORD + bytes.len()) as u32,
            Self::Begun { len, .. } => WORD as u32 + len,
            Self::Rendezvous(len) => len.max(EAGER_LIMIT as u32),
        }
    }
}

/// What some content is. A call is known by its index in the caller's table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Message,
    Request(u32),
    Reply(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    Data(Purpose, Content<'a>),
    Cancel(u32),
    /// Takes the place of the reply to a call that was cancelled.
    Cancelled(u32),
    /// The next `count` rendezvous payloads have receives, straight after frame number `after`.
    ClearToSend {
        after: u16,
        count: u16,
    },
    /// No more messages follow.
    Finish,
    /// Nothing more follows, and the sender's program has taken this many messages.
    Close {
        taken: u64,
    },
    /// From here on they are of version 2. This one has the next bytes of what was last begun.
    More(&'a [u8]),
    /// Begins the last `len` bytes of the latest request to send, which its payload then lacks.
    Tail {
        len: u32,
        first: &'a [u8],
    },
    OfferLane,
    EnterLane,
    /// Also turns an offer down.
    LeaveLane,
}

mod kind {
    pub const MESSAGE: u32 = 1;
    pub const REQUEST: u32 = 2;
    pub const REPLY: u32 = 3;
    pub const CANCEL: u32 = 4;
    pub const CANCELLED: u32 = 5;
    pub const CLEAR_TO_SEND: u32 = 6;
    pub const FINISH: u32 = 7;
    pub const CLOSE: u32 = 8;
    pub const MORE: u32 = 9;
    pub const TAIL: u32 = 10;
    pub const OFFER_LANE: u32 = 11;
    pub const ENTER_LANE: u32 = 12;
    pub const LEAVE_LANE: u32 = 13;
    /// Either is added to one of the first three.
    pub const BEGUN: u32 = 0x40;
    pub const RENDEZVOUS: u32 = 0x80;
}

impl<'a> Record<'a> {
    /// Its kind, then up to two words, then bytes.
    #[inline(always)]
    fn parts(self) -> (u32, Option<u32>, Option<u32>, &'a [u8]) {
        match self {
            Self::Data(purpose, content) => {
                let (kind, call) = match purpose {
                    Purpose::Message => (kind::MESSAGE, None),
                    Purpose::Request(call) => (kind::REQUEST, Some(call)),
                    Purpose::Reply(call) => (kind::REPLY, Some(call)),
                };
                match content {
                    Content::Here(bytes) => (kind, call, None, bytes),
                    Content::Rendezvous(len) => (kind | kind::RENDEZVOUS, call, Some(len), &[]),
                    Content::Begun { len, first } => (kind | kind::BEGUN, call, Some(len), first),
                }
            }
            Self::Cancel(call) => (kind::CANCEL, Some(call), None, &[]),
            Self::Cancelled(call) => (kind::CANCELLED, Some(call), None, &[]),
            Self::ClearToSend { after, count } => {
                (kind::CLEAR_TO_SEND, Some(u32::from(after) | u32::from(count) << 16), None, &[])
            }
            Self::Finish => (kind::FINISH, None, None, &[]),
            Self::Close { taken } => {
                (kind::CLOSE, Some(taken as u32), Some((taken >> 32) as u32), &[])
            }
            Self::More(bytes) => (kind::MORE, None, None, bytes),
            Self::Tail { len, first } => (kind::TAIL, Some(len), None, first),
            Self::OfferLane => (kind::OFFER_LANE, None, None, &[]),
            Self::EnterLane => (kind::ENTER_LANE, None, None, &[]),
            Self::LeaveLane => (kind::LEAVE_LANE, None, None, &[]),
        }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        let (_, first, second, bytes) = self.parts();
        WORD * (1 + usize::from(first.is_some()) + usize::from(second.is_some())) + bytes.len()
    }

    /// What comes before a message of `len` bytes.
    #[inline(always)]
    pub fn message_lead(len: usize) -> [u8; WORD] {
        (kind::MESSAGE | (len as u32) << 8).to_le_bytes()
    }

    /// Its words, how many bytes those are, and the bytes behind them.
    #[inline(always)]
    pub fn split(self) -> ([u8; 3 * WORD], usize, &'a [u8]) {
        let (kind, first, second, bytes) = self.parts();
        let (lead, mut head) = (kind | ((self.len() - WORD) as u32) << 8, [0; 3 * WORD]);
        let words = [lead, first.or(second).unwrap_or(0), second.unwrap_or(0)];
        for (place, word) in head.as_chunks_mut().0.iter_mut().zip(words) {
            *place = word.to_le_bytes();
        }
        (head, self.len() - bytes.len(), bytes)
    }

    /// `into` must be exactly [`len`](Self::len) bytes.
    #[inline(always)]
    pub fn emit(self, into: &mut [u8]) {
        let (head, len, bytes) = self.split();
        into[..len].copy_from_slice(&head[..len]);
        into[len..].copy_from_slice(bytes);
    }

    /// The first record, and the bytes behind it.
    #[inline(always)]
    pub fn parse(records: &'a [u8]) -> Result<(Self, &'a [u8]), Malformed> {
        let mut fields = Fields(records);
        let lead = fields.word()?;
        let (body, rest) = fields
            .0
            .split_at_checked((lead >> 8) as usize)
            .ok_or("sent a record that is longer than its frame")?;
        if lead & 0xff == kind::MESSAGE && body.len() <= EAGER_LIMIT {
            return Ok((Self::Data(Purpose::Message, Content::Here(body)), rest));
        }
        Ok((Self::parse_body(lead & 0xff, Fields(body))?, rest))
    }

    fn parse_body(code: u32, mut body: Fields<'a>) -> Result<Self, Malformed> {
        const FORMS: u32 = kind::BEGUN | kind::RENDEZVOUS;
        let begun = |body: &mut Fields<'a>| match (body.word()?, body.rest()) {
            (len, first) if (first.len().max(1)..=SPLIT_LIMIT).contains(&(len as usize)) => {
                Ok((len, first))
            }
            _ => Err("began a message that is empty or too long to go in frames"),
        };
        let data = |purpose, body: &mut Fields<'a>| match code & FORMS {
            0 if body.0.len() > EAGER_LIMIT => Err("put too long a message in a frame"),
            0 => Ok(Self::Data(purpose, Content::Here(body.rest()))),
            kind::BEGUN => {
                begun(body).map(|(len, first)| Self::Data(purpose, Content::Begun { len, first }))
            }
            kind::RENDEZVOUS => match body.word()? {
                0 => Err("announced an empty payload"),
                len => Ok(Self::Data(purpose, Content::Rendezvous(len))),
            },
            _ => Err("sent a record of an unknown kind"),
        };
        let record = match (code & !FORMS, code) {
            (kind::MESSAGE, _) => data(Purpose::Message, &mut body)?,
            (kind::REQUEST, _) => data(Purpose::Request(body.word()?), &mut body)?,
            (kind::REPLY, _) => data(Purpose::Reply(body.word()?), &mut body)?,
            (_, kind::CANCEL) => Self::Cancel(body.word()?),
            (_, kind::CANCELLED) => Self::Cancelled(body.word()?),
            (_, kind::CLEAR_TO_SEND) => {
                let word = body.word()?;
                Self::ClearToSend { after: word as u16, count: (word >> 16) as u16 }
            }
            (_, kind::FINISH) => Self::Finish,
            (_, kind::CLOSE) => Self::Close { taken: body.long()? },
            (_, kind::MORE) => Self::More(body.rest()),
            (_, kind::TAIL) => begun(&mut body).map(|(len, first)| Self::Tail { len, first })?,
            (_, kind::OFFER_LANE) => Self::OfferLane,
            (_, kind::ENTER_LANE) => Self::EnterLane,
            (_, kind::LEAVE_LANE) => Self::LeaveLane,
            _ => return Err("sent a record of an unknown kind"),
        };
        if body.0.is_empty() {
            Ok(record)
        } else {
            Err("sent a record that is too long for its kind")
        }
    }
}

/// What each end says of itself as a connection is made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hello {
    pub max_message: u32,
    pub window: u32,
    pub max_calls: u16,
    /// The credits that the other end may use at once. The end that dials gives none.
    pub credits: u8,
    /// Whether this takes the place of an earlier connection of the session.
    pub resumes: bool,
    pub session: u64,
    /// How many of the session's messages this end's program has taken.
    pub taken: u64,
    /// Names this end's protection domain in descriptors.
    pub domain: u64,
    /// On iWARP, the address and key of a byte to READ.
    pub probe: (u64, u32),
    /// The latest version of the frames that this end knows. The first release says 0.
    pub latest: u8,
    pub has_lanes: bool,
}

impl Hello {
    /// On iWARP it is 4 more.
    pub const LEN: usize = 52;

    /// What is newer than the first release goes where that does not look: in place of a probe's key,
    /// or behind it if there is one.
    pub fn to_bytes(self) -> Vec<u8> {
        let key = self.probe.1.to_le_bytes();
        let fields: [&[u8]; 12] = [
            &MAGIC,
            &[VERSION],
            &self.max_message.to_le_bytes(),
            &self.window.to_le_bytes(),
            &self.max_calls.to_le_bytes(),
            &[self.credits, self.resumes.into()],
            &self.session.to_le_bytes(),
            &self.taken.to_le_bytes(),
            &self.domain.to_le_bytes(),
            &self.probe.0.to_le_bytes(),
            if self.probe.0 == 0 { &[] } else { &key },
            &[self.latest, self.has_lanes.into(), 0, 0],
        ];
        fields.concat()
    }

    /// Ignores what follows, since connection managers pad.
    pub fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        match bytes.strip_prefix(&MAGIC) {
            Some([VERSION, rest @ ..]) => Self::parse_fields(Fields(rest))
                .ok()
                .filter(Self::is_within_limits)
                .ok_or(Refusal::Malformed),
            Some([_, ..]) => Err(Refusal::Version),
            _ => Err(Refusal::Malformed),
        }
    }

    fn parse_fields(mut fields: Fields<'_>) -> Result<Self, Malformed> {
        let (max_message, window) = (fields.word()?, fields.word()?);
        let [calls_low, calls_high, credits, flags @ 0..=1] = fields.take()? else {
            return Err("set an unknown flag");
        };
        let (session, taken, domain) = (fields.long()?, fields.long()?, fields.long()?);
        let (probe, [latest, abilities, ..]) = match fields.long()? {
            0 => ((0, 0), fields.take::<4>()?),
            address => ((address, fields.word()?), fields.take().unwrap_or_default()),
        };
        Ok(Self {
            max_message,
            window,
            max_calls: u16::from_le_bytes([calls_low, calls_high]),
            credits,
            resumes: flags == 1,
            session,
            taken,
            domain,
            probe,
            latest,
            has_lanes: abilities & 1 != 0,
        })
    }

    fn is_within_limits(&self) -> bool {
        (1..=MAX_LEN).contains(&(self.max_message as usize))
            && (MIN_WINDOW..=MAX_LEN).contains(&(self.window as usize))
            && self.max_calls > 0
    }
}

/// Why a hello is turned down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Malformed = 1,
    Version = 2,
    UnknownSession = 3,
    Full = 4,
    Unwanted = 5,
    OutOfDescriptors = 6,
    OutOfResources = 7,
}

impl Refusal {
    pub fn to_bytes(self) -> Vec<u8> {
        [&MAGIC[..], &[VERSION, self as u8]].concat()
    }

    /// The codes are the same in every version.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let code = *bytes.strip_prefix(&MAGIC)?.get(1)?;
        use Refusal::*;
        [Malformed, Version, UnknownSession, Full, Unwanted, OutOfDescriptors, OutOfResources]
            .into_iter()
            .find(|&refusal| refusal as u8 == code)
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::Malformed => "the two ends do not both speak rdma::transport",
            Self::Version => {
                "the two ends speak different versions of rdma::transport; upgrade the older"
            }
            Self::UnknownSession => {
                "the server does not resume this session, so nobody can say which messages it took"
            }
            Self::Full => "the server has no room for another connection",
            Self::Unwanted => "the server's program turned the connection down",
            Self::OutOfDescriptors => {
                "the server is out of file descriptors; try again later, or raise its `ulimit -n`"
            }
            Self::OutOfResources => {
                "the server could not set the connection up; it may be out of locked memory \
                 (`ulimit -l`), and its own error says"
            }
        }
    }
}
