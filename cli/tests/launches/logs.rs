//! `check` of a run's console log. Every log here is made up, in the formats that the frameworks print.

use serde_json::{Value, json};

use crate::{Launch, assert_says, words};

const GIB: f64 = (1_u64 << 30) as f64;

const COMMAND: &str = "python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \
    data.train_batch_size=64 data.max_prompt_length=512 data.max_response_length=2048 \
    actor_rollout_ref.model.path=Qwen/Qwen2.5-7B actor_rollout_ref.model.use_remove_padding=True \
    actor_rollout_ref.actor.ppo_mini_batch_size=64 actor_rollout_ref.actor.use_dynamic_bsz=True \
    actor_rollout_ref.actor.ppo_max_token_len_per_gpu=16384 actor_rollout_ref.rollout.n=8 \
    actor_rollout_ref.rollout.name=vllm trainer.n_gpus_per_node=8";

/// With another process's line, and a warning of its own process, in the middle.
const CONFIGURATION: &str = "\
(TaskRunner pid=11) {'actor_rollout_ref': {'actor': {'fsdp_config': {'optimizer_offload': True},
(TaskRunner pid=11)                                  'ppo_micro_batch_size': None,
(WorkerDict pid=12)                                  'ppo_mini_batch_size': 3,
(TaskRunner pid=11)                                  'ppo_mini_batch_size': 64,
(TaskRunner pid=11) UserWarning: that option is deprecated, {really
(TaskRunner pid=11)                                  'use_dynamic_bsz': True},
(TaskRunner pid=11)                        'model': {'path': 'Qwen/'
(TaskRunner pid=11)                                          'Qwen2.5-7B'},
(TaskRunner pid=11)                        'rollout': {'gpu_memory_utilization': 0.5, 'n': 8, 'name': 'vllm',
(TaskRunner pid=11)                                    'tensor_model_parallel_size': 2}},
(TaskRunner pid=11)  'algorithm': {'adv_estimator': 'grpo'},
(TaskRunner pid=11)  'data': {'max_prompt_length': 512, 'max_response_length': 2048, 'train_batch_size': 64},
(TaskRunner pid=11)  'trainer': {'n_gpus_per_node': 4, 'nnodes': 1, 'wandb_api_key': 'hunter2'}}
";

const OUT_OF_MEMORY: &str = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 4.00 GiB. \
    GPU 0 has a total capacity of 79.00 GiB of which 1.00 GiB is free. Including non-PyTorch memory, \
    this process has 75.00 GiB memory in use. Process 7 has 3.00 GiB memory in use. Of the allocated \
    memory 71.00 GiB is allocated by PyTorch, and 2.00 GiB is reserved by PyTorch but unallocated.\n";

const SWIFT: &str = "--rlhf_type grpo --model Qwen/Qwen2.5-7B --torch_dtype bfloat16 --max_length 256 \
    --max_completion_length 1024 --num_generations 4 --per_device_train_batch_size 4";

fn step(number: u32, mean: f64, allocated: f64) -> String {
    format!(
        "(TaskRunner pid=11) step:{number} - actor/perf/max_memory_allocated_gb:np.float64({allocated}) \
         - response_length/mean:{mean} - response_length/max:2000.0 - prompt_length/mean:100.25 \
         - prompt_length/max:{}.0\n",
        400 - number
    )
}

fn traceback(functions: &str) -> String {
    let frame = |name| format!("  File \"x.py\", line 1, in {name}\n    call()\n");
    "Traceback (most recent call last):\n".to_owned()
        + &functions.split(' ').map(frame).collect::<String>()
}

fn lived() -> String {
    format!("+ {COMMAND}\n{}{}", step(1, 900.5, 30.0), step(2, 700.0, 32.5))
}

fn died() -> String {
    lived() + &traceback("fit _update_actor backward") + OUT_OF_MEMORY
}

fn log(text: &str) -> Launch {
    Launch::new(&[("train.log", text)], "")
}

fn gib(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is no size")) / GIB
}

fn setting<'a>(report: &'a Value, key: &str) -> &'a Value {
    let mut all = report["settings"].as_array().unwrap_or_else(|| panic!("{report}")).iter();
    all.find(|it| it["key"] == key).unwrap_or_else(|| panic!("{key} was not used"))
}

