"""`DiffCallback`: compares a target with a reference while a model trains."""

import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

from kerasdebug.arguments import whole_number
from kerasdebug.callbacks.base import WatchingCallback
from kerasdebug.callbacks.check_log import CheckLog, warnings_of
from kerasdebug.callbacks.dispatcher import UpcomingStep
from kerasdebug.callbacks.schedule import MAX_FAILURES, Schedule
from kerasdebug.callbacks.target_checker import CheckSettings, DeviceChecker, TargetChecker
from kerasdebug.capture import entries
from kerasdebug.capture.calls import Tensor
from kerasdebug.checker.options import LayerChoice, Options
from kerasdebug.diff.selection import IndexSelection
from kerasdebug.distributed import check_results
from kerasdebug.distributed.check_results import CheckResult, ValuePacker
from kerasdebug.distributed.engine import examples_in
from kerasdebug.errors import UsageError, brief
from kerasdebug.other_libraries import other_library_of
from kerasdebug.targets.hardware import unseen_gpu
from kerasdebug.targets.request import Request


class DiffCallback(WatchingCallback):
    """Finds which layer gives different numbers on a target, and from which step.

    Example:
        model.fit(x, y, callbacks=[kerasdebug.DiffCallback()])  # tensorboard --logdir logs

    Training is bit-identical with and without it. It checks the first step, the steps that are
    due, and the final weights.

    Args:
        log_dir: Where the timeline goes, under `diff/`.
        target: Words such as "xla+mixed_float16", "torch" or "litert:int8", a second Keras model
            or the path of a `.keras` file; or a list of these. Parts left out come from the way
            the model is training, and with no device word each device that trains is checked on
            its share of the batch. A second model is given the weights of the one that trains.
            "single", "reloaded" and "again" compare the model with itself, as in `compare`.
        reference: Written like one target. Parts left out come from "cpu+eager+float32".
        every_steps: Check every so many steps.
        every_secs: Check every so many seconds. With neither, a check is made whenever all of
            them, the first and the last included, stay within 5% of the training time.
        data: One batch, `x` or `(x, y)`, to check in place of the live ones.
        max_examples: Check only the first examples of each batch.
        layers: Globs over layer paths, or a predicate of the layer. The default is every layer.
        training: Whether layers run in training mode. Dropout gets one mask for both sides.
        gradients: Whether to compare each layer's gradients too, from the real loss and loss
            scale. The default follows `training`. LiteRT and ONNX have no training mode and
            no gradients.
        tolerance: Multiplies every limit on how far the two sides may differ.
        keep_float32: Like `layers`: the layers that run in float32 whatever the precision.
        tensors: The layers whose values are stored, as in "0-9,faults". These are training data:
            None stores none.
        max_bytes: The most that stored values may take, for each target.
        stop_on_fault: Whether to end training after the step at which a fault is found.
        initial_step: The first step's number. The default continues the optimizer's count.
        max_memory: The bytes of tensors that a check holds in memory. The rest goes to a
            temporary file. The default is a quarter of the machine's memory.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        *,
        target: Any = None,
        reference: Any = None,
        every_steps: int | None = None,
        every_secs: float | None = None,
        data: Any = None,
        max_examples: int | None = None,
        layers: LayerChoice = None,
        training: bool = True,
        gradients: bool | None = None,
        tolerance: float = 1.0,
        keep_float32: LayerChoice = (),
        tensors: str | None = "0-9,faults",
        max_bytes: int = 10**9,
        stop_on_fault: bool = False,
        initial_step: int | None = None,
        max_memory: int | None = None,
    ) -> None:
        super().__init__(log_dir, Schedule(every_steps, every_secs), initial_step)
        targets = list(target) if isinstance(target, list | tuple) else [target]
        if not targets:
            raise UsageError("target=[] names no target. Leave it out to check the training setup.")
        requests = [Request.parse(each, "target") for each in targets]
        if files := [request.file for request in requests if request.file]:
            raise UsageError(
                f"{files[0]} keeps the weights that it was exported with, so it can't follow the "
                "training. Name its runtime, as in target='litert', or use kerasdebug.compare."
            )
        if libraries := [*filter(None, map(other_library_of, targets))]:
            raise UsageError(
                f"A {libraries[0]} model keeps its own weights, so it can't follow the training. "
                "Use kerasdebug.compare."
            )
        self._settings = CheckSettings(
            tuple(requests),
            Request.parse(reference, "reference"),
            Options.parse(layers, keep_float32, tolerance, gradients, max_memory),
            bool(training),
            whole_number(max_examples, "max_examples", least=1),
            uses_default_sides=target is None and reference is None,
            has_data=data is not None,
        )
        self._data = data
        self._tensors = IndexSelection.parse(tensors)
        self._max_bytes = whole_number(max_bytes, "max_bytes", least=0) or 0
        self._stop_on_fault = stop_on_fault

    def _shared_settings(self) -> Mapping[str, Any]:
        targets = len(self._settings.targets)
        return {"The number of targets": targets, "stop_on_fault": self._stop_on_fault}

    def _begin(self) -> None:
        team, model, settings = self._team, self._trainer, self._settings
        self._targets = [TargetChecker(settings, self._engine, model, x) for x in settings.targets]
        own_devices = ([*map(self._device_name, x.device_checkers)] for x in self._targets)
        all_devices = [[*chain(*team.gather(names))] for names in own_devices]
        self._check_log = CheckLog(self._folder, all_devices, self._tensors, self._max_bytes)
        if self._data is not None:
            for checker in self._device_checkers():
                checker.batch = entries.as_batch(model, self._data)
        # The chief stores its own values at once, so it sends none.
        self._packer = ValuePacker(IndexSelection.parse(None) if team.is_chief else self._tensors)

    def _device_checkers(self) -> list[DeviceChecker]:
        return [checker for target in self._targets for checker in target.device_checkers]

    def _device_name(self, checker: DeviceChecker) -> str:
        return self._team.name_device(checker.place, self._team.rank)

    def _on_due_step(self, step: int, upcoming: UpcomingStep) -> None:
        ready: list[DeviceChecker] | None = None
        with self._guard("batch", f"Step {step} could not be checked"):
            if not self._has_trained:
                entries.build_for_batch(self._backend, self._trainer, upcoming.batch)
            state = self._engine.whole_state(upcoming.state)
            ready = self._hand_out(upcoming) if self._data is None else self._device_checkers()
        if ready is None:
            # The guard has warned. These count as failed checks, and nothing is stored.
            checks = [
                CheckResult(number, self._device_name(checker))
                for number, target in enumerate(self._targets)
                for checker in target.device_checkers
            ]
        else:
            checks = self._check_and_store(step, state, ready, closing=False)
        self._share_and_print(step, checks, closing=False)

    def _hand_out(self, upcoming: UpcomingStep) -> list[DeviceChecker]:
        """Give each checker its device's share of the batch. Return those that got an example."""
        whole = self._backend.copy_batch(self._engine.whole(upcoming.batch))
        shares = self._engine.device_batches(whole, upcoming.batch, upcoming.shares)
        ready = []
        for checker in self._device_checkers():
            if examples_in(batch := shares[checker.device] if checker.device else whole):
                checker.batch = batch
                ready.append(checker)
        return ready

    def _finish(self, step: int) -> None:
        try:
            ready = [checker for checker in self._device_checkers() if checker.batch is not None]
            checks = self._check_and_store(step, {}, ready, closing=True)
            self._share_and_print(step, checks, closing=True)
        finally:
            for checker in self._device_checkers():
                checker.close()
        for reporter in self._check_log.reporters:
            self._print(reporter.summary())
        self._targets = []

    def _check_and_store(
        self, step: int, state: Mapping[int, Tensor], ready: list[DeviceChecker], closing: bool
    ) -> list[CheckResult]:
        """Run and store this worker's checks, and return them without their activations."""
        done: list[CheckResult] = []
        self._packer.start_step()
        # One device at a time, so that only one share's activations are in memory.
        for checkers in zip_longest(*(target.device_checkers for target in self._targets)):
            checks = [
                self._check(target, checker, step, state)
                for target, checker in enumerate(checkers)
                if checker in ready and checker.failures_in_a_row < MAX_FAILURES
            ]
            targets = [str(x.report.target) for x in (*done, *checks) if x.report is not None]
            if not self._has_trained and len(set(targets)) < len(targets):
                raise UsageError(f"target= names one target twice: {', '.join(targets)}.")
            while checks:
                self._store(checks[0], step, closing)
                done.append(self._packer.pack(checks.pop(0)))
        return done

    def _check(
        self, target: int, checker: DeviceChecker, step: int, state: Mapping[int, Tensor]
    ) -> CheckResult:
        device, reporter = self._device_name(checker), self._check_log.reporters[target]
        where = f" on {device}" if len(reporter.devices) > 1 else ""
        what, failure = f"The check at step {step} failed{where}", ""
        checker.failures_in_a_row += 1
        with reporter.checking(step), self._guard(f"check {target}", what):
            try:
                report = self._targets[target].check(checker, state)
            except Exception as error:
                failure = f"{what}: {brief(error)}. Training goes on."
                raise
            checker.failures_in_a_row = 0
            if not self._team.is_alone:
                parts = (self._team.names[self._team.rank], report.target.detail)
                side = replace(report.target, detail=", ".join(filter(None, parts)))
                report = replace(report, target=side)
            return CheckResult(target, device, report, shortfall=checker.memory_retry.shortfall)
        return CheckResult(target, device, failure=failure)

    def _store(self, check: CheckResult, step: int, closing: bool) -> None:
        what = f"The check at step {step} could not be stored in {self._folder}"
        with self._check_log.reporters[check.target].checking(step), self._guard("store", what):
            self._check_log.store(check, step, closing)

    def _share_and_print(self, step: int, checks: list[CheckResult], closing: bool) -> None:
        """Add the other workers' checks to this one's, print and warn, and stop if asked to."""
        is_faulty = any(check.is_faulty for check in checks)
        missing = f"The other workers' checks at step {step} are missing"
        with self._guard_all_workers("team", missing):
            others = self._team.gather(checks, *check_results.KINDS)
            del others[self._team.rank]
            for check in chain(*others):
                self._store(check.unpacked(), step, closing)
                checks.append(check)
        if not self._has_trained:
            if unseen := unseen_gpu(self._backend.name, self._backend.devices()):
                self._print(unseen)
            if any(checker.checks_float16_instead for checker in self._device_checkers()):
                self._print(
                    "training is the reference itself, so mixed_float16 is checked instead."
                )
            for line in self._check_log.opening_lines(checks):
                self._print(line)
        for line in self._check_log.fault_lines(step, checks):
            self._print(line)
        for topic, message in chain(*(warnings_of(check, step) for check in checks)):
            self._warn_once(topic, message)
        if self._stop_on_fault:
            with self._guard_all_workers("team", "The workers could not agree whether to stop"):
                self._trainer.stop_training |= any(self._team.gather(is_faulty))
