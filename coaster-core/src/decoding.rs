//! Users' files as bytes of UTF-8.

use std::io::Read;

/// Reads UTF-16 as UTF-8 and drops a byte order mark. Other bytes pass as they are.
pub fn decoded(source: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(source)
}
