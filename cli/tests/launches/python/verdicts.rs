//! The command, on Python.

use super::{IMPORTS, notebook};
use crate::{Launch, assert_says};

const LORA: &str = "from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

args = GRPOConfig(per_device_train_batch_size=4, num_generations=4, max_completion_length=1024)
GRPOTrainer('Qwen/Qwen2.5-3B-Instruct', len, args, peft_config=LoraConfig(r=16)).train()
";
const FLAGS: &str = "--gpu h100 --max-tokens 2048";

#[test]
fn a_script_and_its_wrapper_get_the_verdict_of_the_same_flags() {
    let peak = |launch: Launch| {
        let report = launch.json("check", FLAGS);
        assert_eq!(report["verdict"], "ok", "{report:#}");
        report["torch_allocated_high_bytes"].as_u64().unwrap()
    };
    let flags = "trl grpo --num_processes 1 --model_name_or_path Qwen/Qwen2.5-3B-Instruct --use_peft \
                 --per_device_train_batch_size 4 --num_generations 4 --max_completion_length 1024 \
                 --lora_dropout 0";
    let expected = peak(Launch::new(&[("run.sh", flags)], ""));
    let wrapper = [("lora.sh", "accelerate launch --num_processes 1 lora.py"), ("lora.py", LORA)];
    assert_eq!(peak(Launch::new(&[("lora.py", LORA)], "")), expected);
    assert_eq!(peak(Launch::new(&wrapper, "")), expected);
    assert_eq!(peak(Launch::new(&wrapper, "--from trl")), expected);
    assert_eq!(peak(Launch::new(&[("lora.ipynb", &notebook(&[LORA]))], "")), expected);
}

#[test]
fn an_unknown_setting_is_asked_for_by_name() {
    let script = LORA.replace("size=4", "size=4 * torch.cuda.device_count()");
    let launch = Launch::new(&[("lora.py", &script)], FLAGS);
    assert_says(
        &launch.outcome(""),
        "lora.py:4: `per_device_train_batch_size` depends on `torch.cuda",
    );
    assert_eq!(launch.outcome("per_device_train_batch_size=4"), "ok");
}

#[test]
fn a_fix_is_lines_to_edit_unless_the_script_passes_its_flags_on() {
    let launch = Launch::new(&[("lora.py", &LORA.replace("size=4", "size=256"))], FLAGS);
    assert_eq!(launch.json("check", "")["forwards_arguments"], false);
    assert_says(&launch.text("check", ""), "lora.py:4: per_device_train_batch_size=");
    launch.fix("");

    let parsed = |then: &str| {
        format!(
            "{IMPORTS}c, m = TrlParser((GRPOConfig, ModelConfig)).parse_args_and_config()\n{then}\n\
             GRPOTrainer('Qwen/Qwen2.5-0.5B', args=c)"
        )
    };
    let forwards = |script: &str| {
        Launch::new(&[("a.py", script)], FLAGS).json("check", "")["forwards_arguments"].clone()
    };
    assert_eq!(forwards(&parsed("c.model_init_kwargs = {'dtype': m.dtype}")), true);
    assert_eq!(forwards(&parsed("")), false);
}

#[test]
fn what_does_not_count_is_named() {
    let script = format!(
        "{IMPORTS}c, m = TrlParser((GRPOConfig, ModelConfig)).parse_args_and_config()
judge = AutoModelForCausalLM.from_pretrained('judge')
class Own(GRPOTrainer):
  def compute_loss(self): pass
Own('Qwen/Qwen2.5-0.5B', args=c)"
    );
    let files = [("run.sh", "python a.py --use_peft"), ("a.py", &script)];
    let report = Launch::new(&files, FLAGS).json("check", "").to_string();
    assert_says(&report, "run.sh:1: `use_peft` never reaches the trainer");
    assert_says(&report, "a.py:7: this loads a model beside the trainer's");
    assert_says(&report, "a.py:9: Own has its own compute_loss");
}

#[test]
fn a_file_with_no_trainer_is_not_a_launch() {
    for text in ["import trl\nprint(trl.__version__)", "", "print 'unfinished"] {
        assert_says(&Launch::new(&[("a.py", text)], FLAGS).outcome(""), "starts none of");
    }
}

#[test]
fn a_secret_is_masked() {
    let secret = "s3cr3tV4lu3Of0urs";
    let script = LORA.replace("size=4", &format!("size=256, hub_token=\"{secret}\""));
    for file in [("a.py", script.clone()), ("a.ipynb", notebook(&[&script]))] {
        let launch = Launch::new(&[(file.0, &file.1)], FLAGS);
        let shown = launch.text("check", "") + &launch.json("check", "").to_string();
        assert_says(&shown, "hub_token");
        assert!(!shown.contains(secret), "{shown}");
    }
}

#[test]
fn a_script_that_insists_on_a_model_takes_a_stand_in() {
    let script = format!(
        "{IMPORTS}c, m = TrlParser((GRPOConfig, ModelConfig)).parse_args_and_config()
if m.model_name_or_path is None or not os.getenv('DATA'): raise ValueError
GRPOTrainer(m.model_name_or_path, args=c)"
    );
    let launch = Launch::new(&[("a.py", &script)], FLAGS);
    assert_eq!(launch.json("check", "")["error"]["kind"], "incomplete");
    assert_says(&launch.outcome(""), "a.py:7: the script stops here");
    assert_eq!(launch.outcome("--env DATA=a --model Qwen/Qwen2.5-0.5B"), "ok");
}

#[test]
fn an_overflow_is_not_blamed_on_the_cache_that_it_would_leave_and_its_fix_is_python() {
    let script = LORA.replace("size=4", "size=8, use_vllm=True, vllm_mode='colocate'");
    let text = Launch::new(&[("train.py", &script)], "--gpu a100-40gb").text("check", "");
    assert_says(&text, "short in actor update; the largest holder is activations and logits");
    assert_says(&text, "add vllm_enable_sleep_mode=True");
    assert_says(&text, "so later phases hold its cached blocks");
}
