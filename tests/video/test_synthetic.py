import os

import pytest

from raydecode.video import synthetic


@pytest.mark.skipif(not hasattr(os, "sched_getscheduler"), reason="needs Linux")
def test_making_an_av1_video_leaves_the_callers_priority_alone():
    assert synthetic.encoded("libsvtav1", 3, (96, 160))
    assert os.sched_getscheduler(0) != os.SCHED_FIFO
