use shardlock_launch::read::{Interpolation, Launch, LaunchError, Settings, Value};

use crate::{hydra, listed, read, read_files};

fn flags(launch: Launch) -> Result<Settings, LaunchError> {
    launch.invocations[0].flags()
}

fn yaml(text: &str) -> Result<Settings, LaunchError> {
    read_files(&[("job.yaml", text.as_bytes())], &[], hydra)
}

#[test]
fn the_program_is_found_behind_its_launchers() {
    for (command, program, options) in [
        ("uv run --with tool python3 -u -m a.main", "a.main", "with=tool"),
        ("ray job submit --no-wait -- python a/main.py", "a/main.py", "no_wait=true"),
        ("python -m torch.distributed.run --nproc-per-node=4 t.py", "t.py", "nproc_per_node=4"),
        (
            "nohup accelerate launch --multi_gpu --num_processes 2 t.py",
            "t.py",
            "multi_gpu=true num_processes=2",
        ),
        ("pkill -f t.py; conda run -n tool /bin/tool train", "tool train", ""),
        ("python3 -ma.main", "a.main", ""),
        ("exec $PYTHON -m a.main", "a.main", ""),
    ] {
        let launch = read(command, &[]).unwrap();
        let [found] = launch.invocations.as_slice() else { panic!("{command}") };
        assert_eq!((&*found.program, &*listed(&found.launcher)), (program, options));
    }
}

#[test]
fn only_exported_variables_reach_the_program() {
    let launch = read("export A=1; B=2; C=3 env D=4 tool train", &[]).unwrap();
    let seen =
        ["A", "B", "C", "D"].map(|name| launch.invocations[0].environment.get(name).is_some());
    assert_eq!(seen, [true, false, true, true]);
}

#[test]
fn flags_are_read_in_every_style() {
    let script = r#"tool train --a 1 --b=2 --c-d --e x y --f '{"g": 3}' --n -1 --m $M --a 5"#;
    let settings = read(script, &["b=7"]).and_then(flags).unwrap();
    assert_eq!(listed(&settings), "a=5 b=7 c_d=true e.0=x e.1=y f.g=3 m=?M n=-1");
    let hidden = read("tool train --a 1 $(cat more.txt)", &[]).and_then(flags).unwrap_err();
    assert!(hidden.to_string().contains("$(cat more.txt)"), "{hidden}");
}

#[test]
fn flags_lie_over_a_file_even_one_that_the_script_writes() {
    let script = "n=3\ncat > c.json <<END\n{\n\t\"a\":$n, \"b\": 1\n}\nEND\ntool train --config c.json --b 2";
    assert_eq!(listed(&read(script, &[]).and_then(flags).unwrap()), "a=3 b=2 config=c.json");
    let missing = read("tool train gone.yaml", &[]).and_then(flags).unwrap_err();
    assert!(missing.to_string().contains("`gone.yaml` is in neither"), "{missing}");
}

#[test]
fn overrides_lie_over_the_composed_files() {
    let files: [(&str, &[u8]); 3] = [
        (
            "run.sh",
            b"python -m a.main --config-name=top ++a.x=9 '~d' e=\"'q'\" 'l=[z]' 'm={k:1}' n=null",
        ),
        ("top.yaml", b"defaults: [base, low, _self_]\na: {x: 1, y: 2}\nl: [p, q]"),
        ("low.yaml", b"a: {y: 0, z: 3}\nd: 4"),
    ];
    let settings = read_files(&files, &[], hydra).unwrap();
    assert_eq!(listed(&settings), "a.x=9 a.y=2 a.z=3 d=null e=q l.0=z m.k=1 n=null");
}

