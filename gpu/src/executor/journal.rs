//! Writes the machine's journal.

use std::io::{self, Write};

use shardlock_core::journal::{self, RECORD_BYTES_MAX, Record};
use shardlock_core::{Machine, Names, SNAPSHOT_BYTES_MAX};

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

    /// A journal with a gap would replay wrongly, so the first failure ends it.
    pub(super) fn append(&mut self, record: Record) {
        let Some(sink) = &mut self.sink else { return };
        let mut buffer = [0; RECORD_BYTES_MAX];
        let encoded = record.encode(&mut buffer).map_err(io::Error::other);
        if let Err(error) =
            encoded.and_then(|bytes| sink.write_all(bytes)).and_then(|()| sink.flush())
        {
            (self.sink, self.failure) = (None, Some(error));
        }
    }

    /// Reports, once, that the journal has ended.
    pub(super) fn report(&mut self) -> Result<()> {
        let ended = |error| Error::Afterwards(format!("the journal has ended: {error}"));
        self.failure.take().map(ended).map_or(Ok(()), Err)
    }
}
