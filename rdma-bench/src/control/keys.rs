//! perftest's key message, which describes one queue pair and also serves as its barrier.

use std::time::Duration;

use anyhow::{Context, Result};

use super::Control;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    pub lid: u16,
    pub outstanding_reads: u16,
    pub queue_pair: u32,
    pub first_psn: u32,
    pub remote_key: u32,
    pub address: u64,
    pub gid: [u8; 16],
    pub gid_index: u8,
}

/// Nothing on the wire says which form is in use: each end assumes that the peer chose as it did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyForm {
    /// Text without a GID, for InfiniBand within a subnet.
    Local,
    /// Text with a GID.
    Global,
    /// Big-endian, on an RDMA control connection.
    Binary,
    /// The same with 8 more bytes after the address, from version 6.29.
    LongBinary,
}

impl KeyForm {
    pub fn length(self) -> usize {
        match self {
            Self::Local => 59,
            Self::Global => 108,
            Self::Binary => 56,
            Self::LongBinary => 64,
        }
    }
}

impl Keys {
    pub fn encode(&self, form: KeyForm) -> Vec<u8> {
        let Self {
            lid,
            outstanding_reads,
            queue_pair,
            first_psn,
            remote_key,
            address,
            gid,
            gid_index,
        } = *self;
        let head = format!(
            "{lid:04x}:{outstanding_reads:04x}:{queue_pair:06x}:{first_psn:06x}:{remote_key:08x}:{address:016x}:"
        );
        match form {
            KeyForm::Local => format!("{head}00000000\0").into_bytes(),
            KeyForm::Global => {
                format!("{head}{}00000000:\0", gid.map(|byte| format!("{byte:02x}:")).concat())
                    .into_bytes()
            }
            KeyForm::Binary | KeyForm::LongBinary => {
                let words =
                    [lid.into(), outstanding_reads.into(), queue_pair, first_psn, remote_key, 0];
                let mut message = words.map(u32::to_be_bytes).concat();
                message.extend(address.to_be_bytes());
                message.resize(form.length() - 24, 0);
                message.extend(gid);
                message.extend(u64::from(gid_index).to_be_bytes());
                message
            }
        }
    }

    pub fn decode(message: &[u8], form: KeyForm) -> Result<Self> {
        let keys = match form {
            _ if message.len() != form.length() => None,
            KeyForm::Local | KeyForm::Global => Self::from_text(message, form),
            KeyForm::Binary | KeyForm::LongBinary => Self::from_binary(message),
        };
        keys.filter(|keys| keys.queue_pair < 1 << 24 && keys.first_psn < 1 << 24).with_context(|| {
            format!(
                "the peer sent \"{}\" in place of a queue pair's address: the two ends run different tests, or only one was given -x",
                message.escape_ascii()
            )
        })
    }

    fn from_text(message: &[u8], form: KeyForm) -> Option<Self> {
        let text = str::from_utf8(message.strip_suffix(b"\0")?).ok()?;
        let fields: Vec<u64> = text
            .split_terminator(':')
            .map(|field| u64::from_str_radix(field, 16).ok())
            .collect::<Option<_>>()?;
        let (&[lid, outstanding_reads, queue_pair, first_psn, remote_key, address], rest) =
            fields.split_first_chunk()?;
        let gid = match rest {
            [_] if form == KeyForm::Local => [0; 16],
            [gid @ .., _] => gid
                .iter()
                .map(|&byte| byte.try_into().ok())
                .collect::<Option<Vec<u8>>>()?
                .try_into()
                .ok()?,
            [] => return None,
        };
        Some(Self {
            lid: lid.try_into().ok()?,
            outstanding_reads: outstanding_reads.try_into().ok()?,
            queue_pair: queue_pair.try_into().ok()?,
            first_psn: first_psn.try_into().ok()?,
            remote_key: remote_key.try_into().ok()?,
            address,
            gid,
            gid_index: 0,
        })
    }

    fn from_binary(message: &[u8]) -> Option<Self> {
        let word = |offset: usize| Some(u32::from_be_bytes(*message[offset..].first_chunk()?));
        Some(Self {
            lid: word(0)?.try_into().ok()?,
            outstanding_reads: word(4)?.try_into().ok()?,
            queue_pair: word(8)?,
            first_psn: word(12)?,
            remote_key: word(16)?,
            address: u64::from_be_bytes(*message[24..].first_chunk()?),
            gid: *message[message.len() - 24..].first_chunk()?,
            gid_index: 0,
        })
    }
}

/// A control connection on which the swaps are key messages.
pub struct Steps<'a> {
    pub control: &'a mut Control,
    form: KeyForm,
    /// perftest stores what a barrier carries, so that must be the keys of the first queue pair.
    first: Keys,
}

impl<'a> Steps<'a> {
    pub fn new(control: &'a mut Control, form: KeyForm, first: Keys) -> Self {
        Self { control, form, first }
    }

    fn swap(&mut self, keys: Keys, patience: Option<Duration>) -> Result<Keys> {
        Keys::decode(&self.control.swap_within(&keys.encode(self.form), patience)?, self.form)
    }

    pub fn swap_all(&mut self, mine: &[Keys]) -> Result<Vec<Keys>> {
        mine.iter().map(|&keys| self.swap(keys, Some(self.control.timeout()))).collect()
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.barrier_within(Some(self.control.timeout()))
    }

    pub fn barrier_within(&mut self, patience: Option<Duration>) -> Result<()> {
        self.swap(self.first, patience).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: Keys = Keys {
        lid: 0,
        outstanding_reads: 1,
        queue_pair: 0x11,
        first_psn: 0xabcdef,
        remote_key: 0x100,
        address: 0x7f00_0001_0000,
        gid: [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 192, 0, 2, 1],
        gid_index: 0,
    };

    #[test]
    fn the_text_is_perftests() {
        let text = "0000:0001:000011:abcdef:00000100:00007f0000010000:00:00:00:00:00:00:00:00:00:00:ff:ff:c0:00:02:01:00000000:\0";
        assert_eq!(KEYS.encode(KeyForm::Global), text.as_bytes());
    }

    #[test]
    fn every_form_comes_back() {
        for form in [KeyForm::Local, KeyForm::Global, KeyForm::Binary, KeyForm::LongBinary] {
            let expected =
                if form == KeyForm::Local { Keys { gid: [0; 16], ..KEYS } } else { KEYS };
            assert_eq!(Keys::decode(&KEYS.encode(form), form).unwrap(), expected, "{form:?}");
        }
    }

    #[test]
    fn the_other_form_is_not_mistaken_for_ours() {
        let error = Keys::decode(&KEYS.encode(KeyForm::Global)[..59], KeyForm::Local).unwrap_err();
        assert!(error.to_string().contains("-x"), "{error}");
    }
}
