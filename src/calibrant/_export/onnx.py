"""Export of a calibrator to ONNX, either as a standalone model or appended to the user's model."""

import json
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np

from calibrant import __version__
from calibrant._data.columns import POSITIVE_LABELS, to_label_key
from calibrant._export.spec import ExportSpec, reorder_columns
from calibrant._maps.features import FeatureBinning, Forest
from calibrant._maps.primitives import make_trace_node, translate_graph
from calibrant._utils import limits
from calibrant._utils.arrays import Array
from calibrant._utils.atomic import PathLike
from calibrant._utils.limits import import_optional
from calibrant._utils.text import format_list

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto, TensorProto

FloatType = Literal["float32", "float64"]

_DEFAULT_OPSET, _DEFAULT_IR_VERSION = 17, 8
_MIN_OPSET, _MIN_IR_VERSION = 13, 7
_ML_DOMAIN, _ML_OPSET = "ai.onnx.ml", 2
_AXES_INPUT_OPSET = 18  # from this opset, ReduceMax and ReduceMean take `axes` as an input instead of an attribute

_OP_TYPES_BY_NUMPY_NAME = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "absolute": "Abs",
    "log": "Log",
    "exp": "Exp",
    "sqrt": "Sqrt",
    "maximum": "Max",
    "minimum": "Min",
    "matmul": "MatMul",
}


class _TreeNode(NamedTuple):
    mode: str
    feature: int
    value: float  # the threshold of a split, or the output of a leaf
    n_left_nodes: int  # the size of the left subtree; 0 for a leaf


