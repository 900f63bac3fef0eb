//! The journals of all ranks. Ranks mostly write the same records, and then share one copy of them.

use shardlock_core::journal::{RECORD_BYTES_MAX, Record};

/// One rank's journal: the first `length` bytes of a file that others may have taken further.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Journal {
    file: usize,
    length: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Journals {
    files: Vec<Vec<u8>>,
    /// The last append: a journal, the record, and the journal that came of them.
    last: Option<(Journal, Record, Journal)>,
}

impl Journals {
    pub(crate) fn add(&mut self, bytes: Vec<u8>) -> Journal {
        let journal = Journal { file: self.files.len(), length: bytes.len() };
        self.files.push(bytes);
        journal
    }

    pub(crate) fn bytes(&self, journal: Journal) -> &[u8] {
        &self.files[journal.file][..journal.length]
    }

    pub(crate) fn append(&mut self, journal: &mut Journal, record: Record) {
        if let Some((before, same, after)) = &self.last
            && (before, same) == (journal, &record)
        {
            *journal = *after;
            return;
        }
        let before = *journal;
        let mut buffer = [0; RECORD_BYTES_MAX];
        let bytes = record.encode(&mut buffer).unwrap_or_default();
        let file = &mut self.files[journal.file];
        if file.len() == journal.length {
            file.extend_from_slice(bytes);
        }
        if file[journal.length..].starts_with(bytes) {
            journal.length += bytes.len();
        } else {
            *journal = self.add([self.bytes(before), bytes].concat());
        }
        self.last = Some((before, record, *journal));
    }
}
