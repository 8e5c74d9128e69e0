//! Ways in which safe code could get an adapter to write the wrong memory, each closed.
//!
//! Those here need an adapter that is not at hand, and use a table that poses as it. The rest are in
//! `on_devices.rs`.

#[path = "../tables/fake/mod.rs"]
#[expect(dead_code, unused_imports, reason = "the table tests use the rest")]
mod fake;

use std::env;
use std::process::Command;

use rdma::*;
use tempfile::tempfile;

use crate::fake::{Pose, connected, fake, setup, take_all};

const SCATTER: &str = "MLX5_SCATTER_TO_CQE";

#[test]
fn an_empty_read_names_an_empty_segment_on_iwarp_alone() -> Result<()> {
    for (pose, expected) in [(Pose::iwarp(), &[(0, 0, 0)][..]), (Pose::roce_v2(), &[])] {
        let (domain, queue) = setup(pose);
        let mut pair = connected(QueuePairBuilder::new().build(&domain, &queue)?)?;
        pair.post(Request::read(Memory::default(), RemoteRegion::new(4096, 64, 7)))?;
        let segments = fake(|it| it.held[0].segments.clone());
        let segments: Vec<_> = segments.iter().map(|it| (it.addr, it.length, it.lkey)).collect();
        assert_eq!(segments, expected);
    }
    Ok(())
}

/// mlx5 copies a small message to a segment's address as if that were the host's, and so does the
/// table. A dmabuf's address is whatever the program says.
#[test]
fn a_dmabuf_is_no_way_into_host_memory_on_mlx5() -> Result<(), Box<dyn std::error::Error>> {
    let (domain, mut queue) = setup(Pose::roce_v2());
    let mut pair = connected(QueuePairBuilder::new().build(&domain, &queue)?)?;
    let mut shared = SharedReceiveQueue::<Rc>::builder(1).build(&domain, &queue)?;
    let victim = domain.region().opaque().allocate(8)?;
    let dmabuf = domain.region().dmabuf(tempfile()?, 0, 8, victim.remote().address())?;
    let posted =
        [pair.post_receive(dmabuf.slice(..)?, 0), shared.post_receive(dmabuf.slice(..)?, 0)];
    if env::var_os(SCATTER).is_some_and(|value| value == "0") {
        assert!(posted.iter().all(Result::is_ok));
        return Ok(());
    }
    fake(|it| it.finish_all());
    assert_eq!(victim.atomic(0)?.load(std::sync::atomic::Ordering::Relaxed), 0);
    assert!(take_all(&mut queue).is_empty());
    for refused in posted.map(Result::unwrap_err) {
        assert!(refused.to_string().contains(SCATTER), "{refused}");
        assert_eq!(refused.into_memory().len(), 8);
    }
    pair.post(Request::read(dmabuf.slice(..)?, victim.remote()))?;

    let mut again = Command::new(env::current_exe()?);
    let output = again.arg("a_dmabuf_is_no_way_into_host_memory").env(SCATTER, "0").output()?;
    assert!(String::from_utf8(output.stdout)?.contains("ok. 1 passed"));
    Ok(())
}

#[test]
fn other_adapters_receive_into_a_dmabuf() -> Result<(), Box<dyn std::error::Error>> {
    let (domain, queue) = setup(Pose::roce_v2().driven_by("irdma"));
    let mut pair = domain.queue_pair(&queue)?;
    pair.post_receive(domain.region().dmabuf(tempfile()?, 0, 8, 0x10_0000)?.slice(..)?, 0)?;
    assert!(fake(|it| it.holds(0x10_0000)));
    Ok(())
}
