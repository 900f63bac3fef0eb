//! Which ranks share a node.
//!
//! Ranks are numbered pool by pool, and within a pool class by class, and fill the nodes in that
//! order. With 8 GPUs to a node, 12 that train and 4 that generate, node 0 has eight trainer ranks,
//! and node 1 has four of each pool. Either can be the fuller one, depending on what is offloaded.

use std::cmp::Reverse;
use std::collections::BTreeSet;

/// The ranks of one class and one pool on a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Occupant {
    pub(super) pool: usize,
    pub(super) class: usize,
    pub(super) ranks: u32,
}

#[derive(Clone, Debug)]
pub(super) struct Node {
    /// Its place in the cluster, from 0.
    pub(super) number: u64,
    pub(super) occupants: Vec<Occupant>,
}

impl Node {
    pub(super) fn of_pool(&self, pool: usize) -> impl Iterator<Item = &Occupant> {
        self.occupants.iter().filter(move |occupant| occupant.pool == pool)
    }

    pub(super) fn pool_ranks(&self, pool: usize) -> u32 {
        self.of_pool(pool).map(|occupant| occupant.ranks).sum()
    }

    pub(super) fn ranks(&self, pool: usize, class: usize) -> u32 {
        self.of_pool(pool).find(|occupant| occupant.class == class).map_or(0, |found| found.ranks)
    }

    /// Whether it has all the ranks that `other` has, and so never holds less.
    fn covers(&self, other: &Self) -> bool {
        other.occupants.iter().all(|theirs| self.ranks(theirs.pool, theirs.class) >= theirs.ranks)
    }
}

/// The consecutive ranks of one class and one pool.
struct Span {
    pool: usize,
    class: usize,
    start: u64,
    end: u64,
}

/// The nodes that can be the fullest, when each of the pools has `classes` equal parts.
pub(super) fn lay_out(pool_ranks: &[u32], classes: usize, gpus_per_node: u32) -> Vec<Node> {
    let spans = spans(pool_ranks, classes);
    let per_node = u64::from(gpus_per_node.max(1));
    // All nodes between a span's first and its last are alike, so its second stands for them.
    let mut numbers = BTreeSet::new();
    for span in &spans {
        let first = span.start / per_node;
        let last = (span.end - 1) / per_node;
        numbers.extend([first, (first + 1).min(last), last]);
    }
    let mut nodes: Vec<Node> = Vec::new();
    for number in numbers {
        let node = node(&spans, number, per_node);
        if !nodes.iter().any(|earlier| earlier.covers(&node)) {
            nodes.retain(|earlier| !node.covers(earlier));
            nodes.push(node);
        }
    }
    nodes
}

/// The first of the nodes with the most ranks of `class` in `pool`, if it has any there.
pub(super) fn fullest(nodes: &[Node], pool: usize, class: usize) -> Option<&Node> {
    let occupied = nodes.iter().filter(|node| node.ranks(pool, class) > 0);
    occupied.min_by_key(|node| Reverse(node.ranks(pool, class)))
}

fn spans(pool_ranks: &[u32], classes: usize) -> Vec<Span> {
    let mut spans = Vec::new();
    let mut pool_start = 0;
    for (pool, &ranks) in pool_ranks.iter().enumerate() {
        let boundary =
            |class: usize| pool_start + (u64::from(ranks) * class as u64).div_ceil(classes as u64);
        for class in 0..classes {
            let span = Span { pool, class, start: boundary(class), end: boundary(class + 1) };
            if span.start < span.end {
                spans.push(span);
            }
        }
        pool_start += u64::from(ranks);
    }
    spans
}

fn node(spans: &[Span], number: u64, per_node: u64) -> Node {
    let start = number * per_node;
    let end = start + per_node;
    let occupant = |span: &Span| {
        let ranks = span.end.min(end).saturating_sub(span.start.max(start)) as u32;
        (ranks > 0).then_some(Occupant { pool: span.pool, class: span.class, ranks })
    };
    Node { number, occupants: spans.iter().filter_map(occupant).collect() }
}
