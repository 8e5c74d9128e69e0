//! Codecs for RoCE v2 packets and InfiniBand management datagrams, with no I/O.

#![forbid(unsafe_code)]
