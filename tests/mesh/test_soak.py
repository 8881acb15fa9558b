import uvloop
from benchmarks.soak import nuisances
from benchmarks.soak.requests import DOORS
from benchmarks.soak.run import HARMLESS, soak


def test_a_short_soak():
    quick = (nuisances.gzip_of_empty_arrays, nuisances.cancelled_upload, nuisances.cancels)
    result = uvloop.run(soak(4000, 1, harm_every=0.4, freeze_seconds=[1], rest=3, nuisances=quick))
    assert set().union(*result.upgrade.values()) <= HARMLESS, result.upgrade
    assert {"whole", "cancelled", "unavailable"} <= set().union(*result.faults.values())
    assert set().union(*result.faults.values()) <= HARMLESS | {"unavailable"}, result.faults
    assert sum(result.faults[door].total() for door in DOORS) == 4000
    assert result.upgrade["live turn"] and result.faults["live turn"]
    assert result.kills and result.freezes and not +result.left
