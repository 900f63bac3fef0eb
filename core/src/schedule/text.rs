//! The text form of transitions, as in `sync actor rollout only=adapter`.

use core::fmt;

use crate::limits::CHUNKS_MAX;
use crate::spec::names::{FIXED_PARTS, Named};
use crate::{AdapterChoice, AdapterId, HostCopy, ModelId, Names, Part, Phase, PhaseId, Role};
use crate::{SaveMode, Target, Transition};

/// The form of every transition, verb first.
#[doc(hidden)]
pub const GRAMMAR: &[&str] = &[
    "load MODEL [by=first|all|shard]",
    "shard MODEL",
    "fill MODEL",
    "tie MODEL",
    "onload MODEL[.PART] [async] [host=keep|drop]",
    "offload MODEL[.PART] [chunks=N] [async]",
    "gather MODEL",
    "reshard MODEL",
    "discard MODEL[.PART]",
    "build-optimizer MODEL",
    "reset-optimizer MODEL",
    "start ENGINE [weights=dummy]",
    "sleep ENGINE[.weights|.kv] [level=1|2]",
    "wake ENGINE[.weights|.kv] [host=keep|drop]",
    "backup MODEL",
    "pause MODEL",
    "unpause MODEL",
    "wait [MODEL[.PART]]",
    "trim",
    "rebuild-buffers MODEL",
    "sync MODEL ENGINE [only=adapter|weights] [keep-kv] [via=host]",
    "reload ENGINE [from=source|checkpoint]",
    "merge MODEL",
    "unmerge MODEL",
    "generate ENGINE [async]",
    "abort ENGINE",
    "validate ENGINE",
    "forward MODEL [adapter=NAME|off] [as=ROLE]",
    "backward MODEL [adapter=NAME] [defer]",
    "clip MODEL",
    "step MODEL",
    "save MODEL [async|staged]",
    "resume MODEL",
    "run PHASE",
];

/// The word at which a text stopped being a transition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected {expected}, found `{word}`")]
#[non_exhaustive]
pub struct ParseError<'a> {
    /// The word, as a slice of the text. It is empty when the text ended too soon.
    pub word: &'a str,
    /// What belongs there.
    pub expected: Expected,
}

/// What belongs at some place in a transition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)] // The messages say it.
pub enum Expected {
    #[error("a verb")]
    Verb,
    #[error("a model")]
    Model,
    #[error("a part")]
    Part(ModelId),
    #[error("an adapter")]
    Adapter(ModelId),
    #[error("a phase")]
    Phase,
    #[error("a role")]
    Role,
    #[error("an option that it takes")]
    Option,
    #[error("each option once")]
    NoRepeat,
    #[error("a number of chunks from 1 to {CHUNKS_MAX}")]
    Chunks,
}

type Parsed<'a, T> = Result<T, ParseError<'a>>;

fn position<'a, 'n>(
    mut names: impl Iterator<Item = &'n str>,
    word: &'a str,
    expected: Expected,
) -> Parsed<'a, u8> {
    let index = names.position(|name| name == word).ok_or(ParseError { word, expected })?;
    Ok(index as u8)
}

