------------------------------- MODULE Truth -------------------------------
(* What the bytes of the policy's copies really are, which no machine can   *)
(* see. It follows what copies and kernels do, and reads neither a part's   *)
(* contents nor a rule, so the rules can be held against it.                *)
(*                                                                          *)
(* A copy holds the "new" (latest) weights, "old" ones, or "junk". Where a  *)
(* lag is declared, the engine's may also be "behind" by the batch that is  *)
(* being trained, or "one-off": behind by one batch that is over.           *)
EXTENDS Rules

Blank == [card |-> "junk", host |-> "junk"]
Beginning == [actor |-> Blank, engine |-> Blank, source |-> "new", disk |-> "junk", kv |-> "junk",
              backup |-> "junk",  \* the actor's pinned buffer, whatever the machine thinks of it
              base |-> "plain",   \* under an adapter, which `actor` is then about; or "merged", or "junk"
              engineBase |-> "plain",
              mapped |-> TRUE,    \* the actor's process has memory under its tensors
              running |-> FALSE]  \* the engine has requests

Value(copies, x) == IF x.card = "none" THEN copies.host ELSE copies.card
Put(copies, x, value) ==
    IF x.card = "none" THEN [copies EXCEPT !.host = value] ELSE [copies EXCEPT !.card = value]

\* Fresh memory holds junk until a copy into it has ended.
Carried(copies, from, to) ==
    [card |-> IF to.card = "none" \/ to.pending = "onload" THEN "junk"
              ELSE IF from.card = "none" \/ from.pending = "onload" THEN copies.host
              ELSE copies.card,
     host |-> IF to.host = "none" THEN "junk"
              ELSE IF to.pending # "offload" /\ (from.host = "none" \/ from.pending = "offload")
                   THEN copies.card
              ELSE copies.host]

Aged(value) == IF value = "junk" THEN value ELSE "old"
Missed(value) == IF Async /\ value \in {"new", "behind"} THEN "behind" ELSE Aged(value)
Outdated(r) ==
    [r EXCEPT !.actor  = [card |-> Aged(r.actor.card), host |-> Aged(r.actor.host)],
              !.engine = [card |-> Missed(r.engine.card), host |-> Missed(r.engine.host)],
              !.source = "old", !.disk = Aged(r.disk), !.kv = Missed(r.kv),
              !.backup = Aged(r.backup)]

Over(value) == IF value = "behind" THEN "one-off" ELSE value
BatchArrived(r) ==
    [r EXCEPT !.engine = [card |-> Over(r.engine.card), host |-> Over(r.engine.host)],
              !.kv = Over(r.kv), !.running = FALSE]
Sampled(r, t) ==
    LET cached == IF Generates(t) /\ r.kv = "junk" THEN [r EXCEPT !.kv = r.engine.card] ELSE r
    IN  IF t[3] = "async" THEN [cached EXCEPT !.running = TRUE]
        ELSE IF t[1] = "generate" THEN BatchArrived(cached) ELSE cached

\* What a sync reads.
Sent(r, t) ==
    IF FromHost(t) THEN r.backup ELSE IF r.base = "junk" /\ ~OnlyAdapter(t) THEN "junk" ELSE r.actor.card

\* An adapter gives the policy only on top of the plain base.
Synced(r, t) ==
    LET fits == ~OnlyAdapter(t) \/ r.engineBase = "plain"
    IN  [r EXCEPT !.engine = [r.engine EXCEPT !.card = IF fits THEN Sent(r, t) ELSE "junk"],
                  !.engineBase = IF OnlyAdapter(t) THEN r.engineBase ELSE r.base,
                  !.kv = IF t[3] = "rollout keep-kv" THEN r.kv ELSE "junk"]

Moved(r, s, next) == [r EXCEPT !.actor  = Carried(r.actor, s.part[W], next.part[W]),
                               !.engine = Carried(r.engine, s.part[E], next.part[E])]

\* The truth after `t` has taken the machine from `s` to `next`.
Done(before, s, t, next) ==
    LET r == Moved(before, s, next)
        w == next.part[W]
    IN CASE t[1] \in {"load", "fill"} -> [r EXCEPT !.actor = Put(r.actor, w, r.source)]
         [] t[1] = "step"   -> LET o == Outdated(r) IN [o EXCEPT !.actor = Put(o.actor, w, "new")]
         [] t[1] = "resume" -> LET o == Outdated(r)
                               IN  [o EXCEPT !.actor = Put(o.actor, w, "new"), !.disk = "new"]
         [] (t[1] = "save" /\ t[3] = "") \/ (t[1] = "wait" /\ s.part[W].pending = "save") ->
                               [r EXCEPT !.disk = Value(r.actor, w)]
         [] t[1] = "start" /\ t[3] = "" -> [r EXCEPT !.engine = [Blank EXCEPT !.card = r.source]]
         [] t[1] = "sleep" /\ t[2] # E -> [r EXCEPT !.kv = "junk"]
         [] Pausing /\ t[1] \in {"backup", "offload"} /\ t[2] = "actor" ->
                               [r EXCEPT !.backup = r.actor.host]
         [] t[1] = "pause"  -> [r EXCEPT !.actor = [Blank EXCEPT !.host = r.backup], !.mapped = FALSE]
         [] t[1] = "unpause" -> [r EXCEPT !.mapped = TRUE]
         [] t[1] = "abort"  -> [r EXCEPT !.running = FALSE]
         [] t[1] = "wait" /\ r.running -> BatchArrived(r)
         [] t[1] = "sync"   -> Synced(r, t)
         [] t[1] = "merge"  -> [r EXCEPT !.base = IF r.base = "plain" THEN "merged" ELSE "junk"]
         [] t[1] = "unmerge" -> [r EXCEPT !.base = IF r.base = "merged" THEN "plain" ELSE "junk"]
         [] t[1] \in {"generate", "validate"} -> Sampled(r, t)
         [] OTHER           -> r

\* The truth after `t` has failed half way.
Botched(before, s, t, next) ==
    LET r == Moved(before, s, next)
    IN CASE t[1] \in {"fill", "step", "resume"} ->
                               [r EXCEPT !.actor = Put(r.actor, next.part[W], "junk")]
         [] t[1] = "sync"   -> [r EXCEPT !.engine = [r.engine EXCEPT !.card = "junk"],
                                         !.engineBase = IF Lora THEN "junk" ELSE r.engineBase]
         [] t[1] \in {"merge", "unmerge"} -> [r EXCEPT !.base = "junk"]
         [] t[1] = "wait"   -> [r EXCEPT !.running = FALSE]
         [] OTHER           -> r

\* Whether `t` would kill a process, or change what running requests use.
Crashes(r, s, t) ==
    LET named == IF t[2] = "rollout" THEN {E, K} ELSE {t[2]}
    IN  \/ r.running /\ t[1] \in {"sleep", "sync"}
        \/ t[1] \in {"step", "save", "resume"} /\ \E p \in {W, O} : s.part[p].absent > 0
        \/ t[1] = "step" /\ Streamed(O) /\ s.part[O].card # "none"
        \/ ~Lora /\ (t[1] = "merge" \/ OnlyAdapter(t))
        \/ Async /\ t[1] = "sleep" /\ \E p \in named : s.part[p].card = "none"
        \/ Async /\ t[1] = "wake" /\ \E p \in named : s.part[p].card # "none"
        \/ IF t[1] = "unpause" THEN r.mapped
           ELSE ~r.mapped /\ t[2] \in {"actor", G, O} /\ ~FromHost(t)

\* Whether a pass or a step would work on other weights than it is meant for.
Misleads(r, t) ==
    IF t[2] = "rollout" THEN TRUE
    ELSE IF t[1] = "forward" /\ ForReference(t)
         THEN IF Lora THEN r.base # "plain" ELSE r.actor.card # "new" \/ r.source # "new"
    ELSE \/ AdapterOff(t) \/ r.actor.card # "new"
         \/ r.base = "junk" /\ t[1] # "step"
         \/ r.base = "merged" /\ t[1] \in {"backward", "step"}

\* Whether running `t` now would compute from, or leave the job with, anything but the policy.
Harms(r, s, t) ==
    CASE Generates(t) \/ (t[1] = "wait" /\ r.running) ->
             r.engine.card \in {"old", "junk"} \/ r.kv = "old"
      [] t[1] \in {"generate", "forward", "backward", "step"} -> Misleads(r, t)
      [] t[1] = "sync" -> Sent(r, t) # "new" \/ (OnlyAdapter(t) /\ r.engineBase = "merged")
      [] t[1] = "pause" -> r.actor.card = "new" /\ r.backup # "new"
      [] t[1] = "save" -> Value(r.actor, s.part[W]) # "new"
      [] t[1] \in {"discard", "fill"} /\ t[2] = "actor" ->
             Value(r.actor, s.part[W]) = "new" /\ r.disk # "new" /\ r.source # "new"
      [] OTHER -> FALSE
=============================================================================
