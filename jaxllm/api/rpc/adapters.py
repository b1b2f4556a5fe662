"""A client's methods for the adapters of its servers."""

import abc
import os
from collections.abc import Mapping
from typing import Any

from jaxllm.api.rpc import inference_pb2 as pb
from jaxllm.api.rpc.wire import pack_text
from jaxllm.api.rpc.wire_arrays import pack_tensor
from jaxllm.base.adapter_options import adapter_name, adapter_source
from jaxllm.base.arrays import to_host


class RemoteAdapters(abc.ABC):
    def add_adapter(self, name: str, source: str | os.PathLike | Mapping[str, Any]) -> None:
        """As `LLM.add_adapter`, on every server. A folder is one of the server's, whose operator must allow it."""
        request = pb.AddAdapterRequest(name=adapter_name("name", name))
        if isinstance(source := adapter_source("source", source), Mapping):
            for key, array in source.items():
                request.arrays[pack_text(str(key), "source")].CopyFrom(pack_tensor(to_host(array, key)))
        else:
            request.source = pack_text(os.fspath(source), "source")
        self._call_all("AddAdapter", request)

    def remove_adapter(self, name: str) -> None:
        self._call_all("RemoveAdapter", pb.RemoveAdapterRequest(name=adapter_name("name", name)))

    @abc.abstractmethod
    def _call_all(self, method: str, request: Any) -> None: ...
