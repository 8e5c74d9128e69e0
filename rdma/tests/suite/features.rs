//! `supports` agrees with what happens when a feature is used.

use std::net::Ipv4Addr;

use rdma::*;
use rdma_testkit::Test;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use crate::support::*;

pub fn tests() -> Vec<Test> {
    let test = |&feature: &Feature| {
        Test::new(format!("features::{feature:?}"), move |fixture| agrees(fixture, feature))
    };
    Feature::ALL.iter().map(test).collect()
}

fn agrees(fixture: &Fixture, feature: Feature) -> Outcome {
    let (a, b) = ends(fixture)?;
    let Err(error) = try_out(fixture, feature, a, b) else {
        assert!(fixture.context().supports(feature), "it works, but is denied");
        return Ok(());
    };
    let error = error.downcast::<Error>()?;
    if fixture.context().supports(feature) {
        // A real adapter takes only a real dmabuf, and says so in its own way.
        assert!(feature == Feature::Dmabuf && !is_embedded(fixture.context()), "{error}");
        assert_ne!(error.kind(), ErrorKind::Unsupported(feature));
    } else {
        // Multicast is out of reach where datagrams are.
        let lacking = match error.kind() {
            ErrorKind::Unsupported(lacking @ Feature::UnreliableDatagram)
                if feature == Feature::Multicast =>
            {
                lacking
            }
            _ => feature,
        };
        assert_fails(
            Err::<(), _>(*error),
            ErrorKind::Unsupported(lacking),
            &[&lacking.to_string()],
        );
    }
    Ok(())
}

fn try_out(fixture: &Fixture, feature: Feature, mut a: End, mut b: End) -> Outcome {
    let (context, domain, queue) =
        (fixture.context(), a.domain.clone(), CompletionQueue::builder(8));
    let table = b.domain.region().remote_read().allocate(8)?;
    match feature {
        Feature::DirectConnect => drop(a.step(QueuePair::reset)?),
        Feature::ConnectionManager => drop(listen(fixture)?),
        Feature::UnreliableConnection => drop(End::<Uc, _>::new(fixture, &builder())?),
        Feature::UnreliableDatagram => drop(End::<Ud, _>::new(fixture, &builder())?),
        Feature::Multicast => {
            let group = Gid::from(Ipv4Addr::new(239, 255, 0, 1).to_ipv6_mapped().octets());
            datagram_end(fixture, &builder())?.pair.join_multicast(group, 0)?;
        }
        Feature::SharedReceiveQueue => {
            drop(SharedReceiveQueue::<Rc>::builder(1).build(&domain, &a.queue)?)
        }
        Feature::Atomics => drop(domain.region().remote_atomic().allocate(8)?),
        Feature::ImmediateData => {
            b.expect(8)?;
            a.run(Request::send(b"x").immediate(1))?.result()?;
        }
        Feature::ReadIntoAnyMemory => {
            a.run(Request::read(domain.buffer(8)?, table.remote()))?.result()?
        }
        Feature::FencedRead => {
            let target = domain.region().read_target().allocate(8)?.slice(..)?;
            a.run(Request::read(target, table.remote()).fenced())?.result()?;
        }
        Feature::MemoryWindows => drop(domain.memory_window()?),
        Feature::OnDemandPaging => drop(domain.region().on_demand().allocate(8)?),
        Feature::Dmabuf => {
            let file = memfd_create("test", MemfdFlags::CLOEXEC)?;
            ftruncate(&file, 8)?;
            domain.region().dmabuf(file, 0, 8, 0)?;
        }
        Feature::Timestamps => drop(queue.timestamps(true).build(context)?),
        Feature::ExtendedPost => {
            drop(End::<Rc, _>::new(fixture, &builder().interface(Interface::Extended))?)
        }
        Feature::ExtendedPoll => drop(queue.interface(Interface::Extended).build(context)?),
        Feature::ThreadDomains => drop(domain.thread_domain::<Rc>(&queue)?),
        _ => panic!("nothing tries out {feature}"),
    }
    Ok(())
}
