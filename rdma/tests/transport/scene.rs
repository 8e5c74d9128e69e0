//! Tests in which one function plays both ends, on two threads or on two hosts.

use std::convert::Infallible;
use std::fmt::Debug;
use std::net::SocketAddr;
use std::thread;

use rdma::transport::{Connection, Endpoint, Listener, Message, Settings};
use rdma::{Context, Deadline, Error, ErrorKind};
use rdma_testkit::{Fixture, Outcome, PATIENCE, Test};

pub type Scene = (&'static str, fn(&mut End) -> Outcome);

macro_rules! scenes {
    ($($(#[$only:meta])? $name:ident),* $(,)?) => {
        pub const SCENES: &[crate::scene::Scene] =
            &[$($(#[$only])? (concat!(module_path!(), "::", stringify!($name)), $name)),*];
    };
}

/// One end of a scene.
pub struct End {
    pub context: Context,
    pub serves: bool,
    /// For the two ends to keep in step, beside the connections under test.
    aside: Connection,
}

impl End {
    pub fn swap(&mut self, mine: impl AsRef<[u8]>) -> Outcome<Message> {
        self.aside.send(mine.as_ref(), PATIENCE)?;
        Ok(self.aside.receive(PATIENCE)?.ok_or("the other end has left the scene")?)
    }

    pub fn barrier(&mut self) -> Outcome {
        self.swap([]).map(drop)
    }

    /// Where the server may listen.
    pub fn any_port(&self) -> Outcome<SocketAddr> {
        Ok((self.aside.local_addr().ok_or("no address")?.ip(), 0).into())
    }

    /// The server's half of [`find`](Self::find).
    pub fn announce(&mut self, address: SocketAddr) -> Outcome {
        self.swap(address.port().to_le_bytes()).map(drop)
    }

    pub fn find(&mut self) -> Outcome<SocketAddr> {
        let port = u16::from_le_bytes(self.swap([])?[..].try_into()?);
        Ok((self.aside.peer_addr().ok_or("no address")?.ip(), port).into())
    }

    pub fn listen(&mut self, settings: &Settings) -> Outcome<Listener> {
        let listener = settings.listen(&self.context, self.any_port()?)?;
        self.announce(listener.local_addr())?;
        Ok(listener)
    }

    pub fn endpoint(&mut self, settings: &Settings, capacity: usize) -> Outcome<Endpoint> {
        let mut endpoint = settings.endpoint(&self.context, capacity)?;
        self.announce(endpoint.listen(self.any_port()?)?)?;
        Ok(endpoint)
    }

    pub fn meet(&mut self) -> Outcome<Connection> {
        self.meet_with(&Settings::new())
    }

    pub fn meet_with(&mut self, settings: &Settings) -> Outcome<Connection> {
        if self.serves {
            return Ok(self.listen(settings)?.accept(PATIENCE)?);
        }
        let address = self.find()?;
        Ok(settings.connect(&self.context, address, PATIENCE)?)
    }
}

pub fn remote_server() -> Option<String> {
    std::env::var("RDMA_TRANSPORT_SERVER").ok()
}

pub fn test((path, play): Scene) -> Test {
    Test::new(path.trim_start_matches("transport::"), move |fixture: &Fixture| {
        let context = fixture.context().clone();
        let mut aside = match remote_server() {
            Some(address) => Connection::connect(&context, address, PATIENCE)?,
            None => {
                let mut listener = Listener::bind(&context, (fixture.address()?, 0))?;
                let address = listener.local_addr();
                thread::spawn(move || attend(listener.accept(PATIENCE).unwrap()));
                Connection::connect(&context, address, PATIENCE)?
            }
        };
        aside.send(path, PATIENCE)?;
        let mut end = End { context, serves: false, aside };
        play(&mut end)?;
        match &end.swap("done")?[..] {
            b"passed" => Ok(()),
            other => Err(format!("the server: {}", String::from_utf8_lossy(other)).into()),
        }
    })
}

fn attend(mut aside: Connection) {
    let path = next(&mut aside).unwrap();
    let (_, play) =
        crate::scenes().into_iter().find(|(name, _)| name.as_bytes() == &*path).unwrap();
    let mut end = End { context: aside.domain().context().clone(), serves: true, aside };
    let verdict = play(&mut end).map_or_else(|error| error.to_string(), |()| "passed".into());
    if verdict != "passed" {
        eprintln!("the server of {}: {verdict}", String::from_utf8_lossy(&path));
    }
    let _client_may_have_failed = end.swap(verdict);
}

pub fn serve(address: &str) -> Outcome<Infallible> {
    let mut listener = Listener::bind(Fixture::open()?.context(), address)?;
    println!("listening on {}", listener.local_addr());
    loop {
        let aside = listener.accept(Deadline::NEVER)?;
        thread::spawn(move || attend(aside));
    }
}

pub fn next(connection: &mut Connection) -> Outcome<Message> {
    Ok(connection.receive(PATIENCE)?.ok_or("the messages ended too early")?)
}

/// Bytes that differ with `seed` and with their place.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    // Repeated, since this runs unoptimized. The period divides no buffer's length.
    let mut period = vec![0; len.min(251)];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

/// Message `number` of a seeded series, which has all the ways of travelling in it.
pub fn mixed(seed: u64, number: u64) -> Vec<u8> {
    let seed = seed << 32 | number;
    let mut random = fastrand::Rng::with_seed(seed);
    let most = [60, 60, 60, 60, 600, 600, 9000, 40_000][random.usize(..8)];
    pattern(seed, random.usize(..most))
}

#[track_caller]
pub fn fails<T: Debug>(outcome: Result<T, impl Into<Error>>, kind: ErrorKind, words: &str) {
    let error: Error = outcome.map_err(Into::into).expect_err("it should have failed");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
