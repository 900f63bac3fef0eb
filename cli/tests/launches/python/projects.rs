//! The habits of research projects: registries, copied trainers, generated files and wrappers.

use super::{IMPORTS, listed, notebook, read, seen};
use crate::{Launch, assert_says};

const FLAGS: &str = "--gpu h100 --max-tokens 1024";
const MODEL: &str = "'Qwen/Qwen2.5-0.5B'";

fn launch(body: &str) -> Launch {
    Launch::new(&[("train.py", &format!("{IMPORTS}{body}\n"))], FLAGS)
}

#[test]
fn the_scripts_own_decorators_are_followed() {
    let registry = "ALL = {}
def register(name):
  def add(it):
    ALL[name] = it
    return it
  return add
@register('f')
def size(base=3): return base
@register('c')
class Sizes: large = 5
if 'f' not in ALL: raise KeyError()
GRPOTrainer('m', args=GRPOConfig(x=ALL['f'](), y=ALL['c'].large))";
    assert_eq!(seen(registry, ""), "x=3 y=5");
    let wrapper = "import functools
def doubled(function):
  @functools.wraps(function)
  def call(*args, **kwargs): return 2 * function(*args, **kwargs)
  return call
@doubled
def size(base=3): return base
GRPOTrainer('m', args=GRPOConfig(x=size()))";
    assert_eq!(seen(wrapper, ""), "x=6");
}

#[test]
fn files_and_modules_are_found_from_the_scripts_own_path() {
    let script = format!(
        "{IMPORTS}import importlib, pathlib\nROOT = pathlib.Path(__file__).resolve().parents[1]\n\
         sys.path.insert(0, str(ROOT / 'lib'))\nsizes = importlib.import_module('sizes')\n\
         file = ROOT.joinpath('configs', 'small.yaml')\n\
         GRPOTrainer('m', args=GRPOConfig(x=sizes.X, z=file.stem, **yaml.safe_load(file.open())))"
    );
    let files =
        [("bin/train.py", &*script), ("lib/sizes.py", "X = 1"), ("configs/small.yaml", "y: 2")];
    assert_eq!(listed(read(&files, "")), "x=1 y=2 z=small");
}

#[test]
fn a_trainer_in_another_file_is_found_however_that_is_imported() {
    let importer = "import trl\ndef go(): trl.GRPOTrainer('m', args=trl.GRPOConfig(x=1))";
    for script in [
        "from importer import(go)\ngo()",
        "from\timporter\timport\tgo\ngo()",
        "import os, \\\n  importer as it\nit.go()",
        "import os; from importer import go; from os import path\ngo()",
    ] {
        assert_eq!(
            listed(read(&[("a.py", script), ("importer.py", importer)], "")),
            "x=1",
            "{script}"
        );
    }
}

#[test]
fn no_old_value_stands_in_for_one_that_the_script_replaces() {
    let with_file = |write: &str| {
        let script = format!(
            "{IMPORTS}import json\n{write}\nGRPOTrainer('m', args=GRPOConfig(deepspeed='ds.json'))"
        );
        listed(read(&[("train.py", &script), ("ds.json", "{\"stage\": 3}")], ""))
    };
    assert_eq!(with_file("open('ds.json')"), "deepspeed=ds.json");
    assert_eq!(
        with_file("with open('./ds.json', 'w') as f: json.dump({'stage': 1}, f)"),
        "deepspeed.stage=1"
    );
    assert_says(&with_file("open('ds.json', 'w').write(make())"), "`deepspeed` depends on");

    assert_eq!(
        seen("X = 1\nfrom absent import *\nGRPOTrainer('m', args=GRPOConfig(x=X))", ""),
        "x=?"
    );
    let defaults = "p = argparse.ArgumentParser()\np.set_defaults(x=1, y=1)\n\
                    p.add_argument('--x', default=2)\np.add_argument('--y')\n\
                    GRPOTrainer('m', args=GRPOConfig(**vars(p.parse_args())))";
    assert_eq!(seen(defaults, ""), "x=2 y=1");
    let cast = |to: &str| {
        let model = "AutoModelForCausalLM.from_pretrained('m', dtype='bfloat16')";
        seen(&format!("GRPOTrainer({model}.to({to}))"), "")
    };
    assert_eq!(cast("pick_device()"), "dtype=bfloat16");
    assert_says(&cast("pick_device(), pick_dtype()"), "`dtype` depends on `pick_dtype()`");
    let late = "t = GRPOTrainer('m')\nt.num_generations = 64\nt.train()";
    assert_says(&seen(late, ""), "`num_generations` depends on");
    assert_eq!(seen(late, "num_generations=64"), "num_generations=64");
}

#[test]
fn steps_of_a_generation_may_be_set_after_its_batch() {
    let script = "c = GRPOConfig(generation_batch_size=8)\nc.generation_batch_size = 16\n\
                  c.steps_per_generation = 2\nGRPOTrainer('m', args=c)";
    assert_eq!(seen(script, ""), "steps_per_generation=2");
}

#[test]
fn preparing_a_quantised_model_turns_checkpointing_on() {
    let prepared = |loading: &str, more: &str| {
        let model = format!("AutoModelForCausalLM.from_pretrained('m', {loading})");
        let model = format!("peft.prepare_model_for_kbit_training({model}, {more})");
        let config = "GRPOConfig(gradient_checkpointing=False)";
        seen(&format!("import peft\nGRPOTrainer({model}, args={config})"), "")
    };
    let quantised = "quantization_config=BitsAndBytesConfig(load_in_4bit=True)";
    assert_says(&prepared(quantised, ""), "checkpointing=true");
    assert_says(&prepared(quantised, "use_gradient_checkpointing=False"), "checkpointing=false");
    assert_says(&prepared("", ""), "checkpointing=false");
}

