//! prost, except that a string which is not UTF-8 is mended and not refused.
//!
//! The API server stores whatever bytes a protobuf client sends in an annotation or any other free text, and prost
//! would fail the whole object for them. Every record names this module as its `prost_path`, so its derived decoder
//! finds the items below before prost's own.

pub use prost::*;

pub mod encoding {
    pub use prost::encoding::*;

    pub mod string {
        use prost::DecodeError;
        use prost::bytes::Buf;
        pub use prost::encoding::string::*;
        use prost::encoding::{DecodeContext, WireType, bytes};

        pub fn merge(
            wire_type: WireType,
            value: &mut String,
            buffer: &mut impl Buf,
            context: DecodeContext,
        ) -> Result<(), DecodeError> {
            // prost copies a string once, and bytes twice. Strings are most of what a list costs.
            let mut unread = buffer.chunk();
            if prost::encoding::string::merge(wire_type, value, &mut unread, context.clone()).is_ok() {
                buffer.advance(buffer.chunk().len() - unread.len());
                return Ok(());
            }
            let mut raw = Vec::new();
            bytes::merge(wire_type, &mut raw, buffer, context)?;
            *value = mended(&raw);
            Ok(())
        }

        pub fn merge_repeated(
            wire_type: WireType,
            values: &mut Vec<String>,
            buffer: &mut impl Buf,
            context: DecodeContext,
        ) -> Result<(), DecodeError> {
            let mut value = String::new();
            merge(wire_type, &mut value, buffer, context)?;
            values.push(value);
            Ok(())
        }

        /// One U+FFFD for each stray byte, as in the API server's JSON, so that both encodings give one record.
        fn mended(raw: &[u8]) -> String {
            let chunks = raw.utf8_chunks();
            chunks.map(|chunk| chunk.valid().to_owned() + &"\u{fffd}".repeat(chunk.invalid().len())).collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use crate::model::Meta;

    #[test]
    fn stray_bytes_are_replaced_but_a_cut_message_is_still_refused() {
        let name = b"\x0a\x04a\xe2\x82b";
        assert_eq!(Meta::decode(&name[..]).unwrap().name, "a\u{fffd}\u{fffd}b");
        assert!(Meta::decode(&name[..4]).is_err());
    }
}
