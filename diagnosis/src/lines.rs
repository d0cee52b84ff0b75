//! Splits a byte stream into lines, independently of chunk boundaries.

use memchr::memchr2;

/// Longer lines are emitted in fragments of this size.
const MAX_FRAGMENT_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    /// The 1-based line number. Only line feeds increment it, as in an editor.
    pub line: u64,
    pub offset: u64,
}

#[derive(Default)]
pub struct LineSplitter {
    /// The incomplete line at the end of the previous chunk.
    partial_line: Vec<u8>,
    line_feed_count: u64,
    offset: u64,
}

impl LineSplitter {
    /// Calls `on_line` for each complete line in `chunk`. A carriage return also ends a line,
    /// because text that a terminal would overwrite may be an error.
    pub fn process_chunk(&mut self, mut chunk: &[u8], mut on_line: impl FnMut(&[u8], Position)) {
        loop {
            let remaining_bytes = MAX_FRAGMENT_BYTES - self.partial_line.len();
            let (length, terminator) =
                match memchr2(b'\n', b'\r', &chunk[..chunk.len().min(remaining_bytes)]) {
                    Some(end) => (end, Some(chunk[end])),
                    None if chunk.len() >= remaining_bytes => (remaining_bytes, None),
                    None => return self.partial_line.extend_from_slice(chunk),
                };
            self.emit_line(&chunk[..length], &mut on_line);
            self.offset += u64::from(terminator.is_some());
            self.line_feed_count += u64::from(terminator == Some(b'\n'));
            chunk = &chunk[length + usize::from(terminator.is_some())..];
        }
    }

    /// Calls `on_line` for the buffered incomplete line, if there is one.
    pub fn flush(&mut self, mut on_line: impl FnMut(&[u8], Position)) {
        self.emit_line(&[], &mut on_line);
    }

    fn emit_line(&mut self, tail: &[u8], on_line: &mut impl FnMut(&[u8], Position)) {
        let line = if self.partial_line.is_empty() {
            tail
        } else {
            self.partial_line.extend_from_slice(tail);
            &self.partial_line
        };
        if !line.is_empty() {
            on_line(line, Position { line: self.line_feed_count + 1, offset: self.offset });
        }
        self.offset += line.len() as u64;
        self.partial_line.clear();
    }
}
