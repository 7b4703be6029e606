"""A worker's side of the protocol, as proto/proto.h specifies it."""

from __future__ import annotations

import errno
import mmap
import os
import socket
import struct
from typing import NamedTuple

_MAGIC = 0x4452444C
_VERSION = 1
_HELLO, _WORKER, _DONE, _ERROR, _MEMORY, _FIELD, _TASK = 1, 18, 19, 30, 35, 36, 43

_HEADER = struct.Struct("=II")
_HELLO_BODY = struct.Struct("=IIII")
_WORKER_BODY = struct.Struct("=64s")
_DONE_HEAD = struct.Struct("=Ii")
_ERROR_HEAD = struct.Struct("=i")
_MEMORY_BODY = struct.Struct("=QII")
_FIELD_BODY = struct.Struct("=256s16sQQII32Q")
_TASK_HEAD = struct.Struct("=II")
_CREDENTIALS = struct.Struct("=iII")
_MESSAGE_BYTES = _HEADER.size + 8192
_TEXT_BYTES = 2047


class Field(NamedTuple):
    """A field as the stream delivers it."""

    name: str
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]


class Task(NamedTuple):
    indices: tuple[int, ...]
    keys: tuple[int, ...]
    offsets: tuple[int, ...]  # Of each field's first row in the memory.


def _text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="replace")


class Link:
    """A connection to a stream's feed. ConnectionError means that the stream is not there, or no longer."""

    def __init__(self, address: str, token: str) -> None:
        self.fields: list[Field] = []
        self.memory: mmap.mmap | None = None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._connect(address)
            self._send(_HELLO, _HELLO_BODY.pack(_MAGIC, _VERSION, _VERSION, os.getpid()))
            self._send(_WORKER, _WORKER_BODY.pack(token.encode()))
        except BaseException:
            self.close()
            raise

    def _connect(self, address: str) -> None:
        self._socket.settimeout(None)  # Whatever socket.setdefaulttimeout says.
        try:
            self._socket.connect("\0" + address[1:] if address.startswith("@") else address)
        except FileNotFoundError as error:
            raise ConnectionRefusedError(address) from error
        # Anybody can take the abstract name of a daemon that has died. systemd binds as root.
        peer = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(peer)[1] not in (0, os.geteuid()):
            raise ConnectionRefusedError(address)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        """The memory is unmapped once the last array over it has gone."""
        self._socket.close()
        self.memory = None

    def _send(self, kind: int, body: bytes) -> None:
        self._socket.send(_HEADER.pack(kind, len(body)) + body, socket.MSG_NOSIGNAL)

    def receive(self) -> Task | None:
        """Waits for one message, and gives None for those that come before the first task."""
        message, descriptors, _, _ = socket.recv_fds(self._socket, _MESSAGE_BYTES, 1)
        try:
            if not message:
                raise ConnectionResetError
            return self._parse(_HEADER.unpack_from(message)[0], message[_HEADER.size :], descriptors)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def _parse(self, kind: int, body: bytes, descriptors: list[int]) -> Task | None:
        if kind == _TASK:
            rows, fields = _TASK_HEAD.unpack_from(body)
            words = struct.unpack_from(f"={2 * rows + fields}Q", body, _TASK_HEAD.size)
            return Task(words[:rows], words[rows : 2 * rows], words[2 * rows :])
        if kind == _FIELD:
            name, dtype, _, _, item_bytes, ndim, *shape = _FIELD_BODY.unpack(body)
            self.fields.append(Field(_text(name), _text(dtype), item_bytes, tuple(shape[:ndim])))
        elif kind == _MEMORY:
            if not descriptors:
                raise OSError(errno.EMFILE, "no descriptor is left for the stream's memory; raise ulimit -n")
            # One call maps the pages many times faster than a fault on each would.
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            self.memory = mmap.mmap(descriptors[0], _MEMORY_BODY.unpack(body)[0], flags)
        elif kind == _ERROR:
            code = -_ERROR_HEAD.unpack_from(body)[0]
            raise OSError(
                errno.ECONNREFUSED if code == errno.ENOENT else code, _text(body[_ERROR_HEAD.size :])
            )
        return None

    def answer(self, rows: int, code: int = 0, text: str = "") -> None:
        """Says how many rows of the oldest task are whole and, by an errno, what is wrong with the next."""
        data = text.replace("\0", " ").encode(errors="backslashreplace")[:_TEXT_BYTES]
        self._send(_DONE, _DONE_HEAD.pack(rows, -code) + data + b"\0")
