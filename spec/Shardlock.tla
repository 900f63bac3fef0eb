----------------------------- MODULE Shardlock -----------------------------
(* The ticket protocol around Rules, under a caller who may try anything.   *)
EXTENDS Truth, FiniteSets

Actor(verbs) == {<<verb, "actor", "">> : verb \in verbs}
Engine(verbs) == {<<verb, "rollout", "">> : verb \in verbs}
Wait == <<"wait", "", "">>
Sync == <<"sync", "actor", "rollout">>
KeepKv == <<"sync", "actor", "rollout keep-kv">>
SendAdapter == <<"sync", "actor", "rollout only=adapter">>
ViaHost == <<"sync", "actor", "rollout via=host">>
Update == Actor({"backward", "clip", "step"})

Transitions ==
    CASE Focus = "placement" ->
            Actor({"load", "shard", "fill", "tie", "onload", "offload", "gather", "reshard",
                   "discard", "generate", "forward", "build-optimizer"})
            \cup {<<"load", "actor", "by=shard">>, <<"onload", "actor", "async">>,
                  <<"onload", "actor", "host=drop">>, <<"offload", "actor", "async">>, Wait}
      [] Focus = "update" ->
            Update \cup Actor({"load", "shard", "discard", "build-optimizer", "reset-optimizer"})
            \cup Actor({"save", "resume"}) \cup {<<"discard", G, "">>}
      [] Focus = "checkpoint" ->
            Update \cup Actor({"fill", "offload", "onload", "save", "resume"})
            \cup {<<"save", "actor", "async">>, <<"discard", O, "">>, Wait}
      [] Focus = "rollout" ->
            Update \cup Engine({"start", "sleep", "generate", "validate"}) \cup Actor({"forward"})
            \cup {<<"start", "rollout", "weights=dummy">>, <<"sleep", "rollout", "level=2">>,
                  <<"wake", E, "">>, <<"wake", K, "">>, Sync, KeepKv}
      [] Focus = "tickets" ->
            Engine({"sleep", "wake", "generate"}) \cup Actor({"offload", "onload", "resume"})
            \cup {<<"offload", O, "async">>, <<"onload", O, "host=drop">>, KeepKv, Wait}
      [] Focus = "chunks" ->
            Update \cup Actor({"onload", "save"})
            \cup {<<"offload", "actor", "chunks=1">>, <<"offload", O, "chunks=1 async">>,
                  <<"offload", O, "chunks=3">>, <<"offload", O, "">>, <<"onload", O, "async">>,
                  <<"onload", O, "host=drop">>, Wait}
      [] Focus = "pause" ->
            Update \cup Actor({"backup", "pause", "unpause", "offload", "onload", "save"})
            \cup Actor({"build-optimizer"})
            \cup {<<"offload", G, "">>, <<"onload", G, "">>, Sync, ViaHost}
      [] Focus = "async" ->
            Update \cup Engine({"generate", "abort", "sleep", "wake"})
            \cup {<<"generate", "rollout", "async">>, <<"sleep", K, "">>, <<"wake", K, "">>,
                  Sync, KeepKv, Wait}
      [] Focus = "roles" ->
            Update \cup Actor({"generate", "forward", "resume", "merge"})
            \cup Engine({"forward", "build-optimizer", "backward", "step"})
            \cup {<<"forward", "actor", "as=ref">>, SendAdapter}
      [] Focus = "adapter" ->
            Update \cup Actor({"forward", "merge", "unmerge"}) \cup Engine({"generate"})
            \cup {<<"forward", "actor", "adapter=off">>, <<"backward", "actor", "adapter=off">>,
                  <<"forward", "actor", "adapter=off as=actor">>, <<"onload", O, "">>,
                  <<"offload", O, "">>, Sync, SendAdapter}

