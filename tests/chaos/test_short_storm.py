import pytest

from tests.chaos.storm import BROKER_FAULTS, BROKER_SETTINGS, WORKER_FAULTS, Options, Storm
from tests.support.kafka import OUTLASTS_A_FREEZE


@pytest.mark.timeout(300)
def test_output_is_exact_through_every_kind_of_fault(own_kafka, tmp_path):
    options = Options(
        faults=9, records=9000, nodes=1, workers=2, partitions=2, session_timeout=2, long_wait=1, time_limit=240
    )
    storm = Storm(options, own_kafka(settings=BROKER_SETTINGS | OUTLASTS_A_FREEZE), tmp_path, print)
    storm.run()
    assert set(storm.dealt) == {*WORKER_FAULTS, *BROKER_FAULTS}
