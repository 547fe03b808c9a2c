"""The processes of one run, and messages between rank 0 and each of the others.

Every message opens with a note in each direction. A rank that fails leaves its error in place of
its next note, without waiting, so nobody waits for it, even if its process lives on.
"""

import atexit
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.harness.launch import RankError, launched_processes
from lm_eval_kecal.harness.messages import decoded, encoded

# For all processes to start. After that, a fit may take as long as it does.
JOINING = timedelta(minutes=30)
WAITING = timedelta(weeks=52)
NOTE_BYTES = 16_384
# JSON takes up to 12 bytes for a character.
ERROR_CHARACTERS = 1200
CPU = torch.device("cpu")


def joined_ranks() -> "Ranks | None":
    """None in a run of one process."""
    if launched_processes() > 1 and not dist.is_initialized():
        with _joining():
            dist.init_process_group(timeout=JOINING)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    return _ranks_of(dist.group.WORLD)


@cache
def _ranks_of(world: Any) -> "Ranks":
    # Gloo on GPUs too: it notices a closed connection, where NCCL would wait.
    with _joining():
        return Ranks(dist.new_group(backend="gloo", timeout=JOINING))


@contextmanager
def _joining() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankError(
            "The processes cannot reach each other. Check that all have started, and set "
            f"GLOO_SOCKET_IFNAME to the network interface between the machines. {error}"
        ) from error


class Ranks:
    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank, self.count = group.rank(), group.size()
        self.peers = [0] if self.rank else list(range(1, self.count))
        # Each run has two, for notes and for content, so that a failed one leaves nothing behind.
        self._tag = 0
        self._running = False
        # A send is dropped with its handle.
        self._unanswered: list[Any] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around all of a run, on every rank. It may be nested."""
        if self._running:
            yield
            return
        self._running, self._tag = True, self._tag + 2
        try:
            yield
        except BaseException as error:
            self._tell_of(error)
            raise
        finally:
            self._running = False

    def send(self, peer: int, value: Any) -> None:
        tensors: list[Tensor] = []
        text = _as_tensor(json.dumps(encoded(value, tensors)))
        self._meet(peer, {"bytes": len(text)})
        for tensor in (text, *tensors):
            self._carry(self._group.send, tensor.detach().cpu().contiguous(), peer, self._tag + 1)

    def receive(self, peer: int, device: torch.device = CPU) -> Any:
        """What lay on the sender's GPU goes to `device`."""

        def tensor(shape: list[int], dtype: str, on_cpu: bool) -> Tensor:
            own = torch.empty(shape, dtype=getattr(torch, dtype))
            self._carry(self._group.recv, own, peer, self._tag + 1)
            return own if on_cpu else own.to(device)

        text = tensor([self._meet(peer, {})["bytes"]], "uint8", True)
        return decoded(json.loads(text.numpy().tobytes()), tensor)

    def _meet(self, peer: int, note: dict[str, Any]) -> dict[str, Any]:
        heard = torch.empty(NOTE_BYTES, dtype=torch.uint8)
        with self._connected_to(peer):
            self._post(peer, note)
        self._carry(self._group.recv, heard, peer, self._tag)
        theirs = json.loads(heard.numpy().tobytes())
        if "error" in theirs:
            kind = InputError if theirs["is_input"] else RankError
            raise kind(f"Rank {peer} stopped the run. {theirs['error']}")
        with self._connected_to(peer):
            self._unanswered.pop().wait(WAITING)
        return theirs

    def _post(self, peer: int, note: dict[str, Any]) -> None:
        padded = _as_tensor(json.dumps(note).ljust(NOTE_BYTES))
        self._unanswered.append(self._group.send([padded], peer, self._tag))

    def _carry(self, start: Any, tensor: Tensor, peer: int, tag: int) -> None:
        if tensor.numel():
            with self._connected_to(peer):
                start([tensor], peer, tag).wait(WAITING)

    @contextmanager
    def _connected_to(self, peer: int) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RankError(
                f"Rank {peer} has ended or cannot be reached. Its own output tells why."
            ) from error

    def _tell_of(self, error: BaseException) -> None:
        is_input = isinstance(error, InputError)
        plain = is_input or isinstance(error, RankError)
        text = str(error) if plain else f"{type(error).__name__}: {error}"
        for peer in self.peers:
            # It may have ended already.
            with suppress(RuntimeError):
                self._post(peer, {"error": text[:ERROR_CHARACTERS], "is_input": is_input})


def _as_tensor(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
