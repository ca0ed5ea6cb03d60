import logging


def values(harness, topic="out"):
    return [record.value for record in harness.read(topic)]


def errors(harness):
    return [letter.error for letter in harness.dead_letters]


def warnings(caplog, about):
    return [line.getMessage() for line in caplog.records if line.levelno == logging.WARNING and about in line.message]


async def redeploy(harness, topology):
    """Starts another topology on what the last one stored."""
    harness._plan, _ = topology._compile({}, {})
    await harness.restart()
