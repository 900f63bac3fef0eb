//! Where in a framework's own source a move is made, so that the next release can be compared.

use std::fmt;

/// A function of an upstream project.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Function {
    /// The path of its file inside the installed package.
    file: &'static str,
    name: &'static str,
}

/// A function, and the release in which it was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Citation {
    release: &'static str,
    function: Function,
}

impl Function {
    pub(crate) const fn new(file: &'static str, name: &'static str) -> Self {
        Self { file, name }
    }

    /// `release` names the project too, as in `verl 0.6.1`.
    pub(crate) const fn read_in(self, release: &'static str) -> Citation {
        Citation { release, function: self }
    }
}

impl fmt::Display for Citation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}: {}", self.release, self.function.file, self.function.name)
    }
}
