"""Protobuf classes, built from descriptors so that the tests need no protoc."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, timestamp_pb2

_MONEY = """
name: "shop/money.proto" package: "shop" syntax: "proto3"
message_type { name: "Money" field { name: "cents" number: 1 type: TYPE_INT64 } }
"""
_ORDERS = """
name: "shop/orders.proto" package: "shop" syntax: "proto3"
dependency: "shop/money.proto" dependency: "google/protobuf/timestamp.proto"
message_type {
  name: "Order"
  field { name: "order_id" number: 1 type: TYPE_STRING }
  field { name: "total" number: 2 type: TYPE_MESSAGE type_name: ".shop.Money" }
  field { name: "at" number: 3 type: TYPE_MESSAGE type_name: ".google.protobuf.Timestamp" }
  %s
}
message_type {
  name: "Refund"
  field { name: "order_id" number: 1 type: TYPE_STRING }
  nested_type { name: "Reason" }
  nested_type { name: "Line" field { name: "sku" number: 1 type: TYPE_STRING } }
}
"""


def _classes(extra_field, *names):
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    for text in (_MONEY, _ORDERS % extra_field):
        pool.AddSerializedFile(text_format.Parse(text, descriptor_pb2.FileDescriptorProto()).SerializeToString())
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(f"shop.{name}")) for name in names]


Order, Refund, Line = _classes("", "Order", "Refund", "Refund.Line")
(NewerOrder,) = _classes('field { name: "note" number: 4 type: TYPE_STRING }', "Order")
