//! The ticket protocol, where the simulator does not go.

use shardlock_core::*;

use crate::support::*;

#[test]
fn a_ticket_of_another_machine_is_refused_and_changes_nothing() {
    type Other = (fn(&mut Spec), &'static str, &'static str);
    // Each has the serial of the ticket that is open here, and differs from it in one thing.
    let others: [Other; 3] = [
        (|_| {}, "shard actor; fill actor", "offload actor async"),
        (
            |spec| spec.models[0].sizes.weights.shard = Bytes(11),
            "shard actor; fill actor",
            "offload actor",
        ),
        (|_| {}, "shard actor; trim", "offload actor"),
    ];
    for (change, before, text) in others {
        let mut job = Job::new();
        let own = job.run("shard actor; fill actor").begin("offload actor");
        let foreign = Job::with(change).run(before).begin(text);
        let untouched = job.machine.clone();
        assert_eq!(foreign.serial(), own.serial());
        assert_eq!(
            job.machine.commit(foreign, Observed::Nothing).unwrap_err().rule,
            Rule::IllegalTransition
        );
        assert_eq!(job.machine, untouched);
        assert_eq!(job.machine.commit(own, Observed::Nothing), Ok(()));
    }
}

#[test]
fn an_abandoned_ticket_cannot_be_handed_back() {
    let mut job = Job::new();
    let [cancelled, failed] = ["load actor", "load ref"].map(|text| job.begin(text));
    job.machine.abandon();
    assert!(job.machine.cancel(cancelled).is_err() && job.machine.fail(failed).is_err());
}

#[test]
fn a_job_is_not_revised_while_a_ticket_is_open() {
    let mut job = Job::new();
    let spec = job.machine.spec().clone();
    let ticket = job.begin("trim");
    assert_eq!(job.machine.revise(spec.clone()), Err(ReviseError::TicketOpen));
    job.machine.cancel(ticket).unwrap();
    assert_eq!(job.machine.revise(spec), Ok(()));
}

#[test]
fn a_proposal_is_a_vote_and_a_begin() {
    for text in ["load actor", "forward actor"] {
        let mut apart = Job::new().machine;
        let mut together = Job::new().machine;
        let transition = Job::new().parse(text);
        assert_eq!(together.propose(transition), (apart.vote(transition), apart.begin(transition)));
    }
}

/// Otherwise `check` would search two states for every one.
#[test]
fn an_actor_that_validates_keeps_no_prefix_cache() {
    let mut job = Job::new();
    let before = job.run(INIT).run("start rollout; validate rollout").machine.state().clone();
    assert_eq!(job.run("validate actor").machine.state(), &before);
}

#[test]
fn a_sync_replaces_the_weights_that_an_adapter_was_merged_into() {
    let adapter = Adapter::new(Role::Reference, Size::default());
    let mut job = Job::with(|spec| spec.models[2].adapters.extend([adapter]));
    job.run(INIT).run("load ref; shard ref; merge ref; sync actor ref");
    assert_eq!(job.check("unmerge ref").unwrap_err().rule, Rule::IllegalTransition);
}

#[test]
fn a_failed_staged_save_takes_back_only_what_it_held() {
    let adapter = Adapter::new(Role::Reference, Size::split(Bytes(2), 2));
    let mut job = Job::with(|spec| {
        spec.models[2].adapters.extend([adapter]);
        spec.models[2].refreshed = true;
    });
    job.run(INIT).run(TRAIN).run("load ref; shard ref; sync actor ref; save ref staged");
    let wait = job.begin("wait");
    job.machine.fail(wait).unwrap();
    assert_eq!(job.check("discard ref").err(), None);
}

#[test]
fn the_wait_for_a_staged_save_does_not_overlap_a_move_of_its_optimizer() {
    let mut job = Job::new();
    let _offload =
        job.run(INIT).run(TRAIN).run("save actor staged").begin("offload actor.optimizer");
    assert_eq!(job.check("wait actor").unwrap_err().rule, Rule::CopyInFlight);
}

#[test]
fn a_witnessed_breach_happens() {
    let mut job = Job::new();
    let breach = job.run("shard actor").machine.witness(Transition::backward(ACTOR));
    assert_eq!(breach.unwrap_err().rule, Rule::UndefinedWeights);
    assert_eq!(job.machine.gpu_bytes(POOL), Bytes(17));
}

#[test]
fn a_vote_shows_a_different_past_however_alike_the_states() {
    let vote = |ended: &str, open: &str| {
        let mut job = Job::new();
        let _ticket = job.run(ended).begin(open);
        Vote::from_bytes(job.machine.vote(Transition::Trim).to_bytes())
    };
    let ours = vote("load actor; load ref", "load critic");
    assert_eq!(Vote::tally([ours, ours]), Ok(()));
    for theirs in [
        vote("load ref; load actor", "load critic"),
        vote("load actor; load ref", "load solo"),
        vote("load actor; load critic", "load ref"),
    ] {
        assert_eq!(
            Vote::tally([ours, theirs]).unwrap_err().facts,
            Facts::Rank { rank: 1, refused: None }
        );
    }
}

#[test]
fn ranks_agree_in_whatever_order_their_tickets_end() {
    let votes = [[0, 1], [1, 0], [2, 0]].map(|ends| {
        let mut job = Job::new();
        let mut tickets = ["load actor", "load ref"].map(|text| Some(job.begin(text)));
        for ticket in ends.into_iter().filter_map(|index| tickets.get_mut(index)?.take()) {
            job.machine.commit(ticket, Observed::Nothing).unwrap();
        }
        job.machine.vote(Transition::Trim)
    });
    assert_eq!(Vote::tally(votes), Ok(()));
}

#[test]
fn a_rank_with_no_ticket_to_spare_votes_against() {
    let mut full = Job::new();
    let mut ahead = Job::new();
    let _open = [(); limits::TICKETS_MAX].map(|()| full.begin("trim"));
    let [first, _open @ ..] = [(); limits::TICKETS_MAX].map(|()| ahead.begin("trim"));
    ahead.machine.commit(first, Observed::Nothing).unwrap();
    let votes = [&full, &ahead].map(|job| job.machine.vote(Transition::Trim));
    assert!(Vote::tally(votes).is_err() && Vote::tally([votes[1]; 2]).is_ok());
    assert_eq!(full.machine.propose(Transition::Trim).0, votes[0]);
}

#[test]
fn chunks_whose_offload_fails_are_still_on_the_gpu() {
    let mut job = Job::with(|spec| spec.pools[0].offload_chunk = Bytes(2));
    let before = job.run("load actor; shard actor").machine.part(ACTOR.part(Part::Weights));
    let ticket = job.run("offload actor chunks=2 async").begin("wait");
    job.machine.fail(ticket).unwrap();
    assert_eq!(job.machine.part(ACTOR.part(Part::Weights)), before);
}
