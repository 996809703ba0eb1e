"""An operation that was posted, and what has come of it."""

from typing import TYPE_CHECKING

from srdlab.libfabric.terms import Completion, Flag
from srdlab.util.errors import UsageError

if TYPE_CHECKING:
    from srdlab.lab.endpoint import Endpoint


class Operation:
    """A send, receive, RMA or atomic that an endpoint has posted."""

    def __init__(self, endpoint: "Endpoint", number: int, description: str, repeats: bool) -> None:
        self.endpoint, self.number, self._description, self._repeats = endpoint, number, description, repeats
        self.completions: list[Completion] = []  # one at most, unless it is a multi-receive

    def __repr__(self) -> str:
        return f"<{self._description} on node {self.endpoint.node}>"

    @property
    def has_ended(self) -> bool:
        """As far as is known, without asking the worker."""
        return any(
            not self._repeats or Flag.MULTI_RECV in each.flags or each.error == "ECANCELED" for each in self.completions
        )

    @property
    def done(self) -> bool:
        """Whether it has completed, or failed. It does not wait."""
        if not self.has_ended:
            self.endpoint.collect()
        return self.has_ended

    @property
    def completion(self) -> Completion:
        """Its last completion or error entry, once it is done."""
        if not self.done:
            raise UsageError(f"{self} has not completed; wait for it first")
        return self.completions[-1]

    @property
    def error(self) -> str | None:
        """The name of its error, such as "ETRUNC", or None if it has succeeded."""
        return self.completion.error

    def cancel(self) -> None:
        """Calls `fi_cancel`."""
        self.endpoint.cancel(self)
