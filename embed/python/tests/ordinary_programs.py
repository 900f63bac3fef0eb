"""Random programs of ordinary PyTorch calls, each run with a `Placement` and without one.

    python tests/ordinary_programs.py DEVICE FIRST_SEED COUNT

It prints a line as each program starts and one as it ends, so a crash names its seed. A program ends
as `same`, as `raised` if the `Placement` refused it after agreeing so far, or as `DIFFERS`.
"""

import contextlib
import copy
import ctypes
import faulthandler
import gc
import io
import random
import sys
import warnings

import numpy as np
import peft
import safetensors.torch
import torch
from torch import nn
from toys import Engine

import shardlock

WIDTH, STEPS = 8, 30
OPERATIONS = []


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second, self.tied = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.tied.weight = self.first.weight
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("variance", torch.ones(WIDTH))

    def forward(self, inputs):
        return self.tied(self.second(self.first(inputs).tanh()) + self.mean)


class EngineWithBuffers(Engine):
    def load_weights(self, weights):
        own = self.model.state_dict()
        for name, tensor in weights:
            own[name].copy_(tensor.detach())


def bits(value):
    """It reads by plain copies alone, which the driver double can do."""
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [bits(item) for item in value]
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_cuda:
        layout = (value.storage_offset(), value.shape, value.stride())
        value = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().cpu(), *layout)
    return tuple(value.shape), value.detach().clone().numpy().tobytes()


def operation(computes=False, lora=None, between=False, rare=False):
    """Those that compute are left out on CUDA. `between` ones cannot go inside a block."""

    def register(function):
        OPERATIONS.append((function, computes, lora, between, rare))
        return function

    return register


