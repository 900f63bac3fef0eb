"""An engine with the calls of SGLang's `Engine`, written from the source of release 1.0.1.

It is as strict as the stricter of 0.5.12 and 1.0.1. Where SGLang would end its process or read
memory that it has released, this raises `Died`. Like SGLang, it only answers in the event loop of
its first call, and its plain methods run that loop themselves.
"""

import asyncio
from types import SimpleNamespace

import torch

ALL_TAGS = ["kv_cache", "weights", "cuda_graph"]


class Died(Exception):
    pass


class TokenizerManager:
    def __init__(self, model, settings):
        self.event_loop = None
        self.calls, self.released, self.cache = [], set(), {}
        self.is_busy = self.is_updating = False
        self.refused_names = set()
        self._model, self._settings = model, settings

    async def release_memory_occupation(self, obj, request=None):
        tags = set(obj.tags or ALL_TAGS)
        await self._arrive(f"release {sorted(tags)}")
        if self.is_busy:
            raise RuntimeError("requests are still running")
        if tags & self.released:
            raise Died("released twice")
        self.released |= tags
        if "kv_cache" in tags:
            self.cache.clear()
        if "weights" in tags and not self._settings.enable_weights_cpu_backup:
            for parameter in self._model.parameters():
                parameter.fill_(torch.nan)

    async def resume_memory_occupation(self, obj, request=None):
        tags = set(obj.tags or ALL_TAGS)
        await self._arrive(f"resume {sorted(tags)}")
        if tags - self.released:
            raise Died("resumed what is awake")
        self.released -= tags

    async def begin_weight_update(self, obj=None, request=None):
        await self._arrive("begin")
        was_updating, self.is_updating = self.is_updating, True
        return (False, "an update is open") if was_updating else (True, "Success")

    async def end_weight_update(self, obj=None, request=None):
        await self._arrive("end")
        was_updating, self.is_updating = self.is_updating, False
        return (True, "Success") if was_updating else (False, "no update is open")

    async def update_weights_from_tensor(self, obj, request=None):
        await self._arrive("update")
        if not self.is_updating:
            return False, "no update is open"
        if "weights" in self.released:
            raise Died("wrote to released memory")
        own = dict(self._model.named_parameters())
        for name, tensor in obj.named_tensors:
            if name in self.refused_names:
                return False, f"{name} was refused"
            if name in own:  # It only logs a name that it does not know.
                own[name].copy_(tensor)
        if obj.flush_cache and not (await self.flush_cache()).success:
            return False, "the cache was not flushed"
        return True, "Success"

    async def update_weights_from_disk(self, obj, request=None):
        """No folder has a checkpoint. The third value counts the requests that were paused."""
        await self._arrive("update from disk")
        return False, f"{obj.model_path} has no weights", 0

    async def flush_cache(self):
        await self._arrive("flush")
        if not self.is_busy:
            self.cache.clear()
        return SimpleNamespace(success=not self.is_busy, message="")

    async def get_internal_state(self):
        await self._arrive("state")
        return [{"memory_usage": {"weight": 2**-14, "kvcache": 2**-12}}]  # In GiB.

    async def generate_request(self, obj, request=None):
        await self._arrive("generate")
        if self.released or self.is_updating:
            raise Died("generated while it was not ready")
        key = str(obj.input_ids.tolist())
        yield self.cache.setdefault(key, self._model(obj.input_ids))

    async def _arrive(self, call):
        self.event_loop = self.event_loop or asyncio.get_running_loop()
        if self.event_loop is not asyncio.get_running_loop():
            raise Died("it would never answer in this loop")
        self.calls.append(call)
        await asyncio.sleep(0)


class Engine:
    def __init__(self, model, **settings):
        defaults = {"enable_memory_saver": True, "enable_weights_cpu_backup": False}
        self.server_args = SimpleNamespace(**{"model_path": "source", **defaults, **settings})
        self.tokenizer_manager = TokenizerManager(model.requires_grad_(False), self.server_args)
        try:
            self.loop = asyncio.get_running_loop()
        except RuntimeError:
            self.loop = asyncio.new_event_loop()

    def generate(self, input_ids):
        outputs = self.tokenizer_manager.generate_request(SimpleNamespace(input_ids=input_ids))
        return self.loop.run_until_complete(_only(outputs))

    async def async_generate(self, input_ids):
        request = SimpleNamespace(input_ids=input_ids)
        return await _only(self.tokenizer_manager.generate_request(request))

    def release_memory_occupation(self, tags=None):
        return self._run("release_memory_occupation", tags=tags)

    def resume_memory_occupation(self, tags=None):
        return self._run("resume_memory_occupation", tags=tags)

    def begin_weight_update(self):
        return self._run("begin_weight_update")

    def end_weight_update(self):
        return self._run("end_weight_update")

    def update_weights_from_tensor(self, named_tensors, load_format=None, flush_cache=True):
        if not isinstance(named_tensors, list):
            raise TypeError("the tensors are pickled, so they must be a list")
        request = {"named_tensors": named_tensors, "flush_cache": flush_cache}
        return self._run("update_weights_from_tensor", **request)

    def update_weights_from_disk(self, model_path, load_format=None):
        return self._run("update_weights_from_disk", model_path=model_path)

    def flush_cache(self):
        return self.loop.run_until_complete(self.tokenizer_manager.flush_cache())

    def get_server_info(self):
        states = self.loop.run_until_complete(self.tokenizer_manager.get_internal_state())
        return {"internal_states": states}

    def _run(self, method, **request):
        call = getattr(self.tokenizer_manager, method)
        return self.loop.run_until_complete(call(SimpleNamespace(**request), None))


async def _only(outputs):
    [output] = [output async for output in outputs]
    return output
