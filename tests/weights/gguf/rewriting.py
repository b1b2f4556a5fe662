"""A sample, written again by the gguf package with some changes."""

import functools

import gguf

from tests.weights.gguf.originals import MIXED

read = functools.cache(gguf.GGUFReader)


def rewrite(target, sample=MIXED, metadata=None, tensors=None, **options):
    """`tensors` has (array, type) by name. None in place of that, or of a value in `metadata`, removes it."""
    reader, changes = read(sample), dict(metadata or {})
    target.parent.mkdir(parents=True, exist_ok=True)
    architecture = changes.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(target, architecture, **options)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", *changes):
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in changes.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in ({t.name: (t.data, t.tensor_type) for t in reader.tensors} | (tensors or {})).items():
        if tensor:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def stored(name, sample=MIXED):
    return next(tensor for tensor in read(sample).tensors if tensor.name == name)
