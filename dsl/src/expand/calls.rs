//! Evaluates calls, by binding arguments to parameters and running the function.

use itertools::Itertools;

use super::expander::Expander;
use super::outcome::{Outcome, Stop, fail, mismatch};
use super::value::Value;
use crate::ast::{Argument, Builtin, Expr, Item};
use crate::diagnostic::{Diagnostic, did_you_mean};
use crate::sources::Span;

/// The limit on nested calls. It is deep enough for a program to recurse once for each rank.
const MAX_CALLS: usize = 2048;

/// An evaluated argument.
pub struct Actual<'a> {
    pub name: Option<&'a str>,
    pub value: Value,
    pub span: Span,
}

/// Removes the argument that has this name, and returns it.
pub fn take<'a>(actuals: &mut Vec<Actual<'a>>, name: &str) -> Option<Actual<'a>> {
    let position = actuals.iter().position(|actual| actual.name == Some(name))?;
    Some(actuals.remove(position))
}

impl Expander<'_> {
    pub(super) fn actuals<'e>(&mut self, arguments: &'e [Argument]) -> Outcome<Vec<Actual<'e>>> {
        let evaluate = |Argument { name, value }: &'e Argument| {
            let span = name.as_ref().map_or(value.span, |name| name.span.to(value.span));
            Ok(Actual {
                name: name.as_ref().map(|name| &*name.text),
                value: self.evaluate(value)?,
                span,
            })
        };
        arguments.iter().map(evaluate).collect()
    }

    pub(super) fn call(
        &mut self,
        callee: &Expr,
        arguments: &[Argument],
        span: Span,
    ) -> Outcome<Value> {
        let function = self.evaluate(callee)?;
        if let Value::Builtin(Builtin::Print) = function {
            return self.print(arguments);
        }
        let actuals = self.actuals(arguments)?;
        self.apply(function, actuals, callee.span, span)
    }

    pub(super) fn apply(
        &mut self,
        function: Value,
        actuals: Vec<Actual>,
        name: Span,
        span: Span,
    ) -> Outcome<Value> {
        match function {
            Value::Builtin(builtin) => {
                if let Some(named) = actuals.iter().find(|actual| actual.name.is_some()) {
                    return fail(named.span, "a built-in function takes no named arguments", "");
                }
                self.builtin(
                    builtin,
                    &actuals.into_iter().map(|actual| actual.value).collect_vec(),
                    span,
                )
            }
            Value::Cast(element) => match actuals.into_iter().exactly_one() {
                Ok(Actual { name: None, value, .. }) => {
                    super::formulas::apply(hocket_plan::Primitive::Round(element), [value], span)
                }
                _ => fail(span, format!("`{element}` takes chunks or a formula"), ""),
            },
            Value::Item(id) => {
                let item = self.program.item(id);
                if item.kind.is_runnable() {
                    let hint = format!("write `output[group] = {}(input[group])`", item.name.text);
                    return fail(span, "an algorithm's result must be assigned to chunks", &hint);
                }
                let parameters = || item.parameters.iter().map(|it| &it.name).collect();
                let run = |this: &mut Self| {
                    this.as_iteration(None, parameters, |this| this.block(&item.body))
                };
                self.remembered(id, actuals, |this, actuals| {
                    this.enter(item, actuals, Some(span), |this| match run(this) {
                        Err(Stop::Return(value)) => Ok(value),
                        outcome => outcome.map(|()| Value::Nothing),
                    })
                })
            }
            other => mismatch(name, "a function", &other),
        }
    }

    pub(super) fn too_deep(&self, span: Span) -> Stop {
        let error = Diagnostic::new(span, format!("calls nest {} deep", self.calls.len()));
        Stop::fatal(error.hint("does this recursion ever end?".to_string()))
    }

    /// Makes a frame for a call of `item`, binds the arguments, and runs `body` in that frame.
    /// `site` is the place of the call, or `None` for the main algorithm.
    pub(super) fn enter<T>(
        &mut self,
        item: &Item,
        actuals: Vec<Actual>,
        site: Option<Span>,
        body: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        let span = site.unwrap_or(item.name.span);
        if self.calls.len() >= MAX_CALLS {
            return Err(self.too_deep(span));
        }
        self.charge(item.locals.into(), span)?;
        let values = match_arguments(item, actuals)?;
        let (outer_frame, outer_calls) = (self.frame, self.calls.len());
        self.frame = self.locals.len();
        self.locals.resize(self.frame + item.locals as usize, Value::Nothing);
        self.calls.extend(site);

        let mut outcome = self.bind_parameters(item, values, site).and_then(|()| body(self));
        if let Err(Stop::Error(error) | Stop::Fatal(error)) = &mut outcome {
            error.calls.extend(site);
        }
        self.locals.truncate(self.frame);
        self.calls.truncate(outer_calls);
        self.callers.truncate(outer_calls);
        self.frame = outer_frame;
        outcome
    }

    fn bind_parameters(
        &mut self,
        item: &Item,
        values: Vec<Option<Value>>,
        site: Option<Span>,
    ) -> Outcome<()> {
        // The main algorithm's arguments are the user's settings, so errors are the user's.
        let to_stop =
            |error| if site.is_some() { Stop::from(error) } else { Stop::unsuitable(error) };
        for (parameter, value) in item.parameters.iter().zip(values) {
            let name = &parameter.name;
            let choices =
                parameter.choices.as_ref().map(|choices| self.list(choices)).transpose()?;
            let first_choice = choices.iter().flat_map(|choices| choices.iter()).next();
            let value = match (value, &parameter.default, first_choice) {
                (None, Some(default), _) => self.evaluate(default)?,
                (Some(value), ..) | (None, None, Some(value)) => value,
                (None, None, None) => {
                    let error = Diagnostic::new(
                        site.unwrap_or(name.span),
                        format!("`{}` needs a value", name.text),
                    );
                    let hint = site
                        .is_none()
                        .then(|| format!("give it one with `--set {}=VALUE`", name.text));
                    return Err(to_stop(error.hint(hint)));
                }
            };
            if let (Some(choices), Some(listed)) = (&choices, &parameter.choices)
                && !self.contains(choices, &value, listed.span)?
            {
                let message = format!("`{}` must be one of the values that it lists", name.text);
                return Err(to_stop(Diagnostic::new(listed.span, message)));
            }
            self.set(name, value);
        }
        Ok(())
    }
}

/// Matches positional and named arguments to parameters. Returns each parameter's value, if it was
/// given one.
fn match_arguments(item: &Item, actuals: Vec<Actual>) -> Outcome<Vec<Option<Value>>> {
    let names = || item.parameters.iter().map(|parameter| &*parameter.name.text);
    let mut values = vec![None; item.parameters.len()];
    for (position, Actual { name, value, span }) in actuals.into_iter().enumerate() {
        let position = match name {
            Some(name) => names().position(|known| known == name).ok_or_else(|| {
                let message = format!("`{}` has no parameter `{name}`", item.name.text);
                Diagnostic::new(span, message).hint(did_you_mean(name, names()))
            })?,
            None => position,
        };
        match values.get_mut(position) {
            Some(slot @ None) => *slot = Some(value),
            Some(_) => return fail(span, "this parameter already has a value", ""),
            None => return fail(span, format!("`{}` takes no more arguments", item.name.text), ""),
        }
    }
    Ok(values)
}
