//! The protocol engine, between a hostile peer and a program that posts and changes state.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| rdma_soft::simulation::fuzz_engine(script));
