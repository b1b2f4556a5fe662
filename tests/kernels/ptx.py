"""Runs the PTX that Mosaic GPU makes of a kernel, with no card: all threads of a grid at once, in NumPy.

It knows the instructions that our kernels compile to, as NVIDIA's PTX manual defines them. A read or write outside an
array, or one that is not aligned, fails as it would on a card.
"""

import math
import operator
import re

import ml_dtypes
import numpy as np

THREADS, WARP = 128, 32
_TYPES = {
    **{f"{kind}{bits}": f"{code}{bits // 8}" for kind, code in ("bu", "uu", "si", "ff") for bits in (8, 16, 32, 64)},
    "bf16": ml_dtypes.bfloat16,
    "pred": "u1",
}
_ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{
        "and": operator.and_,
        "or": operator.or_,
        "min": np.minimum,
        "max": np.maximum,
        "copysign": lambda a, b: np.copysign(b, a),
    },
    **{"ex2": np.exp2, "rcp": np.reciprocal, "div": np.divide, "mad": lambda a, b, c: a * b + c},
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Grid:
    def __init__(self, grid, parameters):
        """`parameters` are contiguous arrays. Array n starts at the address n << 40."""
        threads = np.arange(math.prod(grid) * THREADS, dtype=np.uint64)
        blocks = np.unravel_index(np.arange(len(threads)) // THREADS, grid)
        self.arrays, self.lane = [array.reshape(-1).view(np.uint8) for array in parameters], np.int64(threads % WARP)
        self.registers = {"%tid.x": threads % THREADS}
        self.registers |= {f"%ctaid.{axis}": np.uint64(place) for axis, place in zip("zyx", blocks, strict=True)}

    def run(self, ptx):
        """Threads that have parted wait for those that are further behind in the text."""
        lines = [line.split("//")[0].strip() for line in ptx[ptx.index(".entry") :].split(".section")[0].splitlines()]
        lines = [line for line in lines if re.match(r"[@a-z].*;$|\$\w+:$", line)]
        labels = {line[:-1]: index for index, line in enumerate(lines) if line.endswith(":")}
        places = np.zeros(len(self.lane), int)
        while (place := places.min()) < len(lines):
            self.active = places == place
            places[self.active] += 1
            if not (found := re.match(r"(?:@(!?)(%\w+)\s+)?([a-z][\w.:]*)\s*(.*);", lines[place])):
                continue
            negated, guard, instruction, operands = found.groups()
            if guard:
                self.active &= (self.read(guard, "pred") == 1) != bool(negated)
            name, *words = instruction.split(".")
            operands = re.findall(r"\{[^}]*\}|[^,\s]+", operands)
            if name in ("bra", "ret"):
                places[self.active] = labels[operands[0]] if operands else len(lines)
            elif name in _ARITHMETIC:
                self.arithmetic(name, words, *operands)
            elif name not in ("bar", "fence", "elect"):  # of Mosaic's preamble, for features that we do not use
                with np.errstate(all="ignore"):
                    getattr(self, f"do_{name}")(words, *operands)

    def read(self, operand, kind):
        dtype = np.dtype(_TYPES[kind])
        if operand.startswith("{"):
            parts = _names(operand)
            bits = dtype.itemsize * 8 // len(parts)
            value = sum(np.uint64(self.read(part, f"b{bits}")) << np.uint64(bits * i) for i, part in enumerate(parts))
        elif operand.startswith("%"):
            value = self.registers.get(operand, np.zeros(len(self.lane), np.uint64))
        else:
            number = int(operand[2:], 16) if operand[:2] == "0f" else int(operand.rstrip("U"), 0)
            value = np.full(len(self.lane), number % (2 if kind == "pred" else 2**64), np.uint64)
        return value.astype(f"u{dtype.itemsize}").view(dtype)

    def write(self, operand, value):
        bits = np.uint64(value.astype(np.int64) if value.dtype.kind in "ib" else value.view(f"u{value.itemsize}"))
        for index, name in enumerate(names := _names(operand)):
            part = bits >> np.uint64(index * value.itemsize * 8 // len(names))
            self.registers[name] = np.where(self.active, part, self.registers.get(name, np.uint64(0)))

    def arithmetic(self, name, words, out, *operands):
        if words[-1] == "f32x2":
            return self.in_halves(lambda *names: self.arithmetic(name, ["f32"], *names), out, *operands)
        kind = words[-1]
        values = [self.read(operand, kind) for operand in operands]
        if "wide" in words:
            wide = kind[0] + str(2 * int(kind[1:]))
            values = [*(x.astype(_TYPES[wide]) for x in values[:2]), *(self.read(x, wide) for x in operands[2:])]
        with np.errstate(all="ignore"):
            if "hi" in words:
                product = values[0].astype(object) * values[1].astype(object) >> int(kind[1:])
                return self.write(out, product.astype(values[0].dtype))
            self.write(out, _ARITHMETIC[name](*values))

    def do_mov(self, words, out, x):
        self.write(out, self.read(x, words[-1]))

    do_cvta = do_mov

    def do_not(self, words, out, x):
        self.write(out, self.read(x, words[-1]) == 0 if words[-1] == "pred" else ~self.read(x, words[-1]))

    def do_shl(self, words, out, x, by):
        self.write(out, (x := self.read(x, words[-1])) << np.minimum(self.read(by, "u32"), 64).astype(x.dtype))

    def do_shr(self, words, out, x, by):
        self.write(out, (x := self.read(x, words[-1])) >> np.minimum(self.read(by, "u32"), 64).astype(x.dtype))

    def do_bfe(self, words, out, x, start, length):
        assert words[-1][0] == "u"
        self.write(out, self.read(x, words[-1]) >> int(start) & (1 << int(length)) - 1)

    def do_prmt(self, words, out, low, high, selector):
        both, result = self.read(f"{{{low},{high}}}", "b64"), 0
        for index in range(4):
            choice = np.uint64(self.read(selector, "u32") >> 4 * index)
            byte = both >> 8 * (choice & 7) & 255
            result |= np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * index
        self.write(out, np.uint32(result))

    def in_halves(self, do, out, *operands):
        for index, operand in enumerate(operands):
            self.write(f"{{%low{index},%high{index}}}", self.read(operand, "b64"))
        for half in ("%low", "%high"):
            do(half, *(f"{half}{index}" for index in range(len(operands))))
        self.write(out, self.read("{%low,%high}", "b64"))

    def do_fma(self, words, out, *operands):
        if words[-1] == "f32x2":
            return self.in_halves(lambda *names: self.do_fma([*words[:-1], "f32"], *names), out, *operands)
        a, b, c = (np.float64(self.read(operand, words[-1])) for operand in operands)
        nearest = np.float32(exact := a * b + c)
        self.write(
            out, np.where(nearest > exact, np.nextafter(nearest, -np.inf), nearest) if "rm" in words else nearest
        )

    def do_selp(self, words, out, a, b, which):
        self.write(out, np.where(self.read(which, "pred") == 1, self.read(a, words[-1]), self.read(b, words[-1])))

    def do_setp(self, words, out, a, b, other=None):
        found = _COMPARISONS[words[0]](self.read(a, words[-1]), self.read(b, words[-1]))
        if other:
            found = _ARITHMETIC[words[1]](found, (self.read(other.lstrip("!"), "pred") == 1) != (other[0] == "!"))
        self.write(out, found)

    def do_cvt(self, words, out, *operands):
        to, kind = words[-2:]
        values = [self.read(operand, kind).astype(_TYPES[to.removesuffix("x2")]) for operand in operands]
        if to.endswith("x2"):
            return self.write(out, np.stack(values[::-1], axis=1).view(np.uint32)[:, 0])
        self.write(out, np.clip(np.nan_to_num(values[0]), 0, 1) if "sat" in words else values[0])

    def do_shfl(self, words, out, x, lane, *_):
        lanes = {"bfly": self.lane ^ int(lane), "idx": int(lane)}[words[1]]
        self.write(out, self.read(x, "b32")[np.arange(len(self.lane)) - self.lane + lanes])

    def do_mma(self, words, out, *operands):
        assert words == ["sync", "aligned", "m16n8k16", "row", "col", "f32", "bf16", "bf16", "f32"]
        assert (self.active.reshape(-1, WARP).sum(axis=1) % WARP == 0).all(), "a warp must be whole here"
        # [warp, lane // 4, lane % 4, register, half]
        a, b, c = (np.stack([self.read(x, "b32") for x in _names(operand)], axis=1) for operand in operands)
        a, b = (np.float64(x.view(ml_dtypes.bfloat16)).reshape(-1, 8, 4, x.shape[1], 2) for x in (a, b))
        # The left side's registers go down the rows first, and then along k. A sum's go along a row first.
        product = np.einsum("wgtkrh,wntkh->wgrn", a.reshape(-1, 8, 4, 2, 2, 2), b)
        found = product.reshape(-1, 8, 2, 4, 2).swapaxes(2, 3).reshape(-1, 4) + c.view(np.float32)
        for name, column in zip(_names(out), np.float32(found).T, strict=True):
            self.write(name, column.copy())

    def do_ld(self, words, out, address):
        if words[0].startswith("param"):
            return self.write(out, np.full(len(self.lane), int(re.search(r"(\d+)\]", address)[1]) << 40, np.uint64))
        dtype, names = np.dtype(_TYPES[words[-1]]), _names(out)
        values = np.zeros((len(self.lane), len(names)), dtype)
        array, places = self._places(address, len(names) * dtype.itemsize)
        values[self.active] = array[places].view(dtype)
        for name, column in zip(names, values.T, strict=True):
            self.write(name, column.copy())

    def do_st(self, words, address, x):
        values = np.stack([self.read(name, words[-1]) for name in _names(x)], axis=1)[self.active].view(np.uint8)
        array, places = self._places(address, values.shape[1])
        array[places] = values

    def _places(self, address, size):
        base, _, offset = address.strip("[]").partition("+")
        addresses = self.read(base, "s64")[self.active] + int(offset or 0)
        number = addresses[0] >> 40 if len(addresses) else 0
        array, starts = self.arrays[number], addresses - (number << 40)
        assert ((starts >= 0) & (starts + size <= len(array)) & (starts % size == 0)).all(), (
            f"{address}, array {number}"
        )
        return array, starts[:, None] + np.arange(size)


def _names(operand):
    return [name.strip() for name in operand.strip("{}").split(",")]
