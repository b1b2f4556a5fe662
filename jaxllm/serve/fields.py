"""Reads a JSON object into declared fields, and refuses those that would change the result if they were ignored."""

import difflib
import reprlib
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    PlainValidator,
    StrictBool,
    ValidationError,
    model_validator,
)

from jaxllm.base.declare import refuse
from jaxllm.base.errors import InvalidArgument

_MAX_FIELDS = 256

Unsupported = dict[str, tuple[Any, ...]]  # for each field, the values that ask for nothing


class Fields(BaseModel):
    """Give each field a description that completes "x must be ...", since a refusal is worded from it. Give a list
    `fail_fast`, or a million wrong items make a million errors.
    """

    model_config = ConfigDict(strict=True)

    unsupported: ClassVar[Unsupported] = {}
    # Clients send fields of their own, which are ignored, unless they look like one of these misspelt.
    spellings: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def read(cls, values: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _refusal(cls, values, error.errors(include_url=False)[0]) from None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, values: dict[str, Any]) -> dict[str, Any]:
        if len(values) > _MAX_FIELDS:
            raise InvalidArgument(f"the request has {len(values)} fields; give at most {_MAX_FIELDS}")
        # Many JSON writers have one kind of number, and so write 8 as 8.0.
        values = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in without_nulls(values).items()
        }
        for name in [name for name in values if name in cls.unsupported or name not in cls.__pydantic_fields__]:
            if name in cls.unsupported:
                if values[name] not in cls.unsupported[name]:
                    raise not_supported(name, values[name])
            elif close := difflib.get_close_matches(name[:64].lower(), cls.spellings, 1, 0.88):
                raise InvalidArgument(f"unknown field {reprlib.repr(name)}; did you mean {close[0]}?", param=name)
        return cls.respell(values)

    @classmethod
    def respell(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Turn other ways to write a field into the declared one."""
        return values


def without_nulls(value: Any) -> Any:
    """A null stands for a field that is left out."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


Flag = Annotated[StrictBool, Field(description="true or false")]
OBJECT = BeforeValidator(without_nulls), Field(description="an object")
AnyObject = Annotated[InstanceOf[dict], *OBJECT]


def integer_field(default: Any, low: int, high: int = 2**31 - 1) -> Any:
    return Field(default, ge=low, le=high, description=f"an integer from {low} to {high}")


def shown_as(kind: Any) -> PlainValidator:
    """For a field whose value is checked where it is used. The type is only for the schema."""
    return PlainValidator(lambda value: value, json_schema_input_type=kind)


def not_supported(name: str, value: Any) -> InvalidArgument:
    return InvalidArgument(f"{name} is not supported here, got {reprlib.repr(value)}; leave it out", param=name)


def _refusal(model: Any, value: Any, error: Any) -> InvalidArgument:
    """pydantic's error in our words: the path to the field, what it must be, and what it was."""
    if isinstance(ours := error.get("ctx", {}).get("error"), InvalidArgument):
        return ours
    path: list[str] = []
    expected = ""
    for key in error["loc"]:
        if isinstance(key, int):
            name, found = f"{'.'.join(path)}[{key}]", reprlib.repr(value[key])
            return InvalidArgument(f"{'.'.join(path)} must be {expected}, but {name} is {found}", param=name)
        if not (field := getattr(model, "model_fields", {}).get(key)):  # the key names a branch of a union
            break
        path.append(key)
        model, value, expected = field.annotation, value.get(key), field.description
    return refuse(".".join(path), expected, value)
