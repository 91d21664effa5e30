"""What a rank is calling, in a form that ranks can compare and people can read."""

import functools
import hashlib
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from fabricore._utils.text import name_ranks, shorten

FINGERPRINT_SIZE = 16  # Bytes. Enough that two different calls never match by chance.

# The advice that ends a `DesyncError`.
SAME_ORDER = "Every rank must make the same calls in the same order. Is one inside `if fabric.is_global_zero`?"
SAME_ARGUMENTS = "Every rank must pass the same op, root, name and keys, and tensors of the same dtype and shape."
UNEVEN_GATHER = (
    f"{SAME_ARGUMENTS} For shapes that differ, use `gather_all_tensors`. A loader's last steps may be uneven: gather "
    "their rows with `gather_for_metrics`, or pass drop_last=True to the loader."
)
UNEVEN_DATA = (
    "The likely cause is uneven data: some ranks ran more forward or backward passes of the model than others. "
    "Give every rank the same number of batches, or iterate over `fabric.lockstep(loader)`."
)


def fingerprint_of(text: str) -> bytes:
    """A hash that is the same in every process, unlike Python's own."""
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=FINGERPRINT_SIZE).digest()


@functools.lru_cache(maxsize=1024)
def _call_fingerprint(op: str, arguments: str) -> bytes:
    return fingerprint_of(f"{op}({arguments})")


class Call:
    """The description of one collective call. Ranks are in the same call if its `op` and `arguments` are equal.

    Args:
        op: What the user would call it, such as `"all_reduce"` or `"save"`.
        arguments: Everything that must be the same on all ranks, as text.
        argument_hint: The advice for ranks that are all in this op, with different arguments.
        order_hint: The advice for when some ranks are in another op, or have finished.
    """

    __slots__ = ("argument_hint", "arguments", "fingerprint", "op", "order_hint")

    def __init__(
        self, op: str, arguments: str = "", argument_hint: str = SAME_ARGUMENTS, order_hint: str = SAME_ORDER
    ) -> None:
        self.op = op
        self.arguments = arguments
        self.fingerprint = _call_fingerprint(op, arguments)
        self.argument_hint = argument_hint
        self.order_hint = order_hint

    def __str__(self) -> str:
        return f"{self.op}({self.arguments})"


class CallReport(NamedTuple):
    """One rank's row in the table of a `DesyncError`."""

    call: Call
    site: str
    host: str = ""


def explain_mismatch(where: str, reports: Mapping[int, CallReport]) -> str:
    """The text of a `DesyncError`: a table of which rank called what, and advice. `reports` is keyed by global rank."""
    several_hosts = len({report.host for report in reports.values()}) > 1
    texts = _around_difference({str(report.call) for report in reports.values()})
    ranks_by_row: dict[tuple[str, str], list[int]] = {}
    for rank, report in sorted(reports.items()):
        site = f"{report.site} on {report.host}" if several_hosts else report.site
        ranks_by_row.setdefault((texts[str(report.call)], site), []).append(rank)
    rows = [(name_ranks(ranks), text, site) for (text, site), ranks in ranks_by_row.items()]
    who_width, text_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    table = [f"  {who:<{who_width}}  {text:<{text_width}}  {site}" for who, text, site in rows]

    calls = [report.call for report in reports.values()]
    if len({call.op for call in calls}) == 1:
        hints = [call.argument_hint for call in calls]
    else:
        hints = [call.order_hint for call in calls]
    return "\n".join([f"the ranks disagree {where}.", *table, *dict.fromkeys(hints)])


def _around_difference(texts: set[str]) -> dict[str, str]:
    """Cut long descriptions, such as those of large dicts, down to the part where they begin to differ."""
    common = sum(1 for _ in itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False)))
    if common <= 200:
        return {text: shorten(text, 600) for text in texts}
    return {text: f"{text[:60]} ... {shorten(text[common - 100 :], 500)}" for text in texts}
