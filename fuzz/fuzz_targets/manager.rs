//! Fuzzes the subnet manager's parser of requests, and what lies behind it. The input scripts hosts
//! that send a master arbitrary datagrams.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| rdma_fabric::simulation::fuzz_manager(script));
