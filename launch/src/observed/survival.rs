//! What a run that did not die of memory does to a verdict.

use shardlock_check::Verdict;

use super::{comparison, unmeasured};
use crate::Assessment;
use crate::logs::LoggedRun;

/// Makes `asked` at risk where the log speaks against its verdict, and returns the reason, if the
/// log has a say in that. `ran` is the prediction for the run as it was.
pub(super) fn amend(log: &LoggedRun, asked: &mut Assessment, ran: &Assessment) -> Option<String> {
    let is_same_run = asked.job.file == ran.job.file;
    let excess = comparison::excess(log, ran);
    let margin = asked.tightest.as_ref().map(|(_, margin)| margin.bytes());
    let reason = match (asked.verdict, margin) {
        (Verdict::Fails, _) if is_same_run => {
            let alarm = comparison::false_alarm(log, ran)?;
            // The flag may be asking about a smaller GPU than the run had.
            if log.capacity().is_none() {
                return Some(alarm);
            }
            alarm
        }
        (Verdict::Ok, Some(margin)) if !is_same_run && excess > margin => format!(
            "the run logged {excess} more than was predicted, and this launch has only {margin} \
             to spare"
        ),
        (Verdict::Ok, _) => match log.survived_failure.filter(|_| !log.has_bar_after_failure) {
            Some(line) => format!(
                "memory ran out at {}, and no progress bar shows that the run outlived that",
                log.place(line)
            ),
            None => return reservation(log),
        },
        _ => return None,
    };
    asked.verdict = Verdict::AtRisk;
    asked.tightest = None;
    asked.open_fact = Some(unmeasured("the phase in which the prediction is wrong"));
    Some(reason)
}

/// What is to be said beside a verdict of `ok`.
fn reservation(log: &LoggedRun) -> Option<String> {
    let stop = log.other_error().map(|line| ("it has an error of no known memory kind", line));
    let shortage = log.other_death.or(log.survived_failure).map(|line| ("memory ran out", line));
    let (what, line) = shortage.or(stop)?;
    Some(format!("this run fits by the prediction, but {what} at {}", log.place(line)))
}
