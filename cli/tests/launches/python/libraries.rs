//! What TRL, Transformers and PEFT make of what a script gives them.

use super::{IMPORTS, listed, notebook, read, seen};
use crate::assert_says;

#[test]
fn a_loaded_model_brings_its_dtype_attention_and_quantisation() {
    let loaded = |arguments: &str, then: &str| {
        let ignored = "GRPOConfig(model_init_kwargs={'dtype': 'float16'})";
        let model = format!("AutoModelForCausalLM.from_pretrained('m', {arguments}){then}");
        seen(&format!("GRPOTrainer({model}, args={ignored})"), "")
    };
    assert_eq!(loaded("token=secret(), device_map={'': 0}", ".to('cuda')"), "dtype=null");
    assert_eq!(loaded("dtype='auto'", ".to(torch.half)"), "dtype=float16");
    assert_eq!(
        loaded("torch_dtype=torch.bfloat16, attn_implementation='eager', device_map='auto'", ""),
        "attn_implementation=eager device_map=auto dtype=bfloat16"
    );
    assert_eq!(
        loaded("quantization_config=BitsAndBytesConfig(load_in_4bit=True), max_memory=1", ""),
        "dtype=null load_in_4bit=true model_init_kwargs.max_memory=1"
    );
    assert_says(&loaded("quantization_config=GPTQConfig(bits=4)", ""), "quantised by GPTQConfig");
    assert_says(&loaded("**options()", ""), "each of `dtype`, `attn_implementation`");
    // A variable is a name, but what is made of one may be a model.
    assert_eq!(seen("GRPOTrainer(os.environ['M'])", ""), "model_name_or_path=?");
    assert_says(&seen("m, t = load(os.environ['M'])\nGRPOTrainer(m)", ""), "each of `dtype`");
    let named = "GRPOTrainer('m', args=GRPOConfig(model_init_kwargs=dict(dtype=torch.bfloat16)))";
    assert_eq!(seen(named, ""), "dtype=bfloat16");
}

#[test]
fn adapters_rewards_and_optimizers_have_the_names_of_flags() {
    assert_eq!(seen("GRPOTrainer('m', peft_config=LoraConfig())", ""), "lora_r=8 use_peft=true");
    let wrapped = "m = AutoModelForCausalLM.from_pretrained('m')
GRPOTrainer(get_peft_model(m, LoraConfig(r=4, target_modules=['q_proj'], task_type='CAUSAL_LM')))";
    assert_eq!(seen(wrapped, ""), "dtype=null lora_r=4 lora_target_modules.0=q_proj use_peft=true");
    assert_eq!(seen("GRPOTrainer('m', [len, 'r'])", ""), "reward_model_name_or_path=r");
    assert_eq!(
        seen("GRPOTrainer('m', ['r', AutoModelForCausalLM.from_pretrained('s')])", ""),
        "reward_model_name_or_path.0=r reward_model_name_or_path.1=s"
    );
    let own = "import bitsandbytes as b\nGRPOTrainer('m', optimizers=(b.optim.AdamW8bit(p), None))";
    assert_eq!(seen(own, ""), "optim=adamw_bnb_8bit");
}

#[test]
fn a_saved_adapter_is_read_if_it_is_here() {
    let script = format!(
        "{IMPORTS}import peft\nm = AutoModelForCausalLM.from_pretrained('m')\nm.warnings_issued = 1\n\
         GRPOTrainer(peft.PeftModel.from_pretrained(m, 'sft', is_trainable=True))"
    );
    let saved = r#"{"peft_type": "LORA", "r": 64, "target_modules": ["q_proj"]}"#;
    let files = [("train.py", script.as_str()), ("sft/adapter_config.json", saved)];
    assert_says(&listed(read(&files, "")), "null lora_r=64 lora_target_modules.0=q_proj use_peft");
    assert_eq!(
        listed(read(&files[..1], "")),
        "dtype=null lora_r=? lora_target_modules=? use_peft=true"
    );
}

#[test]
fn a_subclass_of_a_trainer_passes_its_arguments_on() {
    let script = "class Own(GRPOTrainer):
  def __init__(self, *args, extra=1, **kwargs):
    kwargs['args'].beta = extra
    super().__init__(*args, **kwargs)
Own('m', args=GRPOConfig(beta=0), extra=2).train()";
    assert_eq!(seen(script, ""), "beta=2");
}

