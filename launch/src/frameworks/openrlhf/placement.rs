//! Which roles there are, and which GPUs each of them gets.

use super::names::{self, Flags, Group, Name};
use crate::Refusal;
use crate::recipe::builder::{JobBuilder, Nodes};
use crate::recipe::translation::ClusterKeys;

/// The GPUs of a node, where the roles are apart and none has more on one.
const NODE: u32 = 8;

/// Where one role's processes are.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub gpus: u32,
    /// The role whose GPUs it shares, if any.
    pub beside: Option<&'static str>,
}

pub(super) struct Placement {
    pub actor: Place,
    pub reference: Option<Place>,
    pub critic: Option<Place>,
    pub reward: Option<Place>,
    /// `None` where the actor generates for itself.
    pub engines: Option<Place>,
    pub is_asynchronous: bool,
}

impl Placement {
    /// Reads the placement, and sets the size of the cluster.
    pub(super) fn add(job: &mut JobBuilder<'_>, flags: Flags<'_>) -> Result<Self, Refusal> {
        let all = flags.is_on(names::COLOCATE_ALL)?;
        let is_asynchronous = flags.is_on(names::ASYNC)?;
        let has_critic = flags.word(names::ESTIMATOR)? == "gae";
        // That flag takes the two to GPUs of their own, even if all else is colocated.
        let pairs = has_critic && flags.is_on(names::COLOCATE_REWARD)?;
        let with_actor = |is_shared: bool| is_shared.then_some("actor");

        let mut placement = Self {
            actor: Place { gpus: gpus_of(flags, names::ACTOR_GROUP)?, beside: None },
            reference: None,
            critic: None,
            reward: None,
            engines: None,
            is_asynchronous,
        };
        if flags.number(names::KL)? > 0.0 {
            let beside = with_actor(all || flags.is_on(names::COLOCATE_REFERENCE)?);
            placement.reference = Some(place(job, flags, names::REFERENCE_GROUP, beside, true)?);
        }
        if has_critic {
            let beside = with_actor(all && !pairs);
            placement.critic = Some(place(job, flags, names::CRITIC_GROUP, beside, false)?);
        }
        if has_reward_model(job, flags) {
            let beside = if pairs { Some("critic") } else { with_actor(all) };
            placement.reward = Some(place(job, flags, names::REWARD_GROUP, beside, pairs)?);
        } else if pairs {
            // The two layouts are compared even where there is no reward model.
            place(job, flags, names::REWARD_GROUP, Some("critic"), true)?;
        }
        if let Some(count) = flags.positive(names::ENGINES)? {
            let gpus = count.saturating_mul(flags.count(names::ENGINE_RANKS)?);
            placement.engines = Some(Place { gpus, beside: with_actor(all && !is_asynchronous) });
        }
        placement.set_cluster(job, flags)?;
        placement.name_cluster_keys(job, flags);
        Ok(placement)
    }

    /// All that shares the actor's GPUs must be resized with it.
    fn name_cluster_keys(&self, job: &mut JobBuilder<'_>, flags: Flags<'_>) {
        let keys = |group: Group| ClusterKeys {
            nodes: flags.key(group.nodes),
            gpus_each: flags.key(group.gpus_each),
        };
        let is_with_actor = |place: Option<Place>| place.and_then(|it| it.beside) == Some("actor");
        let roles = [
            (self.reference, names::REFERENCE_GROUP),
            (self.critic, names::CRITIC_GROUP),
            (self.reward, names::REWARD_GROUP),
        ];
        let sharing = roles.into_iter().filter(|(place, _)| is_with_actor(*place));
        job.out.cluster_keys = Some(keys(names::ACTOR_GROUP));
        job.out.matching_cluster_keys = sharing.map(|(_, group)| keys(group)).collect();
        job.out.filling_engine_keys = is_with_actor(self.engines)
            .then(|| (flags.key(names::ENGINES), flags.key(names::ENGINE_RANKS)));
    }

    fn set_cluster(&mut self, job: &mut JobBuilder<'_>, flags: Flags<'_>) -> Result<(), Refusal> {
        let Group { nodes, gpus_each } = names::ACTOR_GROUP;
        let actor = Nodes { count: flags.count(nodes)?, gpus_each: flags.count(gpus_each)? };
        let mut others =
            [&mut self.reference, &mut self.critic, &mut self.reward, &mut self.engines];
        let own_gpus = others.iter().filter_map(|it| it.filter(|place| place.beside.is_none()));
        let apart = own_gpus.fold(0, |sum: u32, place| sum.saturating_add(place.gpus));
        job.out.gpus_apart = apart;
        let written = self.actor.gpus;
        if apart == 0 {
            job.set_cluster(Ok(actor))?;
        } else {
            job.set_cluster(Ok(Nodes { count: 1, gpus_each: written.saturating_add(apart) }))?;
            job.out.file.cluster.gpus_per_node = Some(actor.gpus_each.max(NODE).min(job.gpus()));
        }
        let left = job.gpus().checked_sub(apart).filter(|left| *left > 0);
        self.actor.gpus = left.ok_or_else(|| {
            let reason = format!("the other roles take {apart} of the {} GPUs", job.gpus());
            flags.keys.bad(flags.key(gpus_each), reason)
        })?;
        if self.actor.gpus != written {
            job.assume(format!(
                "the actor and all that shares its GPUs have {} of them",
                self.actor.gpus
            ));
            for place in others.iter_mut().filter_map(|it| it.as_mut()) {
                if place.beside == Some("actor") {
                    place.gpus = self.actor.gpus;
                }
            }
        }
        Ok(())
    }
}

fn gpus_of(flags: Flags<'_>, group: Group) -> Result<u32, Refusal> {
    Ok(flags.count(group.nodes)?.saturating_mul(flags.count(group.gpus_each)?))
}

/// A role that shares another's GPUs cannot have more of them, and where `must_match` OpenRLHF
/// asserts that the two are laid out alike.
fn place(
    job: &mut JobBuilder<'_>,
    flags: Flags<'_>,
    group: Group,
    beside: Option<&'static str>,
    must_match: bool,
) -> Result<Place, Refusal> {
    let gpus = gpus_of(flags, group)?;
    let Some(role) = beside else { return Ok(Place { gpus, beside }) };
    let host = if role == "actor" { names::ACTOR_GROUP } else { names::CRITIC_GROUP };
    let host_gpus = gpus_of(flags, host)?;
    if !must_match && gpus <= host_gpus {
        return Ok(Place { gpus, beside });
    }
    let pairs: [(Name, Name); 2] = [(group.nodes, host.nodes), (group.gpus_each, host.gpus_each)];
    for (own, hosts) in pairs {
        let needed = flags.count(hosts)?;
        if flags.count(own)? != needed {
            let message = format!(
                "a role that shares the {role}'s GPUs needs the {role}'s {}, which is {needed}",
                flags.key(hosts)
            );
            job.add_conflict(message, flags.set(own, needed));
        }
    }
    Ok(Place { gpus: host_gpus, beside })
}

fn has_reward_model(job: &mut JobBuilder<'_>, flags: Flags<'_>) -> bool {
    if flags.is_set(names::REMOTE_REWARD) || flags.is_set(names::AGENT) {
        return false;
    }
    if !flags.is_set(names::REWARD) {
        job.assume(format!(
            "OpenRLHF needs --{} or --{}; without either, rewards are taken to need no GPU",
            flags.key(names::REWARD),
            flags.key(names::REMOTE_REWARD)
        ));
    }
    flags.is_set(names::REWARD)
}
