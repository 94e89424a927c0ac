//! The encrypted link: mutual TLS with one key per run, then length-delimited postcard frames.
//!
//! Both ends present the same self-signed certificate and trust nothing else, so having the key
//! is the whole of authentication.

use std::io;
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

use crate::{Hello, VERSION};

/// Above the largest task or environment that Linux would start.
pub const MAX_FRAME: usize = 8 << 20;

const CERTIFICATE_NAME: &str = "coaster";

/// The first frame of a connection.
#[derive(Debug, Serialize, Deserialize)]
pub enum Caller {
    Worker(Box<Hello>),
    /// A command such as `coaster status`, or for a relay its core.
    Client,
    /// A command that stays until its tasks end, and so must leave room for the others.
    Waiter,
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
        socket.set_nodelay(true)?;
        Link::open(self.acceptor.accept(socket).await?.into()).await
    }

    pub async fn connect(&self, socket: TcpStream) -> io::Result<Link> {
        socket.set_nodelay(true)?;
        let name = ServerName::try_from(CERTIFICATE_NAME).map_err(io::Error::other)?;
        Link::open(self.connector.connect(name, socket).await?.into()).await
    }
}

impl Link {
    async fn open(mut stream: Tls) -> io::Result<Link> {
        agree_on_version(&mut stream).await?;
        let (reader, writer) = tokio::io::split(stream);
        Ok(Link { reader: Reader::new(reader), writer })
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

pub struct Reader<R>(FramedRead<R, LengthDelimitedCodec>);

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(source: R) -> Self {
        Reader(LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME).new_read(source))
    }

    /// For a source that has much to give at once.
    pub fn with_capacity(source: R, capacity: usize) -> Self {
        let mut reader = Reader::new(source);
        reader.0.read_buffer_mut().reserve(capacity);
        reader
    }

    /// Only before anything has been received.
    pub fn into_inner(self) -> R {
        self.0.into_inner()
    }

    /// The end of the stream is an error, since each protocol has its own way to say goodbye.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let frame = self.0.next().await.ok_or(io::ErrorKind::UnexpectedEof)??;
        postcard::from_bytes(&frame).map_err(invalid)
    }

    /// Waits for one message, and takes those that came with it.
    pub async fn receive_batch<T: DeserializeOwned>(&mut self) -> io::Result<Vec<T>> {
        let mut batch = vec![self.receive().await?];
        while self.has_whole_frame()
            && let Some(message) = self.receive().now_or_never()
        {
            batch.push(message?);
        }
        Ok(batch)
    }

    fn has_whole_frame(&self) -> bool {
        self.0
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
