"""Start commands as real processes in a tenth of a second, alone or as the ranks of a launcher such as torchrun."""

import os
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from checks import wait_until
from killer import FORKS

from runner.cli import main


class Command:
    """`runner ARGUMENTS`, running in `folder` in a process group of its own."""

    def __init__(self, folder, arguments, environment, prepare=None):
        self.files = [Path(folder, f"{stream}.{environment.get('RANK', 0)}") for stream in ("stdout", "stderr")]
        for file in self.files:
            file.write_text("")
        self.process = FORKS.Process(target=_child, args=(folder, arguments, environment, self.files, prepare))
        self.process.start()
        self.pid = self.process.pid

    @property
    def stdout(self):
        return self.files[0].read_text()

    @property
    def stderr(self):
        return self.files[1].read_text()

    def wait(self, seconds=90):
        """The exit code."""
        self.process.join(seconds)
        assert self.process.exitcode is not None, f"It is still running:\n{self.stderr}"
        return self.process.exitcode

    def wait_until(self, condition):
        wait_until(lambda: condition() or not self.process.is_alive())
        assert condition(), self.stderr


@contextmanager
def commands():
    """Yields a function that starts a command and returns its ranks. What still runs at the end is killed."""
    started, stores = [], []

    def start(folder, *arguments, ranks=None, prepare=None, **environment):
        environments = [{}]
        if ranks:  # this process plays torchrun's agent, which hosts the store where the ranks meet
            with socket.create_server(("127.0.0.1", 0)) as listener:
                host, port = listener.getsockname()
                descriptor = os.dup(listener.fileno())
            stores.append(dist.TCPStore(host, port, 1, True, wait_for_workers=False, master_listen_fd=descriptor))
            group = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": ranks, "GLOO_SOCKET_IFNAME": "lo"}
            group |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": 0}
            environments = [group | {"RANK": rank} for rank in range(ranks)]
        new = [Command(folder, arguments, own | environment, prepare) for own in environments]
        started.extend(new)
        return new

    try:
        yield start
    finally:
        for command in started:
            command.process.kill()
            command.process.join()


def _child(folder, arguments, environment, files, prepare):
    os.setsid()
    os.chdir(folder)
    os.environ.update({"CUDA_VISIBLE_DEVICES": ""} | {name: str(value) for name, value in environment.items()})
    for number, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), number)
    sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, closefd=False) for number in (1, 2))
    torch.set_num_threads(1)
    if prepare:
        prepare()
    main(list(map(str, arguments)))