class Program:
    def __init__(self, seed, device, is_driven):
        self.dice = dice = random.Random(seed)
        self.device, self.computes = device, device == "cpu"
        self.values = torch.Generator().manual_seed(seed)
        self.has_lora = self.computes and dice.random() < 0.35
        self.net, self.ref = Net(0).to(device), Net(1).to(device).requires_grad_(False)
        self.actor = self.net
        if self.has_lora:
            self.config = peft.LoraConfig(r=2, target_modules=["second"], init_lora_weights=False)
            self.actor = peft.get_peft_model(self.net, self.config)
        trained = [parameter for parameter in self.actor.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=0.01)
        self.engine = None if self.has_lora else EngineWithBuffers(Net(2).to(device))
        self.aliases, self.kept, self.files, self.log = [], [], [], []
        self.lock = None
        # Each program leaves out a different half, so that rare orders get their turn.
        self.operations = [
            (function, between)
            for function, computes, lora, between, rare in OPERATIONS
            if dice.random() < (0.08 if rare else 0.5)
            and (self.computes or not computes)
            and lora in (None, self.has_lora)
        ] + [(alias, False), (read, False)]
        if dice.random() < 0.5:
            alias(self)
        budget = dice.choice([None, 12_000])  # The second fits little more than one update.
        if is_driven:
            self.lock = shardlock.Placement(budget if self.computes else None, device=device)
            self.lock.add("actor", self.actor, self.optimizer)
            self.lock.add("ref", self.ref, refreshed=True)
            if self.engine:
                self.lock.add_engine("rollout", self.engine, serves="actor", kv=9_000)

    def run(self):
        for _ in range(STEPS):
            if self.dice.random() < 0.5:
                self.act(is_between=True)
            else:
                self.dice.choice([self.vacate, self.generate, self.update, self.visit])()
        self.note("the end", [self.actor.state_dict(), self.ref.state_dict()])
        self.note("what was kept", [self.aliases, self.kept, self.optimizer.state_dict()["state"]])

    def act(self, is_between=False):
        allowed = [function for function, between in self.operations if is_between or not between]
        function = self.dice.choice(allowed)
        self.note(function.__name__, function(self))

    def note(self, label, value):
        self.log.append((label, bits(value)))

    @contextlib.contextmanager
    def block(self, verb, name, **options):
        self.note(f"{verb} {name}", None)
        with getattr(self.lock, verb)(name, **options) if self.lock else contextlib.nullcontext():
            yield
            for _ in range(self.dice.randrange(3)):
                self.act()

    def holding(self, name):
        """A block with no other operations in it."""
        verb = "validate" if name == "actor" else "forward"
        return getattr(self.lock, verb)(name) if self.lock else contextlib.nullcontext()

    def replacing(self, name):
        """A tensor that is put in an offloaded module leaves its aliases on the host."""
        return self.holding(name) if self.device == "cuda" else contextlib.nullcontext()

    def vacate(self):
        self.note("vacate", None)
        if self.lock:
            self.lock.vacate()

    def generate(self):
        with self.block("generate", "rollout" if self.engine else "actor"):
            source = self.engine.model if self.engine and self.lock else self.actor
            self.note("generated with", source.state_dict())

    def update(self):
        if self.has_lora and self.net.second.merged:
            self.actor.unmerge_adapter()
        self.generate()
        with self.block("update", "actor"):
            if self.computes:
                self.actor(self.random(2, WIDTH)).square().mean().backward()
                if self.dice.random() < 0.3:
                    self.note("inside a step", read(self))
                self.optimizer.step()
                self.optimizer.zero_grad()

    def visit(self):
        choices = [("validate", "actor"), ("forward", "ref"), ("save", "actor")]
        verb, name = self.dice.choice([*choices, ("resume", "actor"), ("refresh", "ref")])
        with self.block(verb, name, **{"source": "actor"} if verb == "refresh" else {}):
            if self.computes:
                with torch.no_grad():
                    self.note("output", getattr(self, name)(self.random(2, WIDTH)))

    def random(self, *shape):
        return torch.rand(shape, generator=self.values)

    def model(self):
        return self.dice.choice([self.actor, self.actor, self.ref])

    def own(self):
        """A parameter, a buffer or some of the optimizer's state."""
        model = self.model()
        moments = [entry["exp_avg"] for entry in self.optimizer.state.values()]
        return self.dice.choice([*model.parameters(), *model.buffers(), *moments[:2]])

    def tensor(self):
        if self.aliases and self.dice.random() < 0.5:
            return self.dice.choice(self.aliases)
        return self.own()

    def target(self):
        """One that a copy can fill with no kernel."""
        tensor = self.tensor()
        return tensor if self.computes or tensor.is_contiguous() else self.own()


def alias(program):
    ways = [
        lambda it: it.data,
        lambda it: it.detach(),
        lambda it: it.detach().t(),
        lambda it: it.detach()[1:] if len(it) > 1 else it.detach(),
        lambda it: it.data.unsqueeze(0)[0],
        lambda it: it.detach().chunk(2)[-1],
        lambda it: it.detach().to(torch.float32).float(),
        lambda it: it.data.to(it.device),
        lambda it: it.detach().to(device=it.device, dtype=it.dtype),
        lambda it: it.data.to(it),
        lambda it: nn.Parameter(it.data, requires_grad=False),
        lambda it: it.new_empty(0).set_(it.detach()),
        lambda it: copy.copy(it.detach()),
    ]
    program.aliases.append(program.dice.choice(ways)(program.tensor()))


def read(program):
    return program.tensor()


@operation()
def view_with_a_graph(program):
    with torch.inference_mode(program.dice.random() < 0.3):
        program.kept.append(program.own()[0:4])


@operation()
def keep_state_dict(program):
    state = program.dice.choice([program.actor, program.ref, program.optimizer]).state_dict()
    program.kept.append(state.get("state", state))


@operation()
def read_kept(program):
    return program.kept


@operation()
def forget(program):
    for things in (program.aliases, program.kept):
        del things[: program.dice.randrange(len(things) + 1)]


@operation()
def keep_a_copy(program):
    copier = program.dice.choice([torch.clone, copy.deepcopy])
    program.kept.append(copier(program.own().detach()))


