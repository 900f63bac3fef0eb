//! Records each trainer that a script builds, and what else it does that bears on memory.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::Notes;
use super::calls::{Arguments, ends, is_among};
use super::libraries::{is_training_config, library_name};
use super::reader::{ENVIRONMENT, Reader, Result};
use super::settings::{agreed, unknown};
use super::syntax::Span;
use super::values::{Entry, Id, Object, Shape, Value};
use crate::read::error::{Limit, Origin};
use crate::read::settings::Settings;

pub(super) const OTHER_MODEL: &str =
    "this loads a model beside the trainer's, whose memory is not counted";

/// Further notes are left out.
const NOTES_MAX: usize = 64;

/// Methods that a subclass may replace without changing what is on the GPU.
const HARMLESS_METHODS: &str = "__init__ _save _save_checkpoint create_model_card log save_model";

/// The settings that a trainer copies from its configuration, and reads from itself afterwards.
const COPIED_KEYS: &str =
    "beta max_completion_length max_prompt_length num_generations num_iterations use_vllm";

/// One of TRL's trainers, as it is built.
#[derive(Clone)]
pub(super) struct Trainer {
    pub class: String,
    pub origin: Origin,
    pub settings: Settings,
    /// The variables that the script has set by then.
    pub environment: Settings,
    /// What it has done by then that is not modelled, and where.
    pub refusal: Option<(String, Origin)>,
    id: Id,
    has_trained: bool,
}

#[derive(Default)]
pub(super) struct Findings {
    pub trainers: Vec<Trainer>,
    pub notes: Notes,
    /// The variables that the script asks for and that nothing sets.
    pub unset: BTreeSet<String>,
    /// The last `raise` or exit.
    pub last_stop: Option<Origin>,
    /// Every model that has been loaded, and where.
    pub models: Vec<(Id, Origin)>,
    /// The instance whose `__post_init__` is running.
    pub unfinished: Option<Id>,
    /// The trainers that take GRPO's configuration and are built straight on Transformers' `Trainer`.
    pub copies: Vec<Id>,
    /// The folders that the script has added to `sys.path`.
    pub searched: Vec<PathBuf>,
    /// Where parameters were last made to train.
    thawed: Option<Origin>,
    /// Where parameters were last frozen.
    frozen: Option<Origin>,
    refusal: Option<(String, Origin)>,
}

impl Findings {
    pub(super) fn has_trained(&self) -> bool {
        self.trainers.iter().any(|trainer| trainer.has_trained)
    }

    /// Notes something that no later trainer can be judged with.
    pub(super) fn refuse(&mut self, what: &str, span: &Span) {
        self.refusal.get_or_insert_with(|| (what.into(), span.origin()));
    }
}

/// The parameters of a trainer that may be given by position.
fn leading_parameters(class: &str) -> &'static str {
    match class {
        "PPOTrainer" => {
            "args processing_class model ref_model reward_model train_dataset value_model"
        }
        "OnlineDPOTrainer" | "XPOTrainer" | "NashMDTrainer" => "model ref_model reward_funcs args",
        "GKDTrainer" | "GOLDTrainer" | "DistillationTrainer" => "model teacher_model args",
        "SFTTrainer" | "Trainer" => "model args",
        _ => "model reward_funcs args train_dataset eval_dataset processing_class",
    }
}

fn add_once(notes: &mut Vec<String>, note: String) {
    if !notes.contains(&note) && notes.len() < NOTES_MAX {
        notes.push(note);
    }
}

