"""Caffe2's protobuf messages, declared at run time, and the files that hold them."""

import io
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from opframe.errors import FormatError
from opframe.interop.building import read_bytes

LARGEST_TEXT = 2**26  # bytes; protobuf's text parser is written in Python

# Each message's fields as `name:type`, numbered from 1. A star marks a repeated one.
_MESSAGES = {
    "NetDef": "name:string op:OperatorDef* type:string num_workers:int32 device_option:DeviceOption arg:Argument* "
    "external_input:string* external_output:string* partition_info:Unread*",
    "OperatorDef": "input:string* output:string* name:string type:string arg:Argument* device_option:DeviceOption "
    "engine:string control_input:string* is_gradient_op:bool debug_info:string domain:string op_version:int64",
    "Argument": "name:string f:float i:int64 s:bytes floats:float* ints:int64* strings:bytes* n:NetDef nets:NetDef* "
    "t:Unread tensors:Unread* qtensors:Unread*",
    "DeviceOption": "device_type:int32 device_id:int32 random_seed:uint32 node_name:string numa_node_id:int32 "
    "extra_info:string*",
    "Unread": "",
    "UnparsedOps": "name:string op:bytes*",  # a NetDef whose ops can be parsed one at a time
}


def _message_classes() -> dict[str, Any]:
    kinds: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="caffe2.proto", package="caffe2", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, spelling in enumerate(fields.split(), 1):
            field_name, kind = spelling.rstrip("*").split(":")
            label = kinds.LABEL_REPEATED if spelling.endswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".caffe2.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()  # the default one may hold the real Caffe2's
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"caffe2.{name}")) for name in _MESSAGES}


_CLASSES = _message_classes()
NetDef, OperatorDef = _CLASSES["NetDef"], _CLASSES["OperatorDef"]


def _is_text(file: Path) -> bool:
    return file.suffix.lower() in (".pbtxt", ".prototxt")


def _from_bytes(message: Any, data: bytes, file: Path) -> Any:
    try:
        return message.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise FormatError(f"{file}: it is not a binary Caffe2 NetDef, or it is truncated") from None


def _from_text(file: Path) -> Any:
    try:
        text = io.StringIO(read_bytes(file, LARGEST_TEXT).decode("utf-8-sig"), newline=None).read()
        return text_format.Parse(text, NetDef())
    except UnicodeDecodeError as error:
        raise FormatError(f"{file}: it is not UTF-8 text, at byte {error.start}; a binary net ends in .pb") from None
    except RecursionError:
        raise FormatError(f"{file}: its messages nest too deeply") from None
    except (text_format.Error, ValueError) as error:
        raise FormatError(f"{file}: it is not a text Caffe2 NetDef, or it is truncated: {str(error)!r:.400}") from None


def _with_ops(net: Any, file: Path) -> Any:
    if not net.op:
        raise FormatError(f"{file}: it has no ops, so it is not a Caffe2 NetDef, or it is truncated")
    return net


def read_net_def(file: Path) -> Any:
    return _with_ops(_from_text(file) if _is_text(file) else _from_bytes(NetDef, read_bytes(file), file), file)


def read_ops(file: Path) -> Any:
    """Gives the ops one at a time. Parsed all together, an init net's values would take several times their size."""
    if _is_text(file):
        return read_net_def(file).op
    unparsed = _with_ops(_from_bytes(_CLASSES["UnparsedOps"], read_bytes(file), file), file)
    return (_from_bytes(OperatorDef, data, file) for data in unparsed.op)


def arguments_of(op: Any) -> dict[str, Any]:
    """Gives an op's arguments by name. Each is a number, a string, a sequence of them, or a message."""
    values: dict[str, Any] = {}
    for argument in op.arg:
        given = [value for field, value in argument.ListFields() if field.name != "name"] or [()]
        value = given[0].decode() if isinstance(given[0], bytes) else given[0]
        if len(given) > 1 or (argument.name in values and values[argument.name] != value):
            raise FormatError(f"the argument {argument.name!r} has more than one value")
        values[argument.name] = value
    return values
