//! An echo server with a task for each client, and its client.
//!
//! ```text
//! tokio_echo listen 127.0.0.1:7471
//! tokio_echo connect 127.0.0.1:7471 MESSAGE
//! ```

use std::time::Duration;

use rdma::{
    AsyncCompletionQueue, Context, Init, Operation, ProtectionDomain, QueuePair, Rc, Request,
    Result, Ticket, cm,
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let domain = Context::open_default_or_soft()?.protection_domain()?;
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address] if role == "listen" => {
            let mut listener = cm::Listener::bind(domain.context(), address)?;
            println!("listening on {}", listener.local_addr());
            loop {
                let (domain, request) = (domain.clone(), listener.next_async().await?);
                tokio::spawn(async {
                    serve(domain, request).await.inspect_err(|error| eprintln!("{error}"))
                });
            }
        }
        [role, address, message] if role == "connect" => {
            Ok(tokio::time::timeout(Duration::from_secs(10), call(domain, address, message))
                .await??)
        }
        _ => Err("usage: tokio_echo listen HOST:PORT | connect HOST:PORT MESSAGE".into()),
    }
}

/// A queue pair with one receive posted.
fn prepare(
    domain: &ProtectionDomain,
) -> Result<(QueuePair<Rc, Init>, Ticket, AsyncCompletionQueue)> {
    let completions = domain.context().completion_queue(256)?;
    let mut pair = domain.queue_pair(&completions)?;
    let receive = pair.post_receive(domain.buffer(4096)?, 0)?;
    Ok((pair, receive, AsyncCompletionQueue::new(completions)?))
}

async fn serve(domain: ProtectionDomain, request: cm::Incoming) -> Result<()> {
    let (pair, _, completions) = prepare(&domain)?;
    let (mut pair, mut connection) = request.accept_async(pair, b"").await?;
    loop {
        // The branch that loses is cancelled, which loses nothing.
        let done = tokio::select! {
            closed = connection.wait_closed_async() => return closed,
            done = completions.wait() => done?,
        };
        match done.operation() {
            Operation::Receive => pair.post(Request::send(done.into_buffer()?))?,
            _ => pair.post_receive(done.into_buffer()?, 0)?,
        };
    }
}

async fn call(domain: ProtectionDomain, address: &str, message: &str) -> Result<()> {
    let (pair, reply, completions) = prepare(&domain)?;
    let (mut pair, _connection) = cm::Connector::new().connect_async(pair, address).await?;
    pair.post(Request::send(domain.buffer_from(message.as_bytes())?))?;
    let reply = completions.wait_for(reply).await?.into_buffer()?;
    println!("echoed {:?}", String::from_utf8_lossy(&reply));
    Ok(())
}
