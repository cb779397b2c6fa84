"""What the body of a loop cannot do on a wafer, which replays its first iteration."""

from __future__ import annotations

from samestep.quirks.findings import CEREBRAS, VENDORS, Finding
from samestep.utils.callers import Site

_ACCUMULATE = "To accumulate over N batches, build the optimizer with `accumulation_steps=N`."
_PORT_SCHEDULER = "Use what `samestep.port_scheduler(scheduler, steps)` returns in its place."


def _for_a_wafer(site: Site, reason: str, fix: str) -> Finding:
    return Finding("python-state", *site, reason, fix, (CEREBRAS,))


def read_before_the_end(site: Site, vendors: tuple[str, ...] = (CEREBRAS,)) -> Finding:
    reason = (
        "The host reads a value before the step is complete. XLA must stop and run its graph so "
        "far, and a wafer gives no value until its whole step has run."
    )
    fix = (
        "Move the read below the body's last `optimizer.step()` and its last use of a model. "
        f"In a loop that trains nothing, use `torch.no_grad()`. {_ACCUMULATE}"
    )
    return Finding("host-read", *site, reason, fix, vendors)


def read_in_model(site: Site) -> Finding:
    reason = "The model reads a value in its forward pass, and the wafer's tracer has none to give."
    fix = "Keep it a tensor, and choose with `torch.where`."
    return Finding("host-read", *site, reason, fix, VENDORS)


def not_sent(site: Site) -> Finding:
    reason = (
        "The wafer does not send this tensor. It sends those that the loop held as its first step "
        "ended, unless they have over four million elements."
    )
    fix = (
        "Compute what you need of it with every batch, before the first read, and keep that in a "
        "variable."
    )
    return Finding("host-read", *site, reason, fix, (CEREBRAS,))


def other_call(site: Site) -> Finding:
    reason = (
        "This call is not the one that the loop's first iteration made here, and a wafer repeats "
        "that one. A branch or a Python number has changed, or a tensor is from an earlier batch."
    )
    fix = (
        "Compute what changes from a counter that is a buffer, and keep what passes between "
        "batches in buffers, with `copy_`. Add up totals after `optimizer.step()`."
    )
    return _for_a_wafer(site, reason, fix)


def skipped_call(site: Site) -> Finding:
    reason = "The loop's first iteration ran this line and a later one did not, but a wafer would."
    fix = "Filter the examples in the loader, or compute both cases and choose with `torch.where`."
    return _for_a_wafer(site, reason, fix)


def other_argument(site: Site) -> Finding:
    reason = "The step is given another tensor than with the first batch, which a wafer would keep."
    fix = "Pass only the batch. Keep what goes from step to step in a buffer, with `copy_`."
    return _for_a_wafer(site, reason, fix)


def outside_step(site: Site) -> Finding:
    reason = "The loop marks its steps, and this line uses the model or an optimizer outside them."
    fix = "Move it into the function marked `@backend.step`, or below the loop."
    return _for_a_wafer(site, reason, fix)


def never_stepped(site: Site) -> Finding:
    reason = (
        "With the first batch the step left gradients, and `optimizer.step()` was never "
        "reached. A wafer would repeat just that, and never train."
    )
    fix = f"{_ACCUMULATE} If the gradients are not for training, end the step with `zero_grad()`."
    return _for_a_wafer(site, reason, fix)


def stale_gradient(site: Site) -> Finding:
    reason = "A gradient from an earlier batch is used here, but a wafer carries no `.grad`."
    fix = f"Call `zero_grad()` for every batch, without `set_to_none=False`. {_ACCUMULATE}"
    return _for_a_wafer(site, reason, fix)


def other_window(site: Site, declared: int, what: str) -> Finding:
    reason = f"With `accumulation_steps={declared}` a wafer updates at that period, but {what}."
    fix = (
        f"Call `step()` and `zero_grad()` after each {declared} backward passes, as the body's "
        "last use of the weights. Count across epochs, or make their length a multiple."
    )
    return _for_a_wafer(site, reason, fix)


def changed_option(site: Site) -> Finding:
    reason = "A hyperparameter has changed on the host in mid-loop, which a wafer would never see."
    fix = (
        "Pass a function of the step as `lr=`, use `samestep.port_scheduler`, or make the change "
        "between two loops. A torch scheduler that steps with every batch may change `lr` alone, "
        "so give `OneCycleLR` `cycle_momentum=False`."
    )
    return _for_a_wafer(site, reason, fix)


def unfollowed_scheduler(site: Site, cause: str) -> Finding:
    reason = f"A wafer cannot follow this torch scheduler, since {cause}."
    fix = f"Step it once for each batch, before any read of a value. Or: {_PORT_SCHEDULER}"
    return _for_a_wafer(site, reason, fix)


def untraceable(site: Site, message: str) -> Finding:
    fix = "Run the program on the `strict` backend, which names a remedy for what it knows."
    return Finding("operation", *site, f"Cerebras's tracer stopped: {message}", fix, (CEREBRAS,))


def foreign_state(site: Site, name: str) -> Finding:
    reason = f"{name} keeps state that a wafer would not carry from step to step."
    fix = f"Build it as `samestep.port({name})(..., backend=backend)`."
    return Finding("late-state", *site, reason, fix, (CEREBRAS,))