#[test]
fn a_log_gives_what_its_launch_and_its_lengths_give() {
    let report = log(&lived()).json("check", "--gpu h100");
    let observed = &report["observed"];
    assert_eq!([&observed["mean_tokens"], &observed["max_tokens"]], [1001, 2399]);
    assert_eq!(gib(&observed["torch_allocated_bytes"]), 32.5);
    assert_eq!(observed.get("failure"), Some(&Value::Null));
    assert_says(
        &words(&report["assumptions"]),
        "verl is 0.8.0 or later, by the names of the metrics",
    );

    let flags = "--gpu h100 --from verl@0.8";
    let of_log = log(&lived()).json("check", flags);
    let launch = Launch::new(&[("run.sh", COMMAND)], flags);
    let of_launch = launch.json("check", "--mean-tokens 1001 --max-tokens 2399");
    for field in ["verdict", "phases", "gpu_used_bytes", "torch_allocated_high_bytes"] {
        assert_eq!(of_log.get(field).unwrap(), &of_launch[field], "{field}");
    }
    assert_eq!(of_launch.get("observed"), None);
}

#[test]
fn a_death_has_its_phase_its_holders_and_a_fix_that_holds() {
    let launch = log(&died());
    let report = launch.json("check", "");
    assert_eq!(report["verdict"], "fails");
    let failure = &report["observed"]["failure"];
    assert_eq!((&failure["phase"], &failure["step"]), (&json!("actor update"), &json!(3)));
    assert_eq!(gib(&failure["requested_bytes"]), 4.0);
    let holders = failure["holders"].as_array().unwrap().iter().map(|it| gib(&it["bytes"]));
    assert_eq!(holders.collect::<Vec<_>>(), [71.0, 3.0, 2.0, 2.0]);
    assert_eq!(gib(&report["observed"]["gpu_memory_bytes"]), 79.0);
    assert_eq!(report["findings"][0]["location"]["line"], 11);
    assert_says(&words(&report["observed"]["disagreements"]), "the prediction missed that");

    let fix = launch.fix("");
    launch.run("check", "--html page.html");
    let page = std::fs::read_to_string(launch.folder.path().join("page.html")).unwrap();
    for shown in [launch.text("check", ""), page] {
        for part in ["step 3 (actor update)", "another process (7)", "32.5 GiB"] {
            assert_says(&shown, part);
        }
        assert_says(&shown, fix.split(' ').next().unwrap());
    }
    // The run lacked 3 GiB, so a GPU with less than that more does not save it.
    assert_eq!(launch.json("check", "--gpu-memory 81GiB")["verdict"], "fails");
    let barely = launch.json("check", "--gpu-memory 84GiB");
    assert_eq!(barely["verdict"], "at-risk");
    assert_says(barely["settled_by"]["supply"].as_str().unwrap(), "SHARDLOCK_GUARD=1");
    assert_eq!(launch.outcome("--gpu h200"), "ok");
}

#[test]
fn each_kind_of_death_is_placed_by_its_traceback() {
    let wake = "RuntimeError: CUDA Error: out of memory at cumem_allocator.cpp:62\n";
    let start = "ValueError: Free memory on device (30.0/79.0 GiB) on startup is less than desired \
                 GPU memory utilization (0.5, 39.5 GiB).\n";
    let host = "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.\n\
                Memory on the node (IP: 10.0.0.1, ID: a) where the task was running was 490.00GB / 500.00GB\n";
    let old = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 79.00 GiB total \
               capacity; 70.00 GiB already allocated; 1.00 GiB free; 76.00 GiB reserved in total by PyTorch)\n";
    for (functions, error, expected) in [
        (
            "fit compute_ref_log_prob compute_log_prob",
            OUT_OF_MEMORY,
            "gpu-memory reference log-probs 3",
        ),
        ("fit compute_log_prob", old, "gpu-memory old log-probs 3"),
        ("fit generate_sequences wake_up", wake, "engine-wake weight sync 3"),
        ("fit _save_checkpoint", host, "host-memory save 3"),
        ("launch_server", start, "engine-start init 0"),
    ] {
        let before = if error == start { format!("+ {COMMAND}\n") } else { lived() };
        let report = log(&(before + &traceback(functions) + error)).json("check", "--gpu h100");
        let failure = &report["observed"]["failure"];
        let found = format!("{} {} {}", failure["kind"], failure["phase"], failure["step"]);
        assert_eq!(found.replace('"', ""), expected);
        assert_eq!(report["verdict"], "fails", "{expected}");
    }
}

