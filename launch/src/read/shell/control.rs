//! Lists, branches, loops and functions.

use std::rc::Rc;

use brush_parser::ast::{self, CaseItemPostAction, CompoundCommand};

use super::state::{Field, Mark, Truth};
use super::{Result, Shell, work};
use crate::read::error::Limit;

/// A loop with more rounds than this is cut short once it has taken many steps.
const LONG_ROUNDS: usize = 100;

/// Where evaluation goes after a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flow {
    Next,
    Break,
    Continue,
    Return,
    Exit,
}

impl Shell {
    pub(super) fn list(&mut self, list: &ast::CompoundList) -> Result<Flow> {
        for ast::CompoundListItem(chain, separator) in &list.0 {
            let flow = match separator {
                ast::SeparatorOperator::Sequence => self.chain(chain)?,
                ast::SeparatorOperator::Async => {
                    self.subshell(|shell| shell.chain(chain))?;
                    self.finish(Truth::Yes)?
                }
            };
            if flow != Flow::Next {
                return Ok(flow);
            }
        }
        Ok(Flow::Next)
    }

    fn chain(&mut self, chain: &ast::AndOrList) -> Result<Flow> {
        let mut flow = self.pipeline(&chain.first)?;
        for link in &chain.additional {
            if flow != Flow::Next {
                break;
            }
            let (runs, pipeline, skipped) = match link {
                ast::AndOr::And(pipeline) => (self.state.status, pipeline, Truth::No),
                ast::AndOr::Or(pipeline) => (self.state.status.not(), pipeline, Truth::Yes),
            };
            // In `pip install A && pip install B`, the first is meant to succeed.
            let follows_setup =
                self.companions.setups.last().is_some_and(|it| it.origin == self.at);
            let then = |shell: &mut Self| shell.pipeline(pipeline);
            flow = match link {
                ast::AndOr::And(_) if follows_setup => {
                    self.fork(runs, then, |s| s.finish(skipped))?
                }
                _ => self.branch(runs, then, |s| s.finish(skipped))?,
            };
        }
        Ok(flow)
    }

    pub(super) fn finish(&mut self, status: Truth) -> Result<Flow> {
        self.state.status = status;
        Ok(Flow::Next)
    }

    /// Takes the branch that `condition` selects, or both when only a run could tell.
    fn branch(
        &mut self,
        condition: Truth,
        then: impl FnOnce(&mut Self) -> Result<Flow>,
        otherwise: impl FnOnce(&mut Self) -> Result<Flow>,
    ) -> Result<Flow> {
        let earlier = matches!(condition, Truth::Maybe(_)).then(|| self.companions.setups.clone());
        let flow = self.fork(condition, then, otherwise)?;
        if let Some(earlier) = earlier {
            self.companions.doubt_setups_since(&earlier);
        }
        Ok(flow)
    }

    /// The same, but whatever either branch installs is taken to be installed.
    fn fork(
        &mut self,
        condition: Truth,
        then: impl FnOnce(&mut Self) -> Result<Flow>,
        otherwise: impl FnOnce(&mut Self) -> Result<Flow>,
    ) -> Result<Flow> {
        let doubt = match condition {
            Truth::Yes => return then(self),
            Truth::No => return otherwise(self),
            Truth::Maybe(doubt) => doubt,
        };
        self.spend(self.state.variables.len() * 8 + self.state.output.len())?;
        self.count_state_copy()?;
        let before = self.state.clone();
        self.count_work(self.companions.written.keys().map(|name| work::to_copy(name)).sum())?;
        let files_before = self.companions.written.clone();
        let first = self.nested(then)?;
        let first_files = std::mem::replace(&mut self.companions.written, files_before);
        let mut other = std::mem::replace(&mut self.state, before);
        let second = self.nested(otherwise)?;
        match (first, second) {
            (_, Flow::Exit) => self.companions.written = first_files,
            (Flow::Exit, _) => {}
            _ => self.join_files(first_files),
        }
        let (kept, left) = if second == Flow::Exit || (first == Flow::Next && second != first) {
            std::mem::swap(&mut self.state, &mut other);
            (first, second)
        } else {
            (second, first)
        };
        if kept == left {
            self.join(&other, doubt)?;
        } else if left != Flow::Exit {
            self.leavers.push((left, other, doubt));
        }
        Ok(kept)
    }

