//! One ZeroMQ connection over TCP.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context as _, ensure};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _},
    net::TcpStream,
    time::{sleep, timeout},
};
use usher_kv_events::zmtp::{self, Message};

const HANDSHAKE: Duration = Duration::from_secs(10);
/// An idle engine publishes nothing, so only the kernel can tell that it has vanished.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(10)).with_interval(Duration::from_secs(5)).with_retries(3);
const READ_BYTES: usize = 32 << 10;

#[derive(Debug)]
pub struct Socket {
    stream: TcpStream,
    buffer: Vec<u8>,
    /// How much of the buffer has been returned.
    taken: usize,
    /// After a read that took all there was, wait this long before the next, so that it brings several messages.
    pub pause: Duration,
    is_drained: bool,
}

impl Socket {
    pub async fn connect(address: SocketAddr, socket_type: &str) -> anyhow::Result<Self> {
        let stream = timeout(HANDSHAKE, TcpStream::connect(address)).await.context("cannot connect")??;
        Self::open(stream, socket_type).await
    }

    pub async fn open(mut stream: TcpStream, socket_type: &str) -> anyhow::Result<Self> {
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        let opening = zmtp::opening(socket_type);
        let mut greeting = [0; zmtp::GREETING_BYTES];
        let handshake = async {
            stream.write_all(&opening[..greeting.len()]).await?;
            stream.read_exact(&mut greeting).await?;
            zmtp::check_greeting(&greeting)?;
            stream.write_all(&opening[greeting.len()..]).await?;
            let mut socket = Self { stream, buffer: Vec::new(), taken: 0, pause: Duration::ZERO, is_drained: false };
            // libzmq drops a peer whose first message comes before its own word that it is ready.
            socket.receive().await?;
            Ok(socket)
        };
        timeout(HANDSHAKE, handshake).await.context("the port does not answer")?
    }

    pub async fn send(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        Ok(self.stream.write_all(bytes).await?)
    }

    /// Nothing is lost if this is cancelled.
    pub async fn receive(&mut self) -> anyhow::Result<Message<'_>> {
        while zmtp::parse(&self.buffer[self.taken..])?.is_none() {
            self.buffer.drain(..std::mem::take(&mut self.taken));
            if self.is_drained && self.buffer.is_empty() && !self.pause.is_zero() {
                sleep(self.pause).await;
            }
            if self.buffer.is_empty() {
                self.buffer.shrink_to(READ_BYTES);
            }
            self.buffer.reserve(READ_BYTES);
            ensure!(self.stream.read_buf(&mut self.buffer).await? > 0, "the connection was closed");
            self.is_drained = self.buffer.len() < self.buffer.capacity();
        }
        let message = zmtp::parse(&self.buffer[self.taken..])?.context("a message has vanished")?;
        self.taken += message.bytes;
        Ok(message)
    }
}