#[test]
fn a_printed_configuration_is_read_between_other_lines() {
    let launch = log(&(CONFIGURATION.to_owned() + &step(1, 900.5, 30.0)));
    let report = launch.json("check", "--gpu h100");
    let batch = setting(&report, "actor_rollout_ref.actor.ppo_mini_batch_size");
    assert_eq!(batch["value"], "64");
    assert_says(&batch["origin"].to_string(), "train.log");
    assert_eq!(setting(&report, "actor_rollout_ref.model.path")["value"], "Qwen/Qwen2.5-7B");
    assert_eq!(setting(&report, "trainer.n_gpus_per_node")["value"], "4");
    assert!(
        !(report.to_string() + &launch.text("check", "--gpu h100 --verbose")).contains("hunter2")
    );
}

#[test]
fn what_a_log_lacks_is_asked_for_by_its_flag() {
    let no_gpu = log(&lived()).json("check", "")["error"].to_string();
    assert_says(&no_gpu, "--gpu-memory");
    assert_says(&no_gpu, "step 2 completed, a mean length of 1001");
    let no_steps = log(&format!("+ {COMMAND}\n")).json("check", "--gpu h100");
    assert_says(&words(&no_steps["assumptions"]), "--mean-tokens and --max-tokens supply");

    let (cut, _) = CONFIGURATION.split_once("'trainer'").unwrap();
    assert_says(&log(cut).outcome("--gpu h100"), "cut short, before trainer.n_gpus_per_node");
    assert!(log(cut).json("check", "--gpu h100 --gpus 4")["verdict"].is_string());

    let error_alone = log(&(traceback("update_policy") + OUT_OF_MEMORY)).json("check", "");
    let message = error_alone["error"]["message"].as_str().unwrap();
    assert_says(message, "shardlock check run.sh train.log");
    assert_says(message, "3.0 GiB short");
    assert_eq!(error_alone["observed"]["failure"]["phase"], "actor update");
    assert_says(&log("hello\n").outcome(""), "has no settings, steps or memory errors");
}

#[test]
fn a_launch_and_its_log_go_together_in_any_form() {
    let whole = died();
    let (_, without_command) = whole.split_once('\n').unwrap();
    let mut launch = Launch::new(&[("run.sh", COMMAND), ("train.log", without_command)], "");
    let together = launch.json("check", "train.log");
    assert_eq!(together["phases"], log(&whole).json("check", "")["phases"]);
    assert_eq!(together["observed"]["failure"]["step"], 3);
    assert_eq!(launch.json("check", "--log train.log"), together);
    launch.arguments = "train.log run.sh".into();
    assert_eq!(launch.json("check", ""), together);

    let edited = COMMAND.replace("per_gpu=16384", "per_gpu=4096");
    let report =
        Launch::new(&[("run.sh", &edited), ("train.log", &whole)], "train.log").json("check", "");
    assert_says(&words(&report["warnings"]), "ppo_max_token_len_per_gpu is 4096 and was 16384");
    assert_eq!(report["verdict"], "ok");
}

