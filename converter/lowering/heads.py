"""Loss heads and other operators that matter only to training. Their labels are cut off."""

from symserve.converter.builder import Builder
from symserve.converter.registry import lowering
from symserve.converter.value import Value

_GRADIENT = {
    *("grad_scale", "ignore_label", "use_ignore", "normalization", "out_grad", "smooth_alpha"),
    *("valid_thresh", "margin", "regularization_coefficient", "use_linear"),
    *("sparseness_target", "penalty", "momentum", "scalar", "is_int"),
}


@lowering("SoftmaxOutput", "Softmax", reads=1, ignore=_GRADIENT)
def softmax_output(
    g: Builder, data: Value, *, multi_output: bool = False, preserve_shape: bool = False
) -> Value:
    if multi_output or preserve_shape:
        return g.Softmax(data, axis=1 if multi_output else -1)
    return g.Softmax(data.reshape(data.shape[0], -1), axis=1).reshape(*data.shape)


@lowering("LogisticRegressionOutput", "_sparse_LogisticRegressionOutput", reads=1, ignore=_GRADIENT)
def logistic_regression_output(g: Builder, data: Value) -> Value:
    return g.Sigmoid(data)


@lowering(
    *("LinearRegressionOutput", "_sparse_LinearRegressionOutput"),
    *("MAERegressionOutput", "_sparse_MAERegressionOutput", "SVMOutput"),
    "MakeLoss",
    *("BlockGrad", "stop_gradient", "_sparse_stop_gradient", "_npx_stop_gradient"),
    *("IdentityAttachKLSparseReg", "_contrib_gradientmultiplier"),
    *("_copy", "identity", "_np_copy", "_npi_copy", "_identity_with_attr_like_rhs"),
    reads=1,
    ignore=_GRADIENT,
)
def identity(g: Builder, data: Value) -> Value:
    return data


lowering("make_loss", "_sparse_make_loss", outputs=["loss"])(identity)
