"""A lowered task, with the buffers and sizes that it has in one store."""

from __future__ import annotations

from typing import Any

import numpy as np

from relalg.backends.commands import Task
from relalg.backends.gpu.cells import divisor
from relalg.backends.gpu.driver import Memory
from relalg.backends.gpu.lowering import LoweredShader
from relalg.backends.gpu.queue import NO_PREDICATE, Queue, Work, words
from relalg.backends.memory import BLOCK, Buffer, Data, plane_length
from relalg.backends.needs import Word, in_store
from relalg.staging import ir
from relalg.staging.ir.types import Table


class BoundShader:
    def __init__(self, queue: Queue, task: Task, lowered: LoweredShader, data: Data) -> None:
        self._queue, self._lowered, self._data = queue, lowered, data
        blocks, masks = task.rows
        self.threads = int(np.bitwise_count(masks).sum())
        end = int(blocks[-1]) * BLOCK + int(masks[-1]).bit_length() if len(blocks) else 0
        self._blocks = Buffer()
        if task.in_turn:
            self._blocks.fill(task.rows.positions().astype(np.int32))
            self.threads = 1
        elif end != self.threads:
            self._blocks.fill(np.stack([blocks, masks.astype(np.int32)], axis=1))
            self.threads = len(blocks) * BLOCK
        self._followed = data.rows(task.program.table) if task.is_elastic else None
        self._first_site = queue.diagnostics.register(lowered.sites)
        self._buffers = tuple(self._buffer(*need) for need in lowered.buffers)
        written = (self._buffers[i] for i in sorted(lowered.shader.written))
        self._written = tuple(buffer for buffer in written if isinstance(buffer, Buffer))
        self._numbers = words(*(self._number(*need) for need in lowered.numbers))
        may_be_cut = queue.driver.capabilities.cuts_loops and any(
            isinstance(node, ir.Loop) or getattr(node, "reduction", None)
            for node in ir.walk(lowered.shader.body)
        )
        self.reports = (
            {self._first_site: lowered.sites} if lowered.sites.nodes or may_be_cut else {}
        )
        self._prints = lowered.sites.prints

    def _buffer(self, word: Word, *about: Any) -> Buffer | Memory:
        match word:
            case Word.STATUS:
                return self._queue.diagnostics.memory
            case Word.PRINTS:
                return self._queue.diagnostics.prints
            case Word.BLOCKS:
                return self._blocks
        found = in_store(self._data, word, *about)
        assert isinstance(found, Buffer)
        return found

    def _number(self, word: Word, *about: Any) -> int:
        match word:
            case Word.IS_SPARSE:
                return self._blocks.size > 0
            case Word.TURNS:
                return self._blocks.size // 4
            case Word.FIRST_SITE:
                return self._first_site
            case Word.EXTENT:
                return int(self._data.rows(about[0]).shape[about[1]])
            case Word.PLANE:
                return plane_length(self._data.rows(*about).capacity)
            case Word.STEP:
                return self._step(*about)
        return divisor(max(self._step(*about), 1))[word is Word.SHIFT]

    def _step(self, table: Table, axis: int) -> int:
        rows = self._data.rows(table)
        return (rows.grid.padded_shape if rows.grid else rows.shape)[axis]

    def follow(self) -> int:
        """The threads that a launch needs now."""
        if self._followed is not None:
            self.threads = self._followed.shape[0]
        return self.threads

    def work(self, numbers: tuple[Any, ...], predicate: bytes = NO_PREDICATE) -> Work:
        uniforms = self._lowered.hoisted.pack(numbers) + self._numbers + predicate
        return Work(self._lowered.shader, self._buffers, self._written, uniforms, self.follow())

    def launch_first(self, count: int, *numbers: Any) -> None:
        self.threads = count
        self.launch(*numbers)

    def launch(self, *numbers: Any) -> None:
        work, queue = self.work(numbers), self._queue
        if self.threads:
            queue.diagnostics.pending.update(self.reports)
            queue.send(work)
            if self._prints:
                queue.diagnostics.check()
