//! `$((…))`, on 64-bit integers that wrap as the shell's do.

use brush_parser::ast::{ArithmeticExpr as Expr, ArithmeticTarget as Target};
use brush_parser::ast::{
    BinaryOperator as Binary, UnaryAssignmentOperator as Step, UnaryOperator as Unary,
};

use super::state::{Mark, Truth};
use super::{Result, Shell, parse};
use crate::read::error::{LaunchError, Unknown};

/// A number, or why only a run could tell it.
pub(super) type Number = std::result::Result<i64, Mark>;

impl Shell {
    pub(super) fn arithmetic_test(&mut self, word: &str) -> Result<Truth> {
        let formula = self.string(word)?;
        Ok(self.calculate(&formula)?.map_or_else(Truth::Maybe, |number| (number != 0).into()))
    }

    /// The value of a formula whose `$` expansions are done.
    pub(super) fn calculate(&mut self, formula: &str) -> Result<Number> {
        self.count_work(formula.len())?;
        if let Some(doubt) = Mark::first_in(formula) {
            return Ok(Err(doubt));
        }
        match formula.trim() {
            "" => return Ok(Ok(0)),
            // A leading zero makes a number octal.
            plain if !plain.starts_with('0') && plain.parse::<i64>().is_ok() => {
                return Ok(Ok(plain.parse().unwrap_or_default()));
            }
            _ => {}
        }
        match parse::formula(formula, &self.at, &mut self.work)? {
            Some(expression) => self.evaluate(&expression),
            None => {
                let reason = format!(
                    "`{formula}` is not integer arithmetic, which is all that the shell has"
                );
                Err(LaunchError::malformed(&self.at, reason))
            }
        }
    }

    fn evaluate(&mut self, expression: &Expr) -> Result<Number> {
        self.nested(|shell| match expression {
            Expr::Literal(number) => Ok(Ok(*number)),
            Expr::Reference(target) => shell.load(target),
            Expr::UnaryOp(operator, inner) => Ok(shell.evaluate(inner)?.map(|n| match operator {
                Unary::UnaryPlus => n,
                Unary::UnaryMinus => n.wrapping_neg(),
                Unary::BitwiseNot => !n,
                Unary::LogicalNot => i64::from(n == 0),
            })),
            Expr::BinaryOp(operator, left, right) => match (operator, shell.evaluate(left)?) {
                (Binary::LogicalAnd, Ok(0)) => Ok(Ok(0)),
                (Binary::LogicalOr, Ok(left)) if left != 0 => Ok(Ok(1)),
                (_, left) => shell.combine(left, *operator, right),
            },
            Expr::Conditional(condition, then, otherwise) => match shell.evaluate(condition)? {
                Ok(0) => shell.evaluate(otherwise),
                Ok(_) => shell.evaluate(then),
                unknown => Ok(unknown),
            },
            Expr::Assignment(target, value) => {
                let value = shell.evaluate(value)?;
                shell.store(target, value)
            }
            Expr::BinaryAssignment(operator, target, right) => {
                let left = shell.load(target)?;
                let value = shell.combine(left, *operator, right)?;
                shell.store(target, value)
            }
            Expr::UnaryAssignment(step, target) => {
                let before = shell.load(target)?;
                let up = matches!(step, Step::PrefixIncrement | Step::PostfixIncrement);
                let after =
                    shell.store(target, before.map(|n| n.wrapping_add(if up { 1 } else { -1 })))?;
                Ok(if matches!(step, Step::PrefixIncrement | Step::PrefixDecrement) {
                    after
                } else {
                    before
                })
            }
        })
    }

    fn combine(&mut self, left: Number, operator: Binary, right: &Expr) -> Result<Number> {
        match (left, self.evaluate(right)?) {
            (Err(doubt), _) | (_, Err(doubt)) => Ok(Err(doubt)),
            (Ok(left), Ok(right)) => apply(left, operator, right).map(Ok).ok_or_else(|| {
                LaunchError::malformed(&self.at, format!("{left} {operator} {right} has no value"))
            }),
        }
    }

    fn slot<'a>(&mut self, target: &'a Target) -> Result<(&'a str, Number)> {
        let (Target::Variable(name) | Target::ArrayElement(name, _)) = target;
        self.count_access(name)?;
        match target {
            Target::Variable(name) => Ok((name, Ok(0))),
            Target::ArrayElement(name, index) => Ok((name, self.evaluate(index)?)),
        }
    }

    fn load(&mut self, target: &Target) -> Result<Number> {
        let (name, key) = match self.slot(target)? {
            (name, Ok(index)) => (name, index.to_string()),
            (_, unknown) => return Ok(unknown),
        };
        match self.state.variables.get(name).and_then(|variable| variable.get(&key)).cloned() {
            Some(field) => self.calculate(&field.text),
            // The shell would take it for 0, which is never what a launch means.
            None => Ok(Err(self.mark(Unknown::unset(name)))),
        }
    }

    fn store(&mut self, target: &Target, value: Number) -> Result<Number> {
        let (name, index) = self.slot(target)?;
        let field = self.field(index.and(value).map_or_else(Mark::text, |n| n.to_string()));
        self.state.variable(name).set(&index.unwrap_or(0).to_string(), field);
        Ok(value)
    }
}

fn apply(left: i64, operator: Binary, right: i64) -> Option<i64> {
    Some(match operator {
        Binary::Add => left.wrapping_add(right),
        Binary::Subtract => left.wrapping_sub(right),
        Binary::Multiply => left.wrapping_mul(right),
        Binary::Divide => left.checked_div(right)?,
        Binary::Modulo => left.checked_rem(right)?,
        Binary::Power => left.wrapping_pow(right.try_into().ok()?),
        Binary::ShiftLeft => left.wrapping_shl(right.try_into().ok()?),
        Binary::ShiftRight => left.wrapping_shr(right.try_into().ok()?),
        Binary::BitwiseAnd => left & right,
        Binary::BitwiseOr => left | right,
        Binary::BitwiseXor => left ^ right,
        Binary::Comma => right,
        Binary::LessThan => (left < right).into(),
        Binary::LessThanOrEqualTo => (left <= right).into(),
        Binary::GreaterThan => (left > right).into(),
        Binary::GreaterThanOrEqualTo => (left >= right).into(),
        Binary::Equals => (left == right).into(),
        Binary::NotEquals => (left != right).into(),
        Binary::LogicalAnd => (left != 0 && right != 0).into(),
        Binary::LogicalOr => (left != 0 || right != 0).into(),
    })
}