#[test]
fn decorations_and_stray_bytes_change_nothing() {
    let plain = died();
    let launch = log(&plain);
    let read = |bytes: &[u8]| {
        std::fs::write(launch.folder.path().join("train.log"), bytes).unwrap();
        let mut report = launch.json("check", "--from verl@0.8");
        report["observed"]["failure"]["line"] = Value::Null;
        [&report["observed"], &report["phases"], &report["fix"]].map(Value::clone)
    };
    let expected = read(plain.as_bytes());
    let prefix = "(TaskRunner pid=11)";
    let bar = "Training Progress:  2%|█   | 1/50 [00:10<08:10, 10.0s/it]";
    let long = "x".repeat(3 << 20);
    for (name, text) in [
        ("CRLF", plain.replace('\n', "\r\n")),
        ("CR", plain.replace('\n', "\r")),
        ("pasted", plain.replace(' ', "\u{a0}")),
        ("mark", format!("\u{feff}{plain}")),
        ("colour", plain.replace(prefix, "\x1b[36m(Fork pid=11, ip=10.0.0.1)\x1b[0m")),
        ("repeats", plain.replace(".0\n", ".0\x1b[32m [repeated 7x across cluster]\x1b[0m\n")),
        ("bars", plain.replace(prefix, &format!("\r{bar}\r{bar}{prefix}"))),
        ("times", plain.lines().map(|line| format!("2026-01-01T00:00:00Z {line}\n")).collect()),
        ("long lines", plain.replace(prefix, &format!("{long}{prefix}"))),
        ("cut", plain.clone() + "(TaskRunner pid=11) ste"),
    ] {
        assert_eq!(read(text.as_bytes()), expected, "{name}");
    }
    let stray = plain.split_inclusive('\n').flat_map(|line| [line.as_bytes(), b"\xff\0\xc3(\n"]);
    assert_eq!(read(&stray.collect::<Vec<_>>().concat()), expected);
    let wide =
        format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    assert_eq!(read(&wide), expected);
}

#[test]
fn the_last_run_counts_unless_another_is_chosen() {
    let launch = log(&(died() + &lived()));
    let last = launch.json("check", "--gpu h100");
    assert_eq!([&last["observed"]["run"], &last["observed"]["runs"]], [2, 2]);
    assert!(last["observed"]["failure"].is_null());
    assert_says(&words(&last["warnings"]), "train.log:11: another run in this log died of memory");
    assert_eq!(launch.json("check", "--run 1")["observed"]["failure"]["step"], 3);
    assert_says(&launch.outcome("--run 3"), "--run must be from 1 to 2");

    // A run that only counts from 1 again has the settings and the GPUs of the one before.
    let again = log(&(died() + &step(1, 50.0, 20.0))).json("check", "");
    assert!(again["verdict"].is_string());
    assert_eq!([&again["observed"]["run"], &again["observed"]["mean_tokens"]], [2, 150]);
}

#[test]
fn an_error_that_did_not_kill_the_run_for_memory_is_a_warning() {
    for (text, warning) in [
        (
            died() + &step(3, 700.0, 33.0) + &step(4, 700.0, 33.0),
            "memory ran out, and the run went on",
        ),
        (lived() + &traceback("fit") + "KeyError: 'x'\n", "is no known memory error"),
    ] {
        let report = log(&text).json("check", "--gpu h100");
        assert!(report["observed"]["failure"].is_null());
        assert_says(&words(&report["warnings"]), warning);
    }
}

#[test]
fn steps_that_are_written_after_the_error_do_not_hide_it() {
    let bar = "Training Progress:  8%|█   | 4/50 [00:40<07:40, 10.0s/it]\n";
    let late = |last| (3..=last).map(|number| step(number, 700.0, 33.0)).collect::<String>();
    for (text, dying_step) in
        [(died() + &late(3), 4), (lived() + bar + OUT_OF_MEMORY + &late(4), 5)]
    {
        assert_eq!(log(&text).json("check", "")["observed"]["failure"]["step"], dying_step);
    }
}

#[test]
fn logged_lengths_do_not_bound_a_launch_with_higher_limits() {
    let launch = log(&lived());
    let assumed =
        |more: &str| words(&launch.json("check", &format!("--gpu h100 {more}"))["assumptions"]);
    assert_says(&assumed("data.max_response_length=8000"), "8512");
    assert_says(&assumed("data.max_prompt_length=2048 data.max_response_length=512"), "2560");
    assert_says(&assumed("data.max_response_length=8000 --max-tokens 3000"), "at most 3000");
    assert_says(&assumed("data.max_response_length=2000"), "at most 2399");
}

