//! What a script has computed so far, and how two possible pasts are joined.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::work;
use crate::read::error::Origin;

/// A character that stands for text which only a run could give, and indexes its cause.
///
/// Unknown text travels inside ordinary strings, so joining and splitting need no second form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Mark(pub char);

impl Mark {
    /// The start of a private-use plane, which has more characters than a script has steps.
    const FIRST: u32 = 0xF_0000;

    pub(super) fn new(index: usize) -> Self {
        let code = u32::try_from(index).ok().and_then(|index| index.checked_add(Self::FIRST));
        Self(code.and_then(char::from_u32).unwrap_or(char::MAX))
    }

    pub(super) fn of(character: char) -> Option<Self> {
        (u32::from(character) >= Self::FIRST).then_some(Self(character))
    }

    pub(super) fn first_in(text: &str) -> Option<Self> {
        text.chars().find_map(Self::of)
    }

    pub(super) fn index(self) -> usize {
        (u32::from(self.0) - Self::FIRST) as usize
    }

    pub(super) fn text(self) -> String {
        self.0.to_string()
    }
}

/// Whether a command succeeds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Truth {
    #[default]
    Yes,
    No,
    Maybe(Mark),
}

impl From<bool> for Truth {
    fn from(holds: bool) -> Self {
        if holds { Self::Yes } else { Self::No }
    }
}

impl Truth {
    pub(super) fn not(self) -> Self {
        match self {
            Self::Yes => Self::No,
            Self::No => Self::Yes,
            maybe => maybe,
        }
    }

    pub(super) fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Yes, _) | (_, Self::Yes) => Self::Yes,
            (Self::No, other) => other,
            (maybe, _) => maybe,
        }
    }

    pub(super) fn and(self, other: Self) -> Self {
        self.not().or(other.not()).not()
    }
}

/// A piece of text, and about where it was written.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Field {
    pub text: String,
    pub at: Origin,
}

/// A scalar is an array with the one key `0`, as in bash.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Variable {
    pub items: Vec<(String, Field)>,
    pub array: bool,
    pub associative: bool,
    pub exported: bool,
    /// `declare -i`: what is assigned to it is a formula.
    pub integer: bool,
}

impl Variable {
    fn position(&self, key: &str) -> Option<usize> {
        // An array without gaps has each item at its own index.
        let is_at = |index: &usize| self.items.get(*index).is_some_and(|(other, _)| other == key);
        key.parse().ok().filter(is_at).or_else(|| (0..self.items.len()).find(is_at))
    }

    pub(super) fn get(&self, key: &str) -> Option<&Field> {
        self.items.get(self.position(key)?).map(|(_, field)| field)
    }

    pub(super) fn set(&mut self, key: &str, field: Field) {
        match self.position(key).and_then(|index| self.items.get_mut(index)) {
            Some((_, slot)) => *slot = field,
            None => self.items.push((key.to_owned(), field)),
        }
    }

    /// Sets an item of an array. If its key is unknown, it may be any of them.
    pub(super) fn set_item(&mut self, key: &str, field: Field) {
        self.array |= key != "0";
        if let Some(doubt) = Mark::first_in(key) {
            for (_, other) in &mut self.items {
                other.text.push(doubt.0);
            }
        }
        self.set(key, field);
    }

    pub(super) fn push(&mut self, field: Field) {
        let last = self.items.last().and_then(|(key, _)| key.parse::<usize>().ok());
        self.items.push((last.map_or(0, |last| last.saturating_add(1)).to_string(), field));
    }

    pub(super) fn fields(&self) -> Vec<Field> {
        self.items.iter().map(|(_, field)| field.clone()).collect()
    }

    pub(super) fn operations_to_copy(&self) -> usize {
        self.texts().map(|(key, text)| work::to_copy(key) + work::to_copy(text)).sum()
    }

    /// What is known of a variable that is either `self` or `other`.
    fn either(&self, other: &Self, doubt: Mark) -> Self {
        let exported = self.exported || other.exported;
        if self.texts().eq(other.texts()) {
            return Self { exported, ..self.clone() };
        }
        let array = self.array || other.array;
        let integer = self.integer || other.integer;
        let mut joined = Self { exported, array, integer, ..Self::default() };
        if joined.array {
            for field in either_list(&self.fields(), &other.fields(), doubt) {
                joined.push(field);
            }
        } else if let Some(field) = self.get("0").or(other.get("0")) {
            let [ours, theirs] = [self, other].map(|side| side.get("0").map_or("", |f| &f.text));
            joined.push(Field { text: either_text(ours, theirs, doubt), at: field.at.clone() });
        }
        joined
    }

