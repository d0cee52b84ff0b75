//! Random access to the lines of a log of any size, by line number.
//!
//! A large log has an index file with the number of newlines before each block. The index is
//! created on the first read and extended as the log grows.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use memchr::memchr_iter;
use regex::bytes::Regex;

const BLOCK_BYTES: u64 = 1 << 20;
/// Longer lines are truncated to this length; the raw log has the full line.
const MAX_LINE_BYTES: u64 = 4000;

/// A log file, up to the length that it had when it was opened.
pub struct IndexedLog {
    file: File,
    pub bytes: u64,
    /// The number of newlines before the start of each block.
    newline_counts: Vec<u64>,
}

impl IndexedLog {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let mut log = Self { bytes: file.metadata()?.len(), file, newline_counts: vec![0] };
        let index_path = path.with_extension("lines");
        let index_bytes = if log.bytes < BLOCK_BYTES {
            Vec::new()
        } else {
            fs::read(&index_path).unwrap_or_default()
        };
        log.newline_counts.extend(
            index_bytes
                .as_chunks()
                .0
                .iter()
                .map(|bytes| u64::from_le_bytes(*bytes))
                .take((log.bytes / BLOCK_BYTES) as usize),
        );
        let (indexed_block_count, mut buffer) = (log.newline_counts.len(), Vec::new());
        for block in indexed_block_count as u64..=log.bytes / BLOCK_BYTES {
            log.read_range((block - 1) * BLOCK_BYTES, BLOCK_BYTES, &mut buffer)?;
            log.newline_counts
                .push(log.newline_counts[block as usize - 1] + count_newlines(&buffer));
        }
        if log.newline_counts.len() > indexed_block_count {
            // The index is only a cache, so a write error, such as a full disk, is ignored.
            let _ = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path)).and_then(
                |mut temp_file| {
                    temp_file.write_all(&Vec::from_iter(
                        log.newline_counts[1..].iter().flat_map(|count| count.to_le_bytes()),
                    ))?;
                    Ok(temp_file.persist(index_path)?)
                },
            );
        }
        Ok(log)
    }

    fn read_range(&self, offset: u64, length: u64, buffer: &mut Vec<u8>) -> io::Result<()> {
        buffer.resize(length.min(self.bytes.saturating_sub(offset)) as usize, 0);
        self.file.read_exact_at(buffer, offset)
    }

    /// Returns the 1-based number of the line that contains the byte at `offset`.
    pub fn get_line_number(&self, offset: u64) -> io::Result<u64> {
        let (offset, mut buffer) = (offset.min(self.bytes), Vec::new());
        self.read_range(offset - offset % BLOCK_BYTES, offset % BLOCK_BYTES, &mut buffer)?;
        Ok(self.newline_counts[(offset / BLOCK_BYTES) as usize] + count_newlines(&buffer) + 1)
    }

    fn get_line_offset(&self, line: u64) -> io::Result<u64> {
        let Some(newline_index) = line.checked_sub(2) else { return Ok(0) };
        let (block, mut buffer) = (
            self.newline_counts.partition_point(|&newline_count| newline_count <= newline_index)
                - 1,
            Vec::new(),
        );
        self.read_range(block as u64 * BLOCK_BYTES, BLOCK_BYTES, &mut buffer)?;
        Ok(memchr_iter(b'\n', &buffer)
            .nth((newline_index - self.newline_counts[block]) as usize)
            .map_or(self.bytes, |position| block as u64 * BLOCK_BYTES + position as u64 + 1))
    }

    /// Reads up to `line_count` lines, starting at the 1-based `first_line`.
    pub fn read_lines(&self, first_line: u64, line_count: u64) -> io::Result<Vec<String>> {
        let start_offset = self.get_line_offset(first_line)?;
        let mut reader = BufReader::with_capacity(1 << 16, &self.file);
        reader.seek(SeekFrom::Start(start_offset))?;
        let mut reader = reader.take(self.bytes - start_offset);
        let mut lines = Vec::new();
        while (lines.len() as u64) < line_count {
            let mut line = Vec::new();
            if reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
                break;
            }
            let is_truncated = line.pop_if(|last_byte| *last_byte == b'\n').is_none()
                && reader.skip_until(b'\n')? > 1;
            lines.push(
                String::from_utf8_lossy(&line).into_owned()
                    + if is_truncated { " …" } else { "" },
            );
        }
        Ok(lines)
    }

    /// Returns the number of the first line at or after `first_line` that matches `pattern`. A
    /// match must be at most `max_match_bytes` long.
    pub fn find_line(
        &self,
        pattern: &Regex,
        max_match_bytes: u64,
        first_line: u64,
    ) -> io::Result<Option<u64>> {
        let mut buffer = Vec::new();
        for offset in (self.get_line_offset(first_line)?..self.bytes).step_by(BLOCK_BYTES as usize)
        {
            self.read_range(offset, BLOCK_BYTES + max_match_bytes, &mut buffer)?;
            if let Some(first_match) = pattern.find(&buffer) {
                return self.get_line_number(offset + first_match.start() as u64).map(Some);
            }
        }
        Ok(None)
    }
}

fn count_newlines(bytes: &[u8]) -> u64 {
    memchr_iter(b'\n', bytes).count() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_lines_across_blocks_and_after_append() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("1.log");
        let mut file = File::create(&path).unwrap();
        for total_line_count in [70_000, 200_000] {
            let written_line_count = file.metadata().unwrap().len() / 16;
            file.write_all(
                String::from_iter(
                    (written_line_count + 1..=total_line_count)
                        .map(|line| format!("line {line:010}\n")),
                )
                .as_bytes(),
            )
            .unwrap();
            let log = IndexedLog::open(&path).unwrap();
            for line in [1, 2, 65_536, 65_537, 65_538, total_line_count] {
                assert_eq!(log.read_lines(line, 1).unwrap(), [format!("line {line:010}")]);
                assert_eq!(
                    log.find_line(&Regex::new(&format!("{line:010}")).unwrap(), 10, 1).unwrap(),
                    Some(line)
                );
            }
            assert!(
                log.read_lines(total_line_count + 1, 5).unwrap().is_empty()
                    && log.get_line_number(u64::MAX).unwrap() == total_line_count + 1
            );
        }
    }
}
