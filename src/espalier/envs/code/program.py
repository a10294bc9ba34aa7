"""Finds the program in a reply. It is only parsed here, never run."""

import ast
import re
import textwrap
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from espalier.chat.messages import split_thinking
from espalier.envs.grade import ForkSafeSemaphore

_MOST_BLOCKS, _LONGEST_BLOCK = 16, 20_000
_FENCE = re.compile(r"(?:^[ \t]*(?:```+|~~~+)|```(?=py))[ \t]*([\w+-]*)[ \t]*\r?$", re.MULTILINE)
_DEFINITION = re.compile(
    r"^[ \t]*(?:(?:async[ \t]+)?def|class)[ \t]+(\w+)|^[ \t]*(\w+)[ \t]*=[ \t]*lambda\b", re.MULTILINE
)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_parsing = ForkSafeSemaphore(1)


@contextmanager
def parsing() -> Iterator[None]:
    """Without Python's warnings about the source, whose filter all threads share."""
    with _parsing, warnings.catch_warnings(action="ignore"):
        yield


def extract_program(response: str, wanted: Collection[str] = ()) -> str:
    """The last block that defines a `wanted` name, or else anything, amid what the other blocks set up."""
    text = split_thinking(response)[1] if "think>" in response else response
    if not (blocks := _blocks(text)):
        return re.sub(r"\A(?:[A-Z][^\n=(]* [^\n=(]*[.:!]\s*\n)+", "", text)  # such as "Here is the code:"
    defined = [{"".join(name) for name in _DEFINITION.findall(block)} for block in blocks]
    defining = [i for i, names in enumerate(defined) if any(name[:4].lower() != "test" for name in names)]
    main = max([i for i, names in enumerate(defined) if names & {*wanted}] or defining or [len(blocks) - 1])
    before, after = blocks[:main][-_MOST_BLOCKS:], [blocks[i] for i in defining if i > main][:_MOST_BLOCKS]
    return "".join([*map(_support, before), blocks[main], *(f"\n{_support(block)}" for block in after)])


def ignores_arguments(program: str, names: Collection[str]) -> bool:
    """Whether it defines functions by these names, and none reads what it is given."""
    functions: dict[str, ast.FunctionDef | ast.Lambda] = {}
    for statement in _statements(program):
        match statement:
            case ast.FunctionDef(name=name):
                functions[name] = statement
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda() as function):
                functions[name] = function
    tested = [function for name, function in functions.items() if name in names]
    return bool(tested) and not any(
        names_in(function) & {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        for function in tested
    )


def names_in(tree: ast.AST, use: type[ast.expr_context] = ast.expr_context) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, use)}


def _blocks(text: str) -> list[str]:
    fences, blocks = list(_FENCE.finditer(text)), []
    if len(fences) % 2 and not fences[0][1] and _DEFINITION.search(text[: fences[0].start()]):
        blocks.append(text[: fences.pop(0).start()])  # the prompt opened the fence
    for opening, closing in zip(fences[::2], [*fences[1::2], None], strict=False):
        if opening[1].lower() in ("", "py", "python", "python3"):
            blocks.append(textwrap.dedent(text[opening.end() : closing.start() if closing else None]))
    return blocks


def _support(block: str) -> str:
    """A block without what only tries its functions out. As it may be a draft, any statement may fail."""
    body = _statements(block)
    functions = {statement.name: statement for statement in body if isinstance(statement, DEFINITIONS)}
    needed = {name for function in functions.values() for name in names_in(function)} | functions.keys()
    variables = needed & {
        name for s in body if not isinstance(s, DEFINITIONS) for name in names_in(s, ast.Store)
    }
    kept: list[ast.stmt] = []
    for statement in body:
        called = {ast.unparse(node.func) for node in ast.walk(statement) if isinstance(node, ast.Call)}
        is_trial = called & {*functions, "print", "input"} and not names_in(statement) & variables
        if isinstance(statement, ast.ImportFrom) and statement.module == "__future__":
            kept.append(statement)
        elif isinstance(statement, DEFINITIONS) or not is_trial:
            kept.append(ast.Try([statement], [ast.ExceptHandler(None, None, [ast.Pass()])], [], []))
    return "".join(f"{ast.unparse(statement)}\n" for statement in kept)


def _statements(block: str) -> list[ast.stmt]:
    """None of a block that does not compile, or is too long or deep to handle."""
    if len(block) > _LONGEST_BLOCK:
        return []
    try:
        with parsing():
            compile(tree := ast.parse(block), "<block>", "exec")
            ast.unparse(tree)
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        return []
    return tree.body
