//! The transport's source, built as if it were another crate's: it can use only the public API.
//! Its unit tests come along.

use rdma::*;

#[path = "../src/transport/mod.rs"]
pub mod transport;

#[test]
fn its_handles_can_move_to_another_thread() {
    use transport::*;
    fn send<T: Send>() {}
    send::<(Connection, Endpoint, Incoming, Listener, Message, Offer, Stream, Stripe, Exported)>();
}