    fn texts(&self) -> impl Iterator<Item = (&String, &String)> {
        self.items.iter().map(|(key, field)| (key, &field.text))
    }
}

/// Keeps what both lists begin with, and marks each later item, so that its key stays legible.
fn either_list(ours: &[Field], theirs: &[Field], doubt: Mark) -> Vec<Field> {
    let shared = ours.iter().zip(theirs).take_while(|(a, b)| a.text == b.text).count();
    let doubtful = ours
        .iter()
        .skip(shared)
        .chain(theirs.iter().skip(shared))
        .map(|field| Field { text: format!("{}{}", field.text, doubt.0), at: field.at.clone() });
    ours.iter().take(shared).cloned().chain(doubtful).collect()
}

fn either_text(ours: &str, theirs: &str, doubt: Mark) -> String {
    if ours == theirs {
        return ours.to_owned();
    }
    let words = |text: &str| -> Vec<Field> {
        let field = |word: &str| Field { text: word.to_owned(), at: Origin::CommandLine };
        text.split_whitespace().map(field).collect()
    };
    let lists_arguments = |text: &str| text.contains('=') || text.contains("--");
    if !lists_arguments(ours) && !lists_arguments(theirs) {
        return doubt.text();
    }
    let joined = either_list(&words(ours), &words(theirs), doubt);
    joined.into_iter().map(|field| field.text).collect::<Vec<_>>().join(" ")
}

/// Everything that a branch can change.
#[derive(Clone, Debug, Default)]
pub(super) struct State {
    pub variables: BTreeMap<String, Rc<Variable>>,
    pub arguments: Rc<[Field]>,
    pub status: Truth,
    /// What has been printed, for a command substitution to take.
    pub output: String,
}

impl State {
    pub(super) fn variable(&mut self, name: &str) -> &mut Variable {
        Rc::make_mut(self.variables.entry(name.to_owned()).or_default())
    }

    pub(super) fn scalar(&self, name: &str) -> Option<&Field> {
        self.variables.get(name)?.get("0")
    }

    pub(super) fn operations_to_copy(&self) -> usize {
        let variables = self.variables.iter();
        let variables = variables.map(|(name, it)| work::to_copy(name) + it.operations_to_copy());
        let arguments = self.arguments.iter().map(|field| work::to_copy(&field.text));
        variables.chain(arguments).sum()
    }

    /// The variables that hold nothing but `mark`.
    pub(super) fn holders(&self, mark: Mark) -> Vec<String> {
        let holds =
            |name: &&String| self.scalar(name).is_some_and(|field| field.text == mark.text());
        let scalars = self.variables.iter().filter(|(_, variable)| !variable.array);
        scalars.map(|(name, _)| name).filter(holds).cloned().collect()
    }

    /// Every value without its unknown parts, which are new each time that they are asked for.
    pub(super) fn outline(&self) -> String {
        let values = self.variables.values().flat_map(|variable| variable.texts());
        let texts =
            values.map(|(_, text)| text).chain(self.arguments.iter().map(|field| &field.text));
        texts
            .flat_map(|text| text.chars().chain(['\0']))
            .filter(|c| Mark::of(*c).is_none())
            .collect()
    }

    /// Forgets whatever differs from `other`, and returns how many bytes that took to write.
    pub(super) fn join(&mut self, other: &Self, doubt: Mark) -> usize {
        let mut written = 0;
        for name in other.variables.keys() {
            self.variables.entry(name.clone()).or_default();
        }
        for (name, ours) in &mut self.variables {
            let theirs = other.variables.get(name).cloned().unwrap_or_default();
            if !Rc::ptr_eq(ours, &theirs) {
                *ours = Rc::new(ours.either(&theirs, doubt));
                written += ours.texts().map(|(_, text)| text.len() + 16).sum::<usize>();
            }
        }
        if self.arguments != other.arguments {
            self.arguments = either_list(&self.arguments, &other.arguments, doubt).into();
            written += self.arguments.iter().map(|field| field.text.len() + 16).sum::<usize>();
        }
        if self.status != other.status {
            self.status = Truth::Maybe(doubt);
        }
        if self.output != other.output {
            self.output = doubt.text();
        }
        written
    }
}
