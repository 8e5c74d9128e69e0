//! An echo server whose clients all share one pool of receives, one completion queue and one
//! thread. `cm_echo connect` is its client.
//!
//! ```text
//! srq_server listen 127.0.0.1:7471
//! ```

use std::collections::HashMap;
use std::time::Duration;

use rdma::{Context, Operation, QueuePairBuilder, Rc, Request, SharedReceiveQueue, cm};

const RECEIVES: u32 = 256;
const SENDS_PER_CLIENT: u32 = 16;
const MOST_CLIENTS: u32 = 200;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, _, address] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: srq_server listen HOST:PORT".into());
    };
    let context = Context::open_default_or_soft()?;
    let domain = context.protection_domain()?;
    let mut completions = context.completion_queue(RECEIVES + MOST_CLIENTS * SENDS_PER_CLIENT)?;
    let mut shared = SharedReceiveQueue::<Rc>::builder(RECEIVES).build(&domain, &completions)?;
    let pool = domain.region().pool(RECEIVES as usize, 4096, 64)?;
    let mut listener = cm::Listener::bind(&context, address)?;
    println!("listening on {}", listener.local_addr());

    let (mut clients, mut next_label) = (HashMap::new(), 0);
    loop {
        // However a buffer's journey ended, dropping it brought it back to the pool.
        while let Some(buffer) = pool.take() {
            shared.post_receive(buffer, 0)?;
        }
        if let Some(request) = listener.try_next()? {
            next_label += 1;
            let builder = QueuePairBuilder::new().send_depth(SENDS_PER_CLIENT).label(next_label);
            let accepted = builder
                .build_on_shared(&shared, &completions)
                .and_then(|pair| request.accept(pair.init()?, b"", Duration::from_secs(1)));
            match accepted {
                Ok(client) => drop(clients.insert(next_label, client)),
                Err(error) => eprintln!("{error}"),
            }
        }
        match completions.wait(Duration::from_millis(10)) {
            Ok(done) if done.is_ok() && done.operation() == Operation::Receive => {
                // A receive's label says whose message it is.
                let label = done.label();
                let echo = clients
                    .get_mut(&label)
                    .map(|(pair, _)| pair.post(Request::send(done.into_memory())));
                if let Some(Err(error)) = echo {
                    eprintln!("dropping client {label}: {error}");
                    clients.remove(&label);
                }
            }
            Ok(_) => {}
            Err(error) if error.kind() == rdma::ErrorKind::TimedOut => {
                clients.retain(|_, (_, connection)| {
                    connection.is_closed().is_ok_and(|closed| !closed)
                });
            }
            Err(error) => return Err(error.into()),
        }
    }
}