#[test]
fn a_copy_of_grpos_trainer_gets_a_verdict_and_a_warning() {
    let stock = launch(&format!("GRPOTrainer({MODEL}, args=GRPOConfig(beta=0.1)).train()"));
    for call in ["super().__init__(", "Trainer.__init__(self, "] {
        let copy = launch(&format!(
            "from transformers import Trainer
class Own(Trainer):
  def __init__(self, model, args):
    model = AutoModelForCausalLM.from_pretrained(model, dtype='float32')
    self.ref_model = make_reference(model.name_or_path)
    self.beta = args.beta
    {call}model=model, args=args)
  def compute_loss(self): pass
Own({MODEL}, GRPOConfig(beta=0.1)).train()"
        ));
        assert_eq!(copy.json("check", "")["headline"], stock.json("check", "")["headline"]);
        assert_says(&copy.text("check", ""), "taken to use memory as GRPOTrainer does");
    }
}

#[test]
fn what_does_not_count_is_named() {
    for (before, arguments, said) in [
        ("", "args=GRPOConfig(load_in_4bit=True)", "GRPOConfig has no `load_in_4bit`"),
        ("p.requires_grad = True", "peft_config=LoraConfig()", "only the adapter's are counted"),
        ("torch.cuda.set_per_process_memory_fraction(0.5)", "", "give it as --gpu-memory"),
    ] {
        let script = format!("{before}\nGRPOTrainer({MODEL}, {arguments})");
        assert_says(&launch(&script).text("check", ""), said);
    }
    for (script, refused) in [
        ("import trl\ntrl.SFTTrainer(load(), args=make())", "SFTTrainer, which does no"),
        (
            "import trl\nm = trl.AutoModelForCausalLMWithValueHead.from_pretrained('m')\ntrl.PPOTrainer(c, m)",
            "before 0.12",
        ),
        ("GRPOTrainer('m', peft_config=LoraConfig(rank_pattern={'q_proj': 512}))", "another rank"),
        (
            "GRPOTrainer('m', args=GRPOConfig(generation_kwargs={'num_beams': 4}))",
            "several candidates",
        ),
    ] {
        assert_says(&launch(script).outcome(""), refused);
    }
}

#[test]
fn a_limit_among_the_arguments_of_generation_wins() {
    let job = |config: &str| {
        let script = format!("{IMPORTS}GRPOTrainer({MODEL}, args=GRPOConfig({config}))");
        let job = Launch::new(&[("train.py", &script)], "--gpu h100").text("check", "--emit-job");
        job.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n")
    };
    let given = job("max_completion_length=64, generation_kwargs={'max_new_tokens': 9000}");
    assert_eq!(given, job("max_completion_length=9000"));
    assert_ne!(given, job("max_completion_length=64"));
}

#[test]
fn a_variable_that_is_not_set_is_asked_for_as_a_flags_value() {
    let script = format!(
        "{IMPORTS}p = argparse.ArgumentParser()\np.add_argument('--beta')\n\
         p.add_argument('--x', action='store_true')\n\
         GRPOTrainer('m', args=GRPOConfig(**vars(p.parse_args())))"
    );
    let started = |flags: &str| {
        listed(read(&[("run.sh", &format!("python train.py {flags}")), ("train.py", &script)], ""))
    };
    assert_says(&started("--beta \"$BETA\""), "--env BETA=VALUE");
    assert_eq!(started("--x $MORE --beta 1 $REST"), "beta=1 x=true");
    let config = Launch::new(&[("run.sh", "trl grpo --config $RECIPE")], FLAGS);
    assert_says(&config.outcome(""), "--env RECIPE=VALUE");
}

#[test]
fn a_notebooks_commands_take_values_from_its_python() {
    let started = |cell: &str, arguments: &str| {
        let script = "%%writefile train.py\nimport os, sys, trl\n\
                      trl.GRPOTrainer('m', args=trl.GRPOConfig(x=sys.argv[1], y=os.getenv('Y', 0)))";
        let text = notebook(&[script, cell, &format!("!python train.py {arguments}")]);
        listed(read(&[("a.ipynb", &text)], ""))
    };
    assert_eq!(started("size = 4  # per GPU", "{size}"), "x=4 y=0");
    assert_eq!(started("size: str = 'a'\nos.environ['Y'] = '2'", "$size"), "x=a y=2");
    assert_eq!(started("size = 4\nsize *= 2\nos.environ['Y'] = str(size)", "$size"), "x=? y=?");
    assert_eq!(started("size = 4\nif large():\n  size = 8", "{size}"), "x=? y=0");
    assert_eq!(started("size = 4", "{size * 2}"), "x=? y=0");
}

#[test]
fn trl_0_18_passes_over_a_key_that_it_dropped_in_a_file() {
    let file = "model_name_or_path: Qwen/Qwen2.5-0.5B\nuse_vllm: true\nvllm_device: auto\nnum_generations: 4\n";
    let outcome = |more: &str| {
        Launch::new(&[("grpo.yaml", &format!("{file}{more}"))], "--gpu h100 --gpus 2")
            .text("check", "--verbose")
    };
    assert_says(&outcome("generation_batch_size: 16"), "TRL 0.18 has no `vllm_device`");
    assert_says(&outcome(""), "trl 0.15");
    assert!(!outcome("").contains("passes over"));
}
