//! Our host against our target, on any device.

mod disk;
mod io;
mod raw;
mod recovery;
mod rig;

fn main() -> std::process::ExitCode {
    rdma_testkit::Suite::new(include_str!("skips.txt"))
        .tests(io::tests())
        .tests(raw::tests())
        .tests(recovery::tests())
        .peer("target", recovery::serve)
        .run()
}
