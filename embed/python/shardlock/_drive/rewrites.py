"""Notices writes to a model that are not its optimizer's steps, so that engines are synced again."""

import torch

from .._torch.digest import digests
from .._torch.module_parts import ModuleParts
from .._torch.tensors import pieces
from .host_buffer import versions
from .link import Link


class Rewrites:
    def __init__(self, parts: ModuleParts, link: Link) -> None:
        self._parts, self._link = parts, link
        self._count = 0
        self._marks: object = None  # Unknown, which counts as changed.

    def count(self) -> int:
        """How often the model was found changed. It reads every byte, wherever that is."""
        before, self._marks = self._marks, self._read_marks()
        self._count += before != self._marks
        return self._count

    def before_step(self, may_lag: bool) -> None:
        """Only an engine that may lag needs a step to be told from other writes.

        Any other is synced after a step in any case, so the model is not read for it.
        """
        if may_lag:
            self.count()
        self._marks = None

    def after_step(self, may_lag: bool) -> None:
        if may_lag:
            self._marks = self._read_marks()

    def _read_marks(self) -> object:
        self._link.wait_for_gpu()
        parameters = self._parts.parameters()
        with torch._C.DisableTorchFunctionSubclass():
            tensors = [*parameters, *self._parts.saved_buffers()]
            plain = [piece for tensor in tensors for piece in pieces(tensor)]
            layouts = [(it.dtype, it.shape, it.stride(), it.storage_offset()) for it in plain]
            storages = [piece.untyped_storage() for piece in plain]
        # What has no memory cannot have been written since it left.
        known = [self._link.absent_digests.get(storage._cdata) for storage in storages]
        storages = [it for it, digest in zip(storages, known, strict=True) if digest is None]
        try:
            contents = digests(storages, gpu=self._link.card)
        except torch.OutOfMemoryError:  # An engine has filled it, so the host does its own.
            contents = digests(storages)
        read = iter(contents)
        contents = [next(read) if digest is None else digest for digest in known]
        return versions(parameters), layouts, contents, self._parts.adapter_settings()
