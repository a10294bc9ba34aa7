"""The share of its tests that a program passes, each proved to have run."""

import ast
import builtins
import functools
import re
import secrets
import textwrap
from collections.abc import Sequence
from types import CodeType

from espalier.base.errors import InputError, Unscored
from espalier.envs.code import runner
from espalier.envs.code.program import DEFINITIONS, extract_program, names_in, parsing
from espalier.envs.grade import Grade, run_grader
from espalier.sandbox import bubblewrap
from espalier.sandbox.bubblewrap import Limits


def grade_code(
    response: str,
    tests: Sequence[str],
    *,
    setup: str = "",
    limits: Limits = Limits(),  # noqa: B008
    imports: Sequence[str] | None = None,
) -> Grade:
    """Run the response's program in a sandbox, then `setup`, then each test.

    `imports` names the only modules that the program may import. Raises `InputError` if there is no
    sandbox, or if a test is not Python.
    """
    return run_tests(find_program(response, setup, tests), tests, setup, limits, imports)[0]


def find_program(response: str, setup: str, tests: Sequence[str]) -> str:
    return extract_program(response, compile_tests(setup, tuple(tests))[2])


def run_tests(
    program: str, tests: Sequence[str], setup: str, limits: Limits, imports: Sequence[str] | None
) -> tuple[Grade, list[bool]]:
    """The grade, and whether each test passed."""
    bubblewrap.require_sandbox()
    prepared, compiled, names = compile_tests(setup, tuple(tests))
    none = [False] * len(tests)
    if not tests or not program.strip():
        return Grade(0.0, "no program" if tests else "no tests"), none
    own = names & vars(builtins).keys()
    started, *marks = (secrets.token_hex(16).encode() for _ in range(len(tests) + 1))
    job = {
        "program": program,
        "setup": prepared,
        "tests": list(zip(compiled, marks, strict=True)),
        # If the tests name nothing else, the function under test is itself called `sum` or `max`.
        "builtins": sorted(own) if names - own else [],
        "imports": None if imports is None else list(imports),
        "started": started,
    }
    try:
        result = run_grader(runner.__file__, job, limits, started)
    except Unscored as error:
        return Grade(None, str(error)), none
    if result.ending != "exited":
        return Grade(0.0, "out of time" if result.ending == "timeout" else "too much output"), none
    if fault := re.search(rb"\nfault: (\w{1,80})\n\Z", result.stdout):
        return Grade(0.0, f"{fault[1].decode()} before the tests"), none
    passed = [mark in result.stdout for mark in marks]
    first = re.search(rb"\nfailed: (\w{1,80})\n", result.stdout)
    cause = f"; the first failure was {first[1].decode()}" if first else ""
    return Grade(sum(passed) / len(marks), f"{sum(passed)} of {len(marks)} tests passed{cause}"), passed


@functools.lru_cache(maxsize=256)
def compile_tests(setup: str, tests: tuple[str, ...]) -> tuple[CodeType, list[CodeType], set[str]]:
    """The setup, the tests, and the names that they use."""
    names: set[str] = set()
    compiled = []
    for number, source in enumerate((setup, *tests)):
        label = f"test {number}" if number else "the setup"
        try:
            with parsing():
                tree = ast.parse(textwrap.dedent(source).strip())
                tree.body = _asserting(tree.body, label) if number else tree.body
                names |= names_in(tree)
                checked = ast.fix_missing_locations(_CheckComparisons().visit(tree))
                compiled.append(compile(checked, label, "exec", optimize=0))
        except InputError:
            raise
        except (RecursionError, SyntaxError, ValueError) as error:
            raise InputError(f"{label} is not valid Python ({error}). Correct it or remove it.") from None
    return compiled[0], compiled[1:], names


def _asserting(body: list[ast.stmt], label: str) -> list[ast.stmt]:
    """A bare comparison is asserted, and a `test_` function that nothing calls is called."""
    used = {name for statement in body for name in names_in(statement)}
    result: list[ast.stmt] = []
    for statement in body:
        is_bare = isinstance(statement, ast.Expr) and isinstance(
            statement.value, ast.Compare | ast.BoolOp | ast.UnaryOp
        )
        result.append(ast.Assert(statement.value) if is_bare else statement)  # type: ignore[attr-defined]
    for function in (statement for statement in body if isinstance(statement, ast.FunctionDef)):
        if function.name.startswith("test") and function.name not in used and not function.args.args:
            result += ast.parse(f"{function.name}()").body
    idle = (*DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign, ast.Pass)
    if all(isinstance(statement, idle) for statement in result):
        raise InputError(
            f"{label} is empty or only defines things, so any program would pass it. "
            "End it with an assert, or with a call such as check(my_function)."
        )
    return result


class _CheckComparisons(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        check = ast.Name(runner.COMPARED, ast.Load())
        node.left = ast.Call(check, [node.left], [])
        node.comparators = [ast.Call(check, [side], []) for side in node.comparators]
        return node
