//! Replays the graph of `Ranks.tla` against two machines, and compares every vote.

use std::collections::HashSet;

use serde::Deserialize;
use shardlock_core::{Bytes, Facts, Machine, Names, Rule, Vote};

use crate::Result;
use crate::graph::{Graph, Parts, Words};
use crate::run::{self, agree};

#[derive(Debug, Deserialize)]
pub(crate) struct Pair {
    machines: [Parts; 2],
    last: [Words; 2],
    votes: Vec<Outcome>,
}

#[derive(Debug, Deserialize)]
struct Outcome {
    asked: [Words; 2],
    rules: [String; 2],
    /// Counted from 1, and 0 if the vote passes.
    blamed: u32,
}

impl Pair {
    /// The rule of each vote that fails.
    pub(crate) fn refusals(&self) -> impl Iterator<Item = &str> {
        self.votes.iter().filter(|vote| vote.blamed > 0).map(|_| Rule::RanksDiverge.name())
    }
}

pub(crate) fn replay(graph: &Graph<Pair>) -> Result<()> {
    let (first, names) = run::job(&graph.first()?.machines[0].job)?;
    let mut larger = first.spec().clone();
    larger.pools[0].floor = Bytes(2);
    let mut seen = HashSet::new();
    let mut open = vec![(0, [first, Machine::new(larger)?], String::new())];
    while let Some((from, machines, path)) = open.pop() {
        for &(_, to) in &graph.edges[from] {
            let pair = &graph.nodes[to];
            let path = format!("{path}\n  {} | {}", pair.last[0].0, pair.last[1].0);
            let mut machines = machines.clone();
            follow(&mut machines, &names, pair).map_err(|error| format!("{error}, after{path}"))?;
            if seen.insert((to, machines.each_ref().map(|machine| machine.state().clone()))) {
                open.push((to, machines, path));
            }
        }
    }
    graph.expect_reached(seen.iter().map(|&(node, _)| node).chain([0]))
}

/// Does what the ranks did last, and compares the result with `pair`.
fn follow(machines: &mut [Machine; 2], names: &Names, pair: &Pair) -> Result<()> {
    for ((machine, last), parts) in machines.iter_mut().zip(&pair.last).zip(&pair.machines) {
        if !last.0.is_empty() {
            machine.apply(run::parse(names, &last.0)?)?;
        }
        run::compare_parts(machine, names, parts)?;
    }
    for Outcome { asked, rules, blamed } in &pair.votes {
        let what = format!("a vote on `{}` and `{}`", asked[0].0, asked[1].0);
        let mut votes = Vec::new();
        for ((machine, words), rule) in machines.iter().zip(asked).zip(rules) {
            let vote = Vote::from_bytes(machine.vote(run::parse(names, &words.0)?).to_bytes());
            let refusal = first_at_fault([vote]).and_then(|(_, refusal)| refusal);
            agree(&what, &rule.as_str(), &refusal.map_or("ok", Rule::name))?;
            votes.push(vote);
        }
        agree(&what, blamed, &first_at_fault(votes).map_or(0, |(rank, _)| rank + 1))?;
    }
    Ok(())
}

/// The rank that a tally names, and the rule that it refused under.
fn first_at_fault(votes: impl IntoIterator<Item = Vote>) -> Option<(u32, Option<Rule>)> {
    match Vote::tally(votes).err()?.facts {
        Facts::Rank { rank, refused, .. } => Some((rank, refused)),
        _ => None,
    }
}
