"""Counts InstCount's and Autophase's features in a module's text, which is quicker than its API."""

import re
from collections import Counter

OPCODES = """
ret br switch indirectbr invoke resume unreachable cleanupret catchret catchswitch callbr fneg add
fadd sub fsub mul fmul udiv sdiv fdiv urem srem frem shl lshr ashr and or xor alloca load store
getelementptr fence cmpxchg atomicrmw trunc zext sext fptoui fptosi uitofp sitofp fptrunc fpext
ptrtoint inttoptr bitcast addrspacecast cleanuppad catchpad icmp fcmp phi call select userop1
userop2 va_arg extractelement insertelement shufflevector extractvalue insertvalue landingpad freeze
""".split()  # noqa: SIM905
AUTOPHASE = """
BBNumArgsHi BBNumArgsLo onePred onePredOneSuc onePredTwoSuc oneSuccessor twoPred twoPredOneSuc
twoEach twoSuccessor morePreds BB03Phi BBHiPhi BBNoPhi BeginPhi BranchCount returnInt CriticalCount
NumEdges const32Bit const64Bit numConstZeroes numConstOnes UncondBranches binaryConstArg ashr add
alloca and BlockMid BlockLow bitcast br call getelementptr icmp lshr load mul or phi ret sext select
shl store sub trunc xor zext TotalBlocks TotalInsts TotalMemInst TotalFuncs ArgsPhi testUnary
""".split()  # noqa: SIM905

_NAME = r'(?:"[^"]*"|[\w.$-]+)'
_OPCODE = re.compile(rf"\n  (?:%{_NAME} = )?(?:\w*tail )?([a-z_]+)")
_LABEL = re.compile(_NAME)
_TARGET = re.compile(rf"label %({_NAME})")
_CONSTANT = re.compile(r" i(\d+) (?:noundef |signext |zeroext )*(-?\d+)\b")
_BINARY_CONSTANT = re.compile(
    r"= (?:f?add|f?sub|f?mul|[usf]div|[usf]rem|shl|[la]shr|and|x?or) "
    r"(?:\w+ )*i(\d+) (?:%\S+ )?(-?\d+)\b"
)
_COMPARED_CONSTANT = re.compile(r"= icmp (?:\w+ )*i(\d+) %\S+ (-?\d+)\b")
_RETURNS_INT = re.compile(r" call (?:\w+ |range\([^)]*\) )*i\d+ ")
_MEMORY = "alloca", "call", "getelementptr", "invoke", "load", "store"
_UNARY = "alloca", "load", "fneg", "freeze", "va_arg", "extractvalue", *OPCODES[37:50]
_BY_EDGES = {
    (1, 1): "onePredOneSuc",
    (1, 2): "onePredTwoSuc",
    (2, 1): "twoPredOneSuc",
    (2, 2): "twoEach",
}


def bodies(module: str) -> list[str]:
    """Return the text of each defined function's body, with a newline before every line."""
    return [text[text.index("\n") : text.index("\n}")] for text in module.split("\ndefine ")[1:]]


def instcount(functions: list[str]) -> list[int]:
    """Return the numbers of instructions, blocks and functions, then a count for each opcode."""
    opcodes = Counter(_OPCODE.findall("".join(functions)))
    blocks = sum(body.count("\n\n") + 1 for body in functions)
    return [opcodes.total(), blocks, len(functions), *(opcodes[name] for name in OPCODES)]


def autophase(functions: list[str]) -> list[int]:
    """Return the features named in `AUTOPHASE`, in that order."""
    text = "".join(functions)
    counts = Counter(_OPCODE.findall(text))
    counts["TotalInsts"] = counts.total()
    counts["TotalFuncs"] = len(functions)
    counts["TotalMemInst"] = sum(counts[name] for name in _MEMORY)
    counts["testUnary"] = sum(counts[name] for name in _UNARY)
    counts["BeginPhi"] = counts["phi"]
    counts["BranchCount"] = counts["br"]
    counts["UncondBranches"] = text.count("\n  br label ")
    counts["returnInt"] = len(_RETURNS_INT.findall(text))
    operands = _BINARY_CONSTANT.findall(text)
    counts["binaryConstArg"] = len(operands)
    operands += _COMPARED_CONSTANT.findall(text)
    for (bits, value), times in Counter(_CONSTANT.findall(text) + operands).items():
        counts[f"const{bits}Bit"] += times
        counts[{"0": "numConstZeroes", "1": "numConstOnes"}.get(value, "")] += times
    for body in functions:
        _count_blocks(body.split("\n\n"), counts)
    return [counts[name] for name in AUTOPHASE]


def _count_blocks(blocks: list[str], counts: Counter[str]) -> None:
    """Add one function's features of basic blocks and edges to `counts`."""
    successors = [_TARGET.findall(block) for block in blocks]
    predecessors = Counter(target for targets in successors for target in targets)
    found = []  # a feature's name for each block that has it, or "" where none applies
    for block, targets in zip(blocks, successors, strict=True):
        label = _LABEL.match(block)  # the entry has none here, and nothing leads to it
        entries = predecessors[label[0]] if label else 0
        exits = len(targets)
        phis = block.count(" = phi ")
        size = block.count("\n  ") - block.count("\n    ") - block.count("\n  ]")
        arguments = phis * entries
        found += [
            ("", "onePred", "twoPred", "morePreds")[min(entries, 3)],
            ("", "oneSuccessor", "twoSuccessor", "")[min(exits, 3)],
            _BY_EDGES.get((entries, exits), ""),
            "BBHiPhi" if phis > 3 else "BB03Phi" if phis else "BBNoPhi",
            "BBNumArgsHi" if arguments > 5 else "BBNumArgsLo" if arguments else "",
            "BlockLow" if size < 15 else "BlockMid" if size <= 500 else "",
        ]
        counts["ArgsPhi"] += arguments
        if exits > 1:
            counts["CriticalCount"] += sum(predecessors[target] > 1 for target in targets)
    counts.update(found)
    counts["TotalBlocks"] += len(blocks)
    counts["NumEdges"] += predecessors.total()