    /// Joins the states that may have left by `flow` since there were `since` leavers.
    pub(super) fn rejoin(&mut self, since: usize, flow: Flow) -> Result<bool> {
        let since = since.min(self.leavers.len());
        let back: Vec<_> = self.leavers.extract_if(since.., |(left, ..)| *left == flow).collect();
        for (_, state, doubt) in &back {
            let written = self.state.join(state, *doubt);
            self.spend(written)?;
        }
        Ok(!back.is_empty())
    }

    fn pipeline(&mut self, pipeline: &ast::Pipeline) -> Result<Flow> {
        let flow = match pipeline.seq.as_slice() {
            [only] => self.command(only)?,
            stages => {
                let mut output = None;
                for stage in stages {
                    self.piped = output.filter(|_| matches!(stage, ast::Command::Simple(_)));
                    output = Some(self.subshell(|shell| shell.command(stage))?);
                }
                self.state.output.extend(output);
                Flow::Next
            }
        };
        if pipeline.bang {
            self.state.status = self.state.status.not();
        }
        Ok(flow)
    }

    /// Runs without changing any variable, and returns what is printed.
    pub(super) fn subshell(
        &mut self,
        run: impl FnOnce(&mut Self) -> Result<Flow>,
    ) -> Result<String> {
        self.spend(self.state.variables.len() * 8)?;
        self.count_state_copy()?;
        let printed = std::mem::take(&mut self.state.output);
        let outer_state = self.state.clone();
        let outer_folders = self.companions.entered.clone();
        let outer_leavers = self.leavers.len();
        self.nested(run)?;
        let inner = std::mem::replace(&mut self.state, outer_state);
        self.companions.entered = outer_folders;
        self.leavers.truncate(outer_leavers);
        self.state.output = printed;
        self.state.status = inner.status;
        Ok(inner.output)
    }

    fn command(&mut self, command: &ast::Command) -> Result<Flow> {
        match command {
            ast::Command::Simple(simple) => self.simple(simple),
            ast::Command::Compound(compound, redirects) => {
                self.with_input_file(redirects.as_ref(), |shell| {
                    shell.with_output_file(redirects.as_ref(), |shell| {
                        shell.nested(|shell| shell.compound(compound))
                    })
                })
            }
            ast::Command::Function(function) => {
                let body = (function.body.0.clone(), self.source.clone());
                self.spend(0)?;
                self.count_work(self.longest_text)?;
                self.functions.insert(function.fname.value.clone(), Rc::new(body));
                self.finish(Truth::Yes)
            }
            ast::Command::ExtendedTest(test) => {
                self.move_to(Some(&test.loc));
                let holds = self.extended_test(&test.expr)?;
                self.finish(holds)
            }
        }
    }

