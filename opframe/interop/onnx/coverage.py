"""Finds the ops of a model that cannot be read."""

import onnx

from opframe.interop import building
from opframe.interop.onnx import converters  # noqa: F401 (importing them fills CONVERTERS)
from opframe.interop.onnx.conversion import CONVERTERS, VENDOR_OPS
from opframe.interop.onnx.functions import STANDARD, LocalFunctions, all_nodes, has_standard_function, opset_of

OLDEST_OPSET, NEWEST_OPSET = 9, 29


def unsupported_ops(model: onnx.ModelProto) -> dict[tuple[str, str], str]:
    """Maps the domain and type of each unsupported op to its description in an error."""
    functions, outer, missing = LocalFunctions(model), opset_of(model.opset_import), {}
    graphs = [(model.graph.node, outer), *((one.node, opset_of(one.opset_import, outer)) for one in functions.in_use)]
    for nodes, opset in graphs:
        for domain, op in {(node.domain, node.op_type) for node in all_nodes(nodes) if not functions.called_by(node)}:
            if building.is_plugin_op(op) or (domain, op) in VENDOR_OPS:
                continue
            if domain not in STANDARD:
                missing[domain, op] = f"{op} ({domain})"
            elif not (op in CONVERTERS and onnx.defs.has(op)) and not has_standard_function(op, _nearest_read(opset)):
                missing[domain, op] = op
            elif not _has_known_meaning(op, opset):
                missing[domain, op] = f"{op} (at opset {opset}; opsets {OLDEST_OPSET} to {NEWEST_OPSET} are read)"
    return missing


def _nearest_read(opset: int) -> int:
    return min(max(opset, OLDEST_OPSET), NEWEST_OPSET)


def _has_known_meaning(op_type: str, opset: int) -> bool:
    """Outside the range of opsets, an op is still read if it has not changed since."""

    def version_at(wanted: int) -> int | None:
        return onnx.defs.get_schema(op_type, wanted).since_version if onnx.defs.has(op_type, wanted) else None

    return 0 < opset <= onnx.defs.onnx_opset_version() and version_at(opset) == version_at(_nearest_read(opset))
