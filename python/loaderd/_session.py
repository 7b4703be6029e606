"""An open stream, and the way from its slots to a framework's arrays."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from . import _gpu, _native
from ._botocore import helper_command
from ._framework import Shard
from ._placement import Placement
from ._progress import Progress
from ._source import Source, describe_subset
from ._spec import gpu_decoders, to_json
from ._transform import Field, Transforms, doubts, plan_field

# Python handles signals between waits.
_WAIT_MS = 20

_Reply = TypeVar("_Reply")


def warn(message: str) -> None:
    """Warns at the user's line, however deep in the package this is called."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def _warn_reworded(reword: Callable[[str], str | None], warning: str) -> None:
    if text := reword(warning):
        warn(text)


def current_directory() -> str:
    """One that was deleted must not stop absolute paths, and no relative path may be found in its place."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/(deleted working directory)"


class Locks:
    """A lock for each process. One that another thread held during a fork would never open in the child."""

    def __init__(self) -> None:
        self._by_pid: dict[int, threading.RLock] = {}

    def own(self) -> threading.RLock:
        return self._by_pid.setdefault(os.getpid(), threading.RLock())

    def __reduce__(self) -> tuple[type[Locks], tuple[()]]:
        return Locks, ()


class Session:
    """Takes over `source`, and closes it even if the stream does not open."""

    def __init__(
        self,
        source: Source,
        spec: dict[str, Any],
        directory: str,
        placement: Placement,
        transforms: Transforms,
    ) -> None:
        self._source = source
        self._directory = directory
        self._placement, self._framework = placement, placement.framework
        self._single = placement.single
        self._pid = os.getpid()
        self._closed = False
        self._shards: list[Shard] = []
        self._ring: int | None = None  # That the views lie in.
        # By slot, shard and array. Where some fields vary, only the fixed ones are reused.
        self._views: dict[int, list[list[Any]]] = {}
        self._varying_views: dict[int, list[list[Any]]] = {}
        self._lent: tuple[_native.Lease, list[int]] | None = None
        self.uploads = False  # The ring is on the host, and the shards copy from it to their devices.
        self._ahead: tuple[int, list[Any]] | None = None  # A batch's serial number, and its shards' uploads.
        self._spec = {**spec, "devices": placement.devices}
        if placement.ranks and placement.ranks[1] > 1:  # A global array has one width.
            self._spec["global_longest"] = True
        if isinstance(select := spec.get("select"), list | tuple):  # A tuple's fields are numbered.
            self._spec["select"] = [str(name) if type(name) is int else name for name in select]
        try:
            if reason := placement.why_consumer_copies():
                self._become_copier(reason)
            source.complete(self._spec)
            if "subset" in spec:
                self._spec["subset"] = describe_subset(source, spec["subset"])
            state = self._spec.pop("state") if source.marks and spec.get("state") is not None else None
            self._start(transforms)
            if state is not None:
                self.seek(*self.locate(state))
            for name, dtype, shape, _ in self.info["fields"]:
                converted = bool(spec["fields"].get(name, {}).get("dtype"))
                for doubt in doubts(name, dtype, shape, transforms.get(name, {}), converted):
                    warn(doubt)
        except BaseException:
            self.close()
            raise

    def plan(self, **changes: Any) -> Any:
        """What the daemon would deliver with these keys changed. It raises what opening would."""
        return json.loads(self._request(_native.plan, self._spec | changes))

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = json.loads(self.stream.state())
        state["fingerprint"] |= self._source.marks
        return state

    def locate(self, state: Any) -> tuple[int, int]:
        """A saved state's epoch and position. Only the daemon can say whether it is good, or why not."""
        saved = state.get("fingerprint") if isinstance(state, Mapping) else None
        saved = saved if isinstance(saved, Mapping) else {}
        plan = self.plan(state=state, **self._source.as_saved(self._spec, saved))
        then, now = saved.get("dataset"), self._source.marks.get("dataset")
        if then and now and then != now:
            warn(
                f"the state was saved on a dataset whose _fingerprint was {then}, and this one's is {now}; "
                "if it was shuffled or filtered differently, the rest of the epoch repeats some samples and "
                "misses others, so prepare it as before"
            )
        return plan["epoch"], plan["position"]

    def _request(self, call: Callable[..., _Reply], spec: dict[str, Any], *more: Any) -> _Reply:
        if helper := helper_command():
            _native.set_credential_helper(helper)
        progress = Progress()
        try:
            return call(
                to_json(spec), os.fsencode(self._directory), tuple(self._source.arrays), progress, *more
            )
        except OSError as error:
            if error.errno == errno.ESTALE and spec.get("state") is not None:
                raise ValueError(error.strerror) from None
            raise
        finally:
            progress.clear()

    def _become_copier(self, reason: str) -> None:
        names = self._placement.names
        if self._framework.upload_to(names):
            self.uploads = True
            self._spec["devices"] = self._placement.on_host
            self._spec["consumer_copies"] = f"{', '.join(dict.fromkeys(names))}, because {reason}"

    def _open(self) -> _native.Stream:
        """Only the daemon can tell whether a GPU admits it, since that depends on its being under MPS."""
        try:
            return self._open_decoding()
        except OSError as error:
            refused = error.errno == errno.EBUSY and "EXCLUSIVE_PROCESS" in str(error)
            if not refused or self._placement.copier or not self._framework.can_upload:
                raise
        self._become_copier("a GPU in compute mode EXCLUSIVE_PROCESS does not admit the daemon")
        return self._open_decoding()

    def _open_decoding(self) -> _native.Stream:
        """With the GPU's decoder if a field asks for it. Only "gpu" cannot do without."""
        wanted = {} if "cpu" in self._placement.devices else gpu_decoders(self._spec)
        try:
            if wanted and self.uploads:
                raise _gpu.Missing("that needs the daemon as the copier; use an NVIDIA GPU that admits it")
            if wanted:
                return self._request(_native.open, self._spec, _gpu.decoder())
        except (_gpu.Missing, OSError) as error:
            if isinstance(error, OSError) and error.errno != errno.ENOEXEC:
                raise
            cause = error.strerror if isinstance(error, OSError) else error
            if name := next((name for name in wanted if wanted[name] == "gpu"), None):
                raise RuntimeError(
                    f'field {name!r}: decoder is "gpu", but {cause}; or give "auto" or "cpu"'
                ) from None
            if not self.uploads:
                warn(f'field {next(iter(wanted))!r}: decoder is "auto", but only the CPU decodes: {cause}')
        return self._request(_native.open, self._spec)

    def _start(self, transforms: Transforms) -> None:
        if self._framework.narrowed("int64") != "int64":
            self._ask_for_narrow_types()
        self.stream = self._open()
        self.info = self.stream.describe()
        fields = [plan_field(*field, transforms.get(field[0], {})) for field in self.info["fields"]]
        for field in fields:
            self._check_types(field)
            self._framework.check_form(field)
        self.names = tuple(field.name for field in fields)
        # By their numbers in the batch. Byte strings never pass through the framework.
        self._strings = {n: field.form for n, field in enumerate(fields) if field.form in ("bytes", "text")}
        self._arrays = {number: field for number, field in enumerate(fields) if number not in self._strings}
        self._varies = any(field.form != "fixed" for field in fields)
        # No bound method, since the collector cannot see a cycle through the stream.
        self.stream.on_warning(functools.partial(_warn_reworded, self._source.reword))
        self._source.attach(self.stream)

    def _ask_for_narrow_types(self) -> None:
        """The daemon refuses a value that does not fit, where JAX would change it."""
        options = self._spec["fields"] = dict(self._spec["fields"])
        for field in self.plan()["fields"]:
            given, narrow = options.get(field["name"], {}), self._framework.narrowed(field["dtype"])
            if narrow != field["dtype"] and not given.get("dtype"):
                options[field["name"]] = {**given, "dtype": narrow}

    def _check_types(self, field: Field) -> None:
        for dtype, option in ((field.dtype, "dtype"), (field.cast, "cast")):
            if not self._framework.has_dtype(dtype):
                raise TypeError(
                    f"field {field.name!r}: {self._framework.name} has no {dtype}; choose another with "
                    f'fields={{{field.name!r}: {{"{option}": ...}}}}'
                )
            if (narrow := self._framework.narrowed(dtype)) != dtype:
                raise TypeError(
                    f"field {field.name!r}: JAX would narrow {dtype}; set jax_enable_x64, or give {narrow} "
                    f"as its {option}"
                )

    def take(self) -> _native.Lease | None:
        """The next batch, or None at the end of an epoch."""
        self._framework.before_batch()
        try:
            lease = self.stream.acquire(0)
            if lease is None:
                self._framework.free_slot()
            while lease is None:
                timeout_ms = 0 if self._source.work() else _WAIT_MS
                try:
                    lease = self.stream.acquire(timeout_ms)
                except RuntimeError:
                    # Every slot is held still, if the one that was freed belonged to an earlier ring.
                    if not self._framework.free_slot():
                        raise
        except (OSError, ValueError) as error:
            self._raise(error)
        return lease or None

    def seek(self, epoch: int, position: int) -> None:
        try:
            self.stream.seek(epoch, position)
        except (OSError, ValueError) as error:
            self._raise(error)

    def set_epoch(self, epoch: int) -> None:
        try:
            self._source.set_epoch(epoch, self.stream)
        except (OSError, ValueError) as error:
            self._raise(error)

    def _raise(self, error: Exception) -> NoReturn:
        explained = self._source.explain(error)
        raise explained from explained.__cause__

    def copy(self, lease: _native.Lease) -> list[Any]:
        """The batch's fields as the user's own arrays. Follow it with `give_back`."""
        views = self._uploaded(lease) if self.uploads else self._views.get(lease.key) or self._map(lease)
        if self._single and not self._strings:
            return self._shards[0].copy(views[0])
        parts = [shard.copy(part) for shard, part in zip(self._shards, views, strict=True)]
        return self._combine(lease, parts)

    def _upload(self, lease: _native.Lease) -> list[Any]:
        views = self._views.get(lease.key) or self._map(lease)
        if self._closed:  # On another thread, perhaps before the shards were there to be closed.
            raise ValueError("the stream is closed; open a new one")
        return [shard.upload(lease, part) for shard, part in zip(self._shards, views, strict=True)]

    def _upload_ahead(self) -> None:
        """The next batch is not acquired, so the position stays. A failure comes again in its turn."""
        with contextlib.suppress(Exception):
            lease = self.stream.upcoming()
            if lease and not (self._ahead and self._ahead[0] == lease.serial):
                self._ahead = None  # Its memory first.
                self._ahead = lease.serial, self._upload(lease)

    def _uploaded(self, lease: _native.Lease) -> Sequence[Sequence[Any]]:
        """Each shard's arrays on its device. They are given out only after their copies have ended, and the
        slot is held until then. So a slot that goes back sooner, as after Ctrl-C or a seek, can spoil only
        arrays that nobody gets."""
        ahead, self._ahead = self._ahead, None
        uploads = ahead[1] if ahead and ahead[0] == lease.serial else self._upload(lease)
        self._upload_ahead()  # Keeps the link busy during the wait.
        arrays = [shard.uploaded(upload) for shard, upload in zip(self._shards, uploads, strict=True)]
        if not self._ahead:
            self._upload_ahead()
        return arrays

    def give_back(self, lease: _native.Lease) -> None:
        """Frees the slot once the copies have run. A second call does no harm."""
        self._framework.give_back(lease, self._shards)

    def lend(self, lease: _native.Lease) -> list[Any]:
        """The batch's fields in the ring, until `recall`."""
        views = self._views.get(lease.key) or self._map(lease)
        cu_streams = [shard.cu_stream() for shard in self._shards]
        lease.lend(cu_streams)
        self._lent = lease, cu_streams
        if self._single and not self._strings:
            return self._shards[0].lend(views[0])
        return self._combine(
            lease, [shard.lend(part) for shard, part in zip(self._shards, views, strict=True)]
        )

    def recall(self) -> None:
        """Releases the lent batch behind the stream that took it and behind the current one."""
        if self._lent is None:
            return
        lease, earlier = self._lent
        current = [shard.cu_stream() for shard in self._shards]
        if any(current):
            self._framework.before_batch()
        if current != earlier:
            for shard, then, now in zip(self._shards, earlier, current, strict=True):
                if then != now:
                    shard.follow(then)
        lease.release(current)
        self._lent = None

    def _combine(self, lease: _native.Lease, shards: list[list[Any]]) -> list[Any]:
        """The batch's fields, from each shard's arrays and byte strings."""
        for number, form in self._strings.items():
            for index, fields in enumerate(shards):
                rows = lease.strings(index, number)
                fields.insert(number, [row.decode() for row in rows] if form == "text" else list(rows))
        if self._single:
            return shards[0]
        return [self._framework.combine(parts) for parts in zip(*shards, strict=True)]

    def _map(self, lease: _native.Lease) -> list[list[Any]]:
        """Each shard's views of a batch. Those of a full batch are kept for the slot's next turn."""
        # A stream has another ring once it has reconnected, or met a batch that needed larger slots.
        if self._ring != lease.ring:
            self._ring, self._views, self._varying_views = lease.ring, {}, {}
        kept = self._varying_views.get(lease.key)
        if not self._shards:
            fields = list(self._arrays.values())
            self._shards = [self._framework.shard(i, gpu, fields) for i, gpu in enumerate(lease.devices())]
        views: list[list[Any]] = [[] for _ in self._shards]
        for index, shard in enumerate(self._shards):
            for place, (number, field) in enumerate(self._arrays.items()):
                if kept and field.form == "fixed":
                    views[index].append(kept[index][place])
                    continue
                address, shape = lease.array(index, number)
                if field.axes:  # It may have gained a channel.
                    shape = (shape[0], *field.shape)
                views[index].append(shard.view(lease, address, shape, field))
        if lease.key:
            (self._varying_views if self._varies else self._views)[lease.key] = views
        return views

    def close(self) -> None:
        """Safe on any thread, more than once, and in a forked child, where it leaves everything alone."""
        if os.getpid() != self._pid:
            return
        self._closed = True
        try:
            while self._framework.free_slot():
                pass
        finally:
            # The stream goes first, so that the daemon never refills a slot that is still lent, and so that
            # idle workers wake.
            if hasattr(self, "stream"):
                self.stream.close()
            self._lent, self._ahead, self._views, self._varying_views = None, None, {}, {}
            self._source.close()
            for shard in self._shards:
                shard.close()
