//! The kinds of [`Request`](crate::Request). They decide at compile time which transports
//! [carry](crate::Carries) one.

macro_rules! kinds {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub enum $name {}
    )*};
}

kinds! {
    /// A SEND on a connection.
    Send,
    /// A SEND that invalidates one of the peer's keys.
    SendInvalidate,
    /// A SEND to an address handle.
    Datagram,
    /// An RDMA WRITE.
    Write,
    /// An RDMA READ.
    Read,
    /// A fetch-and-add or a compare-and-swap.
    Atomic,
    /// A local invalidate.
    Invalidate,
}
