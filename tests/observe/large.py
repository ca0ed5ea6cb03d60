"""An app of some dozens of steps with long names, and a join with one short way in and one long."""

from asyncstreams import Retry, Topology

BLAMED = "ask_the_fraud_service_for_a_second_opinion"


async def ask(value):
    if value < 0:
        raise ConnectionError("the fraud service does not answer")
    return value


def large(group="shop", orders="orders", customers="customers", **settings):
    topology = Topology(group, commit_interval=0.1, **settings)
    table = topology.table(customers, value=int)
    stream = topology.source(orders, value=int)
    for number in range(12):
        stream = stream.map(int, name=f"normalise_the_shipping_address_{number}")
    joined = stream.left_join(table, name="with_customer").map(lambda pair: pair[0], name="unpack")
    ways = joined.branch(*(lambda value, n=n: value % 6 == n for n in range(5)))
    ends = []
    for way, region in zip(ways, ("north", "south", "east", "west", "islands", "abroad"), strict=True):
        for verb in ("price", "apply_discounts", "add_tax"):
            way = way.map(int, name=f"{verb}_for_{region}")
        ends.append(way.map(ask, name=BLAMED, retry=Retry(None, delay=1)) if region == "abroad" else way)
    ends[0].merge(*ends[1:]).sink(f"{group}-priced")
    return topology
