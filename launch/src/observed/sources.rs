//! Takes from a log what no flag supplies, and says where each fact came from.

use shardlock_check::Verdict;
use shardlock_core::Bytes;

use super::{Case, Prediction, Question, Shortage, Study, comparison};
use crate::logs::{Account, FailureKind, LoggedRun};
use crate::read::Launch;
use crate::tune::relief::predictions;
use crate::{Options, Refusal};

/// A size within this fraction of the log's is the same GPU or node, by the size on its box.
const SAME_SIZE: f64 = 0.05;

/// A warning lists no more settings than this.
const LISTED_MAX: usize = 6;

impl Study {
    /// Puts together what `question` asks and what `log` says.
    pub fn new(log: LoggedRun, question: Question<'_>) -> Result<Self, Refusal> {
        let mut reader = Reader {
            log: &log,
            question: &question,
            assumptions: Vec::new(),
            warnings: Vec::new(),
        };
        reader.note_run();
        let options = reader.options();
        let (mut asked, mut ran) = reader.cases(options)?;
        reader.refuse_other_framework(&asked)?;

        let as_it_was = ran.as_ref().unwrap_or(&asked).clone();
        let mut predicted = predictions(&as_it_was.launch, &as_it_was.options)?;
        let mut refined = as_it_was.clone();
        reader.allow_for_prompts(&mut refined, &predicted)?;
        predicted = predictions(&refined.launch, &refined.options)?;
        refined.options.ruled_out = reader.contradicted_releases(&mut predicted);
        for case in ran.iter_mut().chain([&mut asked]) {
            case.options.mean_tokens = refined.options.mean_tokens;
            case.options.max_tokens = refined.options.max_tokens;
            case.options.ruled_out.clone_from(&refined.options.ruled_out);
        }
        if let Some(ran) = &ran {
            reader.allow_for_higher_limits(&mut asked, ran)?;
        }
        if ran.is_some() && question.launch.is_some() && log.has_settings() {
            reader.warn_of_differences(&predictions(&asked.launch, &asked.options)?, &predicted);
        }
        let shortage = log.failure.as_ref().and_then(|failure| Shortage::new(failure, &predicted));
        let Reader { assumptions, warnings, .. } = reader;
        let has_logged_longest = question.options.max_tokens != asked.options.max_tokens;
        Ok(Self { log, asked, ran, shortage, has_logged_longest, assumptions, warnings })
    }
}

fn is_ok(launch: &Launch, options: &Options) -> Result<bool, Refusal> {
    Ok(predictions(launch, options)?.iter().all(|it| it.verdict == Verdict::Ok))
}

struct Reader<'a> {
    log: &'a LoggedRun,
    question: &'a Question<'a>,
    assumptions: Vec<String>,
    warnings: Vec<String>,
}

