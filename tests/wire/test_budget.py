from stagemesh.budget import BUDGET, Hold


def test_an_empty_hold_does_not_keep_its_owner_in_memory():
    """A connection's is never closed."""
    hold = Hold(print)
    for _ in range(2):
        hold.resize(100)
        assert hold in BUDGET.holds
        hold.resize(0)
        assert hold not in BUDGET.holds