class _OnnxGraphBuilder:
    """Collects ONNX nodes and constants. Tensors are passed and returned by name, and new names start with `prefix`."""

    def __init__(self, opset: int, prefix: str) -> None:
        self.onnx, self.opset, self.prefix = import_optional("onnx", "onnx"), opset, prefix
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def get_operations(self) -> dict[str, Callable[..., Any]]:
        """Return the translation of each traced operation, by name."""
        add_node, as_ints = self.add_node, self.as_int_tensor

        def translate_as(op_type: str) -> Callable[..., str]:
            return lambda *inputs: add_node(op_type, *inputs)  # unlike `partial`, this rejects NumPy's keywords

        return {name: translate_as(op_type) for name, op_type in _OP_TYPES_BY_NUMPY_NAME.items()} | {
            "input": lambda name: name,
            "greater": lambda x, y: self.cast(add_node("Greater", x, y), "DOUBLE"),
            "greater_equal": lambda x, y: self.cast(add_node("GreaterOrEqual", x, y), "DOUBLE"),
            "max": partial(self.reduce, "ReduceMax"),
            "mean": partial(self.reduce, "ReduceMean"),
            "sum": partial(self.reduce, "ReduceSum"),
            "einsum": lambda equation, *operands: add_node("Einsum", *operands, equation=equation),
            "transpose": lambda x: add_node("Transpose", x),
            "expand_dims": self.expand_dims,
            "squeeze": lambda x, axis: add_node("Squeeze", x, as_ints([axis])),
            "stack": self.stack,
            "take": lambda x, indices, axis: add_node("Gather", x, as_ints(indices), axis=axis),
            "get_column": lambda x, index: add_node("Gather", x, as_ints(index), axis=1),
            "sigmoid": self.apply_sigmoid,
            "softmax": lambda x: add_node("Softmax", x, axis=1),
            "find_bins": self.find_bins,
            "lookup": lambda codes, table: add_node("Gather", table, codes),
            "interpolate": self.interpolate,
            "encode_feature": self.encode_feature,
            "sum_trees": self.sum_trees,
        }

    def as_tensor(self, value: object, dtype: type = np.float64) -> str:
        """Add `value` as a constant and return its name. A string already is a tensor's name."""
        if isinstance(value, str):
            return value
        name = f"{self.prefix}c{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def as_int_tensor(self, value: object) -> str:
        return self.as_tensor(value, np.int64)

    def add_node(self, op_type: str, *inputs: object, **attributes: object) -> str:
        input_names, output_name = list(map(self.as_tensor, inputs)), f"{self.prefix}v{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(op_type, input_names, [output_name], **attributes))
        return output_name

    def cast(self, x: str, dtype: str) -> str:
        return self.add_node("Cast", x, to=getattr(self.onnx.TensorProto, dtype))

    def reshape(self, x: str, shape: list[int]) -> str:
        return self.add_node("Reshape", x, self.as_int_tensor(shape))

    def reduce(self, op_type: str, x: str, axis: int, keepdims: bool = False) -> str:
        if op_type == "ReduceSum" or self.opset >= _AXES_INPUT_OPSET:
            return self.add_node(op_type, x, self.as_int_tensor([axis]), keepdims=int(keepdims))
        return self.add_node(op_type, x, axes=[axis], keepdims=int(keepdims))

    def expand_dims(self, x: str, axis: int) -> str:
        return self.add_node("Unsqueeze", x, self.as_int_tensor([axis]))

    def stack(self, tensors: list[str], axis: int) -> str:
        return self.add_node("Concat", *(self.expand_dims(tensor, axis) for tensor in tensors), axis=axis)

    def clip(self, x: str, low: float, high: float) -> str:
        return self.add_node("Min", self.add_node("Max", x, low), high)

    def apply_sigmoid(self, x: str) -> str:
        exponent = self.add_node("Min", self.add_node("Neg", x), 700)  # Exp overflows above 709
        return self.add_node("Div", 1, self.add_node("Add", 1, self.add_node("Exp", exponent)))

    def find_bins(self, x: str, edges: Array) -> str:
        # The NaN never compares true, and keeps the constant from being empty.
        is_at_or_above = self.add_node("GreaterOrEqual", self.expand_dims(x, 1), np.append(edges, np.nan))
        return self.reduce("ReduceSum", self.cast(is_at_or_above, "INT64"), 1)

    def interpolate(self, x: str, knots: Array, values: Array) -> str:
        x = self.clip(x, knots[0], knots[-1])
        segment = self.find_bins(x, knots[1:])
        tables = knots, np.append(np.diff(knots), 1), values, np.append(np.diff(values), 0)
        x_start, x_delta, y_start, y_delta = (self.add_node("Gather", table, segment) for table in tables)
        fraction = self.add_node("Div", self.add_node("Sub", x, x_start), x_delta)
        return self.add_node("Add", y_start, self.add_node("Mul", fraction, y_delta))

    def encode_feature(self, x: str, binning: FeatureBinning) -> str:
        if not binning.is_ordered:
            levels, level_codes = zip(*(binning.level_codes or {"": 0}).items(), strict=True)
            attributes = {"keys_strings": levels, "values_int64s": level_codes, "default_int64": 0}
            return self.add_node("LabelEncoder", x, domain=_ML_DOMAIN, **attributes)
        is_present = self.add_node("Less", self.add_node("Abs", x), np.inf)
        codes = self.find_bins(x, np.append(-np.inf, binning.edges))
        for marker in binning.missing_values:
            is_present = self.add_node("And", is_present, self.add_node("Not", self.add_node("Equal", x, marker)))
        return self.add_node("Where", is_present, codes, self.as_int_tensor(binning.missing_code))

    def sum_trees(self, first_codes: str, remaining_codes: list[str], forest: Forest) -> str:
        """Add a TreeEnsembleRegressor node. That operator sums the leaves in single precision."""
        if not len(forest.n_leaves):
            return self.as_tensor(0)

        def join_subtrees(
            feature: int, threshold: int, left: list[_TreeNode], right: list[_TreeNode]
        ) -> list[_TreeNode]:
            mode = "BRANCH_LEQ" if forest.is_ordered[feature] else "BRANCH_NEQ"
            return [_TreeNode(mode, feature, threshold, len(left)), *left, *right]

        # Node ids are in preorder, so the left child of node i is node i + 1.
        trees = forest.reduce_trees(lambda value: [_TreeNode("LEAF", 0, value, 0)], join_subtrees)
        nodes = [(tree_id, index, node) for tree_id, tree in enumerate(trees) for index, node in enumerate(tree)]
        leaves = [(tree_id, index, node) for tree_id, index, node in nodes if node.mode == "LEAF"]
        total = self.add_node(
            "TreeEnsembleRegressor",
            self.cast(self.stack([first_codes, *remaining_codes], axis=1), "FLOAT"),
            domain=_ML_DOMAIN,
            n_targets=1,
            nodes_treeids=[tree_id for tree_id, _, _ in nodes],
            nodes_nodeids=[index for _, index, _ in nodes],
            nodes_modes=[node.mode for _, _, node in nodes],
            nodes_featureids=[node.feature for _, _, node in nodes],
            nodes_values=[float(node.value) for _, _, node in nodes],
            nodes_truenodeids=[index + 1 if node.n_left_nodes else 0 for _, index, node in nodes],
            nodes_falsenodeids=[index + 1 + node.n_left_nodes if node.n_left_nodes else 0 for _, index, node in nodes],
            target_treeids=[tree_id for tree_id, _, _ in leaves],
            target_nodeids=[index for _, index, _ in leaves],
            target_ids=[0] * len(leaves),
            target_weights=[node.value for _, _, node in leaves],
        )
        return self.cast(self.reshape(total, [-1]), "DOUBLE")


