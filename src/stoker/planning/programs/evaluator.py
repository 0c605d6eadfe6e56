"""Running a function's statements once for a whole batch, and those of the functions it calls."""

import ast
import contextlib
import functools
import sys
import types
from typing import Any

from stoker.objects.references import is_users_module
from stoker.planning.attributes import attribute
from stoker.planning.programs import fillings, hdf5, libraries, pictures, sequences
from stoker.planning.programs.accesses import AccessEvaluator
from stoker.planning.programs.expressions import Refused
from stoker.planning.programs.scopes import Scope, bind, plain_syntax
from stoker.planning.programs.values import ATOMS, DictView, Ints, Local, Objects, atoms, refusal
from stoker.planning.reading import FunctionNode
from stoker.planning.source import NoPlan

_MAX_DEPTH = 12

#: What running a statement gives: None, or in a tuple what the function returns.
Outcome = tuple[Any] | None


class Evaluator(AccessEvaluator):
    """Runs `__getitem__` for one batch."""

    _depth = 0
    #: The statements of the current block, up to the one that is being run.
    _before: tuple[list[ast.stmt], int] = ([], 0)

    def run(self, function: FunctionNode) -> Any:
        """Returns the result of the function whose scope is the current one."""
        if isinstance(function, ast.Lambda):
            return self.visit(function.body)
        returned = self._block(function.body)
        return returned and returned[0]

    def _inline(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if self._depth == _MAX_DEPTH:
            raise NoPlan("its calls are nested too deeply")
        self.fits_snapshot = False
        self._allocating_call = None
        syntax = plain_syntax(function)
        libraries.bypassed_by(function.__code__)  # Raises if any of it has been replaced.
        caller = self._scope
        self._scope = Scope(function, bind(function, arguments, keywords))
        self._depth += 1
        try:
            return self.run(syntax)
        except Refused as refused:
            if is_users_module(refused.module):
                raise
            # The user's own line says more than a library's.
            raise NoPlan(f"{function.__qualname__} is not compiled") from refused
        finally:
            self._scope = caller
            self._depth -= 1

    def _block(self, statements: list[ast.stmt]) -> Outcome:
        for place, statement in enumerate(statements):
            self._before = statements, place
            if returned := self.visit(statement):
                return (returned[0],)
        return None

    def _on_Return(self, node: ast.Return) -> Outcome:
        return (node.value and self.visit(node.value),)

    def _on_Pass(self, node: ast.Pass) -> None:
        return None

    def _on_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def _on_Assign(self, node: ast.Assign) -> None:
        is_unpacked = len(node.targets) == 1 and type(node.targets[0]) in (ast.Tuple, ast.List)
        if not is_unpacked and (name := _stored_into(node)) and self._is_private(name):
            key = self.visit(node.targets[0].slice)  # type: ignore[attr-defined]
            variables = self._scope.variables
            value = self.visit(node.value)
            variables[name] = fillings.overwritten(variables[name], key, value, self._count)
            return
        value = self._iterable(node.value) if is_unpacked else self.visit(node.value)
        for target in node.targets:
            self._assign(target, value)

    def _is_private(self, name: str) -> bool:
        """Whether a variable has a tensor that was made just now, and that nothing else sees."""
        statements, place = self._before
        for statement in reversed(statements[:place]):
            match statement:
                case ast.Assign(targets=[ast.Name(id=made)], value=value) if made == name:
                    is_new = value is self._allocating_call
                    return is_new and sequences.has_shape(self._scope.variables[name])
            if _stored_into(statement) != name:
                break
        return False

    def _on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if not node.simple:
            raise NoPlan("it changes something outside the method")
        if node.value is not None:
            self._assign(node.target, self.visit(node.value))

    def _on_AugAssign(self, node: ast.AugAssign) -> None:
        if not isinstance(node.target, ast.Name):
            raise NoPlan("it changes something outside the method")
        old = self._scope.read(node.target.id)
        if type(old) is not Ints and type(old) not in ATOMS:
            atoms(old, self._count)  # Anything else would be changed in place.
        self._assign(node.target, self._combine(node.op, old, self.visit(node.value)))

    def _on_If(self, node: ast.If) -> Outcome:
        if type(truths := self._truths(node.test)) is bool:
            return self._block(node.body if truths else node.orelse)
        if isinstance(node.body[-1], ast.Raise):
            self._check(not any(truths))
            return self._block(node.orelse)
        scope = self._scope
        before = scope.variables
        branches = []
        with self._both_ways():
            for statements in (node.body, node.orelse):
                scope.variables = before.copy()
                branches.append((self._block(statements), scope.variables))
        (first, variables), (second, others) = branches
        if first and second:
            return (self._merged(truths, *first, *second),)
        if first or second:
            raise NoPlan("only some of the samples return here")
        # A name that only one branch has set is left without a value.
        names = variables.keys() & others.keys()
        scope.variables = {n: self._merged(truths, variables[n], others[n]) for n in names}
        return None

    def _on_Assert(self, node: ast.Assert) -> None:
        truths = self._truths(node.test)
        self._check(truths if type(truths) is bool else all(truths))

    def _check(self, holds: bool) -> None:
        self.fits_snapshot = False  # What a sample that fails it would run has not been seen.
        if not holds and self._is_conditional:
            raise NoPlan("under a condition on the sample, it has to hold for every sample")
        if not holds:
            raise NoPlan("a sample fails this check")

    def _on_For(self, node: ast.For) -> Outcome:
        return self._run_loop(node, self._iterable(node.iter))

    def _run_loop(self, node: ast.For, source: Any) -> Outcome:
        is_mutable = type(source) is Local and type(source.members) is not tuple
        if is_mutable or (type(source) is DictView and source.is_local):  # The body may change it.
            raise NoPlan("a loop over a list or dict that the function built is not compiled")
        for item in self._items(source):
            self._assign(node.target, item)
            if returned := self._block(node.body):
                return returned
        return self._block(node.orelse)

    def _on_With(self, node: ast.With) -> Outcome:
        self._check_unconditional()
        self.fits_snapshot = False  # `one_sample` cannot put off opening a file here.
        with contextlib.ExitStack() as stack:
            for item in node.items:
                is_new = self._opens_hdf5(item.context_expr)
                value = self.visit(item.context_expr)
                if is_new:
                    stack.enter_context(value)
                else:
                    stack.callback(setattr, pictures.file_of(value), "is_closed", True)
                if item.optional_vars is not None:
                    self._assign(item.optional_vars, value)
            return self._block(node.body)

    def _opens_hdf5(self, node: ast.expr) -> bool:
        match node:
            case ast.Call(func=ast.Name(id="File") | ast.Attribute(attr="File")):
                return hdf5.is_file_class(self.visit(node.func))
        return False

    def _on_ImportFrom(self, node: ast.ImportFrom) -> None:
        if node.level or node.module not in sys.modules:
            raise NoPlan("it may import a module")
        self.fits_snapshot = False
        module: types.ModuleType = sys.modules[node.module]
        for alias in node.names:
            self._scope.variables[alias.asname or alias.name] = attribute(module, alias.name)

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._scope.variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            for member, part in zip(target.elts, unpack(value), strict=True):
                self._assign(member, part)
        elif isinstance(target, ast.Subscript):
            self._store(self.visit(target.value), target.slice, value)
        else:
            raise NoPlan("it changes something outside the method")

    def _store(self, holder: Any, key: ast.expr, value: Any) -> None:
        """Runs `holder[key] = value`."""
        if type(holder) is not Local or type(holder.members) is not dict:
            raise NoPlan("it changes something outside the method")
        self._check_changeable(holder)
        holder.members[self._key(key)] = value


@functools.lru_cache(maxsize=1024)
def _stored_into(statement: ast.stmt) -> str | None:
    """The `name` of `name[key] = value`, if that calls nothing which could keep a view of it."""
    match statement:
        case ast.Assign(targets=[ast.Subscript(value=ast.Name(id=name))], value=value):
            if any(getattr(node, "id", None) == name for node in ast.walk(value)):
                return None  # torch refuses some copies within one tensor.
            called = [node.func for node in ast.walk(statement) if type(node) is ast.Call]
            return name if all(getattr(each, "id", None) == "len" for each in called) else None
    return None


def unpack(value: Any) -> list[Any]:
    """Returns the members of each sample's tuple or list."""
    members = value.members if type(value) is Local else value
    if type(members) in (tuple, list):
        return list(members)
    if type(value) is Objects and {tuple, list}.issuperset(map(type, value.items)):
        return [Objects(list(column)) for column in zip(*value.items, strict=True)]
    raise refusal(value)
