//! What the reference model does not judge: traffic, who holds the memory, and limits at their edges.

use shardlock_core::*;

use crate::support::*;

#[test]
fn traffic_is_what_crosses_the_link_of_the_busiest_rank() {
    let streamed = "load streamed; shard streamed; build-optimizer streamed; backward streamed";
    for (before, script, up, down) in [
        ("", "load actor", 0, 0),
        ("", "load actor; shard actor", 20, 0),
        ("", "load actor by=all; shard actor", 10, 0),
        ("", "shard actor", 0, 0),
        ("", "shard streamed", 0, 0),
        ("", "shard actor; fill actor", 10, 0),
        ("", "load actor; fill actor", 0, 0),
        ("", "load streamed; shard streamed", 20, 10),
        ("", "start rollout", 10, 0),
        ("", "start rollout weights=dummy", 0, 0),
        ("start rollout", "reload rollout", 10, 0),
        ("start rollout", "sleep rollout", 0, 10),
        ("start rollout", "sleep rollout level=2; wake rollout", 0, 0),
        (INIT, "offload actor", 0, 10),
        (INIT, "offload actor; onload actor", 10, 0),
        (INIT, "offload actor; onload actor; offload actor", 0, 0),
        (INIT, "backward actor", 0, 0),
        (INIT, "backward actor; step actor", 0, 0),
        (INIT, "backward actor; step actor; save actor", 0, 23),
        (INIT, "offload actor; save actor", 0, 0),
        (INIT, "resume actor", 23, 0),
        (INIT, "start rollout; offload actor; sync actor rollout via=host", 10, 0),
        ("", streamed, 20, 7),
        (streamed, "backward streamed", 27, 7),
        (streamed, "forward streamed", 10, 0),
        (streamed, "clip streamed", 7, 0),
        (streamed, "step streamed", 17, 23),
    ] {
        let traffic = Job::new().run(before).check(script).unwrap().traffic();
        assert_eq!(traffic, Traffic { up: Bytes(up), down: Bytes(down) }, "{script}");
    }
    let mut alone = Job::with(|spec| spec.models[5].shards = 1);
    assert_eq!(alone.check("load streamed; shard streamed").unwrap().traffic(), Traffic::default());
}

#[test]
fn holdings_name_every_byte_and_since_when() {
    let mut job = Job::with(|spec| {
        (spec.pools[0].floor, spec.pools[0].allocator) = (Bytes(3), Allocator::Caching);
        spec.models[1].floor = Bytes(4);
    });
    job.run(INIT).run("start rollout; sleep rollout; backward actor; discard actor.grads");
    let listed = |holding: Holding| {
        (job.names.show(&holding.holder).to_string(), holding.bytes.0, holding.since)
    };
    let card: Vec<_> = job.machine.gpu_holdings(POOL).map(listed).collect();
    let expected = [
        ("actor.weights", 10, Some(Tick(1))),
        ("process floor of rollout", 4, None),
        ("process floor", 3, None),
        ("cached blocks", 7, None),
    ];
    assert_eq!(card, expected.map(|(name, bytes, since)| (name.to_owned(), bytes, since)));
    assert_eq!(job.machine.gpu_bytes(POOL), Bytes(24));
    let host: Vec<_> = job.machine.host_holdings(POOL).map(listed).collect();
    assert_eq!(host, [("rollout.weights".to_owned(), 20, Some(Tick(4)))]);
}

#[test]
fn a_budget_is_met_to_the_byte_and_an_overflow_never_fits() {
    for (capacity, kv, needed) in
        [(Some(60), 50, None), (Some(59), 50, Some(60)), (None, u64::MAX - 1, Some(u64::MAX))]
    {
        let mut job = Job::with(|spec| {
            (spec.pools[0].capacity, spec.models[1].sizes.kv) = (capacity.map(Bytes), Bytes(kv));
        });
        let capacity = capacity.map_or(Bytes::MAX, Bytes);
        let facts =
            needed.map(|needed| Facts::Budget { pool: POOL, needed: Bytes(needed), capacity });
        assert_eq!(job.check("start rollout").err().map(|violation| violation.facts), facts);
    }
}

#[test]
fn a_full_node_is_blamed_on_the_pool_that_asks_for_more() {
    let mut job = Job::with(|spec| {
        spec.pools.push(spec.pools[0]).unwrap();
        (spec.models[0].pool, spec.host_capacity) = (PoolId(1), Some(Bytes(19)));
    });
    let facts = Facts::Budget { pool: PoolId(1), needed: Bytes(20), capacity: Bytes(19) };
    assert_eq!(job.check("load actor").unwrap_err().facts, facts);
}

#[test]
fn an_unbounded_machine_has_no_limit_of_any_kind() {
    let job = Job::with(|spec| {
        spec.host_capacity = Some(Bytes(1));
        (spec.pools[0].capacity, spec.models[1].share) = (Some(Bytes(1)), Some(Bytes(1)));
    });
    let mut unbounded = Job { machine: job.machine.unbounded(), ..job };
    assert_eq!(unbounded.run("start rollout; load actor").machine.gpu_bytes(POOL), Bytes(60));
}

#[test]
fn a_leak_stays_charged_until_the_backend_frees_it() {
    let mut job = Job::new();
    job.run(INIT);
    for (text, before, after, expected, held) in
        [("offload actor", 10, 4, 0, 4), ("trim", 4, 0, 4, 0)]
    {
        let ticket = job.begin(text);
        let [before, after, expected] = [before, after, expected].map(Bytes);
        let mismatch =
            job.machine.commit(ticket, Observed::Card { pool: POOL, before, after }).unwrap_err();
        assert_eq!(mismatch.facts, Facts::Mismatch { expected, observed: after });
        assert_eq!(job.machine.gpu_bytes(POOL), Bytes(held));
    }
}
