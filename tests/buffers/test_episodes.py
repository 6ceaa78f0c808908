"""What drawing an episode costs."""

import pytest

from tests.buffers.support import filled, step, traced_memory


@pytest.mark.parametrize("options", [{}, {"max_uses": 1}, {"max_staleness": 1}])
def test_an_add_and_a_draw_do_not_pass_over_the_buffer(options):
    """Any pass of NumPy's would show as a temporary array."""
    buffer = filled(100_000, episode=2, **options)
    buffer.sample_episodes(1)
    with traced_memory() as peak:
        for t in range(20):
            buffer.add(*step(t, terminated=t % 2 == 1))
            assert len(buffer.sample_episodes(2)[1]) == 2
    assert peak[0] < 100_000
