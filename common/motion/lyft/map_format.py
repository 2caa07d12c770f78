"""The few protobuf messages of Lyft's semantic map that rasters need. Others are skipped."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

CROSSWALK = 16
# The fields whose presence makes a control a face of a traffic light.
FACE_KINDS = {
    "green": (13, 31, 33, 40, 43),
    "yellow": (12, 36, 37, 39, 42),
    "red": (11, 30, 32, 38, 41),
}
_KINDS = (CROSSWALK, *(number for numbers in FACE_KINDS.values() for number in numbers))
_PACKAGE = "tpu_notebooks.lyft"

# Each field is its number, name and type. A star marks a repeated one.
_MESSAGES = {
    "Fragment": [(2, "elements", "Entry*")],
    "Entry": [(1, "id", "Id"), (2, "element", "Element")],
    "Id": [(1, "id", "bytes")],
    "Element": [(3, "lane", "Lane"), (4, "control", "Control")],
    "Lane": [
        (2, "frame", "Frame"),
        (3, "left", "Line"),
        (4, "right", "Line"),
        (8, "controls", "Id*"),
    ],
    "Line": [(1, "x", "sint32*"), (2, "y", "sint32*"), (3, "z", "sint32*")],
    "Control": [
        (2, "frame", "Frame"),
        *((number, axis, "sint32*") for number, axis in enumerate("xyz", 3)),
        *((number, f"kind_{number}", "bytes") for number in _KINDS),
    ],
    "Frame": [(1, "origin", "Location")],
    "Location": [(1, "latitude", "sfixed32"), (2, "longitude", "sfixed32")],
}


def _fragment_class() -> Any:
    # proto2 reads proto3's bytes, and can tell an empty field from an absent one.
    file = descriptor_pb2.FileDescriptorProto(name="map.proto", package=_PACKAGE, syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in fields:
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            if (base := kind.rstrip("*")) in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{_PACKAGE}.{base}"
            else:
                field.type = getattr(field, f"TYPE_{base.upper()}")
                if kind.endswith("*"):
                    field.options.packed = True
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.Fragment"))


Fragment = _fragment_class()
