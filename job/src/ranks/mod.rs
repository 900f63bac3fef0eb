//! The machines of a job whose ranks are not all alike.
//!
//! A machine is one rank's view, so each class of rank, such as a pipeline stage, has its own. That
//! settles the GPUs. A node's host memory is shared, though, and no class's machine sees a node with
//! ranks of several classes, or with the last ranks of one pool and the first of the next. Such a
//! node gets a machine too, whose ranks each hold the mean of what the real ones do. If a node has
//! six ranks that offload 10 GiB and two that offload 2 GiB, its machine has eight that offload
//! 8 GiB, and so counts the true 64 GiB at every moment.
//!
//! No machine depends on another. A schedule is checked on each in turn.

mod nodes;
mod sizes;

use std::fmt;
use std::sync::Arc;

use shardlock_core::{Machine, ModelId, ModelSpec, Spec};

use self::nodes::Node;
use crate::error::JobError;
use crate::range::{End, Range};

/// Far more than any pipeline has stages.
pub(crate) const CLASSES_MAX: usize = 1024;

/// Ranks that all hold the same amounts, such as those of one pipeline stage.
#[derive(Clone)]
pub struct RankClass {
    name: String,
    resize: Arc<Resize>,
}

type Resize = dyn Fn(ModelId, End, &mut ModelSpec) + Send + Sync;

/// Ranks that one machine stands for, at each end of the range.
#[derive(Clone, Debug)]
pub struct RankGroup {
    name: String,
    kind: GroupKind,
    /// Boxed at once, since every copy of one on the stack takes 25 KiB.
    machines: Range<Box<Machine>>,
}

/// What the ranks of a [`RankGroup`] have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupKind {
    /// They are a [`RankClass`]. Its machine judges their GPUs, and the host memory that they take
    /// on their fullest node.
    Class,
    /// They share a node. Its machine judges that node's host memory, and nothing about a GPU.
    Node,
}

impl RankClass {
    /// A class in which each model has the sizes and costs that `resize` gives it, starting from
    /// those of the job file. `resize` may change nothing else.
    pub fn new(
        name: impl Into<String>,
        resize: impl Fn(ModelId, End, &mut ModelSpec) + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), resize: Arc::new(resize) }
    }

    /// The only class of a job whose ranks are alike.
    pub(crate) fn all() -> Self {
        Self::new("all ranks", |_, _, _| {})
    }

    fn resized(&self, base: &Spec, end: End) -> Result<Spec, JobError> {
        let mut spec = base.clone();
        for ((id, original), model) in base.each_model().zip(&mut spec.models) {
            (self.resize)(id, end, model);
            if !sizes::differ_only_in_size(original, model) {
                let message = format!(
                    "the class of rank `{}` changes more than the sizes of model {}",
                    self.name,
                    id.index()
                );
                return Err(JobError::new(message).help("change the rest in the job file"));
            }
        }
        Ok(spec)
    }
}

impl fmt::Debug for RankClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RankClass").field(&self.name).finish()
    }
}

impl RankGroup {
    /// Its name in reports, such as `stage 0` or `node 1`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What its ranks have in common.
    pub fn kind(&self) -> GroupKind {
        self.kind
    }

    /// Its machine at the start of the job.
    pub fn machine(&self, end: End) -> &Machine {
        self.machines.get(end)
    }

    /// What that machine is told.
    pub fn spec(&self, end: End) -> &Spec {
        self.machine(end).spec()
    }
}

/// A job's classes of rank, laid out on nodes.
#[derive(Debug)]
pub(crate) struct Ranks {
    classes: Vec<RankClass>,
    nodes: Vec<Node>,
    /// One for each class, in order, and then those of nodes.
    groups: Vec<RankGroup>,
}

