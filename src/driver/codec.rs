//! Protobuf for tonic, with buffers that start small. Its own takes 16 KiB for each call in flight.

use std::marker::PhantomData;

use prost::Message;
use tonic::codec::{BufferSettings, Codec};
use tonic_prost::{ProstCodec, ProstDecoder, ProstEncoder};

const FIRST_BYTES: usize = 512;
/// Matters only to streams, which CSI's controller calls are not.
const BYTES_BETWEEN_YIELDS: usize = 32 << 10;

#[derive(Default)]
pub struct LeanCodec<Request, Reply>(PhantomData<(Request, Reply)>);

impl<Request, Reply> Codec for LeanCodec<Request, Reply>
where
    Request: Message + 'static,
    Reply: Message + Default + 'static,
{
    type Encode = Request;
    type Decode = Reply;
    type Encoder = ProstEncoder<Request>;
    type Decoder = ProstDecoder<Reply>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<Request, Reply>::raw_encoder(buffers())
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstCodec::<Request, Reply>::raw_decoder(buffers())
    }
}

fn buffers() -> BufferSettings {
    BufferSettings::new(FIRST_BYTES, BYTES_BETWEEN_YIELDS)
}
