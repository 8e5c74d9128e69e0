//! Capsules into an NVMe target's queues, and a target's answers into the host's parsers.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| rdma_nvme::target::fuzzing::exercise(input));
