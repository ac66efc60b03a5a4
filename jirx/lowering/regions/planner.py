"""Plans the kernel calls of a region for operands of known shapes.

This runs for every new input size, so it traces nothing: rules work out shapes in plain Python. Only what
follows from sizes alone goes through the ops' own functions, in NumPy as far as they fold.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jirx import ir
from jirx.core import faults
from jirx.core.registry import OPS
from jirx.core.static import LARGEST_CONSTANT, is_static, narrowed, to_jax_array
from jirx.kernels import elementwise, pending
from jirx.kernels.chains import of_floats
from jirx.kernels.lookup import Fault
from jirx.kernels.machine.targets import Target
from jirx.kernels.pending import Pending, Tensor
from jirx.kernels.plans import Plan
from jirx.kernels.products.panels import Packed
from jirx.kernels.reductions import reduce
from jirx.kernels.samples import PartPlan
from jirx.kernels.views import UncoveredError, View
from jirx.lowering.interpreter import Context, run_op
from jirx.lowering.regions import batches
from jirx.lowering.regions.rules import RULES
from jirx.lowering.regions.schedule import Group, Schedule, reads_only_shape
from jirx.lowering.values import Env

# A larger constant is an operand of the custom call, and not a part of its table.
_LARGEST_IN_TABLE = 1 << 14
_PLANNED = (View, Pending, Packed)
_constants: weakref.WeakKeyDictionary[ir.Op, dict[str, Any]] = weakref.WeakKeyDictionary()


class Spec(NamedTuple):
    """A tensor of which only the type is known."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def arguments_for(op: ir.Op, content_of: Callable[[ir.Value], Any]) -> dict[str, Any]:
    """Returns an op's arguments as a rule takes them: with the defaults, and settings as Python values."""
    if op not in _constants:
        parameters = OPS[op.name].parameters
        _constants[op] = {name: None if p.required else p.default for name, p in parameters.items()} | {
            name: nest if parameters[name].kind is Any else parameters[name].convert(nest)
            for name, nest in op.attributes.items()
            if nest is not None
        }
    arguments = dict(_constants[op])
    for name in op.arguments.keys() - op.attributes.keys():
        parameter, contents = OPS[op.name].parameters[name], ir.map_values(content_of, op[name])
        if parameter.is_setting and not all(is_static(content_of(value)) for value in ir.values_in(op[name])):
            raise UncoveredError(f"the setting {name} of {op.name} depends on data")
        arguments[name] = parameter.convert(contents) if parameter.is_setting else contents
    return arguments


