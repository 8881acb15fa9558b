from benchmarks import soak


def test_a_short_soak():
    outcomes, kills, left, _ = soak.run(requests=5000, kill_every=0.2)
    assert outcomes.keys() == soak.GOOD and outcomes.total() == 5000
    assert kills and not left
