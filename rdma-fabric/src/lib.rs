//! Reads an InfiniBand fabric or a packet capture, and says what is wrong.

#![forbid(unsafe_code)]

pub mod capture;
