//! HTTP/2 by hyper, unmodified, with an RDMA stream where the TCP socket would be.
//!
//! ```text
//! http2 serve 127.0.0.1:7471
//! http2 get 127.0.0.1:7471 /PATH...
//! ```

use std::convert::Infallible;

use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Full, Limited};
use hyper::{Request, Response, client, server, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rdma::Context;
use rdma::transport::{AsyncListener, AsyncStream};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, address] if role == "serve" => {
            serve(AsyncListener::bind(&Context::open_for_or_soft(address)?, address)?).await
        }
        [role, address, paths @ ..] if role == "get" => {
            get(AsyncStream::connect(&Context::open_for_or_soft(address)?, address).await?, paths)
                .await
        }
        _ => Err("usage: http2 serve HOST:PORT | get HOST:PORT /PATH...".into()),
    }
}

async fn serve(mut listener: AsyncListener) -> Outcome {
    println!("listening on {}", listener.local_addr());
    let greet = service_fn(async |request: Request<_>| {
        let text = format!("{} over {:?} over RDMA", request.uri().path(), request.version());
        Ok::<_, Infallible>(Response::new(Full::new(Bytes::from(text))))
    });
    loop {
        let stream = TokioIo::new(AsyncStream::from(listener.accept().await?));
        let http = server::conn::http2::Builder::new(TokioExecutor::new());
        tokio::spawn(http.serve_connection(stream, greet));
    }
}

async fn get(stream: AsyncStream, paths: &[String]) -> Outcome {
    let (mut sender, connection) =
        client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    // All are asked for before the first is awaited.
    let mut responses = Vec::new();
    for path in paths {
        let request = Request::get(format!("http://rdma{path}")).body(Empty::<Bytes>::new())?;
        responses.push(sender.send_request(request));
    }
    for response in responses {
        let (head, body) = response.await?.into_parts();
        let body = Limited::new(body, 1 << 20).collect().await?.to_bytes();
        println!("{} {:?}", head.status, String::from_utf8_lossy(&body));
    }
    Ok(())
}
