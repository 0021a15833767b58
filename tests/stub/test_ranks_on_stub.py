import rank_checks_on_stub
from ranks import CHECKS, launch


def test_two_ranks(tmp_path):
    codes, results = launch(rank_checks_on_stub, 2, tmp_path)
    assert results == [dict.fromkeys(CHECKS["rank_checks_on_stub"])] * 2 and codes == [0, 0]
