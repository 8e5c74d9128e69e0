use std::io::{self, BufRead, Read, Write};
use std::time::Duration;

use rdma::transport::Stream;
use rdma_testkit::{Outcome, PATIENCE};

use crate::scene::{End, pattern};

scenes![a_half_closed_stream_still_reads, lines_and_time_outs_work_as_on_tcp];

fn a_half_closed_stream_still_reads(end: &mut End) -> Outcome {
    let (mut stream, bytes, mut read) =
        (Stream::from(end.meet()?), pattern(4, 700_001), Vec::new());
    if end.serves {
        stream.read_to_end(&mut read)?;
        io::copy(&mut &read[..], &mut stream)?;
    } else {
        let (mut random, mut rest) = (fastrand::Rng::with_seed(4), &bytes[..]);
        while !rest.is_empty() {
            let len = random.usize(..100_000) >> random.usize(..12);
            rest = &rest[stream.write(&rest[..len.min(rest.len())])?..];
        }
        stream.shutdown()?;
        assert_eq!(stream.write(b"x").unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        stream.read_to_end(&mut read)?;
    }
    assert!(read == bytes);
    Ok(stream.close(PATIENCE)?)
}

fn lines_and_time_outs_work_as_on_tcp(end: &mut End) -> Outcome {
    let mut stream = Stream::from(end.meet()?);
    if end.serves {
        end.barrier()?;
        write!(stream, "one\nt")?;
        writeln!(stream, "wo")?;
        // With no flush.
        return end.barrier();
    }
    stream.set_read_timeout(Some(Duration::from_millis(10)));
    assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::TimedOut);
    stream.set_read_timeout(Some(PATIENCE));
    end.barrier()?;
    assert_eq!((&mut stream).lines().take(2).collect::<Result<Vec<_>, _>>()?, ["one", "two"]);
    end.barrier()?;
    assert_eq!(stream.read(&mut [0])?, 0);
    Ok(())
}
