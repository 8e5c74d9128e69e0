//! What tonic's server asks of a stream.

use ::tonic::transport::server::{Connected, TcpConnectInfo};

use super::AsyncStream;

/// Needs the feature `tonic`. The addresses come in TCP's type, because that is the only one in which
/// `Request::remote_addr` and `Request::local_addr` look.
impl Connected for AsyncStream {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        let connection = self.connection();
        TcpConnectInfo { local_addr: connection.local_addr(), remote_addr: connection.peer_addr() }
    }
}