def _get_tensor_type(dtype: FloatType) -> int:
    tensor_types = import_optional("onnx", "onnx").TensorProto
    is_float32 = limits.check_choice(dtype, "dtype", get_args(FloatType)) == "float32"
    return tensor_types.FLOAT if is_float32 else tensor_types.DOUBLE


def _append_calibrator(
    model: ModelProto, spec: ExportSpec, input_name: str, columns: list[int], output_name: str, dtype: FloatType
) -> ModelProto:
    """Add the calibrator's nodes, feature inputs, output and metadata to `model` in place, and return it.

    Args:
        input_name: The tensor in `model` that contains the scores.
        columns: For each of the calibrator's score columns, its index in that tensor.
        dtype: The type of the output and of numeric features. The arithmetic is always in float64, because float32
            rounds small probabilities to 0.
    """
    onnx, float_type = import_optional("onnx", "onnx"), _get_tensor_type(dtype)
    make_value_info = onnx.helper.make_tensor_value_info
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    builder = _OnnxGraphBuilder(opsets[""], f"{output_name}/")
    features, existing_inputs = [], {value.name for value in model.graph.input}
    for binning in spec.binnings:
        name, is_text = binning.name, binning.kind == "text"
        if name in (input_name, output_name, ""):
            raise ValueError(f"A feature cannot be named {name!r} in ONNX. Rename it, and fit again.")
        if name not in existing_inputs:
            model.graph.input.append(make_value_info(name, onnx.TensorProto.STRING if is_text else float_type, ["n"]))
        values = builder.reshape(name, [-1])
        features.append(make_trace_node("input", values if is_text else builder.cast(values, "DOUBLE")))

    scores = make_trace_node("input", builder.cast(builder.reshape(input_name, [-1, len(columns)]), "DOUBLE"))
    graph = spec.predict_proba(reorder_columns(scores, columns), len(columns), features)
    probs = translate_graph(graph, builder.get_operations(), "ONNX")
    if dtype == "float32":
        probs = builder.clip(probs, float(np.finfo(dtype).tiny), float(1 - np.finfo(dtype).epsneg))
    model.graph.node.extend([*builder.nodes, onnx.helper.make_node("Cast", [probs], [output_name], to=float_type)])
    model.graph.initializer.extend(builder.constants)
    model.graph.output.append(make_value_info(output_name, float_type, ["n", len(spec.classes)]))
    if _ML_DOMAIN not in opsets and any(node.domain == _ML_DOMAIN for node in builder.nodes):
        model.opset_import.append(onnx.helper.make_opsetid(_ML_DOMAIN, _ML_OPSET))

    classes = [spec.classes[index] for index in spec.output_order]
    metadata = {"classes": classes, "score_classes": spec.classes, "logits": spec.logits, "unit": spec.input_spec.unit}
    properties = {key: json.dumps(value) for key, value in metadata.items()}
    onnx.helper.set_model_props(model, properties | {entry.key: entry.value for entry in model.metadata_props})
    return model


def to_onnx(spec: ExportSpec, width: int, dtype: FloatType) -> ModelProto:
    """Build a model from `scores`, shape (n_samples, width), to `probabilities`, shape (n_samples, n_classes)."""
    helper = import_optional("onnx", "onnx").helper
    scores = helper.make_tensor_value_info("scores", _get_tensor_type(dtype), ["n", width])
    model = helper.make_model(
        helper.make_graph([], "calibrator", [scores], []),
        opset_imports=[helper.make_opsetid("", _DEFAULT_OPSET)],
        ir_version=_DEFAULT_IR_VERSION,
        producer_name="calibrant",
        producer_version=__version__,
    )
    return _append_calibrator(model, spec, "scores", list(range(width)), "probabilities", dtype)


def _load_onnx_model(source: ModelProto | PathLike, needs_ml_domain: bool) -> ModelProto:
    """Load or copy the model `source`, and upgrade it to opsets that have the calibrator's operators."""
    onnx = import_optional("onnx", "onnx")
    source = getattr(source, "model_proto", source)  # torch.onnx.export returns a wrapper
    if isinstance(source, str | os.PathLike):
        from google.protobuf.message import DecodeError

        try:
            model = onnx.load(os.fspath(source))
        except DecodeError:
            raise ValueError(f"{source} is not an ONNX model.") from None
    elif isinstance(source, onnx.ModelProto):
        model = onnx.ModelProto()
        model.CopyFrom(source)
    else:
        raise ValueError(f"after must be an ONNX model or its path; got {type(source).__name__}.")
    opsets = {"" if opset.domain == "ai.onnx" else opset.domain: opset.version for opset in model.opset_import}
    opsets.setdefault("", _DEFAULT_OPSET)
    if needs_ml_domain:
        opsets[_ML_DOMAIN] = max(opsets.get(_ML_DOMAIN, 0), _ML_OPSET)
    del model.opset_import[:]
    model.opset_import.extend(onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items())
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    return model if opsets[""] >= _MIN_OPSET else onnx.version_converter.convert_version(model, _MIN_OPSET)


