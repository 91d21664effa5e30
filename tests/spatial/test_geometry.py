"""The range arithmetic, against lists of positions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabricore.spatial.geometry import Window, bounds_of, divide, locate, with_padding

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
spans = st.builds(lambda start, length: range(start, start + length), st.integers(-12, 20), st.integers(0, 12))
windows = st.builds(Window, st.integers(1, 5), st.integers(1, 4), st.integers(0, 6), st.integers(1, 3))


@seeded
@given(st.integers(0, 30), st.integers(1, 6))
def test_divide(length, parts):
    assert [list(strip) for strip in divide(length, parts)] == [list(a) for a in np.array_split(range(length), parts)]


@seeded
@given(windows, spans)
def test_windows(window, span):
    def covered(output):
        taps = [output * window.stride - window.padding + tap * window.dilation for tap in range(window.kernel)]
        return set(range(taps[0], taps[-1] + 1))

    read = {position for output in span for position in covered(output)}
    assert window.reads(span) == (range(min(read), max(read) + 1) if read else range(0))
    assert list(window.readers(span)) == [output for output in range(-50, 50) if covered(output) & set(span)]


@seeded
@given(st.lists(spans, max_size=3), st.lists(st.integers(0, 5), min_size=1, max_size=4))
def test_locate(wanted, lengths):
    bounds, found = bounds_of(lengths), []
    for run in locate(wanted, bounds):
        assert run.target == len(found)
        found += [None] * run.length if run.owner is None else bounds[run.owner][run.source :][: run.length]
    assert found == [position if 0 <= position < sum(lengths) else None for span in wanted for position in span]


@pytest.mark.parametrize(("mode", "numpy_mode"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")])
@seeded
@given(span=spans, length=st.integers(1, 9))
def test_padding_modes(mode, numpy_mode, span, length):
    extended = np.pad(np.arange(length), 40, numpy_mode)
    assert [p for part in with_padding(span, length, mode) for p in part] == [extended[40 + p] for p in span]
