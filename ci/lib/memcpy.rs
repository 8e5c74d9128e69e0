//! Prints how many MiB a second `memcpy` moves between two page-aligned buffers of 64 KiB.

use std::hint::black_box;
use std::time::Instant;

const LEN: usize = 64 << 10;
const COPIES: usize = 500_000;

#[repr(align(4096))]
struct Buffer([u8; LEN]);

fn main() {
    let (source, mut destination) = (Box::new(Buffer([1; LEN])), Box::new(Buffer([2; LEN])));
    let start = Instant::now();
    for _ in 0..COPIES {
        black_box(&mut destination.0[..]).copy_from_slice(black_box(&source.0[..]));
    }
    println!("{}", (COPIES * LEN) as f64 / f64::from(1 << 20) / start.elapsed().as_secs_f64());
}