def _find_score_outputs(model: ModelProto, spec: ExportSpec, width: int) -> dict[str, tuple[str, int, FloatType]]:
    """Return the tensor name, column count and dtype for each output of `model` that could contain the scores.

    An output with an unknown column count is assumed to have `width` columns.
    """
    types = import_optional("onnx", "onnx").TensorProto
    zipmap_nodes = {node.output[0]: node for node in model.graph.node if node.op_type == "ZipMap"}
    outputs: dict[str, tuple[str, int, FloatType]] = {}
    for output in model.graph.output:
        element_type, dims = output.type.tensor_type.elem_type, output.type.tensor_type.shape.dim
        if node := zipmap_nodes.get(output.name):  # skl2onnx converts its probabilities to a list of dicts
            n_columns = sum(len(attribute.ints) + len(attribute.strings) for attribute in node.attribute)
            outputs[output.name] = node.input[0], n_columns, "float32"
        elif element_type in (types.FLOAT, types.DOUBLE, types.FLOAT16) and len(dims) <= 2:
            n_columns = dims[1].dim_value if len(dims) == 2 else len(dims)
            dtype: FloatType = "float64" if element_type == types.DOUBLE else "float32"
            outputs[output.name] = output.name, n_columns or width, dtype
    valid_widths = (1, 2) if spec.is_binary else (len(spec.classes),)
    return {name: output for name, output in outputs.items() if output[1] in valid_widths}


def _get_model_labels(model: ModelProto) -> list[str]:
    """Return the class labels of a model from skl2onnx, in the order of its scores. Other models give []."""
    onnx = import_optional("onnx", "onnx")
    attributes = [item for node in model.graph.node for item in node.attribute if item.name.startswith("classlabels_")]
    constants = [tensor for tensor in model.graph.initializer if tensor.name == "classes"]
    if attributes:
        labels = onnx.helper.get_attribute_value(attributes[-1])
    else:
        labels = onnx.numpy_helper.to_array(constants[-1]).tolist() if constants else []
    return [to_label_key(label.decode() if isinstance(label, bytes) else label) for label in labels]


def _match_model_columns(model: ModelProto, spec: ExportSpec, n_columns: int, width: int) -> list[int]:
    """Return the indices of the model's score columns, in the order of the calibrator's classes.

    Args:
        n_columns: The number of score columns of the model.
        width: The number of score columns that the calibrator was fitted to.
    """
    model_labels, labels = _get_model_labels(model), list(map(to_label_key, spec.classes))
    if sorted(model_labels) == sorted(labels):
        if n_columns == 1 and model_labels != labels:
            raise ValueError(
                f"The model's score is for {model_labels[1]!r}, but the calibrator's is for {labels[1]!r}."
            )
        return [model_labels.index(label) for label in labels] if n_columns > 1 else [0]
    if len(model_labels) == n_columns == 2 and width == 1 and model_labels[1] not in POSITIVE_LABELS:
        raise ValueError(
            f"The calibrator was fitted to one score, which could be that of {model_labels[0]!r} or of "
            f"{model_labels[1]!r}. Fit it with the model's labels, naming the positive one last in classes= or with "
            "--positive."
        )
    return list(range(n_columns))


def append_to_onnx_model(
    spec: ExportSpec, width: int, dtype: FloatType | None, source: ModelProto | PathLike, output: str | None
) -> ModelProto:
    """Return a copy of the model `source` with the additional output `calibrated`.

    Args:
        width: The number of score columns that the calibrator was fitted to.
        dtype: The type of the new output. None uses the type of the model's scores.
        output: The name of the output that contains the scores. None requires that only one output is suitable.
    """
    model = _load_onnx_model(source, needs_ml_domain=spec.feature_map is not None)
    names, candidates = [value.name for value in model.graph.output], _find_score_outputs(model, spec, width)
    if "calibrated" in names:
        raise ValueError("The model already has an output 'calibrated'.")
    if output is None and len(candidates) == 1:
        (output,) = candidates
    if output is None or output not in candidates:
        context = f"The calibrator takes (n, {width}) scores. Of the model's outputs {format_list(names)},"
        if not candidates:
            raise ValueError(f"{context} none has that shape.")
        raise ValueError(f"{context} {format_list(list(candidates))} would fit. Name one with output=.")
    tensor_name, n_columns, model_dtype = candidates[output]
    columns = _match_model_columns(model, spec, n_columns, width)
    return _append_calibrator(model, spec, tensor_name, columns, "calibrated", dtype or model_dtype)
