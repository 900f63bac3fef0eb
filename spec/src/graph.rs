//! The state graph, as `tla --export-dot FILE --dot-mode full` writes it.

use std::collections::{BTreeMap, HashSet};
use std::io::BufRead;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Result;

/// A model's states, the initial one first, and the edges that leave each.
pub(crate) struct Graph<N> {
    pub(crate) nodes: Vec<N>,
    pub(crate) edges: Vec<Vec<(Action, usize)>>,
}

/// The variables of `Shardlock.tla` that a machine can be compared with.
#[derive(Debug, Deserialize)]
pub(crate) struct Node {
    pub(crate) machine: Parts,
    pub(crate) tickets: Vec<OpenTicket>,
    pub(crate) ledger: Held,
    pub(crate) verdicts: Vec<Verdict>,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Parts {
    /// Which of the jobs of `Rules.tla` it is a machine for.
    pub(crate) job: String,
    pub(crate) part: BTreeMap<String, Part>,
}

#[derive(Debug, PartialEq, Deserialize)]
pub(crate) struct Part {
    pub(crate) card: String,
    pub(crate) host: String,
    pub(crate) contents: String,
    pub(crate) pending: String,
    pub(crate) absent: u16,
    pub(crate) hosted: u16,
}

#[derive(Debug, Deserialize)]
pub(crate) struct OpenTicket {
    pub(crate) transition: Words,
    pub(crate) phase: String,
}

#[derive(Debug, PartialEq, Deserialize)]
pub(crate) struct Held {
    pub(crate) card: u64,
    pub(crate) host: u64,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Verdict {
    pub(crate) transition: Words,
    pub(crate) rule: String,
}

/// The text form of a transition.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(from = "[String; 3]")]
pub(crate) struct Words(pub(crate) String);

impl From<[String; 3]> for Words {
    fn from(words: [String; 3]) -> Self {
        Self(words.join(" ").trim().to_owned())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub(crate) enum Action {
    Check,
    Begin,
    Commit,
    Fail,
    Cancel,
    /// One of `Ranks.tla`, whose states say what was done.
    #[serde(other)]
    OfRanks,
}

impl<N> Graph<N> {
    pub(crate) fn first(&self) -> Result<&N> {
        Ok(self.nodes.first().ok_or("the graph is empty")?)
    }

    /// Fails unless a replay has `reached` every node.
    pub(crate) fn expect_reached(&self, reached: impl Iterator<Item = usize>) -> Result<()> {
        match self.nodes.len() - reached.collect::<HashSet<_>>().len() {
            0 => Ok(()),
            missed => Err(format!("no edge leads to {missed} of the states").into()),
        }
    }
}

pub(crate) fn read<N: DeserializeOwned>(dot: impl BufRead) -> Result<Graph<N>> {
    let mut nodes = Vec::new();
    let mut edges: Vec<Vec<_>> = Vec::new();
    for line in dot.lines() {
        let line = line?;
        let Some(item) = line.trim().strip_prefix('s') else { continue };
        let (ends, label) = item.split_once(" [label=").ok_or("a line has no label")?;
        let label = label.strip_suffix("];").ok_or("a line is cut short")?;
        match ends.split_once(" -> s") {
            Some((from, to)) => {
                let (from, to): (usize, usize) = (from.parse()?, to.parse()?);
                if from.max(to) >= nodes.len() {
                    return Err(format!("the edge s{ends} leaves the graph").into());
                }
                edges[from].push((serde_json::from_str(label)?, to));
            }
            None => {
                nodes.push(serde_json::from_str(&json(&serde_json::from_str::<String>(label)?))?);
                edges.push(Vec::new());
            }
        }
    }
    Ok(Graph { nodes, edges })
}

/// Rewrites lines of `variable=value` as a JSON object. Sets and tuples become arrays.
fn json(label: &str) -> String {
    let mut json = String::from("{");
    for (index, piece) in label.split('"').enumerate() {
        if index % 2 == 1 {
            json.extend(["\"", piece, "\""]);
            continue;
        }
        let mut rest = piece;
        while !rest.is_empty() {
            let word = rest.find(|c: char| !c.is_ascii_alphanumeric()).unwrap_or(rest.len());
            let (token, after) = rest.split_at(word);
            if word > 0 && (after.starts_with('=') || after.starts_with(" |->")) {
                json.extend(["\"", token, "\""]);
            } else {
                json.push_str(token);
            }
            let symbol = SYMBOLS.iter().find(|(tla, _)| after.starts_with(tla));
            let (tla, replacement) = symbol.copied().unwrap_or((after, after));
            json.push_str(replacement);
            rest = &after[tla.len()..];
        }
    }
    json + "}"
}

const SYMBOLS: [(&str, &str); 15] = [
    (" |->", ":"),
    (" ", ""),
    (",", ","),
    ("[", "{"),
    ("]", "}"),
    ("(", "{"),
    (")", "}"),
    ("{", "["),
    ("}", "]"),
    ("<<", "["),
    (">>", "]"),
    (":>", ":"),
    ("=", ":"),
    ("@@", ","),
    ("\n", ","),
];
