use shardlock_launch::read::{LaunchError, Origin};

use crate::{hydra, listed, read, read_files};

/// The overrides that `run` passes, where `run` stands for the trainer.
fn passed(script: &str, arguments: &[&str]) -> String {
    let script = script.replace("run ", "python -m a.main ").replace("spython -m a.main ", "srun ");
    listed(
        &read(&script, arguments)
            .and_then(hydra)
            .unwrap_or_else(|error| panic!("{script}: {error}")),
    )
}

#[test]
fn known_values_are_those_that_bash_computes() {
    for (script, expected) in [
        (r#"a=${A:-2}; : "${b:=3}"; run x=$((a * b + 1)) y=${a:+on}${c:+off}"#, "x=7 y=on"),
        ("n=${N:-$(((3 + 5) * 2))}; ((n += 1)); let n++; run x=$n y=$((010))", "x=18 y=8"),
        (
            r#"p=org/m-7B.bin; run a=${p##*/} b=${p%.*} c=${p//[-.]/_} d=${p:4:1} e=${p^^}"#,
            "a=m-7B.bin b=org/m-7B c=org/m_7B_bin d=m e=ORG/M-7B.BIN",
        ),
        (
            r#"v=(a=1 "b=two words"); v+=(c=3); run "${v[@]}" n=${#v[@]} l="${v[-1]#c=}" "${none[@]}""#,
            "a=1 b=two words c=3 l=3 n=3",
        ),
        ("declare -A tp=([small]=1 [large]=8); k=large; run x=${tp[$k]}", "x=8"),
        ("s=\"a=1 \\\n  b=2\"; s+=\" c=3\"; run $s $UNSET", "a=1 b=2 c=3"),
        ("case 7B in 1B|3B) t=1;; [0-9]B) t=2;& x) u=3;; *) t=4;; esac; run t=$t u=$u", "t=2 u=3"),
        (
            r#"if [ -n "$X" ]; then t=1; elif [[ 10 -gt 9 && ab == a* ]]; then t=2; fi; run t=$t"#,
            "t=2",
        ),
        (r#"[ 1 = 2 -o ! -z a ] && t=1 || t=2; [[ v12 =~ ^v[0-9]+$ ]] && run t=$t"#, "t=1"),
        ("f() { local n=$1; shift; echo $((n * $1)); }; n=9; run x=$(f 2 3) n=$n", "n=9 x=6"),
        (
            "t=0; for i in {1..3} $(seq 2); do t=$((t + i)); done; for ((i=0; i<2; i++)); do t=$((t*2)); done; run t=$t",
            "t=36",
        ),
        ("i=0; while true; do i=$((i+1)); [ $i -lt 4 ] && continue; break; done; run i=$i", "i=4"),
        (r#"IFS=, read -ra g <<< "0,1,2"; run n=${#g[@]} e=`expr 2 \* 4`"#, "e=8 n=3"),
        (r#"c="run a=1"; (a=2); eval "$c b=${a:-3}" 2>&1 | tee log &"#, "a=1 b=3"),
        (r#"export T=4; U=5; srun -N2 bash -c 'run t=$T u=${U:-0}'"#, "t=4 u=0"),
        ("set -- a=1 b=2; run \"${@:2}\" n=$# \\", "b=2 n=2"),
        ("n=2; v=$(cat <<END\na=$n\nb='f(x)'\nEND\n); run $v", "a=2 b=f(x)"),
        (
            r#"g=0,1,2; run a=$(echo $g | awk -F, '{print NF}') b=$(tr , '\n' <<< $g | wc -l) c=$(echo $g | cut -d , -f2)"#,
            "a=3 b=3 c=1",
        ),
        (
            r#"run a=$(echo -e "0\n1\n2\n3" | wc -l) b=$(echo -ne "0\n1" | wc -l) c=$(echo -eE "0\n1" | wc -l)"#,
            "a=4 b=1 c=1",
        ),
        (r#"run a=$(echo -n -e 4) b=$(echo -x) c=$(printf '%s\t%d' a 2 | wc -w)"#, "a=4 b=-x c=2"),
        (r#"run a=$(echo "9 / 2" | bc) b=$(echo Big | tr '[:upper:]' '[:lower:]')"#, "a=4 b=big"),
        (
            r#"[[ m-2.5-7B =~ 2\.5-([0-9]+)B ]] && echo m-7B | grep -qi 7b && run n=${BASH_REMATCH[1]}"#,
            "n=7",
        ),
        (
            "IFS=x read -r a b <<< 2x8; t=true; for n in {1,4}; do :; done; run a=$a b=$b n=$n t=${t^}",
            "a=2 b=8 n=4 t=True",
        ),
        ("read -r -d '' v <<END || true\na=1\nb=2\nEND\nrun $v", "a=1 b=2"),
        ("set -a; T=4; set +a; U=5; T=6 & bash -c 'run t=$T u=${U:-0}'", "t=4 u=0"),
        (
            "(while true; do t=$(date); sleep 9; done) & while :; do run a=1; sleep 9; done; run a=2",
            "a=1",
        ),
        ("#SBATCH -N2 --gres=gpu:h100:4\nrun n=$SLURM_NNODES g=$SLURM_GPUS_ON_NODE", "g=4 n=2"),
        (
            "false || a=1 && b=2; for i in 1; do false; done || c=3; run a=$a b=$b c=$c",
            "a=1 b=2 c=3",
        ),
        (
            "n=; for i in {1..7..2}; do n=$n$i; done; run n=$n w=$(echo '{a,b}' | wc -w)",
            "n=1357 w=1",
        ),
        ("v=(a=1 b=2 c=3 d=4); unset 'v[1]' 'v[-1]'; run ${v[@]}", "a=1 c=3"),
        ("f=1; f() { g=2; }; unset -f f; f; run f=$f g=${g:-0}", "f=1 g=0"),
        ("declare -i a=1 b; a+=2; b=a*2; run a=$a b=$b c=$(echo a | tr aa 12)", "a=3 b=6 c=2"),
        ("IFS=', '; g=',0,,2 , 3,'; set -- $g; run n=$# x=$5", "n=5 x=3"),
        ("v='A=1 B=2'; export $v; set -ea; C=3; bash -c 'run a=$A b=$B c=$C'", "a=1 b=2 c=3"),
        ("a=1; f() { declare a; run a=${a:-2}; }; f", "a=2"),
        ("v=(1 2); printf -v 'v[1]' %s 3; read 'v[0]' <<< 4; run a=${v[0]} b=${v[1]}", "a=4 b=3"),
        ("{ echo a=1; echo b=2; } > f.sh; source f.sh; run a=$a b=$b", "a=1 b=2"),
        ("echo 'a=$1' > f.sh; set -- 1; source f.sh 2; run a=$a b=$1", "a=2 b=1"),
        ("( ( case x in x) run a=1;; esac ) )", "a=1"),
        ("run a=1 \\\n `# a note` \\\n b=2", "a=1 b=2"),
    ] {
        assert_eq!(passed(script, &[]), expected, "{script}");
    }
}

#[test]
fn what_only_a_run_could_tell_is_unknown_until_it_is_supplied() {
    for (script, unknown, variable, known) in [
        (r#"N=$(echo -e "\x34"); run x=$N"#, "x=?N", "N=4", "x=4"),
        ("N=$(printf %d 010); run x=$N", "x=?N", "N=8", "x=8"),
        ("N=$(nvidia-smi -L | wc -l); M=$((N / 2)); run x=$M", "x=?N", "N=8", "x=4"),
        ("N=$(expr 010 + 1); run x=$N", "x=?N", "N=11", "x=11"),
        ("N=$(expr 2+3); run x=$N", "x=?N", "N=5", "x=5"),
        ("N=$(echo 010+1 | bc); run x=$N", "x=?N", "N=11", "x=11"),
        ("N=$(echo {4..1} | wc -w); run x=$N", "x=?N", "N=4", "x=4"),
        ("N=$(echo {08..10} | cut -d' ' -f1); run x=$N", "x=?N", "N=08", "x=08"),
        ("N=$(echo gpu{0,1,2} | wc -w); run x=$N", "x=?N", "N=3", "x=3"),
        ("set -- $(probe); N=$#; run x=$N", "x=?N", "N=8", "x=8"),
        ("g=($(probe) 7); N=${#g[@]}; run x=$N", "x=?N", "N=8", "x=8"),
        ("N=$(< gpus.txt); run x=$N", "x=?N", "N=8", "x=8"),
        ("if probe; then N=1; else N=2; fi; run x=$N", "x=?N", "N=2", "x=2"),
        ("N=1; if [ ! -d /x/y ]; then N=2; fi; run x=$N", "x=?N", "N=2", "x=2"),
        (r#"N=1; [ -d /x/y ] || N=2; run "x={k:$N}""#, "x.k=?N", "N=2", "x.k=2"),
        ("run x=$GPUS y=1", "x=?GPUS y=1", "GPUS=2", "x=2 y=1"),
        (
            "H=$(hostname); if [ $H = a ]; then t=1; else t=2; fi; run t=$t u=0",
            "t=?H u=0",
            "H=a",
            "t=1 u=0",
        ),
        ("H=$(hostname); v=(a=1); [ $H = a ] && v+=(b=2); run ${v[@]}", "a=1 b=?H", "H=b", "a=1"),
        (
            "H=$(hostname); f() { t=1; [ $H = a ] && return; t=2; }; f; run t=$t",
            "t=?H",
            "H=a",
            "t=1",
        ),
        ("L=$(ls); n=0; for f in $L; do n=$((n+1)); done; run n=$n", "n=?L", "L=a b", "n=2"),
    ] {
        assert_eq!(passed(script, &[]), unknown, "{script}");
        assert_eq!(passed(script, &[variable]), known, "{script}");
    }
    assert_eq!(passed("IFS=, read -ra g <<< 0,,2; run x=${#g[@]}", &[]), "x=?g");
    assert_eq!(passed("t=1; [ -d /data ] || { t=2; exit 1; }; run t=$t", &[]), "t=1");
}

#[test]
fn no_old_value_outlives_a_command_that_is_not_followed() {
    for command in [
        "source gone.sh",
        "source $(probe)",
        "source <(probe)",
        r#"eval "$(probe)""#,
        r#"k=$(probe); eval "$k=2""#,
        "export $(probe)",
        "export $(cat gone.env)",
        r#"declare "$(probe)=2""#,
        r#"printf -v "$(probe)" 2"#,
        "printf -v N %x 2",
        "read $(probe) <<< 2",
        "read -p 'How many?' N",
        "mapfile -t N < counts",
        "unset $(probe)",
        "N[$(probe)]=2",
        "mapfile -t all < counts; N=${all[1]:-1}",
        "set -- $(probe); N=${2:-1}",
        "set -- 1 2; shift $(probe); N=$1",
        "for ((i = 0; i < 5000; i++)); do [ $i = 4000 ] && N=2; done",
        "for i in $(seq 1500); do [ $i = 1400 ] && N=2; done",
    ] {
        let script = format!("N=1; {command}; M=3; run m=$M n=$N");
        let read = passed(&script, &[]);
        assert!(read.starts_with("m=3 n=?"), "{command}: {read}");
    }
    assert_eq!(passed("N=1; source gone.sh; run n=$N", &["N=4"]), "n=4");
    for harmless in [r#"eval "$(conda shell.bash hook)""#, "source env/bin/activate", "eval $NONE"]
    {
        assert_eq!(passed(&format!("N=1; {harmless}; run n=$N"), &[]), "n=1", "{harmless}");
    }
    assert_eq!(passed("D=/a/b; source $D/gone.sh; run d=$D", &[]), "d=/a/b");
}

#[test]
fn a_file_that_a_tool_changes_is_not_read_as_it_was() {
    let after = |command: &str| {
        let script = format!("{command}\ntool train c.yaml");
        let files = [("run.sh", script.as_bytes()), ("c.yaml", b"a: 1")];
        read_files(&files, &[], |launch| launch.invocations.last().unwrap().flags())
    };
    for command in [
        "sed -i s/1/2/ c.yaml",
        "sed -Ei.bak s/1/2/ c.yaml",
        "yq --inplace .a=2 c.yaml",
        "perl -pi -e s/1/2/ c.yaml",
        "jq .a=2 c.yaml > new && mv new c.yaml",
        "probe | tee c.yaml",
        "for i in $(probe); do echo a: $i; done > c.yaml",
        "if probe; then echo a: 2 > c.yaml; fi",
        "if probe; then echo a: 2 > c.yaml; else echo a: 3 > c.yaml; fi",
    ] {
        let error = after(command).map(|it| listed(&it)).unwrap_err().to_string();
        assert!(error.contains("only a run could tell"), "{command}: {error}");
    }
    for command in ["sed s/1/2/ c.yaml", "cp c.yaml kept/", "probe || { : > c.yaml; exit; }"] {
        assert_eq!(listed(&after(command).unwrap()), "a=1", "{command}");
    }
}

#[test]
fn a_long_loop_leaves_alone_what_it_does_not_change() {
    let nodes = "N=1024; for ((i = 1; i < N; i++)); do srun -w node$i ray start & done";
    assert_eq!(passed(&format!("{nodes}; run i=$i n=$N"), &[]), "i=?i n=1024");
}

#[test]
fn an_option_that_changes_what_commands_mean_is_refused() {
    for option in ["nocasematch", "lastpipe"] {
        let error = read(&format!("shopt -s {option}\npython -m a.main x=1"), &[]).unwrap_err();
        assert!(error.to_string().contains(option), "{error}");
    }
}

#[test]
fn a_probe_of_the_device_finds_nvidia_and_says_so() {
    for probe in [
        "d=$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo cuda)",
        "if lspci | grep -qi nvidia; then d=cuda; else d=npu; fi",
        r#"[ -x "$(command -v nvidia-smi)" ] && d=cuda"#,
        "if command -v npu-smi >/dev/null; then d=npu; elif nvidia-smi; then d=cuda; fi",
        "d=$(python3 - <<'END'\nfrom x.utils.device import get_device_name\nprint(get_device_name())\nEND\n)",
    ] {
        let launch = read(&format!("{probe}\npython -m a.main d=$d"), &[]).unwrap();
        assert!(launch.assumptions.concat().contains("NVIDIA"), "{probe}");
        assert_eq!(listed(&hydra(launch).unwrap()), "d=cuda");
    }
}

#[test]
fn nothing_is_executed() {
    let folder = tempfile::tempdir().unwrap();
    let marker = folder.path().join("marker").display().to_string();
    let script =
        format!("touch {marker}; echo x > {marker}; eval touch {marker}; run a=$(touch {marker})");
    assert_eq!(passed(&script, &[]), "a=?");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn each_setting_keeps_its_line_however_the_file_was_saved() {
    let script =
        "v=(\n  a.n=1 # first\n  # a.b=0\n  a.b=2\n)\npython -m a.main \"${v[@]}\" \\\n  c=3\n";
    let utf16: Vec<u8> =
        format!("\u{feff}{script}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let windows = format!("\u{feff}{}", script.replace('\n', "\r\n"));
    for saved in [script.as_bytes(), windows.as_bytes(), &utf16] {
        let settings = read_files(&[("run.sh", saved)], &[], hydra).unwrap();
        let line = |key| match settings.get(key).unwrap().origin {
            Origin::File { line, .. } => line,
            Origin::CommandLine | Origin::Log { .. } => 0,
        };
        assert_eq!([line("a.n"), line("a.b"), line("c")], [2, 4, 7]);
    }
    let error = read_files(&[("run.sh", &utf16[2..])], &[], hydra).unwrap_err();
    assert!(error.to_string().contains("UTF-16"), "{error}");
}

#[test]
fn arguments_are_applied_and_it_is_known_whether_the_script_forwards_them() {
    for (tail, forwards) in
        [("a=1 \"$@\"", true), ("a=1", false), ("$@ a=1", false), ("a=1 e=${1:-x} $@", false)]
    {
        let launch = read(&format!("python -m a.main {tail}"), &["a=2"]).unwrap();
        assert_eq!(launch.invocations[0].forwards_arguments, forwards, "{tail}");
        assert!(listed(&hydra(launch).unwrap()).starts_with("a=2"), "{tail}");
    }
    let options = r#"while [ $# -gt 0 ]; do case $1 in --size) s=$2; shift 2;; *) break;; esac; done; run s=$s "$@""#;
    assert_eq!(passed(options, &["--size", "7", "t=1"]), "s=7 t=1");
    let letters = r#"while getopts vs: o; do case $o in s) s=$OPTARG;; esac; done; shift $((OPTIND - 1)); run s=$s "$@""#;
    assert_eq!(passed(letters, &["-v", "-s", "7", "t=1"]), "s=7 t=1");
    let joined = r#"for a in "$@"; do case $a in --size=*) s=${a#*=};; esac; done; run s=$s"#;
    assert_eq!(passed(joined, &["--size=7"]), "s=7");
    assert_eq!(passed("n=$1; shift; run n=$n $@", &["4", "t=1"]), "n=4 t=1");
}

#[test]
fn sourced_and_called_scripts_are_followed() {
    let files: [(&str, &[u8]); 3] = [
        (
            "run.sh",
            b"here=$(cd \"$(dirname \"$0\")\" && pwd)\n. \"$here/env.sh\"\nB=2 bash inner.sh a=$A",
        ),
        ("env.sh", b"A=1"),
        ("inner.sh", b"python -m a.main b=$B \"$@\""),
    ];
    assert_eq!(listed(&read_files(&files, &[], hydra).unwrap()), "a=1 b=2");
    assert!(read("source gone.sh", &[]).unwrap().assumptions.concat().contains("gone.sh"));
}

#[test]
fn a_broken_script_is_refused_at_its_line() {
    for (script, said) in [
        ("python -m a.main a.b=1 \\ \n  c.d=2", "run.sh:2: `c.d=2` is cut off"),
        ("python -m a.main \\\n  # off\n  --c 2", "run.sh:3: `--c` is cut off"),
        ("\nx='open", "run.sh:2: a quote"),
        ("if true; then\n  x=1", "run.sh:2: the script ends inside a block"),
        ("export P=<your_path>\n", "run.sh:1: `<your_path>` is a placeholder"),
        ("```bash\nx=1\n```", "Markdown fence"),
        ("for a in 1; do break 2; done", "several loops"),
        ("x=$((1 / 0))", "run.sh:1: 1 / 0 has no value"),
        ("x=$((0.5 * 2))", "is not integer arithmetic"),
        ("echo 99999999999>x", "is not a file descriptor"),
    ] {
        let error = read(script, &[]).unwrap_err().to_string();
        assert!(error.contains(said), "{error}");
    }
}

#[test]
fn a_sequence_that_is_cut_short_is_not_taken_for_the_whole() {
    let counted = |last| {
        let launch = read(&format!("python a.py n=$(seq {last} | wc -l)"), &[]).unwrap();
        listed(&hydra(launch).unwrap())
    };
    assert_eq!((counted(8), counted(5_000)), ("n=8".to_owned(), "n=?".to_owned()));
}

#[test]
fn input_past_a_limit_is_refused() {
    for (script, limited) in [
        ("#".repeat(300_000), "KiB"),
        ("$(".repeat(2_000), "nested brackets"),
        ("if a; then ".repeat(20_000), "brackets and blocks"),
        ("{ echo '}'; ".repeat(4_900) + &"} ".repeat(4_900), "nested blocks"),
        ("f() { f; }; f".into(), "nested blocks"),
        ("a=a; echo $((a))".into(), "nested blocks"),
        ("source run.sh".into(), "nested blocks"),
        ("while :; do :; done".into(), "rounds"),
        ("while :; do sleep 1; done; python a.py".into(), "rounds"),
        ("for i in {1..999}; do for j in {1..999}; do :; done; done".into(), "steps"),
        ("a=xx; while :; do a=$a$a; done".into(), "expanded"),
    ] {
        let error = read(&script, &[]).unwrap_err();
        assert!(
            matches!(error, LaunchError::Limit { what, .. } if what.contains(limited)),
            "{limited}: {error}"
        );
    }
}

/// Each of these would keep the parser or the evaluator busy for minutes or years.
#[test]
fn slow_scripts_are_refused_by_a_count_of_work() {
    let nested = |open: &str, close: &str, depth| open.repeat(depth) + "1" + &close.repeat(depth);
    let megabyte = format!("a=x; {}", "a=$a$a; ".repeat(20));
    let often = |body: &str| format!("for i in {{1..999}}; do {body}; done");
    for script in [
        format!("echo {}", nested("${a[", "]}", 12)),
        format!("echo $(({}))", nested("a[", "]", 12)),
        format!("echo $(({}1))", "a=a?".repeat(60)),
        format!("echo {}", nested("\"x$(echo ')' ", ")\"", 40)),
        format!("cat <<E\n{}\nE", "$( ')' ".repeat(60)),
        nested("case a in a) ", "\nesac", 60),
        "case a in a) echo esac; ".repeat(60),
        "( echo ')'; ".repeat(60),
        format!("{megabyte} [[ $a == {} ]]", "*x".repeat(500)),
        megabyte.clone() + &often(": ${#a}"),
        megabyte + &often("(a[1]=1)"),
    ] {
        let error = read(&script, &[]).unwrap_err();
        assert!(error.to_string().contains("20000000 operations"), "{error}: {script}");
    }
}

#[test]
fn ordinary_nesting_stays_far_from_the_limit_of_work() {
    let defaults = r#"n="${A:-"${B:-"${C:-$(echo "$(( (1 + 2) * ${#v[@]} + 4 ))")}"}"}""#;
    let cases = "case $n in 4) echo \"it's (4\";; *) echo in this case;; esac\n".repeat(200);
    let script = format!("for i in {{1..20}}; do {defaults}; done\n{cases}run n=$n");
    assert_eq!(passed(&script, &[]), "n=4");
}

#[test]
fn a_child_shell_is_followed_however_it_is_started() {
    let child = "python -m a.main n=${N:-1} \"$@\"";
    for (script, expected) in [
        ("nohup ./child.sh x=2 > log 2>&1 &", "n=1 x=2"),
        ("bash +x child.sh", "n=1"),
        ("python -m a.submit --name job -- bash child.sh", "n=1"),
        ("srun -N 2 env N=3 ./child.sh", "n=3"),
        ("export N=3; env -u N bash child.sh", "n=1"),
        ("export N=3; env -i bash -euo pipefail child.sh", "n=1"),
        ("bash -o pipefail -c 'python -m a.main x=$1' name 2", "x=2"),
        ("N=3; bash <<END\npython -m a.main n=$N\nEND", "n=3"),
        ("echo 'python -m a.main x=$1' | bash -s 2", "x=2"),
        ("N=2; source ./gpu_profile; python -m a.main n=$N", "n=5"),
        ("#SBATCH -N 1\ncd $SLURM_SUBMIT_DIR; bash $SLURM_SUBMIT_DIR/child.sh", "n=1"),
    ] {
        let files = [("run.sh", script), ("child.sh", child), ("gpu_profile", "N=5")];
        let settings = read_files(&files.map(|(name, text)| (name, text.as_bytes())), &[], hydra);
        assert_eq!(listed(&settings.unwrap()), expected, "{script}");
    }
    // After a program, the name of a shell is only a value.
    let files = [("run.sh", "python -m a.main bash child.sh"), ("child.sh", child)];
    let files = files.map(|(name, text)| (name, text.as_bytes()));
    let refused = read_files(&files, &[], hydra).unwrap_err();
    assert!(refused.to_string().contains("bash"), "{refused}");
    let added = read("cat more | xargs python -m a.main n=1", &[]).and_then(hydra).unwrap_err();
    assert!(added.to_string().contains("the input of xargs"), "{added}");
}