#[test]
fn a_configuration_keeps_no_value_that_may_have_changed() {
    let after = |change: &str, arguments| {
        seen(&format!("c = GRPOConfig(beta=0)\n{change}\nGRPOTrainer('m', args=c)"), arguments)
    };
    assert_eq!(after("c.beta = 1\nsetattr(c, 'x', 2)\nvars(c)['y'] = 3", ""), "beta=1 x=2 y=3");
    assert_eq!(after("c.use_vllm = os.getenv('V', 'false')", ""), "beta=0 use_vllm=true");
    assert_eq!(after("print(c)\nc.get_process_log_level()", ""), "beta=0");
    // `__post_init__` has already derived the steps of a generation.
    assert_eq!(
        after("c.gradient_accumulation_steps = 4", ""),
        "beta=0 gradient_accumulation_steps=4 steps_per_generation=1"
    );
    for change in ["tune(c)", "tune([c])", "setattr(c, name(), 1)", "c.set_training(batch_size=1)"]
    {
        assert_says(&after(change, ""), "`max_completion_length`, `beta`");
    }
    let other = "if probe(): c = GRPOConfig(beta=0, x=1)";
    assert_eq!(after(other, ""), "beta=0 x=?");
    assert_eq!(after(other, "x=2"), "beta=0 x=2");
    let late =
        "t = GRPOTrainer('m', args=GRPOConfig(x=1, y=1))\nt.args.x = 2\nt.train()\nt.args.y = 2";
    assert_eq!(seen(late, ""), "x=? y=1");
}

#[test]
fn a_flag_counts_only_if_the_script_passes_it_on() {
    let started = |passed: &str, flags: &str| {
        let script = format!(
            "{IMPORTS}@dataclass\nclass Own:\n  lora_rank: int = 2\n\
             own, config, model = TrlParser((Own, GRPOConfig, ModelConfig)).parse_args_and_config()\n\
             GRPOTrainer(model.model_name_or_path, {passed})"
        );
        let launch = format!("python train.py --config c.yaml {flags}");
        let file = "model_name_or_path: m\nbeta: 0.1\nlora_rank: 3\n";
        listed(read(&[("run.sh", &launch), ("train.py", &script), ("c.yaml", file)], ""))
    };
    assert_eq!(started("args=config", "--use_peft --dtype bfloat16 --beta 0.2"), "beta=0.2");
    assert_eq!(started("", "--beta 0.2"), "");
    assert_says(
        &started("peft_config=get_peft_config(model)", "--use_peft --lora_r 4"),
        "lora_r=4 use_dora=false use_peft=true",
    );
    assert_eq!(started("peft_config=LoraConfig(r=own.lora_rank)", ""), "lora_r=3 use_peft=true");

    let script = format!(
        "{IMPORTS}c, = HfArgumentParser(GRPOConfig).parse_args_into_dataclasses()\nGRPOTrainer('m', args=c)"
    );
    let files = [("run.sh", "python train.py --use_peft"), ("train.py", &script)];
    assert_says(&listed(read(&files, "")), "does not take `use_peft`");
}

#[test]
fn what_is_not_modelled_is_refused_by_name() {
    for (code, what) in [
        ("from unsloth import FastLanguageModel", "not modelled: Unsloth"),
        ("import vllm\nvllm.LLM('m')", "an engine that the script starts itself"),
        ("for p in m.parameters(): p.requires_grad = False", "the script freezes itself"),
    ] {
        assert_says(&seen(&format!("{code}\nGRPOTrainer('m').train()"), ""), what);
        assert_eq!(seen(&format!("GRPOTrainer('m').train()\n{code}"), ""), "");
    }
    let other = "import peft\nGRPOTrainer('m', peft_config=peft.IA3Config())";
    assert_says(&seen(other, ""), "an adapter other than LoRA (IA3Config)");
}

#[test]
fn a_notebook_is_read_cell_by_cell() {
    let text = notebook(&[
        "%%capture\n!pip install trl \\\n  peft\n%env SIZE=3\nfiles = !ls\ntrl.GRPOConfig?",
        "%%html\n<b>not Python</b>",
        "%%writefile own.py\nGROUP = 5",
        "import os, own, trl\nx = (own.GROUP\n  % int(os.environ['SIZE']))\ny = '''\n!a\n'''.strip()",
        "c = trl.GRPOConfig(\n  x=x,\n  y=y,\n)\n%time trl.GRPOTrainer('m', args=c).train()",
        "this cell was never finished",
    ]);
    let settings = read(&[("a.ipynb", &text)], "");
    let line = text.lines().position(|line| line.contains("x=x")).unwrap() + 1;
    let origin = settings.as_ref().unwrap().get("x").unwrap().origin.to_string();
    assert!(origin.ends_with(&format!("a.ipynb:{line}")), "{origin}");
    assert_eq!(listed(settings), "x=2 y=!a");

    let text = notebook(&[
        "%%writefile train.py\nimport sys, trl\ntrl.GRPOTrainer(sys.argv[1])",
        "!accelerate launch train.py n",
    ]);
    assert_eq!(listed(read(&[("a.ipynb", &text)], "")), "model_name_or_path=n");
}
