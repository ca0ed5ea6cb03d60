"""Fetches from the disk the checkpoints of the records that come by again, for many records at a time."""

from asyncstreams._calls.checkpoint_rows import TaskCheckpoints
from asyncstreams._formats.checkpoints import key_range, offset_of
from asyncstreams._formats.rows import CHECKPOINT
from asyncstreams._state.keyed import COLD
from asyncstreams._state.local import LocalState

RECORDS_A_READ = 64


async def keep_reading(checkpoints: TaskCheckpoints, state: LocalState) -> None:
    await _survey(checkpoints, state)
    while await checkpoints.must_read.wait():
        wanted = checkpoints.begin_read(RECORDS_A_READ)
        rows = await state.read_all_cold(checkpoints.store, [record.key for record in wanted])
        checkpoints.end_read(wanted, rows)


async def _survey(checkpoints: TaskCheckpoints, state: LocalState) -> None:
    found = await state.offload(state.disk.dues, CHECKPOINT, (0, b""), 1)
    prefix = COLD + checkpoints.store.prefix
    last_offsets: dict[str, int] = {}
    for topic in checkpoints.sources if found else ():
        if key := await state.offload(state.disk.last_key, *key_range(topic), prefix):
            last_offsets[topic] = offset_of(key)
    checkpoints.surveyed(bool(found), last_offsets)
