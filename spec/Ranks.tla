------------------------------- MODULE Ranks -------------------------------
(* Two ranks, each with a machine of its own, whose callers may differ.     *)
(* A rank makes a move by itself. Before a collective the two vote.         *)
(* The second is of another class: its process takes two bytes more.        *)
EXTENDS Rules

Actor(verbs) == {<<verb, "actor", "">> : verb \in verbs}
Moves == Actor({"offload", "onload"})
Collectives == Actor({"generate", "backward", "clip", "step"})
Nothing == <<"", "", "">>
Floor(rank) == IF rank = 2 THEN 2 ELSE 0

\* How far a rank may get from the last point at which the two agreed.
ApartMax == 2

VARIABLES machines, \* Their states.
          apart,    \* What each has done since that point. A vote's digest stands for this.
          last,     \* What each did in the last action, for the replay.
          votes,    \* How a vote on each pair of collectives would end.
          setup     \* What both have yet to do before their callers are let loose.

Judged(s, rank, t) ==
    LET held == Held(s, {}) IN Verdict(s, {}, [held EXCEPT !.card = held.card + Floor(rank)], t)

After(s, t) == IF t = Nothing THEN s ELSE Committed(s, Ticket(t, Changes(s, t)))

Answers(states, rank) == {[asked |-> t, rule |-> Judged(states[rank], rank, t)] : t \in Collectives}

\* The first rank that refuses or that differs from the first, or 0 if the vote passes.
Blamed(done, one, two) ==
    IF one.rule # "ok" THEN 1
    ELSE IF two.rule # "ok" \/ Append(done[1], one.asked) # Append(done[2], two.asked) THEN 2
    ELSE 0

Vote(done, one, two) ==
    LET blamed == Blamed(done, one, two)
        goes   == blamed = 0 \/ ~On("ranks-diverge")
    IN  [asked  |-> <<one.asked, two.asked>>, rules |-> <<one.rule, two.rule>>, blamed |-> blamed,
         enters |-> <<goes /\ one.rule = "ok", goes /\ two.rule = "ok">>]

Votes(states, done) ==
    LET first == Answers(states, 1)
        second == Answers(states, 2)
    IN  UNION {{Vote(done, one, two) : two \in second} : one \in first}

Extended(done, t) == IF t = Nothing THEN done ELSE Append(done, t)
Trimmed(one, two) ==
    IF one # <<>> /\ two # <<>> /\ Head(one) = Head(two) THEN <<Tail(one), Tail(two)>> ELSE <<one, two>>

Run(one, two) ==
    /\ machines' = <<After(machines[1], one), After(machines[2], two)>>
    /\ apart' = Trimmed(Extended(apart[1], one), Extended(apart[2], two))
    /\ last' = <<one, two>>
    /\ votes' = Votes(machines', apart')

Init ==
    /\ machines = <<Start, Start>>
    /\ apart = << <<>>, <<>> >>
    /\ last = <<Nothing, Nothing>>
    /\ votes = {}
    /\ setup = << <<"load", "actor", "">>, <<"shard", "actor", "">>,
                  <<"build-optimizer", "actor", "">> >>

Prepare == setup # <<>> /\ Run(Head(setup), Head(setup)) /\ setup' = Tail(setup)

MoveAlone ==
    \E rank \in {1, 2} : \E t \in Moves :
        /\ setup = <<>> /\ Len(apart[rank]) < ApartMax
        /\ Judged(machines[rank], rank, t) = "ok"
        /\ Run(IF rank = 1 THEN t ELSE Nothing, IF rank = 2 THEN t ELSE Nothing)
        /\ UNCHANGED setup

Communicate ==
    \E vote \in votes :
        /\ setup = <<>> /\ vote.enters = <<TRUE, TRUE>>
        /\ Run(vote.asked[1], vote.asked[2])
        /\ UNCHANGED setup

Next == Prepare \/ MoveAlone \/ Communicate

-----------------------------------------------------------------------------

\* A rank enters a collective only with the other, and both enter the same one.
NoHang ==
    \A v \in votes : v.enters # <<FALSE, FALSE>> => v.enters = <<TRUE, TRUE>> /\ v.asked[1] = v.asked[2]

\* Ranks that communicate have their parts in the same places.
Alike == \A v \in votes : v.enters = <<TRUE, TRUE>> => machines[1] = machines[2]
=============================================================================