#[test]
fn a_death_is_known_by_any_of_its_messages_and_a_sample_is_none() {
    for (last_line, kind) in [
        ("Killed", json!("killed")),
        ("run.sh: line 3: 1234 Killed python3 -m verl", json!("killed")),
        ("[1]+  Killed                  bash run.sh", json!("killed")),
        ("srun: error: node1: task 0: Out Of Memory", json!("host-memory")),
        ("OSError: [Errno 12] Cannot allocate memory", json!("host-memory")),
        ("MemoryError", json!("host-memory")),
        ("RuntimeError: std::bad_alloc", json!("host-memory")),
        ("RuntimeError: CUDA driver error: out of memory", json!("gpu-memory")),
        ("Failed to CUDA calloc 10485760 bytes", json!("gpu-memory")),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED", json!("gpu-memory")),
        ("OutOfMemoryError: Out of memory allocating 2,048 bytes", json!("gpu-memory")),
        ("[response] RuntimeError: CUDA out of memory", Value::Null),
        ("If you see RuntimeError: CUDA out of memory, lower the batch", Value::Null),
        ("    except MemoryError:", Value::Null),
        ("The king was Killed", Value::Null),
    ] {
        let report = log(&format!("{}{last_line}\n", lived())).json("check", "--gpu h100");
        assert_eq!(report["observed"]["failure"]["kind"], kind, "{last_line}");
        assert_eq!(report["verdict"] == "ok", kind.is_null(), "{last_line}");
    }
}

#[test]
fn output_and_errors_may_be_joined_in_either_order() {
    let output = CONFIGURATION.to_owned() + &step(1, 900.5, 30.0) + &step(2, 700.0, 32.5);
    let errors = format!("+ {COMMAND}\n{}{OUT_OF_MEMORY}", traceback("fit _update_actor"));
    for text in [format!("{output}{errors}"), format!("{errors}{output}")] {
        let observed = &log(&text).json("check", "")["observed"];
        let found = [&observed["runs"], &observed["failure"]["step"], &observed["max_tokens"]];
        assert_eq!(found, [1, 3, 2399]);
    }
    let two_runs = log(&format!("{output}+ {COMMAND}\n{output}")).json("check", "--gpu h100");
    assert_eq!(two_runs["observed"]["runs"], 2);

    let steps = died() + &step(3, 700.0, 33.0) + &step(4, 700.0, 33.0);
    assert_eq!(log(&steps).json("check", "")["verdict"], "at-risk");
    assert_eq!(log(&(steps + "Training Progress:  8%|█ | 4/50 [00:40<07:40]\n")).outcome(""), "ok");
}

#[test]
fn a_key_that_equals_its_leader_follows_a_change_to_it() {
    let text = CONFIGURATION
        .replace("'use_dynamic_bsz'", "'ppo_max_token_len_per_gpu': 4096, 'use_dynamic_bsz'")
        .replace("'n': 8", "'log_prob_max_token_len_per_gpu': 4096, 'n': 8");
    let change = "--gpu h100 actor_rollout_ref.actor.ppo_max_token_len_per_gpu=9000";
    let report = log(&text).json("check", change);
    let follower = "actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu";
    assert_eq!(setting(&report, follower)["value"], "9000");
    assert_says(&words(&report["warnings"]), follower);
}

#[test]
fn what_a_log_cannot_tell_is_said() {
    let cut = format!("+ {COMMAND}\nstep:1 - prompt_length/max:400.0 - response_length/max:20");
    assert!(log(&cut).json("check", "--gpu h100")["observed"]["max_tokens"].is_null());

    let other = log(&(lived() + &traceback("fit") + "KeyError: 'x'\n")).text("check", "--gpu h100");
    assert_says(other.lines().last().unwrap(), "an error of no known memory kind");

    let error = traceback("wake_up") + "CUDA Error: out of memory\n";
    let launch = Launch::new(&[("run.sh", COMMAND), ("a.log", &error)], "a.log --gpu h200");
    let assumed = words(&launch.json("check", "")["assumptions"]);
    assert_says(&assumed, "taken to be of this launch as it is written");
    assert_says(&assumed, "does not give the GPU's size");

    let swift = format!("swift rlhf {SWIFT}");
    let launch = Launch::new(&[("run.sh", &swift), ("a.log", &died())], "a.log --gpus 4");
    assert_says(&launch.outcome(""), "is a log of verl, and the launch is of ms-swift");
}

#[test]
fn an_engine_that_would_not_start_has_the_check_that_stopped_it() {
    let text = format!(
        "+ {COMMAND}\nValueError: Free memory on device (30.0/79.0 GiB) on startup is less than \
         desired GPU memory utilization (0.5, 39.5 GiB).\n"
    );
    let versions = log(&text).json("check", "--from verl@0.5")["versions"].to_string();
    assert!(versions.contains("vLLM 0.10") && !versions.contains("vLLM 0.8"), "{versions}");
}

