//! The buffers of one part, and the values in them.

/// What a buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Value {
    Garbage,
    Source,
    /// What the transition with this number wrote.
    Written(u64),
}

/// Which of a part's rows a buffer has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rows {
    Own,
    All,
    /// All on the first rank of each shard group, and none on the others.
    AllOnFirst,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Buffer {
    pub rows: Rows,
    pub value: Value,
}

/// A copy that has been issued. It lands as late as it may, which is inside its `wait`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transfer {
    Up {
        keeps_host: bool,
    },
    Down,
    Save,
    /// Requests that an engine is still running.
    Generation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slot {
    pub gpu: Option<Buffer>,
    /// A second buffer on the GPU has all rows.
    pub is_gathered: bool,
    pub host: Option<Buffer>,
    pub transfer: Option<Transfer>,
    /// Bytes at the start of the GPU's buffer that are mapped even without `gpu`.
    pub left_on_gpu: u128,
    /// Bytes at the start of the part that the host's buffer has no room for.
    pub not_on_host: u128,
    /// A value that a checkpoint or another model also holds.
    pub elsewhere: Option<Value>,
}

impl Slot {
    pub(crate) fn new(on_host: bool, rows: Rows, value: Value) -> Self {
        let buffer = Some(Buffer { rows, value });
        if on_host {
            Self { host: buffer, ..Self::default() }
        } else {
            Self { gpu: buffer, ..Self::default() }
        }
    }

    pub(crate) fn exists(&self) -> bool {
        self.gpu.is_some() || self.host.is_some()
    }

    /// For gradients or optimizer state: something has written them since they were allocated.
    pub(crate) fn is_used(&self) -> bool {
        self.exists() && self.value() != Value::Source
    }

    pub(crate) fn stays_on_gpu(&self) -> bool {
        self.gpu.is_some() && self.transfer != Some(Transfer::Down)
    }

    /// Only its start is on the GPU, or will be.
    pub(crate) fn is_split(&self) -> bool {
        self.left_on_gpu > 0 && !self.stays_on_gpu()
    }

    fn free_host(&mut self) {
        (self.host, self.not_on_host) = (None, 0);
    }

    /// The buffer that has the part's values: the source, while a copy is in flight.
    pub(crate) fn buffer(&self) -> Option<Buffer> {
        match self.transfer {
            Some(Transfer::Up { .. }) => self.host,
            _ => self.gpu.or(self.host),
        }
    }

    pub(crate) fn value(&self) -> Value {
        self.buffer().map_or(Value::Garbage, |buffer| buffer.value)
    }

    pub(crate) fn is_only_copy(&self) -> bool {
        matches!(self.value(), Value::Written(_)) && self.elsewhere != Some(self.value())
    }

    /// Writes where the part is. A host copy would be out of date, so it goes.
    pub(crate) fn write(&mut self, value: Value) {
        if self.gpu.is_some() {
            self.free_host();
        }
        if let Some(buffer) = self.gpu.as_mut().or(self.host.as_mut()) {
            buffer.value = value;
        }
    }

    /// Writes a value that stays where it came from as well.
    pub(crate) fn receive(&mut self, value: Value) {
        self.write(value);
        self.back_up();
    }

    pub(crate) fn back_up(&mut self) {
        self.elsewhere = self.buffer().map(|buffer| buffer.value);
    }

    pub(crate) fn start_upload(&mut self, keeps_host: bool) {
        if let Some(source) = self.host {
            let rows = if source.rows == Rows::Own { Rows::Own } else { Rows::All };
            self.gpu = Some(Buffer { rows, value: Value::Garbage });
            self.transfer = Some(Transfer::Up { keeps_host });
        }
    }

    /// All but the first `left` bytes leave. A host copy that is already there is trusted, and
    /// nothing is copied over it.
    pub(crate) fn start_download(&mut self, left: u128) {
        self.not_on_host = if self.host.is_some() { self.not_on_host.min(left) } else { left };
        self.left_on_gpu = left;
        let empty = self.gpu.map(|source| Buffer { value: Value::Garbage, ..source });
        self.host = self.host.or(empty);
        self.transfer = Some(Transfer::Down);
    }

    pub(crate) fn finish_transfer(&mut self) {
        let value = self.value();
        match self.transfer.take() {
            Some(Transfer::Up { keeps_host }) => {
                self.gpu = self.gpu.map(|buffer| Buffer { value, ..buffer });
                self.left_on_gpu = 0;
                if !keeps_host {
                    self.free_host();
                }
            }
            Some(Transfer::Down) => {
                self.gpu = None;
                if let Some(buffer) = self.host.as_mut().filter(|b| b.value == Value::Garbage) {
                    buffer.value = value;
                }
            }
            Some(Transfer::Save) => self.back_up(),
            Some(Transfer::Generation) | None => {}
        }
    }

    /// Gives up on a copy, and frees where it was going.
    pub(crate) fn lose_transfer(&mut self) {
        match self.transfer.take() {
            Some(Transfer::Up { .. }) => self.gpu = None,
            Some(Transfer::Down) => {
                self.left_on_gpu = 0;
                self.free_host();
            }
            Some(Transfer::Save | Transfer::Generation) | None => {}
        }
    }
}
