------------------------------- MODULE Truth -------------------------------
(* What the bytes of the policy's copies really are, which no machine can   *)
(* see. It follows what copies and kernels do, and reads neither a part's   *)
(* contents nor a rule, so the rules can be held against it.                *)
(*                                                                          *)
(* A copy holds the "new" (latest) weights, "old" ones, or "junk".          *)
EXTENDS Rules

Blank == [card |-> "junk", host |-> "junk"]
Beginning == [actor |-> Blank, engine |-> Blank, source |-> "new", disk |-> "junk", kv |-> "junk"]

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

Aged(value) == IF value = "new" THEN "old" ELSE value
AgedCopies(copies) == [card |-> Aged(copies.card), host |-> Aged(copies.host)]
Outdated(r) == [actor |-> AgedCopies(r.actor), engine |-> AgedCopies(r.engine),
                source |-> "old", disk |-> Aged(r.disk), kv |-> Aged(r.kv)]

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
         [] t[1] = "sleep"  -> [r EXCEPT !.kv = "junk"]
         [] t[1] = "sync"   -> [r EXCEPT !.engine = [r.engine EXCEPT !.card = r.actor.card],
                                         !.kv = IF t[3] = "rollout keep-kv" THEN r.kv ELSE "junk"]
         [] Generates(t) /\ r.kv = "junk" -> [r EXCEPT !.kv = r.engine.card]
         [] OTHER           -> r

\* The truth after `t` has failed half way.
Botched(before, s, t, next) ==
    LET r == Moved(before, s, next)
    IN CASE t[1] \in {"fill", "step", "resume"} ->
                               [r EXCEPT !.actor = Put(r.actor, next.part[W], "junk")]
         [] t[1] = "sync"   -> [r EXCEPT !.engine = [r.engine EXCEPT !.card = "junk"]]
         [] OTHER           -> r

\* Whether running `t` now would compute from, or leave the job with, anything but the policy.
Harms(r, s, t) ==
    CASE Generates(t) -> r.engine.card # "new" \/ r.kv = "old"
      [] t[1] \in {"generate", "forward", "backward", "step", "sync"} -> r.actor.card # "new"
      [] t[1] = "save" -> Value(r.actor, s.part[W]) # "new"
      [] t[1] \in {"discard", "fill"} /\ t[2] = "actor" ->
             Value(r.actor, s.part[W]) = "new" /\ r.disk # "new" /\ r.source # "new"
      [] OTHER -> FALSE
=============================================================================
