from autotune.tuning.device_room import too_tight


def test_a_searched_size_leaves_a_tenth_of_the_device_free():
    assert too_tight(91, 100).state == "out-of-memory"
    assert not (too_tight(90, 100) or too_tight(None, 100) or too_tight(91, None))