impl Reader<'_> {
    fn note_run(&mut self) {
        let log = self.log;
        if log.runs > 1 {
            self.assumptions.push(format!(
                "{} holds {} runs, and this is run {}, from line {}; --run N chooses another",
                log.path, log.runs, log.number, log.first_line
            ));
        }
        if let Some(line) = log.other_death {
            self.warnings
                .push(format!("{}: another run in this log died of memory", log.place(line)));
        }
        if let Some(line) = log.survived_failure {
            let doubt =
                if log.has_bar_after_failure { "" } else { ", or its steps were written late" };
            self.warnings
                .push(format!("{}: memory ran out, and the run went on{doubt}", log.place(line)));
        }
        if let Some(line) = log.quoted_failure.filter(|_| log.failure.is_none()) {
            self.warnings.push(format!(
                "{}: a memory error with no traceback and no figures is taken for a sample's text",
                log.place(line)
            ));
        }
        if self.question.launch.is_some() && !log.has_settings() {
            self.assumptions.push(format!(
                "{} has no settings, so the run is taken to be of this launch as it is written; \
                 to try a change, give it as an argument, and do not edit the launch",
                log.path
            ));
        }
        let (line, what) = match (&log.failure, log.error_line, log.last_traceback) {
            (None, Some(line), _) => (line, "the run ended with an error that"),
            (None, None, Some(line)) => (line, "no step follows this traceback, which"),
            _ => return,
        };
        self.warnings.push(format!("{}: {what} is no known memory error", log.place(line)));
    }

    /// The flags, with the log's facts wherever there is no flag.
    fn options(&mut self) -> Options {
        let log = self.log;
        let mut options = self.question.options.clone();
        options.clues.clone_from(&log.clues);
        if let Some((size, line)) = log.capacity() {
            let place = log.place(line);
            self.assumptions.push(match options.gpu_memory {
                given if given == size => format!("a GPU has {size}, by {place}"),
                given => {
                    format!("a GPU has {given}, as the flag says; the run's had {size}, by {place}")
                }
            });
        } else if log.failure.is_some() {
            self.assumptions.push(format!(
                "{} does not give the GPU's size, so the run is taken to have died with {}",
                log.path, options.gpu_memory
            ));
        }
        if let Some((size, line)) = self.node_size().filter(|_| options.host_memory.is_none()) {
            options.host_memory = Some(size);
            self.assumptions.push(format!("Ray lets a node use {size}, by {}", log.place(line)));
        }

        let extremes = &log.extremes;
        let mean = extremes.mean_tokens().filter(|_| options.mean_tokens.is_none());
        let most = extremes
            .max_tokens()
            .filter(|_| extremes.has_longest_prompt() && options.max_tokens.is_none());
        options.mean_tokens = options.mean_tokens.or(mean);
        options.max_tokens =
            options.max_tokens.or(most.map(|most| most.max(options.mean_tokens.unwrap_or(0))));
        if mean.or(most).is_some() {
            self.assumptions
                .push(format!("the lengths are the largest that any step in {} logged", log.path));
        } else if options.mean_tokens.is_none() {
            self.assumptions.push(format!(
                "{} logs no step's lengths; --mean-tokens and --max-tokens supply them",
                log.path
            ));
        }
        options
    }

    /// What Ray lets a node use, if it killed the run for that, and the line that says so.
    fn node_size(&self) -> Option<(Bytes, usize)> {
        let failure = self.log.failure.as_ref().filter(|it| it.kind == FailureKind::HostMemory)?;
        let usable = failure.capacity?.0 as f64 * failure.threshold.unwrap_or(1.0);
        Some((Bytes(usable as u64), failure.line)).filter(|(size, _)| *size > Bytes::ZERO)
    }

    /// The launch that is asked about, and the run as it was if that is another.
    fn cases(&mut self, options: Options) -> Result<(Case, Option<Case>), Refusal> {
        let (asked, written) = match self.question.launch.clone() {
            None => self.logged_case(&options)?,
            Some(launch) => self.given_case(launch, &options)?,
        };
        let mut ran = Case {
            launch: written.unwrap_or_else(|| asked.launch.clone()),
            options: asked.options.clone(),
        };
        let differs =
            |one: Bytes, other: Bytes| one.0.abs_diff(other.0) as f64 > SAME_SIZE * other.0 as f64;
        let own_gpu = self.log.gpu_memory().filter(|size| differs(options.gpu_memory, *size));
        ran.options.gpu_memory = own_gpu.unwrap_or(options.gpu_memory);
        let own_node = self.node_size().map(|(size, _)| size);
        // Ray's threshold is 5% under a node's size.
        let is_other = |size: &Bytes| {
            options.host_memory.is_some_and(|given| differs(Bytes(given.0 / 100 * 97), *size))
        };
        ran.options.host_memory = own_node.filter(is_other).or(options.host_memory);

        // --gpus asks about another cluster, unless the run's own settings have no number.
        let own_gpus = Options { gpus: None, ..ran.options.clone() };
        let is_cut = self.question.launch.is_none()
            && self.log.accounts(&[]).iter().any(|it| it.cut_short.is_some());
        if !is_cut && predictions(&ran.launch, &own_gpus).is_ok() {
            ran.options = own_gpus;
        } else if predictions(&ran.launch, &ran.options).is_err() {
            // The arguments supply what the run's own settings lack, so they are the run's.
            ran.launch = asked.launch.clone();
        }
        let hardware = |it: &Options| (it.gpu_memory, it.host_memory, it.gpus);
        let is_other_run = self.question.launch.is_some() && self.log.has_settings()
            || asked.launch.has_appended()
            || hardware(&ran.options) != hardware(&asked.options);
        Ok((asked, is_other_run.then_some(ran)))
    }

    /// The log's launch with the question's arguments, and the same without them if it is whole.
    fn logged_case(&mut self, options: &Options) -> Result<(Case, Option<Launch>), Refusal> {
        let path = &self.log.path;
        let mut first_refusal = None;
        for account in self.log.accounts(self.question.arguments) {
            let written =
                Launch { invocations: vec![account.invocation.clone()], ..Launch::default() };
            let mut case = Case {
                launch: written.appending(self.question.arguments),
                options: options.clone(),
            };
            case.options.clues.splice(..0, account.clue.clone());
            // A version that the run itself printed is surer than its keys.
            case.options.clues.sort_by_key(|clue| !clue.is_exact());
            match self.refuse_if_cut(&account, &case).and_then(|()| self.with_model(case)) {
                Ok(case) => {
                    self.warn_of_followers(&account.guessed_followers);
                    return Ok((case, account.cut_short.is_none().then_some(written)));
                }
                Err(refusal) => first_refusal = first_refusal.or(Some(refusal)),
            }
        }
        Err(first_refusal.unwrap_or_else(|| {
            Refusal::NoLaunch(format!(
                "{path} has neither the run's command nor its configuration; give the launch with \
                 it, as in `shardlock check run.sh {path}` or `shardlock check run.sh --log {path}`"
            ))
        }))
    }

    /// The given `launch`, and the run's own launch: the log's, or else that one as it is written.
    fn given_case(
        &mut self,
        launch: Launch,
        options: &Options,
    ) -> Result<(Case, Option<Launch>), Refusal> {
        let without_arguments =
            Question { launch: None, arguments: &[], options: options.clone(), ..*self.question };
        let mut reader = Reader {
            question: &without_arguments,
            log: self.log,
            assumptions: Vec::new(),
            warnings: Vec::new(),
        };
        let logged = reader.logged_case(options).ok();
        let mut case = Case { launch, options: options.clone() };
        let by_keys = self.log.accounts(&[]).into_iter().filter_map(|account| account.clue);
        case.options.clues.splice(..0, by_keys);
        case.options.clues.sort_by_key(|clue| !clue.is_exact());
        let case = self.with_model(case).map_err(|refusal| match logged {
            Some(_) => Refusal::NoLaunch(format!(
                "{refusal}\n{} can be checked alone, as it has the run's settings",
                self.log.path
            )),
            None => refusal,
        })?;
        let written =
            logged.and_then(|(_, written)| written).unwrap_or_else(|| case.launch.as_written());
        Ok((case, Some(written)))
    }

    fn warn_of_followers(&mut self, keys: &[String]) {
        if !keys.is_empty() {
            self.warnings.push(format!(
                "{} has no command, so these keys are taken to follow the changed ones, as they do \
                 unless the launch sets them: {}",
                self.log.path,
                keys.join(", ")
            ));
        }
    }

    fn refuse_other_framework(&self, asked: &Case) -> Result<(), Refusal> {
        if self.question.launch.is_none() {
            return Ok(());
        }
        let predicted = predictions(&asked.launch, &asked.options)?;
        let Some(Prediction { framework, .. }) = predicted.first() else { return Ok(()) };
        let Some(logged) = self.log.framework_other_than(framework) else { return Ok(()) };
        Err(Refusal::NoLaunch(format!(
            "{} is a log of {logged}, and the launch is of {framework}; give the launch's own log, \
             or this one's lengths with --mean-tokens and --max-tokens",
            self.log.path
        )))
    }

    /// A default must not stand in for what the log would have gone on to say.
    fn refuse_if_cut(&mut self, account: &Account, case: &Case) -> Result<(), Refusal> {
        let Some((line, missing)) = &account.cut_short else { return Ok(()) };
        let is_given = |key: &&String| {
            let counts_gpus = key.ends_with("nnodes") || key.ends_with("_per_node");
            counts_gpus && case.options.gpus.is_some()
                || case.launch.invocations.iter().any(|run| run.mentions(key))
        };
        let missing: Vec<&str> =
            missing.iter().filter(|key| !is_given(key)).map(String::as_str).collect();
        let cut =
            format!("{}: the configuration that begins here is cut short", self.log.place(*line));
        if missing.is_empty() {
            self.warnings.push(format!("{cut}, so its later keys are taken at their defaults"));
            return Ok(());
        }
        Err(Refusal::NoLaunch(format!(
            "{cut}, before {}; give the launch with the log, or those keys after it as KEY=VALUE \
             (--gpus supplies the number of GPUs)",
            missing.join(", ")
        )))
    }

    /// `case`, if it can be checked. The config that the log prints stands for a model that is not here.
    fn with_model(&mut self, mut case: Case) -> Result<Case, Refusal> {
        let refusal = match predictions(&case.launch, &case.options) {
            Ok(_) => return Ok(case),
            Err(refusal) => refusal,
        };
        let printed = self.question.printed_model.zip(self.log.model_config.as_ref());
        let (Refusal::Model { role, .. }, Some((file, (_, line)))) = (&refusal, printed) else {
            return Err(refusal);
        };
        if role != "actor" {
            return Err(refusal);
        }
        let source = |role: &str| (Some(role.to_owned()), file.display().to_string());
        case.options.models.splice(..0, [source("actor"), source("ref")]);
        match predictions(&case.launch, &case.options) {
            Err(Refusal::Model { role, .. }) if role == "actor" => return Err(refusal),
            outcome => outcome?,
        };
        let place = self.log.place(*line);
        self.assumptions.push(format!(
            "the model is not on this machine, and is as its config at {place} says"
        ));
        Ok(case)
    }

    /// TRL and ms-swift log the lengths of responses alone. The longest sequence then has the
    /// longest prompt that the launch allows. The mean leaves prompts out, which is safe at the low
    /// end, and is dropped if the verdict would be `ok` only for that reason.
    fn allow_for_prompts(
        &mut self,
        case: &mut Case,
        predicted: &[Prediction],
    ) -> Result<(), Refusal> {
        let extremes = &self.log.extremes;
        let flags = &self.question.options;
        let limit = predicted.first().and_then(|it| it.prompt_limit);
        if !extremes.has_longest_prompt() && flags.max_tokens.is_none() {
            let most = extremes
                .max_tokens()
                .zip(limit)
                .map(|(response, prompt)| response.saturating_add(prompt));
            case.options.max_tokens =
                most.map(|most| most.max(case.options.mean_tokens.unwrap_or(0)));
        }
        let is_short = !extremes.has_mean_prompt && flags.mean_tokens.is_none();
        let Some(mean) = extremes.mean_tokens().filter(|_| is_short) else { return Ok(()) };
        let is_ok =
            |mean_tokens| is_ok(&case.launch, &Options { mean_tokens, ..case.options.clone() });
        let path = &self.log.path;
        let mut note =
            format!("{path} has no lengths of prompts, so the mean is of responses alone");
        if is_ok(Some(mean))? && !is_ok(limit.map(|prompt| mean.saturating_add(prompt)))? {
            case.options.mean_tokens = None;
            note = format!("{path} has no lengths of prompts, and the verdict depends on them");
        }
        self.assumptions.push(note + "; --mean-tokens and --max-tokens supply the whole lengths");
        Ok(())
    }

    /// The run's sequences were cut or left out at its limits, so they bound nothing under higher
    /// ones. Their mean still serves the low end, unless the verdict would be `ok` only for that reason.
    fn allow_for_higher_limits(&mut self, asked: &mut Case, ran: &Case) -> Result<(), Refusal> {
        let flags = &self.question.options;
        let lengths = |options: &Options| (options.mean_tokens, options.max_tokens);
        if lengths(&asked.options) == lengths(flags) {
            return Ok(());
        }
        // The limits on a sequence, a prompt and a response.
        let limits = |case: &Case| {
            let options = Options { max_tokens: None, ..case.options.clone() };
            let predicted = predictions(&case.launch, &options)?;
            let whole = predicted.iter().map(|it| it.longest).max().unwrap_or(0);
            let prompt = predicted.first().and_then(|it| it.prompt_limit).unwrap_or(0);
            Ok::<_, Refusal>([whole, prompt, whole.saturating_sub(prompt)])
        };
        if limits(asked)?.into_iter().zip(limits(ran)?).all(|(now, then)| now <= then) {
            return Ok(());
        }
        asked.options.max_tokens = flags.max_tokens;
        let without_mean = Options { mean_tokens: flags.mean_tokens, ..asked.options.clone() };
        if is_ok(&asked.launch, &asked.options)? && !is_ok(&asked.launch, &without_mean)? {
            asked.options = without_mean;
        }
        self.warnings.push(format!(
            "the launch allows longer sequences than the run did, so the lengths in {} do not bound \
             them; --mean-tokens and --max-tokens supply those that you expect",
            self.log.path
        ));
        Ok(())
    }

    /// Takes out of `predicted` the releases that the log's run cannot be of, if that leaves any.
    fn contradicted_releases(&mut self, predicted: &mut Vec<Prediction>) -> Vec<&'static str> {
        let why_not = |it: &Prediction| comparison::contradiction(self.log, it);
        let of_release = |release| predicted.iter().filter(move |it| it.release == release);
        let mut releases: Vec<&'static str> = predicted.iter().map(|it| it.release).collect();
        releases.retain(|release| of_release(*release).all(|it| why_not(it).is_some()));
        if predicted.iter().all(|it| releases.contains(&it.release)) {
            return Vec::new();
        }
        for dropped in predicted.extract_if(.., |it| releases.contains(&it.release)) {
            let why = why_not(&dropped).unwrap_or_default();
            self.assumptions
                .push(format!("the run is not of {}, under which {why}", dropped.version));
        }
        releases
    }

    fn warn_of_differences(&mut self, asked: &[Prediction], ran: &[Prediction]) {
        let Some(asked) = asked.first() else { return };
        let Some(ran) = ran.iter().find(|it| it.version == asked.version).or(ran.first()) else {
            return;
        };
        let is_same = |one: &str, other: &str| {
            let numbers = one.parse::<f64>().ok().zip(other.parse::<f64>().ok());
            one.eq_ignore_ascii_case(other) || numbers.is_some_and(|(one, other)| one == other)
        };
        let mut differences = Vec::new();
        for now in &asked.settings {
            let then = ran.settings.iter().find(|then| then.key == now.key);
            // Two defaults differ only because a setting that they follow does.
            let then = then.filter(|then| then.origin.is_some() || now.origin.is_some());
            if let Some(then) = then.filter(|then| !is_same(&then.value, &now.value)) {
                differences.push(format!(
                    "{} is {} and was {}",
                    now.key,
                    now.shown_value(),
                    then.shown_value()
                ));
            }
        }
        if differences.is_empty() {
            return;
        }
        let more = differences.len().saturating_sub(LISTED_MAX);
        differences.truncate(LISTED_MAX);
        differences.extend((more > 0).then(|| format!("and {more} more")));
        self.warnings.push(format!(
            "the launch is not the one that {} records: {}",
            self.log.path,
            differences.join("; ")
        ));
    }
}
