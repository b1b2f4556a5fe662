"""Sizes, rates and times, as people write them."""

import re

from jaxllm.base.declare import refuse


def parse_size(name: str, text: str) -> int:
    """Bytes, from text such as 16GB or 80G (powers of 1000) or 16GiB (powers of 1024)."""
    if match := re.fullmatch(r"\s*(\d{1,15}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?)b?|b)\s*", text.lower(), re.ASCII):
        power = " kmgt".index(match[2] or " ")
        if size := round(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return size
    raise refuse(name, "a size with its unit, such as 16GB, 16GiB or 500MB", text)


def parse_rate(name: str, text: str) -> float:
    """Bytes a second. As networks are sold, 1Gbit, 1Gbps and 1Gb/s are bits; 125MB and 125MB/s are bytes.

    A bare 20gb could be either, and is refused.
    """
    unit = r"([kKmMgGtT])((?i:bits?)|bps|b(?=/s)|B)(?:/s)?"
    match = re.fullmatch(rf"\s*(\d{{1,12}}(?:\.\d*)?|\.\d+)\s*{unit}\s*", text, re.ASCII)
    if not match or not (rate := float(match[1]) * 1000 ** " kmgt".index(match[2].lower())):
        raise refuse(name, "a rate with its unit, such as 10Gbit or 125MB", text)
    return rate if match[3] == "B" else rate / 8


def parse_seconds(name: str, text: str) -> float:
    if match := re.fullmatch(r"\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*([muµμ]?)s\s*", text):
        return float(match[1]) * {"": 1, "m": 1e-3}.get(match[2], 1e-6)
    raise refuse(name, "a time with its unit, such as 0.2ms or 50us", text)


def format_size(size: float) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if size >= 0.9995 * 1000**power:
            value = size / 1000**power
            return f"{value:.{2 if value < 9.995 else 1 if value < 99.95 else 0}f} {unit}"
    return f"{size:.0f} B"
