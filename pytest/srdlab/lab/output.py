"""The output of a command that a test has left running."""

import contextlib
import os
import tempfile
import threading

ECHO_SECONDS = 0.05
STDOUT = 1


class Output:
    """A file that the command appends to. What arrives is also copied to our own output, for pytest to show."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._closing = threading.Event()
        self._echo = threading.Thread(target=self._follow, daemon=True)
        self._echo.start()

    def read(self, start: int = 0) -> bytes:
        return os.pread(self.file.fileno(), os.fstat(self.file.fileno()).st_size - start, start)

    def _follow(self) -> None:
        copied, is_last = 0, False
        with contextlib.suppress(OSError):
            while not is_last:
                is_last = self._closing.wait(ECHO_SECONDS)
                while new := self.read(copied):
                    copied += os.write(STDOUT, new)

    def close(self) -> None:
        self._closing.set()
        self._echo.join()
        self.file.close()
