------------------------------- MODULE Rules -------------------------------
(* What each transition does, and when it is refused. Nothing here is a     *)
(* variable: `s` is a machine's state and `open` the set of its tickets.    *)
(*                                                                          *)
(* The job is an actor and its engine on two cards of one node. The actor   *)
(* has tied weights and clips its gradients; the engine's max_lag is 0.     *)
(* Three focuses have a job of their own, as Pausing, Async and Lora say.   *)
(* A transition is its text form: <<verb, object, options>>.                *)
EXTENDS Naturals, Sequences

CONSTANT Focus  \* Which transitions the caller tries. All at once are too many states.
CONSTANT Waived \* Rules that are switched off, to show that each is needed.

\* The actor is slime's: it preallocates, has optimizer state on the CPU, and has a backup.
Pausing == Focus = "pause"
\* The engine has strict moves and a max_lag of 1, and generating takes memory.
Async == Focus = "async"
\* The actor trains an adapter, and its optimizer is under CPU offload.
Lora == Focus = "adapter"

W == "actor.weights"
G == "actor.grads"
O == "actor.optimizer"
E == "rollout.weights"
K == "rollout.kv"
A == "actor.lora"
Parameters == IF Lora THEN {W, A} ELSE {W}
Trained == IF Lora THEN A ELSE W
Parts == Parameters \cup {G, O, E, K}
Streamed(p) == Lora /\ p = O

\* A chunk is one byte. `absent` of the last have left a card that still has the others, and the host
\* has only the last `hosted`. Zero is all of them.
Meta == [card |-> "none", host |-> "none", contents |-> "undefined", pending |-> "none",
         absent |-> 0, hosted |-> 0]

Start == [job       |-> IF Pausing THEN "pausing" ELSE IF Async THEN "async"
                        ELSE IF Lora THEN "lora" ELSE "plain",
          part      |-> [p \in Parts |-> Meta],
          optimizer |-> "none",  \* or "live", or "stale": built for other parameters
          dropped   |-> FALSE,   \* saved optimizer state was thrown away
          unread    |-> FALSE,   \* a resume found no optimizer for the checkpoint's state
          saved     |-> "whole", \* that state, or why it has none: "unbuilt" or "dropped"
          outdated  |-> FALSE,   \* the gradients are from before a resume
          untied    |-> FALSE,
          merged    |-> FALSE,   \* the adapter is added into the actor's weights
          received  |-> "plain", \* or "merged": the weights that the engine was last sent
          clipped   |-> FALSE,
          trained   |-> FALSE,
          batch     |-> "none",  \* or "fresh", or "used": the actor has changed since
          started   |-> FALSE,
          paused    |-> FALSE,
          lag       |-> "fresh", \* of the engine's weights: see Older
          cache     |-> "none"]  \* or the lag of its oldest entry

-----------------------------------------------------------------------------
(* One part. *)

Exists(x) == x.card # "none" \/ x.host # "none"
OnCard(x) == x.card # "none" /\ x.pending # "offload"
IsSplit(x) == x.absent > 0 /\ ~OnCard(x)
NoHost(x) == [x EXCEPT !.host = "none", !.hosted = 0]
NewOnCard == [Meta EXCEPT !.card = "shard"]
NewOnHost == [Meta EXCEPT !.host = "shard"]

\* Gradients and optimizer state that are allocated, and that nothing has written.
Unused(x) == [x EXCEPT !.contents = "source"]
HasValues(x) == Exists(x) /\ x.contents # "source"

\* A write on the card outdates the host copy, so that is freed.
Written(x, contents) ==
    [(IF x.card = "none" THEN x ELSE NoHost(x)) EXCEPT !.contents = contents]

Saved(x) == IF x.contents = "trained" THEN [x EXCEPT !.contents = "copied"] ELSE x

Finished(x) ==
    CASE x.pending = "offload" -> [x EXCEPT !.pending = "none", !.card = "none"]
      [] x.pending = "onload"  -> [x EXCEPT !.pending = "none", !.absent = 0]
      [] x.pending = "save"    -> Saved([x EXCEPT !.pending = "none"])
      [] OTHER                 -> [x EXCEPT !.pending = "none"]

\* When a pending copy fails, only its source is left.
Unfinished(x) ==
    CASE x.pending = "onload"  -> [x EXCEPT !.pending = "none", !.card = "none"]
      [] x.pending = "offload" -> NoHost([x EXCEPT !.pending = "none", !.absent = 0])
      [] OTHER                 -> [x EXCEPT !.pending = "none"]

Onloaded(x, option) ==
    IF OnCard(x) \/ ~Exists(x) THEN x
    ELSE LET begun == [x EXCEPT !.card = x.host, !.pending = "onload"]
         IN  IF option = "async" THEN begun
             ELSE IF option = "host=drop" THEN NoHost(Finished(begun)) ELSE Finished(begun)

Chunks(option) ==
    CASE option \in {"chunks=1", "chunks=1 async"} -> 1 [] option = "chunks=3" -> 3 [] OTHER -> 0

\* More of a split part never leaves in the background.
Offloaded(x, option) ==
    LET n      == Chunks(option)
        hosted == IF n = 0 \/ (x.host # "none" /\ x.hosted = 0) THEN 0
                  ELSE IF x.hosted > n THEN x.hosted ELSE n
        begun  == [x EXCEPT !.host = "shard", !.pending = "offload", !.absent = n, !.hosted = hosted]
    IN  IF ~OnCard(x) /\ ~(IsSplit(x) /\ (n = 0 \/ n > x.absent)) THEN x
        ELSE IF option \in {"async", "chunks=1 async"} /\ x.card # "none" THEN begun
        ELSE Finished(begun)

-----------------------------------------------------------------------------
(* The lifecycle: which parts a transition touches, and how it leaves them. *)

Change(s, p, access, to) == [part |-> p, access |-> access, from |-> s.part[p], to |-> to]
Move(s, p, to) == Change(s, p, "move", to)
Lock(s, p) == Move(s, p, s.part[p])
Read(s, p) == Change(s, p, "read", s.part[p])
IfThere(s, p, access, to) == IF Exists(s.part[p]) THEN Change(s, p, access, to) ELSE Lock(s, p)

\* Gradients and optimizer state appear when they are first written.
Accumulate(s, p) ==
    IF Exists(s.part[p]) THEN Change(s, p, "update", Written(s.part[p], "trained"))
    ELSE Change(s, p, "overwrite", Written(IF Streamed(p) THEN NewOnHost ELSE NewOnCard, "trained"))

AdapterOff(t) == t[3] \in {"adapter=off", "adapter=off as=actor"}
OnlyAdapter(t) == t[3] = "rollout only=adapter"
ForReference(t) == t[3] \in {"adapter=off", "as=ref"}
ReadModel(s, t) ==
    {Read(s, q) : q \in IF OnlyAdapter(t) THEN {Trained} ELSE IF AdapterOff(t) THEN {W} ELSE Parameters}

Recard(x, from, to) == IF x.card = from THEN [x EXCEPT !.card = to] ELSE x
Saving(x, option) == IF option = "async" THEN [x EXCEPT !.pending = "save"] ELSE Saved(x)
EmptyKv == Written(NewOnCard, "copied")
Mapped(x) == IF Exists(x) THEN x ELSE EmptyKv
Woken(x) == IF Exists(x) THEN Onloaded(x, "") ELSE NewOnCard
Asleep(x, option) == IF option = "level=2" /\ OnCard(x) THEN Meta ELSE Offloaded(x, "")
Running(x, option) == IF option = "async" THEN [x EXCEPT !.pending = "generate"] ELSE x
Aborted(x) == IF x.pending = "generate" THEN [x EXCEPT !.pending = "none"] ELSE x
Paused(x) == Offloaded(Finished(x), "")
Buffer(x, wanted) == IF wanted /\ ~Exists(x) THEN Unused(NewOnCard) ELSE x
\* An adapter cannot make up for a base that is not there.
Received(x, t) == Written(x, IF OnlyAdapter(t) /\ x.contents = "undefined" THEN "undefined" ELSE "copied")
Named(object) == IF object = "actor" THEN W ELSE object

Resumed(s) ==
    LET room == IF Exists(s.part[O]) THEN s.part[O]
                ELSE IF OnCard(s.part[W]) THEN NewOnCard ELSE NewOnHost
    IN  IF s.optimizer = "none" THEN {} ELSE {Change(s, O, "overwrite", Written(room, "copied"))}

Built(s) ==
    IF ~Pausing THEN {Move(s, O, Meta)}
    ELSE {Move(s, O, Unused(IF OnCard(s.part[W]) THEN NewOnCard ELSE NewOnHost)),
          Move(s, G, Buffer(s.part[G], OnCard(s.part[W])))}

Changes(s, t) ==
    LET verb == t[1]
        p    == Named(t[2])
        w    == s.part[W]
        e    == s.part[E]
    IN CASE verb = "onload"   -> {Move(s, p, Onloaded(Buffer(s.part[p], Pausing /\ p = G), t[3]))}
         [] verb = "offload"  -> {Move(s, p, IF Pausing /\ p = G /\ ~HasValues(s.part[G]) THEN Meta
                                             ELSE Offloaded(s.part[p], t[3]))}
         [] verb = "backup"   -> {Move(s, W, IF OnCard(w) THEN [w EXCEPT !.host = "shard"] ELSE w)}
         [] verb = "pause"    -> {Move(s, W, Paused(w)), Move(s, G, Meta),
                                  Move(s, O, Paused(s.part[O]))}
         [] verb = "unpause"  -> {Move(s, W, Onloaded(w, "")), Move(s, O, Onloaded(s.part[O], "")),
                                  Move(s, G, Buffer(s.part[G], Pausing /\ Exists(s.part[O])))}
         [] verb = "abort"    -> {Move(s, E, Aborted(e)), Move(s, K, Aborted(s.part[K]))}
         [] verb = "discard"  -> {Move(s, p, Meta)}
         [] verb = "wait"     -> {Move(s, q, Finished(s.part[q])) :
                                     q \in {r \in Parts : s.part[r].pending # "none"}}
         [] verb = "load"     -> {Move(s, q, [Meta EXCEPT !.contents = "source",
                                     !.host = IF t[3] = "by=shard" THEN "shard" ELSE "whole"]) :
                                     q \in Parameters}
         [] verb = "shard"    -> {Move(s, q, [NewOnCard EXCEPT !.contents = s.part[q].contents]) :
                                     q \in Parameters}
         [] verb = "fill"     -> {Change(s, W, "overwrite", Written(w, "source"))}
         [] verb = "tie"      -> {Lock(s, W)}
         [] verb = "gather"   -> {Move(s, W, Recard(w, "shard", "gathered"))}
         [] verb = "reshard"  -> {Move(s, W, Recard(w, "gathered", "shard"))}
         [] verb \in {"build-optimizer", "reset-optimizer"} -> {Lock(s, Trained)} \cup Built(s)
         [] verb = "start"    -> {Move(s, E, IF t[3] = "weights=dummy" THEN NewOnCard
                                             ELSE Written(NewOnCard, "source")),
                                  Move(s, K, EmptyKv)}
         [] verb = "sleep"    -> (IF p = K THEN {} ELSE {Move(s, E, Asleep(e, t[3]))})
                                     \cup (IF p = E THEN {} ELSE {Move(s, K, Meta)})
         [] verb = "wake"     -> (IF p = K THEN {} ELSE {Move(s, E, Woken(e))})
                                     \cup (IF p = E THEN {} ELSE {Move(s, K, Mapped(s.part[K]))})
         [] verb = "sync"     -> ReadModel(s, t) \cup {Change(s, E, "overwrite", Received(e, t))}
         [] verb \in {"merge", "unmerge"} ->
                                 {Change(s, W, "update", Written(w, w.contents)), Read(s, Trained)}
         [] verb \in {"generate", "validate"} ->
                                 IF p = W THEN ReadModel(s, t)
                                 ELSE {Change(s, q, "read", Running(s.part[q], t[3])) : q \in {E, K}}
         [] verb = "forward"  -> ReadModel(s, t)
         [] verb = "backward" -> ReadModel(s, t) \cup {Accumulate(s, G)}
         [] verb = "clip"     -> {IfThere(s, G, "update", Written(s.part[G], "trained"))}
         [] verb = "step"     -> {Change(s, Trained, "update", Written(s.part[Trained], "trained")),
                                  IfThere(s, G, "read",
                                          IF Pausing THEN Written(s.part[G], "source") ELSE Meta),
                                  Accumulate(s, O)}
         [] verb = "save"     -> {Change(s, W, "read", Saving(w, t[3])),
                                  IfThere(s, O, "read", Saving(s.part[O], t[3]))}
         [] verb = "resume"   -> {Change(s, W, "overwrite", Written(w, "copied"))} \cup Resumed(s)

Reads(c)  == c.access \in {"read", "update"}
Writes(c) == c.access \in {"update", "overwrite"}
Idle(c)   == c.access = "move" /\ c.from = c.to

Phase(t) ==
    CASE t[1] \in {"sync", "merge", "unmerge"} -> "weight sync"
      [] t[1] = "generate" -> "rollout"
      [] t[1] = "validate" -> "validation"
      [] t[1] = "forward"  -> IF ForReference(t) THEN "reference log-probs" ELSE "old log-probs"
      [] t[1] \in {"backward", "clip", "step"} -> "actor update"
      [] t[1] \in {"save", "resume"} -> t[1]
      [] OTHER             -> "none"

-----------------------------------------------------------------------------
(* The ledger, in bytes on one card and on the node. *)

CardCapacity == IF Async \/ Lora THEN 14 ELSE 10
HostCapacity == IF Pausing THEN 15 ELSE 13

Shard(p) == CASE p = O -> 4 [] p \in {E, A} -> 1 [] p = K -> 3 [] OTHER -> 2
\* An optimizer that has not stepped has only its master weights.
Rows(p, x) == IF p = O /\ x.contents = "source" THEN 1 ELSE Shard(p)
OnEachCard(p, x) ==
    CASE x.card = "none"  -> IF x.absent = 0 THEN 0 ELSE Shard(p) - x.absent
      [] x.card = "shard" -> Rows(p, x)
      [] x.card = "whole" -> 2 * Shard(p)
      [] OTHER            -> 3 * Shard(p)
Pinned(p, x) == Pausing /\ p = W /\ Exists(x)
HostCopy(p, x) ==
    IF x.host = "none" /\ ~Pinned(p, x) THEN 0 ELSE 2 * (IF x.hosted = 0 THEN Rows(p, x) ELSE x.hosted)
WithCpu(p, x) == IF Pausing /\ p = O /\ HasValues(x) THEN 2 ELSE 0
OnNode(p, x) == HostCopy(p, x) + WithCpu(p, x)
Working(t) ==
    IF \/ t[1] = "backward" \/ (t[1] = "sync" /\ ~OnlyAdapter(t))
       \/ Async /\ t[1] = "generate" /\ t[2] = "rollout"
    THEN 1 ELSE 0
InFlight(s) == s.part[K].pending = "generate"

RECURSIVE Sum(_, _)
Sum(records, field) ==
    IF records = {} THEN 0
    ELSE LET r == CHOOSE x \in records : TRUE IN r[field] + Sum(records \ {r}, field)

\* What is freed is credited only at the commit, so a ticket is charged for growth alone.
More(before, after) == IF after > before THEN after - before ELSE 0
Growth(c) ==
    LET p == c.part
    IN  [part |-> p,
         card |-> More(OnEachCard(p, c.from), OnEachCard(p, c.to)),
         host |-> IF c.to.host = c.from.host \/ Pinned(p, c.to)
                  THEN More(OnNode(p, c.from), OnNode(p, c.to))
                  ELSE HostCopy(p, c.to) + More(WithCpu(p, c.from), WithCpu(p, c.to))]

Ticket(t, changes) ==
    LET growth == {Growth(c) : c \in changes}
    IN  [transition |-> t, phase |-> Phase(t), changes |-> changes,
         card |-> Sum(growth, "card") + Working(t), host |-> Sum(growth, "host")]

Held(s, open) ==
    LET parts == {[part |-> p, card |-> OnEachCard(p, s.part[p]), host |-> OnNode(p, s.part[p])] :
                     p \in Parts}
    IN  [card |-> Sum(parts, "card") + Sum(open, "card") + (IF InFlight(s) THEN 1 ELSE 0),
         host |-> Sum(parts, "host") + Sum(open, "host")]

-----------------------------------------------------------------------------
(* The rules. `cs` is the set of a transition's changes. *)

Disturbs(verb, cs, kinds) ==
    verb \notin {"wait", "abort"} /\ \E c \in cs : c.from.pending \in kinds /\ ~Idle(c)
Locked(open) == UNION {{c.part : c \in ticket.changes} : ticket \in open}
Generates(t) == t[1] \in {"generate", "validate"} /\ t[2] = "rollout"
Collects(s, t) == t[1] = "wait" /\ InFlight(s)
FromHost(t) == t[1] = "sync" /\ t[3] = "rollout via=host"

Conflicts(t) ==
    \/ t[1] \in {"onload", "offload"} /\ Streamed(t[2])
    \/ ~Lora /\ (t[1] \in {"merge", "unmerge"} \/ OnlyAdapter(t))

WrongRole(s, t) ==
    \/ t[2] = "rollout" /\ t[1] \in {"build-optimizer", "forward", "backward", "clip", "step"}
    \/ t[1] = "forward" /\ ForReference(t) /\ s.part[W].contents \in {"trained", "copied"}

WrongAdapter(s, t) ==
    \/ AdapterOff(t) /\ (t[1] = "backward" \/ ~ForReference(t) \/ s.merged)
    \/ t[1] \in {"backward", "step"} /\ s.merged
    \/ OnlyAdapter(t) /\ s.received = "merged"

Redundant(s, verb, cs) ==
    \/ Async /\ verb \in {"sleep", "wake"} /\ s.started /\ \E c \in cs : Idle(c)
    \/ verb = "pause" /\ s.paused
    \/ verb = "unpause" /\ ~s.paused

UsesPaused(s, t, cs) ==
    /\ s.paused /\ t[1] \notin {"unpause", "wait"} /\ ~FromHost(t)
    /\ \E c \in cs : c.part \in {W, G, O}

StaleBackup(s, t) ==
    \/ /\ Pausing /\ (t[1] = "pause" \/ FromHost(t))
       /\ s.part[W].card # "none" /\ s.part[W].host = "none"
    \/ t[1] = "pause" /\ HasValues(s.part[G])

LeftGathered(s, t) ==
    /\ s.part[W].card = "gathered"
    /\ IF t[2] \in {"actor", G, O}
       THEN t[1] \notin {"sync", "forward", "save", "generate", "validate", "gather", "reshard"}
       ELSE Phase(t) # "none"

Absent(t, c) ==
    /\ ~OnCard(c.from) /\ ~Streamed(c.part)
    /\ c.access # "move" \/ t[1] \in {"gather", "tie"}
    /\ IF Exists(c.from)
       THEN \/ IsSplit(c.from)
            \/ t[1] \notin {"save", "resume", "fill", "tie"} /\ ~(FromHost(t) /\ c.part = W)
       ELSE ~(c.access = "overwrite" /\ c.part \in {G, O})

LostUpdate(s, verb, cs) ==
    IF verb \in {"discard", "load", "fill", "build-optimizer"}
    THEN \E c \in cs : c.part # G /\ c.from.contents = "trained" /\ c.to.contents # "trained"
    ELSE \/ verb = "step" /\ s.dropped
         \/ verb \in {"step", "save"} /\ s.unread
         \/ s.trained /\ \E c \in cs : c.part = Trained /\ Reads(c) /\ c.from.contents = "source"

StepOrder(s, verb) ==
    \/ verb \in {"backward", "clip", "step"} /\ s.outdated
    \/ verb \in {"clip", "step"} /\ ~HasValues(s.part[G])
    \/ verb = "step" /\ (s.optimizer = "none" \/ ~s.clipped)

PhaseOrder(s, t) ==
    \/ t[1] \in {"forward", "backward"} /\ s.batch = "none"
    \/ Phase(t) = "old log-probs" /\ s.batch = "used"

Illegal(s, t) ==
    CASE t[1] = "load"   -> Exists(s.part[W])
      [] t[1] = "shard"  -> s.part[W].card # "none" \/ s.part[W].host = "shard"
      [] t[1] = "onload" -> t[2] = "actor" /\ ~Exists(s.part[W])
      [] t[1] = "start"  -> s.started
      [] t[1] = "merge"  -> s.merged
      [] t[1] = "unmerge" -> ~s.merged
      [] t[1] \in {"sleep", "wake"} -> ~s.started
      [] t[1] = "reset-optimizer"   -> s.optimizer = "none"
      [] OTHER           -> FALSE

On(rule) == rule \notin Waived

Budget(held, ticket) ==
    IF held.card + ticket.card > CardCapacity /\ On("gpu-over-budget") THEN "gpu-over-budget"
    ELSE IF held.host + ticket.host > HostCapacity /\ On("host-over-budget") THEN "host-over-budget"
    ELSE "ok"

\* The first rule that `t` would break, or "ok". `held` is Held(s, open).
Verdict(s, open, held, t) ==
    LET verb == t[1]
        cs   == Changes(s, t)
    IN IF Conflicts(t) /\ On("mode-conflict")
           THEN "mode-conflict"
       ELSE IF verb = "onload" /\ (\E c \in cs : c.to.card = "whole") /\ On("unsharded-reload")
           THEN "unsharded-reload"
       ELSE IF WrongRole(s, t) /\ On("wrong-role")
           THEN "wrong-role"
       ELSE IF WrongAdapter(s, t) /\ On("wrong-adapter")
           THEN "wrong-adapter"
       ELSE IF ((open # {} /\ \E c \in cs : c.part \in Locked(open))
                   \/ Disturbs(verb, cs, {"onload", "offload"})) /\ On("copy-in-flight")
           THEN "copy-in-flight"
       ELSE IF Disturbs(verb, cs, {"save"}) /\ On("save-in-flight")
           THEN "save-in-flight"
       ELSE IF Disturbs(verb, cs, {"generate"}) /\ On("generation-in-flight")
           THEN "generation-in-flight"
       ELSE IF Redundant(s, verb, cs) /\ On("redundant-move")
           THEN "redundant-move"
       ELSE IF verb \in {"sleep", "wake"} /\ s.started /\ (\A c \in cs : Idle(c))
                   /\ On("double-sleep")
           THEN "double-sleep"
       ELSE IF UsesPaused(s, t, cs) /\ On("paused-trainer")
           THEN "paused-trainer"
       ELSE IF LeftGathered(s, t) /\ On("left-gathered")
           THEN "left-gathered"
       ELSE IF (\E c \in cs : Absent(t, c)) /\ On("not-resident")
           THEN "not-resident"
       ELSE IF (\E c \in cs : Reads(c) /\ c.from.contents = "undefined") /\ On("undefined-weights")
           THEN "undefined-weights"
       ELSE IF s.untied /\ (\E c \in cs : c.part = W /\ Reads(c)) /\ On("broken-tie")
           THEN "broken-tie"
       ELSE IF LostUpdate(s, verb, cs) /\ On("lost-update")
           THEN "lost-update"
       ELSE IF StaleBackup(s, t) /\ On("stale-backup")
           THEN "stale-backup"
       ELSE IF s.lag = "stale" /\ (Generates(t) \/ Collects(s, t)) /\ On("stale-rollout")
           THEN "stale-rollout"
       ELSE IF s.cache = "stale" /\ (Generates(t) \/ Collects(s, t)) /\ On("stale-kv")
           THEN "stale-kv"
       ELSE IF verb = "step" /\ s.optimizer = "stale" /\ On("stale-optimizer")
           THEN "stale-optimizer"
       ELSE IF StepOrder(s, verb) /\ On("step-order")
           THEN "step-order"
       ELSE IF PhaseOrder(s, t) /\ On("phase-order")
           THEN "phase-order"
       ELSE IF Illegal(s, t) /\ On("illegal-transition")
           THEN "illegal-transition"
       ELSE Budget(held, Ticket(t, cs))

-----------------------------------------------------------------------------
(* How a ticket ends. *)

ChangeOf(ticket, p) == CHOOSE c \in ticket.changes : c.part = p
Touches(ticket, p) == \E c \in ticket.changes : c.part = p

\* Between "fresh" and "stale", a max_lag of 1 lets weights miss one batch: the "current" one, or
\* an "earlier" one.
Older(lag, verb) ==
    IF lag = "none" THEN "none"
    ELSE IF Async /\ verb = "step" /\ lag \in {"fresh", "current"} THEN "current" ELSE "stale"
Earlier(lag) == IF lag = "current" THEN "earlier" ELSE lag

Updated(s, verb) ==
    [s EXCEPT !.trained = TRUE, !.lag = Older(s.lag, verb), !.cache = Older(s.cache, verb),
              !.batch = IF s.batch = "none" THEN "none" ELSE "used"]

NewBatch(s) == [s EXCEPT !.batch = "fresh", !.lag = Earlier(s.lag), !.cache = Earlier(s.cache)]

Replaced(s, untied) ==
    [s EXCEPT !.untied = untied, !.optimizer = IF s.optimizer = "none" THEN "none" ELSE "stale"]

Generated(s, t) ==
    LET next == IF t[1] = "generate" /\ t[3] = "" THEN NewBatch(s) ELSE s
    IN  IF Generates(t) /\ s.cache = "none" THEN [next EXCEPT !.cache = next.lag] ELSE next

Progressed(s, t) ==
    LET verb  == t[1]
        drops == s.dropped \/ s.part[O].contents = "copied"
    IN CASE verb = "shard"    -> Replaced(s, ~Exists(s.part[W]))
         [] verb \in {"load", "discard"} /\ t[2] = "actor" -> Replaced(s, FALSE)
         [] verb = "discard" /\ t[2] = O -> [s EXCEPT !.dropped = drops]
         [] verb = "tie"      -> [s EXCEPT !.untied = FALSE]
         [] verb = "build-optimizer" -> [s EXCEPT !.optimizer = "live", !.dropped = drops]
         [] verb = "reset-optimizer" -> [s EXCEPT !.dropped = FALSE, !.unread = FALSE]
         [] verb = "discard" /\ t[2] = G -> [s EXCEPT !.outdated = FALSE]
         [] verb = "save"     -> [s EXCEPT !.saved = IF s.dropped THEN "dropped"
                                     ELSE IF s.optimizer = "none" THEN "unbuilt" ELSE "whole"]
         [] verb = "start"    -> [s EXCEPT !.started = TRUE]
         [] verb = "sleep" /\ t[2] # E -> [s EXCEPT !.cache = "none"]
         [] verb \in {"merge", "unmerge"} -> [s EXCEPT !.merged = (verb = "merge")]
         [] verb = "pause"    -> [s EXCEPT !.paused = TRUE]
         [] verb = "unpause"  -> [s EXCEPT !.paused = FALSE]
         [] Collects(s, t)    -> NewBatch(s)
         [] verb = "sync"     -> [s EXCEPT !.lag = "fresh",
                                     !.received = IF OnlyAdapter(t) THEN s.received
                                                  ELSE IF s.merged THEN "merged" ELSE "plain",
                                     !.cache = IF t[3] = "rollout keep-kv" THEN s.cache ELSE "none"]
         [] verb \in {"generate", "validate"} -> Generated(s, t)
         [] verb = "backward" -> [s EXCEPT !.clipped = FALSE]
         [] verb = "clip"     -> [s EXCEPT !.clipped = TRUE]
         [] verb = "step"     -> Updated([s EXCEPT !.clipped = FALSE], verb)
         [] verb = "resume"   -> Updated([s EXCEPT !.dropped  = (s.saved = "dropped"),
                                     !.unread   = (s.optimizer = "none" /\ s.saved # "unbuilt"),
                                     !.outdated = HasValues(s.part[G])], verb)
         [] OTHER             -> s

Committed(s, ticket) ==
    LET next == Progressed(s, ticket.transition)
    IN  [next EXCEPT !.part =
            [p \in Parts |-> IF Touches(ticket, p) THEN ChangeOf(ticket, p).to ELSE s.part[p]]]

\* A move keeps its source. What was being written in place is lost.
Spoiled(verb, c) ==
    IF verb = "wait" THEN Unfinished(c.from)
    ELSE IF Writes(c) THEN Written(c.from, "undefined") ELSE c.from

LosesSave(ticket) == \E c \in ticket.changes : ticket.transition[1] = "wait" /\ c.from.pending = "save"

Failed(s, ticket) ==
    [s EXCEPT !.saved = IF LosesSave(ticket) /\ s.saved = "unbuilt" THEN "whole" ELSE s.saved,
              !.part = [p \in Parts |->
        IF Touches(ticket, p) THEN Spoiled(ticket.transition[1], ChangeOf(ticket, p))
        ELSE s.part[p]]]
=============================================================================
