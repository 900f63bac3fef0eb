//! Replays the state graph of the TLA+ model against the machine, edge by edge.
//!
//! It walks pairs of a model state and a machine state, so a machine that remembers more than the
//! model is compared once for everything that it can remember.

mod graph;
mod ranks;
mod run;

use std::collections::{BTreeSet, HashSet};
use std::fs::File;
use std::io::BufReader;
use std::process::ExitCode;

use graph::{Action, Graph, Node};
use run::Run;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// An action, and the transition whose ticket it is about.
type Step<'a> = (Action, &'a str);

fn main() -> ExitCode {
    let (Some(module), Some(path)) = (std::env::args().nth(1), std::env::args().nth(2)) else {
        eprintln!("usage: shardlock-spec Shardlock|Ranks GRAPH.dot");
        return ExitCode::from(2);
    };
    match replay_file(&module, &path) {
        Ok(summary) => {
            println!("{summary}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{path}: {error}");
            ExitCode::FAILURE
        }
    }
}

fn replay_file(module: &str, path: &str) -> Result<String> {
    let dot = BufReader::new(File::open(path)?);
    if module == "Ranks" {
        let graph = graph::read(dot)?;
        ranks::replay(&graph)?;
        return Ok(summary(&graph, graph.nodes.iter().flat_map(ranks::Pair::refusals).collect()));
    }
    let graph = graph::read(dot)?;
    replay(&graph)?;
    let verdicts = graph.nodes.iter().flat_map(|node| &node.verdicts).map(|it| it.rule.as_str());
    Ok(summary(&graph, verdicts.filter(|&rule| rule != "ok").collect()))
}

fn summary<N>(graph: &Graph<N>, refusals: Vec<&str>) -> String {
    let edges: usize = graph.edges.iter().map(Vec::len).sum();
    let rules = Vec::from_iter(BTreeSet::from_iter(refusals.iter().copied())).join(" ");
    format!("{} states, {edges} edges, {} refusals: {rules}", graph.nodes.len(), refusals.len())
}

fn replay(graph: &Graph<Node>) -> Result<()> {
    let (nodes, first) = (&graph.nodes, graph.first()?);
    let (start, names) = run::job(&first.machine.job)?;
    Run::new(start.clone(), &names).compare(first)?;
    let mut seen = HashSet::from([(0, start.state().clone())]);
    // A ticket cannot be copied, so each edge is reached by running its path from the start.
    let mut paths: Vec<(usize, Vec<Step<'_>>)> = vec![(0, Vec::new())];
    while !paths.is_empty() {
        for (from, before) in std::mem::take(&mut paths) {
            for &(action, to) in &graph.edges[from] {
                let path =
                    [&before[..], &[(action, ticket_between(&nodes[from], &nodes[to]))]].concat();
                let mut run = Run::new(start.clone(), &names);
                let taken = path.iter().try_for_each(|&(action, text)| run.take(action, text));
                taken
                    .and_then(|()| run.compare(&nodes[to]))
                    .map_err(|error| format!("{error}, after{}", show(&path)))?;
                if seen.insert((to, run.machine.state().clone())) {
                    paths.push((to, path));
                }
            }
        }
    }
    graph.expect_reached(seen.iter().map(|&(node, _)| node))
}

/// The transition whose ticket is open at only one end of an edge.
fn ticket_between<'a>(from: &'a Node, to: &'a Node) -> &'a str {
    let only_in = |one: &'a Node, other: &Node| {
        let mut open = one.tickets.iter().map(|ticket| &ticket.transition);
        open.find(|&words| other.tickets.iter().all(|ticket| ticket.transition != *words))
    };
    only_in(from, to).or(only_in(to, from)).map_or("", |words| &words.0)
}

fn show(path: &[Step<'_>]) -> String {
    let steps = path.iter().filter(|&&(action, _)| action != Action::Check);
    steps.map(|(action, text)| format!("\n  {action:?} {text}")).collect()
}
