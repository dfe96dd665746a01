"""The objects of the first imports skip the young generations of the garbage collector."""

import pytest

from tests.support.oracle import python


@pytest.mark.parametrize("freezes", [False, True])
def test_what_the_caller_froze_stays_frozen_and_nothing_else_is(freezes):
    code = f"""
import gc, weakref
class Cycle:
    pass
if {freezes}:
    gc.freeze()
before, garbage = gc.get_freeze_count(), Cycle()
garbage.self, reference = garbage, weakref.ref(garbage)
import loader
loader.inspect
del garbage
gc.collect()
print(reference() is None, before // 2 <= gc.get_freeze_count() <= before)
"""
    assert python(code) == "True True"
