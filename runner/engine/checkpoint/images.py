"""Draw and save a run's images in a forked process, while training goes on."""

import functools
import logging
import multiprocessing
import os
import pickle
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from runner import logs
from runner.engine.drawings import Drawings, drawn
from runner.errors import InputError, RunFailedError, RunnerError
from runner.store.directory import RunDirectory, save_images
from runner.system import signals
from runner.system.atomic import WriteError
from runner.system.processes import BACKGROUND_NICENESS, die_with

log = logging.getLogger(__name__)

DRAWING_SECONDS = 600.0
"""How long one step's images may take."""
STOPPING_SECONDS = 5.0
"""How long they may still take after a stopping signal, since the checkpoint waits for them."""


class ImageWriter:
    """Saves the images of the run in `directory`. Those that are still to be drawn go to a process of their own.

    `is_stopping` tells of a signal, after which the process is not waited for long.
    """

    def __init__(self, directory: RunDirectory, is_stopping: Callable[[], int] = lambda: 0) -> None:
        self._directory, self._is_stopping = directory, is_stopping
        self._talking = ThreadPoolExecutor(1, "images")  # to the process, so that training need not
        self._watching = ThreadPoolExecutor(1, "images-deadline")
        self._process: tuple[BaseProcess, Connection] | None = None
        self._step = -1
        self.pending: list[Future[None]] = []
        """The images that are being drawn. No checkpoint may be written before them, or a kill would lose them."""

    def save(self, step: int, drawings: Drawings, in_background: bool) -> None:
        """Save the `drawings` of `step`: at once, or `in_background` if any is still to be drawn."""
        if step != self._step or not in_background:
            self.wait()
        self._step = step
        is_undrawn = any(isinstance(one, functools.partial) for one in drawings.values())
        if not (in_background and is_undrawn and self._start()):
            save_images(self._directory, step, drawn(drawings))
            return
        try:
            request = step, pickle.dumps(dict(drawings))  # now, since training may change the arguments
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise InputError(
                f"The images {', '.join(drawings)} cannot be drawn later, because pickling fails ({error}). Give "
                "functools.partial a function from the top of a module, and plain data."
            ) from None
        self.pending.append(self._watching.submit(self._watch, step, self._talking.submit(self._ask, request)))

    def raise_if_failed(self) -> None:
        """Raise the error of any images that have failed, without waiting for those that are under way."""
        while self.pending and self.pending[0].done():
            self.pending.pop(0).result()

    def wait(self) -> None:
        """Wait for the images that are under way, and raise the error of any that fail."""
        wait(self.pending)
        self.raise_if_failed()

    def close(self) -> None:
        """End the process, whatever it is drawing."""
        if self._process:
            process, connection = self._process
            process.kill()
            self._watching.shutdown()
            self._talking.shutdown()
            process.join(STOPPING_SECONDS)
            connection.close()

    def _start(self) -> bool:
        """Fork the process, which thus has the task's code as it was imported. Returns False if none can be had."""
        if self._process is None and not multiprocessing.current_process().daemon:  # a daemon may have no children
            context = multiprocessing.get_context("fork")
            with suppress(OSError), signals.blocked():
                ours, theirs = context.Pipe()
                with theirs:
                    process = context.Process(target=_serve, args=(self._directory, theirs, os.getpid()), daemon=True)
                    process.start()
                self._process = process, ours
        return self._process is not None

    def _ask(self, request: tuple[int, bytes]) -> Any:
        assert self._process
        connection = self._process[1]
        connection.send(request)
        return connection.recv()

    def _watch(self, step: int, answer: Future[Any]) -> None:
        assert self._process
        deadline = time.monotonic() + DRAWING_SECONDS
        try:
            while wait([answer], 0.1).not_done:
                if self._is_stopping():
                    deadline = min(deadline, time.monotonic() + STOPPING_SECONDS)
                if time.monotonic() > deadline:
                    self._process[0].kill()
                    raise TimeoutError(f"They took more than {DRAWING_SECONDS:.0f} s.")
            messages, error = answer.result()
        except (EOFError, OSError) as lost:
            if self._is_stopping():
                log.warning("The run stops without some images of step %d, which were still being drawn.", step)
                return
            cause = str(lost) if isinstance(lost, TimeoutError) else "The process that draws them was killed."
            raise _lost(step, cause) from None
        for level, message in messages:
            log.log(level, "%s", message)
        if error:
            raise error


def _lost(step: int, cause: str) -> RunFailedError:
    return RunFailedError(f"Images of step {step} failed, and a resume goes on without them. {cause.rstrip()}")


def _serve(directory: RunDirectory, connection: Connection, parent: int) -> None:
    """Draw and save what each request holds. The answer is what was logged meanwhile, and any error."""
    die_with(parent)
    os.nice(BACKGROUND_NICENESS)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    for name in ("", "runner"):  # only the parent may print, since it shows the progress bar
        logging.getLogger(name).handlers.clear()
    while True:
        step, drawings = connection.recv()
        error: Exception | None = None
        with logs.buffered() as records:
            try:
                images = drawn(pickle.loads(drawings))
                if directory.exists():  # saving would make the folders of a moved run again
                    save_images(directory, step, images)
            except WriteError as failure:
                error = failure
            except Exception as failure:
                error = _lost(step, str(failure) if isinstance(failure, RunnerError) else traceback.format_exc())
        connection.send(([(record.levelno, record.getMessage()) for record in records], error))
