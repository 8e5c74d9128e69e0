//! Running one test under `rdma-run`.

use std::net::SocketAddr;
use std::process::Command;
use std::{env, thread};

use rdma::transport::{Connection, Listener};
use rdma::*;
pub use rdma_testkit::{Outcome, PATIENCE};

pub const RC_MODELS: [&str; 4] = ["mlx5-ib", "mlx5-roce", "bnxt", "irdma"];
/// Set where a test is already under `rdma-run`.
pub const IS_RERUN: &str = "IS_RERUN";

pub fn rdma_run(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rdma-run"));
    command.args(arguments.split_whitespace());
    command
}

/// Runs a shell script. Gives `rdma-run`'s status and what it reported.
pub fn ending(arguments: &str, script: &str) -> (Option<i32>, String) {
    let output = rdma_run(arguments).args(["sh", "-c", script]).output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&output.stderr).into())
}

/// The same for the calling test, which is run again, and in which `body` must then succeed.
pub fn rerun(arguments: &str, body: fn() -> Outcome) -> (Option<i32>, String) {
    if env::var_os(IS_RERUN).is_some() {
        body().unwrap();
        println!("the body has run");
        std::process::exit(0);
    }
    let mut command = rdma_run(&format!("{arguments} --"));
    command.env(IS_RERUN, "1").arg(env::current_exe().unwrap()).args(["--exact", "--nocapture"]);
    let output = command.arg(thread::current().name().unwrap()).output().unwrap();
    let report = String::from_utf8_lossy(&output.stderr).into_owned();
    let has_run = String::from_utf8_lossy(&output.stdout).contains("the body has run");
    assert!(has_run, "on {arguments}: {}\n{report}", output.status);
    (output.status.code(), report)
}

/// The same, under `rdma-run --model ARGUMENTS`.
pub fn observe(arguments: &str, body: fn() -> Outcome) -> (Option<i32>, String) {
    rerun(&format!("--model {arguments}"), body)
}

/// The same, for a test in which the model must find no fault.
pub fn on(arguments: &str, body: fn() -> Outcome) {
    let (status, report) = observe(arguments, body);
    assert_eq!(status, Some(0), "on {arguments}:\n{report}");
}

/// A queue pair with a domain and a completion queue of its own.
pub struct End {
    pub pair: QueuePair,
    pub queue: CompletionQueue,
    pub domain: ProtectionDomain,
}

pub fn device(index: usize) -> Result<Context> {
    let mut devices = Device::list()?;
    devices.sort_by(|a, b| a.name().cmp(b.name()));
    devices[index].open()
}

/// Connects the two devices by swapping addresses as bytes.
pub fn ends(first: usize, second: usize) -> Result<[End; 2]> {
    let half = |index| -> Result<_> {
        let context = device(index)?;
        let (domain, queue) = (context.protection_domain()?, context.completion_queue(512)?);
        Ok((domain.queue_pair(&queue)?, queue, domain))
    };
    let (a, b) = (half(first)?, half(second)?);
    let [to_a, to_b] = [&a, &b].map(|it| Address::from_bytes(&it.0.address().to_bytes()));
    let a = End { pair: a.0.connect(&to_b?)?, queue: a.1, domain: a.2 };
    Ok([a, End { pair: b.0.connect(&to_a?)?, queue: b.1, domain: b.2 }])
}

pub fn assert_talk([a, b]: &mut [End; 2]) -> Outcome {
    b.pair.post_receive(b.domain.buffer(8)?, 0)?;
    a.pair.post(Request::send(b"hello"))?;
    a.queue.wait(PATIENCE)?.result()?;
    assert_eq!(&*b.queue.wait(PATIENCE)?.into_buffer()?, b"hello");
    Ok(())
}

/// One message each way, from a device to a listener.
pub fn converse(client: &Context, listener: &mut Listener, to: SocketAddr) -> Outcome {
    thread::scope(|threads| {
        let server = threads.spawn(|| -> Result<()> {
            let mut connection = listener.accept(PATIENCE)?;
            let question = connection.receive(PATIENCE)?.unwrap().to_vec();
            connection.send(&question.repeat(2), PATIENCE)?;
            connection.close(PATIENCE)
        });
        let mut connection = Connection::connect(client, to, PATIENCE)?;
        connection.send(&vec![7; 100_000], PATIENCE)?;
        assert_eq!(*connection.receive(PATIENCE)?.unwrap(), [7; 200_000]);
        connection.close(PATIENCE)?;
        Ok(server.join().unwrap()?)
    })
}