impl Names {
    /// Reads one transition.
    ///
    /// # Errors
    /// At the first word that does not belong.
    pub fn parse<'a>(&self, text: &'a str) -> Result<Transition, ParseError<'a>> {
        let mut words = text.split_whitespace();
        let mut transition = self.parse_head(&mut || words.next().unwrap_or_default())?;
        let options = words.clone();
        let key = |word: &'a str| word.split('=').next();
        for (index, word) in words.enumerate() {
            if options.clone().take(index).any(|earlier| key(earlier) == key(word)) {
                return Err(ParseError { word, expected: Expected::NoRepeat });
            }
            self.parse_option(&mut transition, word)?;
        }
        Ok(transition)
    }

    /// Reads `MODEL` or `MODEL.PART`.
    ///
    /// # Errors
    /// For a model or a part with no such name.
    pub fn parse_target<'a>(&self, word: &'a str) -> Result<Target, ParseError<'a>> {
        let Some((model, part)) = word.split_once('.') else {
            return self.parse_model(word).map(Target::from);
        };
        let model = self.parse_model(model)?;
        let part = match FIXED_PARTS.iter().find(|(name, _)| *name == part) {
            Some(&(_, part)) => part,
            None => {
                let adapter = position(self.adapters(model), part, Expected::Part(model))?;
                Part::Adapter(AdapterId(adapter))
            }
        };
        Ok(model.part(part).into())
    }

    fn parse_model<'a>(&self, word: &'a str) -> Parsed<'a, ModelId> {
        position(self.models(), word, Expected::Model).map(ModelId)
    }

    fn parse_head<'a>(&self, next: &mut impl FnMut() -> &'a str) -> Parsed<'a, Transition> {
        Ok(match next() {
            "load" => Transition::load(self.parse_model(next())?),
            "shard" => Transition::Shard(self.parse_model(next())?),
            "fill" => Transition::Fill(self.parse_model(next())?),
            "tie" => Transition::Tie(self.parse_model(next())?),
            "onload" => Transition::onload(self.parse_target(next())?),
            "offload" => Transition::offload(self.parse_target(next())?),
            "gather" => Transition::Gather(self.parse_model(next())?),
            "reshard" => Transition::Reshard(self.parse_model(next())?),
            "discard" => Transition::Discard(self.parse_target(next())?),
            "build-optimizer" => Transition::BuildOptimizer(self.parse_model(next())?),
            "reset-optimizer" => Transition::ResetOptimizer(self.parse_model(next())?),
            "start" => Transition::Start { engine: self.parse_model(next())?, dummy: false },
            "sleep" => match self.parse_target(next())? {
                Target { model, part: None } => Transition::Sleep { engine: model, deep: false },
                Target { model, part: Some(part) } => {
                    Transition::Release { part: model.part(part), deep: false }
                }
            },
            "backup" => Transition::Backup(self.parse_model(next())?),
            "pause" => Transition::Pause(self.parse_model(next())?),
            "unpause" => Transition::Unpause(self.parse_model(next())?),
            "abort" => Transition::Abort(self.parse_model(next())?),
            "wake" => Transition::wake(self.parse_target(next())?),
            "wait" => match next() {
                "" => Transition::Wait(None),
                word => Transition::Wait(Some(self.parse_target(word)?)),
            },
            "trim" => Transition::Trim,
            "rebuild-buffers" => Transition::RebuildBuffers(self.parse_model(next())?),
            "reload" => Transition::Reload { engine: self.parse_model(next())?, checkpoint: false },
            "merge" => Transition::Merge(self.parse_model(next())?),
            "unmerge" => Transition::Unmerge(self.parse_model(next())?),
            "sync" => Transition::sync(self.parse_model(next())?, self.parse_model(next())?),
            "generate" => Transition::Generate(self.parse_model(next())?),
            "validate" => Transition::Validate(self.parse_model(next())?),
            "forward" => Transition::forward(self.parse_model(next())?),
            "backward" => Transition::backward(self.parse_model(next())?),
            "clip" => Transition::Clip(self.parse_model(next())?),
            "step" => Transition::Step(self.parse_model(next())?),
            "save" => {
                Transition::Save { model: self.parse_model(next())?, mode: SaveMode::Blocking }
            }
            "resume" => Transition::Resume(self.parse_model(next())?),
            "run" => Transition::Run(PhaseId(position(self.phases(), next(), Expected::Phase)?)),
            word => return Err(ParseError { word, expected: Expected::Verb }),
        })
    }

    fn parse_option<'a>(&self, transition: &mut Transition, word: &'a str) -> Parsed<'a, ()> {
        use Transition as T;
        let (key, value) = word.split_once('=').map_or((word, None), |(k, v)| (k, Some(v)));
        if let (T::Generate(engine), "async") = (*transition, word) {
            *transition = T::GenerateAsync(engine);
            return Ok(());
        }
        if let (T::Offload { target, asynchronous }, "chunks", Some(word)) =
            (*transition, key, value)
        {
            let chunks = word.parse().ok().filter(|&chunks| chunks > 0);
            let chunks = chunks.ok_or(ParseError { word, expected: Expected::Chunks })?;
            let part = target.model.part(target.part.unwrap_or(Part::Weights));
            *transition = T::OffloadChunks { part, chunks, asynchronous };
            return Ok(());
        }
        match (transition, key, value) {
            (T::Load { by, .. }, "by", Some("first")) => *by = HostCopy::WholePerGroup,
            (T::Load { by, .. }, "by", Some("all")) => *by = HostCopy::Whole,
            (T::Load { by, .. }, "by", Some("shard")) => *by = HostCopy::Shard,
            (
                T::Onload { asynchronous, .. }
                | T::Offload { asynchronous, .. }
                | T::OffloadChunks { asynchronous, .. },
                "async",
                None,
            ) => {
                *asynchronous = true;
            }
            (
                T::Onload { keep_host, .. } | T::Wake { keep_host, .. },
                "host",
                Some(choice @ ("keep" | "drop")),
            ) => *keep_host = Some(choice == "keep"),
            (T::Start { dummy, .. }, "weights", Some("dummy")) => *dummy = true,
            (
                T::Sleep { deep, .. } | T::Release { deep, .. },
                "level",
                Some(level @ ("1" | "2")),
            ) => *deep = level == "2",
            (T::Sync { options, .. }, "only", Some("adapter")) => options.only_adapter = true,
            (T::Sync { options, .. }, "only", Some("weights")) => options.only_weights = true,
            (T::Reload { checkpoint, .. }, "from", Some(from @ ("source" | "checkpoint"))) => {
                *checkpoint = from == "checkpoint"
            }
            (T::Backward { defer, .. }, "defer", None) => *defer = true,
            (T::Sync { options, .. }, "keep-kv", None) => options.keep_kv = true,
            (T::Sync { options, .. }, "via", Some("host")) => options.via_host = true,
            (T::Forward { adapter, .. } | T::Backward { adapter, .. }, "adapter", Some("off")) => {
                *adapter = AdapterChoice::Off;
            }
            (
                T::Forward { model, adapter, .. } | T::Backward { model, adapter, .. },
                "adapter",
                Some(name),
            ) => {
                let index = position(self.adapters(*model), name, Expected::Adapter(*model))?;
                *adapter = AdapterChoice::Named(AdapterId(index));
            }
            (T::Forward { purpose, .. }, "as", Some(word)) => {
                let unknown = ParseError { word, expected: Expected::Role };
                *purpose = Some(Role::from_name(word).ok_or(unknown)?);
            }
            (T::Save { mode: mode @ SaveMode::Blocking, .. }, "async" | "staged", None) => {
                *mode = if key == "async" { SaveMode::Async } else { SaveMode::Staged };
            }
            _ => return Err(ParseError { word, expected: Expected::Option }),
        }
        Ok(())
    }
}

