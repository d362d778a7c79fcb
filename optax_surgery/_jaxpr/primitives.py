"""The operations that the rules here know, each with the parameters that it may have.

An operation with any other parameter is unknown, since that may change what it means.
An unknown operation is run as it is, and costs memory or time, but never exactness.
"""

from collections.abc import Iterable

CHECKPOINT = "remat2"

# Each entry of the result comes from the same entry of the operands.
ELEMENTWISE = {
    **dict.fromkeys(("abs", "add", "add_any", "complex", "copy", "div", "imag"), ""),
    **dict.fromkeys(("max", "min", "neg", "real", "sign", "square", "sub"), ""),
    **dict.fromkeys(("eq", "ge", "gt", "le", "lt", "select_n"), ""),
    **dict.fromkeys(("exp", "log", "logistic", "rsqrt", "sqrt", "tanh"), "accuracy"),
    "conj": "input_dtype",
    "convert_element_type": "new_dtype sharding weak_type",
    "integer_pow": "y",
    "mul": "out_dtype",
    "name": "name",
    "psum_invariant": "axes",
    "pvary": "axes",
    "reduce_precision": "exponent_bits mantissa_bits",
    "reshard": "concrete_mesh dst_sharding reduction_order",
    "sharding_constraint": "context_mesh layout sharding unconstrained_dims",
}

# Over all the versions of JAX that are tested.
_PARAMETERS = ELEMENTWISE | {
    "broadcast_in_dim": "broadcast_dimensions shape sharding",
    "concatenate": "dimension",
    "conv_general_dilated": "batch_group_count dimension_numbers feature_group_count "
    "lhs_dilation out_sharding padding precision preferred_element_type rhs_dilation "
    "window_strides",
    "dot_general": "dimension_numbers out_sharding precision preferred_element_type",
    "dynamic_update_slice": "",
    "jit": "compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings "
    "inline jaxpr keep_unused name out_layouts out_shardings",
    "pad": "padding_config",
    "psum": "axes axis_index_groups",
    "reduce_sum": "axes out_sharding",
    CHECKPOINT: "differentiated jaxpr policy prevent_cse",
    "reshape": "dimensions new_sizes sharding",
    "scan": "ft_in ft_out jaxpr length num_carry num_consts reverse unroll",
    "scatter-add": "dimension_numbers indices_are_sorted mode out_sharding "
    "unique_indices update_consts update_jaxpr",
    "slice": "limit_indices start_indices strides",
    "split": "axis sizes",
    "squeeze": "dimensions",
    "transpose": "permutation",
}

# These change no number, as long as they keep the shape.
COPIES = (
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "pvary",
    "reshard",
    "sharding_constraint",
)


def is_known(name: str, parameters: Iterable[str]) -> bool:
    return name in _PARAMETERS and set(parameters) <= set(_PARAMETERS[name].split())