#[test]
fn no_fix_is_offered_that_the_death_would_undo() {
    let fix =
        |text: &str| log(text).json("check", "--gpu-memory 50GiB --from verl@0.8")["fix"].clone();
    assert_eq!(fix(&lived())["verdict"], "ok");
    assert!(fix(&(lived() + "Killed\n"))["verdict"] != "ok");

    // Under verl 0.5 the budget must hold the padded width, and that is the budget which died.
    let text = died().replace("max_response_length=2048", "max_response_length=15872");
    let text = text.replace("n=8", "n=8 actor_rollout_ref.rollout.max_num_batched_tokens=16384");
    let change = "--from verl@0.5 actor_rollout_ref.actor.ppo_max_token_len_per_gpu=4096";
    let launch = log(&text);
    assert_eq!(launch.json("check", change)["verdict"], "fails");
    launch.fix(change);
}

#[test]
fn a_budget_under_the_limit_is_said_to_count_on_the_logged_lengths() {
    let change = "--gpu h100 actor_rollout_ref.actor.ppo_max_token_len_per_gpu=2400";
    let report = log(&lived()).json("check", change);
    assert_says(&words(&report["warnings"]), "longer than the log's 2399 tokens");
}

#[test]
fn a_run_that_lived_speaks_against_a_wrong_prediction() {
    let snapshot = "After FSDP, device memory used/total (GB): 3.00/24.00\n";
    let report = log(&(lived() + snapshot)).json("check", "--from verl@0.8");
    assert_eq!([&report["verdict"], &report["versions"][0]["verdict"]], ["at-risk", "fails"]);
    assert_says(report["headline"].as_str().unwrap(), "completed step 2");
    assert!(report["settled_by"].is_object());

    let fuller = log(&(lived() + &step(3, 700.0, 76.0)));
    assert_eq!(fuller.outcome("--gpu h100"), "ok");
    let changed =
        fuller.json("check", "--gpu h100 actor_rollout_ref.actor.ppo_max_token_len_per_gpu=20000");
    assert_eq!(changed["verdict"], "at-risk");
    assert_says(changed["headline"].as_str().unwrap(), "more than was predicted");
}

#[test]
fn swift_gives_its_command_its_version_and_its_reserved_peak() {
    let text = format!(
        "run sh: `/env/bin/python -m torch.distributed.run --nproc_per_node 4 /env/swift/cli/rlhf.py {SWIFT}`\n\
         [INFO:swift] swift.__version__: 4.4.2\n\
         Train:  10%|█   | 5/50 [01:02<09:18, 12.4s/it]\r{{'loss': 0.01, 'completions/mean_length': 300.5, \
         'completions/max_length': 900.0, 'global_step/max_steps': '5/50', 'memory(GiB)': 30.25}}\n\
         [rank1]:   File \"t.py\", line 1, in training_step\n\
         [rank1]:   File \"t.py\", line 1, in compute_loss\n\
         [rank2]:   File \"t.py\", line 1, in generate\n\
         [rank1]: {OUT_OF_MEMORY}"
    );
    let launch = log(&text);
    let report = launch.json("check", "");
    let observed = &report["observed"];
    assert_eq!(gib(&observed["torch_reserved_bytes"]), 30.25);
    assert!(observed["torch_allocated_bytes"].is_null());
    assert_eq!([&observed["mean_tokens"], &observed["failure"]["step"]], [301, 6]);
    assert_eq!(observed["failure"]["phase"], "actor update");
    assert_eq!(report["versions"][0]["version"], "ms-swift 4.4.2");
    assert_says(&launch.text("check", ""), "peak per GPU: 4 x");
}

