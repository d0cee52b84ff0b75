//! A gRPC client that calls any RPC by its path, and a fake runner that the test controls.

use futures_util::stream::{self, StreamExt, TryStreamExt};
use gridci_proto::fleet_client::FleetClient;
use gridci_proto::{
    Assignment, FromRunner, Hello, JobEnd, JobKey, PROTOCOL_VERSION, Report, ToRunner, from_runner,
    report, to_runner,
};
use gridci_transport::{Address, Bearer};
use prost::bytes::{Buf, BufMut};
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::Channel;
use tonic::{Request, Status, Streaming};

use crate::support::Cluster;

/// A blocking gRPC connection to a controller.
pub struct RpcClient {
    channel: Channel,
    runtime: Runtime,
}

impl RpcClient {
    pub fn connect(cluster: &Cluster) -> Self {
        let runtime = Runtime::new().unwrap();
        let address = Address::from_urls(&cluster.url, None, "").unwrap();
        Self { channel: runtime.block_on(async { address.create_channel() }), runtime }
    }

    /// Sends the encoded `messages` to the RPC at `path`, and returns the concatenated response
    /// messages.
    pub fn call_rpc(
        &self,
        path: &str,
        token: Option<&str>,
        messages: Vec<Vec<u8>>,
    ) -> Result<Vec<u8>, Status> {
        let mut request = Request::new(stream::iter(messages));
        if let Some(token) = token {
            let header = format!("Bearer {token}").parse().unwrap();
            request.metadata_mut().insert("authorization", header);
        }
        self.runtime.block_on(async {
            let mut client = tonic::client::Grpc::new(self.channel.clone());
            client.ready().await.unwrap();
            let response = client.streaming(request, path.parse().unwrap(), RawBytesCodec).await?;
            response.into_inner().try_concat().await
        })
    }

    /// Opens a session for a fake runner. `name` is also the runner's ID and its label.
    pub fn open_session(&self, token: &str, name: &str) -> FakeRunner<'_> {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let outgoing_messages = stream::poll_fn(move |context| receiver.poll_recv(context));
        let mut client =
            FleetClient::new(Bearer::new(token).unwrap().wrap_channel(self.channel.clone()));
        let session = client.attend(stream::iter([build_hello(name)]).chain(outgoing_messages));
        let incoming = self.runtime.block_on(session).unwrap().into_inner();
        FakeRunner { sender, incoming_messages: incoming, runtime: &self.runtime }
    }
}

pub fn build_hello(name: &str) -> FromRunner {
    let hello = Hello {
        protocol_version: PROTOCOL_VERSION,
        runner_id: name.into(),
        name: name.into(),
        labels: vec![name.into()],
        slots: 8,
        ..Hello::default()
    };
    FromRunner { message: Some(from_runner::Message::Hello(hello.into())) }
}

/// A runner session whose messages the test sends and receives directly.
pub struct FakeRunner<'a> {
    sender: mpsc::UnboundedSender<FromRunner>,
    incoming_messages: Streaming<ToRunner>,
    runtime: &'a Runtime,
}

impl FakeRunner<'_> {
    fn wait_for_message<T>(
        &mut self,
        select_message: impl Fn(to_runner::Message) -> Option<T>,
    ) -> T {
        let timeout = std::time::Duration::from_secs(120);
        let receive_message = || {
            let receive_message =
                async { tokio::time::timeout(timeout, self.incoming_messages.message()).await };
            self.runtime.block_on(receive_message).unwrap().unwrap()?.message
        };
        std::iter::from_fn(receive_message).find_map(select_message).unwrap()
    }

    pub fn receive_assignment(&mut self) -> Assignment {
        self.wait_for_message(|message| match message {
            to_runner::Message::Assignment(assignment) => Some(*assignment),
            _ => None,
        })
    }

    /// Reports that the job `key` has succeeded. Returns true if the controller acknowledges the
    /// report.
    pub fn end_job(&mut self, key: Option<JobKey>) -> bool {
        let job_end = JobEnd {
            conclusion: gridci_proto::Conclusion::Success.into(),
            finished_at: gridci_common::now_ms(),
            ..JobEnd::default()
        };
        let event = Some(report::Event::End(job_end));
        let report = Report { key, number: 1, event, ..Report::default() };
        let message = Some(from_runner::Message::Report(report.into()));
        self.sender.send(FromRunner { message }).unwrap();
        self.wait_for_message(|message| match message {
            to_runner::Message::Acknowledgement(_) => Some(true),
            to_runner::Message::Stop(_) => Some(false),
            _ => None,
        })
    }
}

/// A gRPC codec that passes encoded messages through unchanged.
struct RawBytesCodec;

impl Codec for RawBytesCodec {
    type Encode = Vec<u8>;
    type Decode = Vec<u8>;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for RawBytesCodec {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for RawBytesCodec {
    type Item = Vec<u8>;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf) -> Result<Option<Vec<u8>>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining()).into()))
    }
}
