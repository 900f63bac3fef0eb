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
pub(crate) enum Flight {
    Up { keeps_host: bool },
    Down,
    Save,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slot {
    pub card: Option<Buffer>,
    /// A second buffer on the GPU has all rows.
    pub is_gathered: bool,
    pub host: Option<Buffer>,
    pub flight: Option<Flight>,
    /// A value that a checkpoint or another model also holds.
    pub elsewhere: Option<Value>,
}

impl Slot {
    pub(crate) fn new(on_host: bool, rows: Rows, value: Value) -> Self {
        let buffer = Some(Buffer { rows, value });
        match on_host {
            true => Self { host: buffer, ..Self::default() },
            false => Self { card: buffer, ..Self::default() },
        }
    }

    pub(crate) fn exists(&self) -> bool {
        self.card.is_some() || self.host.is_some()
    }

    pub(crate) fn stays_on_card(&self) -> bool {
        self.card.is_some() && self.flight != Some(Flight::Down)
    }

    /// The buffer that has the part's values: the source, while a copy is in flight.
    pub(crate) fn buffer(&self) -> Option<Buffer> {
        match self.flight {
            Some(Flight::Up { .. }) => self.host,
            _ => self.card.or(self.host),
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
        self.host.take_if(|_| self.card.is_some());
        if let Some(buffer) = self.card.as_mut().or(self.host.as_mut()) {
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
            self.card = Some(Buffer { rows, value: Value::Garbage });
            self.flight = Some(Flight::Up { keeps_host });
        }
    }

    /// A host copy that is already there is trusted, and nothing is copied over it.
    pub(crate) fn start_download(&mut self) {
        let empty = self.card.map(|source| Buffer { value: Value::Garbage, ..source });
        self.host = self.host.or(empty);
        self.flight = Some(Flight::Down);
    }

    pub(crate) fn land(&mut self) {
        let value = self.value();
        match self.flight.take() {
            Some(Flight::Up { keeps_host }) => {
                self.card = self.card.map(|buffer| Buffer { value, ..buffer });
                self.host.take_if(|_| !keeps_host);
            }
            Some(Flight::Down) => {
                self.card = None;
                if let Some(buffer) = self.host.as_mut().filter(|b| b.value == Value::Garbage) {
                    buffer.value = value;
                }
            }
            Some(Flight::Save) => self.back_up(),
            None => {}
        }
    }

    /// Gives up on a copy, and frees where it was going.
    pub(crate) fn lose_flight(&mut self) {
        match self.flight.take() {
            Some(Flight::Up { .. }) => self.card = None,
            Some(Flight::Down) => self.host = None,
            Some(Flight::Save) | None => {}
        }
    }
}
