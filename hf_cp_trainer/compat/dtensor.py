"""The private names through which ATen operators on a `DTensor` are intercepted."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.tensor import DTensor

Operator = OpOverload
Handler = Callable[[Operator, tuple, dict[str, Any]], object]

_HANDLERS: dict[Operator, Any] = DTensor._op_dispatcher._custom_op_handlers
_STOCK_HANDLERS: dict[Operator, Handler | None] = {}  # for each intercepted operator, torch's own if it has one


def view_and_inplace_operators() -> Iterator[Operator]:
    """Yield each public ATen operator that returns a view of its first argument, or changes that argument."""
    registered = set(torch._C._dispatch_get_all_op_names())
    for schema in torch._C._jit_get_all_schemas():
        namespace, name = schema.name.split("::")
        full_name = f"{schema.name}.{schema.overload_name}".rstrip(".")
        if namespace != "aten" or name.startswith("_") or full_name not in registered:
            continue
        if schema.arguments and schema.arguments[0].alias_info is not None:
            yield getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")


def is_composite(operator: Operator) -> bool:
    """Whether torch defines the operator in terms of others. `operator.decompose` calls those."""
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def intercept(operator: Operator, handler: Handler) -> None:
    """From now on, call `handler(operator, args, kwargs)` in place of the operator on any `DTensor`."""
    _STOCK_HANDLERS[operator] = _HANDLERS.get(operator)
    _HANDLERS[operator] = handler


def call_stock(operator: Operator, args: tuple, kwargs: dict[str, Any]) -> object:
    """Run the operator as `DTensor` would without `intercept`."""
    if operator not in _STOCK_HANDLERS:
        return operator(*args, **kwargs)
    if stock_handler := _STOCK_HANDLERS[operator]:
        return stock_handler(operator, args, kwargs)
    handler = _HANDLERS.pop(operator)
    try:
        return operator(*args, **kwargs)
    finally:
        _HANDLERS[operator] = handler


def intercept_data_assignment(assign: Callable[[DTensor, Tensor], bool]) -> None:
    """From now on, `x.data = value` calls `assign(x, value)` for any `DTensor`. If that is false, torch assigns."""
    stock = vars(torch._C.TensorBase)["data"]

    def set_data(x: DTensor, value: Tensor) -> None:
        if not assign(x, value):
            stock.__set__(x, value)

    DTensor.data = property(stock.__get__, set_data)  # type: ignore[assignment]


def as_base_class(x: DTensor) -> DTensor:
    """Return an instance of a subclass as a `DTensor` that shares its local tensor."""
    return DTensor(x._local_tensor, x._spec, requires_grad=False)
