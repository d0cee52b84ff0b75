//! Finds which of several hundred literals occur in a line.
//!
//! Each literal is indexed by a hash of its rarest four bytes, and the table is probed at every
//! offset of a line. Unlike an automaton, the table takes microseconds to build, and the probes
//! have no data dependency on each other.

use super::literals::MIN_LITERAL_BYTES;

const SLOT_BITS: u32 = 16;
/// A sample of ordinary output. Byte windows that occur in it are used as index keys only if a
/// literal has no other window.
const COMMON_OUTPUT: &[u8] = include_bytes!("../../rules/common.txt");

/// An occurrence of a rule's literal in a line.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hit {
    pub rule_index: usize,
    pub offset: usize,
}

struct Literal {
    text: Box<[u8]>,
    /// The offset in `text` of the window that is the index key.
    window_offset: usize,
    rule_index: usize,
}

pub struct Prefilter {
    /// For each hash slot, an index into `buckets`. Bucket 0 is empty.
    slots: Vec<u16>,
    buckets: Vec<Vec<Literal>>,
}

impl Prefilter {
    pub fn new<'a>(literals: impl Iterator<Item = (usize, &'a str)>) -> Self {
        let mut filter = Self { slots: vec![0; 1 << SLOT_BITS], buckets: vec![Vec::new()] };
        let mut is_common = vec![false; 1 << SLOT_BITS];
        COMMON_OUTPUT.array_windows().for_each(|window| is_common[compute_slot(window)] = true);
        for (rule_index, text) in literals {
            let windows = text.as_bytes().array_windows().enumerate();
            let rarest_window = windows.max_by_key(|(_, window)| {
                (!is_common[compute_slot(window)], compute_rarity(window))
            });
            let Some((window_offset, window)) = rarest_window else {
                continue;
            };
            let slot = &mut filter.slots[compute_slot(window)];
            if *slot == 0 {
                // The rule limits keep the number of literals far below the number of slots.
                *slot = filter.buckets.len() as u16;
                filter.buckets.push(Vec::new());
            }
            let literal = Literal { text: text.as_bytes().into(), window_offset, rule_index };
            filter.buckets[usize::from(*slot)].push(literal);
        }
        filter
    }

    /// Appends the first hit of each rule in `line` to `hits`.
    pub fn scan_line(&self, line: &[u8], hits: &mut Vec<Hit>) {
        let slots = &self.slots[..1 << SLOT_BITS];
        for (offset, window) in line.array_windows().enumerate() {
            let bucket = slots[compute_slot(window)];
            if bucket != 0 {
                self.verify_bucket(bucket, line, offset, hits);
            }
        }
    }

    #[cold]
    fn verify_bucket(&self, bucket: u16, line: &[u8], offset: usize, hits: &mut Vec<Hit>) {
        for literal in &self.buckets[usize::from(bucket)] {
            if let Some(literal_offset) = offset.checked_sub(literal.window_offset)
                && line[literal_offset] == literal.text[0]
                && line[literal_offset..].starts_with(&literal.text)
                && hits.iter().all(|hit| hit.rule_index != literal.rule_index)
            {
                hits.push(Hit { rule_index: literal.rule_index, offset: literal_offset });
            }
        }
    }
}

fn compute_slot(window: &[u8; MIN_LITERAL_BYTES]) -> usize {
    (u32::from_le_bytes(*window).wrapping_mul(0x9E37_79B1) >> (32 - SLOT_BITS)) as usize
}

/// Scores how rare `window` is. Build output is mostly paths and flags, so windows with spaces or
/// uppercase letters are rare.
fn compute_rarity(window: &[u8; MIN_LITERAL_BYTES]) -> u32 {
    let score_byte = |byte: &u8| match byte {
        b'e' | b't' | b'r' | b'o' | b'i' | b'n' | b's' | b'c' | b'a' | b'/' | b'-' => 0,
        b'a'..=b'z' | b'.' | b'_' => 1,
        b' ' => 2,
        _ => 3,
    };
    window.iter().map(score_byte).sum()
}
