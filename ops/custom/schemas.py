"""Tell onnxruntime that our operators exist. It refuses a model with a node that it does not know.

A schema here takes any tensors and any attributes: the file states the results' types, and the
operator's rule checks them.
"""

from functools import cache

from symserve.errors import ModelError
from symserve.ops import abi
from symserve.ops.abi import Api, address_of, returning
from symserve.ops.custom.definition import DOMAIN, OPERATORS

_VARIADIC = 2


def domain(provider: str) -> int:
    """An OrtCustomOpDomain of the operators that are registered now."""
    return _domain(provider, tuple(OPERATORS))


@cache
def _domain(provider: str, names: tuple[str, ...]) -> int:
    handle = Api.CreateCustomOpDomain.get(DOMAIN.encode())
    for name in names:
        Api.CustomOpDomain_Add(handle, _schema(provider, name))
    return handle


@cache
def _schema(provider: str, name: str) -> int:
    def refuse() -> None:
        raise ModelError(f"no provider took the operator {name}")

    zero, one, variadic = abi.nothing(), returning(1), returning(_VARIADIC)
    schema = abi.OrtCustomOp(
        GetName=returning(name),
        GetExecutionProviderType=returning(provider),
        GetInputType=zero,
        GetInputTypeCount=one,
        GetOutputType=zero,
        GetOutputTypeCount=one,
        KernelDestroy=zero,
        GetInputCharacteristic=variadic,
        GetOutputCharacteristic=variadic,
        GetInputMemoryType=zero,
        GetVariadicInputMinArity=zero,
        GetVariadicInputHomogeneity=zero,
        GetVariadicOutputMinArity=one,
        GetVariadicOutputHomogeneity=zero,
        CreateKernelV2=refuse,
        KernelComputeV2=refuse,
    )
    return address_of(abi.forever(schema))
