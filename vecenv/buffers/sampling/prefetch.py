"""Drawing ahead in a thread.

The thread never waits for rows or a limiter. What it cannot draw at once, the learner draws for itself when it gets
there. So waits, timeouts, failures and Ctrl-C are those of a plain draw, and the thread can always be joined.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from vecenv.arguments import integer, require
from vecenv.buffers.limits.feeders import never_wait
from vecenv.errors import NotEnoughData, RateLimited

Delivery = Callable[[], Any]  # gives a batch, in the learner's thread


class Batches:
    """For whatever has `sample`, `sample_sequences` and `sample_timesteps`."""

    @property
    def spends_rows(self) -> bool:
        return False  # if True, a batch that was drawn ahead and never delivered would be lost for good

    def batches(
        self,
        batch_size: int,
        length: int | None = None,
        *,
        timesteps: bool = False,
        device: Any = None,
        prefetch: int = 2,
        **options: Any,
    ) -> Generator[Any, None, None]:
        """Endless draws of `sample(batch_size, **options)`, of which a thread keeps up to `prefetch` ready.

        With `length` they are of `sample_sequences`, or with `timesteps` too of `sample_timesteps`. With a `device`
        they are tensors there. The thread ends when the iterator is closed or dropped, or raises what a draw raised.
        Under `max_uses` nothing is drawn ahead, so that no row is spent on a batch that nobody gets.

        Notes:
        - Batches that are ready do not reflect the latest priority updates. A limiter gets back the steps of those that
          are never delivered. For a CUDA device they go through pinned memory, on a stream of their own.
        """
        prefetch = integer("prefetch", prefetch, 0, 1024)
        if timesteps and length is None:
            raise ValueError("timesteps=True needs a length")
        method = "sample" if length is None else "sample_timesteps" if timesteps else "sample_sequences"
        sizes = (batch_size,) if length is None else (batch_size, length)
        sample, send = functools.partial(getattr(self, method), *sizes, **options), _sender(device)

        def draw() -> tuple[Any, Delivery]:
            batch = sample()
            return batch, send(batch)

        return _ahead(draw, lambda batch: self.refund(batch, length or 1), 0 if self.spends_rows else prefetch)

    def refund(self, batch: Any, length: int) -> None:
        pass  # for vecenv's own modules: one that counts its draws takes back a batch that no learner got


def _ahead(
    draw: Callable[[], tuple[Any, Delivery]], refund: Callable[[Any], None], prefetch: int
) -> Generator[Any, None, None]:
    thread = ThreadPoolExecutor(1, "vecenv-batches", never_wait)
    coming: deque[Future[tuple[Any, Delivery]]] = deque()
    try:
        while True:
            while coming and isinstance(coming[0].exception(), (NotEnoughData, RateLimited)):
                coming.popleft()
            _, deliver = coming.popleft().result() if coming else draw()
            while len(coming) < prefetch:
                coming.append(thread.submit(draw))
            yield deliver()
    finally:
        thread.shutdown(cancel_futures=True)
        for unused in coming:
            if not unused.cancelled() and unused.exception() is None:
                refund(unused.result()[0])


def _sender(device: Any) -> Callable[[Any], Delivery]:
    """A function that starts a batch on its way to the device."""
    if device is None:
        return lambda batch: lambda: batch
    torch = require("torch", "torch", "batches(device=)")
    device = torch.empty(0, device=device).device  # "cuda" is the caller's current one, and not the thread's
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def send(batch: Any) -> Delivery:
        if stream is None:
            moved = batch.to_torch(device)
            return lambda: moved
        # Torch keeps pinned blocks for reuse, and gives one out again only when the copy from it is done.
        with torch.cuda.stream(stream):
            moved = batch.to_torch().map(lambda tensor: tensor.pin_memory().to(device, non_blocking=True))
        return functools.partial(receive, moved, stream.record_event())

    def receive(batch: Any, copied: Any) -> Any:
        learner = torch.cuda.current_stream(device)
        learner.wait_event(copied)
        batch.map(lambda tensor: tensor.record_stream(learner))  # else a later copy could get its memory too early
        return batch

    return send