impl Reader<'_> {
    pub(super) fn warn(&mut self, text: &str) {
        self.warn_at(&self.at(), text);
    }

    pub(super) fn warn_at(&mut self, origin: &Origin, text: &str) {
        add_once(&mut self.findings.notes.warnings, format!("{origin}: {text}"));
    }

    pub(super) fn assume(&mut self, text: &str) {
        add_once(&mut self.findings.notes.assumptions, text.into());
    }

    pub(super) fn note_import(&mut self, module: &str) {
        if ends(module).0.starts_with("unsloth") {
            self.findings.refuse("Unsloth", &self.span);
        }
    }

    /// Notes what a call that is not followed is known to do.
    pub(super) fn note_call(&mut self, name: &str, arguments: &Arguments) {
        let is_true = arguments.values().next().is_none_or(|it| self.truth(it) == Some(true));
        match ends(name) {
            ("vllm", "LLM") if self.is_building_copy_with_engine() => {
                self.warn("this engine is taken to be started as GRPOTrainer starts its own");
            }
            ("vllm" | "sglang", "LLM" | "Engine") => {
                self.findings.refuse("an engine that the script starts itself", &self.span);
            }
            (_, "requires_grad_") if !is_true => self.findings.frozen = Some(self.at()),
            (_, "requires_grad_") => self.findings.thawed = Some(self.at()),
            ("torch", "set_per_process_memory_fraction") => {
                self.warn(
                    "this limit on the process's share is not counted; give it as --gpu-memory",
                );
            }
            ("liger_kernel", _) if !self.findings.has_trained() => {
                self.warn("Liger's kernels are applied by hand, and are taken to save nothing");
            }
            ("transformers", "pipeline") | (_, "SentenceTransformer" | "CrossEncoder")
                if !self.findings.has_trained() =>
            {
                self.warn(OTHER_MODEL);
            }
            _ => {}
        }
    }

    /// The trainer whose method is running.
    fn running_trainer(&self) -> Option<Id> {
        match self.scope_with(self.scope, "super()")?.1 {
            Value::Super(id, _) => Some(id),
            _ => None,
        }
    }

    fn is_building_copy_with_engine(&self) -> bool {
        self.findings.trainers.last().is_some_and(|trainer| {
            self.findings.copies.contains(&trainer.id)
                && self.running_trainer() == Some(trainer.id)
                && trainer
                    .settings
                    .get("use_vllm")
                    .is_some_and(|it| it.value.written() == Some("true"))
        })
    }

    pub(super) fn note_assignment(&mut self, object: &Value, name: &str, value: &Value) {
        match (name, self.truth(value)) {
            ("requires_grad", Some(true)) => self.findings.thawed = Some(self.at()),
            ("requires_grad", _) => self.findings.frozen = Some(self.at()),
            _ => {}
        }
        if is_among(COPIED_KEYS, name) && self.running_trainer() != object.as_object() {
            let (cause, at) = (self.span.cause(), self.at());
            let is_it = |it: &&mut Trainer| Some(it.id) == object.as_object() && !it.has_trained;
            for trainer in self.findings.trainers.iter_mut().filter(is_it) {
                trainer.settings.set(name, unknown(&cause), &at);
            }
        }
        let is_library = match object {
            Value::Imported(path) => is_among("trl transformers peft", ends(path).0),
            Value::Unknown(_) => name.ends_with("attn_implementation"),
            _ => false,
        };
        if is_library && !self.findings.has_trained() {
            self.warn(&format!(
                "the script replaces a library's `{name}`, which is taken to change no memory"
            ));
        }
    }

    pub(super) fn note_patched_model(&mut self, attribute: &str) {
        if is_among("forward generate lm_head model", attribute) {
            self.warn(&format!("the model's new `{attribute}` is taken to change no memory"));
        }
    }

    /// Whether `path` is a trainer from a module that is not here, which takes TRL's configuration.
    pub(super) fn is_foreign_trainer(&self, path: &str, arguments: &Arguments) -> bool {
        let is_config =
            |it: &Value| self.outside_base(it).is_some_and(|base| is_training_config(&base));
        let (library, name) = ends(path);
        name.ends_with("Trainer")
            && !is_among("trl transformers builtins", library)
            && arguments.values().any(is_config)
    }

    pub(super) fn construct_foreign_trainer(
        &mut self,
        name: &str,
        arguments: &Arguments,
    ) -> Result<Value> {
        let class = ["GRPOTrainer", "RLOOTrainer"]
            .into_iter()
            .find(|it| name.ends_with(it))
            .unwrap_or(name);
        self.warn(&format!(
            "`{name}` is not on this machine; it is taken to use memory as {class} does"
        ));
        let id =
            self.add(Object::new(Shape::Instance(Value::Imported(format!("trl.{class}").into()))));
        self.initialise_trainer(id, class, arguments)?;
        Ok(Value::Object(id))
    }

    pub(super) fn initialise_trainer(
        &mut self,
        id: Id,
        class: &str,
        arguments: &Arguments,
    ) -> Result<()> {
        let mut named = arguments.clone();
        let by_position = leading_parameters(class).split(' ').zip(&arguments.positional);
        named
            .named
            .extend(by_position.map(|(name, value)| Entry::new(name, value.clone(), &self.at())));
        if arguments.positional.len() > leading_parameters(class).split(' ').count() {
            named.open = Some(self.span.cause());
        }
        self.initialise_record(id, &named);
        let is_trl =
            |it: &Value| self.outside_base(it).is_some_and(|base| is_training_config(&base));
        if is_among("Trainer Seq2SeqTrainer", class) && !named.values().any(is_trl) {
            return Ok(());
        }
        // Many projects copy GRPOTrainer's source, which is a subclass of `Trainer`, and edit it.
        let config = named.keyword("args").and_then(|config| self.outside_base(&config));
        let is_copy =
            class == "Trainer" && config.as_ref().and_then(library_name) == Some("GRPOConfig");
        let class = if is_copy { "GRPOTrainer" } else { class };
        self.findings.copies.extend(is_copy.then_some(id));
        Limit::TRAINERS.check(self.findings.trainers.len() + 1, &self.at())?;
        self.note_subclasses(id, class);
        let (settings, origin) = (self.trainer_settings(id)?, self.at());
        self.note_other_models(id);
        let mut environment = Settings::default();
        for entry in &self.object(ENVIRONMENT).entries {
            self.flatten(&mut environment, entry.name(), &entry.value, &entry.at)?;
        }
        let refusal = self.refusal(&settings);
        let class = class.to_owned();
        self.findings.trainers.push(Trainer {
            class,
            origin,
            settings,
            environment,
            refusal,
            id,
            has_trained: false,
        });
        Ok(())
    }

    fn refusal(&mut self, settings: &Settings) -> Option<(String, Origin)> {
        if let Some(at) =
            self.findings.thawed.clone().filter(|_| settings.get("use_peft").is_some())
        {
            self.warn_at(
                &at,
                "parameters are made to train here, and only the adapter's are counted",
            );
        }
        // An adapter freezes its base anyway.
        let frozen = self.findings.frozen.clone().filter(|_| settings.get("use_peft").is_none());
        let frozen = frozen.map(|at| ("parameters that the script freezes itself".to_owned(), at));
        self.findings.refusal.clone().or(frozen)
    }

    fn note_subclasses(&mut self, id: Id, base: &str) {
        for ancestor in self.lineage(&Value::Object(id)) {
            let Some((class, body)) = self.class(&ancestor).zip(self.object_of(&ancestor)) else {
                continue;
            };
            let methods =
                body.entries.iter().filter(|entry| matches!(entry.value, Value::Function(_)));
            let methods: Vec<&Entry> =
                methods.filter(|entry| !is_among(HARMLESS_METHODS, entry.name())).collect();
            if let Some(first) = methods.first() {
                let names: Vec<&str> = methods.iter().take(4).map(|entry| entry.name()).collect();
                let more = if methods.len() > names.len() { " and more" } else { "" };
                let (name, names) = (&class.name, names.join(", "));
                self.warn_at(
                    &first.at,
                    &format!(
                        "{name} has its own {names}{more}; it is taken to use memory as {base} does"
                    ),
                );
            }
        }
    }

    /// Warns of each model that is loaded and that the trainer is not given.
    fn note_other_models(&mut self, id: Id) {
        let trainer = self.object(id);
        let mut given = BTreeSet::new();
        for value in trainer.entries.iter().flat_map(|entry| entry.value.alternatives()) {
            let items = self.listed(value).0;
            let held = items.iter().flat_map(Value::alternatives).chain([value]);
            given.extend(held.filter_map(Value::as_object));
        }
        for (model, origin) in std::mem::take(&mut self.findings.models) {
            if !given.contains(&model) && self.heap.get(model).is_some() {
                self.warn_at(&origin, OTHER_MODEL);
            }
        }
    }

    pub(super) fn train(&mut self, id: Id) -> Value {
        self.risks += 1;
        self.review_trainer(&Value::Object(id));
        for trainer in self.findings.trainers.iter_mut().filter(|trainer| trainer.id == id) {
            trainer.has_trained = true;
        }
        self.unknown([])
    }

    /// A trainer reads some settings as it is built and others as it trains, so one that has
    /// changed in between is unknown.
    pub(super) fn review_trainer(&mut self, value: &Value) {
        let is_it =
            |trainer: &Trainer| Some(trainer.id) == value.as_object() && !trainer.has_trained;
        let Some(place) = self.findings.trainers.iter().rposition(is_it) else { return };
        // Only a limit stops this, and the next step meets that again.
        let Some(Ok(now)) = value.as_object().map(|id| self.trainer_settings(id)) else { return };
        let (refusal, cause) = (self.refusal(&now), self.span.cause());
        if let Some(trainer) = self.findings.trainers.get_mut(place) {
            trainer.settings = agreed(&now, &trainer.settings, &cause);
            trainer.refusal = trainer.refusal.take().or(refusal);
        }
    }
}