\* What has run before the caller is let loose.
Setup ==
    LET sharded == << <<"load", "actor", "">>, <<"shard", "actor", "">> >>
        ready   == sharded \o << <<"generate", "actor", "">> >>
        built   == ready \o << <<"build-optimizer", "actor", "">> >>
        stepped == built \o << <<"backward", "actor", "">>, <<"clip", "actor", "">>,
                               <<"step", "actor", "">> >>
    IN CASE Focus = "placement"  -> <<>>
         [] Focus = "update"     -> ready
         [] Focus \in {"checkpoint", "roles"} -> built
         [] Focus = "rollout"    -> sharded \o << <<"build-optimizer", "actor", "">> >>
         [] Focus = "tickets"    -> stepped \o << <<"start", "rollout", "">> >>
         [] Focus = "chunks"     -> stepped
         [] Focus = "pause"      -> built \o << <<"start", "rollout", "">>, <<"sleep", K, "">> >>
         [] Focus \in {"async", "adapter"} -> built \o << <<"start", "rollout", "">> >>

TicketsMax == IF Focus = "tickets" THEN 3 ELSE 1

VARIABLES machine,  \* Its state.
          tickets,  \* Those that are open.
          ledger,   \* Bytes on a card and on the node, open tickets included.
          verdicts, \* What `check` says to each transition; empty until it is asked.
          setup,    \* What is left of Setup.
          truth

Init ==
    /\ machine = Start
    /\ tickets = {}
    /\ ledger = Held(Start, {})
    /\ verdicts = {}
    /\ setup = Setup
    /\ truth = Beginning

\* `check` is pure, and a refusal is all that a refused transition does.
Check ==
    /\ verdicts = {}
    /\ Cardinality(tickets) < (IF setup = <<>> THEN TicketsMax ELSE 1)
    /\ verdicts' = {[transition |-> t, rule |-> Verdict(machine, tickets, ledger, t)] :
                       t \in IF setup = <<>> THEN Transitions ELSE {Head(setup)}}
    /\ UNCHANGED <<machine, tickets, ledger, setup, truth>>

Begin ==
    \E verdict \in verdicts :
        /\ verdict.rule = "ok"
        /\ \A ticket \in tickets : ticket.transition # verdict.transition
        /\ tickets' = LET t == verdict.transition IN tickets \cup {Ticket(t, Changes(machine, t))}
        /\ ledger' = Held(machine, tickets')
        /\ verdicts' = {}
        /\ UNCHANGED <<machine, setup, truth>>

Close(ticket) ==
    /\ tickets' = tickets \ {ticket}
    /\ ledger' = Held(machine', tickets')
    /\ UNCHANGED verdicts

Commit ==
    \E ticket \in tickets :
        /\ verdicts = {}
        /\ machine' = Committed(machine, ticket)
        /\ truth' = Done(truth, machine, ticket.transition, machine')
        /\ setup' = IF setup = <<>> THEN setup ELSE Tail(setup)
        /\ Close(ticket)

Fail ==
    \E ticket \in tickets :
        /\ verdicts = {} /\ setup = <<>>
        /\ machine' = Failed(machine, ticket)
        /\ truth' = Botched(truth, machine, ticket.transition, machine')
        /\ UNCHANGED setup
        /\ Close(ticket)

Cancel ==
    \E ticket \in tickets :
        /\ verdicts = {} /\ setup = <<>>
        /\ machine' = machine
        /\ UNCHANGED <<setup, truth>>
        /\ Close(ticket)

Next == Check \/ Begin \/ Commit \/ Fail \/ Cancel

-----------------------------------------------------------------------------

Fits == ledger.card <= CardCapacity /\ ledger.host <= HostCapacity

NeverWhole == machine.part[W].card # "whole"

Exclusive == \A a \in tickets : \A c \in a.changes : c.part \notin Locked(tickets \ {a})

\* Nothing that is allowed does harm.
Sound ==
    \A v \in verdicts :
        v.rule = "ok" => ~Harms(truth, machine, v.transition) /\ ~Crashes(truth, machine, v.transition)

\* A pass or a sync that is refused for what its weights hold would have done harm. The machine
\* gives up a backup when a step fails, although that is still whole.
Precise ==
    \A v \in verdicts :
        (/\ v.rule \in {"undefined-weights", "lost-update", "stale-rollout", "stale-kv",
                        "stale-backup", "wrong-role"}
         /\ v.transition[1] \in {"generate", "validate", "forward", "sync", "wait"}
         /\ ~(v.transition = ViaHost /\ machine.part[W].contents = "undefined"))
        => Harms(truth, machine, v.transition)
=============================================================================