class Planner:
    """Walks a region. A value is a tensor of the plan, or else an array of the trace around it.

    Attributes:
      plan: The steps so far.
      arrays: The arrays that are the operands of the plan.
      op: The op whose rule is running.
      fault: Where kernels leave a fault code, if any can. It is the last result.
    """

    def __init__(self, schedule: Schedule, outer: Env, context: Context, target: Target) -> None:
        self.plan, self.arrays = Plan(target), list[jax.Array]()
        self.fault: View | None = None
        self._schedule, self._context = schedule, context
        self._env: dict[ir.Value, Any] = {value: outer[value] for value in schedule.body.captures}
        self._operands: dict[int, tuple[Any, View]] = {}
        self._parts: PartPlan | None = None
        self._in_parts: dict[ir.Value, None] = {}
        self._yields, self._results = frozenset(schedule.body.yields), dict[ir.Value, View]()

    def run(self) -> dict[ir.Value, Any]:
        """Plans every op. Returns what the region yields: a view among the plan's results, or an array."""
        for place, node in enumerate(self._schedule.nodes):
            if not self._ran_in_parts(node, place):
                self._run(node)
        self._join_parts(len(self._schedule.nodes))
        self.plan.results.sort(key=lambda view: view is self.fault)
        self.plan.close()
        return {v: self._results.get(v) or _for_jax(self._env[v]) for v in self._schedule.body.yields}

    def tensor(self, x: Any) -> Any:
        """Makes an array known to the plan."""
        if x is None or isinstance(x, _PLANNED):
            return x
        if not is_static(x):
            if id(x) not in self._operands:
                self._operands[id(x)] = x, self.plan.operand(x.shape, x.dtype.name)
                self.arrays.append(x)
            return self._operands[id(x)][1]
        distinct = _unrepeated(narrowed(x))
        view = (
            self.plan.constant(distinct)
            if distinct.size <= _LARGEST_IN_TABLE
            else self.tensor(to_jax_array(distinct))
        )
        return view.broadcast_to(x.shape)

    def facts(self) -> dict[ir.Value, Any]:
        """For each value so far, its contents if they are static, and otherwise its `Spec`."""
        known = ((value, x) for value, x in self._env.items() if x is not None)
        return {value: x if is_static(x) else Spec(x.shape, str(x.dtype)) for value, x in known}

    def apply(self, function: Callable[..., Any], *operands: Any) -> Pending:
        """Applies a JAX function of floats to each element."""
        return pending.mapped(self.plan, of_floats(function), list(map(self.tensor, operands)))

    def reshape(self, x: Any, *shape: int) -> Tensor:
        return pending.reshaped(self.plan, self.tensor(x), shape)

    def reduce(self, x: Any, axes: Sequence[int], kind: str = "sum") -> Tensor:
        return reduce(self.plan, self.tensor(x), axes, kind)

    def store(self, x: Any) -> View:
        """Computes a tensor now, so that it can be read more than once."""
        return pending.stored(self.plan, self.tensor(x))

    def fault_code(self, message: str) -> Fault:
        """Where the current op reports a fault, and the code of its message."""
        if self.fault is None:
            self.fault = self.plan.result((), "int32")
            elementwise.copy(self.plan, self.plan.constant(np.int32(0)), self.fault)
        place = f" in {self.op.location}" if self.op.location else ""
        return Fault(self.fault, faults.code_of(f"{self.op.name}{place}: {message}"))

    def _run(self, node: ir.Op | Group) -> None:
        return self._run_group(node) if isinstance(node, Group) else self._run_op(node)

    def _ran_in_parts(self, node: ir.Op | Group, place: int) -> bool:
        """Plans an op for one part of the batch, if that is right and pays. Returns whether it did."""
        if not isinstance(node, Group) and node in self._schedule.on_sizes:
            # A tensor in the shape of a part would be wrong.
            if node.name in RULES and not self._in_parts.keys().isdisjoint(node.operands):
                self._join_parts(place)
            return False
        env, batched = self._env, None
        if self._parts and not self._in_parts.keys().isdisjoint(node.operands):
            batched = batches.batched_operands(node, env, self._in_parts, self._parts.batch)
            if not batched or not batches.has_few_weights(node, env, env[batched[0]].size):
                self._join_parts(place)
                batched = None
        if not self._parts and batches.can_start(node):
            x = node["x" if "x" in node.arguments else "input"]  # type: ignore[union-attr, index]
            batch, *sizes = env[x].shape or (1,)
            pays = functools.partial(batches.has_few_weights, node, env)
            if size := batches.part_size(batch, math.prod(sizes), self.plan.threads, pays):
                self._parts, batched = PartPlan(self.plan, batch, size), [x]
        if not batched or not self._parts:
            return False
        outside = {value: env[value] for value in node.operands if value not in self._in_parts}
        for value, x in outside.items():
            if value in batched:
                env[value] = self._parts.share_of(self.tensor(x))
            elif isinstance(x, Pending):
                env[value] = self.store(x)
        self.plan = self._parts
        self._run(node)
        self.plan = self._parts.whole
        env |= outside
        return True

    def _join_parts(self, place: int) -> None:
        """Ends the steps that run part by part, and gathers the values that are read from `place` on."""
        if parts := self._parts:
            for value in self._in_parts:
                x = self._env[value]
                shape = (parts.batch, *x.shape[1:])
                if value in self._results:
                    self._env[value] = self._results[value]
                elif self._schedule.last_read.get(value, -1) < place:
                    self._env[value] = Spec(shape, x.dtype)
                else:
                    order = (0, *(axis for axis in pending.layout_of(x).order if axis))
                    self._env[value] = View.fresh(shape, x.dtype, order)
                    pending.write(parts, x, parts.part_of(self._env[value]))
            parts.finish()
            self._parts, self._in_parts = None, {}

    def _run_group(self, group: Group) -> None:
        operands = [self._env[value] for value in group.operands]
        if all(map(is_static, operands)):
            for op in group.ops:
                self._run_outside(op)
            return
        tensors: list[Tensor] = list(map(self.tensor, operands))
        chain = group.chain(tuple([x.dtype for x in tensors]), jax.enable_x64.value)
        self._define(group.ops[-1].result, pending.mapped(self.plan, chain, tensors))

    def _run_op(self, op: ir.Op) -> None:
        self.op, rule = op, RULES.get(op.name)
        is_known = all(is_static(self._env[value]) for value in op.operands)
        if rule is None or not (
            is_known or reads_only_shape(op)
            if rule.is_for_sizes
            else op not in self._schedule.on_sizes and (rule.is_heavy or not is_known)
        ):
            return self._run_outside(op)
        if (
            op.name != "concat"
            and not rule.is_for_sizes
            and any(0 in self._env[v].shape for v in op.operands)
        ):
            raise UncoveredError(f"{op.name} reads an empty tensor")
        returned = rule.plan(self, **arguments_for(op, self._env.__getitem__))
        for place, content in zip(
            rule.results, returned if len(rule.results) > 1 else [returned], strict=True
        ):
            result = op.results[place] if place < len(op.results) else None
            if isinstance(result, tuple):
                for value, part in zip(result, content, strict=True):
                    self._define(value, part)
            elif result is not None:
                self._define(result, content)
        return None

    def _run_outside(self, op: ir.Op) -> None:
        """Runs the op's own function, on what follows from sizes."""
        operands = [self._env[value] for value in op.operands]
        if reads_only_shape(op):
            ((value,), (x,)) = op.operands, operands
            shape = (self._parts.batch, *x.shape[1:]) if self._parts and value in self._in_parts else x.shape
            operands = [np.broadcast_to(np.zeros((), x.dtype), shape)]
            self._env[op.result] = OPS[op.name].function(*operands, **op.attributes)
            return
        if any(isinstance(x, _PLANNED) for x in operands):
            raise UncoveredError(f"{op.name} reads what only the kernels have")
        env = dict(zip(op.operands, operands if OPS[op.name].folds else map(_for_jax, operands), strict=True))
        run_op(op, env, self._context)
        self._env |= {value: env[value] for value in ir.values_in(op.results)}

    def _define(self, value: ir.Value, x: Any) -> None:
        if isinstance(x, _PLANNED):
            parts = self._parts if self.plan is self._parts else None
            if parts:
                if x.shape[:1] != (parts.size,):
                    raise UncoveredError("an op changes the size of the batch")
                self._in_parts[value] = None
            if value in self._yields:
                shape = (parts.batch, *x.shape[1:]) if parts else x.shape
                result = self._results[value] = self.plan.result(shape, x.dtype)
                out = parts.part_of(result) if parts else result
                pending.write(self.plan, x.unpacked(self.plan) if isinstance(x, Packed) else x, out)
                x = out if isinstance(x, Pending) else x
            elif isinstance(x, Pending) and self._schedule.uses[value] > 1:
                x = pending.stored(self.plan, x)
        self._env[value] = x


def _unrepeated(x: np.ndarray) -> np.ndarray:
    return np.asarray(x[tuple(slice(None if stride else 1) for stride in x.strides)])


def _for_jax(x: Any) -> Any:
    """A large static array would be embedded in the program, even if it only repeats one number."""
    if is_static(x) and x.size > LARGEST_CONSTANT and 0 in x.strides:
        return jnp.broadcast_to(to_jax_array(_unrepeated(x)), x.shape)
    return x