    fn compound(&mut self, compound: &CompoundCommand) -> Result<Flow> {
        match compound {
            CompoundCommand::Arithmetic(command) => {
                self.move_to(Some(&command.loc));
                let holds = self.arithmetic_test(&command.expr.value)?;
                self.finish(holds)
            }
            CompoundCommand::BraceGroup(group) => self.list(&group.list),
            CompoundCommand::Subshell(group) => {
                let output = self.subshell(|shell| shell.list(&group.list))?;
                self.state.output += &output;
                Ok(Flow::Next)
            }
            CompoundCommand::IfClause(clause) => {
                let rest = clause.elses.as_deref().unwrap_or_default();
                self.conditional(&clause.condition, &clause.then, rest)
            }
            CompoundCommand::CaseClause(clause) => {
                self.move_to(clause.value.loc.as_ref());
                let subject = self.string(&clause.value.value)?;
                self.case(&subject, &clause.cases, false)
            }
            CompoundCommand::ForClause(clause) => self.for_each(clause),
            CompoundCommand::ArithmeticForClause(clause) => self.count(clause),
            CompoundCommand::WhileClause(clause) | CompoundCommand::UntilClause(clause) => {
                let until = matches!(compound, CompoundCommand::UntilClause(_));
                let mut before = None;
                let mut sleeps = self.sleeps;
                self.repeat(&clause.1.list, |shell, _| {
                    if std::mem::replace(&mut sleeps, shell.sleeps) < shell.sleeps {
                        let outline = shell.state.outline();
                        shell.spend(outline.len())?;
                        if before.replace(outline.clone()) == Some(outline) {
                            return Ok(None);
                        }
                    }
                    shell.list(&clause.0)?;
                    Ok(Some(if until { shell.state.status.not() } else { shell.state.status }))
                })
            }
        }
    }

    fn conditional(
        &mut self,
        condition: &ast::CompoundList,
        then: &ast::CompoundList,
        rest: &[ast::ElseClause],
    ) -> Result<Flow> {
        let flow = self.list(condition)?;
        if flow != Flow::Next {
            return Ok(flow);
        }
        let otherwise = |shell: &mut Self| match rest.split_first() {
            None => shell.finish(Truth::Yes),
            Some((next, rest)) => match &next.condition {
                Some(condition) => shell.conditional(condition, &next.body, rest),
                None => shell.list(&next.body),
            },
        };
        self.branch(self.state.status, |shell| shell.list(then), otherwise)
    }

    fn case(&mut self, subject: &str, items: &[ast::CaseItem], fallen: bool) -> Result<Flow> {
        let Some((item, rest)) = items.split_first() else { return self.finish(Truth::Yes) };
        let mut selected = Truth::from(fallen);
        for pattern in &item.patterns {
            selected = selected.or(self.matches(subject, &pattern.value)?);
        }
        self.trace.parses_arguments |= selected == Truth::Yes
            && item.patterns.iter().any(|pattern| pattern.value.starts_with('-'))
            && self.typed.iter().any(|argument| argument == subject);
        let then = |shell: &mut Self| {
            let flow = item.cmd.as_ref().map_or(Ok(Flow::Next), |body| shell.list(body))?;
            match item.post_action {
                _ if flow != Flow::Next => Ok(flow),
                CaseItemPostAction::ExitCase => Ok(flow),
                CaseItemPostAction::UnconditionallyExecuteNextCaseItem => {
                    shell.case(subject, rest, true)
                }
                CaseItemPostAction::ContinueEvaluatingCases => shell.case(subject, rest, false),
            }
        };
        self.branch(selected, then, |shell| shell.case(subject, rest, false))
    }

    fn for_each(&mut self, clause: &ast::ForClauseCommand) -> Result<Flow> {
        let mut values = Vec::new();
        match &clause.values {
            None => {
                self.count_arguments_copy()?;
                values.extend_from_slice(&self.state.arguments);
            }
            Some(words) => {
                for word in words {
                    self.move_to(word.loc.as_ref());
                    values.extend(self.fields(&word.value)?);
                }
            }
        }
        self.repeat(&clause.body.list, |shell, round| {
            let Some(value) = values.get(round) else { return Ok(Some(Truth::No)) };
            shell.count_access(&clause.variable_name)?;
            shell.state.variable(&clause.variable_name).set("0", value.clone());
            // An unknown word may be any number of words.
            let whole = Mark::first_in(&value.text).filter(|mark| mark.text() == value.text);
            Ok(Some(whole.map_or(Truth::Yes, Truth::Maybe)))
        })
    }