@operation(computes=True)
def copy_a_model(program):
    twin = copy.deepcopy(program.model())
    program.kept.append(twin.state_dict())
    return twin(program.random(1, WIDTH))


@operation(between=True)
def snapshot_on_the_host(program):
    with program.holding(name := program.dice.choice(["actor", "ref"])):
        model = getattr(program, name)
    program.vacate()
    way = program.dice.choice([lambda it: it.cpu(), lambda it: it.to("cpu", non_blocking=False)])
    snapshot = {key: way(tensor) for key, tensor in model.state_dict().items()}
    # Only with a GPU, or with a `Placement` that stands in for one, is that a copy.
    is_copy = program.lock or program.device != "cpu"
    program.kept.append(snapshot if is_copy else copy.deepcopy(snapshot))


@operation()
def save_what_was_kept(program):
    file = io.BytesIO()
    torch.save([program.kept, program.aliases], file)
    file.seek(0)
    return torch.load(file, map_location="cpu")


@operation()
def save_with_safetensors(program):
    state = program.model().state_dict()
    return safetensors.torch.load(
        safetensors.torch.save({name: it for name, it in state.items() if "tied" not in name})
    )


@operation()
def save_a_checkpoint(program):
    torch.save([program.actor.state_dict(), program.optimizer.state_dict()], file := io.BytesIO())
    program.files.append(file.getvalue())


@operation()
def load_a_checkpoint(program):
    if program.files:
        weights, state = torch.load(io.BytesIO(program.dice.choice(program.files)), "cpu")
        program.actor.load_state_dict(weights, strict=False)
        if state["state"]:
            program.optimizer.load_state_dict(state)


@operation(lora=False)
def load_one_model_into_the_other(program):
    source, target = program.dice.sample([program.actor, program.ref], 2)
    target.load_state_dict(source.state_dict(), strict=False)


@operation(lora=False, rare=True)
def share_one_model_with_the_other(program):
    program.ref.load_state_dict(program.actor.state_dict(), strict=False, assign=True)


@operation(between=True)
def load_by_assignment(program):
    with program.replacing("ref"):
        program.ref.load_state_dict(copy.deepcopy(program.ref.state_dict()), assign=True)


@operation()
def write_through_data(program):
    tensor = program.target()
    tensor.data.copy_(program.random(*tensor.shape))


@operation()
def write_after_a_move_to_the_same_device(program):
    tensor = program.target()
    # On CUDA, a tensor of another part may be elsewhere, and then `to` has to copy.
    other = program.own() if program.computes else tensor
    place = program.dice.choice([tensor.device, other])
    tensor.data.to(place).copy_(program.random(*tensor.shape))


@operation()
def write_in_place(program):
    tensor = program.target()
    tensor.detach().copy_(program.random(*tensor.shape))


@operation()
def swap_two_rows(program):
    """No sum of the values changes."""
    tensor = program.own().data
    rows = tensor.cpu().clone()
    tensor.copy_(torch.cat([rows[1:2], rows[:1], rows[2:]]))


@operation()
def replace_data(program):
    tensor = program.own()
    tensor.data = program.random(*tensor.shape).to(tensor.device)


@operation()
def trade_data(program):
    first, second = program.ref.first.bias, program.ref.second.bias
    first.data, second.data = second.data, first.data


@operation(between=True)
def replace_a_buffer(program):
    name, net = program.dice.choice([("actor", program.net), ("ref", program.ref)])
    with program.replacing(name):
        net.mean = program.random(WIDTH).to(net.mean.device)


@operation(computes=True)
def compute_in_place(program):
    ways = [
        lambda it: it.data.neg_(),
        lambda it: it.data.lerp_(program.random(*it.shape), 0.5),
        lambda it: nn.init.constant_(it, 0.25),
        lambda it: torch.clamp(it.data, max=0.1, out=it.data),
        lambda it: torch._foreach_mul_([it.data], 0.5),
        lambda it: it.data.__setitem__(0, 0.5),
    ]
    program.dice.choice(ways)(program.tensor())


