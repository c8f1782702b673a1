"""The processes in which the tests' commands run, one for each rank.

Importing torch takes seconds, and a first command fills many caches. So this server imports the libraries once and
forks the ranks, and those serve one command after another, with their GPUs reset in between. After a command that
failed they are replaced, since a failure may leave anything behind.

It reads one request a line from stdin, as JSON, and answers each with the exit codes of its ranks.
"""

import contextlib
import faulthandler
import gc
import importlib
import json
import logging
import multiprocessing
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from unittest import mock

PATIENCE_SECONDS = 180


def preload():
    """Import what each new rank would otherwise import. This is only for speed."""
    import runner

    for name in ("torch._dynamo", "torchvision", "pretended_cuda"):
        importlib.import_module(name)
    for module in pkgutil.walk_packages(runner.__path__, "runner."):
        if not any(word in module.name for word in ("__main__", "mlflow", "slurm", "video")):
            importlib.import_module(module.name)


class Rank:
    """The server's end of one rank's process."""

    def __init__(self):
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=work, args=(theirs, self.pipe))
        self.process.start()
        theirs.close()

    def exit_code(self):
        """Wait for the end of the command that was sent."""
        try:
            return self.pipe.recv()
        except EOFError:
            self.process.join()
            return self.process.exitcode


def serve():
    """Answer requests until stdin closes."""
    ranks = []
    try:
        for line in sys.stdin:
            request = json.loads(line)
            size = len(request["environments"])
            ranks += [Rank() for _ in range(size - len(ranks))]
            for number in range(size):
                ranks[number].pipe.send((request, number))
            codes = [rank.exit_code() for rank in ranks[:size]]
            if any(codes):
                end(ranks)
            print(json.dumps(codes), flush=True)
    finally:
        end(ranks)


def end(ranks):
    """Kill these ranks, and empty the list."""
    while ranks:
        process = ranks.pop().process
        process.kill()
        process.join()


def work(pipe, servers_end):
    """A rank's life. It exits with the first command that fails, as the other ranks may be waiting for it."""
    import pretended_cuda

    servers_end.close()
    pretended_cuda.install(1)
    with contextlib.suppress(EOFError):
        while True:
            request, number = pipe.recv()
            with as_a_new_process(request, number):
                pretended_cuda.reset(int(os.environ["PRETENDED_GPUS"]))
                execute(request["source"])
            pipe.send(0)


def execute(source):
    """Run a script, and exit if it fails."""
    try:
        exec(compile(source, "<script>", "exec"), {"__name__": "__main__"})
        code = 0
    except SystemExit as ending:
        code = ending.code
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    if code:
        os._exit(code if isinstance(code, int) else 1)


@contextlib.contextmanager
def as_a_new_process(request, number):
    """Give one rank of a request its own output files, folder and environment, and clear up after it."""
    import torch.distributed as dist

    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        with Path(request["outputs"], f"{name}.{number}").open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(request["folder"])
    faulthandler.dump_traceback_later(PATIENCE_SECONDS, exit=True)
    with (
        mock.patch.dict(os.environ, request["environments"][number]),
        mock.patch.multiple(sys, argv=request["argv"], path=sys.path[:]),
    ):
        yield
    if dist.is_initialized():
        dist.destroy_process_group()
    logging.disable(logging.NOTSET)
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    gc.disable()
    with contextlib.redirect_stdout(sys.stderr):
        preload()
    gc.freeze()  # or each rank's collector would copy all of this memory as it walks it
    gc.enable()
    serve()
