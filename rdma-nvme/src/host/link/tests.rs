//! A link against a target that the test plays by hand.

use std::thread;
use std::time::Duration;

use rdma::{Context, OpaqueRegion, RemoteRegion};

use super::*;
use crate::Status;
use crate::host::Host;
use crate::wire::nvm;

const PATIENCE: Duration = Duration::from_secs(60);

struct Rig {
    link: Link,
    memory: OpaqueRegion,
    pair: QueuePair,
    completions: CompletionQueue,
}

impl Rig {
    fn new() -> Self {
        let context = Context::open("soft").unwrap();
        let mut listener = cm::Listener::bind(&context, "127.0.0.1:0").unwrap();
        let (address, domain) = (listener.local_addr(), Domain::new(&Host::new(&context)).unwrap());
        let target = thread::spawn(move || {
            let domain = context.protection_domain().unwrap();
            let completions = context.completion_queue(256).unwrap();
            let mut pair = domain.queue_pair(&completions).unwrap();
            for _ in 0..2 {
                pair.post_receive(domain.buffer(64).unwrap(), 0).unwrap();
            }
            (listener.next(PATIENCE).unwrap().accept(pair, b"", PATIENCE).unwrap().0, completions)
        });
        let request = QueueRequest { queue: 1, size: 4, controller: 1 };
        let patience = Patience { deadline: PATIENCE.into(), interrupt: &Bell::new().unwrap() };
        let link = Link::dial(&domain, &[address], (request, 0), patience).unwrap();
        let (pair, completions) = target.join().unwrap();
        Self { link, memory: domain.region().allocate(2048).unwrap(), pair, completions }
    }

    /// Sends a command for 512 bytes, and gives what the target learns.
    fn command(&mut self, slot: usize, opcode: u8) -> (u16, RemoteRegion) {
        let (capsule, slice) =
            (self.link.reserve().unwrap(), self.memory.slice(512..1024).unwrap());
        self.link.stage((slot, capsule), Command::new(opcode), Some(&slice)).unwrap();
        self.link.submit().unwrap();
        let capsule = self.completions.wait(PATIENCE).unwrap().into_buffer().unwrap();
        let Ok(Sgl::Keyed { remote, invalidate: true }) = Command::parse(&capsule).unwrap().0.sgl()
        else {
            panic!("the command has no window");
        };
        (Command::id_in(&capsule).unwrap(), remote)
    }

    fn respond(&mut self, id: u16, invalidate: Option<u32>) -> Result<usize> {
        let bytes =
            Response { result: 0, head: 0, queue: 1, id, status: Status::SUCCESS }.to_bytes();
        let sent = match invalidate {
            Some(key) => self.pair.post(Request::send(&bytes).invalidating(key)),
            None => self.pair.post(Request::send(&bytes)),
        };
        self.completions.wait_for(sent?, PATIENCE)?.result()?;
        let patience = Patience { deadline: PATIENCE.into(), interrupt: &Bell::new()? };
        loop {
            if let Some((slot, _)) = self.link.poll()? {
                return Ok(slot);
            }
            patience.check("the response")?;
            self.link.sleep(patience.interrupt.as_fd(), patience.deadline)?;
        }
    }

    fn can_write(&mut self, to: RemoteRegion) -> bool {
        let written = self.pair.post(Request::write(b"x", to)).unwrap();
        self.completions.wait_for(written, PATIENCE).unwrap().is_ok()
    }
}

#[test]
fn memory_closes_with_the_response_whether_or_not_the_target_invalidates() {
    for invalidates in [true, false] {
        let mut rig = Rig::new();
        let (id, remote) = rig.command(1, nvm::READ);
        assert!(rig.can_write(remote));
        assert_eq!(rig.respond(id, invalidates.then_some(remote.key())).unwrap(), 1);
        assert!(!rig.can_write(remote));
    }
}

#[test]
fn a_window_is_no_wider_than_its_command() {
    let mut rig = Rig::new();
    let (_, remote) = rig.command(0, nvm::READ);
    assert!(!rig.can_write(RemoteRegion::new(remote.address() + 512, 1, remote.key())));

    let mut rig = Rig::new();
    let (_, remote) = rig.command(0, nvm::WRITE);
    assert!(!rig.can_write(remote));
}

#[test]
fn a_wrong_identifier_or_key_breaks_the_link() {
    for wrong in [1, 1 << 10, 1023] {
        let mut rig = Rig::new();
        let (id, _) = rig.command(0, nvm::READ);
        assert!(matches!(rig.respond(id ^ wrong, None), Err(Error::Protocol(_))));
    }
    let mut rig = Rig::new();
    let ((id, _), (_, other)) = (rig.command(0, nvm::READ), rig.command(1, nvm::READ));
    assert!(matches!(rig.respond(id, Some(other.key())), Err(Error::Protocol(_))));
}
