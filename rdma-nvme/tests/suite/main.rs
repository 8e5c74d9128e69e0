//! Our host against our target, on any device.

mod disk;
mod io;
mod raw;
mod recovery;
mod rig;

fn main() -> std::process::ExitCode {
    let tests = [io::tests(), raw::tests(), recovery::tests()].into_iter().flatten();
    rdma_testkit::Suite::new(include_str!("skips.txt"))
        .tests(tests.map(|test| test.needs(rdma::Feature::ConnectionManager)))
        .peer("target", recovery::serve)
        .run()
}