#[test]
fn trl_logs_no_settings_so_its_launch_supplies_them() {
    let script = "trl grpo --model_name_or_path Qwen/Qwen2.5-0.5B --max_completion_length 1024";
    let text =
        " 20%|██    | 10/50 [01:00<04:00,  6.0s/it]\r{'loss': '0.01', 'num_tokens': '9.2e+04', \
                'completions/mean_length': '500.5', 'completions/max_length': '1024'}\n"
            .to_owned()
            + &traceback("training_step _generate_and_score_completions _generate")
            + OUT_OF_MEMORY;
    assert_says(&log(&text).outcome(""), "give the launch with it");
    let launch = Launch::new(&[("run.sh", script), ("train.log", &text)], "train.log --gpus 1");
    let observed = &launch.json("check", "")["observed"];
    assert_eq!([&observed["max_tokens"], &observed["failure"]["step"]], [1024, 11]);
    assert_eq!(observed["failure"]["phase"], "rollout");
    assert_eq!(observed["includes_prompts"], false);
    let restarted = text + "  0%|   | 0/50 [00:00<?]\n{'completions/mean_length': '9'}\n";
    let observed = &log(&restarted).json("check", "")["observed"];
    assert_eq!([&observed["runs"], &observed["mean_tokens"]], [2, 9]);
}

#[test]
fn an_engines_lines_give_its_version_and_its_pools() {
    let engine = "INFO [core.py:58] Initializing a V1 LLM engine (v0.12.0) with config: model='m'\n\
                  INFO [runner.py:1] Model loading took 7.2500 GiB and 3.000000 seconds\n\
                  INFO [worker.py:1] Available KV cache memory: 5.00 GiB\n\
                  INFO [utils.py:1] GPU KV cache size: 218,448 tokens\n\
                  INFO [worker.py:1] Free memory on device (77.9/79.25 GiB) on startup.\n";
    let report = log(&format!("+ {COMMAND}\n{engine}")).json("check", "--from verl@0.8");
    let observed = &report["observed"];
    let sizes = ["engine_weights_bytes", "engine_kv_bytes", "gpu_memory_bytes"];
    assert_eq!(sizes.map(|field| gib(&observed[field])), [7.25, 5.0, 79.25]);
    assert_eq!(observed["engine_kv_tokens"], 218_448);
    assert_eq!(report["versions"][0]["version"], "verl 0.8 with vLLM 0.12.0");
    assert_says(&words(&observed["disagreements"]), "engine KV pool: the log has 5.0 GiB");
}

#[test]
fn journals_supply_lengths_and_a_floor_unless_a_flag_does() {
    let files = [
        ("run.sh", COMMAND),
        (
            "a.rank0.measured.json",
            r#"{"format": 1, "mean_tokens": 300, "max_tokens": 900, "floor_bytes": 1}"#,
        ),
        (
            "a.rank1.measured.json",
            r#"{"format": 1, "mean_tokens": 200, "floor_bytes": 8589934592}"#,
        ),
    ];
    let launch = Launch::new(&files, "--gpu h100 --from verl@0.8");
    let report = launch.json("check", "--journals .");
    assert_says(
        &words(&report["assumptions"]),
        "sequences average 300 tokens and have at most 900",
    );
    let holders = report["phases"][0]["high_holders"].as_array().unwrap().iter();
    let floors = holders.filter(|it| it["holder"].as_str().unwrap().starts_with("process floor"));
    let floor: f64 = floors.map(|it| gib(&it["bytes"])).sum();
    assert!((8.0..8.1).contains(&floor), "{floor}");
    assert_says(&launch.text("check", "--journals . --mean-tokens 50"), "average 50 tokens");

    let newer = Launch::new(&[("run.sh", COMMAND), ("a.measured.json", r#"{"format": 2}"#)], "");
    assert_says(&newer.outcome("--gpu h100 --journals ."), "is not of format 1");
}

#[test]
fn a_plan_that_would_not_have_saved_the_run_is_not_offered() {
    let command = "+ python3 train.py --hf-checkpoint Qwen/Qwen3-4B --colocate --actor-num-nodes 1 \
        --actor-num-gpus-per-node 8 --tensor-model-parallel-size 2 --sequence-parallel \
        --use-dynamic-batch-size --max-tokens-per-gpu 32768 --use-kl-loss --rollout-batch-size 32 \
        --n-samples-per-prompt 8 --global-batch-size 256 --rollout-max-response-len 4096";
    let death = traceback("train_one_step backward") + OUT_OF_MEMORY;
    let run = log(&format!("{command}\n{death}"));
    let text = run.text("plan", "");
    assert_says(&text, "plan: no change does better");
    assert_says(&text, "--max-tokens-per-gpu=");
}