impl Named for Transition {
    fn write(&self, names: &Names, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(verb(*self))?;
        match *self {
            Self::Onload { target, .. }
            | Self::Offload { target, .. }
            | Self::Discard(target)
            | Self::Wake { target, .. }
            | Self::Wait(Some(target)) => write!(f, " {}", names.show(&target))?,
            Self::Release { part, .. } => write!(f, " {}", names.show(&Target::from(part)))?,
            Self::OffloadChunks { part, chunks, .. } => {
                write!(f, " {} chunks={chunks}", names.show(&Target::from(part)))?
            }
            Self::Sync { from, to, .. } => write!(f, " {} {}", names.show(&from), names.show(&to))?,
            Self::Run(phase) => write!(f, " {}", names.show(&Phase::Custom(phase)))?,
            _ => self.model().map_or(Ok(()), |model| write!(f, " {}", names.show(&model)))?,
        }
        if let Self::Forward { model, adapter, .. } | Self::Backward { model, adapter, .. } = *self
        {
            match adapter {
                AdapterChoice::Own => {}
                AdapterChoice::Off => f.write_str(" adapter=off")?,
                AdapterChoice::Named(id) => write!(f, " adapter={}", names.show(&(model, id)))?,
            }
        }
        if let Self::Forward { purpose: Some(role), .. } = *self {
            write!(f, " as={}", role.name())?;
        }
        fixed_options(*self).into_iter().flatten().try_for_each(|option| write!(f, " {option}"))
    }
}