    fn count(&mut self, clause: &ast::ArithmeticForClauseCommand) -> Result<Flow> {
        self.move_to(Some(&clause.loc));
        self.repeat(&clause.body.list, |shell, round| {
            let mut test = |formula: &Option<ast::UnexpandedArithmeticExpr>| match formula {
                Some(formula) if !formula.value.is_empty() => shell.arithmetic_test(&formula.value),
                _ => Ok(Truth::Yes),
            };
            test(if round == 0 { &clause.initializer } else { &clause.updater })?;
            test(&clause.condition).map(Some)
        })
    }

    /// A loop whose end only a run could tell goes round once, and what it changes is unknown.
    /// `goes_on` gives `None` for one that only waits, as a monitor does; its shell ends there.
    fn repeat(
        &mut self,
        body: &ast::CompoundList,
        mut goes_on: impl FnMut(&mut Self, usize) -> Result<Option<Truth>>,
    ) -> Result<Flow> {
        let since = self.leavers.len();
        let mut status = Truth::Yes;
        let first_step = self.steps;
        for round in 0.. {
            let is_costly = round > LONG_ROUNDS && self.steps - first_step > Limit::STEPS.0 / 4;
            if round > Limit::ROUNDS.0 || is_costly {
                return self.cut_short(body, round, goes_on);
            }
            let Some(condition) = goes_on(self, round)? else {
                self.trace.endless = Some(self.at.clone());
                return Ok(Flow::Exit);
            };
            let flow = self.branch(condition, |shell| shell.list(body), |s| s.finish(status))?;
            status = self.state.status;
            self.rejoin(since, Flow::Continue)?;
            let may_have_left = self.rejoin(since, Flow::Break)?;
            if matches!(flow, Flow::Return | Flow::Exit) {
                return Ok(flow);
            }
            if condition != Truth::Yes || flow == Flow::Break || may_have_left {
                break;
            }
        }
        Ok(Flow::Next)
    }

    /// Ends a loop that is too long to follow. Its counter becomes unknown, and over a few more
    /// rounds so does whatever depends on that.
    fn cut_short(
        &mut self,
        body: &ast::CompoundList,
        first_round: usize,
        mut goes_on: impl FnMut(&mut Self, usize) -> Result<Option<Truth>>,
    ) -> Result<Flow> {
        let since = self.leavers.len();
        let doubt = self.doubt(&format!("the loop after {first_round} rounds"));
        let start = self.state.outline();
        for round in first_round..first_round + Limit::DEPTH.0 {
            self.count_state_copy()?;
            let before = self.state.clone();
            if goes_on(self, round)?.is_none_or(|condition| condition == Truth::No) {
                return Ok(Flow::Next);
            }
            self.join(&before, doubt)?;
            self.branch(Truth::Maybe(doubt), |shell| shell.list(body), |s| s.finish(Truth::Yes))?;
            self.rejoin(since, Flow::Continue)?;
            self.rejoin(since, Flow::Break)?;
            match self.state.outline() {
                // Nothing counts, so nothing will end it.
                outline if outline == start => break,
                outline if outline == before.outline() => return Ok(Flow::Next),
                _ => {}
            }
        }
        Err(Limit::ROUNDS.exceeded(&self.at))
    }

    /// Calls the function `name`, if there is one.
    pub(super) fn call(&mut self, name: &str, arguments: &[Field]) -> Result<Option<Flow>> {
        let Some(function) = self.functions.get(name).cloned() else { return Ok(None) };
        let outer = std::mem::replace(&mut self.state.arguments, arguments.into());
        let since = self.leavers.len();
        self.hidden.push(Vec::new());
        let flow = self.within(function.1.clone(), |shell| shell.compound(&function.0))?;
        self.rejoin(since, Flow::Return)?;
        let hidden = self.hidden.pop().unwrap_or_default();
        self.restore(hidden);
        self.state.arguments = outer;
        Ok(Some(if flow == Flow::Exit { flow } else { Flow::Next }))
    }
}
