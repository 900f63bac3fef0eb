//! What is followed of Python, and that the rest is unknown and never an old value.

use super::{listed, read, seen};
use crate::assert_says;

/// What `code` leaves in `x`, as a trainer gets it.
fn value(code: &str) -> String {
    let all = seen(&format!("{code}\nGRPOTrainer('m', args=GRPOConfig(x=x))"), "SIZE=3");
    all.strip_prefix("x=").unwrap_or(&all).to_owned()
}

#[track_caller]
fn assert_values(cases: &[(&str, &str)]) {
    let wrong = cases.iter().map(|(code, expected)| (code, expected, value(code)));
    let wrong: Vec<_> = wrong.filter(|(_, expected, found)| *expected != found).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn expressions_have_the_values_that_python_gives_them() {
    assert_values(&[
        ("x = 2 ** 10 // 3 + 1_000 - 0x10", "1325"),
        ("x = -7 // 2 * 10 + -7 % 3", "-38"),
        ("x = int(7 / 2) + round(2.5) + (1 << 4)", "21"),
        ("x = max(1, min([4, 9])) * len('abc')", "12"),
        ("a = 1.5\nx = f'Q{{{a}}}-{2 + 1}B' 'x' + \"{}-{b}\".format(1, b='z')", "Q{1.5}-3Bx1-z"),
        ("x = 'a/B-c'.split('/')[-1].lower().replace('-', '_')[:2]", "b_"),
        ("x = None or 0 or 5 and 6", "6"),
        ("x = 'a' if 1 < 2 <= 2 and 'b' not in ['a', None] else 'b'", "a"),
        ("a, (b, *c), d = 1, [2, 3, 4], 5\nx = sum(c) + a + b + d", "15"),
        ("d = {'a': 1, **dict(b=2)} | {'a': 3}\nd['b'] += d.pop('a')\nx = d.get('a', d['b'])", "5"),
        ("x = sum(v for k, v in {n: n * n for n in range(4)}.items() if k % 2)", "10"),
        ("a = b = [1]\nb += [2]\nx = len(a)", "2"),
        ("x = int(os.environ['SIZE']) * int(os.getenv('OTHER', '2'))", "6"),
        ("os.environ['SIZE'] = '9'\nx = os.environ.get('SIZE')", "9"),
        ("x = os.path.join('a', '/b', 'c')", "/b/c"),
        ("x = 1 if torch.cuda.is_available() else 2", "1"),
    ]);
}

#[test]
fn statements_functions_and_classes_are_followed() {
    assert_values(&[
        ("x = 0\nfor n in range(9):\n  if n == 1: continue\n  if n > 3: break\n  x += n", "5"),
        ("import functools\nx = functools.partial(lambda a, b, c: a - b * c, 9, c=1)(2, c=3)", "3"),
        (
            "x, l = 1, []\nfor a in range(99):\n  for b in range(99):\n    if probe(): l.append({a: b})",
            "1",
        ),
        ("x = 1\nwhile x < 100: x *= 3", "243"),
        ("def f(a, b=2, *c, d=4, **e): return a + b + len(c) + d + e['z']\nx = f(1, z=3)", "10"),
        ("def f():\n  global x\n  x = 2\nx = 1\nif __name__ == '__main__': f()", "2"),
        ("def f():\n  x = 2\nx = 1\nf()", "1"),
        ("def f(n): return lambda m: n * m\nx = f(2)(4)", "8"),
        ("match 'b':\n  case 'a': x = 1\n  case 'c' | 'b': x = 2\n  case _: x = 3", "2"),
        ("try:\n  x = 1\nexcept Exception:\n  x = 2", "1"),
        ("try:\n  raise E\nexcept E:\n  x = 2\nfinally:\n  x += 1", "3"),
        ("class C:\n  N = 2\n  @property\n  def m(self): return self.N * 2\nx = C().m + C.N", "6"),
        (
            "@dataclass\nclass A:\n  a: int = 1\n  b: list = field(default_factory=lambda: [5])\n\
             @dataclass\nclass B(A):\n  c: int = 0\n  def __post_init__(self): self.c = self.a * self.b[0]\n\
             x = replace(B(3), a=1).c",
            "15",
        ),
        ("def f(n): return n * f(n - 1) if n else 1\nx = f(3)", "6"),
        (
            "import dataclasses\n@dataclass\nclass A:\n  a: int = 2\n  b: bool = True\n\
             x = sum(f.default for f in dataclasses.fields(A) if f.type is int)",
            "2",
        ),
        (
            "import inspect\nx = 'beta' in set(inspect.signature(GRPOConfig.__init__).parameters)",
            "true",
        ),
        (
            "from dataclasses import fields\nx = 'beta' in {f.name for f in fields(GRPOConfig)}",
            "true",
        ),
        ("a = {'k': [1]}\nb = copy.deepcopy(a)\nb['k'][0] = 2\nx = a['k'][0]", "1"),
    ]);
}

#[test]
fn a_branch_on_an_unknown_makes_what_it_assigns_unknown() {
    assert_values(&[
        ("x = 1\nif probe(): x = 2", "?"),
        ("x = 1\nif probe(): y = 2", "1"),
        ("x = 1\nif probe() and x == 2: x = 3", "1"),
        ("if probe(): x = 2\nelse: x = 1 + 1", "2"),
        ("x = 1\nif probe():\n  x = 2\n  sys.exit(1)", "1"),
        ("def f():\n  if probe(): return 1\n  return 2\nx = f()", "?"),
        ("d = {'k': 1}\ndef f():\n  if probe(): return\n  d['k'] = 2\nf()\nx = d['k']", "?"),
        ("x = 1\nfor n in [1, 2]:\n  if probe(): break\n  x = 3", "?"),
        ("n = 0\nfor line in probe(): n += 1\nx = 1 if n > 5 else 2", "?"),
        ("a = b = x = 0\nwhile probe(): x = b; b = a; a = 1", "?"),
        ("n = 0\nfor _ in range(1000): n += 1\nx = n", "?"),
        ("x = 1\nprobe() and (x := 2)", "?"),
        ("try:\n  probe()\n  x = 1\nexcept E:\n  x = 2", "?"),
        ("x = 0\ntry:\n  x = 1\n  probe()\n  x = 0\nexcept E:\n  pass", "?"),
        ("d = {}\nif probe(): d['k'] = 1\nx = d.get('k', 1 + 1)", "?"),
        ("d = {}\nif probe(): d['k'] = 1\nx = 'k' in d", "?"),
        ("a, b = {'k': 1}, {'k': 1}\n(a if probe() else b)['k'] = 2\nx = a['k']", "?"),
    ]);
}

#[test]
fn what_is_not_followed_is_unknown_and_keeps_no_old_value() {
    assert_values(&[
        ("x = torch.cuda.device_count() * 2", "?"),
        ("x = int(os.getenv('WORLD_SIZE', 1))", "?"),
        ("from elsewhere import SIZE\nx = 1 if SIZE else 2", "?"),
        ("x = 9 ** 99", "?"),
        ("x = 1 // 0", "?"),
        ("x = f'{3:03d}'", "?"),
        ("def f(n): return f(n + 1)\nx = f(0)", "?"),
        ("d = {'k': [1]}\ntune(d)\nx = d['k'][0]", "?"),
        ("d = {'k': 1}\nprint(d)\nlogger.info(d)\nx = d['k']", "1"),
        ("d = {'k': 1}\nd[probe()] = 2\nx = d['k']", "?"),
        ("d = {'k': 1}\nd.update(probe())\nx = d['k']", "?"),
        ("d = {'k': 1}\nd.clear()\nx = d.get('k')", "?"),
        ("d = {'k': 1}\ndef f(): d['k'] = 2\nlater(f)\nx = d['k']", "?"),
        ("x = 1\ndef f():\n  global x\n  x = 2\nlater(f)", "?"),
        ("d = {'k': 1}\ndef f(): d['k'] = 2\nlater(lambda: f())\nx = d['k']", "?"),
        ("l = [1, 2]\nurls = iter(l)\nx = len(l)", "2"),
        ("l = [1, 2]\nl.reverse()\nx = l[0]", "?"),
        ("l = [{'k': 1}] + probe()\nfor d in l: d['k'] = 2\nx = l[0]['k']", "?"),
        ("x = 1\nexec(probe())", "?"),
        ("@command()\ndef f(n=1): return n\nx = f()", "?"),
    ]);
}

#[test]
fn modules_beside_the_script_are_followed() {
    let script = "from project.settings import Config as C\nimport project.tools as t, trl\n\
                  trl.GRPOTrainer('m', args=t.doubled(C(num_generations=2)))";
    let files = [
        ("src/project/train.py", script),
        ("src/project/__init__.py", ""),
        ("src/project/tools/__init__.py", "from .sizes import *"),
        ("src/project/tools/sizes.py", "def doubled(c):\n  c.num_generations *= 2\n  return c"),
        (
            "src/project/settings.py",
            "import dataclasses, trl\n@dataclasses.dataclass\nclass Config(trl.GRPOConfig):\n  \
             beta: float = 0.1\n  benchmarks: str = 'own'",
        ),
    ];
    assert_eq!(listed(read(&files, "")), "beta=0.1 num_generations=4");
    // Without them, nothing is known of the configuration.
    assert_says(&listed(read(&files[..1], "")), "each of `per_device_train_batch_size`");
}

#[test]
fn argparse_reads_the_command_line() {
    let script = "p = argparse.ArgumentParser()
p.add_argument('name', nargs='?', default='m')
p.add_argument('-g', '--group-size', type=int, default='4')
p.add_argument('--fast', dest='engine', action='store_true')
p.add_argument('--save', action=argparse.BooleanOptionalAction, default=True)
p.add_argument('--urls', nargs='+', required=True)
a = p.parse_args()
GRPOTrainer(a.name, args=GRPOConfig(x=a.group_size * 2, use_vllm=a.engine, y=a.save, z=len(a.urls)))";
    assert_eq!(seen(script, ""), "use_vllm=false x=8 y=true z=?");
    assert_eq!(
        seen(script, "n --gr=3 --fast --no-save --urls a b"),
        "model_name_or_path=n use_vllm=true x=6 y=false z=2"
    );
    assert_eq!(seen(script, "-g 1 z=5 --beta 0.1"), "beta=0.1 use_vllm=false x=2 y=true z=5");
    assert_eq!(seen(script, "group_size=5 fast=true"), "use_vllm=true x=10 y=true z=?");

    let script = format!("{}{script}", super::IMPORTS);
    let started = |line| listed(read(&[("run.sh", line), ("train.py", &script)], ""));
    assert_eq!(started("G=2; python train.py -g $G"), "use_vllm=false x=4 y=true z=?");
    assert_eq!(started("python train.py -g $(nproc)"), "use_vllm=false x=? y=true z=?");
    assert_says(&started("python train.py --beta 0.1"), "does not take `--beta`");
}

#[test]
fn a_function_that_a_library_calls_is_followed() {
    let main = "def train(size=2): GRPOTrainer('m', args=GRPOConfig(x=size, y=1)).train()\n";
    assert_eq!(seen(&format!("import fire\n{main}fire.Fire(train)"), "--size 3"), "x=3 y=1");
    assert_eq!(seen(&format!("{main}app.run(train)"), ""), "x=? y=1");
}

#[test]
fn a_configuration_file_that_the_script_loads_is_read() {
    let script = "import trl, yaml\nfrom pathlib import Path\n\
                  with open(Path(__file__).parent / 'c.yaml') as f: c = yaml.safe_load(f)\n\
                  trl.GRPOTrainer(c['name'], args=trl.GRPOConfig(**c['train'], x=c['l'][1] + 1))";
    let files = [("train.py", script), ("c.yaml", "name: m\nl: [1, 2]\ntrain:\n  beta: 0.5\n")];
    let settings = read(&files, "");
    assert!(
        settings.as_ref().unwrap().get("beta").unwrap().origin.to_string().ends_with("c.yaml:4")
    );
    assert_eq!(listed(settings), "beta=0.5 x=3");
    assert_says(&listed(read(&files[..1], "")), "c.yaml`, which only a run could tell");
}