const fn verb(transition: Transition) -> &'static str {
    match transition {
        Transition::Load { .. } => "load",
        Transition::Shard(_) => "shard",
        Transition::Fill(_) => "fill",
        Transition::Tie(_) => "tie",
        Transition::Onload { .. } => "onload",
        Transition::Offload { .. } | Transition::OffloadChunks { .. } => "offload",
        Transition::Gather(_) => "gather",
        Transition::Reshard(_) => "reshard",
        Transition::Discard(_) => "discard",
        Transition::BuildOptimizer(_) => "build-optimizer",
        Transition::ResetOptimizer(_) => "reset-optimizer",
        Transition::Start { .. } => "start",
        Transition::Sleep { .. } | Transition::Release { .. } => "sleep",
        Transition::Wake { .. } => "wake",
        Transition::Wait(_) => "wait",
        Transition::Trim => "trim",
        Transition::Sync { .. } => "sync",
        Transition::Generate(_) | Transition::GenerateAsync(_) => "generate",
        Transition::Abort(_) => "abort",
        Transition::Backup(_) => "backup",
        Transition::Pause(_) => "pause",
        Transition::Unpause(_) => "unpause",
        Transition::Validate(_) => "validate",
        Transition::Forward { .. } => "forward",
        Transition::Backward { .. } => "backward",
        Transition::Clip(_) => "clip",
        Transition::Step(_) => "step",
        Transition::Save { .. } => "save",
        Transition::Resume(_) => "resume",
        Transition::Run(_) => "run",
        Transition::Merge(_) => "merge",
        Transition::Unmerge(_) => "unmerge",
        Transition::Reload { .. } => "reload",
        Transition::RebuildBuffers(_) => "rebuild-buffers",
    }
}

/// The options that hold no name and differ from the default.
fn fixed_options(transition: Transition) -> [Option<&'static str>; 3] {
    let one = |option| [Some(option), None, None];
    let host = |keep: Option<bool>| keep.map(|keep| if keep { "host=keep" } else { "host=drop" });
    match transition {
        Transition::Load { by: HostCopy::Whole, .. } => one("by=all"),
        Transition::Load { by: HostCopy::Shard, .. } => one("by=shard"),
        Transition::Onload { asynchronous, keep_host, .. } => {
            [asynchronous.then_some("async"), host(keep_host), None]
        }
        Transition::Offload { asynchronous: true, .. }
        | Transition::OffloadChunks { asynchronous: true, .. }
        | Transition::GenerateAsync(_)
        | Transition::Save { mode: SaveMode::Async, .. } => one("async"),
        Transition::Start { dummy: true, .. } => one("weights=dummy"),
        Transition::Sleep { deep: true, .. } | Transition::Release { deep: true, .. } => {
            one("level=2")
        }
        Transition::Wake { keep_host, .. } => [host(keep_host), None, None],
        Transition::Sync { options, .. } => [
            options
                .only_adapter
                .then_some("only=adapter")
                .or(options.only_weights.then_some("only=weights")),
            options.keep_kv.then_some("keep-kv"),
            options.via_host.then_some("via=host"),
        ],
        Transition::Reload { checkpoint: true, .. } => one("from=checkpoint"),
        Transition::Backward { defer: true, .. } => one("defer"),
        Transition::Save { mode: SaveMode::Staged, .. } => one("staged"),
        _ => [None; 3],
    }
}
