//! The encrypted link: mutual TLS with one key per run, then length-delimited postcard frames.
//!
//! Both ends present the same self-signed certificate and trust nothing else, so having the key
//! is the whole of authentication.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Arc;

use futures_util::{FutureExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::TcpStream;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use crate::{Address, Hello, VERSION};

/// Above the largest task or environment that Linux would start.
pub const MAX_FRAME: usize = 8 << 20;

/// What a link reads at once, in bytes.
const USUAL_READ: usize = 8 << 10;
const LARGE_READ: usize = 64 << 10;

const CERTIFICATE_NAME: &str = "coaster";

/// The first frame of a connection.
#[derive(Debug, Serialize, Deserialize)]
pub enum Caller {
    Worker(Box<Hello>),
    /// A command such as `coaster status`, or for a relay its core.
    Client,
    /// A command that stays until its tasks end, and so must leave room for the others.
    Waiter,
    /// A relay on a node, with a [trunk](crate::relay).
    Relay,
    /// A worker that asks such a relay for this core. It is told whether that can be reached, and
    /// then calls as a worker.
    Member(Address),
}

#[derive(Clone)]
pub struct Key {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

type Tls = TlsStream<TcpStream>;

pub struct Link {
    pub reader: Reader<ReadHalf<Tls>>,
    pub writer: WriteHalf<Tls>,
}

impl Key {
    pub fn generate_pem() -> io::Result<String> {
        // The default curve would cost each handshake several milliseconds at both ends.
        let make = || {
            let secret = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519)?;
            let certificate = rcgen::CertificateParams::new([CERTIFICATE_NAME.to_owned()])?
                .self_signed(&secret)?;
            Ok::<_, rcgen::Error>(certificate.pem() + &secret.serialize_pem())
        };
        make().map_err(io::Error::other)
    }

    pub(crate) fn from_pem(pem: &[u8]) -> io::Result<Key> {
        Self::configure(pem).map_err(|error| invalid(format!("not a Coaster key: {error}")))
    }

    fn configure(pem: &[u8]) -> Result<Key, Box<dyn std::error::Error>> {
        let certificate = CertificateDer::from_pem_slice(pem)?;
        let secret = PrivateKeyDer::from_pem_slice(pem)?;
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone())?;
        let roots = Arc::new(roots);
        #[expect(
            deprecated,
            reason = "aws-lc, which adds post-quantum keys, is much harder to build"
        )]
        let provider = ring::default_provider();
        let provider =
            Arc::new(CryptoProvider { kx_groups: vec![ring::kx_group::X25519], ..provider });
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.build()?)
            .with_single_cert(vec![certificate.clone()], secret.clone_key())?;
        server.send_tls13_tickets = 0;
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![certificate], secret)?;
        Ok(Key { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<Link> {
        self.admit(socket).await.map(Link::from)
    }

    pub(crate) async fn admit(&self, socket: TcpStream) -> io::Result<Stream> {
        socket.set_nodelay(true)?;
        Stream::open(self.acceptor.accept(socket).await?.into()).await
    }

    pub async fn connect(&self, socket: TcpStream) -> io::Result<Link> {
        socket.set_nodelay(true)?;
        let name = ServerName::try_from(CERTIFICATE_NAME).map_err(io::Error::other)?;
        Stream::open(self.connector.connect(name, socket).await?.into()).await.map(Link::from)
    }
}

/// A link that is not split yet.
pub struct Stream(Box<Tls>);

impl Stream {
    async fn open(stream: Tls) -> io::Result<Stream> {
        let mut stream = Box::new(stream);
        agree_on_version(&mut stream).await?;
        Ok(Stream(stream))
    }

    /// Reads no byte beyond its frame.
    pub(crate) async fn caller(&mut self) -> io::Result<Caller> {
        let length = self.0.read_u32().await? as usize;
        if length > MAX_FRAME {
            return Err(invalid("frame size too big"));
        }
        let mut frame = vec![0; length];
        self.0.read_exact(&mut frame).await?;
        postcard::from_bytes(&frame).map_err(invalid)
    }

    pub(crate) fn file(&self) -> RawFd {
        self.0.get_ref().0.as_raw_fd()
    }

    /// Has this thread watch its socket, in place of the one that accepted it.
    pub fn move_here(mut self) -> io::Result<Link> {
        let socket = self.0.get_mut().0;
        *socket = TcpStream::from_std(socket.as_fd().try_clone_to_owned()?.into())?;
        Ok(self.into())
    }
}

impl From<Stream> for Link {
    fn from(Stream(stream): Stream) -> Link {
        let (reader, writer) = tokio::io::split(*stream);
        Link { reader: Reader::new(reader), writer }
    }
}

/// Fails with `Unsupported` if the other end speaks another version.
pub(crate) async fn agree_on_version(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<()> {
    write(stream, &VERSION.to_be_bytes()).await?;
    match stream.read_u32().await? {
        VERSION => Ok(()),
        theirs => Err(io::Error::new(
            io::ErrorKind::Unsupported,
            format!(
                "the other end speaks protocol version {theirs} and this one {VERSION}: \
                 use the same release of Coaster on both"
            ),
        )),
    }
}

pub struct Reader<R> {
    frames: FramedRead<R, LengthDelimitedCodec>,
    capacity: usize,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(source: R) -> Self {
        Reader::with_capacity(source, USUAL_READ)
    }

    pub fn with_capacity(source: R, capacity: usize) -> Self {
        let codec = LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME).new_codec();
        Reader { frames: FramedRead::with_capacity(source, codec, 0), capacity }
    }

    pub fn read_much_at_once(&mut self) {
        self.capacity = LARGE_READ;
    }

    /// Only before anything has been received.
    pub fn into_inner(self) -> R {
        self.frames.into_inner()
    }

    /// The end of the stream is an error, since each protocol has its own way to say goodbye.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        if self.frames.read_buffer().is_empty() {
            // Or the rest of the buffer would cut the next batch in two.
            self.frames.read_buffer_mut().reserve(self.capacity);
        }
        self.next_frame().await
    }

    async fn next_frame<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let frame = self.frames.next().await.ok_or(io::ErrorKind::UnexpectedEof)??;
        postcard::from_bytes(&frame).map_err(invalid)
    }

    /// Waits for one message, and takes those that came with it.
    pub async fn receive_batch<T: DeserializeOwned>(&mut self) -> io::Result<Vec<T>> {
        let first = self.receive().await?;
        self.take_whole_frames(vec![first])
    }

    /// Waits with next to no buffer, for a core that has thousands of links. [`Reader::batch_with`]
    /// takes what came with this message.
    pub async fn receive_first<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        if self.frames.read_buffer().is_empty() {
            std::mem::take(self.frames.read_buffer_mut());
        }
        self.next_frame().await
    }

    pub fn batch_with<T: DeserializeOwned>(&mut self, first: T) -> io::Result<Vec<T>> {
        let mut batch = self.take_whole_frames(vec![first])?;
        self.frames.read_buffer_mut().reserve(self.capacity);
        match self.next_frame().now_or_never() {
            Some(Ok(message)) => batch.push(message),
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidData => return Err(error),
            // The next call finds the end again, once these are dealt with.
            Some(Err(_)) | None => {}
        }
        self.take_whole_frames(batch)
    }

    fn take_whole_frames<T: DeserializeOwned>(&mut self, mut batch: Vec<T>) -> io::Result<Vec<T>> {
        // A result takes about so many bytes.
        batch.reserve((self.frames.read_buffer().len() / 24).min(64));
        while self.has_whole_frame()
            && let Some(message) = self.next_frame().now_or_never()
        {
            batch.push(message?);
        }
        Ok(batch)
    }

    fn has_whole_frame(&self) -> bool {
        self.frames
            .read_buffer()
            .split_first_chunk()
            .is_some_and(|(length, rest)| rest.len() >= u32::from_be_bytes(*length) as usize)
    }
}

