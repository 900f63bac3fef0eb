//! The names that others rely on: of rules, of phases, and of transitions.

use shardlock_core::*;
use shardlock_simulator::{ChoiceSource, swarm::TransitionGenerator};

use crate::support::*;

#[test]
fn every_rule_is_found_by_its_name_and_explains_itself() {
    for &rule in Rule::ALL {
        assert_eq!(Rule::from_name(&rule.to_string()), Some(rule));
        let texts = [rule.summary(), rule.explanation(), rule.advice()];
        assert!(texts.iter().all(|text| text.split(' ').count() > 3), "{rule}");
    }
    assert_eq!(Rule::StaleKv.consequence().to_string(), "silently wrong");
}

#[test]
fn work_has_the_phase_of_its_role_and_a_move_has_none() {
    let job = Job::new();
    for (texts, phase) in [
        ("sync actor rollout; merge peft; unmerge peft; reload rollout", Some(Phase::WeightSync)),
        ("generate rollout", Some(Phase::Rollout)),
        ("validate rollout", Some(Phase::Validation)),
        ("forward actor; forward peft", Some(Phase::OldLogProbs)),
        (
            "forward ref; forward peft adapter=off; forward actor as=ref",
            Some(Phase::ReferenceLogProbs),
        ),
        ("forward critic; forward critic adapter=off", Some(Phase::Values)),
        ("forward solo; forward peft adapter=judge", Some(Phase::Reward)),
        ("backward critic; clip critic; step critic", Some(Phase::CriticUpdate)),
        ("backward actor; clip actor; step actor", Some(Phase::ActorUpdate)),
        ("save actor", Some(Phase::Save)),
        ("resume actor", Some(Phase::Resume)),
        ("load actor; gather actor; wait; trim", None),
    ] {
        for text in texts.split(';') {
            assert_eq!(job.parse(text).phase(job.machine.spec()), phase, "{text}");
        }
    }
}

#[test]
fn a_transition_reads_back_as_it_prints() {
    let job = Job::new();
    let mut choices = ChoiceSource::seeded(0);
    let mut read = 0;
    for _ in 0..500 {
        let transition =
            TransitionGenerator::new(&mut choices).next(&job.machine.unbounded(), &mut choices);
        let text = job.names.show(&transition).to_string();
        // Some name ids that the job does not have, and one sync has no text.
        if let Ok(parsed) = job.names.parse(&text)
            && !matches!(transition, Transition::Sync { options, .. } if options.only_adapter && options.only_weights)
        {
            assert_eq!(parsed, transition, "{text}");
            read += 1;
        }
    }
    assert!(read > 400, "{read}");
}
