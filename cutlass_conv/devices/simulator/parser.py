"""PTX text to functions, statements and declarations. It gives no instruction a meaning."""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass, field

_MOST_BYTES = 2**28  # of one variable
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_LINKAGE = r"(?:\.(?:visible|extern|weak|common)\s+)*"
_NAME = r"[A-Za-z_$%][\w$]*"
_ITEM = re.compile(
    rf"""\s*(?:
        (?P<open>\{{) | (?P<close>\}}) | (?P<label>{_NAME})\s*:(?!:)
      | (?P<remark>\.(?:version|target|address_size|loc|file)\b[^\n]*|\.section\b[^}}]*\}}|;)
      | (?P<function>{_LINKAGE}\.(?:entry|func)\b[^{{;]*[{{;])
      | (?P<directive>\.[^;]*);
      | (?P<statement>(?:@(?P<guard>!?\s*{_NAME})\s+)?
            (?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*));
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(
    rf"{_LINKAGE}\.(entry|func)\s*(?:\((.*?)\))?\s*({_NAME})\s*(?:\((.*?)\))?(.*)[{{;]", re.DOTALL
)
_DECLARATION = re.compile(
    rf"({_LINKAGE})\.(reg|param|shared|local|global|const)\b((?:\s*\.\w+(?:\s+\d+)?)+)\s*(.+)",
    re.DOTALL,
)
_DECLARATOR = re.compile(rf"({_NAME})\s*(?:<(\d+)>)?((?:\s*\[\d*\])*)\s*(?:=(.*))?", re.DOTALL)
_PIECE = re.compile(r"\s*((?:\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,{\[(])+)(?:,|$)")
_INTEGER = re.compile(r"([-+]?)\s*(0[xX][\da-fA-F]+|0[bB][01]+|0[0-7]*|[1-9]\d*)U?")


class PtxError(Exception):
    """PTX that is malformed, or that the simulator cannot run."""

    def __init__(self, reason: str, line: int = 0) -> None:
        super().__init__(reason)
        self.line = line


@dataclass(eq=False)
class Variable:
    """A register, a numbered run of registers, or something in memory."""

    name: str
    space: str
    type: str
    size: int
    alignment: int
    count: int | None = None  # in `%r<count>`
    is_extern: bool = False
    contents: bytes = b""


@dataclass(eq=False)
class Label:
    position: int  # of the statement that follows
    targets: tuple[str, ...] = ()  # if it names a .branchtargets list


@dataclass(eq=False)
class Scope:
    """What one pair of braces declares. Inline assembly repeats names in scopes of their own."""

    parent: Scope | None
    names: dict[str, Variable | Label] = field(default_factory=dict)
    runs: dict[str, Variable] = field(default_factory=dict)

    def find(self, name: str) -> Variable | Label | None:
        stem = name.rstrip("0123456789")
        scope: Scope | None = self
        while scope is not None:
            if name in scope.names:
                return scope.names[name]
            run = scope.runs.get(stem)
            if run is not None and stem != name and int(name[len(stem) :]) < (run.count or 0):
                return run
            scope = scope.parent
        return None


@dataclass
class Statement:
    opcode: str
    operands: list[str]
    guard: str | None
    scope: Scope
    line: int


@dataclass
class Function:
    name: str
    is_entry: bool
    results: list[Variable]
    params: list[Variable]
    tuning: dict[str, tuple[int, ...]]  # .maxntid and the like
    body: list[Statement] = field(default_factory=list)


def parse(text: str) -> dict[str, Function]:
    """The functions that `text` defines."""
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text).rstrip()
    functions: dict[str, Function] = {}
    module = scope = Scope(None)
    body: list[Statement] = []
    position, counted, line = 0, 0, 1
    while position < len(text):
        item = _ITEM.match(text, position)
        kind = item.lastgroup if item else None
        start = item.start(kind) if item and kind else len(text) - len(text[position:].lstrip())
        line, counted = line + text.count("\n", counted, start), start
        if item is None or (scope is module and kind in ("statement", "label", "open", "close")):
            raise PtxError("malformed PTX", line)
        position = item.end()
        try:
            if kind == "statement":
                operands = split(item["operands"])
                body.append(Statement(item["opcode"], operands, item["guard"], scope, line))
            elif kind == "open":
                scope = Scope(scope)
            elif kind == "close":
                scope = scope.parent or module
            elif kind == "label":
                scope.names[item[kind]] = Label(len(body))
            elif kind == "directive":
                _directive(item[kind], scope)
            elif kind == "function" and item[kind].endswith("{"):
                if scope is not module:
                    raise PtxError("malformed PTX: the function before this one is not closed")
                scope = Scope(module)
                function = _function(item[kind], scope)
                functions[function.name], body = function, function.body
        except PtxError as error:
            raise PtxError(str(error), line) from None
    if scope is not module:
        raise PtxError("malformed PTX: it ends inside a function", line)
    return functions


def split(text: str) -> list[str]:
    """The parts of a list, at the commas that are outside any brackets."""
    pieces, position, text = [], 0, text.strip()
    while position < len(text):
        piece = _PIECE.match(text, position)
        if piece is None or not piece[1].replace("!", "").strip():
            raise PtxError(f"malformed PTX: cannot read the list {text!r}")
        pieces.append(piece[1].strip())
        position = piece.end()
    return pieces


def bits_of(type_name: str) -> int:
    if (found := re.fullmatch(r"(?:[bsuf]|bf|tf)(8|16|32|64)(x2)?", type_name)) is None:
        raise PtxError(f"the type .{type_name} is not supported")
    return int(found[1]) * (2 if found[2] else 1)


def literal(text: str, type_name: str) -> int | None:
    """The bits of a constant as a value of the type, or None if `text` is not a constant."""
    width = 32 if type_name == "pred" else bits_of(type_name)
    is_float = type_name in ("f32", "f64")
    value: float
    if found := _INTEGER.fullmatch(text):
        digits = found[2]
        value = int(found[1] + digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
        if not is_float:
            return (-bool(value) if type_name == "pred" else int(value)) % 2**width
    elif re.fullmatch(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}", text):
        if 4 * len(text[2:]) == width:
            return int(text[2:], 16)
        (value,) = struct.unpack(">" + text[1].lower(), bytes.fromhex(text[2:]))
    elif re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?", text):
        value = float(text)
    else:
        return None
    if width < 32:
        raise PtxError(f"the constant {text} cannot be a .{type_name}")
    return int.from_bytes(struct.pack("<f" if width == 32 else "<d", value), "little")


def _function(header: str, scope: Scope) -> Function:
    if (found := _HEADER.fullmatch(header)) is None:
        raise PtxError("malformed PTX: cannot read this function's header")
    results, params = (
        [variable for text in split(listed or "") for variable in _declare(text, scope)]
        for listed in (found[2], found[4])
    )
    tuning = {
        name: tuple(map(int, re.findall(r"\d+", numbers)))
        for name, numbers in re.findall(r"\.(\w+)([\d,\s]*)", found[5])
    }
    return Function(found[3], found[1] == "entry", results, params, tuning)


def _directive(text: str, scope: Scope) -> None:
    if text.startswith(".branchtargets"):
        label = next(reversed(scope.names.values()), None)
        if not isinstance(label, Label):
            raise PtxError("malformed PTX: .branchtargets has no label")
        label.targets = tuple(split(text.removeprefix(".branchtargets")))
    elif not text.startswith(".pragma"):
        _declare(text, scope)


def _declare(text: str, scope: Scope) -> list[Variable]:
    if (found := _DECLARATION.fullmatch(text)) is None:
        raise PtxError(f"the directive {text.split()[0]} is malformed or not supported")
    attributes = dict(re.findall(r"\.(\w+)\s*(\d*)", found[3]))
    alignment = int(attributes.pop("align", 0) or 0)
    if "ptr" in attributes:  # what follows it describes the pointee
        attributes, alignment = dict([next(iter(attributes.items()))]), 0
    if len(attributes) != 1:
        raise PtxError(f"a variable of the kind {found[3].strip()} is not supported")
    (type_name,) = attributes
    element = 4 if type_name == "pred" else bits_of(type_name) // 8
    variables = []
    for declarator in split(found[4]):
        if (parts := _DECLARATOR.fullmatch(declarator)) is None:
            raise PtxError(f"malformed PTX: cannot read the declaration of {declarator!r}")
        contents = b""
        for item in re.findall(r"[^{},\s]+", parts[4] or ""):
            if (bits := literal(item, type_name)) is None:
                raise PtxError(f"the initial value {item} is not supported")
            contents += bits.to_bytes(element, "little")
        extents = re.findall(r"\[(\d*)\]", parts[3])
        size = max(element * math.prod(int(extent or 0) for extent in extents), len(contents))
        if max(size, alignment) > _MOST_BYTES:
            raise PtxError(f"the size or alignment of {parts[1]} is above {_MOST_BYTES} bytes")
        count = int(parts[2]) if parts[2] else None
        layout = (size, alignment or element, count, ".extern" in found[1], contents)
        variable = Variable(parts[1], found[2], type_name, *layout)
        if count is None:
            scope.names[variable.name] = variable
        else:
            scope.runs[variable.name] = variable
        variables.append(variable)
    return variables