@operation(computes=True)
def write_through_a_pointer(program):
    ctypes.c_float.from_address(program.tensor().data_ptr()).value = program.dice.random()


@operation(computes=True)
def normalise_a_batch(program):
    net = program.dice.choice([program.net, program.ref])
    nn.functional.batch_norm(program.random(4, WIDTH), net.mean, net.variance, training=True)


@operation(computes=True)
def keep_an_array(program):
    way = program.dice.choice([lambda it: it.numpy(), np.asarray, np.from_dlpack])
    program.kept.append({"array": torch.from_numpy(way(program.tensor().detach()))})


@operation(computes=True)
def write_through_an_array(program):
    for kept in program.kept:
        if isinstance(kept, dict) and "array" in kept:
            kept["array"].numpy()[...] = program.dice.random()


@operation(computes=True)
def flatten(program):
    parameters = list(program.model().parameters())
    vector = nn.utils.parameters_to_vector(parameters).detach() * 0.9
    nn.utils.vector_to_parameters(vector, parameters)
    program.aliases.append(vector)


@operation(computes=True)
def convert(program):
    model = program.model()
    program.dice.choice([model.cpu, model.float, lambda: model.double().float()])()


@operation(computes=True, rare=True)
def share_memory(program):
    if not any(isinstance(kept, dict) and "array" in kept for kept in program.kept):
        program.ref.share_memory()


@operation(computes=True, between=True)
def keep_a_graph(program):
    inputs = program.random(2, WIDTH).requires_grad_()
    with program.holding("actor"):
        loss = program.actor(inputs).sum()
    program.vacate()
    with program.holding("actor"):
        return torch.autograd.grad(loss, inputs)


@operation(between=True)
def add_a_layer(program):
    with program.replacing("ref"):
        program.ref.extra = copy.deepcopy(program.ref.second)


@operation(lora=True)
def merge_and_unmerge(program):
    is_merged = program.net.second.merged
    program.actor.unmerge_adapter() if is_merged else program.actor.merge_adapter()


@operation(lora=True)
def add_an_adapter(program):
    if "late" not in program.actor.peft_config:
        torch.manual_seed(3)
        program.actor.add_adapter("late", program.config)


@operation(lora=True, between=True)
def run_another_adapter(program):
    name = "late" if "late" in program.actor.peft_config else "off"
    block = program.lock.forward("actor", adapter=name) if program.lock else None
    with block or contextlib.nullcontext(), torch.no_grad():
        if name == "off":
            with program.actor.disable_adapter():
                return program.actor(program.random(1, WIDTH))
        program.actor.set_adapter(name)
        output = program.actor(program.random(1, WIDTH))
        program.actor.set_adapter("default")
        return output


@operation(lora=True)
def reload_the_adapter(program):
    state = peft.get_peft_model_state_dict(program.actor)
    program.kept.append(state)
    peft.set_peft_model_state_dict(program.actor, {key: it * 0.5 for key, it in state.items()})


def outcome(seed, device):
    logs, errors = [], []
    for is_driven in (False, True):
        program, error = Program(seed, device, is_driven), None
        try:
            program.run()
        except Exception as raised:  # noqa: BLE001
            error = f"{type(raised).__name__}: {str(raised).splitlines()[0]}"
        logs.append(program.log)
        errors.append(error)
    for step, (plain, driven) in enumerate(zip(*logs, strict=False)):
        if plain != driven:
            labels = ", ".join(label for label, _ in logs[0][: step + 1])
            return f"DIFFERS after {labels}"
    if errors[0]:
        return f"invalid {errors[0]}"
    return f"raised {errors[1]}" if errors[1] else "same"


if __name__ == "__main__":
    faulthandler.enable()
    gc.freeze()  # Searches for aliases then skip what has been imported, which is most of their time.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    device, first, count = sys.argv[1], *map(int, sys.argv[2:])
    for seed in range(first, first + count):
        print(f"seed {seed}", end=" ", flush=True)
        print(outcome(seed, device), flush=True)
