//! The cases that need a working device. They run as a part of the device suite.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use rdma::*;

use crate::support::*;

tests! {
    an_empty_read_leaves_earlier_buffers_alone,
    a_panicking_owner_does_not_cut_a_teardown_short needs MemoryWindows,
    a_region_outlasts_the_rebinding_of_its_window needs MemoryWindows,
}

/// siw gives a READ with no segment the one that an earlier request left in its slot.
fn an_empty_read_leaves_earlier_buffers_alone(fixture: &Fixture) -> Outcome {
    let (mut a, b) = ends_with(fixture, &builder().send_depth(2))?;
    let sink = b.domain.region().remote_write().allocate(64)?;
    let source = b.domain.region().remote_read().adopt(pattern(64, 1))?;
    let nowhere = a.domain.region().read_target().allocate(8)?;
    let mut private = a.domain.buffer(64)?;
    for target in [Memory::default(), nowhere.slice(..0)?.into()] {
        for _ in 0..4 {
            private = a.run(Request::write(private, sink.remote()))?.into_buffer()?;
        }
        a.run(Request::read(target, source.remote()))?.result()?;
        assert_eq!(*private, [0; 64]);
    }
    Ok(())
}

struct PanicsWhenDropped {
    _memory: OpaqueRegion,
}

impl Drop for PanicsWhenDropped {
    fn drop(&mut self) {
        resume_unwind(Box::new("the owner's destructor"));
    }
}

/// Unwinding from there would hand the receives back while the queue pair still fills them.
fn a_panicking_owner_does_not_cut_a_teardown_short(fixture: &Fixture) -> Outcome {
    let (mut a, mut b) = ends(fixture)?;
    let memory = b.domain.region().opaque().allocate(64)?;
    let (start, owner) = (memory.as_ptr().unwrap(), PanicsWhenDropped { _memory: memory });
    // SAFETY: the owner keeps the bytes mapped, and makes no reference to them.
    let region = unsafe { b.domain.region().windows().foreign(start, 64, owner) }?;
    let window = b.domain.memory_window()?;
    let (_, bound) = b.pair.bind(&window, &region.slice(..)?, Access::WRITE, 0)?;
    b.queue.wait_for(bound, PATIENCE)?.result()?;
    let receive = b.expect(8)?;
    drop(region);

    let teardown = catch_unwind(AssertUnwindSafe(|| drop(b.pair)));
    let mut buffer = b.queue.wait_for(receive, PATIENCE)?.into_memory().pop_buffer().unwrap();
    buffer.set_view(..)?;
    a.pair.post(Request::send(b"too late"))?;
    let delivered = a.queue.wait(A_MOMENT).is_ok_and(|sent| sent.is_ok());
    assert_eq!((&*buffer, delivered), (&[0; 8][..], false));
    assert!(teardown.is_ok() && window.as_raw().is_null());
    Ok(())
}

/// Until then the window may be bound to it, and a deregistration would fail and leak it.
fn a_region_outlasts_the_rebinding_of_its_window(fixture: &Fixture) -> Outcome {
    let (_a, mut b) = ends(fixture)?;
    let (builder, window) = (b.domain.region().windows(), b.domain.memory_window()?);
    let (first, second) = (builder.allocate(64)?, builder.allocate(64)?);
    let (remote, bound) = b.pair.bind(&window, &first.slice(..)?, Access::WRITE, 0)?;
    b.queue.wait_for(bound, PATIENCE)?.result()?;

    b.pair.post(Request::invalidate(remote.key()))?;
    let (_, rebound) = b.pair.bind(&window, &second.slice(..)?, Access::WRITE, 0)?;
    let refused = first.revoke().unwrap_err();
    assert_eq!(refused.error().kind(), ErrorKind::InUse);
    b.queue.wait_for(rebound, PATIENCE)?.result()?;
    assert_eq!(*refused.into_inner().revoke()?, [0; 64]);
    Ok(())
}
