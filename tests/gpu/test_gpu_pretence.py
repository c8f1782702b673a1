"""The pretended GPUs refuse what CUDA refuses, and allow what it allows. Otherwise the other tests show nothing."""

import sys
import textwrap

import pytest
import torch
from gpu_runs import load

pytestmark = pytest.mark.slow

START = """
import pickle, threading, torch
import torch.distributed as dist
import torch.nn.functional as F
host, first, second = (torch.ones(3, device=device) for device in ("cpu", "cuda:0", "cuda:1"))
main, side = torch.cuda.current_stream(), torch.cuda.Stream()
with torch.cuda.stream(side):
    ahead = host.to("cuda")
"""
JOIN = """
dist.init_process_group("gloo")
nccl = dist.new_group(backend="nccl")
"""

REFUSED = {
    "first + host": "found cpu and cuda:0",
    "first + second": "found cuda:0 and cuda:1",
    "first[1:].detach().double() * torch.arange(2)": "found cpu and cuda:0",
    "torch.stack([first.sum(), host.sum()])": "found cpu and cuda:0",
    "host.sum().add_(first.sum())": "found cpu and cuda:0",
    "host[first.long()]": "found cpu and cuda:0",
    "first[first > 0] = host": "found cpu and cuda:0",
    "torch.nn.Linear(3, 1).cuda()(host)": "found cpu and cuda:0",
    "first.requires_grad_().sum().backward(); first.grad + host": "found cpu and cuda:0",
    "torch.cuda.set_device(1); first + torch.ones(3, device='cuda')": "found cuda:0 and cuda:1",
    "pickle.loads(pickle.dumps(second)) + host": "found cpu and cuda:1",
    "host.to('cuda:2')": "invalid device ordinal",
    "first.numpy()": "Use Tensor.cpu()",
    "import numpy; numpy.asarray(first)": "Use Tensor.cpu()",
    "first.pin_memory()": "Cannot pin",
    "torch.rand(3, device='cuda', generator=torch.Generator())": "for generator",
    "ahead.record_stream(main); ahead + 1": "wait_stream is missing",
    "ahead.record_stream(main); side.wait_stream(main); ahead + 1": "wait_stream is missing",
    "main.wait_stream(side); ahead + 1": "record_stream is missing",
    "ahead.record_stream(main); main.wait_stream(side)\nwith torch.cuda.stream(side): ahead += 1\nahead + 1": "wait_",
    "with torch.autocast('cuda'): F.binary_cross_entropy(first, first)": "unsafe to autocast",
    "next(iter(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: first + 1)))": "forked subprocess",
}
ALLOWED = {
    "a CPU scalar": "assert (first * host.sum()).device == torch.device('cuda:0')",
    "CPU indices": "assert second[torch.tensor([0])].device == torch.device('cuda:1')",
    "copies": "host[:] = first; second.copy_(host); assert host.is_cpu and first.cpu().numpy().sum() == 3",
    "a move is a copy": "moved = host.cuda(); moved += 1; assert host.tolist() == [1, 1, 1]",
    "numbers from a GPU": "assert torch.tensor([first.sum()]).is_cpu and torch.arange(first.sum()).is_cpu",
    "streams in order": "main.wait_stream(side); ahead.record_stream(main); assert (ahead + first).sum() == 6",
    "a copy arrives once it is waited for": """
        pinned = torch.zeros(3, pin_memory=True).copy_(second, non_blocking=True)
        torch.cuda.synchronize(0)
        assert pinned.isnan().all()
        torch.cuda.synchronize(1)
        assert pinned.tolist() == [1, 1, 1]""",
    "autocast keeps to its device": """
        for kind, expected in (("cuda", [torch.float32, torch.half]), ("cpu", [torch.half, torch.float32])):
            with torch.autocast(kind, torch.half):
                assert [F.linear(x, x[None]).dtype for x in (host, first)] == expected""",
    "each device has its generator": """
        def draws(seed):
            seed(5)
            return [torch.rand(3, device=device).tolist() for device in ("cpu", "cuda:0", "cuda:1")]
        for seed, repeated in (
            (torch.default_generator.manual_seed, [True, False, False]),
            (torch.cuda.manual_seed, [False, True, False]),
            (torch.manual_seed, [True, True, True]),
        ):
            assert [one == other for one, other in zip(draws(seed), draws(seed))] == repeated""",
    "other threads": """
        seen = []
        thread = threading.Thread(target=lambda: seen.append(second.device.index))
        thread.start(), thread.join()
        assert seen == [1]""",
}
REFUSED_BY_NCCL = {
    "dist.all_reduce(host, group=nccl)": "gave NCCL a CPU tensor",
    "dist.all_reduce(first, group=nccl)": "Duplicate GPU",
    "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=nccl)": "gave NCCL a CPU tensor",
}
MISTAKES_IN_A_TASK = {
    "a CPU tensor in the loss": ("(logits, labels)", "(logits, labels, torch.ones(2))", "found cpu and cuda:0"),
    "numpy in predict": (".softmax(1)", ".softmax(1).numpy()", "Use Tensor.cpu()"),
    "a fixed GPU": ("(logits, labels)", "(logits, labels.to('cuda:1'))", "found cuda:0 and cuda:1"),
}


def error_of(machine, statement, prelude=START, ranks=1):
    """The script catches the error, since a rank that fails is replaced, which takes a while."""
    source = f"{prelude}\ntry:\n{textwrap.indent(statement, '    ')}\nexcept Exception as error:\n    print(error)"
    return machine.python(source, ranks).stdout


@pytest.mark.parametrize("statement", REFUSED)
def test_what_cuda_refuses(gpus, statement):
    assert REFUSED[statement] in error_of(gpus(2), statement)


@pytest.mark.parametrize("case", ALLOWED)
def test_what_cuda_allows(gpus, case):
    assert gpus(2).python(f"{START}{textwrap.dedent(ALLOWED[case])}\nprint('done')").stdout == "done\n"


@pytest.mark.parametrize("statement", REFUSED_BY_NCCL)
def test_what_nccl_refuses(gpus, statement):
    assert error_of(gpus(2), statement, START + JOIN, ranks=2).count(REFUSED_BY_NCCL[statement]) == 2


@pytest.mark.parametrize("case", MISTAKES_IN_A_TASK)
def test_a_mistake_in_a_task_fails_the_run(gpus, case):
    machine, (right, wrong, message) = gpus(2), MISTAKES_IN_A_TASK[case]
    task = machine.folder / "stripes.py"
    assert right in task.read_text()
    task.write_text(task.read_text().replace(right, wrong))
    settings = "system/processes=1", "train/precision=fp32"  # in half precision, the runner mends `.numpy()`
    assert message in machine.run("train", "-m", *settings, code=1, self_launch=True).stderr


def test_a_saved_gpu_tensor_does_not_open_without_a_gpu(gpus, tmp_path):
    gpus(2).python(START + "torch.save(second, 'gpu.pt'); torch.save(second.cpu(), 'cpu.pt')")
    assert load(tmp_path / "cpu.pt").tolist() == [1, 1, 1]
    with pytest.raises(AssertionError, match="holds a tensor on cuda:1"):
        load(tmp_path / "gpu.pt")


def test_nothing_reaches_the_next_command_or_pytest(gpus):
    gpus(2).python("import torch; torch.cuda.set_device(1)")
    after = gpus(1).python("import torch; print(torch.cuda.device_count(), torch.ones(1, device='cuda').device)")
    assert after.stdout == "1 cuda:0\n"
    assert "pretended_cuda" not in sys.modules
    assert not torch.overrides.has_torch_function((torch.ones(1),))
