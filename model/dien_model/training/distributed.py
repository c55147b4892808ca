"""Data-parallel training, in processes that `torchrun` started or that this one forks."""

import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, distributed, nn

from dien_core.errors import Parameter, UserError
from dien_core.progress import console
from dien_model.config import Device


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Only the main process prints and writes."""
        return self.rank == 0

    def average(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor / self.size

    def average_gradients(self, network: nn.Module) -> None:
        if self.size == 1:
            return
        dense = [weight for weight in network.parameters() if weight.grad is None or not weight.grad.is_sparse]
        sparse = [weight for weight in network.parameters() if weight.grad is not None and weight.grad.is_sparse]
        flat = [weight.new_zeros(weight.numel()) if weight.grad is None else weight.grad.flatten() for weight in dense]
        for weight, mean in zip(dense, self.average(torch.cat(flat)).split([len(part) for part in flat]), strict=True):
            weight.grad = mean.view_as(weight)
        for weight in sparse:
            assert weight.grad is not None
            weight.grad = self.average(weight.grad.coalesce())

    def average_statistics(self, network: nn.Module) -> None:
        """Average Dice's running statistics, so that all processes get the same validation metrics."""
        for name, buffer in network.named_buffers():
            if "running" in name:
                buffer.copy_(self.average(buffer))


@contextmanager
def init_distributed(device: Device) -> Iterator[ProcessGroup]:
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError(
            "PyTorch sees no CUDA device. Install a CUDA build of torch, or use ", Parameter("device", "cpu"), "."
        )
    on_gpu = device != "cpu" and torch.cuda.is_available()
    local_device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup(local_device)
        return
    distributed.init_process_group("gloo")  # the only backend that sums sparse gradients on any device
    try:
        yield ProcessGroup(local_device, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def can_fork(group: ProcessGroup) -> bool:
    is_alone = group.device.type == "cpu" and not distributed.is_initialized() and not torch.cuda.is_initialized()
    return is_alone and sys.platform == "linux"


def run_forked(function: Callable[[ProcessGroup], None], size: int) -> None:
    """Run `function` here and in `size` - 1 forked processes, which share this one's dataset without a copy."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    def run_rank(rank: int) -> None:
        torch.set_num_threads(1)  # an OpenMP thread pool does not survive a fork
        distributed.init_process_group("gloo", f"file://{directory}/store", world_size=size, rank=rank)
        stack.callback(distributed.destroy_process_group)
        function(ProcessGroup(torch.device("cpu"), rank, size))

    with TemporaryDirectory(prefix="dien-") as directory, ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        for rank in range(1, size):
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about idle library threads
                pid = os.fork()
            if pid == 0:
                try:
                    console.quiet = True
                    run_rank(rank)
                finally:  # the parent reports errors, and owns the locks and the temporary files
                    os._exit(0)
            stack.callback(os.waitpid, pid, 0)
            stack.callback(os.kill, pid, signal.SIGKILL)
        run_rank(0)
