"""Running a function's statements once for a whole batch, and those of the functions it calls."""

import ast
import contextlib
import functools
import sys
import types
from typing import Any

from stoker.objects.references import is_users_module
from stoker.planning.attributes import attribute
from stoker.planning.programs import conditions, fillings, hdf5, libraries, pictures
from stoker.planning.programs.accesses import AccessEvaluator, has_shape
from stoker.planning.programs.conditions import Truths
from stoker.planning.programs.expressions import Refused
from stoker.planning.programs.scopes import Scope, bind, plain_syntax
from stoker.planning.programs.values import ATOMS, DictView, Ints, Local, Objects, atoms, refusal
from stoker.planning.reading import FunctionNode
from stoker.planning.refusals import NoPlan

_MAX_DEPTH = 12

#: What running a statement gives: None, or in a tuple what the function returns.
Outcome = tuple[Any] | None


class Evaluator(AccessEvaluator):
    """Runs `__getitem__` for one batch."""

    _depth = 0
    #: The statements of the current block, up to the one that is being run.
    _before: tuple[list[ast.stmt], int] = ([], 0)

    def run(self, scope: Scope, function: FunctionNode) -> Any:
        """Returns the result of a function's body, whose variables begin as in `scope`."""
        caller = vars(self).get("_scope")
        self._scope = scope
        self._depth += 1
        try:
            if isinstance(function, ast.Lambda):
                return self.visit(function.body)
            returned = self._block(function.body)
            return returned and returned[0]
        finally:
            self._scope = caller or scope
            self._depth -= 1

    def _inline(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if self._depth == _MAX_DEPTH:
            raise NoPlan("its calls are nested too deeply")
        self._allocating_call = None
        syntax = plain_syntax(function)
        self._bypass(libraries.bypassed_by(function.__code__))
        is_users = is_users_module(function.__globals__.get("__name__"))
        self.found.has_users_code |= is_users
        scope = Scope(function, bind(function, arguments, keywords, self._reader))
        try:
            return self.run(scope, syntax)
        except Refused as refused:
            if is_users_module(refused.module):
                raise
            # The user's own line says more than a library's.
            raise NoPlan(f"{function.__qualname__}: {refused.why}") from refused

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
            variables[name] = self._run(fillings.overwritten, variables[name], key, value)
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
                    return is_new and self._run(has_shape, self._scope.variables[name])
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
        old = self._scope.read(node.target.id, self._reader)
        if type(old) is not Ints and type(old) not in ATOMS:
            self._run(_check_atoms, old)  # Anything else would be changed in place.
        self._assign(node.target, self._combine(node.op, old, self.visit(node.value)))

    def _on_If(self, node: ast.If) -> Outcome:
        if type(truths := self._truths(node.test)) is bool:
            return self._block(node.body if truths else node.orelse)
        if isinstance(node.body[-1], ast.Raise):
            self._check(truths, False)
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
        names = [name for name in variables if name in others]
        scope.variables = {n: self._merged(truths, variables[n], others[n]) for n in names}
        return None

    def _on_Assert(self, node: ast.Assert) -> None:
        self._check(self._truths(node.test), True)

    def _check(self, truths: Truths, wanted: bool) -> None:
        self.found.is_complete = False  # What a sample that fails it would run has not been seen.
        why = "a sample fails this check"
        if self._is_conditional:
            why = "under a condition on the sample, it has to hold for every sample"
        self._run(conditions.check, truths, wanted, why)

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
        with contextlib.ExitStack() as stack:
            for item in node.items:
                is_new = self._opens_hdf5(item.context_expr)
                value = self.visit(item.context_expr)
                if is_new:
                    self.found.is_complete = False
                    stack.callback(self._run, hdf5.close, value)
                else:
                    stack.callback(self._run, pictures.close, self._run(pictures.file_of, value))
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
        module: types.ModuleType = sys.modules[node.module]
        for alias in node.names:
            self._scope.variables[alias.asname or alias.name] = self._reader.read(
                attribute, module, alias.name
            )

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._scope.variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            fields = value if type(value) is Local else self._run(unpacked, value)
            for member, part in zip(target.elts, unpack(fields), strict=True):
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


def _check_atoms(count: int, value: Any) -> None:
    atoms(value, count)


def unpacked(count: int, value: Any) -> Local:
    """Returns `unpack` of a value as a tuple."""
    return Local(tuple(unpack(value)))


def unpack(value: Any) -> list[Any]:
    """Returns the members of each sample's tuple or list."""
    members = value.members if type(value) is Local else value
    if type(members) in (tuple, list):
        return list(members)
    if type(value) is Objects and {tuple, list}.issuperset(map(type, value.items)):
        return [Objects(list(column)) for column in zip(*value.items, strict=True)]
    raise refusal(value)