/// Appends one frame to `buffer`, so that many messages can share one write.
pub fn encode(message: &impl Serialize, buffer: &mut Vec<u8>) {
    let start = buffer.len();
    buffer.extend([0; 4]);
    postcard::to_io(message, &mut *buffer).expect("messages serialise, and a Vec takes them");
    let length = (buffer.len() - start - 4) as u32;
    buffer[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

/// A message's frame by itself.
pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut frame = Vec::new();
    encode(message, &mut frame);
    frame
}

/// Reads back a frame that [`encode`] made.
pub fn decode<T: DeserializeOwned>(source: &mut impl io::Read) -> io::Result<T> {
    let mut length = [0; 4];
    source.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    source.read_exact(&mut frame)?;
    postcard::from_bytes(&frame).map_err(invalid)
}

pub async fn write(writer: &mut (impl AsyncWrite + Unpin), frames: &[u8]) -> io::Result<()> {
    writer.write_all(frames).await?;
    writer.flush().await
}

pub async fn send(
    writer: &mut (impl AsyncWrite + Unpin),
    message: &impl Serialize,
) -> io::Result<()> {
    let mut frame = Vec::new();
    encode(message, &mut frame);
    write(writer, &frame).await
}

fn invalid(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error.to_string())
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    fn key() -> Key {
        Key::from_pem(Key::generate_pem().unwrap().as_bytes()).unwrap()
    }

    async fn meet(server: &Key, client: &Key) -> (io::Result<Link>, io::Result<Link>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let outgoing = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (incoming, _) = listener.accept().await.unwrap();
        tokio::join!(server.accept(incoming), client.connect(outgoing))
    }

    #[tokio::test]
    async fn holders_of_one_key_exchange_messages() {
        let key = key();
        let (server, client) = meet(&key, &key).await;
        let mut frames = Vec::new();
        for word in ["one", "two"] {
            encode(&word, &mut frames);
        }
        let mut client = client.unwrap();
        write(&mut client.writer, &frames).await.unwrap();
        assert_eq!(server.unwrap().reader.receive_batch::<String>().await.unwrap(), ["one", "two"]);
    }

    #[tokio::test]
    async fn each_end_refuses_a_peer_that_trusts_it_but_has_another_key() {
        let pem = Key::generate_pem().unwrap();
        let ours = Key::from_pem(pem.as_bytes()).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()).unwrap();
        let anonymous =
            ClientConfig::builder_with_provider(ours.connector.config().crypto_provider().clone())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_root_certificates(roots)
                .with_no_client_auth();
        let stranger = Key { connector: Arc::new(anonymous).into(), ..key() };
        assert!(meet(&ours, &stranger).await.0.is_err());
        assert!(meet(&stranger, &ours).await.1.is_err());
    }

    #[tokio::test]
    async fn a_huge_first_frame_is_refused_by_its_header_too() {
        let (key, listener) = (key(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let outgoing = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (incoming, _) = listener.accept().await.unwrap();
        let (server, client) = tokio::join!(key.admit(incoming), key.connect(outgoing));
        write(&mut client.unwrap().writer, &(MAX_FRAME as u32 + 1).to_be_bytes()).await.unwrap();
        assert_eq!(server.unwrap().caller().await.unwrap_err().kind(), io::ErrorKind::InvalidData);
    }

    #[tokio::test]
    async fn another_version_is_named() {
        let (mut ours, mut theirs) = tokio::io::duplex(64);
        theirs.write_u32(VERSION + 1).await.unwrap();
        let error = agree_on_version(&mut ours).await.unwrap_err().to_string();
        assert!(error.contains(&format!("protocol version {}", VERSION + 1)), "{error}");
    }

    #[tokio::test]
    async fn a_huge_frame_is_refused_by_its_header() {
        let header = (MAX_FRAME as u32 + 1).to_be_bytes();
        let error = Reader::new(&header[..]).receive::<String>().await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