impl Ranks {
    pub(crate) fn new(
        base: &Range<Spec>,
        gpus_per_node: u32,
        classes: Vec<RankClass>,
        new_machine: &dyn Fn(Spec) -> Result<Box<Machine>, JobError>,
    ) -> Result<Self, JobError> {
        if !(1..=CLASSES_MAX).contains(&classes.len()) {
            let count = classes.len();
            let message = format!("a job has 1 to {CLASSES_MAX} classes of rank, not {count}");
            return Err(JobError::new(message));
        }
        let pool_ranks: Vec<u32> = base.low.pools.iter().map(|pool| pool.ranks).collect();
        let nodes = nodes::lay_out(&pool_ranks, classes.len(), gpus_per_node);
        let mut groups = Vec::new();
        for (index, class) in classes.iter().enumerate() {
            let machines = Range::try_from_fn(|end| {
                let mut spec = class.resized(base.get(end), end)?;
                place_pools(&mut spec, |pool| {
                    let node = nodes::fullest(&nodes, pool, index)?;
                    Some((node.number, node.ranks(pool, index)))
                });
                new_machine(spec)
            })?;
            let name = class.name.clone();
            groups.push(RankGroup { name, kind: GroupKind::Class, machines });
        }
        for node in nodes.iter().filter(|node| !is_seen_by_a_class(node, &nodes)) {
            let machines = Range::try_from_fn(|end| new_machine(node_spec(node, &groups, end)))?;
            let name = format!("node {}", node.number);
            groups.push(RankGroup { name, kind: GroupKind::Node, machines });
        }
        Ok(Self { classes, nodes, groups })
    }

    pub(crate) fn groups(&self) -> &[RankGroup] {
        &self.groups
    }

    pub(crate) fn envelope(&self, end: End) -> Spec {
        let mut spec = self.groups[0].spec(end).clone();
        for class in &self.groups[1..self.classes.len()] {
            for (model, other) in spec.models.iter_mut().zip(&class.spec(end).models) {
                sizes::raise(model, other);
                // The largest weights and the largest KV pool may be those of different classes.
                model.share = None;
            }
        }
        // Neighbouring pools that share any node are taken to share their fullest ones.
        let shares_with_previous = |pool: usize| {
            self.nodes.iter().any(|node| node.pool_ranks(pool - 1) > 0 && node.pool_ranks(pool) > 0)
        };
        place_pools(&mut spec, |pool| {
            let number = (1..=pool).filter(|&later| !shares_with_previous(later)).count();
            let ranks = self.nodes.iter().map(|node| node.pool_ranks(pool)).max()?;
            Some((number as u64, ranks))
        });
        spec
    }
}

/// Puts each pool on the node that `place` gives, with that many of its ranks. A pool that has no
/// place is alone on a node with one rank, which is the least that a machine can be told.
fn place_pools(spec: &mut Spec, place: impl Fn(usize) -> Option<(u64, u32)>) {
    let mut numbers = Vec::new();
    for (index, pool) in spec.pools.iter_mut().enumerate() {
        let place = place(index);
        let number = place.map(|(number, _)| number);
        let shared = numbers.iter().position(|known| number.is_some() && *known == number);
        pool.ranks_per_node = place.map_or(1, |(_, ranks)| ranks);
        pool.node = shared.unwrap_or(numbers.len()) as u8;
        if shared.is_none() {
            numbers.push(number);
        }
    }
}

/// Whether the machine of one class already has all of the ranks of `node` on one node.
fn is_seen_by_a_class(node: &Node, nodes: &[Node]) -> bool {
    let class = node.occupants.first().map_or(0, |occupant| occupant.class);
    node.occupants.iter().all(|occupant| {
        let fullest = nodes::fullest(nodes, occupant.pool, class);
        occupant.class == class && fullest.is_some_and(|fullest| fullest.number == node.number)
    })
}

/// The spec of a machine whose host memory is that of `node`.
fn node_spec(node: &Node, classes: &[RankGroup], end: End) -> Spec {
    let mut spec = classes[0].spec(end).clone();
    for (index, model) in spec.models.iter_mut().enumerate() {
        let occupants = node.of_pool(model.pool.index());
        let held: Vec<(&ModelSpec, u32)> = occupants
            .map(|occupant| (&classes[occupant.class].spec(end).models[index], occupant.ranks))
            .collect();
        model.share = None;
        if held.is_empty() {
            continue;
        }
        sizes::average(model, &held);
        if end == End::High {
            // Where one rank of each shard group loads the whole, it may be of the largest class.
            let wholes = held.iter().map(|(class, _)| class.sizes.weights.whole);
            model.sizes.weights.whole = wholes.max().unwrap_or_default();
        }
    }
    for pool in &mut spec.pools {
        pool.capacity = None;
    }
    place_pools(&mut spec, |pool| {
        let ranks = node.pool_ranks(pool);
        (ranks > 0).then_some((node.number, ranks))
    });
    spec
}
