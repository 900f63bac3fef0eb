//! The named terms that a peak is made of.

use std::fmt;
use std::ops::{Index, IndexMut};

use shardlock_core::{Bytes, Cost};

/// One kind of memory that a model or a transition holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Term {
    /// This rank's weights and adapter.
    Weights,
    /// This rank's reduced gradients.
    Gradients,
    /// AdamW's moments, and ZeRO's master weights.
    Optimizer,
    /// The copy that AdamW's update works in.
    OptimizerScratch,
    /// Whole units in the compute dtype.
    GatheredUnits,
    /// All-gather outputs: the one just copied out, the one before it, or one prefetched.
    GatherBuffers,
    /// Gradients of whole units that are not reduced yet.
    UnitGradients,
    /// Inputs and outputs of reductions.
    ReduceBuffers,
    /// Activations kept for later: layer inputs, or all that backward needs.
    KeptActivations,
    /// What the running layer holds, its recomputed activations included.
    LayerActivations,
    /// Logits, and every copy and gradient of them, those for the entropy included.
    Logits,
    /// The executor's buckets for gathers and reductions, and its windows on streamed weights.
    Buckets,
    /// The executor's windows on streamed gradients and optimizer state.
    StreamingWindows,
    /// The bucket that a sync packs tensors into.
    SyncBucket,
    /// Whole weights that a sync has gathered.
    SyncWeights,
    /// The copy of a shard in FSDP1's state dict.
    StateDictCopy,
    /// The KV cache of a model that generates for itself.
    KvCache,
    /// A teacher's logits, while the student's loss is taken.
    TeacherLogits,
    /// The fp32 master weights that an offload of the optimizer leaves behind.
    MasterWeights,
    /// The most that a vision or audio encoder can hold.
    EncoderActivations,
    /// Room for the error of sizes that are only estimated.
    Allowance,
    /// What the `extra_` keys of a job file add.
    Declared,
    /// Host memory through which files and synced weights pass.
    HostStaging,
    /// The second whole model that a gather makes, to send the base under an adapter.
    SecondBase,
    /// What an engine wants to find free as it starts, beyond what it then takes.
    StartUpCheck,
    /// The free parts of segments that shards were cut from, which `trim` cannot return.
    PinnedSegments,
    /// An FSDP1 root that stays gathered after a forward.
    GatheredRoot,
    /// Free blocks that are too small for what a pass asks for.
    Fragmentation,
    /// The free part of a segment that the optimizer's state was cut from.
    OptimizerSegment,
    /// The small tensors that ZeRO-3 keeps whole.
    PersistentWeights,
    /// NCCL's buffers for Megatron's process groups.
    Communicators,
    /// The buffer into which Megatron's sequence parallelism gathers activations.
    SequenceBuffer,
    /// The contexts and communicators of further trainer processes on the same GPU.
    OtherProcesses,
}

/// When in a pass a peak comes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Moment {
    /// Between passes.
    #[default]
    Rest,
    /// Gathering a unit.
    Gather,
    /// A layer's forward.
    Layer,
    /// The head's forward.
    Head,
    /// Taking log-probs and the entropy.
    Loss,
    /// Their backward.
    LossBackward,
    /// The backward of the head and the final norm.
    HeadBackward,
    /// A layer's backward.
    LayerBackward,
    /// The embedding's backward.
    EmbeddingBackward,
    /// Reducing a unit's gradients.
    Reduce,
    /// The optimizer's update.
    Update,
}

/// The bytes alive on a GPU at one moment, by [`Term`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peak {
    /// When.
    pub moment: Moment,
    terms: [Bytes; Term::ALL.len()],
}

impl Default for Peak {
    fn default() -> Self {
        Self { moment: Moment::default(), terms: [Bytes::ZERO; _] }
    }
}

impl Term {
    /// All terms, state first.
    pub const ALL: &[Self] = &[
        Self::Weights,
        Self::Gradients,
        Self::Optimizer,
        Self::OptimizerScratch,
        Self::GatheredUnits,
        Self::GatherBuffers,
        Self::UnitGradients,
        Self::ReduceBuffers,
        Self::KeptActivations,
        Self::LayerActivations,
        Self::Logits,
        Self::Buckets,
        Self::StreamingWindows,
        Self::SyncBucket,
        Self::SyncWeights,
        Self::StateDictCopy,
        Self::KvCache,
        Self::TeacherLogits,
        Self::MasterWeights,
        Self::EncoderActivations,
        Self::Allowance,
        Self::Declared,
        Self::HostStaging,
        Self::SecondBase,
        Self::StartUpCheck,
        Self::PinnedSegments,
        Self::GatheredRoot,
        Self::Fragmentation,
        Self::OptimizerSegment,
        Self::PersistentWeights,
        Self::Communicators,
        Self::SequenceBuffer,
        Self::OtherProcesses,
    ];

