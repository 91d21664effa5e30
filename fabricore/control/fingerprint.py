"""What a rank is calling, in a form that ranks can compare and people can read."""

import functools
import hashlib
import itertools
from collections.abc import Mapping
from typing import NamedTuple

from fabricore._utils.text import name_ranks, shorten

FINGERPRINT_SIZE = 16

SAME_ORDER = "Every rank must make the same calls in the same order. Is one inside `if fabric.is_global_zero`?"
SAME_ARGUMENTS = "Every rank must pass the same op, root, name and keys, and tensors of the same dtype and shape."


class Call(NamedTuple):
    """Ranks agree when their digests, made from `op` and `arguments`, are equal."""

    op: str
    arguments: str
    digest: bytes
    # What to tell the user when the ranks make this call with different arguments, and when some make another call.
    argument_hint: str = SAME_ARGUMENTS
    order_hint: str = SAME_ORDER

    def __str__(self) -> str:
        return f"{self.op}({self.arguments})"


class Report(NamedTuple):
    """One rank's side of a disagreement."""

    call: Call
    site: str
    host: str = ""


def fingerprint_of(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=FINGERPRINT_SIZE).digest()


@functools.lru_cache(maxsize=1024)
def describe(op: str, arguments: str = "", argument_hint: str = SAME_ARGUMENTS, order_hint: str = SAME_ORDER) -> Call:
    return Call(op, arguments, fingerprint_of(f"{op}({arguments})"), argument_hint, order_hint)


def explain_disagreement(where: str, reports: Mapping[int, Report]) -> str:
    """A table of who called what. `reports` is keyed by global rank."""
    several_hosts = len({report.host for report in reports.values()}) > 1
    texts = _around_difference({str(report.call) for report in reports.values()})
    groups: dict[tuple[str, str], list[int]] = {}
    for rank, report in sorted(reports.items()):
        site = f"{report.site} on {report.host}" if several_hosts else report.site
        groups.setdefault((texts[str(report.call)], site), []).append(rank)
    rows = [(name_ranks(ranks), text, site) for (text, site), ranks in groups.items()]
    who_width, text_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    table = [f"  {who:<{who_width}}  {text:<{text_width}}  {site}" for who, text, site in rows]

    calls = [report.call for report in reports.values()]
    if len({call.op for call in calls}) == 1:
        hints = [call.argument_hint for call in calls]
    else:
        hints = [call.order_hint for call in calls]
    return "\n".join([f"the ranks disagree {where}.", *table, *dict.fromkeys(hints)])


def _around_difference(texts: set[str]) -> dict[str, str]:
    """Cut long descriptions down to the part where they begin to differ."""
    common = sum(1 for _ in itertools.takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False)))
    if common <= 200:
        return {text: shorten(text, 600) for text in texts}
    return {text: f"{text[:60]} ... {shorten(text[common - 100 :], 500)}" for text in texts}
