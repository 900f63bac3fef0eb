//! A real machine for the job that the model describes, driven by the model's actions.

use shardlock_core::{Adapter, Streaming};
use shardlock_core::{Bytes, CardCopy, HostCopy, Machine, ModelSpec, Names, Observed, PartState};
use shardlock_core::{Pending, Pool, PoolId, Role, Size, Sizes, Spec, Ticket, Transition};

use crate::Result;
use crate::graph::{Action, Held, Node, Part, Parts};

pub(crate) struct Run<'a> {
    pub(crate) machine: Machine,
    names: &'a Names,
    tickets: Vec<Ticket>,
}

/// The job that `Rules.tla` calls `name`.
pub(crate) fn job(name: &str) -> Result<(Machine, Names)> {
    let mut spec = Spec::colocated(Pool::new(2, Bytes(10)));
    spec.host_capacity = Some(Bytes(13));
    let weights = Size::split(Bytes(4), 2);
    let sizes = Sizes::trained(weights, Bytes(2), Bytes(4));
    let mut actor = ModelSpec::new(Role::Actor, 2, sizes);
    actor.tied = true;
    actor.clipped = true;
    actor.costs.backward.working = Bytes(1);
    actor.costs.sync.buffers = Bytes(1);
    let actor = spec.add(actor)?;
    let sizes = Sizes::engine(Size::split(Bytes(2), 2), Bytes(3));
    spec.add(ModelSpec::engine(actor, 2, sizes))?;
    let mut names = Names::default();
    names.add_model("actor")?;
    names.add_model("rollout")?;
    match (name, &mut spec.models[..]) {
        ("plain", _) => spec.pools[0].offload_chunk = Bytes(1),
        ("pausing", [actor, _]) => {
            actor.preallocates = true;
            actor.backups = 1;
            actor.sizes.built_optimizer = Bytes(1);
            actor.sizes.host_optimizer = Bytes(1);
            spec.host_capacity = Some(Bytes(15));
        }
        ("async", [_, engine]) => {
            engine.strict_moves = true;
            engine.max_lag = 1;
            engine.costs.generate.working = Bytes(1);
            spec.pools[0].capacity = Some(Bytes(14));
        }
        ("lora", [model, _]) => {
            model.adapters.extend([Adapter::new(Role::Actor, Size::split(Bytes(2), 2))]);
            model.streaming = Streaming::Optimizer;
            names.add_adapter(actor, "lora")?;
            spec.pools[0].capacity = Some(Bytes(14));
        }
        _ => return Err(format!("there is no job called `{name}`").into()),
    }
    Ok((Machine::new(spec)?, names))
}

impl<'a> Run<'a> {
    pub(crate) fn new(machine: Machine, names: &'a Names) -> Self {
        Self { machine, names, tickets: Vec::new() }
    }

    pub(crate) fn take(&mut self, action: Action, text: &str) -> Result<()> {
        match action {
            Action::Check | Action::OfRanks => {}
            Action::Begin => self.tickets.push(self.machine.begin(parse(self.names, text)?)?),
            Action::Commit => {
                let ticket = self.hand_back(text)?;
                self.machine.commit(ticket, Observed::Nothing)?;
            }
            Action::Fail => self.hand_back(text).and_then(|it| Ok(self.machine.fail(it)?))?,
            Action::Cancel => self.hand_back(text).and_then(|it| Ok(self.machine.cancel(it)?))?,
        }
        Ok(())
    }

    /// Compares parts, bytes, phases and verdicts with the model's.
    pub(crate) fn compare(&self, node: &Node) -> Result<()> {
        let Self { machine, names, .. } = self;
        compare_parts(machine, names, &node.machine)?;
        let card = machine.gpu_bytes(PoolId(0)).0;
        let host = machine.host_bytes(PoolId(0)).0;
        agree("the ledger", &node.ledger, &Held { card, host })?;
        for ticket in &node.tickets {
            let phase = self.tickets[self.find(&ticket.transition.0)?].effects().phase();
            let phase = phase.map_or("none".to_owned(), |phase| names.show(&phase).to_string());
            agree("the phase", &ticket.phase, &phase)?;
        }
        for verdict in &node.verdicts {
            let mut tried = machine.clone();
            let refusal = tried.begin(parse(self.names, &verdict.transition.0)?).err();
            let rule = refusal.map_or("ok", |violation| violation.rule.name());
            agree(&verdict.transition.0, &verdict.rule.as_str(), &rule)?;
            if refusal.is_some() && tried != *machine {
                return Err(format!("refusing `{}` changed it", verdict.transition.0).into());
            }
        }
        Ok(())
    }

    fn find(&self, text: &str) -> Result<usize> {
        let transition = parse(self.names, text)?;
        let index = self.tickets.iter().position(|it| it.effects().transition() == transition);
        Ok(index.ok_or_else(|| format!("`{text}` has no open ticket"))?)
    }

    fn hand_back(&mut self, text: &str) -> Result<Ticket> {
        Ok(self.tickets.swap_remove(self.find(text)?))
    }
}

pub(crate) fn parse(names: &Names, text: &str) -> Result<Transition> {
    Ok(names.parse(text).map_err(|error| error.to_string())?)
}

pub(crate) fn compare_parts(machine: &Machine, names: &Names, model: &Parts) -> Result<()> {
    machine.spec().parts().try_for_each(|id| {
        let name = names.show(&id).to_string();
        agree(&name, &model.part.get(&name), &Some(&describe(machine.part(id))))
    })
}

pub(crate) fn agree<T: PartialEq + std::fmt::Debug>(what: &str, model: &T, core: &T) -> Result<()> {
    if model == core {
        return Ok(());
    }
    Err(format!("they differ on {what}: the model has {model:?}, and core {core:?}").into())
}

fn describe(part: PartState) -> Part {
    let card = match part.card {
        None => "none",
        Some(CardCopy::Shard) => "shard",
        Some(CardCopy::Gathered) => "gathered",
        Some(_) => "whole",
    };
    let host = match part.host {
        None => "none",
        Some(HostCopy::Shard) => "shard",
        Some(_) => "whole",
    };
    let pending = match part.pending {
        None => "none",
        Some(Pending::Offload) => "offload",
        Some(Pending::Save) => "save",
        Some(Pending::Generate) => "generate",
        Some(_) => "onload",
    };
    let contents = format!("{:?}", part.contents).to_lowercase();
    Part {
        card: card.into(),
        host: host.into(),
        contents,
        pending: pending.into(),
        absent: part.absent_chunks,
        hosted: part.host_chunks,
    }
}