#[test]
fn values_are_read_by_hydras_grammar() {
    let read = |words: &str| read(&format!("python -m a.main {words}"), &[]).and_then(hydra);
    for (words, expected) in [
        (r#""m={k:'x',n:{o:[1, 2]}}""#, "m.k=x m.n.o.0=1 m.n.o.1=2"),
        ("'l=[hdfs://a:9/b]' m.k=1 'm={}'", "l.0=hdfs://a:9/b m.k=1"),
        (r#"'a=x\,y' "b='null'" 'c=${oc.env:A,1}'"#, "a=x,y b=null c=${oc.env:A,1}"),
        (r#""m={j:1,k:$K}""#, "m.j=1 m.k=?K"),
    ] {
        assert_eq!(listed(&read(words).unwrap()), expected, "{words}");
    }
    for (words, said) in [
        ("a=1,2", "sweep"),
        ("a=b=c", "quotes"),
        ("'a=[1'", "quotes"),
        ("'a=int(1)'", "functions"),
        ("+a=1 +a=2", "write `++a`"),
    ] {
        let error = read(words).unwrap_err().to_string();
        assert!(error.contains(said), "{words}: {error}");
    }
}

#[test]
fn an_override_chooses_from_a_group_of_the_users_own() {
    let read = |words: &str| {
        let script = format!(
            "mkdir g t; echo 'x: 1' > ./g/a.yaml; echo 'x: 2' > ./g/b.yaml\n\
             printf '# @package _global_\\ny: 3' > ./t/c.yaml\npython -m a.main -cn top {words}"
        );
        let files = [("run.sh", script.as_bytes()), ("top.yaml", b"defaults: [{g: a}]\ny: 0")];
        listed(&read_files(&files, &[], hydra).unwrap())
    };
    assert_eq!(
        ["", "g=b", "'~g' +t=c", "+g@h=b"].map(read),
        ["g.x=1 y=0", "g.x=2 y=0", "y=3", "g.x=1 h.x=2 y=0"]
    );
}

#[test]
fn yaml_reads_the_same_however_it_is_laid_out() {
    for text in [
        "a:\n  x: 1\n  y: two\n",
        "\u{feff}---\r\n# note\r\na: {x: '1', \"y\": two}  # note\r\n...\r\n",
        "{\"a\":{\"x\":1,\"y\":\"two\"}}",
        "a:\n  <<: &base {x: 1, y: one}\n  y: two",
    ] {
        assert_eq!(listed(&yaml(text).unwrap()), "a.x=1 a.y=two", "{text}");
    }
}

#[test]
fn bad_yaml_is_refused_with_its_cause() {
    let doubling =
        (1..40).map(|n| format!("k{n}: &k{n} [*k{0}, *k{0}]\n", n - 1)).collect::<String>();
    for (text, said) in [
        ("a: 1\na: 2".into(), "job.yaml:2: `a` is already set"),
        ("a:\n\tb: 1".into(), "job.yaml:2: not valid YAML"),
        ("a:\u{a0}1\nb: 2".into(), "job.yaml:1: this line holds a no-break space"),
        ("a:\n  b:\u{a0}1".into(), "job.yaml:2: this line holds a no-break space"),
        ("// note\n{\n\"a\": 1}".into(), "job.yaml:1: `//` does not begin a comment"),
        (" \n".into(), "the file is empty"),
        ("a: 1\n---\nb: 2".into(), "a second document"),
        ("just words".into(), "expected lines of `key: value`"),
        ("- ".repeat(50_000), "limit"),
        (format!("k0: &k0 x\n{doubling}"), "limit"),
    ] {
        let error = yaml(&text).unwrap_err().to_string();
        assert!(error.contains(said), "{error}");
    }
}

#[test]
fn references_are_followed_and_cycles_refused() {
    let text = "a:\n n: 4\n near: ${.n}\n far: x${a.near}y\n env: ${oc.env:NONE,${a.n}}\n \
                chosen: ${oc.select:gone,'7'}\n open: ${oc.env:NONE}\n cycle: ${a.cycle}";
    let settings = yaml(text).unwrap();
    let look_up = |key: &str| settings.get(key).map(|setting| setting.value.clone());
    let references = Interpolation { look_up: &look_up, environment: &Settings::default() };
    let resolve =
        |key| settings.get(key).map(|s| references.resolve(key, &s.value, &s.origin)).unwrap();
    for (key, expected) in [("a.near", "4"), ("a.far", "x4y"), ("a.env", "4"), ("a.chosen", "7")] {
        assert_eq!(resolve(key), Ok(Value::Text(expected.into())), "{key}");
    }
    assert!(
        matches!(resolve("a.open"), Ok(Value::Unknown { unknown, .. }) if unknown.to_string().contains("--env NONE="))
    );
    assert!(matches!(resolve("a.cycle"), Err(LaunchError::Limit { .. })));
}
