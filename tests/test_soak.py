from benchmarks.soak import soak
from tests.checks import extra


@extra
def test_random_kills_give_no_wrong_value_and_leak_nothing(context):
    result = soak(kills=30, seed=1, context=context)
    assert result.flagged == result.kills == 30
    assert result.descriptors[0] == result.descriptors[1]
    assert result.memory[1] - result.memory[0] < 5e6