    /// The first of them, which are all that the peaks of a [`Footprint`](super::Footprint) have.
    pub const IN_FOOTPRINT: &[Self] = Self::ALL.split_at(Self::Logits as usize + 1).0;

    /// Whether it is live tensors, which PyTorch counts as allocated.
    pub fn is_allocated(self) -> bool {
        !matches!(
            self,
            Self::StartUpCheck
                | Self::PinnedSegments
                | Self::Fragmentation
                | Self::OptimizerSegment
                | Self::Communicators
                | Self::OtherProcesses
        )
    }

    /// The terms that computing takes, as opposed to copies of state.
    pub(super) const WORKING: [Self; 3] =
        [Self::KeptActivations, Self::LayerActivations, Self::Logits];
}

impl Peak {
    /// The sum of all terms.
    pub fn total(&self) -> Bytes {
        self.terms.iter().copied().sum()
    }

    /// The sum of activations and logits.
    pub fn working(&self) -> Bytes {
        Term::WORKING.into_iter().map(|term| self[term]).sum()
    }

    /// The terms that are not zero.
    pub fn terms(&self) -> impl Iterator<Item = (Term, Bytes)> {
        Term::ALL.iter().copied().zip(self.terms).filter(|&(_, bytes)| bytes > Bytes::ZERO)
    }

    /// Raises each term to that of `other`.
    pub(super) fn raise(&mut self, other: &Self) {
        for (own, other) in self.terms.iter_mut().zip(other.terms).take(Term::IN_FOOTPRINT.len()) {
            *own = other.max(*own);
        }
    }

    /// These terms and `more`, at `moment`.
    pub(super) fn with(mut self, moment: Moment, more: &[(Term, Bytes)]) -> Self {
        self.moment = moment;
        for &(term, bytes) in more {
            self[term] += bytes;
        }
        self
    }
}

/// The cost of a transition that computes nothing.
pub(crate) fn buffers(buffers: Bytes) -> Cost {
    Cost { buffers, working: Bytes::ZERO }
}

impl Index<Term> for Peak {
    type Output = Bytes;
    fn index(&self, term: Term) -> &Bytes {
        &self.terms[term as usize]
    }
}

impl IndexMut<Term> for Peak {
    fn index_mut(&mut self, term: Term) -> &mut Bytes {
        &mut self.terms[term as usize]
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Weights => "weights",
            Self::Gradients => "gradients",
            Self::Optimizer => "optimizer state",
            Self::OptimizerScratch => "optimizer scratch",
            Self::GatheredUnits => "gathered units",
            Self::GatherBuffers => "all-gather buffers",
            Self::UnitGradients => "unreduced gradients",
            Self::ReduceBuffers => "reduce buffers",
            Self::KeptActivations => "kept activations",
            Self::LayerActivations => "running layer",
            Self::Logits => "logits",
            Self::Buckets => "transfer buckets",
            Self::StreamingWindows => "streaming windows",
            Self::SyncBucket => "sync bucket",
            Self::SyncWeights => "weights gathered to sync",
            Self::StateDictCopy => "state dict copy",
            Self::KvCache => "KV cache",
            Self::TeacherLogits => "teacher logits",
            Self::MasterWeights => "fp32 master weights",
            Self::EncoderActivations => "encoder activations",
            Self::Allowance => "allowance for estimates",
            Self::Declared => "declared extra memory",
            Self::HostStaging => "host staging",
            Self::SecondBase => "second copy of the base",
            Self::StartUpCheck => "engine's start-up check",
            Self::PinnedSegments => "segments pinned by shards",
            Self::GatheredRoot => "root left gathered",
            Self::Fragmentation => "fragmentation",
            Self::OptimizerSegment => "segment pinned by the optimizer",
            Self::OtherProcesses => "other trainer processes",
            Self::Communicators => "NCCL communicators",
            Self::SequenceBuffer => "sequence-parallel buffer",
            Self::PersistentWeights => "weights that stay gathered",
        })
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rest => "at rest",
            Self::Gather => "while gathering a unit",
            Self::Layer => "in a layer's forward",
            Self::Head => "in the head's forward",
            Self::Loss => "while taking log-probs",
            Self::LossBackward => "at the start of backward",
            Self::HeadBackward => "in the head's backward",
            Self::LayerBackward => "in a layer's backward",
            Self::EmbeddingBackward => "in the embedding's backward",
            Self::Reduce => "while reducing gradients",
            Self::Update => "in the optimizer's update",
        })
    }
}
