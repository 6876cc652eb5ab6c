import pytest

from tests.support.rig import Rig, chaotic


@pytest.fixture(
    params=[{}, {"look_ahead": True}, {"look_ahead": True, "inline": True}],
    ids=["in turn", "looking ahead", "inline"],
)
def rig(request, caplog):
    rigs = []

    def make(logits=chaotic, **limits):
        rigs.append(Rig(logits, **request.param | limits))
        return rigs[-1]

    yield make
    for made in rigs:
        made.engine.close()
    assert "AssertionError" not in "".join(str(r.exc_info) for r in caplog.get_records("call"))
