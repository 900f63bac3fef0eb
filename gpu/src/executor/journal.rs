//! Writes the machine's journal.

use std::io::{self, Write};

use shardlock_core::journal::{self, RECORD_BYTES_MAX, Record};
use shardlock_core::{BufferFull, Machine, Names, SNAPSHOT_BYTES_MAX};

use crate::error::{Error, Result, text};

/// The default records nothing.
#[derive(Default)]
pub(super) struct Journal {
    sink: Option<Box<dyn Write + Send>>,
    failure: Option<io::Error>,
}

impl Journal {
    pub(super) fn open(
        machine: &Machine,
        names: &Names,
        mut sink: Box<dyn Write + Send>,
    ) -> Result<Self> {
        let mut buffer = vec![0; SNAPSHOT_BYTES_MAX];
        let opening = journal::open(machine, names, &mut buffer).map_err(text)?;
        let unwritable = |error| Error::Invalid(format!("the journal cannot be written: {error}"));
        sink.write_all(opening).map_err(unwritable)?;
        Ok(Self { sink: Some(sink), failure: None })
    }

    pub(super) fn append(&mut self, record: Record) {
        if self.sink.is_some() {
            self.write(record.encode(&mut [0; RECORD_BYTES_MAX]));
        }
    }

    /// Records the job as it is after [`Machine::revise`].
    pub(super) fn append_revision(&mut self, machine: &Machine, names: &Names) {
        self.write(journal::revision(machine, names, &mut vec![0; SNAPSHOT_BYTES_MAX]));
    }

    /// A journal with a gap would replay wrongly, so the first failure ends it.
    fn write(&mut self, encoded: Result<&[u8], BufferFull>) {
        let Some(sink) = &mut self.sink else { return };
        let written = encoded.map_err(io::Error::other).and_then(|bytes| sink.write_all(bytes));
        if let Err(error) = written.and_then(|()| sink.flush()) {
            self.sink = None;
            self.failure = Some(error);
        }
    }

    /// Reports, once, that the journal has ended.
    pub(super) fn report(&mut self) -> Result<()> {
        let ended = |error| Error::Afterwards(format!("the journal has ended: {error}"));
        self.failure.take().map(ended).map_or(Ok(()), Err)
    }
}
