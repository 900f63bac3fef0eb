//! Compares the evaluator with bash, on generated scripts that use nothing but the shell itself.

use std::process::Command;

use proptest::prelude::*;

use crate::fuzz::{fill, for_all, one_of};
use crate::{hydra, listed, read};

const START: &str = "a=3; b='x  y.z'; e=; v=(1 'p q'); set -- 5 'r s'\n";

/// Each argument that `"${v[@]}"` stands for, so that splitting shows too.
const END: &str = r#"
s=; for w in "$a" "$b" "$e" "${v[@]}" "$@"; do s+="<$w>"; done
python -m a.main "s=$s"
"#;

fn number() -> impl Strategy<Value = String> + Clone {
    let forms = one_of("(X+Y)¦(X - Y)¦(X*Y)¦(X/2)¦(X%3)¦(X<Y)¦(X==Y)¦(X?Y:4)¦(X&&Y)");
    one_of("0¦1¦7¦a¦$a¦$#¦${#v[@]}¦${#b}")
        .prop_recursive(2, 4, 2, move |inner| (forms.clone(), inner.clone(), inner).prop_map(fill))
}

fn word() -> impl Strategy<Value = String> + Clone {
    let plain = one_of(
        "k¦'m n'¦''¦${a}¦${b}¦\"$b\"¦${e}¦\"$e\"¦${e:-d}¦${e-d}¦${b:+t}¦\"${u:-f g}\"¦${u:-f g}¦${b%.*}¦\
         \"${b##* }\"¦${b//x/w}¦\"${b:1:3}\"¦${b^^}¦\"${v[*]}\"¦${v[1]:-h}¦\"$*\"¦${1:-i}¦$(echo $b)",
    );
    let part = prop_oneof![4 => plain, 1 => number().prop_map(|formula| format!("$(({formula}))"))];
    prop::collection::vec(part, 1..3).prop_map(|parts| parts.concat())
}

fn script() -> impl Strategy<Value = String> {
    let assignments = one_of("b=X¦b+=X¦e=X¦v+=(X Y)¦v=(k X \"${v[@]}\")¦set -- X \"$@\"¦shift");
    let tests = one_of("[[ X == Y ]]¦[[ X != *y* ]]¦[[ -z X ]]¦[ -n \"$e\" ]¦[ $a -gt 2 ]");
    let simple = prop_oneof![
        4 => (assignments, word(), word()).prop_map(fill),
        2 => (tests, word(), word()).prop_map(fill),
        1 => number().prop_map(|formula| format!("a=$(({formula}))")),
    ];
    let blocks = one_of(
        "X; Y¦X; Y¦{ X; } && { Y; }¦{ X; } || { Y; }¦( X ); Y¦if X; then Y; else a=9; fi¦\
         for e in 1 \"$b\"; do X; done; Y¦case $b in x*) X;; *) Y;; esac",
    );
    simple.prop_recursive(3, 12, 2, move |inner| {
        (blocks.clone(), inner.clone(), inner).prop_map(fill)
    })
}

#[test]
fn bash_passes_the_same_arguments() {
    for_all(script(), 100, |body| {
        let script = format!("{START}{body}{END}");
        let stubbed = format!("python() {{ printf %s \"$3\"; }}\n{script}");
        let ran = Command::new("bash").args(["-c", &stubbed]).env_remove("u").output().unwrap();
        let ours = read(&script, &[]).and_then(hydra).map(|settings| listed(&settings));
        let theirs = String::from_utf8(ran.stdout).unwrap();
        let reached_the_end = theirs.starts_with("s=<");
        prop_assert_eq!(ours, Ok(theirs));
        Ok(reached_the_end)
    });
}
