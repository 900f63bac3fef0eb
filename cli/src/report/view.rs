//! What the reports draw on, whether it comes from a checked job or from a recorded run.

use anstyle::AnsiColor;
use shardlock_check::{Holder, PhasePeak, Report, Verdict};
use shardlock_core::{Bytes, Names, Spec};

use super::{BOLD, Diagnosis, bars};
use crate::output::inert;

pub(crate) struct View<'a> {
    pub(crate) spec: &'a Spec,
    pub(crate) names: &'a Names,
    /// The name of each pool.
    pub(crate) pools: Vec<&'a str>,
    pub(crate) report: &'a Report,
    /// How long a step's traffic takes, if the link's rate is known.
    pub(crate) link_seconds: Option<f64>,
    pub(crate) diagnoses: &'a [Diagnosis],
    pub(crate) notes: &'a [String],
}

impl View<'_> {
    /// All but the verdict.
    pub(crate) fn details(&self) -> String {
        [self.findings(), bars::render(self), self.notes()].concat()
    }

    pub(crate) fn findings(&self) -> String {
        self.diagnoses.iter().map(|diagnosis| diagnosis.render() + "\n\n").collect()
    }

    pub(crate) fn notes(&self) -> String {
        let mut text = String::new();
        for note in self.notes {
            text += &format!("{BOLD}note{BOLD:#}: {}\n", inert(note));
        }
        for warning in self.warnings() {
            text += &format!("{BOLD}warning{BOLD:#}: {}\n", inert(&warning));
        }
        text
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        self.report.warnings.iter().map(|warning| warning.message(self.names)).collect()
    }

    /// The verdict, with its reason.
    pub(crate) fn verdict_line(&self, reason: &str) -> String {
        let style = BOLD.fg_color(Some(match self.report.verdict {
            Verdict::Ok => AnsiColor::Green.into(),
            Verdict::AtRisk => AnsiColor::Yellow.into(),
            Verdict::Fails => AnsiColor::Red.into(),
        }));
        format!("{style}{}{style:#}: {}\n", self.report.verdict, inert(reason))
    }

    /// The same phase's peak at the high end.
    pub(super) fn high_peak(&self, low: &PhasePeak) -> Bytes {
        let mut phases = self.report.high.phases.iter();
        phases
            .find(|high| (high.phase, high.pool) == (low.phase, low.pool))
            .unwrap_or(low)
            .peak
            .bytes
    }

    /// What a phase moves over the host link in an ordinary step, if anything.
    pub(super) fn moved(&self, peak: &PhasePeak) -> Option<Bytes> {
        let (_, traffic) = self.report.traffic.iter().find(|(phase, _)| *phase == peak.phase)?;
        Some(traffic.total()).filter(|&bytes| bytes > Bytes::ZERO)
    }

    /// What to say after the traffic of a step.
    pub(super) fn link_time(&self) -> String {
        self.link_seconds.map_or(String::new(), |seconds| format!(", about {seconds:.2} s"))
    }
}

pub(super) fn holder_name(names: &Names, holder: Holder) -> String {
    match holder {
        Holder::Lasting(holder) => names.show(&holder).to_string(),
        Holder::Buffers => "buffers".to_owned(),
        Holder::Working => "activations and logits".to_owned(),
    }
}
