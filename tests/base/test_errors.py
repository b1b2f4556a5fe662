import pickle

import pytest

from jaxllm.base.errors import Aborted, InvalidArgument, JaxllmError


def test_an_error_has_the_code_of_its_class_and_no_param():
    errors = [kind("text") for kind in (JaxllmError, InvalidArgument, Aborted)]
    assert [(error.param, error.code) for error in errors] == [(None, "error"), (None, "invalid"), (None, "aborted")]


@pytest.mark.parametrize("clone", [JaxllmError.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_a_copy_keeps_all_but_the_traceback(clone):
    with pytest.raises(InvalidArgument) as caught:
        raise InvalidArgument("text", param="prompt", code="narrow")
    twin = clone(caught.value)
    assert (type(twin), str(twin), twin.param, twin.code) == (InvalidArgument, "text", "prompt", "narrow")
    assert twin.__traceback__ is None
